"""What the native families share: embed the tokens, run a stack of layers, apply the output layer."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from tercet.workers.layers import Builder, Embedding, Stack
from tercet.workers.layers.modules import Context
from tercet.workers.models.base import Batch, Model, ModelSpec


class Decoder(Model):
    """Only the first stage of a pipeline needs what `embed` uses, and only the last one has a `head`."""

    stack: Stack
    head: Embedding
    angles: Tensor | None = None  # [positions, rotated], for rotary positions

    def __init__(self, build: Builder, hidden_size: int) -> None:
        self.ops = build.ops
        self.parallel = build.parallel
        self.hidden_size = hidden_size

    @abstractmethod
    def embed(self, batch: Batch) -> Tensor:
        """[tokens, hidden], the first layer's input."""

    def describe(self, vocab_size: int, max_model_len: int, **more: Any) -> ModelSpec:
        attention = self.stack.attention
        return ModelSpec(
            vocab_size=vocab_size,
            max_model_len=max_model_len,
            kv_layers=len(self.stack.layers),
            kv_heads=attention.kv_heads,
            head_size=attention.head_size,
            **more,
        )

    def forward(self, batch: Batch, kv: Tensor) -> Tensor:
        if self.parallel.is_first_stage:
            stream = self.embed(batch)
            if batch.images is not None:
                stream.index_copy_(0, *batch.images)
        else:
            shape = (len(batch.token_ids), self.hidden_size)
            stream = self.parallel.receive(torch.empty(shape, dtype=self.ops.dtype, device=self.ops.device))
        angles = None if self.angles is None else self.ops.take(self.angles, batch.positions)
        context = Context(kv, batch.slots, batch.layout, batch.cross, angles)
        if self.parallel.is_last_stage:
            return self.stack(stream, context, batch.output_rows)
        self.parallel.send(self.stack(stream, context))
        return stream[:0]

    def logits(self, states: Tensor) -> Tensor:
        return self.head.logits(states)

    def write_cross(self, states: Tensor, slots: Tensor, kv: Tensor) -> None:
        self.stack.write_cross(states, slots, kv)
