"""Llama 4's text. Most layers attend within chunks, and the others to everything, without rotary positions."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from tercet.core.config import Count
from tercet.ops import Router, Values
from tercet.workers.layers import Branch, Builder, Matrix, Norm
from tercet.workers.layers.experts import Experts, routed_experts, stored_experts
from tercet.workers.layers.modules import Context, FeedForward, scale_tokens
from tercet.workers.layers.rope import sharpening
from tercet.workers.models.text.llama import Llama
from tercet.workers.models.text.smollm3 import SomeRopeConfig

DEFAULT_CONTEXT = 262_144  # Scout takes ten million tokens, for which the angles alone would fill 5 GB
BEST_SIGMOID = Router(count=1, sigmoid=True, normalize=False)


class Llama4Config(SomeRopeConfig, kw_only=True):
    head_dim: Count | None = 128
    rms_norm_eps: float = 1e-5
    intermediate_size_mlp: Count = 16384  # of the layers without experts
    num_local_experts: Count = 16
    num_experts_per_tok: Literal[1] = 1
    moe_layers: list[int] | None = None
    interleave_moe_layer_step: Count = 1
    use_qk_norm: bool = True
    attention_chunk_size: Count | None = 8192
    attn_temperature_tuning: bool | int = True  # the first configs say 4
    floor_scale: Count = 8192
    attn_scale: float = 0.1

    def window(self, layer: int) -> int | None:
        if self.layer_types is None:
            is_chunked = self.has_rope(layer)
        else:
            is_chunked = not self.is_full(layer, "chunked_attention", 1)
        return self.attention_chunk_size if is_chunked else None

    def has_experts(self, layer: int) -> bool:
        if self.moe_layers is None:
            return (layer + 1) % self.interleave_moe_layer_step == 0
        return layer in self.moe_layers


@dataclass(kw_only=True)
class WeightedInputExperts(Branch):
    """The sigmoid of the router's score multiplies the input of a token's one expert, and not its result."""

    experts: Experts
    shared: FeedForward

    def __call__(self, x: Values, context: Context) -> Tensor:
        ops, x = self.ops, self.ops.apply_scales(x)
        weights = ops.route(self.experts.scores(x, context.adapters), BEST_SIGMOID).weights
        routed = self.experts(scale_tokens(ops, x, weights), context, routed_by=x)
        return ops.add(routed, ops.apply_scales(self.shared.finish(self.shared(x, context), context)))


class Llama4(Llama):
    config: Llama4Config
    config_class = Llama4Config
    defaults: ClassVar = {"rope_theta": 500_000.0, "num_key_value_heads": 8, "max_position_embeddings": 131072}

    def default_length(self, longest: int) -> int:
        return min(longest, DEFAULT_CONTEXT)

    def set_positions(self, build: Builder, settings: dict[str, Any]) -> int:
        length = super().set_positions(build, settings)
        counts = torch.arange(1, length + 1, device=build.ops.device)
        self.more_tables = [sharpening(counts, self.config.floor_scale, self.config.attn_scale)]
        return length

    def projection(self, build: Builder, name: str, heads: int, *, bias: bool = False) -> Matrix:
        """`ops` rotates the halves of a head against each other, so neighbours that form a pair are moved apart."""
        matrix = super().projection(build, name, heads, bias=bias)
        if name.endswith("v_proj"):
            return matrix
        return matrix.take(torch.arange(len(matrix.weight)).view(heads, -1, 2).mT.flatten())

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, bias, window = self.config, self.config.attention_bias, self.config.window(index)
        branch = self.self_attention(
            build, norm, f"{layer}.self_attn", bias=bias, out_bias=bias, window=window, chunked=window is not None
        )
        if not config.has_rope(index):
            branch.angles = None
            branch.query_scales = 1 if config.attn_temperature_tuning else None
        elif config.use_qk_norm:  # it has no weights, so it may come before the rotation
            plain = Norm(build.ops, build.keep(torch.ones(config.head_size)), None, config.rms_norm_eps)
            branch.qk_norms = plain, plain
        return branch

    def feed_forward(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, name, count = self.config, f"{layer}.feed_forward", self.config.num_local_experts
        if not config.has_experts(index):
            return self.mlp(build, norm, name, config.intermediate_size_mlp)
        shared = self.mlp(build, None, f"{name}.shared_expert", config.intermediate_size)
        scores = build.matrix(f"{name}.router", count, self.hidden_size)
        stored = stored_experts(build, name, (count, config.intermediate_size, self.hidden_size), transposed=True)
        experts = routed_experts(build, norm, scores, Router(count=1), stored, shared.activation)  # whose weight is 1
        return WeightedInputExperts(
            ops=build.ops, parallel=build.parallel, norm=norm, out=None, experts=experts, shared=shared
        )
