"""DeepSeek V3.2 and GLM-5: latent attention over the tokens that an indexer chooses.

From GLM-5.2 on, most layers have no indexer, and follow the latest choice. A pipeline passes that on with the stream.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from tercet.core.config import Count
from tercet.ops import Values
from tercet.workers.layers import Branch, Builder, Norm
from tercet.workers.layers.modules import Context, LatestChoice
from tercet.workers.layers.sparse import TokenIndexer, indexer_fields
from tercet.workers.models.base import Batch
from tercet.workers.models.text.deepseek import LATENT_EPS, Deepseek, DeepseekConfig, LatentAttention


class DeepseekV32Config(DeepseekConfig, kw_only=True):
    index_topk: Count = 2048
    index_head_dim: Count = 128
    index_n_heads: Count = 64
    indexer_rope_interleave: bool = False
    # Three ways to say which layers have an indexer. The first that is given counts.
    indexer_types: list[str] | None = None
    index_topk_pattern: str | list[str] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    def has_indexer(self, layer: int) -> bool:
        if layer >= self.num_hidden_layers:  # an MTP head's
            return True
        if not (kinds := self.indexer_types or self.index_topk_pattern):
            return max(layer - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) == 0
        kind = kinds[layer] if layer < len(kinds) else None
        if kind not in ("full", "F", "shared", "S"):
            raise ValueError(f"The config's indexer_types must give layer {layer} 'full' or 'shared'.")
        return kind in ("full", "F")


@dataclass(kw_only=True)
class SparseLatentAttention(LatentAttention):
    indexer: TokenIndexer | None
    is_sparse = True

    def parts(self) -> list[Branch]:
        return [self, self.indexer] if self.indexer else [self]

    def store(self, x: Values, context: Context) -> Tensor:
        if self.indexer:
            self.indexer.store(x, context)
        return super().store(x, context)

    def __call__(self, x: Values, context: Context) -> Tensor:
        assert context.choice is not None
        q, low_rank = self.store_latent(x, context)
        if self.indexer:
            context.choice.positions = self.indexer(x, context, low_rank=low_rank)
        cache, _, layout = context.layer_kv[self.layer]
        chosen, rank = context.choice.positions, self.into_latent.out_features
        return self.values_of(self.ops.sparse_attention(q, cache, layout, chosen, self.scale, value_size=rank))


class DeepseekV32(Deepseek):
    config: DeepseekV32Config
    config_class = DeepseekV32Config

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        if not self.config.has_indexer(0):
            raise ValueError("The config gives the first layer no indexer, so it has no choice of tokens to follow.")
        dense = super().attention(build, norm, layer, index)
        indexer = self._indexer(build, f"{layer}.self_attn.indexer") if self.config.has_indexer(index) else None
        return SparseLatentAttention(**vars(dense), indexer=indexer)

    def context(self, batch: Batch, kv: Tensor, stream: Tensor) -> Context:
        choice = LatestChoice()
        if not self.config.has_indexer(self.first_layer):
            shape = len(stream), self.config.index_topk
            choice.positions = self.parallel.receive(torch.empty(shape, dtype=torch.int32, device=stream.device))
        return super().context(batch, kv, stream)._replace(choice=choice)

    def send(self, stream: Tensor, context: Context) -> None:
        assert context.choice is not None
        super().send(stream, context)
        if not self.config.has_indexer(self.first_layer + len(self.stack.layers)):
            self.parallel.send(context.choice.positions)

    def _indexer(self, build: Builder, name: str) -> TokenIndexer:
        config = self.config
        if config.q_lora_rank is None:
            raise ValueError("The config has no q_lora_rank, from which an indexer's queries are made.")
        heads, size, rotated = config.index_n_heads, config.index_head_dim, config.qk_rope_head_dim
        norm = build.layer_norm(f"{name}.k_norm", size, LATENT_EPS)
        fields = indexer_fields(build, heads, norm, rotated, config.index_topk, run=1)
        q = build.matrix(f"{name}.wq_b", heads * size, config.q_lora_rank)
        key = build.matrix(f"{name}.wk", size, self.hidden_size)
        if config.indexer_rope_interleave:  # neighbours that form a pair are moved apart, as in attention
            order = torch.cat([torch.arange(rotated).view(-1, 2).T.flatten(), torch.arange(rotated, size)])
            q, key = q.take((torch.arange(heads)[:, None] * size + order).flatten()), key.take(order)
            assert norm.bias is not None
            order = order.to(build.ops.device)
            norm.weight, norm.bias = norm.weight[order], norm.bias[order]
        weights = build.matrix(f"{name}.weights_proj", heads, self.hidden_size)
        return TokenIndexer(**fields, into=build.linear(key, weights, roundable=False), query_up=build.linear(q))


class Glm5(DeepseekV32):
    defaults: ClassVar = {
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
        "indexer_rope_interleave": True,
    }
