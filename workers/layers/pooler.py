"""The head of a model that embeds or classifies: from the final states of a prompt to one vector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tercet.checkpoints.pooling_recipe import Mode
from tercet.core.protocol.messages import PoolingInfo
from tercet.ops import Activation, Ops, Weight
from tercet.workers.transfer import Array, upload

Layer = Callable[[Tensor], Tensor]


@dataclass
class DenseLayer:
    """Every worker holds all of it."""

    ops: Ops
    weight: Weight
    activation: Activation | None = None
    shortcut: Layer | None = None  # its result for the same input is added

    def __call__(self, x: Tensor) -> Tensor:
        y = self.ops.linear(x, self.weight, self.activation)
        return y if self.shortcut is None else self.ops.add(y, self.shortcut(x))


@dataclass
class Pooler:
    ops: Ops
    info: PoolingInfo
    modes: list[Mode]  # their results stand side by side
    layers: list[Layer]

    def span(self, length: int, skipped: int) -> range:
        """The positions of a prompt whose states it needs."""
        first = length - 1 if self.modes == ["lasttoken"] else skipped
        return range(first, first + 1 if self.modes == ["cls"] else length)

    def __call__(self, states: Tensor, spans: Sequence[range]) -> Tensor:
        """The states of `spans`, one after another -> [prompts, size] float32."""
        starts = np.cumsum([0, *map(len, spans)], dtype=np.int32)
        parts = [self._pool(mode, states, spans, starts) for mode in self.modes]
        x = parts[0] if len(parts) == 1 else self.ops.concatenate([part.to(states.dtype)[:, None] for part in parts])
        x = x.flatten(1)
        for layer in self.layers:
            x = layer(x.to(self.ops.dtype))
        return x.float()

    def _pool(self, mode: Mode, states: Tensor, spans: Sequence[range], starts: Array) -> Tensor:
        ops, counts = self.ops, np.diff(starts)
        if mode in ("cls", "lasttoken"):
            return ops.take(states, upload(starts[:-1] if mode == "cls" else starts[1:] - 1, ops.device))
        if mode == "max":
            return ops.reduce(states, upload(starts, ops.device), None)
        if mode == "weightedmean":
            weights = np.concatenate([(ranks := np.array(span) + 1) / ranks.sum() for span in spans])
        else:
            weights = np.repeat(1 / (counts if mode == "mean" else np.sqrt(counts)), counts)
        return ops.reduce(states, upload(starts, ops.device), upload(weights.astype(np.float32), ops.device))
