"""DeepSeek V3, Kimi K2 and GLM-4.7-Flash, with latent attention, and GLM-4-MoE, which has the same experts."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from tercet.core.config import Count
from tercet.ops import GroupedWeight, Router, Values
from tercet.workers.layers import Branch, Builder, Matrix, Norm
from tercet.workers.layers.attention import Attention
from tercet.workers.layers.builder import activation_named
from tercet.workers.layers.experts import routed_experts, stored_experts
from tercet.workers.layers.linear import Linear
from tercet.workers.layers.modules import Context, scale_tokens
from tercet.workers.loader.tensors import Matrices
from tercet.workers.models.text.llama import Llama, LlamaConfig

LATENT_EPS = 1e-6  # of the two inner norms, whatever the config says


class Glm4MoeConfig(LlamaConfig, kw_only=True):
    first_k_dense_replace: int = 1
    moe_intermediate_size: Count = 1408
    n_routed_experts: Count = 128
    n_shared_experts: int = 1
    num_experts_per_tok: Count = 8
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    use_qk_norm: bool = False
    # DeepSeek's own code reads these, and transformers' takes them for granted.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None  # in place of first_k_dense_replace

    def is_dense(self, layer: int) -> bool:
        if self.mlp_layer_types and layer < len(self.mlp_layer_types):
            return self.mlp_layer_types[layer] == "dense"
        return layer < self.first_k_dense_replace

    def router(self, build: Builder, name: str) -> Router:
        count = self.n_routed_experts
        return Router(
            count=self.num_experts_per_tok,
            sigmoid=True,
            normalize=self.norm_topk_prob,
            scales=build.keep(torch.full((count,), self.routed_scaling_factor)),
            bias=build.keep(build.tensors.read(f"{name}.e_score_correction_bias", count)),
            groups=self.n_group,
            kept_groups=self.topk_group,
        )


class DeepseekConfig(Glm4MoeConfig, kw_only=True):
    first_k_dense_replace: int = 3
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_group: Count = 8
    topk_group: Count = 4
    routed_scaling_factor: float = 2.5
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True

    @property
    def head_size(self) -> int:
        """The part that is rotated."""
        return self.qk_rope_head_dim


class Glm4Moe(Llama):
    config: Glm4MoeConfig
    config_class = Glm4MoeConfig
    defaults: ClassVar = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5}
    rotates_whole_heads = False

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        name = f"{layer}.self_attn"
        norms = self.qk_norms(build, name) if self.config.use_qk_norm else None
        return self.self_attention(build, norm, name, bias=self.config.attention_bias, out_bias=False, qk_norms=norms)

    def feed_forward(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, name = self.config, f"{layer}.mlp"
        if config.is_dense(index):
            return super().feed_forward(build, norm, layer, index)
        count, inner = config.n_routed_experts, config.moe_intermediate_size
        router = config.router(build, f"{name}.gate")
        scores = build.matrix(f"{name}.gate", count, self.hidden_size)
        stored = stored_experts(build, name, (count, inner, self.hidden_size))
        branch = routed_experts(build, norm, scores, router, stored, activation_named(config.hidden_act))
        if config.n_shared_experts:
            branch.shared = self.mlp(build, None, f"{name}.shared_experts", inner * config.n_shared_experts)
        return branch


@dataclass(kw_only=True)
class LatentAttention(Attention):
    """Caches one vector for each token: a rotated key that all heads share, and then the latent.

    A head's keys and values are linear in the latent, and are never made. Instead its queries are mapped into the
    latent's space, and its average of latents is mapped out of it.
    """

    query_norm: Norm | None  # this and the next are for queries that pass through a low rank
    query_up: Linear | None
    latent_norm: Norm
    into_latent: GroupedWeight
    out_of_latent: GroupedWeight
    query_scales: int | None = None  # a place in the context's `by_position`
    kv_parts = 1

    @property
    def query_heads(self) -> int:
        return self.into_latent.groups

    def store(self, x: Values, context: Context) -> Tensor:
        """Returns the queries."""
        return self.store_latent(x, context)[0]

    def store_latent(self, x: Values, context: Context) -> tuple[Tensor, Tensor | None]:
        """Returns the queries, and the low rank that they came from."""
        ops, rank, heads = self.ops, self.into_latent.out_features, self.query_heads
        q, rotary_key, latent = self.into(x, context.adapters).tensor_split([-self.head_size, -rank], dim=1)
        low_rank = None
        if self.query_norm and self.query_up:
            low_rank = self.query_norm(q)
            q = self.query_up(low_rank, context.adapters)
        plain, rotary = q.unflatten(1, (heads, -1)).tensor_split([self.into_latent.in_features], dim=2)
        q = ops.concatenate([rotary, ops.grouped_linear(plain, self.into_latent, None)])
        if self.query_scales is not None:
            q = scale_tokens(ops, q, context.by_position[self.query_scales])
        key = ops.concatenate([rotary_key[:, None], self.latent_norm(latent)[:, None]])
        cache, slots, _ = context.layer_kv[self.layer]
        ops.write_kv(cache, slots, key, key, (q, context.by_position[0]))
        return q, low_rank

    def __call__(self, x: Values, context: Context) -> Tensor:
        q, rank = self.store(x, context), self.into_latent.out_features
        cache, _, layout = context.layer_kv[self.layer]
        return self.values_of(self.ops.attention(q, cache, layout, self.scale, causal=True, value_size=rank))

    def values_of(self, latents: Tensor) -> Tensor:
        by_head = latents.unflatten(1, (self.query_heads, -1))
        return self.ops.grouped_linear(by_head, self.out_of_latent, None).flatten(1)


class Deepseek(Glm4Moe):
    config: DeepseekConfig
    config_class = DeepseekConfig
    defaults: ClassVar = {}

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, name, hidden, bias = self.config, f"{layer}.self_attn", self.hidden_size, self.config.attention_bias
        heads, rank, low_rank = config.num_attention_heads, config.kv_lora_rank, config.q_lora_rank
        plain, rotary, values = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        build.share_heads(heads, 1)
        own = range(heads)[build.parallel.share(heads)]

        # `ops` rotates the halves of a vector against each other, so neighbours that form a pair are moved apart.
        pairs = torch.arange(rotary).view(-1, 2).T.flatten() if config.rope_interleave else torch.arange(rotary)
        rows = torch.tensor(own)[:, None] * (plain + rotary) + torch.cat([torch.arange(plain), plain + pairs])
        q = build.matrix(f"{name}.q{'_b' if low_rank else ''}_proj", heads * (plain + rotary), low_rank or hidden)
        q = q.take(rows.flatten())
        first = build.matrix(f"{name}.q_a_proj", low_rank, hidden, bias=bias) if low_rank else q
        latent, key = build.matrix(f"{name}.kv_a_proj_with_mqa", rank + rotary, hidden, bias=bias).split(rank, rotary)
        into_latent, out_of_latent = self._expansions(build, name)
        out = build.matrix(f"{name}.o_proj", hidden, heads * values, bias=bias)
        return LatentAttention(
            ops=build.ops,
            parallel=build.parallel,
            norm=norm,
            into=build.linear(first, key.take(pairs), latent),
            query_norm=build.rms_norm(f"{name}.q_a_layernorm", low_rank, LATENT_EPS) if low_rank else None,
            query_up=build.linear(q) if low_rank else None,
            latent_norm=build.rms_norm(f"{name}.kv_a_layernorm", rank, LATENT_EPS),
            into_latent=build.pack_groups(len(own), lambda head: [Matrix(into_latent(own[head]))]),
            out_of_latent=build.pack_groups(len(own), lambda head: [Matrix(out_of_latent(own[head]))]),
            out=build.pack_columns(out, build.parallel.share(heads, values)),
            kv_heads=1,
            head_size=rotary + rank,
            scale=(plain + rotary) ** -0.5 * self._sharpening() ** 2,
        )

    def _expansions(self, build: Builder, name: str) -> tuple[Matrices, Matrices]:
        """Each head's map from a query to the latent's space, and from there to a value."""
        config, heads, rank = self.config, self.config.num_attention_heads, self.config.kv_lora_rank
        plain, values = config.qk_nope_head_dim, config.v_head_dim
        if f"{name}.k_b_proj.weight" in build.tensors.names:  # as GGUF stores them
            into = build.tensors.stacked(f"{name}.k_b_proj.weight", heads, rank, plain)
            return into, build.tensors.stacked(f"{name}.v_b_proj.weight", heads, values, rank)
        parts = build.matrix(f"{name}.kv_b_proj", heads * (plain + values), rank).split(*[plain, values] * heads)
        return lambda head: parts[2 * head].floats().T, lambda head: parts[2 * head + 1].weight

    def _sharpening(self) -> float:
        """YaRN's, which here applies to the whole of a score."""
        if self.rope.rope_type == "default":
            return 1.0
        return 1 + 0.1 * (self.rope.mscale_all_dim or 0) * math.log(max(self.rope.factor, 1))


class Glm4MoeLite(Deepseek):
    defaults: ClassVar = {
        "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }
