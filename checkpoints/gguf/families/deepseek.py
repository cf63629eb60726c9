"""DeepSeek V3, and the families that choose their experts as it does."""

import numpy as np

from tercet.checkpoints.gguf.configs import decoder_config, grouped_experts
from tercet.checkpoints.gguf.keys import Config, Keys, as_written
from tercet.checkpoints.gguf.names import HEAD_NORMS, Views, attention, experts, layer_norms, mlp, weights
from tercet.checkpoints.gguf.views import Floats, View

GLM_5_2_CONTEXT = 1_048_576
INDEXER = {"wq_b": "attn_q_b", "wk": "attn_k", "weights_proj": "proj"}


def _dense_or_grouped_experts() -> Views:
    yield from mlp()
    yield from experts()
    yield from mlp("mlp.shared_experts", "_shexp")
    yield "mlp.gate.e_score_correction_bias", View(("exp_probs_b.bias",))


def glm4_moe_config(keys: Keys) -> Config:
    use_qk_norm = keys.has("attn_q_norm.weight")
    return decoder_config(keys, "glm4_moe", partial_rope=True, use_qk_norm=use_qk_norm, **grouped_experts(keys))


def glm4_moe_layer(config: Config) -> Views:
    yield from layer_norms(config, "post_attention_norm")
    yield from attention(config)
    yield from weights(HEAD_NORMS if config["use_qk_norm"] else {})
    yield from _dense_or_grouped_experts()


def deepseek_config(keys: Keys) -> Config:
    """Kimi's and GLM-4.7-Flash's files say deepseek2 too."""
    return _latent_config(keys, "deepseek_v3") | grouped_experts(keys)


def mistral4_config(keys: Keys) -> Config:
    config = _latent_config(keys, "mistral4") | grouped_experts(keys, sigmoid=False)
    beta = keys("attention.temperature_scale", float, 0.1)  # most files lack it
    config["rope_parameters"]["llama_4_scaling_beta"] = beta
    config["rope_parameters"].setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    return config | {"head_dim": config["qk_nope_head_dim"] + config["qk_rope_head_dim"]}


def deepseek_v32_config(keys: Keys) -> Config:
    return _latent_config(keys, "deepseek_v32") | grouped_experts(keys) | _indexer_sizes(keys)


def glm5_config(keys: Keys) -> Config:
    """From GLM-5.2 on, some layers have no indexer. Its first files do not say which."""
    config = _latent_config(keys, "glm_moe_dsa") | grouped_experts(keys) | _indexer_sizes(keys)
    if keys("attention.indexer.types", list[bool], None):
        marks = keys.by_layer("attention.indexer.types", bool)
    elif config["max_position_embeddings"] >= GLM_5_2_CONTEXT:  # llama.cpp too tells by this
        marks = [layer < 2 or layer % 4 == 2 for layer in range(keys.layers)]
    else:
        marks = [True] * keys.layers
    return config | {"indexer_types": ["full" if mark else "shared" for mark in marks]}


def _indexer_sizes(keys: Keys) -> Config:
    return {
        "index_n_heads": keys("attention.indexer.head_count"),
        "index_head_dim": keys("attention.indexer.key_length"),
        "index_topk": keys("attention.indexer.top_k"),
    }


def _latent_config(keys: Keys, model_type: str) -> Config:
    rotated, heads = keys("rope.dimension_count"), keys("attention.head_count")
    key_size, value_size = (  # newer files have the latent's sizes under the plain keys
        keys(f"attention.{part}_length_mla", int, 0) or keys(f"attention.{part}_length") for part in ("key", "value")
    )
    config = decoder_config(keys, model_type, head_dim=rotated, num_key_value_heads=heads)
    if growth := keys("rope.scaling.yarn_log_multiplier", float, 0.0):
        config["rope_parameters"] |= dict.fromkeys(("mscale", "mscale_all_dim"), as_written(10 * growth))
    return config | {
        "q_lora_rank": keys("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": keys("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key_size - rotated,
        "v_head_dim": value_size,
    }


def deepseek_layer(config: Config) -> Views:
    def join(keys: Floats, values: Floats) -> Floats:
        by_head: Floats = np.concatenate([keys.swapaxes(1, 2), values], 1)
        return by_head.reshape(-1, values.shape[2])

    yield from layer_norms(config)
    yield from weights({f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "q_a", "q_b", "kv_b")})
    yield from weights({f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in ("q_a", "kv_a")})
    yield from weights({"self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa", "self_attn.o_proj": "attn_output"})
    # The engine multiplies by the two stacks as they are, and transformers needs them joined.
    yield from weights({"self_attn.k_b_proj": "attn_k_b", "self_attn.v_b_proj": "attn_v_b"})
    yield "self_attn.kv_b_proj.weight", View(("attn_k_b.weight", "attn_v_b.weight"), join=join)
    yield from _dense_or_grouped_experts()


def indexed_layer(config: Config) -> Views:
    yield from deepseek_layer(config)
    yield from weights({f"self_attn.indexer.{name}": f"indexer.{stored}" for name, stored in INDEXER.items()})
    yield from weights({"self_attn.indexer.k_norm": "indexer.k_norm"}, bias=True)
