"""LFM2: gated short convolutions, with attention in some layers, and experts in some sizes."""

import math
from typing import ClassVar

import torch

from tercet.core.config import Count
from tercet.ops import Router
from tercet.workers.layers import Branch, Builder, Norm
from tercet.workers.layers.experts import routed_experts, stored_experts
from tercet.workers.layers.recurrent import short_convolution, stored_kernel
from tercet.workers.models.text.llama import Llama, LlamaConfig

PARTS = ("w1", "w3", "w2")  # of a feed-forward layer


class Lfm2Config(LlamaConfig, kw_only=True):
    norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    conv_bias: bool = False
    conv_L_cache: Count = 3
    full_attn_idxs: list[int] | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: Count = 256
    block_ff_dim: Count | None = None  # this and the next are older names, which come first
    tie_embedding: bool | None = None

    def __post_init__(self) -> None:
        self.rms_norm_eps = self.norm_eps
        self.tie_word_embeddings = self.tie_word_embeddings if self.tie_embedding is None else self.tie_embedding
        inner = self.block_ff_dim or self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            inner, unit = 2 * inner // 3, self.block_multiple_of
            if self.block_ffn_dim_multiplier is not None:
                inner = math.ceil(int(self.block_ffn_dim_multiplier * inner) / unit) * unit
        self.intermediate_size = inner
        if self.layer_types is None and (full := self.full_attn_idxs) is not None:
            self.layer_types = ["full_attention" if i in full else "conv" for i in range(self.num_hidden_layers)]


class Lfm2MoeConfig(Lfm2Config, kw_only=True):
    block_auto_adjust_ff_dim: bool = False
    num_dense_layers: int = 2
    num_experts: Count = 32
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1792
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    use_expert_bias: bool = True


class Lfm2(Llama):
    config: Lfm2Config
    config_class = Lfm2Config
    defaults: ClassVar = {"rope_theta": 1e6}
    final_norm_name = "embedding_norm"

    def layer(self, build: Builder, name: str, index: int) -> list[Branch]:
        config, hidden, bias = self.config, self.hidden_size, self.config.conv_bias
        norm, mixer = self.norm(build, f"{name}.operator_norm"), f"{name}.self_attn"
        first: Branch
        if config.is_full(index, "conv", 1):
            norms = tuple(self.norm(build, f"{mixer}.{part}_layernorm", config.head_size) for part in "qk")
            first = self.self_attention(build, norm, mixer, bias=False, out_bias=False, out="out_proj", qk_norms=norms)
        else:
            into = build.matrix(f"{name}.conv.in_proj", 3 * hidden, hidden, bias=bias).chunks(3)
            kernel = stored_kernel(build, f"{name}.conv.conv", hidden, config.conv_L_cache, bias=bias)
            out = build.matrix(f"{name}.conv.out_proj", hidden, hidden, bias=bias)
            first = short_convolution(build, norm, into, kernel, out)
        return [first, self.feed_forward(build, self.norm(build, f"{name}.ffn_norm"), name, index)]

    def feed_forward(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        return self.mlp(build, norm, f"{layer}.feed_forward", self.config.intermediate_size, PARTS)


class Lfm2Moe(Lfm2):
    config: Lfm2MoeConfig
    config_class = Lfm2MoeConfig

    def feed_forward(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, name, count = self.config, f"{layer}.feed_forward", self.config.num_experts
        if index < config.num_dense_layers:
            return super().feed_forward(build, norm, layer, index)
        router = Router(
            count=config.num_experts_per_tok,
            sigmoid=True,
            normalize=config.norm_topk_prob,
            scales=build.keep(torch.full((count,), config.routed_scaling_factor)),
            bias=build.keep(build.tensors.read(f"{name}.expert_bias", count)) if config.use_expert_bias else None,
        )
        scores = build.matrix(f"{name}.gate", count, self.hidden_size)
        stored = stored_experts(build, name, (count, config.moe_intermediate_size, self.hidden_size), parts=PARTS)
        return routed_experts(build, norm, scores, router, stored, "silu")
