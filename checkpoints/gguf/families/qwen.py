"""Qwen's families."""

from typing import Any

import numpy as np

from tercet.checkpoints.gguf.configs import decoder_config, expert_counts, layer_kinds, with_divisors
from tercet.checkpoints.gguf.keys import Config, Keys
from tercet.checkpoints.gguf.names import (
    HEAD_NORMS,
    Views,
    attention,
    convolution,
    decay_log,
    experts,
    layer_norms,
    mlp,
    norms,
    weights,
)
from tercet.checkpoints.gguf.views import Indices, Order, View, transposed, within
from tercet.core.config import Count


def qwen2_config(keys: Keys) -> Config:
    return with_divisors(keys, _qwen_config(keys, "qwen2"))


def qwen3_config(keys: Keys) -> Config:
    return with_divisors(keys, _qwen_config(keys, "qwen3"))


def _qwen_config(keys: Keys, model_type: str, **known: Any) -> Config:
    """The text model of a Qwen-VL is a plain Qwen, as its three axes of positions differ only for images."""
    keys("rope.dimension_sections", list[int], None)
    return decoder_config(keys, model_type, **known)


def qwen3_moe_config(keys: Keys) -> Config:
    counts = expert_counts(keys, "num_experts") | {"moe_intermediate_size": keys("expert_feed_forward_length")}
    return _qwen_config(keys, "qwen3_moe", norm_topk_prob=True, **counts)


def qwen_layer(config: Config) -> Views:
    yield from layer_norms(config)
    yield from attention(config)
    yield from weights(HEAD_NORMS if config["model_type"] != "qwen2" else {})
    yield from experts() if config["model_type"] == "qwen3_moe" else mlp()


def qwen3_5_config(keys: Keys) -> Config:
    is_reordered = keys.architecture != "qwen3next"
    if keys("ssm.v_head_reordered", bool, is_reordered) != is_reordered:
        raise keys.unsupported("has its value heads in another order")
    heads, period = keys("ssm.time_step_rank"), keys("full_attention_interval", Count, 4)
    known = {
        "layer_types": layer_kinds(keys, "linear_attention", "attention.recurrent_layers", period),
        "linear_conv_kernel_dim": keys("ssm.conv_kernel"),
        "linear_num_key_heads": keys("ssm.group_count"),
        "linear_key_head_dim": keys("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys("ssm.inner_size") // heads,
    }
    if keys.architecture == "qwen35":
        return _qwen_config(keys, "qwen3_5_text", partial_rope=True, **known)
    known["moe_intermediate_size"] = known["intermediate_size"] = keys("expert_feed_forward_length")
    known["shared_expert_intermediate_size"] = keys("expert_shared_feed_forward_length")
    return _qwen_config(keys, "qwen3_5_moe_text", partial_rope=True, **known | expert_counts(keys, "num_experts"))


def qwen3_5_layer(config: Config) -> Views:
    """The file has the first value head of every key head, then the second, and so on."""
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    keys, values = 2 * key_heads * config["linear_key_head_dim"], heads * config["linear_value_head_dim"]
    by_key = transposed(heads // key_heads, key_heads, -1)

    def after_keys(indices: Indices) -> Indices:
        return np.concatenate([indices[:keys], by_key(indices[keys:])])

    yield from _delta_net_layer(config, by_key, after_keys)
    for stored, part, rows in (
        ("ssm_beta", "b", by_key),
        ("ssm_alpha", "a", by_key),
        ("ssm_beta_alpha", "b", within(slice(heads), by_key)),
        ("ssm_beta_alpha", "a", within(slice(heads, None), by_key)),
        ("attn_qkv_gate", "qkv", within(slice(keys + values), after_keys)),
        ("attn_qkv_gate", "z", within(slice(keys + values, None), by_key)),
    ):
        yield from weights({f"linear_attn.in_proj_{part}": stored}, rows=rows)


def qwen3_next_layer(config: Config) -> Views:
    """It is read as a Qwen3.5, from which it differs only in how these matrices are fused."""
    key_heads, size = config["linear_num_key_heads"], config["linear_key_head_dim"]
    heads = config["linear_num_value_heads"] // key_heads
    values = heads * config["linear_value_head_dim"]

    def of_each_key_head(*ends: int) -> Order:
        return lambda rows: np.concatenate(np.split(rows.reshape(key_heads, -1), ends, axis=1)[1:-1], axis=None)

    yield from _delta_net_layer(config, None, None)
    for stored, part, rows in (
        ("ssm_ba", "b", of_each_key_head(0, heads)),
        ("ssm_ba", "a", of_each_key_head(heads, 2 * heads)),
        ("ssm_in", "qkv", of_each_key_head(0, size, 2 * size, 2 * size + values)),
        ("ssm_in", "z", of_each_key_head(2 * size + values, 2 * size + 2 * values)),
    ):
        yield from weights({f"linear_attn.in_proj_{part}": stored}, rows=rows)


def _delta_net_layer(config: Config, values: Order | None, channels: Order | None) -> Views:
    yield from layer_norms(config, "post_attention_norm")
    yield from attention(config)
    yield from norms(config, HEAD_NORMS)
    yield from weights({"linear_attn.in_proj_qkv": "attn_qkv"}, rows=channels)
    yield from weights({"linear_attn.in_proj_z": "attn_gate"}, rows=values)
    yield from weights({"linear_attn.out_proj": "ssm_out"}, columns=values)
    yield from weights({"linear_attn.norm": "ssm_norm"})
    yield from convolution("linear_attn.conv1d", "ssm_conv1d", channels)
    yield "linear_attn.A_log", View(("ssm_a",), values, finish=decay_log)
    yield "linear_attn.dt_bias", View(("ssm_dt.bias",), values)
    if config["model_type"] == "qwen3_5_text":
        yield from mlp()
        return
    yield from experts()
    yield from mlp("mlp.shared_expert", "_shexp")
    yield from weights({"mlp.shared_expert_gate": "ffn_gate_inp_shexp"}, finish=np.atleast_2d)
