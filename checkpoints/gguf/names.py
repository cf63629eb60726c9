"""The tensors that each architecture may have, under transformers' names and in its order of rows.

A name may come twice, because llama.cpp's converter has stored some tensors in more than one way.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tercet.checkpoints.gguf.views import Floats, Indices, Order, View, transposed, within

Config = dict[str, Any]
Views = Iterator[tuple[str, View]]

HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
GEMMA_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
NORMS_LESS_ONE = ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")  # the file holds the whole weight


def outer_views(config: Config) -> Views:
    """Those outside the layers."""
    yield from _weights({"model.embed_tokens": "token_embd", "lm_head": "output"})
    if config["model_type"] == "lfm2":
        yield from _weights({"model.embedding_norm": "token_embd_norm"})
    else:
        yield from _norms(config, {"model.norm": "output_norm"})
    if "num_labels" in config.get("gguf_pooling", ()):
        yield from _weights({"score": "cls.output"}, finish=np.atleast_2d)
    if config.get("hidden_size_per_layer_input"):
        yield from _weights({"model.embed_tokens_per_layer": "per_layer_token_embd"})
        yield from _weights({"model.per_layer_model_projection": "per_layer_model_proj"})
        yield from _weights({"model.per_layer_projection_norm": "per_layer_proj_norm"})


def mtp_views(config: Config, layer: list[tuple[str, View]]) -> Views:
    """Those of the first MTP head, within its block, given an ordinary layer's. It shares the model's tables."""
    if config["model_type"].startswith("qwen"):
        name, projection = "mtp.layers.0", "mtp.fc"
        norms = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    else:
        name = f"model.layers.{config['num_hidden_layers']}"
        projection = f"{name}.eh_proj"
        norms = [f"{name}.enorm", f"{name}.hnorm", f"{name}.shared_head.norm"]
    yield from _weights({projection: "nextn.eh_proj"})
    yield from _norms(config, dict(zip(norms, ["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"], strict=True)))
    for part, view in layer:
        yield f"{name}.{part}", view


def _weights(names: dict[str, str], *, bias: bool = False, **more: Any) -> Views:
    for name, stored in names.items():
        for part in ("weight", "bias") if bias else ("weight",):
            yield f"{name}.{part}", View((f"{stored}.{part}",), **more)


def _norms(config: Config, names: dict[str, str]) -> Views:
    return _weights(names, finish=(lambda weight: weight - 1) if config["model_type"] in NORMS_LESS_ONE else None)


def _layer_norms(config: Config, second: str = "ffn_norm") -> Views:
    return _norms(config, {"input_layernorm": "attn_norm", "post_attention_layernorm": second})


def _attention(config: Config, *, rotates_neighbours: bool = False) -> Views:
    bias = config["attention_bias"]
    qkv_bias = bias or config["model_type"] == "qwen2"
    order = transposed(-1, config["head_dim"] // 2, 2, 1) if rotates_neighbours else None  # `ops` rotates halves
    yield from _weights({"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k"}, bias=qkv_bias, rows=order)
    yield from _weights({"self_attn.v_proj": "attn_v"}, bias=qkv_bias)
    yield from _weights({"self_attn.o_proj": "attn_output"}, bias=bias and config["model_type"] != "glm4_moe")


def _mlp(name: str = "mlp", suffix: str = "", *, bias: bool = False) -> Views:
    return _weights({f"{name}.{part}_proj": f"ffn_{part}{suffix}" for part in ("gate", "up", "down")}, bias=bias)


def _expert_stacks(into: str, down: str) -> Views:
    yield into, View(("ffn_gate_exps.weight", "ffn_up_exps.weight"))
    yield into, View(("ffn_gate_up_exps.weight",))
    yield down, View(("ffn_down_exps.weight",))


def _experts() -> Views:
    yield from _weights({"mlp.gate": "ffn_gate_inp"})
    yield from _expert_stacks("mlp.experts.gate_up_proj", "mlp.experts.down_proj")


def _convolution(name: str, stored: str, rows: Order | None = None) -> Views:
    return _weights({name: stored}, rows=rows, finish=lambda kernel: kernel[:, None])


def _decay_log(rates: Floats) -> Floats:
    return np.log(-rates.ravel())


def llama(config: Config) -> Views:
    yield from _layer_norms(config)
    yield from _attention(config, rotates_neighbours=True)
    yield from _experts() if config["model_type"] == "mixtral" else _mlp(bias=config["mlp_bias"])


def qwen(config: Config) -> Views:
    yield from _layer_norms(config)
    yield from _attention(config)
    yield from _weights(HEAD_NORMS if config["model_type"] != "qwen2" else {})
    yield from _experts() if config["model_type"] == "qwen3_moe" else _mlp()


def phi3(config: Config) -> Views:
    yield from _layer_norms(config)
    yield from _weights({"self_attn.qkv_proj": "attn_qkv", "self_attn.o_proj": "attn_output"})
    yield from _weights({"mlp.gate_up_proj": "ffn_up", "mlp.down_proj": "ffn_down"})


def gemma(config: Config) -> Views:
    yield from _norms(config, GEMMA_NORMS | (HEAD_NORMS if config["model_type"] != "gemma2" else {}))
    yield from _attention(config)
    yield from _mlp()


def gemma4(config: Config) -> Views:
    yield from gemma(config)
    yield "layer_scalar", View(("layer_output_scale.weight",))
    if config["hidden_size_per_layer_input"]:
        yield from _weights({"per_layer_input_gate": "inp_gate", "per_layer_projection": "proj"})
        yield from _weights({"post_per_layer_input_norm": "post_norm"})
    if config["enable_moe_block"]:
        yield from _weights({f"post_feedforward_layernorm_{n}": f"post_ffw_norm_{n}" for n in (1, 2)})
        yield from _weights({"pre_feedforward_layernorm_2": "pre_ffw_norm_2", "router.proj": "ffn_gate_inp"})
        yield "router.scale", View(("ffn_gate_inp.scale",))
        yield "router.per_expert_scale", View(("ffn_down_exps.scale",))
        yield from _expert_stacks("experts.gate_up_proj", "experts.down_proj")


def gpt_oss(config: Config) -> Views:
    """transformers holds each expert transposed, with the rows of the gate and of what it multiplies in turns."""
    yield from _layer_norms(config, "post_attention_norm")
    yield from _attention(config)
    yield "self_attn.sinks", View(("attn_sinks.weight",))
    yield from _weights({"mlp.router": "ffn_gate_inp"}, bias=True)
    for name, parts, rows in (("gate_up", ("gate", "up"), transposed(2, -1, 1)), ("down", ("down",), None)):
        weights, biases = (tuple(f"ffn_{part}_exps.{kind}" for part in parts) for kind in ("weight", "bias"))
        yield f"mlp.experts.{name}_proj", View(weights, rows, finish=lambda stack: stack.swapaxes(1, 2))
        yield f"mlp.experts.{name}_proj_bias", View(biases, rows)


def _dense_or_grouped_experts() -> Views:
    yield from _mlp()
    yield from _experts()
    yield from _mlp("mlp.shared_experts", "_shexp")
    yield "mlp.gate.e_score_correction_bias", View(("exp_probs_b.bias",))


def glm4_moe(config: Config) -> Views:
    yield from _layer_norms(config, "post_attention_norm")
    yield from _attention(config)
    yield from _weights(HEAD_NORMS if config["use_qk_norm"] else {})
    yield from _dense_or_grouped_experts()


def deepseek(config: Config) -> Views:
    def join(keys: Floats, values: Floats) -> Floats:
        by_head: Floats = np.concatenate([keys.swapaxes(1, 2), values], 1)
        return by_head.reshape(-1, values.shape[2])

    yield from _layer_norms(config)
    yield from _weights({f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "q_a", "q_b", "kv_b")})
    yield from _weights({f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in ("q_a", "kv_a")})
    yield from _weights({"self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa", "self_attn.o_proj": "attn_output"})
    # The engine multiplies by the two stacks as they are, and transformers needs them joined.
    yield from _weights({"self_attn.k_b_proj": "attn_k_b", "self_attn.v_b_proj": "attn_v_b"})
    yield "self_attn.kv_b_proj.weight", View(("attn_k_b.weight", "attn_v_b.weight"), join=join)
    yield from _dense_or_grouped_experts()


def qwen3_5(config: Config) -> Views:
    """The file has the first value head of every key head, then the second, and so on."""
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    keys, values = 2 * key_heads * config["linear_key_head_dim"], heads * config["linear_value_head_dim"]
    by_key = transposed(heads // key_heads, key_heads, -1)

    def after_keys(indices: Indices) -> Indices:
        return np.concatenate([indices[:keys], by_key(indices[keys:])])

    yield from _qwen3_5_layer(config, by_key, after_keys)
    for stored, part, rows in (
        ("ssm_beta", "b", by_key),
        ("ssm_alpha", "a", by_key),
        ("ssm_beta_alpha", "b", within(slice(heads), by_key)),
        ("ssm_beta_alpha", "a", within(slice(heads, None), by_key)),
        ("attn_qkv_gate", "qkv", within(slice(keys + values), after_keys)),
        ("attn_qkv_gate", "z", within(slice(keys + values, None), by_key)),
    ):
        yield from _weights({f"linear_attn.in_proj_{part}": stored}, rows=rows)


def qwen3_next(config: Config) -> Views:
    """It is read as a Qwen3.5, from which it differs only in how these matrices are fused."""
    key_heads, size = config["linear_num_key_heads"], config["linear_key_head_dim"]
    heads = config["linear_num_value_heads"] // key_heads
    values = heads * config["linear_value_head_dim"]

    def of_each_key_head(*ends: int) -> Order:
        return lambda rows: np.concatenate(np.split(rows.reshape(key_heads, -1), ends, axis=1)[1:-1], axis=None)

    yield from _qwen3_5_layer(config, None, None)
    for stored, part, rows in (
        ("ssm_ba", "b", of_each_key_head(0, heads)),
        ("ssm_ba", "a", of_each_key_head(heads, 2 * heads)),
        ("ssm_in", "qkv", of_each_key_head(0, size, 2 * size, 2 * size + values)),
        ("ssm_in", "z", of_each_key_head(2 * size + values, 2 * size + 2 * values)),
    ):
        yield from _weights({f"linear_attn.in_proj_{part}": stored}, rows=rows)


def _qwen3_5_layer(config: Config, values: Order | None, channels: Order | None) -> Views:
    yield from _layer_norms(config, "post_attention_norm")
    yield from _attention(config)
    yield from _norms(config, HEAD_NORMS)
    yield from _weights({"linear_attn.in_proj_qkv": "attn_qkv"}, rows=channels)
    yield from _weights({"linear_attn.in_proj_z": "attn_gate"}, rows=values)
    yield from _weights({"linear_attn.out_proj": "ssm_out"}, columns=values)
    yield from _weights({"linear_attn.norm": "ssm_norm"})
    yield from _convolution("linear_attn.conv1d", "ssm_conv1d", channels)
    yield "linear_attn.A_log", View(("ssm_a",), values, finish=_decay_log)
    yield "linear_attn.dt_bias", View(("ssm_dt.bias",), values)
    if config["model_type"] == "qwen3_5_text":
        yield from _mlp()
        return
    yield from _experts()
    yield from _mlp("mlp.shared_expert", "_shexp")
    yield from _weights({"mlp.shared_expert_gate": "ffn_gate_inp_shexp"}, finish=np.atleast_2d)


def granite(config: Config) -> Views:
    yield from _layer_norms(config)
    yield from _attention(config, rotates_neighbours=True)
    yield from _weights({"mamba.in_proj": "ssm_in", "mamba.out_proj": "ssm_out"})
    yield from _weights({"mamba.norm": "ssm_norm"}, finish=np.ravel)
    yield from _convolution("mamba.conv1d", "ssm_conv1d")
    yield "mamba.conv1d.bias", View(("ssm_conv1d.bias",))
    yield "mamba.A_log", View(("ssm_a",), finish=_decay_log)
    yield "mamba.D", View(("ssm_d",), finish=np.ravel)
    yield "mamba.dt_bias", View(("ssm_dt.bias",))
    suffix = "_shexp" if config["num_local_experts"] else ""
    yield "shared_mlp.input_linear.weight", View((f"ffn_gate{suffix}.weight", f"ffn_up{suffix}.weight"))
    yield from _weights({"shared_mlp.output_linear": f"ffn_down{suffix}"})
    if config["num_local_experts"]:
        yield from _weights({"block_sparse_moe.router.layer": "ffn_gate_inp"})
        yield from _expert_stacks("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight")


def lfm2(config: Config) -> Views:
    yield from _weights({"operator_norm": "attn_norm", "ffn_norm": "ffn_norm", "self_attn.out_proj": "attn_output"})
    yield from _weights({f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"})
    yield from _weights({f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in "qk"})
    yield from _weights({f"conv.{part}_proj": f"shortconv.{part}_proj" for part in ("in", "out")})
    yield from _convolution("conv.conv", "shortconv.conv")
    yield from _weights({"feed_forward.w1": "ffn_gate", "feed_forward.w3": "ffn_up", "feed_forward.w2": "ffn_down"})
