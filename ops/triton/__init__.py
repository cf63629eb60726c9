"""The GPU back end: Triton kernels, cuBLAS and CUDA graphs. On CPU tensors, Triton's interpreter runs the kernels."""

import importlib
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import (
    Activation,
    GroupedWeight,
    Layout,
    Recurrence,
    Router,
    Routes,
    StateLayout,
    Values,
    Weight,
)
from tercet.ops.quantization import QuantizedMatrix, join_rows, quantize_int8
from tercet.ops.reference import Ops
from tercet.ops.triton import recurrent, rowwise, sampling
from tercet.ops.triton.attention.paged import attention
from tercet.ops.triton.capture import Replay
from tercet.ops.triton.linear import routing
from tercet.ops.triton.linear.embedding import embed
from tercet.ops.triton.linear.matmul import activate_product, grouped_matmul, matmul, mixing_matmul
from tercet.ops.triton.linear.self_check import with_fastest_unpacking
from tercet.ops.triton.linear.vector import vector_product
from tercet.ops.triton.linear.weights import PANEL, QuantizedWeight, StackedWeight, pack_quantized
from tercet.ops.triton.tiles import GRAPH_SIZES, Card, cdiv, dequantize_tokens


class TritonOps(Ops):
    """No operation waits for the device or reads a tensor's contents on the host."""

    name = "triton"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, deterministic: bool = False, quantization: str | None = None
    ) -> None:
        super().__init__(device, dtype)
        if quantization not in (None, "int8"):
            raise ValueError(f"The Triton kernels have no quantization {quantization!r}. Use 'int8' or none.")
        if device.type == "cpu" and dtype == torch.bfloat16:
            raise ValueError("Triton's interpreter computes bfloat16 wrongly. On a CPU, use float32 or float16.")
        if device.type == "cpu" and isinstance(tl.sum, triton.JITFunction):
            # transformers imported Triton before the interpreter was asked for, so its library must be defined again.
            importlib.reload(tl.standard)
            importlib.reload(tl)
        self.deterministic, self.quantization = deterministic, quantization
        self.card = Card.of(device)
        if dtype == torch.bfloat16 and self.card.capability < 80:
            raise ValueError("This card has no bfloat16 arithmetic. Use float16 or float32.")
        torch.backends.cudnn.allow_tf32 = False  # the default would round a vision model's float32 convolutions

    def pack(self, weight: Tensor | QuantizedMatrix, bias: Tensor | None = None, *, gated: bool = False) -> Weight:
        if isinstance(weight, Tensor):
            if self.quantization is None:
                return super().pack(weight, bias, gated=gated)
            weight = quantize_int8(weight.to(self.device))
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        return self._pack_quantized(weight, bias, gated)

    def _pack_quantized(self, matrix: QuantizedMatrix, bias: Tensor | None, gated: bool) -> QuantizedWeight:
        packed = pack_quantized(matrix, bias, gated, self.device)
        return with_fastest_unpacking(packed, matrix, self.dtype, self.card)

    def pack_groups(
        self, count: int, group: Callable[[int], tuple[Tensor | QuantizedMatrix, Tensor | None]], *, gated: bool = False
    ) -> GroupedWeight:
        matrices, biases, data = [], [], None
        for index in range(count):
            matrix, bias = group(index)
            biases += [] if bias is None else [bias.to(self.device, self.dtype)]
            if isinstance(matrix, QuantizedMatrix):
                matrices.append(matrix)
            else:
                data = torch.empty(count, *matrix.shape, dtype=self.dtype, device=self.device) if data is None else data
                data[index].copy_(matrix)
        (rows, inputs), bias = matrix.shape, torch.cat(biases) if biases else None
        if data is None or self.quantization:
            whole = join_rows(matrices) if data is None else quantize_int8(data.flatten(0, 1))
            stacked: Weight = self._pack_quantized(whole, bias, False)
        else:
            stacked = Weight(data.flatten(0, 1), bias, inputs, count * rows, False)
        bias = None if bias is None else bias.view(count, rows)
        outputs = rows // 2 if gated else rows
        arrivals = torch.zeros(cdiv(rows, PANEL), dtype=torch.int32, device=self.device)
        return StackedWeight(stacked.data, bias, inputs, outputs, gated, count, stacked=stacked, arrivals=arrivals)

    def graph_sizes(self, max_rows: int) -> Sequence[int]:
        return sorted({min(size, max_rows) for size in GRAPH_SIZES})

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return Replay(forward) if self.device.type == "cuda" else forward

    def embed(self, ids: Tensor, table: Weight, scale: float = 1.0) -> Tensor:
        return embed(ids, table, scale, self.dtype)

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        return rowwise.activate(x, activation, times)

    def _linear(self, x: Tensor, weight: Weight, activation: Activation | None) -> Tensor:
        if self.deterministic:
            return matmul(x, weight, activation, self.card, deterministic=True)
        if isinstance(weight, QuantizedWeight):
            if len(x) <= dequantize_tokens(self.card, self.dtype):
                return matmul(x, weight, activation, self.card, deterministic=False)
            matrix = embed(None, weight, 1.0, self.dtype)
        elif len(x) == 1:
            return vector_product(x, weight, activation)
        else:
            matrix = weight.data
        return activate_product(F.linear(x, matrix, weight.bias), activation, weight.gated)

    def route(self, logits: Tensor, router: Router) -> Routes:
        return routing.route(logits, router)

    def given_routes(self, experts: Tensor, weights: Tensor, total: int) -> Routes:
        return routing.sort_routes(experts, weights, total)

    def grouped_linear(
        self, x: Tensor, weight: GroupedWeight, routes: Routes | None, activation: Activation | None = None
    ) -> Tensor:
        assert isinstance(weight, StackedWeight)
        return grouped_matmul(x, weight, routes, activation, self.card)

    def mix_experts(
        self, x: Values, into: GroupedWeight, down: GroupedWeight, routes: Routes, activation: Activation
    ) -> Tensor:
        if len(x) != 1:
            return super().mix_experts(x, into, down, routes, activation)
        assert isinstance(down, StackedWeight)
        inner = self.grouped_linear(self.apply_scales(x), into, routes, activation)
        return mixing_matmul(inner, down, routes, self.card)

    def _as_groups(self, matrices: Tensor) -> GroupedWeight:
        groups, outputs, inputs = matrices.shape
        stacked = Weight(matrices.flatten(0, 1), None, inputs, groups * outputs, False)
        return StackedWeight(stacked.data, None, inputs, outputs, False, groups, stacked=stacked)

    def weighted_sum(self, x: Tensor, weights: Tensor) -> Tensor:
        return rowwise.weighted_sum(x, weights, x.dtype)

    def convolve(
        self,
        x: Tensor,
        kernel: Tensor,
        bias: Tensor | None,
        state: Tensor,
        layout: StateLayout,
        activation: Activation | None = None,
    ) -> Tensor:
        return recurrent.convolve(x, kernel, bias, state, layout, activation)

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
    ) -> Tensor:
        return recurrent.scan(q, k, v, steps, betas, recurrence, state, layout)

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
        return rowwise.norm(x, weight, bias, eps, centered, residual)

    def rotate(self, q: Tensor, angles: Tensor) -> None:
        rowwise.rotate(q, angles)

    def write_kv(
        self, cache: Tensor, slots: Tensor, k: Tensor, v: Tensor, rope: tuple[Tensor, Tensor] | None = None
    ) -> None:
        rowwise.write_kv(cache, slots, k, v, rope)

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
        return attention(
            q, cache, layout, scale, self.card, deterministic=self.deterministic, causal=causal, window=window,
            bias=bias, cap=cap, sinks=sinks, value_size=value_size,
        )  # fmt: skip

    def log_normalizer(self, logits: Tensor) -> Tensor:
        return sampling.log_normalizer(logits)

    def truncate(self, logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        sampling.truncate(logits, top_k.contiguous(), top_p.contiguous())

    def draw(self, logits: Tensor, keys: Tensor) -> Tensor:
        return sampling.draw(logits, keys.contiguous())
