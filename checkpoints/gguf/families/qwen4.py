"""Qwen4 with experts: Qwen3.5 with several residual streams, an indexer, and one layer that embeds n-grams."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from tercet.checkpoints.gguf.families.qwen import qwen3_5_config, qwen3_5_layer
from tercet.checkpoints.gguf.keys import Config, Keys
from tercet.checkpoints.gguf.names import Views, convolution, norms, weights
from tercet.checkpoints.gguf.views import View, within

Numbers = Annotated[list[Annotated[int, Meta(ge=0, le=2**63 - 1)]], Meta(min_length=1)]
TABLE = "per_layer_token_embd"
# The n-grams' hash, which transformers keeps in tensors and the file in keys.
HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}


def qwen4_config(keys: Keys) -> Config:
    ratios = keys.by_layer("attention.compress_ratios")
    if len(set(ratios) - {0}) != 1:
        raise keys.unsupported("has no one ratio for all of its indexers")
    config = qwen3_5_config(keys) | {
        "model_type": "qwen4_exp_text",
        "layer_types": ["full_attention" if ratio else "linear_attention" for ratio in ratios],
        "output_gate_type": "sigmoid",  # it has no key, and llama.cpp has only this kind
        "hc_count": keys("hyper_connection.count"),
        "hc_lowrank": keys("hyper_connection.low_rank"),
        "indexer_n_heads": keys("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": keys("attention.indexer.key_length"),
        "indexer_budget": keys("attention.indexer.top_k"),
        "indexer_compress_ratio": max(ratios),
    }
    if layers := keys("ple.layers", list[int], None):
        return config | _ngram_config(keys, layers)
    return config


def _ngram_config(keys: Keys, layers: list[int]) -> Config:
    if len(layers) > 1:
        raise keys.unsupported("embeds n-grams in more than one layer")
    if (table := keys.file.tensors.get(f"{TABLE}.weight")) is None:
        raise ValueError(f"{keys.file.path} lacks the tensor {TABLE}.weight.")
    hash_values = {name: keys.file.get(f"{keys.architecture}.{key}", Numbers) for name, key in HASH_KEYS.items()}
    sizes = hash_values["ngram_heads_vocab_sizes"]
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": table.shape[-1] * len(sizes),
        "ple_conv_kernel_size": keys("ple.conv_kernel"),
        "ngram_size": keys("ple.ngram_size"),
        "heads_per_ngram": keys("ple.heads_per_ngram"),
        "ngram_vocab_size_base": sizes[0],  # the sizes are the primes from there on
        "make_ngram_vocab_size_divisible_by": table.shape[0],  # which pads their sum to the table's rows
        "eos_token_id": keys("ple.eos_token_id", int),
        "gguf_ngram_hash": hash_values,
    }


def _mixer(config: Config, name: str, stored: str) -> Views:
    yield from norms(config, {f"{name}.hc_norm": f"{stored}_norm"})
    yield from weights({f"{name}.input_mix_weight_{part}": f"{stored}_{part}" for part in ("down", "up")})


def qwen4_outer(config: Config) -> Views:
    yield from weights({"model.embed_tokens": "token_embd", "lm_head": "output"})
    yield from _mixer(config, "model.hyper_connection_mixer", "output_hc")
    for layer in config.get("ple_layer_ids", ()):
        name = f"model.layers.{layer - 1}.ple.ple_embedding"
        yield from weights({f"{name}.ngram_embedding": TABLE})
        for part, values in config["gguf_ngram_hash"].items():
            yield f"{name}.{part}", View((), constant=np.array(values, np.int64))


def qwen4_layer(config: Config) -> Views:
    yield from qwen3_5_layer(config)
    rank = config["hc_lowrank"]
    for part, stored in (("attn", "hc_attn"), ("mlp", "hc_ffn")):
        name = f"{part}_hyper_connection"
        yield from _mixer(config, name, stored)
        yield from weights({f"{name}.block_inject_weight": f"{stored}_inject"})
        for matrix, rows in (("input_mix_weight_down", slice(rank)), ("block_inject_weight", slice(rank, None))):
            yield from weights({f"{name}.{matrix}": f"{stored}_down_inject"}, rows=within(rows, np.asarray))
    yield "self_attn.indexer.index_qk_proj.weight", View(("indexer.q_proj.weight", "indexer.k_proj.weight"))
    yield from norms(config, {f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"})
    yield from weights({f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")})
    yield from norms(config, {f"ple.norm_{part}": f"ple_norm_{part}" for part in ("key", "query", "conv")})
    yield from convolution("ple.conv1d", "ple_conv1d")
