"""Reads quantised matrices into the C kernels' layout, on all threads.

Most of the time goes into turning a file's bytes into codes, which is many small torch operations. Those are too short
to share among threads, so each thread takes whole chunks, and its copies stay in its own cache.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]  # documented, but not in its __all__

from tercet.ops.cpu import _kernels
from tercet.ops.cpu.weights import PanelFormat
from tercet.ops.quantization import FACTORS, QuantizedMatrix

MAX_THREADS = 16  # each holds a few MB of copies, and needs Python's lock between two operations


class ChunkPacker:
    """All that was added is packed by the end of its `with` block. Chunks of several matrices run side by side."""

    def __init__(self, variant: str, threads: int) -> None:
        threads = min(threads, MAX_THREADS)
        self._variant = variant
        self._threads = ThreadPoolExecutor(threads, "pack")
        self._pending: deque[Future[None]] = deque()
        self._most_pending = 2 * threads  # a chunk that waits may keep its whole matrix in memory, as floats

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown()
        for chunk in self._pending:
            chunk.result()

    def add(self, data: Tensor, packing: PanelFormat, matrix: QuantizedMatrix) -> None:
        for first, end in matrix.chunk_bounds():
            if len(self._pending) == self._most_pending:
                self._pending.popleft().result()
            self._pending.append(self._threads.submit(self._pack, data, packing, matrix, first, end))

    def _pack(self, data: Tensor, packing: PanelFormat, matrix: QuantizedMatrix, first: int, end: int) -> None:
        chunk = matrix.read(first, end)
        codes = to_dlpack(chunk.codes.contiguous())
        factors = {name: to_dlpack(factor.contiguous()) for name, factor in chunk.factors.items()}
        _kernels.pack_codes(self._variant, to_dlpack(data), packing, first, codes, *map(factors.get, FACTORS))
