"""Which blocks each sequence holds: prefix hits, growth, forks and copy-on-write."""

import math
from collections.abc import Iterator

from tercet.core.cache.blocks import BlockPool
from tercet.core.protocol.steps import Step
from tercet.core.requests.jobs import Job, Sequence, digest, packed


class KVCache:
    def __init__(self, num_blocks: int, block_size: int, *, caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self._block_size = block_size
        self._caching = caching

    def find(self, job: Job) -> tuple[list[int], list[int]]:
        """The cached blocks of the job's encoder input (all or none), and of its first sequence's prefix."""
        if not self._caching:
            return [], []
        cross = self.pool.lookup(self._cross_hashes(job))
        first = job.sequences[0]
        # Reuse stops before the first position that still needs logits, and before the point where sequences fork.
        limit = job.scored if job.needs_prompt_logprobs or len(job.sequences) > 1 else len(first.tokens) - 1
        prefix = self.pool.lookup(self._hash(job, first, index) for index in range(limit // self._block_size))
        return cross if len(cross) == self._blocks_for(job.cross_length) else [], prefix

    def has_room(self, job: Job, found: list[int]) -> bool:
        shared = sum(self.pool.references[block] > 0 for block in found)
        return job.next_blocks - shared <= self.pool.num_free

    def admit(self, job: Job, cross: list[int], prefix: list[int]) -> None:
        """Take what `find` found, and new blocks for the rest of the encoder input and of the first sequence.

        New encoder blocks count as cached at once: the caller puts the encoder in the step that it is planning.
        """
        self.pool.retain(cross + prefix)
        job.cross_blocks = cross or [self.pool.allocate() for _ in range(self._blocks_for(job.cross_length))]
        if self._caching and not cross:
            for block, name in zip(job.cross_blocks, self._cross_hashes(job), strict=True):
                self.pool.publish(block, name)
        first = job.sequences[0]
        missing = self._blocks_for(min(len(first.tokens), job.max_positions)) - len(prefix)
        first.blocks = prefix + [self.pool.allocate() for _ in range(missing)]
        first.computed, first.published = len(prefix) * self._block_size, len(prefix)

    def fork(self, child: Sequence, parent: Sequence) -> None:
        child.blocks = parent.blocks[: self._blocks_for(parent.computed)]
        child.computed, child.published = parent.computed, parent.published
        child.hashes = parent.hashes[: parent.published]
        self.pool.retain(child.blocks)

    def cost(self, work: list[tuple[Sequence, int]]) -> int:
        """The free blocks that `grow` takes, for sequences that each compute so many more tokens."""
        blocks, holders = 0, dict[int, int]()
        for sequence, count in work:
            blocks += max(0, self._blocks_for(sequence.computed + count) - len(sequence.blocks))
            if (shared := self._shared_tail(sequence)) is not None:
                holders[shared] = holders.get(shared, self.pool.references[shared]) - 1
                blocks += holders[shared] > 0  # the last holder writes in place
        return blocks

    def grow(self, sequence: Sequence, seq_id: int, count: int, step: Step) -> None:
        """Give the sequence blocks of its own for `count` more tokens, and note the changes in `step`."""
        if (shared := self._shared_tail(sequence)) is not None:
            index = sequence.computed // self._block_size
            sequence.blocks[index] = copy = self.pool.allocate()
            self.pool.release([shared])
            step.block_copies.append((copy, shared))
            step.block_edits.append((seq_id, index, copy))
        for index in range(len(sequence.blocks), self._blocks_for(sequence.computed + count)):
            sequence.blocks.append(self.pool.allocate())
            step.block_edits.append((seq_id, index, sequence.blocks[index]))

    def publish(self, job: Job, sequence: Sequence) -> None:
        """Cache the full blocks of known tokens that a plan has computed.

        They may be read in that same step, since each layer writes KV before it attends.
        """
        full = min(sequence.computed, len(sequence.tokens)) // self._block_size if self._caching else 0
        while sequence.published < full:
            self.pool.publish(sequence.blocks[sequence.published], self._hash(job, sequence, sequence.published))
            sequence.published += 1

    def release(self, job: Job, sequence: Sequence) -> None:
        self.publish(job, sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.published = [], 0, 0

    def _shared_tail(self, sequence: Sequence) -> int | None:
        """The partly filled block that the sequence writes to next, if others hold it too."""
        index, filled = divmod(sequence.computed, self._block_size)
        return sequence.blocks[index] if filled and self.pool.references[sequence.blocks[index]] > 1 else None

    def _blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self._block_size)

    def _hash(self, job: Job, sequence: Sequence, index: int) -> bytes:
        """Covers the block's tokens, the images that begin in it, and everything before it."""
        hashes = sequence.hashes
        while len(hashes) <= index:
            start = len(hashes) * self._block_size
            end = start + self._block_size
            images = (image.digest for image in job.images if start <= image.offset < end)
            hashes.append(digest(hashes[-1] if hashes else job.root, packed(sequence.tokens[start:end]), *images))
        return hashes[index]

    def _cross_hashes(self, job: Job) -> Iterator[bytes]:
        # Longer than any digest, so never equal to a decoder block's hash.
        return (job.root + packed([index]) for index in range(self._blocks_for(job.cross_length)))
