"""Which blocks each sequence holds: prefix hits, growth, windows, forks and copy-on-write.

A model's layers form groups, each with one window or none. A block holds one group's KV, so a
sequence's table has an entry for each group at each index: `blocks[index * groups + group]`.
Entries that it does not hold are null.
"""

import math
from collections.abc import Iterator

from tercet.core.cache.blocks import BlockPool
from tercet.core.cache.prefixes import Hit, Prefixes, block_name
from tercet.core.cache.states import StateCache
from tercet.core.protocol.capacity import pool_size
from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.steps import NULL_BLOCK, Step
from tercet.core.requests.jobs import Job, Sequence


class KVCache:
    def __init__(self, info: EngineInfo, *, caching: bool) -> None:
        self.pool = BlockPool(pool_size(info))
        self.states: StateCache | None = None
        if info.num_states:
            self.states = StateCache(info.num_states, info.block_size, caching=caching)
        self.pools = [self.pool]  # by `CacheEntry.pool`
        if self.states:
            self.pools.append(self.states.pool)
        self.prefixes = Prefixes(info)
        self._block_size = info.block_size
        self._caching = caching
        self._groups = len(info.windows)

    def find(self, job: Job) -> Hit:
        if not self._caching:
            return Hit([], [])
        return self.prefixes.find(job, self.pool.get, self.states.pool.get if self.states else None)

    def blocks_to_admit(self, job: Job, hit: Hit) -> int:
        """The free blocks that the job needs to start."""
        shared = sum(self.pool.references[block] > 0 for block in hit.cross + hit.prefix)
        return job.next_blocks - shared

    def admit(self, job: Job, hit: Hit) -> None:
        """Take the hit, and new blocks for the rest of the encoder input and of the first sequence.

        New encoder blocks count as cached at once: the caller puts the encoder in the step that it
        is planning. Groups with a window get their blocks only as they come to them.
        """
        self.pool.retain(hit.cross + hit.prefix)
        job.cross_blocks = hit.cross or self._new_cross_blocks(job)
        job.branch = hit.branch
        first = job.sequences[0]
        cached = len(hit.prefix) // self._groups
        needed = self._blocks_for(min(len(first.tokens), job.max_positions))
        first.blocks = hit.prefix + [NULL_BLOCK] * ((needed - cached) * self._groups)
        for index in range(cached, needed):
            for group in self.prefixes.full_groups:
                first.blocks[index * self._groups + group] = self.pool.allocate()
        first.published = cached
        first.computed = first.drafted = cached * self._block_size
        if self.states:
            self.states.share(first, hit.state)

    def fork(self, child: Sequence, parent: Sequence) -> None:
        child.blocks = parent.blocks[: self._blocks_for(parent.computed) * self._groups]
        child.computed = parent.computed
        child.published = parent.published
        child.hashes = parent.hashes[: parent.published]
        self.pool.retain(child.blocks)
        if self.states:
            self.states.share(child, parent.state)

    def trim(self, sequence: Sequence, position: int) -> None:
        """Give up the blocks behind the windows of `position`.

        The workers know the windows, and need no word of it.
        """
        for group, window in self.prefixes.windows.items():
            entry = (self.prefixes.first_visible(position, window) - 1) * self._groups + group
            while entry >= 0 and sequence.blocks[entry]:
                self.pool.release([sequence.blocks[entry]])
                sequence.blocks[entry] = NULL_BLOCK
                entry -= self._groups

    def cost(self, work: list[tuple[Sequence, int]]) -> int:
        """The free blocks that `grow` takes, for sequences that each compute so many more tokens."""
        blocks = 0
        holders: dict[int, int] = {}
        for sequence, count in work:
            for _, shared in self._unowned(sequence, count):
                holders[shared] = holders.get(shared, self.pool.references[shared]) - 1
                if not shared or holders[shared] > 0:  # the last holder writes in place
                    blocks += 1
        return blocks

    def grow(self, job: Job, sequence: Sequence, seq_id: int, count: int, step: Step) -> None:
        """Give the sequence blocks and a state of its own for `count` more tokens, and note the changes in `step`."""
        self.add_blocks(sequence, seq_id, count, step)
        if self.states:
            if self.states.is_worth_saving(job, sequence.computed):
                self._save_state(self.states, job, sequence)
            self.states.own(sequence, step)

    def add_blocks(self, sequence: Sequence, seq_id: int, count: int, step: Step) -> None:
        """As `grow`, for a sequence that has its state for this step."""
        for entry, shared in self._unowned(sequence, count):
            block = self.pool.allocate()
            sequence.blocks[entry : entry + 1] = [block]
            step.block_edits.append((seq_id, entry, block))
            if shared:
                self.pool.release([shared])
                step.block_copies.append((block, shared))

    def settle_state(self, ticket: bytes, job: Job, sequence: Sequence, reached: range) -> None:
        """Save or drop a state that was set aside, now that the positions which it serves are known."""
        assert self.states is not None
        name = None
        if point := self.states.last_save_point(reached):
            name = self.prefixes.hash(job, sequence, point // self._block_size - 1)
        self.states.redeem(ticket, name)

    def publish(self, job: Job, sequence: Sequence) -> None:
        """Cache the full blocks of known tokens that a plan has computed.

        They may be read in that same step, since each layer writes KV before it attends.
        """
        if not self._caching:
            return
        full = min(sequence.computed, _cacheable_length(job, sequence)) // self._block_size
        for index in range(sequence.published, full):
            for group in range(self._groups):
                if block := sequence.blocks[index * self._groups + group]:
                    self.pool.publish(block, block_name(self.prefixes.hash(job, sequence, index), group))
            sequence.published = index + 1

    def release(self, job: Job, sequence: Sequence) -> None:
        self.publish(job, sequence)
        self.pool.release(sequence.blocks)
        if self.states:
            self._save_state(self.states, job, sequence)
            self.states.share(sequence, NULL_BLOCK)
        sequence.blocks = []
        sequence.computed = 0
        sequence.published = 0

    def forget(self) -> None:
        self.pool.forget()
        if self.states:
            self.states.pool.forget()

    def _new_cross_blocks(self, job: Job) -> list[int]:
        blocks = [self.pool.allocate() for _ in range(self._blocks_for(job.cross_length))]
        if self._caching:
            for block, name in zip(blocks, self.prefixes.cross_names(job), strict=True):
                self.pool.publish(block, name)
        return blocks

    def _save_state(self, states: StateCache, job: Job, sequence: Sequence) -> None:
        """Cache the state that earlier steps left, if it stands at the end of a block of known tokens."""
        count, rest = divmod(sequence.computed, self._block_size)
        if self._caching and count and not rest and sequence.computed <= _cacheable_length(job, sequence):
            states.save(sequence.state, self.prefixes.hash(job, sequence, count - 1))

    def _unowned(self, sequence: Sequence, count: int) -> Iterator[tuple[int, int]]:
        """The entries that `count` more tokens write to and that are null or held by others too, with their blocks."""
        blocks = sequence.blocks
        first = sequence.computed // self._block_size
        end = self._blocks_for(sequence.computed + count)
        for entry in range(first * self._groups, end * self._groups):
            block = blocks[entry] if entry < len(blocks) else NULL_BLOCK
            if self.pool.references[block] != 1:
                yield entry, block

    def _blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self._block_size)


def _cacheable_length(job: Job, sequence: Sequence) -> int:
    """Most beams are dropped, and what they computed would push useful prefixes out."""
    return job.prompt_length if job.params.use_beam_search else len(sequence.tokens)
