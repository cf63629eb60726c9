"""The tensors that architectures share, under transformers' names and in its order of rows.

A name may come twice, because llama.cpp's converter has stored some tensors in more than one way.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tercet.checkpoints.gguf.keys import Config
from tercet.checkpoints.gguf.views import Floats, Order, View, transposed
from tercet.checkpoints.mtp_names import NEMOTRON_NAMES, QWEN_NAMES, deepseek_names

Views = Iterator[tuple[str, View]]
HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
# The model types whose files hold a norm's whole weight.
NORMS_LESS_ONE = ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text", "qwen4_exp_text")


def outer_views(config: Config) -> Views:
    """Those outside the layers."""
    yield from weights({"model.embed_tokens": "token_embd", "lm_head": "output"})
    if config["model_type"] in ("lfm2", "lfm2_moe"):
        yield from weights({"model.embedding_norm": "token_embd_norm"})
    else:
        yield from norms(config, {"model.norm": "output_norm"})
    if "num_labels" in config.get("gguf_pooling", ()):
        yield from weights({"score": "cls.output"}, finish=np.atleast_2d)
    if config.get("hidden_size_per_layer_input"):
        yield from weights({"model.embed_tokens_per_layer": "per_layer_token_embd"})
        yield from weights({"model.per_layer_model_projection": "per_layer_model_proj"})
        yield from weights({"model.per_layer_projection_norm": "per_layer_proj_norm"})


def mtp_views(config: Config, layer: list[tuple[str, View]], index: int) -> Views:
    """Those of the first MTP head, within its block, given an ordinary layer's. It shares the model's tables."""
    if config["model_type"].startswith("qwen"):
        names = QWEN_NAMES
    elif config["model_type"] == "nemotron_h":  # its block holds two layers, of attention and of experts
        names = NEMOTRON_NAMES
        layer = [(f"{number}.{part}", view) for number in (0, 1) for part, view in layer]
        layer += weights({"1.norm": "post_attention_norm"})
    else:
        names = deepseek_names(index)
    yield from weights({names.projection: "nextn.eh_proj"})
    yield from norms(config, {names.embedding_norm: "nextn.enorm", names.state_norm: "nextn.hnorm"})
    yield from norms(config, {names.final_norm: "nextn.shared_head_norm"})
    for part, view in layer:
        yield f"{names.layer}.{part}", view


def weights(names: dict[str, str], *, bias: bool = False, **more: Any) -> Views:
    for name, stored in names.items():
        for part in ("weight", "bias") if bias else ("weight",):
            yield f"{name}.{part}", View((f"{stored}.{part}",), **more)


def norms(config: Config, names: dict[str, str]) -> Views:
    return weights(names, finish=(lambda weight: weight - 1) if config["model_type"] in NORMS_LESS_ONE else None)


def layer_norms(config: Config, second: str = "ffn_norm") -> Views:
    return norms(config, {"input_layernorm": "attn_norm", "post_attention_layernorm": second})


def attention(config: Config, *, rotates_neighbours: bool = False) -> Views:
    bias = config["attention_bias"]
    qkv_bias = bias or config["model_type"] == "qwen2"
    order = transposed(-1, config["head_dim"] // 2, 2, 1) if rotates_neighbours else None  # `ops` rotates halves
    yield from weights({"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k"}, bias=qkv_bias, rows=order)
    yield from weights({"self_attn.v_proj": "attn_v"}, bias=qkv_bias)
    yield from weights({"self_attn.o_proj": "attn_output"}, bias=bias and config["model_type"] != "glm4_moe")


def mlp(name: str = "mlp", suffix: str = "", *, bias: bool = False) -> Views:
    return weights({f"{name}.{part}_proj": f"ffn_{part}{suffix}" for part in ("gate", "up", "down")}, bias=bias)


def expert_stacks(into: str, down: str) -> Views:
    yield into, View(("ffn_gate_exps.weight", "ffn_up_exps.weight"))
    yield into, View(("ffn_gate_up_exps.weight",))
    yield down, View(("ffn_down_exps.weight",))


def experts() -> Views:
    yield from weights({"mlp.gate": "ffn_gate_inp"})
    yield from expert_stacks("mlp.experts.gate_up_proj", "mlp.experts.down_proj")


def convolution(name: str, stored: str, rows: Order | None = None) -> Views:
    return weights({name: stored}, rows=rows, finish=lambda kernel: kernel[:, None])


def decay_log(rates: Floats) -> Floats:
    return np.log(-rates.ravel())
