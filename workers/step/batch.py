"""From a step's rows to the tensors that a model reads."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.steps import Step
from tercet.ops import Layout
from tercet.workers.models.base import Batch
from tercet.workers.step.sequence_table import SequenceTable
from tercet.workers.transfer import Array, upload


class Inputs(NamedTuple):
    """The tensors behind a `Batch`, all int32."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    kv_slots: Tensor  # [tokens]
    query_starts: Tensor  # [rows + 1]
    kv_lengths: Tensor  # [rows]
    tables: Tensor  # [rows, blocks]
    cross_lengths: Tensor  # [rows]
    cross_tables: Tensor  # [rows, blocks]; no blocks without an encoder

    def batch(self, max_query_length: int) -> Batch:
        cross = Layout(self.query_starts, self.cross_lengths, self.cross_tables, max_query_length)
        return Batch(
            token_ids=self.token_ids,
            positions=self.positions,
            slots=self.kv_slots,
            layout=Layout(self.query_starts, self.kv_lengths, self.tables, max_query_length),
            cross=cross if self.cross_tables.shape[1] else None,
        )


class Shape(NamedTuple):
    """The size of a step's inputs."""

    tokens: int
    rows: int
    decoding: bool  # each row has one token

    @property
    def lengths(self) -> list[int]:
        """Of each of the `Inputs`."""
        return [self.tokens] * 3 + [self.rows + 1] + [self.rows] * 4


class StepRows:
    """A step's columns, and where each row's tokens lie in the batch."""

    def __init__(self, step: Step) -> None:
        self.seq_ids, self.starts, self.counts, self.samples = np.array(
            [step.seq_ids, step.starts, step.counts, step.samples], np.int32
        )
        self.ends = self.starts + self.counts
        self.query_starts = np.cumsum([0, *step.counts], dtype=np.int32)
        self.offsets = self.query_starts[:-1] - self.starts  # from a position to its place in the batch
        self.owners = np.arange(len(step.seq_ids)).repeat(self.counts)  # [tokens], the row of each
        self.positions = np.arange(len(self.owners), dtype=np.int32) - self.offsets[self.owners]
        self.sampled = np.flatnonzero(self.positions >= (self.ends - self.samples)[self.owners])  # places in the batch
        self.decoding = len(self.sampled) == len(self.owners) == len(step.seq_ids)

    def inputs(self, table: SequenceTable, shape: Shape | None = None) -> Inputs:
        """Padded to `shape`. Rows of padding have no keys to attend to, and their tokens write to the null block."""
        shape = shape or Shape(len(self.owners), len(self.seq_ids), self.decoding)
        if shape.decoding:
            query_starts = np.arange(shape.rows + 1)
        else:  # the first row of padding takes all the tokens that are left
            query_starts = np.append(self.query_starts, np.full(shape.rows - len(self.seq_ids), shape.tokens))
        size, owners = table.block_size, self.seq_ids[self.owners]
        cross_lengths = table.cross_lengths[self.seq_ids]
        arrays = [
            owners * table.history.shape[1] + self.positions,  # where the token lies in the history
            self.positions,
            table.block_tables[owners, self.positions // size] * size + self.positions % size,
            query_starts,
            self.ends,
            table.block_tables[self.seq_ids, : math.ceil(self.ends.max() / size)],
            cross_lengths,
            table.cross_tables[self.seq_ids, : math.ceil(cross_lengths.max() / size)],
        ]
        places, *rest = _upload_together(arrays, shape.lengths, table.device)
        return Inputs(table.history.view(-1).index_select(0, places), *rest)


def _upload_together(arrays: list[Array], lengths: list[int], device: torch.device) -> list[Tensor]:
    """One copy for all, each filled up with zeros to its length."""
    shapes = [(length, *array.shape[1:]) for array, length in zip(arrays, lengths, strict=True)]
    sizes = [math.prod(shape) for shape in shapes]
    # Triton compiles a kernel again for each new alignment of its pointers, so all start at a multiple of 16 bytes.
    starts = [0, *itertools.accumulate(size + -size % 4 for size in sizes)]
    packed = np.zeros(starts.pop(), np.int32)
    for array, start in zip(arrays, starts, strict=True):
        packed[start : start + array.size] = array.ravel()
    tensor = upload(packed, device)
    return [tensor[start : start + size].view(shape) for start, size, shape in zip(starts, sizes, shapes, strict=True)]
