"""Gemma 2, 3 and 4."""

from typing import Any

from tercet.checkpoints.gguf.configs import decoder_config, windows
from tercet.checkpoints.gguf.keys import Config, Keys
from tercet.checkpoints.gguf.names import HEAD_NORMS, Views, attention, expert_stacks, mlp, norms, weights
from tercet.checkpoints.gguf.views import View
from tercet.core.config import Count

GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
GEMMA_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def _gemma(keys: Keys, model_type: str, default_cap: float = 0.0, **known: Any) -> Config:
    config = decoder_config(keys, model_type, **known)
    config["final_logit_softcapping"] = keys("final_logit_softcapping", float, default_cap) or None
    if model_type != "gemma2":
        local = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", float, 10_000.0)}
        config["rope_parameters"] = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    if keys.architecture in GEMMA_27B_LAYERS:  # no key has this, so llama.cpp too goes by the model's size
        is_27b = keys.layers == GEMMA_27B_LAYERS[keys.architecture]
        width = config["hidden_size"] // config["num_attention_heads"]
        config["query_pre_attn_scalar"] = width if is_27b else config["head_dim"]
    return config


def gemma2_config(keys: Keys) -> Config:
    """Its first files have no keys for the caps and the window, which are the same in every size."""
    known = windows(keys, 2, default_window=4096)
    known["attn_logit_softcapping"] = keys("attn_logit_softcapping", float, 50.0)
    return _gemma(keys, "gemma2", default_cap=30.0, **known)


def gemma3_config(keys: Keys) -> Config:
    return _gemma(keys, "gemma3_text", **windows(keys, 6))


def gemma_layer(config: Config) -> Views:
    yield from norms(config, GEMMA_NORMS | (HEAD_NORMS if config["model_type"] != "gemma2" else {}))
    yield from attention(config)
    yield from mlp()


def gemma4_config(keys: Keys) -> Config:
    """The last layer has no window, and the first has one."""
    inner, kv_heads = keys.by_layer("feed_forward_length"), keys.by_layer("attention.head_count_kv")
    sizes = {"intermediate_size": inner[0] or 1, "num_key_value_heads": kv_heads[0] or 1}
    config = _gemma(keys, "gemma4_text", **windows(keys, 6) | sizes)
    local_size, shared = keys("attention.key_length_swa"), keys("attention.shared_kv_layers", int, 0)
    if keys("rope.dimension_count_swa", Count, local_size) != local_size:
        raise keys.unsupported("rotates only a part of each head")
    divisors = keys.floats("rope_freqs.weight") or [1.0]  # the pairs that stand still have huge ones
    share = divisors.count(1.0) / len(divisors)
    config["rope_parameters"]["full_attention"] |= {"rope_type": "proportional", "partial_rotary_factor": share}
    if has_experts := bool(keys("expert_count", int, 0)):
        config |= {"num_experts": keys("expert_count"), "top_k_experts": keys("expert_used_count")}
        config["moe_intermediate_size"] = keys("expert_feed_forward_length")
    return config | {
        "head_dim": local_size,
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": kv_heads[-1],
        "attention_k_eq_v": any(f"blk.{i}.attn_v.weight" not in keys.file.tensors for i in range(keys.layers - shared)),
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": keys("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": keys.file.tensors["token_embd.weight"].shape[0],
        "enable_moe_block": has_experts,
    }


def gemma4_layer(config: Config) -> Views:
    yield from gemma_layer(config)
    yield "layer_scalar", View(("layer_output_scale.weight",))
    if config["hidden_size_per_layer_input"]:
        yield from weights({"per_layer_input_gate": "inp_gate", "per_layer_projection": "proj"})
        yield from weights({"post_per_layer_input_norm": "post_norm"})
    if config["enable_moe_block"]:
        yield from weights({f"post_feedforward_layernorm_{n}": f"post_ffw_norm_{n}" for n in (1, 2)})
        yield from weights({"pre_feedforward_layernorm_2": "pre_ffw_norm_2", "router.proj": "ffn_gate_inp"})
        yield "router.scale", View(("ffn_gate_inp.scale",))
        yield "router.per_expert_scale", View(("ffn_down_exps.scale",))
        yield from expert_stacks("experts.gate_up_proj", "experts.down_proj")
