"""Memory for weights, KV and recorded steps: in huge pages where the system has them, and resident only once used."""

import contextlib
import math
import mmap
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ALIGNMENT = 64  # a cache line
HUGE_PAGE = 2 << 20
REGION = 64 << 20  # the least that is reserved at a time


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def reserve(size: int) -> NDArray[np.uint8]:
    try:
        pages = mmap.mmap(-1, round_up(size + 1, HUGE_PAGE), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Cannot reserve {size / 2**30:,.1f} GiB of memory.") from error
    with contextlib.suppress(AttributeError, OSError):  # only Linux has the advice, and only some kernels take it
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, size)


class Slabs:
    """Lays tensors that live long end to end, so that small ones share huge pages too."""

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)
        self.spare: Tensor | None = None  # is given out again if it fits

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (spare := self.spare) is not None and (spare.shape, spare.dtype) == (shape, dtype):
            self.spare = None
            return spare
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = reserve(max(size, REGION))
        piece, self._rest = self._rest[:size], self._rest[round_up(size, ALIGNMENT) :]
        return torch.from_numpy(piece).view(dtype).view(shape)


class Arena:
    """The intermediate results of one recording. Only one recording runs at a time, so all use the same `regions`.

    A tensor's bytes are lent again as soon as Python has dropped every view of it.
    """

    def __init__(self, regions: list[NDArray[np.uint8]]) -> None:
        self._regions = regions
        self._loans: dict[int, tuple[int, weakref.ref[NDArray[Any]]]] = {}  # address -> bytes, borrower

    def holds(self, storage: torch.UntypedStorage) -> bool:
        return storage.data_ptr() in self._loans

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = round_up(math.prod(shape) * dtype.itemsize, ALIGNMENT)
        self._loans = {address: loan for address, loan in sorted(self._loans.items()) if loan[1]() is not None}
        for region in self._regions:
            base, start = region.ctypes.data, 0
            for address, (length, _) in self._loans.items():
                if base + start <= address < base + start + size:
                    start = address - base + length
            if start + size <= len(region):
                piece = np.ndarray(shape, str(dtype).removeprefix("torch."), region, start)
                self._loans[base + start] = size, weakref.ref(piece)
                return torch.from_numpy(piece)
        self._regions.append(reserve(max(2 * size, REGION)))
        return self.empty(shape, dtype)
