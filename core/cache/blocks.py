"""A pool of KV blocks, or of recurrent states: reference counts, and a cache of finished ones by hash."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Reversible

from tercet.core.protocol.steps import NULL_BLOCK


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.references = [0] * (size + 1)  # the null block is never handed out, and never counted
        self._empty = list(range(size, 0, -1))  # a stack, so that memory already touched is used again first
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unreferenced, least recently used first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        # For offloading. A block does not change between these two calls.
        self.on_cached: Callable[[int, bytes], None] = lambda block, digest: None  # also whenever it becomes idle
        self.on_withdrawn: Callable[[int], None] = lambda block: None

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    def allocate(self) -> int:
        if not self._empty:
            self.withdraw(next(iter(self._idle)))
        block = self._empty.pop()
        self.references[block] = 1
        return block

    def retain(self, blocks: Iterable[int]) -> None:
        for block in filter(None, blocks):
            self.references[block] += 1
            self._idle.pop(block, None)

    def release(self, blocks: Reversible[int]) -> None:
        for block in filter(None, reversed(blocks)):  # a prefix outlives its continuations in the cache
            self.references[block] -= 1
            if self.references[block] == 0:
                if block in self._hash_of:
                    self._idle[block] = None
                    self.on_cached(block, self._hash_of[block])
                else:
                    self._empty.append(block)

    def get(self, digest: bytes) -> int:
        """The cached block, or the null block. Nothing is retained."""
        return self._by_hash.get(digest, NULL_BLOCK)

    def is_cached(self, block: int) -> bool:
        return block in self._hash_of

    def publish(self, block: int, digest: bytes) -> None:
        """Let later lookups find this block, in place of any other with the same contents."""
        if (twin := self._by_hash.get(digest)) is not None:
            self.withdraw(twin)
        self._by_hash[digest] = block
        self._hash_of[block] = digest
        self.on_cached(block, digest)

    def forget(self) -> None:
        for block in list(self._hash_of):
            self.withdraw(block)

    def withdraw(self, block: int) -> None:
        """Let no lookup find this block."""
        if block not in self._hash_of:
            return
        del self._by_hash[self._hash_of.pop(block)]
        self.on_withdrawn(block)
        if block in self._idle:
            del self._idle[block]
            self._empty.append(block)
