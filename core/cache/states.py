"""The states of recurrent layers: a row of the workers' state pool for each sequence, and saved
ones for the cache.

A state sums up all the tokens before it, so a cached prefix must end where one was saved. A row that
has checked drafts also serves the position after each of them that was accepted.

Rows are shared and cached as blocks are, and copied before a step changes one that is. There is
always a row more than there are sequences, so a step never waits for one.
"""

import itertools

from tercet.core.cache.blocks import BlockPool
from tercet.core.protocol.steps import Step
from tercet.core.requests.jobs import Job, Sequence

BLOCKS_BETWEEN_SAVES = 8  # of a sequence's output, for the next turn of a chat and for resuming after preemption


class StateCache:
    def __init__(self, num_states: int, block_size: int, *, caching: bool) -> None:
        self.pool = BlockPool(num_states)
        self._block_size = block_size
        self._caching = caching
        self._save_interval = BLOCKS_BETWEEN_SAVES * block_size
        self._tickets = itertools.count()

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
        return position <= job.prompt_length or position % self._save_interval == 0

    def save(self, row: int, name: bytes) -> None:
        self.pool.withdraw(row)  # after drafts, it may be cached for another position
        self.pool.publish(row, name)

    def last_save_point(self, positions: range) -> int | None:
        """Among these positions of a sequence's output."""
        point = (positions.stop - 1) // self._save_interval * self._save_interval
        if point in positions:
            return point
        return None

    def set_aside(self, sequence: Sequence) -> bytes | None:
        """Keep the row that a step with drafts leaves, if they may reach a position that is worth saving.

        The next step is planned before that is known, and must not change the row. So it is cached
        under a ticket that no prompt can find, and can be evicted meanwhile like any other.
        """
        reach = range(sequence.computed, sequence.computed + sequence.reserved + 1)
        if not self._caching or self.last_save_point(reach) is None:
            return None
        ticket = next(self._tickets).to_bytes(8)
        self.save(sequence.state, ticket)
        return ticket

    def redeem(self, ticket: bytes, name: bytes | None) -> None:
        """Cache the row that was set aside under its real name or, if it has none, no longer."""
        row = self.pool.get(ticket)
        if not row:
            return
        self.pool.retain([row])  # or losing its ticket would free it
        self.pool.withdraw(row)
        if name is not None:
            self.pool.publish(row, name)
        self.pool.release([row])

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
