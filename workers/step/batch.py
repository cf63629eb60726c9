"""From a step's rows to the tensors that a model reads."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.steps import Step
from tercet.ops import Layout
from tercet.workers.models.base import Batch, LayerKV
from tercet.workers.step.pools import Pools
from tercet.workers.step.sequence_table import SequenceTable
from tercet.workers.transfer import Array, upload


class Inputs(NamedTuple):
    """The tensors behind a `Batch`, all int32. Those that a model has no use for are empty."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rotary_positions: Tensor  # [tokens]
    query_starts: Tensor  # [rows + 1]
    kv_lengths: Tensor  # [rows]
    tables: Tensor  # [rows, groups, blocks]
    cross_lengths: Tensor  # [rows]
    cross_tables: Tensor  # [rows, blocks]
    state_rows: Tensor  # [rows]
    adapter_slots: Tensor  # [tokens]
    kv_slots: Tensor  # [groups, tokens or a few more]

    def batch(self, max_query_length: int, pools: Pools) -> Batch:
        slots = self.kv_slots[:, : len(self.token_ids)].unbind()
        layouts = [Layout(self.query_starts, self.kv_lengths, t, max_query_length) for t in self.tables.unbind(1)]
        cross = Layout(self.query_starts, self.cross_lengths, self.cross_tables, max_query_length)
        return Batch(
            token_ids=self.token_ids,
            positions=self.positions,
            slots=slots[0],
            layout=layouts[0],
            cross=cross if self.cross_tables.numel() else None,
            layer_kv=[LayerKV(cache, slots[group], layouts[group]) for cache, group in pools.layers],
            states=pools.states,
            state_rows=self.state_rows if self.state_rows.numel() else None,
            adapter_slots=self.adapter_slots if self.adapter_slots.numel() else None,
            rotary_positions=self.rotary_positions if self.rotary_positions.numel() else None,
        )


class Shape(NamedTuple):
    """The size of a step's inputs."""

    tokens: int
    rows: int
    decoding: bool  # each row has one token
    adapted: bool = False  # some token has an adapter

    @property
    def lengths(self) -> list[int]:
        """Of each of the `Inputs` but the last."""
        return [self.tokens] * 3 + [self.rows + 1] + [self.rows] * 5 + [self.tokens * self.adapted]


class StepRows:
    """A step's columns, and where each row's tokens lie in the batch."""

    def __init__(self, step: Step) -> None:
        self.seq_ids, self.starts, self.counts, self.samples = np.array(
            [step.seq_ids, step.starts, step.counts, step.samples], np.int32
        )
        self.state_rows = np.array(step.state_rows, np.int32)
        self.ends = self.starts + self.counts
        self.query_starts = np.cumsum([0, *step.counts], dtype=np.int32)
        self.offsets = self.query_starts[:-1] - self.starts  # from a position to its place in the batch
        self.owners = np.arange(len(step.seq_ids)).repeat(self.counts)  # [tokens], the row of each
        self.positions = np.arange(len(self.owners), dtype=np.int32) - self.offsets[self.owners]
        self.sampled = np.flatnonzero(self.positions >= (self.ends - self.samples)[self.owners])  # places in the batch
        self.decoding = len(self.sampled) == len(self.owners) == len(step.seq_ids)

    def sampled_places(self) -> tuple[Array, Array]:
        """The seq_id and the position of each token that is sampled."""
        return self.seq_ids[self.owners[self.sampled]], self.positions[self.sampled] + 1

    def output_rows(self, device: torch.device, *more: Array) -> Tensor | None:
        """The places whose states are wanted, those that are sampled and then `more`; or None for all."""
        if len(self.sampled) == len(self.owners) and not more:
            return None
        wanted = np.concatenate([self.sampled, *more])
        return upload(wanted.astype(np.int32) if len(wanted) else np.zeros(1, np.int32), device)

    def rotary_positions(self, table: SequenceTable) -> Array:
        return table.rotary_positions(self.seq_ids, self.query_starts, self.positions)

    def inputs(self, table: SequenceTable, shape: Shape | None = None) -> Inputs:
        """Padded to `shape`. Rows of padding have no keys to attend to, and their tokens write to the null block."""
        shape = shape or Shape(len(self.owners), len(self.seq_ids), self.decoding, table.has_adapters(self.seq_ids))
        if shape.decoding:
            query_starts = np.arange(shape.rows + 1)
        else:  # the first row of padding takes all the tokens that are left
            query_starts = np.append(self.query_starts, np.full(shape.rows - len(self.seq_ids), shape.tokens))
        size, owners = table.block_size, self.seq_ids[self.owners]
        cross_lengths = table.cross_lengths[self.seq_ids]
        tables = table.visible_blocks(self.seq_ids, self.starts, self.ends)
        slots = np.zeros((tables.shape[1], aligned(shape.tokens)), np.int32)
        slots[:, : len(owners)] = tables[self.owners, :, self.positions // size].T * size + self.positions % size
        arrays = [
            owners * table.history.shape[1] + self.positions,  # where the token lies in the history
            self.positions,
            self.rotary_positions(table) if table.has_mrope else self.positions[:0],
            query_starts,
            self.ends,
            tables,
            cross_lengths,
            table.cross_tables[self.seq_ids, : math.ceil(cross_lengths.max() / size)],
            self.state_rows,
            table.adapter_slots[owners if shape.adapted else owners[:0]],
            slots,
        ]
        places, *rest = _upload_together(arrays, [*shape.lengths, len(slots)], table.device)
        return Inputs(table.tokens_at(places), *rest)


def aligned(count: int) -> int:
    """Triton compiles a kernel again for each new alignment of its pointers, so all start at a multiple of 16 bytes."""
    return count + -count % 4


def _upload_together(arrays: list[Array], lengths: list[int], device: torch.device) -> list[Tensor]:
    """One copy for all, each that is not empty filled up with zeros to its length."""
    shapes = [(length if len(array) else 0, *array.shape[1:]) for array, length in zip(arrays, lengths, strict=True)]
    sizes = [math.prod(shape) for shape in shapes]
    starts = [0, *itertools.accumulate(map(aligned, sizes))]
    packed = np.zeros(starts.pop(), np.int32)
    for array, start in zip(arrays, starts, strict=True):
        packed[start : start + array.size] = array.ravel()
    tensor = upload(packed, device)
    return [tensor[start : start + size].view(shape) for start, size, shape in zip(starts, sizes, shapes, strict=True)]
