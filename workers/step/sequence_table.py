"""The sequences that the worker holds: their tokens on the device, and their block tables on the host."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from tercet.core.protocol.steps import Join, Step
from tercet.workers.models.base import ModelSpec
from tercet.workers.sequence import WorkerSequence
from tercet.workers.shifts import Shifts, Unfetched
from tercet.workers.step.rows import StepRows
from tercet.workers.transfer import Array, upload


class SequenceTable:
    """Everything here is by seq_id. A model and its draft model read the same table."""

    def __init__(
        self, count: int, length: int, spec: ModelSpec, groups: int, block_size: int, device: torch.device
    ) -> None:
        """For `count` sequences of up to `length` tokens, each with a block table for each of so many `groups`."""
        self.block_size = block_size
        self.device = device
        self.sequences: dict[int, WorkerSequence] = {}
        self._unfetched: Unfetched | None = None

        # Sampled tokens go straight here, so that the next step need not wait for the host to learn them.
        # A token's *address* is its index in the flat history. The last address takes the writes of padding.
        self.flat_history = upload(np.zeros(count * length + 1, np.int32), device)
        self.history = self.flat_history[:-1].view(count, length)
        self._length = np.int64(length)

        self.block_tables = np.zeros((count, math.ceil(length / block_size), groups), np.int32)
        self._entries = self.block_tables.reshape(count, -1)  # as the core counts them
        self.cross_tables = np.zeros((count, math.ceil(spec.max_cross_length / block_size)), np.int32)
        self.cross_lengths = np.zeros(count, np.int32)
        self.score_ends = np.zeros(count, np.int32)  # prompt logprobs are needed before this position
        self.adapter_indexes = np.zeros(count, np.int32)
        # For M-RoPE: where each of a sequence's images ends, and how far it sets the later rotary positions back.
        self._rotary_shifts: dict[int, list[tuple[int, int]]] = {}

    def update(self, step: Step) -> None:
        if step.joins:
            self._join(step.joins)
        if step.forks:
            self._fork(step.forks)
        for seq_id, position, token in step.token_edits:
            self.sequences[seq_id].token_ids[position:] = [token]
        self.write(step.token_edits)
        for seq_id, entry, block in step.block_edits:
            self._entries[seq_id, entry] = block

    @contextmanager
    def ahead_of(self, unfetched: Unfetched | None) -> Iterator[None]:
        """Within this, the host's positions leave out accepted drafts, and all that follows them here is shifted."""
        self._unfetched = unfetched
        try:
            yield
        finally:
            self._unfetched = None

    @property
    def is_shifted(self) -> bool:
        return self._unfetched is not None and self._unfetched.accepted is not None

    def length(self, seq_id: int) -> int:
        """The tokens that a sequence is sure to have in the history. It may have up to `slack` more."""
        sequence = self.sequences[seq_id]
        length = len(sequence.token_ids) - sequence.num_drafts
        if self._unfetched is not None and seq_id in self._unfetched.sampled:
            return length + 1
        return length

    def slack(self, seq_ids: Array | int) -> Array | int:
        if self._unfetched is None:
            return 0
        return np.asarray(self._unfetched.slack[seq_ids])

    def shifts(self, seq_ids: Array) -> Shifts | None:
        """None if the host's positions of these are the true ones."""
        if self._unfetched is None or self._unfetched.accepted is None:
            return None
        slack = self._unfetched.slack[seq_ids]
        if not slack.any():
            return None
        return Shifts(slack, self._unfetched.accepted.index_select(0, upload(seq_ids, self.device)))

    def true_positions(self, seq_ids: Array, positions: Array) -> Tensor:
        """On the device, and of the same type."""
        uploaded = upload(positions, self.device)
        if shifts := self.shifts(seq_ids):
            return uploaded + shifts.counts.to(uploaded.dtype)
        return uploaded

    def addresses(self, seq_ids: Array, positions: Array) -> Array:
        """int64, where these tokens lie in `flat_history`."""
        return np.asarray(seq_ids.astype(np.int64) * self._length + positions)

    def read(self, addresses: Array) -> Tensor:
        return self.flat_history.index_select(0, self._on_device(addresses))

    def store(self, addresses: Array, tokens: Tensor) -> None:
        self.flat_history.index_copy_(0, self._on_device(addresses), tokens)

    def write(self, edits: list[tuple[int, int, int]]) -> None:
        """Put each (seq_id, position, token) in the history."""
        if edits:
            seq_ids, positions, tokens = np.array(edits, np.int32).T
            self.store(self.addresses(seq_ids, positions), upload(tokens, self.device))

    def rotary_positions(self, rows: StepRows) -> Array:
        """[tokens], for M-RoPE. Within an image they go on as in text, and the image's own are worked out from them."""
        rotary: Array = rows.positions.copy()
        for row, seq_id in enumerate(rows.seq_ids.tolist()):
            for image_end, shift in self._rotary_shifts[seq_id]:
                first = max(image_end, rows.starts[row]) + rows.offsets[row]
                rotary[first : rows.query_starts[row + 1]] -= shift
        return rotary

    def _on_device(self, addresses: Array) -> Tensor:
        uploaded = upload(addresses, self.device)
        if self.is_shifted and (shifts := self.shifts(addresses // self._length)):
            return uploaded + shifts.counts
        return uploaded

    def _join(self, joins: list[Join]) -> None:
        """All their tokens go to the device together. A repeated prompt is then copied there."""
        addresses = []
        tokens: list[int] = []
        repeats = []
        previous = None
        for join in joins:
            sequence = _new_sequence(join, previous)
            self._assign(sequence, join)
            end = join.seq_id * self._length + len(sequence.token_ids)
            addresses.append(np.arange(end - len(join.token_ids), end))
            tokens += join.token_ids
            if previous is not None and join.params is None:
                repeats.append((join.seq_id, previous.seq_id, join.prompt_length))
            previous = sequence

        self.store(np.concatenate(addresses), upload(np.array(tokens, np.int32), self.device))
        for seq_id, sibling, length in repeats:
            self.history[seq_id, :length] = self.history[sibling, :length]

    def _assign(self, sequence: WorkerSequence, join: Join) -> None:
        seq_id = join.seq_id
        self.sequences[seq_id] = sequence
        self._entries[seq_id, : len(join.blocks)] = join.blocks
        self.cross_tables[seq_id, : len(join.cross_blocks)] = join.cross_blocks
        self.cross_lengths[seq_id] = join.cross_length
        self.adapter_indexes[seq_id] = join.adapter_index
        self._rotary_shifts[seq_id] = [(end, rows * columns - max(rows, columns)) for end, rows, columns in join.images]
        if sequence.params.prompt_logprobs is None:
            self.score_ends[seq_id] = 0
        else:
            self.score_ends[seq_id] = join.prompt_length - 1

    def _fork(self, forks: list[tuple[int, int]]) -> None:
        for seq_id, parent in forks:
            original = self.sequences[parent]
            self.sequences[seq_id] = replace(original, seq_id=seq_id, token_ids=list(original.token_ids))
            self._rotary_shifts[seq_id] = self._rotary_shifts[parent]

        pairs = np.array(forks).T  # [2, forks]: the children, and their parents
        for table in (self.block_tables, self.cross_tables, self.cross_lengths, self.score_ends, self.adapter_indexes):
            table[pairs[0]] = table[pairs[1]]
        length = max(len(self.sequences[seq_id].token_ids) for seq_id, _ in forks)
        children, parents = upload(pairs, self.device)
        self.history[children, :length] = self.history[parents, :length]


def _new_sequence(join: Join, previous: WorkerSequence | None) -> WorkerSequence:
    if join.params is not None:
        params = join.params
        token_ids = list(join.token_ids)
    else:
        assert previous is not None
        params = previous.params
        token_ids = previous.token_ids[: join.prompt_length] + join.token_ids
    return WorkerSequence(
        seq_id=join.seq_id,
        token_ids=token_ids,
        prompt_length=join.prompt_length,
        params=params,
        index=join.index,
        score_from=join.score_from,
        sampler_state=join.sampler_state,
        pooling=join.pooling,
    )
