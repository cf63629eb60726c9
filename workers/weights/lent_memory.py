"""Giving the memory of tensors back while the tensors live on.

On a CPU the pages are discarded and the addresses stay, so recorded steps stay valid. On a GPU the storage is freed and
later allocated again, as FSDP does it. Every view follows it, but the graphs must be captured anew.
"""

import ctypes
import mmap
from collections.abc import Iterable

import torch
from torch import Tensor

_libc = ctypes.CDLL(None)


class LentMemory:
    """Until `take_back`, nothing may read or write the tensors."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device, *, keep_contents: bool) -> None:
        storages = {tensor.untyped_storage() for tensor in tensors}
        self._on_host = {storage for storage in storages if storage.device.type == "cpu"}
        self._sizes = {storage: storage.nbytes() for storage in storages - self._on_host}
        self._copies: dict[torch.UntypedStorage, Tensor] = {}
        if not keep_contents:
            self.drop_contents()
        _wait_for(device)
        for storage in self._sizes:
            if keep_contents:
                self._copies[storage] = _bytes_of(storage).cpu()
            storage.resize_(0)
        torch.cuda.empty_cache()

    @property
    def moves(self) -> bool:
        return bool(self._sizes)

    def drop_contents(self) -> None:
        self._copies.clear()
        _discard_pages(self._on_host)

    def take_back(self) -> None:
        """If the device has no room, this raises `torch.OutOfMemoryError` and all stays lent."""
        try:
            for storage, size in self._sizes.items():
                storage.resize_(size)
        except torch.OutOfMemoryError:
            for storage in self._sizes:
                storage.resize_(0)
            torch.cuda.empty_cache()
            raise
        for storage, copy in self._copies.items():
            _bytes_of(storage).copy_(copy)


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _discard_pages(storages: Iterable[torch.UntypedStorage]) -> None:
    """Neighbours are joined first, since Linux fills a huge page again of which any part is in use."""
    ranges: list[list[int]] = []
    for start, size in sorted((storage.data_ptr(), storage.nbytes()) for storage in storages):
        if ranges and ranges[-1][1] == start:
            ranges[-1][1] += size
        else:
            ranges.append([start, start + size])
    for start, end in ranges:
        start += -start % mmap.PAGESIZE
        end -= end % mmap.PAGESIZE
        if end > start:
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
