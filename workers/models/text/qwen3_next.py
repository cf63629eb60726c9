"""Qwen3-Next and Qwen3.5: gated delta nets, with gated attention in every fourth layer."""

from typing import ClassVar

import torch

from tercet.core.config import Count
from tercet.workers.layers import Branch, Builder, Matrix, Norm
from tercet.workers.layers.builder import activation_named
from tercet.workers.layers.experts import Experts
from tercet.workers.layers.recurrent import DeltaNet, ScanShape, scanning_fields, stored_kernel
from tercet.workers.models.text.qwen3_moe import Qwen3Moe, Qwen3MoeConfig


class Qwen3NextConfig(Qwen3MoeConfig, kw_only=True):
    head_dim: Count | None = 256
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    num_experts: int = 512
    num_experts_per_tok: Count = 10
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: bool = True


class Qwen3Next(Qwen3Moe):
    config: Qwen3NextConfig
    config_class = Qwen3NextConfig
    defaults: ClassVar = {"partial_rotary_factor": 0.25}
    rotates_whole_heads = False
    norm_offset = 1.0

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, name, bias = self.config, f"{layer}.self_attn", self.config.attention_bias
        is_mtp = index == config.num_hidden_layers
        if not is_mtp and not config.is_full(index, "linear_attention", config.full_attention_interval):
            return self._delta_net(build, norm, f"{layer}.linear_attn")
        heads, size = config.num_attention_heads, config.head_size
        q, gate = _regrouped(self.projection(build, f"{name}.q_proj", 2 * heads, bias=bias), heads, size, size)
        k, v = (self.projection(build, f"{name}.{part}_proj", config.kv_heads, bias=bias) for part in "kv")
        out = build.matrix(f"{name}.o_proj", self.hidden_size, heads * size, bias=bias)
        return build.self_attention(norm, [q, k, v, gate], out, size, qk_norms=self.qk_norms(build, name))

    def feed_forward(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        branch, name = super().feed_forward(build, norm, layer, index), f"{layer}.mlp.shared_expert"
        if isinstance(branch, Experts):
            branch.shared = self.mlp(build, None, name, self.config.shared_expert_intermediate_size)
            branch.shared_gate = build.linear(build.matrix(f"{name}_gate", 1, self.hidden_size))
        return branch

    def delta_net_inputs(self, build: Builder, name: str, shape: ScanShape) -> list[Matrix]:
        """Queries, keys, values, gates, steps and betas. Here the rows of each key head lie together."""
        heads = shape.heads // shape.key_heads
        sizes = [shape.key_size] * 2 + [heads * shape.value_size] * 2
        qkvz = build.matrix(f"{name}.in_proj_qkvz", 2 * shape.keys + 2 * shape.values, self.hidden_size)
        rates = build.matrix(f"{name}.in_proj_ba", 2 * shape.heads, self.hidden_size)
        betas, steps = _regrouped(rates, shape.key_heads, heads, heads)
        return [*_regrouped(qkvz, shape.key_heads, *sizes), steps, betas]

    def _delta_net(self, build: Builder, norm: Norm, name: str) -> Branch:
        config = self.config
        shape = ScanShape(
            heads=config.linear_num_value_heads,
            key_heads=config.linear_num_key_heads,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
        )
        build.share_heads(shape.heads, shape.key_heads)
        into = self.delta_net_inputs(build, name, shape)
        kernel = stored_kernel(build, f"{name}.conv1d", 2 * shape.keys + shape.values, shape.taps)
        out = build.matrix(f"{name}.out_proj", self.hidden_size, shape.values)
        return DeltaNet(
            **scanning_fields(build, name, shape, into, kernel.split(shape.keys, shape.keys, shape.values), out),
            norm=norm,
            activation=activation_named(config.hidden_act),
            head_norm=build.rms_norm(f"{name}.norm", shape.value_size, config.rms_norm_eps),
        )


class Qwen3_5(Qwen3Next):
    defaults: ClassVar = Qwen3Next.defaults | {"num_experts": 0}

    def delta_net_inputs(self, build: Builder, name: str, shape: ScanShape) -> list[Matrix]:
        rows = {"qkv": 2 * shape.keys + shape.values, "z": shape.values, "a": shape.heads, "b": shape.heads}
        qkv, *others = (build.matrix(f"{name}.in_proj_{part}", rows[part], self.hidden_size) for part in rows)
        return [*qkv.split(shape.keys, shape.keys, shape.values), *others]


class Qwen3_5Moe(Qwen3_5):
    defaults: ClassVar = Qwen3Next.defaults | {"num_experts": 256, "num_experts_per_tok": 8}


def _regrouped(matrix: Matrix, groups: int, *sizes: int) -> list[Matrix]:
    """The parts of a matrix in which each of the `groups` has so many rows of one part after another."""
    rows = torch.arange(len(matrix.weight)).view(groups, -1)
    return [matrix.take(part.flatten()) for part in rows.split_with_sizes(list(sizes), dim=1)]
