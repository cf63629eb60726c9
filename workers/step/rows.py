"""A step's rows as arrays on the host, and where each row's tokens lie in the batch."""

import numpy as np

from tercet.core.protocol.steps import NULL_BLOCK, Step
from tercet.workers.transfer import Array


class StepRows:
    """A row is one sequence's consecutive tokens. The batch is all rows end to end."""

    def __init__(self, step: Step) -> None:
        # [rows]
        self.seq_ids, self.starts, self.counts, self.samples = np.array(
            [step.seq_ids, step.starts, step.counts, step.samples], np.int32
        )
        self.ends = self.starts + self.counts
        self.state_rows = np.array(step.state_rows or [NULL_BLOCK] * len(self), np.int32)
        self.drafts = np.maximum(self.samples - 1, 0)  # the last tokens up to its end, which may prove wrong
        self.query_starts = np.zeros(len(self) + 1, np.int32)  # [rows + 1], offsets into the batch
        self.counts.cumsum(out=self.query_starts[1:])
        self.offsets = self.query_starts[:-1] - self.starts  # from a position to its index in the batch

        # [tokens]
        self.num_tokens = int(self.query_starts[-1])
        self.token_rows = np.arange(len(self)).repeat(self.counts)
        self.token_seq_ids = self.seq_ids[self.token_rows]
        self.positions = np.arange(self.num_tokens, dtype=np.int32) - self.offsets[self.token_rows]

        # [sampled], for the tokens whose states choose a next one
        first_sampled = self.ends - self.samples
        self.sampled = (self.positions >= first_sampled[self.token_rows]).nonzero()[0]  # indexes in the batch
        self.sampled_seq_ids = self.token_seq_ids[self.sampled]
        self.sampled_positions = self.positions[self.sampled] + 1  # of the token that is chosen

        self.decoding = len(self.sampled) == self.num_tokens == len(self)

    def __len__(self) -> int:
        return len(self.seq_ids)

    def indexes(self, row: int, positions: range) -> Array:
        """Where some of a row's tokens lie in the batch."""
        return np.asarray(np.arange(positions.start, positions.stop) + self.offsets[row])
