"""Which blocks each sequence holds: prefix hits, growth, windows, forks and copy-on-write.

A model's layers form groups, each with one window or none. A block holds one group's KV, so a
sequence's table has an entry for each group at each index: `blocks[index * groups + group]`.
Entries that it does not hold are null.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tercet.core.cache.blocks import BlockPool
from tercet.core.cache.states import StateCache
from tercet.core.protocol.capacity import pool_size
from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.steps import NULL_BLOCK, Step
from tercet.core.requests.jobs import Job, Sequence, digest, packed


class Hit(NamedTuple):
    """What the cache holds of a job."""

    cross: list[int]  # the blocks of its encoder input, all or none
    prefix: list[int]  # the start of its first sequence's table
    state: int = NULL_BLOCK  # the recurrent state after that prefix
    branch: int = 0  # the tokens whose KV is cached, with or without a state


class KVCache:
    def __init__(self, info: EngineInfo, *, caching: bool) -> None:
        self.pool = BlockPool(pool_size(info))
        self.states: StateCache | None = None
        if info.num_states:
            self.states = StateCache(info.num_states, info.block_size, caching=caching)
        self._block_size = info.block_size
        self._caching = caching
        self._groups = len(info.windows)
        self._windows = {group: window for group, window in enumerate(info.windows) if window}
        self._full_groups = [group for group in range(self._groups) if group not in self._windows]

    def find(self, job: Job) -> Hit:
        if not self._caching:
            return Hit([], [])
        columns = self._full_columns(job)
        count = min(map(len, columns.values()), default=self._reusable_blocks(job))
        count = self._with_whole_windows(job, count)
        branch = count * self._block_size
        count, state = self._with_saved_state(job, count)
        return Hit(self._cached_cross(job), self._prefix_table(job, columns, count), state, branch)

    def has_room(self, job: Job, hit: Hit) -> bool:
        shared = sum(self.pool.references[block] > 0 for block in hit.cross + hit.prefix)
        return job.next_blocks - shared <= self.pool.num_free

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
            for group in self._full_groups:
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
        for group, window in self._windows.items():
            entry = (self._first_visible(position, window) - 1) * self._groups + group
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
            name = self._hash(job, sequence, point // self._block_size - 1)
        self.states.redeem(ticket, name)

    def publish(self, job: Job, sequence: Sequence) -> None:
        """Cache the full blocks of known tokens that a plan has computed.

        They may be read in that same step, since each layer writes KV before it attends.
        """
        if not self._caching:
            return
        full = min(sequence.computed, len(sequence.tokens)) // self._block_size
        for index in range(sequence.published, full):
            for group in range(self._groups):
                if block := sequence.blocks[index * self._groups + group]:
                    self.pool.publish(block, _name(self._hash(job, sequence, index), group))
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

    def _cached_cross(self, job: Job) -> list[int]:
        blocks = self.pool.lookup(self._cross_hashes(job))
        if len(blocks) < self._blocks_for(job.cross_length):
            return []
        return blocks

    def _new_cross_blocks(self, job: Job) -> list[int]:
        blocks = [self.pool.allocate() for _ in range(self._blocks_for(job.cross_length))]
        if self._caching:
            for block, name in zip(blocks, self._cross_hashes(job), strict=True):
                self.pool.publish(block, name)
        return blocks

    def _reusable_blocks(self, job: Job) -> int:
        """Reuse stops before the first position that still needs logits, and before the point where sequences fork."""
        if job.needs_prompt_logprobs or len(job.sequences) > 1:
            return job.scored // self._block_size
        return (len(job.sequences[0].tokens) - 1) // self._block_size

    def _full_columns(self, job: Job) -> dict[int, list[int]]:
        """The cached blocks of each group that has no window, up to the first miss."""
        first = job.sequences[0]
        count = self._reusable_blocks(job)
        columns = {}
        for group in self._full_groups:
            columns[group] = self.pool.lookup(_name(self._hash(job, first, index), group) for index in range(count))
            count = len(columns[group])
        return columns

    def _with_saved_state(self, job: Job, count: int) -> tuple[int, int]:
        """The most of the first `count` blocks after which a recurrent state is saved, and that state."""
        if not self.states:
            return count, NULL_BLOCK
        while count:
            if state := self.states.pool.get(job.sequences[0].hashes[count - 1]):
                return count, state
            count = self._with_whole_windows(job, count - 1)
        return 0, NULL_BLOCK

    def _prefix_table(self, job: Job, columns: dict[int, list[int]], count: int) -> list[int]:
        table = [NULL_BLOCK] * (count * self._groups)
        for group, blocks in columns.items():
            table[group :: self._groups] = blocks[:count]
        hashes = job.sequences[0].hashes
        for group, window in self._windows.items():
            for index in range(self._first_visible(count * self._block_size, window), count):
                table[index * self._groups + group] = self.pool.get(_name(hashes[index], group))
        return table

    def _save_state(self, states: StateCache, job: Job, sequence: Sequence) -> None:
        """Cache the state that earlier steps left, if it stands at the end of a block of known tokens."""
        count, rest = divmod(sequence.computed, self._block_size)
        if self._caching and count and not rest and sequence.computed <= len(sequence.tokens):
            states.save(sequence.state, self._hash(job, sequence, count - 1))

    def _with_whole_windows(self, job: Job, count: int) -> int:
        """The most of the first `count` blocks such that all that the next token sees through a window is cached."""
        if not self._windows:
            return count
        size = self._block_size
        widest = max(self._windows.values())
        index = count - 1
        while index >= self._first_visible(count * size, widest):
            name = self._hash(job, job.sequences[0], index)
            for group, window in self._windows.items():
                if index >= self._first_visible(count * size, window) and not self.pool.get(_name(name, group)):
                    count = index
                    break
            index -= 1
        return count

    def _unowned(self, sequence: Sequence, count: int) -> Iterator[tuple[int, int]]:
        """The entries that `count` more tokens write to and that are null or held by others too, with their blocks."""
        blocks = sequence.blocks
        first = sequence.computed // self._block_size
        end = self._blocks_for(sequence.computed + count)
        for entry in range(first * self._groups, end * self._groups):
            block = blocks[entry] if entry < len(blocks) else NULL_BLOCK
            if self.pool.references[block] != 1:
                yield entry, block

    def _first_visible(self, position: int, window: int) -> int:
        """The index of the first block that the token at `position` attends to."""
        return max(0, position + 1 - window) // self._block_size

    def _blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self._block_size)

    def _hash(self, job: Job, sequence: Sequence, index: int) -> bytes:
        """Covers the block's tokens, the images that begin in it, and everything before it."""
        hashes = sequence.hashes
        while len(hashes) <= index:
            start = len(hashes) * self._block_size
            end = start + self._block_size
            images = [image.digest for image in job.images if start <= image.offset < end]
            previous = hashes[-1] if hashes else job.root
            hashes.append(digest(previous, packed(sequence.tokens[start:end]), *images))
        return hashes[index]

    def _cross_hashes(self, job: Job) -> Iterator[bytes]:
        # Longer than any other name, so never equal to a decoder block's.
        return (job.root + packed([index]) for index in range(self._blocks_for(job.cross_length)))


def _name(prefix_hash: bytes, group: int) -> bytes:
    if group == 0:
        return prefix_hash
    return prefix_hash + group.to_bytes(2)
