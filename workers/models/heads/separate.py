"""The layers and the tables of a head that has a checkpoint of its own."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from tercet.workers.layers import Builder, Embedding
from tercet.workers.layers.rope import Rope
from tercet.workers.models.decoder import Decoder
from tercet.workers.models.heads.head import Head, require
from tercet.workers.models.text.llama import Llama


class OwnLayers(Llama):
    """Builds layers by the config of a head that has a checkpoint of its own. The head gives it its `stack`."""

    def __init__(self, build: Builder, settings: dict[str, Any], target: Llama) -> None:
        self.config = config = msgspec.convert(settings, self.config_class)
        Decoder.__init__(self, build, config.hidden_size)
        length = 1 if build.dry_run else target.spec.max_model_len  # a poor guess is better than none
        self.angles = Rope.of(settings, config.max_position_embeddings).table(length, config.head_size, self.ops.device)


class HeadTables:
    """The embeddings and the output layer of a separate head. Each is the target's, unless the head brings its own."""

    def __init__(self, build: Builder, layers: Llama, head: Head, draft_vocab_size: int | None) -> None:
        self._head = head
        self._target = target = head.target
        size, width, names = target.spec.vocab_size, layers.hidden_size, build.tensors.names
        require("vocab_size", layers.config.vocab_size, size)

        self._tokens: Embedding | None = None
        if "embed_tokens.weight" in names:
            self._tokens = build.table("embed_tokens", size, width)
        rows = draft_vocab_size or size
        head.shares_output = "lm_head.weight" not in names and rows == size
        if not head.shares_output:
            head.output = build.table("lm_head", rows, width)
        if self._tokens is None or head.shares_output:
            require("hidden_size", width, target.hidden_size)

        self._target_ids: Tensor | None = None  # of each of its own ids
        if "d2t" in names or rows != size:
            ids = build.tensors.read("d2t", rows).long().cpu() + torch.arange(rows)
            if ids.min() < 0 or ids.max() >= size:
                raise ValueError(f"Its tensor d2t names tokens that are not among the model's {size:,}.")
            self._target_ids = build.keep(ids, torch.int64)

    def embed(self, ids: Tensor, scale: float = 1.0) -> Tensor:
        if self._tokens is None:
            return self._target.tokens.embed(ids, scale * self._target.embedding_scale)
        return self._tokens.embed(ids, scale)

    def logits(self, states: Tensor) -> Tensor:
        logits = self._head.output.logits(states)
        if self._target_ids is None:
            return logits
        whole = logits.new_full((len(logits), self._target.spec.vocab_size), -torch.inf)
        return whole.index_copy_(1, self._target_ids, logits)
