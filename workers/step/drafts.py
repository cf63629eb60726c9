"""One step's drafts, from their proposal to the verdict. Their tokens stay on the device in between."""

from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.steps import Step, StepResult
from tercet.workers.sampling import Sampler
from tercet.workers.sequence import WorkerSequence
from tercet.workers.step.proposers import Proposer
from tercet.workers.step.sequence_table import SequenceTable
from tercet.workers.transfer import Array, Fence, download, upload


class DraftRow(NamedTuple):
    row: int
    sequence: WorkerSequence
    length: int  # of its draft


class Drafts:
    def __init__(self, step: Step, table: SequenceTable, proposer: Proposer, sampler: Sampler | None) -> None:
        """Moves the step's rows to their sequences' last tokens, and lengthens them by their drafts."""
        self._step = step
        self._table = table
        self.place_rows()
        limits = {row: limit for row, limit in step.max_drafts.items() if limit}
        self.seq_ids = [step.seq_ids[row] for row in limits]
        lengths, self._passes = proposer.propose(self.seq_ids, list(limits.values()), sampler)

        self._rows: list[DraftRow] = []
        for row, seq_id, length in zip(limits, self.seq_ids, lengths, strict=True):
            step.counts[row] = step.samples[row] = 1 + length
            self._rows.append(DraftRow(row, table.sequences[seq_id], length))

        self._tokens = table.read(self._addresses())  # [draft tokens]
        self._host_tokens = download(self._tokens)
        self._fence = Fence(table.device)

    def place_rows(self) -> None:
        """Begin them at their last tokens, as far as the host knows those."""
        step = self._step
        for row in step.max_drafts:
            step.starts[row] = self._table.length(step.seq_ids[row]) - 1

    def reveal(self) -> None:
        """Add them to the sequences' tokens on the host. The device is busy checking them while this waits."""
        self._fence.wait()
        for each, draft in zip(self._rows, self._on_host(), strict=True):
            each.sequence.token_ids += draft
            each.sequence.num_drafts = len(draft)

    def verdict_on_device(self, seq_ids: set[int]) -> tuple[Array, Tensor | None]:
        """`Unfetched.slack` and `accepted` for these sequences, once the history has all that the step sampled."""
        table = self._table
        slack = np.zeros(len(table.history), np.int32)
        firsts = np.zeros(len(slack), np.int64)  # among the draft tokens
        first = 0
        for _, sequence, length in self._rows:
            if sequence.seq_id in seq_ids:
                slack[sequence.seq_id] = length
                firsts[sequence.seq_id] = first
            first += length
        if not slack.any():
            return slack, None

        is_right = table.read(self._addresses()) == self._tokens
        offsets = np.arange(slack.max())
        indexes = np.minimum(firsts[:, None] + offsets, first - 1)  # [seq_ids, the longest draft]
        run_lengths = is_right[upload(indexes, table.device)].cumprod(1).sum(1)
        return slack, torch.minimum(run_lengths, upload(slack, table.device))

    def settle(self, result: StepResult) -> None:
        """Once the sequences hold all that was sampled, drop what came after a wrong guess."""
        result.draft_passes = self._passes
        for (row, sequence, length), draft in zip(self._rows, self._on_host(), strict=True):
            first = self._step.starts[row] + 1
            accepted = 0
            while accepted < length and draft[accepted] == sequence.token_ids[first + accepted]:
                accepted += 1
            del sequence.token_ids[first + accepted + 1 :]
            sequence.num_drafts = 0
            result.drafts[row] = length, accepted

    def _addresses(self) -> Array:
        """Of all draft tokens."""
        starts = self._step.starts
        positions = [starts[row] + 1 + offset for row, _, length in self._rows for offset in range(length)]
        seq_ids = np.repeat(self.seq_ids, [each.length for each in self._rows])
        return self._table.addresses(seq_ids, np.array(positions, np.int64))

    def _on_host(self) -> list[list[int]]:
        tokens = iter(self._host_tokens.tolist())
        return [list(islice(tokens, each.length)) for each in self._rows]
