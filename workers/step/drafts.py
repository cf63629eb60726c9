"""One step's drafts, from their proposal to the verdict. Their tokens stay on the device in between."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from tercet.core.protocol.steps import Step, StepResult
from tercet.workers.sampling import Sampler
from tercet.workers.sequence import WorkerSequence
from tercet.workers.step.proposers import Proposer
from tercet.workers.step.sequence_table import SequenceTable
from tercet.workers.transfer import Fence, download


class DraftRow(NamedTuple):
    row: int
    sequence: WorkerSequence
    positions: range  # of its draft's tokens


class Drafts:
    def __init__(self, step: Step, table: SequenceTable, proposer: Proposer, sampler: Sampler | None) -> None:
        """Moves the step's rows to their sequences' last tokens, and lengthens them by their drafts."""
        for row in step.max_drafts:
            step.starts[row] = len(table.sequences[step.seq_ids[row]].token_ids) - 1
        limits = {row: limit for row, limit in step.max_drafts.items() if limit}
        self.seq_ids = [step.seq_ids[row] for row in limits]
        lengths, self._passes = proposer.propose(self.seq_ids, list(limits.values()), sampler)

        self._rows: list[DraftRow] = []
        for row, seq_id, length in zip(limits, self.seq_ids, lengths, strict=True):
            step.counts[row] = step.samples[row] = 1 + length
            first = step.starts[row] + 1
            self._rows.append(DraftRow(row, table.sequences[seq_id], range(first, first + length)))

        positions = np.array([position for each in self._rows for position in each.positions], np.int64)
        self._tokens = download(table.read(table.addresses(np.repeat(self.seq_ids, lengths), positions)))
        self._fence = Fence(table.device)

    def reveal(self) -> None:
        """Add them to the sequences' tokens on the host. The device is busy checking them while this waits."""
        self._fence.wait()
        for each, draft in zip(self._rows, self._on_host(), strict=True):
            each.sequence.token_ids += draft
            each.sequence.num_drafts = len(draft)

    def settle(self, result: StepResult) -> None:
        """Once the sequences hold all that was sampled, drop what came after a wrong guess."""
        result.draft_passes = self._passes
        for (row, sequence, positions), draft in zip(self._rows, self._on_host(), strict=True):
            accepted = 0
            while accepted < len(draft) and draft[accepted] == sequence.token_ids[positions[accepted]]:
                accepted += 1
            del sequence.token_ids[positions.start + accepted + 1 :]
            sequence.num_drafts = 0
            result.drafts[row] = len(draft), accepted

    def _on_host(self) -> list[list[int]]:
        tokens = iter(self._tokens.tolist())
        return [list(islice(tokens, len(each.positions))) for each in self._rows]
