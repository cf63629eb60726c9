"""The operations in C, for CPUs. A row's result has the same bits whatever else is in its batch."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]  # documented, but not in its __all__

from tercet.ops.cpu import _kernels
from tercet.ops.cpu.memory import Arena, Slabs, reserve
from tercet.ops.cpu.recording import Recording, ViewsOnly
from tercet.ops.cpu.weights import FLOATS, PackedWeight, Packing, for_kernel
from tercet.ops.interface import Activation, JoinedWeight, Layout, Weight
from tercet.ops.quantization import FACTORS, QuantizedMatrix, quantize_int8
from tercet.ops.reference import Ops

if TYPE_CHECKING:
    from tercet.ops.cpu._kernels import Call

ACTIVATIONS: tuple[Activation | None, ...] = (None, "silu", "gelu", "gelu_tanh", "relu")  # as in kernels.h


class CpuOps(Ops):
    """Activations and sums are float32. `dtype` is the type of the KV cache; if it has 16 bits, of the weights too.

    Takes over torch's threads: they become `threads`, and torch keeps one, so that its pool never spins against ours.
    """

    name = "cpu"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        quantization: str | None = None,
        *,
        variant: str | None = None,
    ) -> None:
        if dtype not in FLOATS:
            raise ValueError(f"The CPU kernels take float32, bfloat16 or float16, not {dtype}.")
        if quantization not in (None, "int8"):
            raise ValueError(f"The only quantization is 'int8', not {quantization!r}.")
        super().__init__(device, torch.float32)
        self.kv_dtype = dtype
        self.quantization = quantization
        self.variant = variant or _kernels.variants()[0]
        self.threads = torch.get_num_threads()
        torch.set_num_threads(1)
        self._slabs = Slabs()
        self._regions: list[NDArray[np.uint8]] = []
        self._recording: Recording | None = None

    def _call(self, operation: Callable[..., "Call"], *arguments: object) -> None:
        call = operation(self.variant, *[to_dlpack(a) if isinstance(a, Tensor) else a for a in arguments])
        if self._recording is None:
            _kernels.run((call,), self.threads)
        else:
            self._recording.add(call, arguments)

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._recording is None:
            return torch.empty(shape, dtype=dtype)
        return self._recording.arena.empty(shape, dtype)

    def pack(self, weight: Tensor | QuantizedMatrix, bias: Tensor | None = None, *, gated: bool = False) -> Weight:
        if isinstance(weight, Tensor) and self.quantization:
            weight = quantize_int8(weight)
        if isinstance(weight, Tensor) and (self.kv_dtype != torch.float32 or weight.dtype not in FLOATS):
            weight = weight.to(self.kv_dtype)
        packing, order = Packing.of(weight, gated), None
        data = self._slabs.empty(_kernels.packed_shape(self.variant, packing), torch.uint8)
        if isinstance(weight, Tensor):
            self._call(_kernels.pack, data, packing, weight)
        else:
            order = None if weight.order is None else weight.order.to(torch.int32, copy=True)
            for first, chunk in weight.chunks():
                factors = {name: factor.contiguous() for name, factor in chunk.factors.items()}
                self._call(
                    _kernels.pack_codes, data, packing, first, chunk.codes.contiguous(), *map(factors.get, FACTORS)
                )
        bias = None if bias is None else bias.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        return PackedWeight(data, bias, packing.inputs, packing.outputs, gated, packing, order)

    def allocate_kv(self, layers: int, blocks: int, heads: int, block_size: int, head_size: int) -> Tensor:
        shape = (layers, blocks, 2, heads, block_size, head_size)
        return torch.from_numpy(reserve(math.prod(shape) * self.kv_dtype.itemsize)).view(self.kv_dtype).view(shape)

    def copy_blocks(self, kv: Tensor, copies: Tensor, originals: Tensor) -> None:
        for copy, original in zip(copies.tolist(), originals.tolist(), strict=True):  # indexing would copy twice
            kv[:, copy] = kv[:, original]

    def graph_sizes(self, max_rows: int) -> Sequence[int]:
        return range(1, max_rows + 1)  # a row of padding costs as much as a real one

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the operations of `forward` without running them. A replay is one call into C."""
        self._recording = recording = Recording(Arena(self._regions))
        try:
            with ViewsOnly():  # type: ignore[no-untyped-call]
                result = forward()
        finally:
            self._recording = None

        def replay() -> Tensor:
            _kernels.run(tuple(recording.calls), self.threads)
            return result

        return replay

    def embed(self, ids: Tensor, table: Weight, scale: float = 1.0) -> Tensor:
        out = self._empty(ids.shape[0], table.in_features)
        self._call(_kernels.embed, out, ids, *for_kernel(table), scale)
        return out

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._empty(rows.shape[0], x.shape[-1])
        self._call(_kernels.take, out, x, rows)
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        out = self._empty(*x.shape)
        self._call(_kernels.combine, out, x, y, 0.0, False)
        return out

    def multiply(self, x: Tensor, y: Tensor | float) -> Tensor:
        out = self._empty(*x.shape)
        other, number = (y, 0.0) if isinstance(y, Tensor) else (None, y)
        self._call(_kernels.combine, out, x, other, number, True)
        return out

    def _side_by_side(self, x: Tensor, weight: JoinedWeight, activation: Activation | None) -> Tensor:
        out = self._empty(x.shape[0], weight.out_features)
        for part, columns in zip(weight.parts, out.split([part.out_features for part in weight.parts], 1), strict=True):
            self._call(_kernels.linear, columns, x, *for_kernel(part), part.bias, ACTIVATIONS.index(activation))
        return out

    def _linear(self, x: Tensor, weight: Weight, activation: Activation | None) -> Tensor:
        out = self._empty(x.shape[0], weight.out_features)
        self._call(_kernels.linear, out, x, *for_kernel(weight), weight.bias, ACTIVATIONS.index(activation))
        return out

    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        *,
        centered: bool,
        residual: Tensor | None = None,
    ) -> Tensor:
        out = self._empty(*x.shape)
        self._call(_kernels.norm, out, x, weight, bias, residual, eps, centered, x.ndim == 3)
        return out

    def write_kv(
        self, cache: Tensor, slots: Tensor, k: Tensor, v: Tensor, rope: tuple[Tensor, Tensor] | None = None
    ) -> None:
        self._call(_kernels.write_kv, cache, slots, k, v, *(rope or (None, None)))

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        layout: Layout,
        scale: float,
        *,
        causal: bool,
        window: int | None = None,
        bias: Tensor | None = None,
        cap: float | None = None,
        sinks: Tensor | None = None,
        value_size: int | None = None,
    ) -> Tensor:
        if cap or sinks is not None or value_size or layout.key_ends is not None:
            raise ValueError("The C kernels have no caps, sinks, latent caches or key_ends.")
        out = self._empty(q.shape[0], math.prod(q.shape[1:]))
        where = layout.query_starts, layout.kv_lengths, layout.block_tables
        self._call(_kernels.attention, out, q, cache, *where, bias, scale, causal, window or 0)
        return out

    def log_normalizer(self, logits: Tensor) -> Tensor:
        out = self._empty(logits.shape[0])
        self._call(_kernels.log_normalizer, out, logits)
        return out

    def truncate(self, logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        self._call(_kernels.truncate, logits, top_k, top_p)

    def draw(self, logits: Tensor, keys: Tensor) -> Tensor:
        out = self._empty(logits.shape[0], dtype=torch.int32)
        self._call(_kernels.draw, out, logits, keys)
        return out

    def top(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        best, ids = self._empty(logits.shape[0], count), self._empty(logits.shape[0], count, dtype=torch.int64)
        self._call(_kernels.top, best, ids, logits)
        return best, ids
