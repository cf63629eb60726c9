"""Granite 4: Mamba 2 with attention in some layers, and a shared feed-forward layer with or without experts."""

import math
from typing import Any

from tercet.core.config import Count
from tercet.ops import Router
from tercet.workers.layers import Branch, Builder, Norm
from tercet.workers.layers.builder import activation_named
from tercet.workers.layers.experts import routed_experts, stored_experts
from tercet.workers.layers.recurrent import Mamba2, ScanShape, scanning_fields, stored_kernel
from tercet.workers.models.text.llama import Llama, LlamaConfig

NO_STEP_LIMITS = (None, [0, math.inf], [0, {"__float__": "Infinity"}])  # the last is how transformers saves it


class GraniteConfig(LlamaConfig, kw_only=True):
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0
    position_embedding_type: str | None = None
    num_local_experts: int = 8
    num_experts_per_tok: int = 2
    shared_intermediate_size: Count = 1024
    mamba_n_heads: Count = 128
    mamba_n_groups: Count = 1
    mamba_d_state: Count = 256
    mamba_d_conv: Count = 4
    mamba_expand: Count = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: list[Any] | None = None


class Granite(Llama):
    config: GraniteConfig
    config_class = GraniteConfig

    def __init__(self, build: Builder, settings: dict[str, Any] | None = None) -> None:
        super().__init__(build, settings)
        if self.config.time_step_limit not in NO_STEP_LIMITS:
            raise ValueError("The config has a time_step_limit, which is not supported.")
        if self.config.position_embedding_type != "rope":
            self.angles = None
        self.embedding_scale = self.config.embedding_multiplier
        if self.stack.final_norm and build.checkpoint.needs_logits:  # a pooler takes the states as they are
            self.stack.final_norm.weight /= self.config.logits_scaling
        for layer in self.stack.layers:
            for branch in layer:
                branch.out_scale = self.config.residual_multiplier

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config = self.config
        if config.layer_types is None or not config.is_full(index, "linear_attention", 1):
            return self._mamba(build, norm, f"{layer}.mamba")
        bias, scale = config.attention_bias, config.attention_multiplier
        return self.self_attention(build, norm, f"{layer}.self_attn", bias=bias, out_bias=bias, scale=scale)

    def feed_forward(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, hidden, inner = self.config, self.hidden_size, self.config.shared_intermediate_size
        into = build.matrix(f"{layer}.shared_mlp.input_linear", 2 * inner, hidden).chunks(2)
        down = build.matrix(f"{layer}.shared_mlp.output_linear", hidden, inner)
        shared = build.feed_forward(norm, into, down, config.hidden_act)
        if (count := config.num_local_experts) <= 0:
            return shared
        name, stacks = f"{layer}.block_sparse_moe", ("input_linear.weight", "output_linear.weight")
        stored = stored_experts(build, name, (count, config.intermediate_size, hidden), stacks=stacks)
        scores, router = build.matrix(f"{name}.router.layer", count, hidden), Router(count=config.num_experts_per_tok)
        branch = routed_experts(build, norm, scores, router, stored, shared.activation)
        branch.shared = shared
        return branch

    def _mamba(self, build: Builder, norm: Norm, name: str) -> Branch:
        """Mamba's C, B and x are the queries, keys and values of `Ops.scan`."""
        config, hidden, bias = self.config, self.hidden_size, self.config.mamba_proj_bias
        heads, groups, inner = config.mamba_n_heads, config.mamba_n_groups, config.mamba_expand * hidden
        shape = ScanShape(heads, groups, config.mamba_d_state, inner // heads, config.mamba_d_conv)
        sizes = (inner, shape.keys, shape.keys)
        stored = build.matrix(f"{name}.in_proj", inner + sum(sizes) + heads, hidden, bias=bias)
        gate, x, b, c, steps = stored.split(inner, *sizes, heads)
        kernel = stored_kernel(build, f"{name}.conv1d", sum(sizes), shape.taps, bias=config.mamba_conv_bias)
        out = build.matrix(f"{name}.out_proj", hidden, inner, bias=bias)
        whole = self.norm(build, f"{name}.norm", inner)
        return Mamba2(
            **scanning_fields(build, name, shape, [c, b, x, gate, steps], kernel.split(*sizes)[::-1], out, skips=True),
            norm=norm,
            activation=activation_named(config.hidden_act),
            group_norms=[Norm(build.ops, part, None, whole.eps) for part in whole.weight.chunk(groups)],
            inner_size=inner,
        )
