"""Moving the bytes of one block, or of one row of recurrent state, between the pools and a buffer on the host."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from tercet.core.protocol.steps import CacheEntry
from tercet.workers.transfer import Array


class Copier:
    """One thread's buffer. On a GPU that is pinned, and the copies have a stream of their own, beside the steps'."""

    def __init__(self, pools: list[list[Tensor]], device: torch.device) -> None:
        """`pools` has each pool's tensors, [planes, places, ...] each, of any type."""
        self._pools = [[_as_bytes(tensor) for tensor in tensors if tensor.numel()] for tensors in pools]
        self.sizes = [sum(tensor[:, 0].numel() for tensor in tensors) for tensors in self._pools]  # of an entry
        self._buffer = torch.empty(max(self.sizes), dtype=torch.uint8)
        self._stream = None
        if device.type != "cpu":
            self._buffer = self._buffer.pin_memory()
            self._stream = torch.cuda.Stream(device)

    def buffer_for(self, entry: CacheEntry) -> Array:
        return self._buffer[: self.sizes[entry.pool]].numpy()

    def copy_out(self, entry: CacheEntry) -> None:
        with self._side_stream():
            for in_pool, in_buffer in self._parts(entry):
                in_buffer.copy_(in_pool, non_blocking=True)

    def copy_in(self, entry: CacheEntry) -> None:
        with self._side_stream():
            for in_pool, in_buffer in self._parts(entry):
                in_pool.copy_(in_buffer, non_blocking=True)

    def _parts(self, entry: CacheEntry) -> Iterator[tuple[Tensor, Tensor]]:
        start = 0
        for tensor in self._pools[entry.pool]:
            in_pool = tensor[:, entry.place]
            end = start + in_pool.numel()
            yield in_pool, self._buffer[start:end].view(in_pool.shape)
            start = end

    @contextlib.contextmanager
    def _side_stream(self) -> Iterator[None]:
        """Ends when the copies have. Only this thread waits for them."""
        if self._stream is None:
            yield
            return
        torch.cuda.set_stream(self._stream)  # for this thread, which would otherwise also be on the first card
        yield
        self._stream.synchronize()


def _as_bytes(tensor: Tensor) -> Tensor:
    """[planes, places, bytes]"""
    return tensor.view(*tensor.shape[:2], -1).view(torch.uint8)
