"""The names of blocks and states in the prefix cache, and the longest start of a job that a cache can serve."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.steps import BLOCKS, NULL_BLOCK, STATES, CacheEntry
from tercet.core.requests.jobs import Job, Sequence, digest, packed

HASH_BYTES = 32  # no name of a prefix is shorter

Lookup = Callable[[bytes], int]  # from a name to its block or row, or to the null one


class Hit(NamedTuple):
    """What the cache holds of a job."""

    cross: list[int]  # the blocks of its encoder input, all or none
    prefix: list[int]  # the start of its first sequence's table
    state: int = NULL_BLOCK  # the recurrent state after that prefix
    branch: int = 0  # the tokens whose KV is cached, with or without a state


class Prefixes:
    def __init__(self, info: EngineInfo) -> None:
        self._block_size = info.block_size
        self._has_states = info.num_states > 0
        self._groups = len(info.windows)
        self.windows = {group: window for group, window in enumerate(info.windows) if window}
        self.full_groups = [group for group in range(self._groups) if group not in self.windows]

    def find(self, job: Job, blocks: Lookup, states: Lookup | None) -> Hit:
        columns = self._full_columns(job, blocks)
        count = min(map(len, columns.values()), default=self._reusable_blocks(job))
        count = self._with_whole_windows(job, count, blocks)
        branch = count * self._block_size
        state = NULL_BLOCK
        if states is not None:
            count, state = self._with_saved_state(job, count, blocks, states)
        return Hit(self._cross(job, blocks), self._prefix_table(job, columns, count, blocks), state, branch)

    def cached_tokens(self, job: Job, hit: Hit) -> int:
        """Of the job's encoder input and its first sequence."""
        tokens = len(hit.prefix) // self._groups * self._block_size
        if hit.cross:
            tokens += len(job.request.encoder_token_ids)
        return tokens

    def beyond(self, job: Job, hit: Hit) -> Iterator[CacheEntry]:
        """All that a longer hit could be made of, besides this one."""
        if not hit.cross:
            for name in self.cross_names(job):
                yield CacheEntry(BLOCKS, name)
        for index in range(len(hit.prefix) // self._groups, self._reusable_blocks(job)):
            prefix_hash = self.hash(job, job.sequences[0], index)
            for group in range(self._groups):
                yield CacheEntry(BLOCKS, block_name(prefix_hash, group))
            if self._has_states:
                yield CacheEntry(STATES, prefix_hash)

    def hash(self, job: Job, sequence: Sequence, index: int) -> bytes:
        """Covers the block's tokens, the images that begin in it, and everything before it."""
        hashes = sequence.hashes
        while len(hashes) <= index:
            start = len(hashes) * self._block_size
            end = start + self._block_size
            images = [image.digest for image in job.images if start <= image.offset < end]
            previous = hashes[-1] if hashes else job.root
            hashes.append(digest(previous, packed(sequence.tokens[start:end]), *images))
        return hashes[index]

    def cross_names(self, job: Job) -> list[bytes]:
        # Longer than any other name, so never equal to a decoder block's.
        return [job.root + packed([index]) for index in range(math.ceil(job.cross_length / self._block_size))]

    def first_visible(self, position: int, window: int) -> int:
        """The index of the first block that the token at `position` attends to."""
        return max(0, position + 1 - window) // self._block_size

    def _cross(self, job: Job, blocks: Lookup) -> list[int]:
        names = self.cross_names(job)
        found = _up_to_first_miss(blocks, names)
        if len(found) < len(names):
            return []
        return found

    def _reusable_blocks(self, job: Job) -> int:
        """Reuse stops before the first position that still needs logits, and before the point where sequences fork."""
        if job.needs_prompt_logprobs or len(job.sequences) > 1:
            return job.scored // self._block_size
        return (len(job.sequences[0].tokens) - 1) // self._block_size

    def _full_columns(self, job: Job, blocks: Lookup) -> dict[int, list[int]]:
        """The cached blocks of each group that has no window, up to the first miss."""
        first = job.sequences[0]
        count = self._reusable_blocks(job)
        columns = {}
        for group in self.full_groups:
            names = (block_name(self.hash(job, first, index), group) for index in range(count))
            columns[group] = _up_to_first_miss(blocks, names)
            count = len(columns[group])
        return columns

    def _with_whole_windows(self, job: Job, count: int, blocks: Lookup) -> int:
        """The most of the first `count` blocks such that all that the next token sees through a window is cached."""
        if not self.windows:
            return count
        size = self._block_size
        widest = max(self.windows.values())
        index = count - 1
        while index >= self.first_visible(count * size, widest):
            name = self.hash(job, job.sequences[0], index)
            for group, window in self.windows.items():
                if index >= self.first_visible(count * size, window) and not blocks(block_name(name, group)):
                    count = index
                    break
            index -= 1
        return count

    def _with_saved_state(self, job: Job, count: int, blocks: Lookup, states: Lookup) -> tuple[int, int]:
        """The most of the first `count` blocks after which a recurrent state is saved, and that state."""
        while count:
            if state := states(job.sequences[0].hashes[count - 1]):
                return count, state
            count = self._with_whole_windows(job, count - 1, blocks)
        return 0, NULL_BLOCK

    def _prefix_table(self, job: Job, columns: dict[int, list[int]], count: int, blocks: Lookup) -> list[int]:
        table = [NULL_BLOCK] * (count * self._groups)
        for group, column in columns.items():
            table[group :: self._groups] = column[:count]
        hashes = job.sequences[0].hashes
        for group, window in self.windows.items():
            for index in range(self.first_visible(count * self._block_size, window), count):
                table[index * self._groups + group] = blocks(block_name(hashes[index], group))
        return table


def block_name(prefix_hash: bytes, group: int) -> bytes:
    if group == 0:
        return prefix_hash
    return prefix_hash + group.to_bytes(2)


def _up_to_first_miss(lookup: Lookup, names: Iterable[bytes]) -> list[int]:
    return list(takewhile(bool, map(lookup, names)))
