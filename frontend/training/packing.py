"""How vLLM packs tensors for broadcasts.

Their bytes lie end to end, each tensor's from a multiple of 16. That stream is cut at every multiple of the buffer's
size, even within a tensor. A chunk is sent without the padding at its end.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 16


class TensorSpec(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: list[int]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def unpacked(specs: list[TensorSpec], buffer_bytes: int, receive: Callable[[int], Tensor]) -> Iterator[Tensor]:
    """Each tensor in turn, in host memory. `receive` gives the next chunk, of so many bytes."""
    capacity = buffer_bytes // ALIGNMENT * ALIGNMENT
    spans = _spans(specs)
    lengths = _chunk_lengths(spans, capacity)
    chunk = torch.empty(0, dtype=torch.uint8)
    num_received = 0
    for spec, (start, end) in zip(specs, spans, strict=True):
        data = torch.empty(end - start, dtype=torch.uint8)
        at = start
        while at < end:
            number, offset = divmod(at, capacity)
            if number == num_received:
                chunk = receive(lengths[number])
                num_received += 1
            count = min(end - at, capacity - offset)
            data[at - start : at - start + count] = chunk[offset : offset + count]
            at += count
        if end == start:
            yield torch.empty(spec.shape, dtype=spec.dtype)
        else:
            yield data.view(spec.dtype).view(spec.shape)


def _spans(specs: list[TensorSpec]) -> list[tuple[int, int]]:
    """Where each tensor's bytes start and end in the stream."""
    spans = []
    start = 0
    for spec in specs:
        spans.append((start, start + spec.num_bytes))
        start += -(-spec.num_bytes // ALIGNMENT) * ALIGNMENT
    return spans


def _chunk_lengths(spans: list[tuple[int, int]], capacity: int) -> dict[int, int]:
    lengths = {}
    for start, end in spans:
        if end > start:
            for number in range(start // capacity, (end - 1) // capacity + 1):
                lengths[number] = min(capacity, end - number * capacity)
    return lengths
