"""The operations in C, for CPUs. A row's result has the same bits whatever else is in its batch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING, get_args

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]  # documented, but not in its __all__

from tercet.ops.cpu import _kernels
from tercet.ops.cpu.memory import Arena, Slabs, reserve
from tercet.ops.cpu.packing import ChunkPacker
from tercet.ops.cpu.recording import Recording, ViewsOnly
from tercet.ops.cpu.weights import FLOATS, PackedGroups, PackedWeight, PanelFormat, for_kernel, in_short_groups
from tercet.ops.interface import (
    RANK_UNIT,
    Activation,
    GroupedWeight,
    JoinedWeight,
    Layout,
    LowRank,
    Recurrence,
    Router,
    Routes,
    StateLayout,
    Weight,
)
from tercet.ops.kv_types import UNSCALED, KVScales
from tercet.ops.quantization import QuantizedMatrix, quantize_int8
from tercet.ops.reference import Ops

if TYPE_CHECKING:
    from tercet.ops.cpu._kernels import Call

ACTIVATIONS: tuple[Activation | None, ...] = (None, *get_args(Activation))  # as in kernels.h


class CpuOps(Ops):
    """Activations and sums are float32. `dtype` is the KV cache's default type, and with 16 bits the weights'.
    With bfloat16, a processor that multiplies that type also rounds the inputs of products to it.

    Takes over torch's threads: they become `threads`, and torch keeps one, so that its pool never spins against ours.
    """

    name = "cpu"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        quantization: str | None = None,
        *,
        kv_dtype: torch.dtype | None = None,
        variant: str | None = None,
    ) -> None:
        if dtype not in FLOATS:
            raise ValueError(f"The CPU kernels take float32, bfloat16 or float16, not {dtype}.")
        if quantization not in (None, "int8"):
            raise ValueError(f"The only quantization is 'int8', not {quantization!r}.")
        super().__init__(device, torch.float32, kv_dtype or dtype)
        self.model_dtype = dtype
        self.quantization = quantization
        self.variant = variant or _kernels.variants(dtype == torch.bfloat16)[0]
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

    @contextmanager
    def packing_over(self, earlier: Weight | None) -> Iterator[None]:
        self._slabs.spare = None if earlier is None else earlier.data
        try:
            yield
        finally:
            self._slabs.spare = None

    def pack(self, weight: Tensor | QuantizedMatrix, bias: Tensor | None = None, *, gated: bool = False) -> Weight:
        one = self.pack_groups(1, lambda _: (weight, bias), gated=gated)
        bias = None if one.bias is None else one.bias[0]
        return PackedWeight(one.data, bias, one.in_features, one.out_features, gated, one.packing, one.order)

    def pack_groups(
        self, count: int, group: Callable[[int], tuple[Tensor | QuantizedMatrix, Tensor | None]], *, gated: bool = False
    ) -> PackedGroups:
        biases = []
        with ChunkPacker(self.variant, self.threads) as packer:
            for index in range(count):
                weight, bias = group(index)
                weight = self._as_held(weight)
                if index == 0:
                    packing, order = PanelFormat.of(weight, gated), None if isinstance(weight, Tensor) else weight.order
                    panels, panel_bytes = _kernels.packed_shape(self.variant, packing)
                    data = self._slabs.empty((count * panels, panel_bytes), torch.uint8)
                own = data[index * panels : (index + 1) * panels]
                if isinstance(weight, Tensor):
                    self._call(_kernels.pack, own, packing, weight)
                else:
                    packer.add(own, packing, weight)
                biases += [] if bias is None else [bias.to(self.device, torch.float32)]
        order = None if order is None else order.to(torch.int32, copy=True)
        bias = torch.stack(biases) if biases else None
        return PackedGroups(data, bias, packing.inputs, packing.outputs, gated, count, packing, order)

    def _as_held(self, weight: Tensor | QuantizedMatrix) -> Tensor | QuantizedMatrix:
        if isinstance(weight, Tensor):
            weight = weight.to(self.device)  # random weights are made on the card, even for experts on the host
        if isinstance(weight, Tensor) and self.quantization:
            return quantize_int8(weight)
        if isinstance(weight, Tensor) and (self.model_dtype != torch.float32 or weight.dtype not in FLOATS):
            return weight.to(self.model_dtype)
        if isinstance(weight, QuantizedMatrix) and weight.sample.encoding == "nvfp4":
            return in_short_groups(weight)
        return weight

    def allocate_kv(
        self, layers: int, blocks: int, heads: int, block_size: int, head_size: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        shape = (layers, blocks, 2, heads, block_size, head_size)
        dtype = dtype or self.kv_dtype
        return torch.from_numpy(reserve(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)

    def copy_blocks(self, kv: Tensor, copies: Tensor, originals: Tensor) -> None:
        blocks = kv.view(*kv.shape[:2], -1).view(torch.uint8)
        self._call(_kernels.copy_blocks, blocks, copies.int().contiguous(), originals.int().contiguous())

    def make_resident(self, kv: Tensor) -> None:
        self._call(_kernels.touch, kv.view(len(kv), -1).view(torch.uint8))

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
        self._call(_kernels.combine, out, x, y, 0.0, False, 0)
        return out

    def multiply(self, x: Tensor, y: Tensor | float) -> Tensor:
        out = self._empty(*x.shape)
        other, number = (y, 0.0) if isinstance(y, Tensor) else (None, y)
        self._call(_kernels.combine, out, x, other, number, True, 0)
        return out

    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        out = self._empty(*x.shape)
        self._call(_kernels.combine, out, x, times, 1.0, True, ACTIVATIONS.index(activation))
        return out

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        *columns, width = accumulate((part.shape[-1] for part in parts), initial=0)
        out = self._empty(*parts[0].shape[:-1], width)
        for column, part in zip(columns, parts, strict=True):
            self._call(_kernels.place, out, column, part)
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

    def route(self, logits: Tensor, router: Router) -> Routes:
        experts, weights = (self._empty(len(logits), router.count, dtype=kind) for kind in (torch.int32, torch.float32))
        rule = router.bias, router.scales, router.sigmoid, router.normalize, router.groups, router.kept_groups
        self._call(_kernels.route, experts, weights, logits, *rule)
        return Routes(experts, weights)

    def grouped_linear(
        self, x: Tensor, weight: GroupedWeight, routes: Routes | None, activation: Activation | None = None
    ) -> Tensor:
        experts, count = (None, weight.groups) if routes is None else (routes.experts, routes.experts.shape[1])
        rows = x if x.ndim == 3 else x[:, None].expand(-1, count, -1)
        out, kind = self._empty(len(x), count, weight.out_features), ACTIVATIONS.index(activation)
        self._call(_kernels.grouped_linear, out, rows, *for_kernel(weight), weight.bias, kind, weight.groups, experts)
        return out

    def allocate_low_rank(self, adapters: int, rank: int, inputs: int, outputs: tuple[int, ...]) -> LowRank:
        """Both matrices lie in strips of outputs. The kernel reads only up to an adapter's own rank."""
        down = self._slabs.empty((adapters, len(outputs), rank // RANK_UNIT, inputs, RANK_UNIT), torch.float32)
        up = self._slabs.empty((adapters, _first_strips(outputs)[-1], rank, RANK_UNIT), torch.float32)
        return LowRank(down, up, torch.zeros(len(outputs), adapters, dtype=torch.int32), rank, outputs)

    def set_low_rank(self, bank: LowRank, adapter: int, part: int, down: Tensor, up: Tensor) -> None:
        bank.ranks[part, adapter] = rank = len(down)
        if rank:
            down, up, first = _strips(down), _strips(up), _first_strips(bank.outputs)[part]
            bank.down[adapter, part, : len(down)] = down
            bank.up[adapter, first : first + len(up), :rank] = up

    def add_low_rank(self, y: Tensor, x: Tensor, bank: LowRank, routes: Routes) -> None:
        ups, indexes = bank.up.tensor_split(_first_strips(bank.outputs)[1:-1], dim=1), routes.experts[:, 0]
        parts = zip(y.split_with_sizes(bank.outputs, 1), bank.down.unbind(1), ups, bank.ranks.unbind(), strict=True)
        for columns, down, up, ranks in parts:
            self._call(_kernels.add_low_rank, columns, x, down, up, ranks, indexes)

    def weighted_sum(self, x: Tensor, weights: Tensor) -> Tensor:
        out = self._empty(x.shape[0], x.shape[-1])
        self._call(_kernels.weighted_sum, out, x, weights)
        return out

    def reduce(self, x: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
        out = self._empty(len(starts) - 1, x.shape[-1])
        self._call(_kernels.reduce, out, x, starts, weights)
        return out

    def convolve(
        self,
        x: Tensor,
        kernel: Tensor,
        bias: Tensor | None,
        state: Tensor,
        layout: StateLayout,
        activation: Activation | None = None,
    ) -> Tensor:
        out, kind = self._empty(*x.shape), ACTIVATIONS.index(activation)
        drafts = layout.accepted, layout.drafts
        self._call(_kernels.convolve, out, x, kernel, bias, state, layout.query_starts, layout.rows, kind, *drafts)
        return out

    def scan(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        steps: Tensor,
        betas: Tensor | None,
        recurrence: Recurrence,
        state: Tensor,
        layout: StateLayout,
        journal: Tensor | None = None,
    ) -> Tensor:
        out, rule = self._empty(*v.shape), (recurrence.rates, recurrence.step_bias, recurrence.skip)
        sequences = layout.query_starts, layout.rows, layout.accepted, layout.drafts
        self._call(_kernels.scan, out, q, k, v, steps, betas, *rule, state, *sequences, journal)
        return out

    def rotate(self, q: Tensor, angles: Tensor) -> None:
        self._call(_kernels.rotate, q, angles)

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
        self,
        cache: Tensor,
        slots: Tensor,
        k: Tensor,
        v: Tensor,
        rope: tuple[Tensor, Tensor] | None = None,
        scales: KVScales = UNSCALED,
    ) -> None:
        q, angles = rope or (None, None)
        self._call(_kernels.write_kv, cache, slots, k, v, q, angles, 1 / scales.keys, 1 / scales.values)

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        layout: Layout,
        scale: float,
        *,
        causal: bool,
        window: int | None = None,
        chunked: bool = False,
        bias: Tensor | None = None,
        cap: float | None = None,
        sinks: Tensor | None = None,
        value_size: int | None = None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        value_size = value_size or q.shape[-1]
        out = self._empty(q.shape[0], q.shape[1] * value_size)
        where = layout.query_starts, layout.kv_lengths, layout.block_tables, layout.key_ends
        rule = bias, sinks, scale * scales.keys, causal, window or 0, cap or 0.0
        self._call(_kernels.attention, out, q, cache, *where, *rule, value_size, scales.values, chunked)
        return out

    def write_index_keys(self, cache: Tensor, slots: Tensor, keys: Tensor) -> None:
        self._call(_kernels.write_index_keys, cache, slots, keys)

    def choose_keys(self, q: Tensor, weights: Tensor | None, cache: Tensor, layout: Layout, budget: int) -> Tensor:
        run = q.shape[2] // cache.shape[4]
        chosen = self._empty(len(q), budget + run - 1, dtype=torch.int32)
        where = layout.query_starts, layout.kv_lengths, layout.block_tables
        self._call(_kernels.choose_keys, chosen, q, weights, cache, *where, budget)
        return chosen

    def sparse_attention(
        self,
        q: Tensor,
        cache: Tensor,
        layout: Layout,
        chosen: Tensor,
        scale: float,
        *,
        value_size: int | None = None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        value_size = value_size or q.shape[-1]
        out = self._empty(q.shape[0], q.shape[1] * value_size)
        where = layout.query_starts, layout.kv_lengths, layout.block_tables, chosen
        self._call(_kernels.sparse_attention, out, q, cache, *where, scale * scales.keys, value_size, scales.values)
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


def _strips(matrix: Tensor) -> Tensor:
    """[outputs, inputs] -> [strips, inputs, RANK_UNIT], the last filled up with zeros."""
    return F.pad(matrix, (0, 0, 0, -len(matrix) % RANK_UNIT)).reshape(-1, RANK_UNIT, matrix.shape[1]).mT


def _first_strips(outputs: Sequence[int]) -> list[int]:
    """Where each part's strips begin, and where the last one's end."""
    return list(accumulate((math.ceil(count / RANK_UNIT) for count in outputs), initial=0))
