"""Granite: a Llama with four multipliers. Some have experts, and Granite 4 has Mamba 2 in most layers."""

from typing import Any

from tercet.core.config import Count
from tercet.ops import Router
from tercet.workers.layers import Branch, Builder, Norm
from tercet.workers.layers.builder import activation_named
from tercet.workers.layers.experts import Experts, routed_experts, stored_experts
from tercet.workers.layers.recurrent import ScanShape, check_step_limit, mamba2
from tercet.workers.models.text.llama import Llama, LlamaConfig


class GraniteConfig(LlamaConfig, kw_only=True):
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0
    num_local_experts: int = 8
    num_experts_per_tok: int = 2


class GraniteHybridConfig(GraniteConfig, kw_only=True):
    position_embedding_type: str | None = None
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
        self.embedding_scale = self.config.embedding_multiplier
        if self.stack.final_norm and build.checkpoint.needs_logits:  # a pooler takes the states as they are
            self.stack.final_norm.weight /= self.config.logits_scaling
        for layer in self.stack.layers:
            for branch in layer:
                branch.out_scale = self.config.residual_multiplier

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        bias, scale = self.config.attention_bias, self.config.attention_multiplier
        return self.self_attention(build, norm, f"{layer}.self_attn", bias=bias, out_bias=bias, scale=scale)


class GraniteMoe(Granite):
    def feed_forward(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        return self.experts(build, norm, f"{layer}.block_sparse_moe")

    def experts(self, build: Builder, norm: Norm, name: str) -> Experts:
        config, hidden, count = self.config, self.hidden_size, self.config.num_local_experts
        stacks = ("input_linear.weight", "output_linear.weight")
        stored = stored_experts(build, name, (count, config.intermediate_size, hidden), stacks=stacks)
        scores, router = build.matrix(f"{name}.router.layer", count, hidden), Router(count=config.num_experts_per_tok)
        return routed_experts(build, norm, scores, router, stored, activation_named(config.hidden_act))


class GraniteHybrid(GraniteMoe):
    """Every layer has a shared feed-forward layer, with or without experts."""

    config: GraniteHybridConfig
    config_class = GraniteHybridConfig

    def __init__(self, build: Builder, settings: dict[str, Any] | None = None) -> None:
        super().__init__(build, settings)
        check_step_limit(self.config.time_step_limit)
        if self.config.position_embedding_type != "rope":
            self.angles = None

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config = self.config
        if config.layer_types is not None and config.is_full(index, "linear_attention", 1):
            return super().attention(build, norm, layer, index)
        heads, inner = config.mamba_n_heads, config.mamba_expand * self.hidden_size
        shape = ScanShape(heads, config.mamba_n_groups, config.mamba_d_state, inner // heads, config.mamba_d_conv)
        name, activation = f"{layer}.mamba", activation_named(config.hidden_act)
        return mamba2(
            build, norm, name, shape, activation, bias=config.mamba_proj_bias, kernel_bias=config.mamba_conv_bias
        )

    def feed_forward(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, hidden, inner = self.config, self.hidden_size, self.config.shared_intermediate_size
        into = build.matrix(f"{layer}.shared_mlp.input_linear", 2 * inner, hidden).chunks(2)
        down = build.matrix(f"{layer}.shared_mlp.output_linear", hidden, inner)
        shared = build.feed_forward(norm, into, down, config.hidden_act)
        if config.num_local_experts <= 0:
            return shared
        branch = self.experts(build, norm, f"{layer}.block_sparse_moe")
        branch.shared = shared
        return branch
