"""Qwen3-MoE: a Qwen3 with experts."""

from tercet.core.config import Count
from tercet.ops import Router
from tercet.workers.layers import Branch, Builder, Norm
from tercet.workers.layers.builder import activation_named
from tercet.workers.layers.experts import routed_experts, stored_experts
from tercet.workers.models.text.llama import Llama, LlamaConfig


class Qwen3MoeConfig(LlamaConfig, kw_only=True):
    num_experts: int = 128
    num_local_experts: int | None = None  # the name under which transformers saves it
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None


class Qwen3Moe(Llama):
    config: Qwen3MoeConfig
    config_class = Qwen3MoeConfig

    def feed_forward(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, name = self.config, f"{layer}.mlp"
        count = config.num_experts if config.num_local_experts is None else config.num_local_experts
        if count <= 0 or index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
            return super().feed_forward(build, norm, layer, index)
        return routed_experts(
            build,
            norm,
            build.matrix(f"{name}.gate", count, self.hidden_size),
            Router(count=config.num_experts_per_tok, normalize=config.norm_topk_prob),
            stored_experts(build, name, (count, config.moe_intermediate_size, self.hidden_size)),
            activation_named(config.hidden_act),
        )
