"""What the native families share: embed the tokens, run a stack of layers, apply the output layer."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tercet.ops import StateLayout
from tercet.workers.layers import Builder, Embedding, Stack
from tercet.workers.layers.linear import AdapterRoutes
from tercet.workers.layers.modules import Context
from tercet.workers.models.base import Batch, KVSpec, Model, ModelSpec


class Decoder(Model):
    """Only the first stage of a pipeline needs what `embed` uses, and only the last one has a `head`."""

    stack: Stack
    head: Embedding
    angles: Tensor | None = None  # [positions, rotated], for rotary positions
    more_tables: Sequence[Tensor] = ()  # others of that kind, which some layers read
    first_layer = 0  # this stage's, in the whole model
    streams = 1  # residual ones, which lie side by side
    adaptable = True

    def __init__(self, build: Builder, hidden_size: int) -> None:
        self.ops = build.ops
        self.parallel = build.parallel
        self.hidden_size = hidden_size
        self._num_adapters = 1 + build.config.max_loras
        self._max_drafts = build.max_drafts

    @abstractmethod
    def embed(self, batch: Batch) -> Tensor:
        """[tokens, hidden], the first layer's input."""

    def describe(self, vocab_size: int, max_model_len: int, **more: Any) -> ModelSpec:
        specs = [
            KVSpec(layer.kv_heads, layer.head_size, layer.window, layer.kv_parts, layer.query_heads, layer.is_sparse)
            for layer in self.stack.caching
        ]
        layer_kv, states = [spec.within(max_model_len) for spec in specs], self.stack.state_shapes
        more |= {"hidden_size": self.hidden_size, "layer_kv": layer_kv, "states": states}
        if states:
            more["max_drafts"] = self._max_drafts
        return ModelSpec(vocab_size=vocab_size, max_model_len=max_model_len, **more)

    def forward(self, batch: Batch, kv: Tensor) -> Tensor:
        if self.parallel.is_first_stage:
            stream = self.embed(batch)
            if batch.images is not None:
                stream.index_copy_(0, *batch.images)
        else:
            shape = (len(batch.token_ids), self.streams * self.hidden_size)
            stream = self.parallel.receive(torch.empty(shape, dtype=self.ops.dtype, device=self.ops.device))
        context = self.context(batch, kv, stream)
        if not self.parallel.is_last_stage:
            self.send(self.stack(stream, context), context)
            return stream[:0]
        if len(context.additions) >= len(self.stack.layers) and batch.output_rows is not None:
            return self.ops.take(self.stack(stream, context), batch.output_rows)  # the last addition needs all rows
        return self.stack(stream, context, batch.output_rows)

    def context(self, batch: Batch, kv: Tensor, stream: Tensor) -> Context:
        positions = batch.positions if batch.rotary_positions is None else batch.rotary_positions
        tables = () if self.angles is None else (self.angles, *self.more_tables)
        by_position = [self.ops.take(table, positions) for table in tables]
        if batch.images is not None and batch.image_angles is not None:
            by_position[0].index_copy_(0, batch.images[0], batch.image_angles)
        if batch.routed_experts:  # from the run before a capture
            batch.routed_experts.clear()
        state_layout = None
        if batch.state_rows is not None:
            layout = batch.layout
            state_layout = StateLayout(
                layout.query_starts, batch.state_rows, batch.accepted, batch.drafts, layout.max_query_length
            )
        additions = []
        if batch.images is not None:
            additions = [(batch.images[0], rows) for rows in batch.deepstack[self.first_layer :]]
        return Context(
            kv,
            batch.layer_kv,
            batch.cross,
            by_position,
            batch.states,
            state_layout,
            additions=additions,
            adapters=self.adapter_routes(batch.adapter_indexes),
            routed_experts=batch.routed_experts,
        )

    def send(self, stream: Tensor, context: Context) -> None:
        """All that the next stage of a pipeline needs."""
        self.parallel.send(stream)

    def adapter_routes(self, indexes: Tensor | None) -> AdapterRoutes | None:
        return None if indexes is None else AdapterRoutes.of(self.ops, indexes, self._num_adapters)

    def logits(self, states: Tensor) -> Tensor:
        return self.head.logits(states)

    def write_cross(self, states: Tensor, slots: Tensor, kv: Tensor) -> None:
        self.stack.write_cross(states, slots, kv)
