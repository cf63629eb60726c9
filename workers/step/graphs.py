"""Decoding steps replayed from captures, which read their inputs from fixed buffers."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tercet.ops import Ops
from tercet.workers.models.base import Model
from tercet.workers.step.batch import Inputs, StepRows
from tercet.workers.step.sequence_table import SequenceTable


class Graphs:
    def __init__(self, model: Model, ops: Ops, kv: Tensor, table: SequenceTable) -> None:
        self._model, self._ops, self._kv, self._table = model, ops, kv, table
        self._sizes = list(ops.graph_sizes(len(table.block_tables)))
        self._captures: dict[int, tuple[Inputs, Callable[[], Tensor]]] = {}
        self._most_rows = most = max(self._sizes, default=0)

        def zeros(*width: int) -> Tensor:
            return torch.zeros(most, *width, dtype=torch.int32, device=ops.device)

        # As they stand, every row is padding.
        query_starts = torch.arange(most + 1, dtype=torch.int32, device=ops.device)
        tables, cross_tables = zeros(table.block_tables.shape[1]), zeros(table.cross_tables.shape[1])
        self._buffers = Inputs(zeros(), zeros(), zeros(), query_starts, zeros(), tables, zeros(), cross_tables)
        # A GPU's capture runs the model, so all must be made while every row is padding. On a CPU they wait until
        # needed, but for one, so that a model that cannot be captured is refused at start-up.
        for size in reversed(self._sizes if ops.device.type == "cuda" else self._sizes[:1]):
            self._capture(size)  # the smaller ones reuse the memory of the largest

    def covers(self, rows: StepRows) -> bool:
        return rows.decoding and len(rows.seq_ids) <= self._most_rows

    def forward(self, rows: StepRows) -> Tensor:
        count = len(rows.seq_ids)
        size = self._sizes[bisect_left(self._sizes, count)]
        buffers, replay = self._captures.get(size) or self._capture(size)
        for buffer, new in zip(buffers, rows.inputs(self._table, size - count), strict=True):
            (buffer if new.ndim == 1 else buffer[:, : new.shape[1]]).copy_(new)
        return replay()[:count]

    def _capture(self, size: int) -> tuple[Inputs, Callable[[], Tensor]]:
        buffers = Inputs(*(buffer[:size] for buffer in self._buffers))
        buffers = buffers._replace(query_starts=self._buffers.query_starts[: size + 1])
        self._captures[size] = buffers, self._ops.capture(partial(self._model.forward, buffers.batch(1), self._kv))
        return self._captures[size]
