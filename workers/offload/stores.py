"""What a store of offloaded entries does, and the store in host memory."""

import threading
from collections import OrderedDict
from typing import Protocol

import numpy as np

from tercet.workers.transfer import Array

OVERHEAD_BYTES = 512  # about what Python takes for an entry beside its bytes


class Store(Protocol):
    """Bytes by key, of which the least recently used make room. Any thread may call it."""

    def has(self, key: bytes, size: int) -> bool: ...

    def refresh(self, key: bytes, size: int) -> bool:
        """As `has`, and the entry counts as used now."""

    def read(self, key: bytes, into: Array) -> bool:
        """Whether `into` now holds exactly what was written under this key."""

    def write(self, key: bytes, data: Array) -> bool:
        """Returns False if the entry is larger than the store. Raises `OSError` if the disk fails."""

    def clear(self) -> None: ...

    def switch(self, identity: bytes) -> None:
        """The weights have changed, so no earlier entry may be found. No other call is under way."""


class MemoryStore:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity  # in bytes
        self._used = 0
        self._entries: OrderedDict[bytes, Array] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()

    def has(self, key: bytes, size: int) -> bool:
        return key in self._entries

    def refresh(self, key: bytes, size: int) -> bool:
        with self._lock:
            if key not in self._entries:
                return False
            self._entries.move_to_end(key)
            return True

    def read(self, key: bytes, into: Array) -> bool:
        data = self._entries.get(key)
        if data is None:
            return False
        np.copyto(into, data)
        return True

    def write(self, key: bytes, data: Array) -> bool:
        size = data.nbytes + OVERHEAD_BYTES
        if size > self._capacity:
            return False
        copy = data.copy()
        with self._lock:
            self._drop(key)
            while self._used + size > self._capacity:
                self._drop(next(iter(self._entries)))
            self._entries[key] = copy
            self._used += size
        return True

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._used = 0

    def switch(self, identity: bytes) -> None:
        self.clear()

    def _drop(self, key: bytes) -> None:
        data = self._entries.pop(key, None)
        if data is not None:
            self._used -= data.nbytes + OVERHEAD_BYTES
