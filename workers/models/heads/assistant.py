"""Gemma 4's assistants. They have no KV of their own, and attend to the target's."""

import copy
from typing import Any

import msgspec
import torch
from msgspec import Struct
from torch import Tensor

from tercet.core.config import Count
from tercet.workers.layers import Builder
from tercet.workers.layers.attention import SelfAttention
from tercet.workers.layers.modules import side_by_side
from tercet.workers.models.base import Batch
from tercet.workers.models.heads.head import ChainHead, require
from tercet.workers.models.text.gemma4 import Gemma4
from tercet.workers.models.text.llama import Llama


class AssistantConfig(Struct):
    text_config: dict[str, Any]
    backbone_hidden_size: Count = 1536
    tie_word_embeddings: bool = True
    use_ordered_embeddings: bool = False
    num_centroids: Count = 2048
    centroid_intermediate_top_k: Count = 32


class AssistantLayers(Gemma4):
    def __init__(self, build: Builder, config: AssistantConfig, target: Gemma4) -> None:
        self._target = target
        settings = config.text_config | {
            "num_kv_shared_layers": config.text_config.get("num_hidden_layers", 0),
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 1,
            "final_logit_softcapping": None,
            "tie_word_embeddings": config.tie_word_embeddings,
            "max_position_embeddings": target.spec.max_model_len,
        }
        super().__init__(build, settings)
        # A draft begins at the token after the last that has KV.
        assert self.angles is not None
        self.angles, *self.more_tables = (table[1:] for table in (self.angles, *self.more_tables))

    def kv_source(self, index: int) -> SelfAttention | None:
        source = copy.copy(self._target.kv_sources.get(self.config.is_local(index)))
        if source is not None:
            require(f"head size in layer {index}", self.config.heads(index)[1], source.head_size)
            if source.window:  # of which one place is for the token itself
                source.window -= 1
        return source


class Assistant(ChainHead):
    moves_on = False

    def __init__(self, build: Builder, target: Llama) -> None:
        super().__init__(build, target)
        if not isinstance(target, Gemma4):
            raise ValueError("It is an assistant for Gemma 4, and this model is of another family.")
        self._config = config = msgspec.convert(build.checkpoint.config, AssistantConfig)
        require("backbone_hidden_size", config.backbone_hidden_size, target.hidden_size)
        self.state_size = target.hidden_size
        self._layers = layers = AssistantLayers(build, config, target)
        size = target.spec.vocab_size
        require("vocab_size", layers.config.vocab_size, size)
        build.share_heads(layers.config.num_attention_heads, target.config.kv_heads)
        self._into = build.linear(build.matrix("pre_projection", layers.hidden_size, 2 * self.state_size))
        self._out = build.linear(build.matrix("post_projection", self.state_size, layers.hidden_size))

        if config.use_ordered_embeddings:
            count = config.num_centroids
            if size % count or config.centroid_intermediate_top_k > count:
                raise ValueError(f"Its {count:,} centroids do not suit a vocabulary of {size:,} tokens.")
            self._centroids = build.linear(build.matrix("masked_embedding.centroids", count, layers.hidden_size))
            ordering = build.tensors.read("masked_embedding.token_ordering", size).long().cpu()
            self._clusters = build.keep(ordering.argsort() // (size // count), torch.int64)  # by token

    def absorb(self, batch: Batch, kv: Tensor, next_ids: Tensor, tapped: Tensor) -> Tensor:
        return tapped

    def advance(self, batch: Batch, kv: Tensor, next_ids: Tensor, states: Tensor) -> Tensor:
        embedded = self.target.tokens.embed(next_ids, self.target.embedding_scale)
        stream = self._into(side_by_side(self.ops, [embedded, states]), None)
        final = self._layers.stack(stream, self._layers.context(batch, kv, stream))
        return side_by_side(self.ops, [final, self._out(final, None)])

    def logits(self, states: Tensor) -> Tensor:
        states = states[:, : self._layers.hidden_size].contiguous()
        logits = self._layers.logits(states)
        if not self._config.use_ordered_embeddings:
            return logits
        scores = self._centroids(states, None).float()
        least_kept = scores.topk(self._config.centroid_intermediate_top_k).values[:, -1:]
        return logits.masked_fill_((scores < least_kept).index_select(1, self._clusters), -torch.inf)
