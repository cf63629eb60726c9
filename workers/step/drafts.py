"""One step's drafts, from their proposal to the verdict. Their tokens stay on the device in between."""

from itertools import islice, takewhile

import numpy as np

from tercet.core.protocol.steps import Step, StepResult
from tercet.workers.sampling import Sampler
from tercet.workers.step.proposers import Proposer
from tercet.workers.step.sequence_table import SequenceTable
from tercet.workers.transfer import Fence, download


class Drafts:
    def __init__(self, step: Step, table: SequenceTable, proposer: Proposer, sampler: Sampler | None) -> None:
        """Moves the step's rows to their sequences' last tokens, and lengthens them by their drafts."""
        for row in step.max_drafts:
            step.starts[row] = len(table.sequences[step.seq_ids[row]].token_ids) - 1
        self._rows = [row for row, limit in step.max_drafts.items() if limit]
        self.seq_ids = [step.seq_ids[row] for row in self._rows]
        self._sequences = [table.sequences[seq_id] for seq_id in self.seq_ids]
        self._firsts = [step.starts[row] + 1 for row in self._rows]
        limits = [step.max_drafts[row] for row in self._rows]
        self._lengths, self._passes = proposer.propose(self.seq_ids, limits, sampler)
        positions: list[int] = []
        for row, first, length in zip(self._rows, self._firsts, self._lengths, strict=True):
            step.counts[row] = step.samples[row] = 1 + length
            positions += range(first, first + length)
        places = table.places(np.repeat(self.seq_ids, self._lengths), np.array(positions, np.int64))
        self._tokens = download(table.tokens_at(places))
        self._fence = Fence(table.device)

    def reveal(self) -> None:
        """Add them to the sequences' tokens on the host. The device is busy checking them while this waits."""
        self._fence.wait()
        for sequence, draft in zip(self._sequences, self._on_host(), strict=True):
            sequence.token_ids += draft
            sequence.num_drafts = len(draft)

    def settle(self, result: StepResult) -> None:
        """Once the sequences hold all that was sampled, drop what came after a wrong guess."""
        result.draft_passes = self._passes
        for row, sequence, first, draft in zip(self._rows, self._sequences, self._firsts, self._on_host(), strict=True):
            pairs = zip(draft, sequence.token_ids[first:], strict=False)
            accepted = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            del sequence.token_ids[first + accepted + 1 :]
            sequence.num_drafts = 0
            result.drafts[row] = len(draft), accepted

    def _on_host(self) -> list[list[int]]:
        tokens = iter(self._tokens.tolist())
        return [list(islice(tokens, length)) for length in self._lengths]
