"""The GPU back end: Triton kernels, cuBLAS and CUDA graphs. On CPU tensors, Triton's interpreter runs the kernels."""

import importlib
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Activation, GroupedWeight, Layout, Recurrence, Router, Routes, StateLayout, Weight
from tercet.ops.quantization import QuantizedMatrix, join_rows, quantize_int8
from tercet.ops.reference import Ops
from tercet.ops.triton import recurrent, rowwise, sampling
from tercet.ops.triton.attention.paged import attention
from tercet.ops.triton.capture import Replay
from tercet.ops.triton.linear import routing
from tercet.ops.triton.linear.embedding import embed
from tercet.ops.triton.linear.matmul import grouped_matmul, matmul
from tercet.ops.triton.linear.products import FP8Weight, Int4Weight, for_torch, product_works
from tercet.ops.triton.linear.vector import vector_product
from tercet.ops.triton.linear.weights import QuantizedWeight, StackedWeight, pack_quantized
from tercet.ops.triton.tiles import GRAPH_SIZES, Card, dequantize_tokens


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
        packed = pack_quantized(weight, bias, gated, self.device)
        if self.device.type == "cpu" or self.dtype != torch.bfloat16 or self.deterministic:
            return packed
        theirs = for_torch(packed)
        return theirs if theirs and product_works(packed.encoding, self.device) else packed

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
            stacked: Weight = pack_quantized(whole, bias, False, self.device)
        else:
            stacked = Weight(data.flatten(0, 1), bias, inputs, count * rows, False)
        bias = None if bias is None else bias.view(count, rows)
        return StackedWeight(stacked.data, bias, inputs, rows // 2 if gated else rows, gated, count, stacked=stacked)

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
        if len(x) == 1 and not self.deterministic and not isinstance(weight, QuantizedWeight):
            return vector_product(x, weight, activation)
        return self._finished(self._product(x, weight), activation, weight.gated)

    def _product(self, x: Tensor, weight: Weight) -> Tensor:
        if not isinstance(weight, QuantizedWeight):
            if self.deterministic:
                return matmul(x, weight, self.card, deterministic=True)
            return F.linear(x, weight.data, weight.bias)
        if isinstance(weight, Int4Weight | FP8Weight) and weight.suits(len(x)):
            return weight.product(weight.in_column_order(x))
        if not self.deterministic and len(x) > dequantize_tokens(self.card, self.dtype):
            return F.linear(x, embed(None, weight, 1.0, self.dtype), weight.bias)
        return matmul(weight.in_column_order(x), weight, self.card, deterministic=self.deterministic)

    def _finished(self, y: Tensor, activation: Activation | None, gated: bool) -> Tensor:
        if activation is None:
            return y
        gate, up = y.chunk(2, dim=1) if gated else (y, None)
        return rowwise.activate(gate, activation, up)

    def route(self, logits: Tensor, router: Router) -> Routes:
        return routing.route(logits, router)

    def given_routes(self, experts: Tensor, weights: Tensor, total: int) -> Routes:
        return routing.sort_routes(experts, weights, total)

    def grouped_linear(
        self, x: Tensor, weight: GroupedWeight, routes: Routes | None, activation: Activation | None = None
    ) -> Tensor:
        assert isinstance(weight, StackedWeight) and isinstance(routes, routing.SortedRoutes | None)
        count = weight.groups if routes is None else routes.experts.shape[1]
        if isinstance(weight.stacked, QuantizedWeight):
            x = weight.stacked.in_column_order(x)
        x = x if x.ndim == 3 else x[:, None].expand(-1, count, -1)
        y = grouped_matmul(x, weight.stacked, weight.groups, routes, self.card)
        return self._finished(y.flatten(0, 1), activation, weight.gated).view(len(x), count, weight.out_features)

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
