"""Mistral Small 4: a DeepSeek V3 whose router takes a softmax, and whose queries grow beyond the original context."""

from typing import Any

import torch

from tercet.core.config import Count
from tercet.ops import Router
from tercet.workers.layers import Branch, Builder, Norm
from tercet.workers.models.text.deepseek import Deepseek, DeepseekConfig, LatentAttention


class Mistral4Config(DeepseekConfig, kw_only=True):
    first_k_dense_replace: int = 0
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: float = 1.0

    def router(self, build: Builder, name: str) -> Router:
        return Router(
            count=self.num_experts_per_tok,
            normalize=self.norm_topk_prob,
            scales=build.keep(torch.full((self.n_routed_experts,), self.routed_scaling_factor)),
            groups=self.n_group,
            kept_groups=self.topk_group,
        )


class Mistral4(Deepseek):
    config_class = Mistral4Config
    rotates_whole_heads = True  # its partial_rotary_factor only restates qk_rope_head_dim

    def set_positions(self, build: Builder, settings: dict[str, Any]) -> int:
        length = super().set_positions(build, settings)
        self.more_tables = [self.rope.query_scales(length, build.ops.device)]
        return length

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        branch = super().attention(build, norm, layer, index)
        assert isinstance(branch, LatentAttention)
        branch.query_scales = 1
        return branch
