"""The states of recurrent layers: a row of the workers' state pool for each sequence, and saved
ones for the cache.

A state sums up all the tokens before it and cannot be taken back, so a cached prefix must end where
one was saved. Rows are shared and cached as blocks are, and copied before a step changes one that
is. There is always a row more than there are sequences, so a step never waits for one.
"""

from tercet.core.cache.blocks import BlockPool
from tercet.core.protocol.steps import Step
from tercet.core.requests.jobs import Job, Sequence

BLOCKS_BETWEEN_SAVES = 8  # of a sequence's output, for the next turn of a chat and for resuming after preemption


class StateCache:
    def __init__(self, num_states: int, block_size: int, *, caching: bool) -> None:
        self.pool = BlockPool(num_states)
        self._block_size = block_size
        self._caching = caching

    def share(self, sequence: Sequence, row: int) -> None:
        """Let the sequence hold `row` in place of its own.

        The null row stands for the state before any token.
        """
        self.pool.retain([row])
        self.pool.release([sequence.state])
        sequence.state = row

    def own(self, sequence: Sequence, step: Step) -> None:
        """Give the sequence a row that `step` may change."""
        old = sequence.state
        if self.pool.references[old] != 1 or self.pool.is_cached(old):
            sequence.state = self.pool.allocate()
            self.pool.release([old])
            step.state_copies.append((sequence.state, old))

    def is_worth_saving(self, job: Job, position: int) -> bool:
        """Whether a state that a step left at `position` repays a copy."""
        return position <= job.prompt_length or position % (BLOCKS_BETWEEN_SAVES * self._block_size) == 0

    def chunk_end(self, job: Job, start: int, end: int) -> int:
        """Where to end a chunk that could go on to `end`, so that it leaves a state that later
        prompts can use.

        That is where this prompt left a cached one, at its last full block, or else at the chunk's
        last full block.
        """
        if not self._caching:
            return end
        last_full = min(end, job.prompt_length - 1) // self._block_size * self._block_size
        return min((stop for stop in (job.branch, last_full) if start < stop < end), default=end)
