"""gpt-oss: attention sinks, a window in every other layer, and experts that are usually stored in MXFP4."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch

from tercet.core.config import Count
from tercet.ops import Router
from tercet.ops.interface import SWIGLU_ALPHA, SWIGLU_LIMIT
from tercet.workers.layers import Branch, Builder, Matrix, Norm
from tercet.workers.layers.experts import StoredExperts, routed_experts
from tercet.workers.models.text.llama import Llama, LlamaConfig

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(LlamaConfig, kw_only=True):
    head_dim: Count | None = 64
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: int | None = 128
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: float = SWIGLU_ALPHA
    swiglu_limit: float = SWIGLU_LIMIT


class GptOss(Llama):
    config: GptOssConfig
    config_class = GptOssConfig
    defaults: ClassVar[dict[str, Any]] = {"rope_theta": 150_000.0, "rope_parameters": YARN}

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, name, bias = self.config, f"{layer}.self_attn", self.config.attention_bias
        heads = config.num_attention_heads
        sinks = build.keep(build.tensors.read(f"{name}.sinks", heads)[build.parallel.share(heads)])
        window = None if config.is_full(index, "sliding_attention", 2) else config.sliding_window
        return self.self_attention(build, norm, name, bias=bias, out_bias=bias, window=window, sinks=sinks)

    def feed_forward(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, hidden, inner = self.config, self.hidden_size, self.config.intermediate_size
        if (config.swiglu_alpha, config.swiglu_limit) != (SWIGLU_ALPHA, SWIGLU_LIMIT):
            raise ValueError(
                f"Only a swiglu_alpha of {SWIGLU_ALPHA} and a swiglu_limit of {SWIGLU_LIMIT} are supported."
            )
        into = self._stack(build, f"{layer}.mlp.experts.gate_up_proj", 2 * inner, hidden)
        alternate_rows = torch.arange(2 * inner).view(-1, 2).T  # the gate's, and those that it multiplies
        stored = StoredExperts(
            lambda expert: list(map(into(expert).take, alternate_rows)),
            self._stack(build, f"{layer}.mlp.experts.down_proj", hidden, inner),
        )
        scores = build.matrix(f"{layer}.mlp.router", config.num_local_experts, hidden, bias=True)
        return routed_experts(build, norm, scores, Router(count=config.num_experts_per_tok), stored, "clamped_swiglu")

    def _stack(self, build: Builder, name: str, rows: int, columns: int) -> Callable[[int], Matrix]:
        count = self.config.num_local_experts
        weights = build.tensors.stacked(name, count, rows, columns, transposed=True)
        biases = build.tensors.read(f"{name}_bias", count, rows)
        return lambda expert: Matrix(weights(expert), biases[expert])
