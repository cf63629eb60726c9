"""The parts of a config that architectures share. llama.cpp's converter is the authority on what keys mean."""

import json
import re
from typing import Any

from gguf import PoolingType

from tercet.checkpoints.gguf.keys import MAX_CONTEXT, Config, Keys
from tercet.core.config import Count

# Keys under `rope.scaling`, as `rope_parameters` names them.
ROPE_SCALING = {
    "type": ("rope_type", str),
    "factor": ("factor", float),
    "original_context_length": ("original_max_position_embeddings", Count),
    "yarn_attn_factor": ("attention_factor", float),
    "yarn_beta_fast": ("beta_fast", float),
    "yarn_beta_slow": ("beta_slow", float),
    "yarn_truncate": ("truncate", bool),
}
POOLING_MODES: dict[int, str] = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
PAIR_PARTS = {"{query}": "{{ messages[-2].content }}", "{document}": "{{ messages[-1].content }}"}
SIGMOID_ROUTER = 2  # of the key expert_gating_func


def decoder_config(keys: Keys, model_type: str, *, partial_rope: bool = False, **known: Any) -> Config:
    """What is `known` is not read."""
    hidden, heads = keys("embedding_length"), keys("attention.head_count")
    head_size = known.get("head_dim") or keys("attention.key_length", Count, hidden // heads)
    rope, rotated = rope_settings(keys), keys("rope.dimension_count", Count, head_size)
    if rotated % 2:
        raise keys.unsupported(f"rotates an odd number of values, {rotated}")
    if partial_rope and 0 < rotated <= head_size:
        rope["partial_rotary_factor"] = rotated / head_size
    elif rotated != head_size:
        raise keys.unsupported("rotates only a part of each head")
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": known.get("intermediate_size") or keys("feed_forward_length"),
        "num_hidden_layers": keys.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": known.get("num_key_value_heads") or keys("attention.head_count_kv", Count, heads),
        "head_dim": head_size,
        "max_position_embeddings": keys("context_length"),
        "rms_norm_eps": known.get("rms_norm_eps") or keys("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope,
        "attention_bias": model_type != "qwen2" and keys.has("attn_q.bias"),
    } | known


def rope_settings(keys: Keys) -> Config:
    given = {name: keys(f"rope.scaling.{key}", kind, None) for key, (name, kind) in ROPE_SCALING.items()}
    scaling = {name: value for name, value in given.items() if value is not None}
    # The converter writes either of two settings to this key. `attention_factor` is a magnitude, and so above 1.
    # `attn_factor` is a correction to that, which both transformers and llama.cpp pass over.
    if scaling.get("attention_factor", 0) <= 1:
        scaling.pop("attention_factor", None)
    older_factor = keys("rope.scale_linear", float, 0.0)
    scaling["factor"] = scaling.get("factor") or older_factor or 1.0
    kind = scaling.setdefault("rope_type", "linear")  # as llama.cpp reads a factor without a type
    if kind == "none" or (kind == "linear" and scaling["factor"] == 1):
        scaling = {"rope_type": "default"}
    elif scaling["factor"] * scaling.get("original_max_position_embeddings", keys("context_length")) > MAX_CONTEXT:
        raise keys.unsupported(f"stretches its context to over {MAX_CONTEXT:,} tokens")
    return scaling | {"rope_theta": keys("rope.freq_base", float, 10_000.0)}


def pooling(keys: Keys) -> Config:
    """What makes the model embed or rerank, as `pooling_recipe.py` reads it. Empty for one that generates."""
    kind = keys.file.get(f"{keys.architecture}.pooling_type", int, PoolingType.NONE)  # -1 leaves it unspecified
    if kind <= PoolingType.NONE:
        return {}
    if kind in POOLING_MODES:
        return {"gguf_pooling": {"mode": POOLING_MODES[kind]}}
    if kind != PoolingType.RANK:
        raise keys.unsupported(f"has the pooling_type {kind}")
    if "cls.weight" in keys.file.tensors:  # an encoder's head, which its own config describes
        return {}
    if (head := keys.file.tensors.get("cls.output.weight")) is None:
        raise ValueError(f"{keys.file.path} is a reranker, but lacks the tensor cls.output.weight.")
    template = keys.file.get("tokenizer.chat_template.rerank", str, None)
    labels = head.shape[0] if len(head.shape) > 1 else 1
    return {"gguf_pooling": {"num_labels": labels, "pair_template": template and _as_jinja(template)}}


def _as_jinja(template: str) -> str:
    """A reranker's template is plain text, with a place for each of the two texts."""
    pieces = re.split(r"(\{query\}|\{document\})", template)
    check = '{{ raise_exception("A reranker takes a query and a document.") if messages | length < 2 }}'
    return check + "".join(PAIR_PARTS.get(it) or f"{{{{ {json.dumps(it, ensure_ascii=False)} }}}}" for it in pieces)


def expert_counts(keys: Keys, count: str = "num_local_experts") -> Config:
    return {count: keys("expert_count"), "num_experts_per_tok": keys("expert_used_count")}


def require_sigmoid_router(keys: Keys) -> None:
    if keys("expert_gating_func", int, SIGMOID_ROUTER) != SIGMOID_ROUTER or not keys.has("exp_probs_b.bias"):
        raise keys.unsupported("chooses its experts as DeepSeek V2 does")


def grouped_experts(keys: Keys, *, sigmoid: bool = True) -> Config:
    if sigmoid:
        require_sigmoid_router(keys)
    return expert_counts(keys, "n_routed_experts") | {
        "first_k_dense_replace": keys("leading_dense_block_count", int, 0),
        "moe_intermediate_size": keys("expert_feed_forward_length"),
        "n_shared_experts": keys("expert_shared_count", int, 0),
        "n_group": keys("expert_group_count", int, 0) or 1,
        "topk_group": keys("expert_group_used_count", int, 0) or 1,
        "norm_topk_prob": keys("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys("expert_weights_scale", float, 1.0),
    }


def layer_kinds(keys: Keys, other: str, key: str, period: int) -> list[str]:
    """`key` says which layers are of the `other` kind, or gives the period of those with full attention."""
    marks = keys.by_layer(key, bool) if isinstance(given := keys(key, Count | list[bool], period), list) else None
    marks = marks or [(layer + 1) % given for layer in range(keys.layers)]
    return [other if mark else "full_attention" for mark in marks]


def windows(keys: Keys, period: int, default_window: int = 0) -> Config:
    window = keys("attention.sliding_window", int, default_window) or None
    layer_types = layer_kinds(keys, "sliding_attention", "attention.sliding_window_pattern", period if window else 1)
    return {"sliding_window": window, "layer_types": layer_types}


def with_divisors(keys: Keys, config: Config) -> Config:
    """The tensor is how Llama 3's scaling is stored."""
    if (divisors := keys.floats("rope_freqs.weight")) is None:
        return config
    if len(divisors) != config["head_dim"] // 2:
        raise ValueError(f"The tensor rope_freqs.weight of {keys.file.path} has not one value for each rotated pair.")
    return config | {"rope_frequency_divisors": divisors}
