"""The families with layers of Mamba 2 or of short convolutions."""

import numpy as np

from tercet.checkpoints.gguf.configs import decoder_config, expert_counts, grouped_experts, require_sigmoid_router
from tercet.checkpoints.gguf.keys import Config, Keys
from tercet.checkpoints.gguf.names import Views, attention, convolution, decay_log, expert_stacks, layer_norms, weights
from tercet.checkpoints.gguf.views import View


def _hybrid(keys: Keys, other: str) -> Config:
    """The layers of the `other` kind have no heads of keys."""
    counts = keys.by_layer("attention.head_count_kv")
    layer_types = ["full_attention" if count else other for count in counts]
    return {"layer_types": layer_types, "num_key_value_heads": max(*counts, 1)}


def granite_config(keys: Keys) -> Config:
    config = decoder_config(keys, "granitemoehybrid", **_hybrid(keys, "linear_attention"))
    if "linear_attention" in config["layer_types"]:
        config |= {
            "mamba_n_heads": keys("ssm.time_step_rank"),
            "mamba_n_groups": keys("ssm.group_count"),
            "mamba_d_state": keys("ssm.state_size"),
            "mamba_d_conv": keys("ssm.conv_kernel"),
            "mamba_expand": keys("ssm.inner_size") // config["hidden_size"],
            "mamba_conv_bias": keys.has("ssm_conv1d.bias"),
        }
    return config | {
        "num_local_experts": keys("expert_count", int, 0),
        "num_experts_per_tok": keys("expert_used_count", int, 0),
        "shared_intermediate_size": keys("expert_shared_feed_forward_length", int, 0) or config["intermediate_size"],
        "position_embedding_type": "rope" if keys("rope.scaling.finetuned", bool, True) else None,
        "attention_multiplier": keys("attention.scale", float, 0.0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys("embedding_scale", float, 0.0) or 1.0,
        "residual_multiplier": keys("residual_scale", float, 0.0) or 1.0,
        "logits_scaling": keys("logit_scale", float, 0.0) or 1.0,
    }


def granite_moe_config(keys: Keys) -> Config:
    """With a shared feed-forward layer, it is a Granite 4 that has attention in every layer."""
    config = granite_config(keys)
    return config if keys.has("ffn_up_shexp.weight") else config | {"model_type": "granitemoe"}


def _mamba(name: str) -> Views:
    yield from weights({f"{name}.in_proj": "ssm_in", f"{name}.out_proj": "ssm_out"})
    yield from weights({f"{name}.norm": "ssm_norm"}, finish=np.ravel)
    yield from convolution(f"{name}.conv1d", "ssm_conv1d")
    yield f"{name}.conv1d.bias", View(("ssm_conv1d.bias",))
    yield f"{name}.A_log", View(("ssm_a",), finish=decay_log)
    yield f"{name}.D", View(("ssm_d",), finish=np.ravel)
    yield f"{name}.dt_bias", View(("ssm_dt.bias",))


def granite_layer(config: Config) -> Views:
    yield from layer_norms(config)
    yield from attention(config, rotates_neighbours=True)
    yield from _mamba("mamba")
    suffix = "_shexp" if config["num_local_experts"] else ""
    yield "shared_mlp.input_linear.weight", View((f"ffn_gate{suffix}.weight", f"ffn_up{suffix}.weight"))
    yield from weights({"shared_mlp.output_linear": f"ffn_down{suffix}"})
    if config["num_local_experts"]:
        yield from weights({"block_sparse_moe.router.layer": "ffn_gate_inp"})
        yield from expert_stacks("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight")


def nemotron_config(keys: Keys) -> Config:
    """A layer is of the kind whose size it has: heads of keys, a feed-forward layer's width, or neither."""
    kv_heads, widths = keys.by_layer("attention.head_count_kv"), keys.by_layer("feed_forward_length")
    has_experts, heads = bool(keys("expert_count", int, 0)), keys("ssm.time_step_rank")
    pattern = ""
    for count, width in zip(kv_heads, widths, strict=True):
        if width:
            pattern += "E" if has_experts else "-"
        else:
            pattern += "*" if count else "M"
    known: Config = {"intermediate_size": max(*widths, 1), "num_key_value_heads": max(*kv_heads, 1)}
    if epsilon := keys("attention.layer_norm_epsilon", float, 0.0):  # not every file repeats it for RMS norms
        known["rms_norm_eps"] = epsilon
    config = decoder_config(keys, "nemotron_h", partial_rope=True, **known)
    del config["rope_parameters"]  # which the converter writes, and no layer uses
    if has_experts:
        config |= grouped_experts(keys) | {
            "moe_shared_expert_intermediate_size": keys("expert_shared_feed_forward_length"),
            "moe_latent_size": keys("moe_latent_size", int, 0) or None,
        }
    return config | {
        "hybrid_override_pattern": pattern,
        "layer_norm_epsilon": config["rms_norm_eps"],
        "mamba_num_heads": heads,
        "mamba_head_dim": keys("ssm.inner_size") // heads,
        "n_groups": keys("ssm.group_count"),
        "ssm_state_size": keys("ssm.state_size"),
        "conv_kernel": keys("ssm.conv_kernel"),
        "use_conv_bias": keys.has("ssm_conv1d.bias"),
    }


def nemotron_outer(config: Config) -> Views:
    return weights({"model.embeddings": "token_embd", "model.norm_f": "output_norm", "lm_head": "output"})


def nemotron_layer(config: Config) -> Views:
    yield from weights({"norm": "attn_norm", "mixer.gate": "ffn_gate_inp"})
    yield from _mamba("mixer")
    for name, view in attention(config, rotates_neighbours=True):
        yield name.replace("self_attn", "mixer"), view
    for part in ("up", "down"):
        yield from weights({f"mixer.{part}_proj": f"ffn_{part}"})
        yield from weights({f"mixer.shared_experts.{part}_proj": f"ffn_{part}_shexp"})
        yield f"mixer.experts.{part}_proj", View((f"ffn_{part}_exps.weight",))
    yield from weights({"mixer.fc1_latent_proj": "ffn_latent_down", "mixer.fc2_latent_proj": "ffn_latent_up"})
    yield "mixer.gate.e_score_correction_bias", View(("exp_probs_b.bias",))


def lfm2_config(keys: Keys) -> Config:
    if keys("attention.sliding_window", int, 0):
        raise keys.unsupported("is an LFM2 with windows")
    config = decoder_config(keys, "lfm2", conv_L_cache=keys("shortconv.l_cache"), **_hybrid(keys, "conv"))
    return config | {"norm_eps": config["rms_norm_eps"], "block_auto_adjust_ff_dim": False}


def lfm2_moe_config(keys: Keys) -> Config:
    require_sigmoid_router(keys)
    return lfm2_config(keys) | {
        "model_type": "lfm2_moe",
        **expert_counts(keys, "num_experts"),
        "num_dense_layers": keys("leading_dense_block_count", int, 0),
        "moe_intermediate_size": keys("expert_feed_forward_length"),
    }


def lfm2_moe_layer(config: Config) -> Views:
    yield from lfm2_layer(config)
    yield from weights({"feed_forward.gate": "ffn_gate_inp"})
    yield from expert_stacks("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj")
    yield "feed_forward.expert_bias", View(("exp_probs_b.bias",))


def lfm2_layer(config: Config) -> Views:
    yield from weights({"operator_norm": "attn_norm", "ffn_norm": "ffn_norm", "self_attn.out_proj": "attn_output"})
    yield from weights({f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"})
    yield from weights({f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in "qk"})
    yield from weights({f"conv.{part}_proj": f"shortconv.{part}_proj" for part in ("in", "out")})
    yield from convolution("conv.conv", "shortconv.conv")
    yield from weights({"feed_forward.w1": "ffn_gate", "feed_forward.w3": "ffn_up", "feed_forward.w2": "ffn_down"})
