"""Llama, Mistral, and the families that differ from them in a detail."""

from tercet.checkpoints.gguf.configs import (
    decoder_config,
    expert_counts,
    require_sigmoid_router,
    windows,
    with_divisors,
)
from tercet.checkpoints.gguf.keys import Config, Keys
from tercet.checkpoints.gguf.names import HEAD_NORMS, Views, attention, experts, layer_norms, mlp, weights
from tercet.checkpoints.gguf.views import View, transposed
from tercet.core.config import Count


def llama_config(keys: Keys) -> Config:
    """Mistral's and Mixtral's files say llama too."""
    window = keys("attention.sliding_window", int, 0) or None
    if keys("expert_count", int, 0):
        config = decoder_config(keys, "mixtral", sliding_window=window, attention_bias=False, **expert_counts(keys))
    elif window:
        config = decoder_config(keys, "mistral", sliding_window=window, attention_bias=False, mlp_bias=False)
    else:
        config = decoder_config(keys, "llama", mlp_bias=keys.has("ffn_up.bias"))
    return with_divisors(keys, config)


def mistral3_config(keys: Keys) -> Config:
    """Mistral Small 3 is a Llama. Ministral 3 also sharpens its attention beyond the original context."""
    config = llama_config(keys)
    rope = config["rope_parameters"]
    if growth := keys("rope.scaling.yarn_log_multiplier", float, 0.0):
        rope |= {"mscale": 1.0, "mscale_all_dim": growth}
    if beta := keys("attention.temperature_scale", float, 0.0):
        if config["model_type"] == "mixtral":
            raise keys.unsupported("has both experts and an attention.temperature_scale")
        rope["original_max_position_embeddings"] = keys("rope.scaling.original_context_length")
        rope["llama_4_scaling_beta"] = beta
        config |= {"model_type": "ministral3", "sliding_window": config.get("sliding_window")}
    return config


def llama_layer(config: Config) -> Views:
    yield from layer_norms(config)
    yield from attention(config, rotates_neighbours=True)
    yield from experts() if config["model_type"] == "mixtral" else mlp(bias=config["mlp_bias"])


def _rotary_layers(keys: Keys) -> Config:
    """Where the file does not say, every fourth layer has no rotary positions."""
    if keys("attention.rope_pattern", list[bool], None) is None:
        return {}
    return {"no_rope_layers": [int(has_rope) for has_rope in keys.by_layer("attention.rope_pattern", bool)]}


def smollm3_config(keys: Keys) -> Config:
    return decoder_config(keys, "smollm3", mlp_bias=False, **_rotary_layers(keys))


def seed_oss_config(keys: Keys) -> Config:
    return decoder_config(keys, "seed_oss", attention_out_bias=keys.has("attn_output.bias"))


def seed_oss_layer(config: Config) -> Views:
    yield from layer_norms(config, "post_attention_norm")
    yield from weights({f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"}, bias=config["attention_bias"])
    yield from weights({"self_attn.o_proj": "attn_output"}, bias=config["attention_out_bias"])
    yield from mlp()


def olmo_config(keys: Keys) -> Config:
    """OLMo 3's files say olmo2 too."""
    layers = windows(keys, 4)
    if not layers["sliding_window"]:
        return decoder_config(keys, "olmo2")
    config = decoder_config(keys, "olmo3", **layers)
    rope = config["rope_parameters"]
    local = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", float, rope["rope_theta"])}
    return config | {"rope_parameters": {"full_attention": rope, "sliding_attention": local}}


def olmo_layer(config: Config) -> Views:
    yield from weights({"post_attention_layernorm": "post_attention_norm"})
    yield from weights({"post_feedforward_layernorm": "post_ffw_norm"} | HEAD_NORMS)
    yield from attention(config)
    yield from mlp()


def minimax_config(keys: Keys) -> Config:
    require_sigmoid_router(keys)
    return decoder_config(keys, "minimax_m2", partial_rope=True, **expert_counts(keys))


def minimax_layer(config: Config) -> Views:
    yield from layer_norms(config)
    yield from attention(config)
    yield from weights(HEAD_NORMS)
    yield from experts()
    yield "mlp.e_score_correction_bias", View(("exp_probs_b.bias",))


def llama4_config(keys: Keys) -> Config:
    """The file has no keys for chunks or norms. llama.cpp gives the norms to all but Maverick, with its 128 experts."""
    if keys("attention.sliding_window", int, None) is not None:
        raise keys.unsupported("is a Llama 4 without its chunks")
    config = decoder_config(keys, "llama4_text", **expert_counts(keys) | _rotary_layers(keys))
    return with_divisors(keys, config) | {
        "intermediate_size": keys("expert_feed_forward_length"),
        "intermediate_size_mlp": config["intermediate_size"],
        "interleave_moe_layer_step": keys("interleave_moe_layer_step"),
        "use_qk_norm": config["num_local_experts"] != 128,
    }


def llama4_layer(config: Config) -> Views:
    """transformers holds each expert transposed."""
    yield from layer_norms(config)
    yield from attention(config)
    yield from mlp("feed_forward")
    yield from mlp("feed_forward.shared_expert", "_shexp")
    yield from weights({"feed_forward.router": "ffn_gate_inp"})
    for name, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
        stacks = tuple(f"ffn_{part}_exps.weight" for part in parts)
        yield f"feed_forward.experts.{name}_proj", View(stacks, finish=lambda stack: stack.swapaxes(1, 2))


def phi3_config(keys: Keys) -> Config:
    window = keys("attention.sliding_window", int, 0) or None
    config = decoder_config(keys, "phi3", partial_rope=True, sliding_window=window)
    original = keys("rope.scaling.original_context_length", Count, config["max_position_embeddings"])
    if long_factors := keys.floats("rope_factors_long.weight"):
        config["rope_parameters"].pop("factor", None)
        config["rope_parameters"] |= {
            "rope_type": "longrope",
            "long_factor": long_factors,
            "short_factor": keys.floats("rope_factors_short.weight"),
            "attention_factor": keys("rope.scaling.attn_factor", float, 1.0),
        }
    return config | {"original_max_position_embeddings": original}


def phi3_layer(config: Config) -> Views:
    yield from layer_norms(config)
    yield from weights({"self_attn.qkv_proj": "attn_qkv", "self_attn.o_proj": "attn_output"})
    yield from weights({"mlp.gate_up_proj": "ffn_up", "mlp.down_proj": "ffn_down"})


def gpt_oss_config(keys: Keys) -> Config:
    config = decoder_config(keys, "gpt_oss", **windows(keys, 2) | expert_counts(keys))
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)  # the first files had no key for it
    return config


def gpt_oss_layer(config: Config) -> Views:
    """transformers holds each expert transposed, with the rows of the gate and of what it multiplies in turns."""
    yield from layer_norms(config, "post_attention_norm")
    yield from attention(config)
    yield "self_attn.sinks", View(("attn_sinks.weight",))
    yield from weights({"mlp.router": "ffn_gate_inp"}, bias=True)
    for name, parts, rows in (("gate_up", ("gate", "up"), transposed(2, -1, 1)), ("down", ("down",), None)):
        stacks, biases = (tuple(f"ffn_{part}_exps.{kind}" for part in parts) for kind in ("weight", "bias"))
        yield f"mlp.experts.{name}_proj", View(stacks, rows, finish=lambda stack: stack.swapaxes(1, 2))
        yield f"mlp.experts.{name}_proj_bias", View(biases, rows)
