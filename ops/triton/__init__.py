"""The GPU back end: Triton kernels, cuBLAS and CUDA graphs. On CPU tensors, Triton's interpreter runs the kernels."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import (
    Activation,
    GroupedWeight,
    Heads,
    Layout,
    PromptChunk,
    Recurrence,
    Router,
    Routes,
    Scaled,
    StateLayout,
    Values,
    Weight,
)
from tercet.ops.kv_types import UNSCALED, KVScales
from tercet.ops.prefixes import PrefixFinder
from tercet.ops.quantization import QuantizedMatrix, join_rows, quantize_int8
from tercet.ops.reference import Ops
from tercet.ops.triton import penalties, recurrent, sampling
from tercet.ops.triton.attention import choice, sparse
from tercet.ops.triton.attention.cudnn import Cudnn, attend_chunk
from tercet.ops.triton.attention.paged import PagedAttention, prefix_finder
from tercet.ops.triton.capture import Replay
from tercet.ops.triton.linear import fp8, routing
from tercet.ops.triton.linear.embedding import embed
from tercet.ops.triton.linear.matmul import activate_product, grouped_matmul, matmul, mixing_matmul
from tercet.ops.triton.linear.self_check import with_fastest_unpacking
from tercet.ops.triton.linear.vector import suits_vector_product, vector_product
from tercet.ops.triton.linear.weights import PANEL, QuantizedWeight, StackedWeight, pack_quantized
from tercet.ops.triton.rowwise import activations, kv_write, norms, sums
from tercet.ops.triton.scales import RoundedInputs
from tercet.ops.triton.tiles import GRAPH_SIZES, Card, cdiv, dequantize_tokens


class TritonOps(Ops):
    """No operation but `run_on_host` waits for the device or reads a tensor's contents on the host."""

    name = "triton"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        deterministic: bool = False,
        quantization: str | None = None,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(device, dtype, kv_dtype)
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
        if torch.bfloat16 in (dtype, kv_dtype) and self.card.capability < 80:
            raise ValueError("This card has no bfloat16 arithmetic. Use float16 or float32.")
        self._cudnn = Cudnn(device, dtype, self.kv_dtype)
        self._capturing: Replay | None = None
        torch.backends.cudnn.allow_tf32 = False  # the default would round a vision model's float32 convolutions

    def pack(self, weight: Tensor | QuantizedMatrix, bias: Tensor | None = None, *, gated: bool = False) -> Weight:
        if isinstance(weight, Tensor):
            if self.quantization is None:
                return super().pack(weight, bias, gated=gated)
            weight = quantize_int8(weight.to(self.device))
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        return self._pack_quantized(weight, bias, gated, stacked=False)

    def _pack_quantized(
        self, matrix: QuantizedMatrix, bias: Tensor | None, gated: bool, stacked: bool
    ) -> QuantizedWeight:
        packed = pack_quantized(matrix, bias, gated, self.device)
        packed = with_fastest_unpacking(packed, matrix, self.dtype, self.card)
        # One token's inputs are never rounded, so under `deterministic` no token's are.
        may_round = self.card.has_fp8 and self.dtype != torch.float32 and not self.deterministic
        return fp8.prepare(packed, self.card, self.dtype, may_round=may_round, stacked=stacked)

    def pack_groups(
        self, count: int, group: Callable[[int], tuple[Tensor | QuantizedMatrix, Tensor | None]], *, gated: bool = False
    ) -> GroupedWeight:
        quantized: list[QuantizedMatrix] = []
        floats: Tensor | None = None  # [count * rows, inputs]
        biases = []
        for index in range(count):
            matrix, bias = group(index)
            rows, inputs = matrix.shape
            if bias is not None:
                biases.append(bias.to(self.device, self.dtype))
            if isinstance(matrix, QuantizedMatrix):
                quantized.append(matrix)
                continue
            if floats is None:
                floats = torch.empty(count * rows, inputs, dtype=self.dtype, device=self.device)
            floats[index * rows : (index + 1) * rows].copy_(matrix)

        bias = torch.cat(biases) if biases else None
        stacked: Weight
        if floats is None:
            stacked = self._pack_quantized(join_rows(quantized), bias, gated=False, stacked=True)
        elif self.quantization:
            stacked = self._pack_quantized(quantize_int8(floats), bias, gated=False, stacked=True)
        else:
            stacked = Weight(floats, bias, inputs, count * rows, gated=False)
        if bias is not None:
            bias = bias.view(count, rows)
        outputs = rows // 2 if gated else rows
        arrivals = torch.zeros(cdiv(rows, PANEL), dtype=torch.int32, device=self.device)
        return StackedWeight(stacked.data, bias, inputs, outputs, gated, count, stacked=stacked, arrivals=arrivals)

    def graph_sizes(self, max_rows: int) -> Sequence[int]:
        return sorted({min(size, max_rows) for size in GRAPH_SIZES})

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self.device.type == "cpu":
            return forward
        # A first run compiles the kernels, which a capture could not. It stays off the capture's stream, so that
        # cuBLAS takes its workspace for that stream from the pool: torch frees it when any one graph ends, and only
        # the pool's memory outlasts that.
        forward()
        self._capturing = replay = Replay(forward)
        try:
            replay.capture()
        finally:
            self._capturing = None
        return replay

    def run_on_host(self, task: Callable[[], None]) -> None:
        if self._capturing is None:
            super().run_on_host(task)
        else:
            self._capturing.cut(partial(super().run_on_host, task))

    def embed(self, ids: Tensor, table: Weight, scale: float = 1.0) -> Tensor:
        return embed(ids, table, scale, self.dtype)

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        return activations.activate(x, activation, times)

    def _linear(self, x: Tensor, weight: Weight, activation: Activation | None) -> Tensor:
        if self.deterministic:
            return matmul(x, weight, activation, self.card, deterministic=True)
        if len(x) == 1 and suits_vector_product(weight, self.card):
            return vector_product(x, weight, activation)
        matrix = weight.data
        if isinstance(weight, QuantizedWeight):
            if len(x) <= dequantize_tokens(self.card, self.dtype):
                return matmul(x, weight, activation, self.card, deterministic=False)
            matrix = embed(None, weight, 1.0, self.dtype)
        return activate_product(F.linear(x, matrix, weight.bias), activation, weight.gated)

    def input_group(self, weight: Weight, tokens: int) -> int | None:
        return fp8.input_group(weight, tokens)

    def round_inputs(self, x: Values, group: int) -> RoundedInputs:
        if isinstance(x, RoundedInputs) and len(x.scales) == cdiv(x.values.shape[1], group):
            return x
        x = self.apply_scales(x)
        rounded = RoundedInputs.empty(len(x), x.shape[1], group, self.device)
        activations.finish_into(None, rounded, x, None, False)
        return rounded

    def apply_scales(self, x: Values) -> Tensor:
        if not isinstance(x, Scaled) or x.column_scales is None:
            return super().apply_scales(x)
        out = x.values.new_empty(x.values.shape, dtype=self.dtype)
        activations.finish_into(out, None, x, None, False)
        return out

    def scaled_linear(
        self, x: Values, weight: Weight, activation: Activation | None = None, reader: Weight | None = None
    ) -> Values:
        if (group := self.input_group(weight, len(x))) is None:
            return self.linear(self.apply_scales(x), weight, activation)
        assert isinstance(weight, fp8.FP8Weight)
        y = fp8.product(self.round_inputs(x, group), weight, self.dtype)
        if activation is None:
            return y
        result, out, rounded = self._outputs_for(reader, len(x), weight.out_features)
        activations.finish_into(out, rounded, y, activation, weight.gated)
        return result

    def _outputs_for(
        self, reader: Weight | None, tokens: int, width: int
    ) -> tuple[Values, Tensor | None, RoundedInputs | None]:
        """A kernel's result, and what the kernel must write for it: plain numbers, rounded ones, or both."""
        group = None if reader is None else self.input_group(reader, tokens)
        if group is not None and not isinstance(reader, GroupedWeight):
            rounded = RoundedInputs.empty(tokens, width, group, self.device)
            return rounded, None, rounded
        out = torch.empty(tokens, width, dtype=self.dtype, device=self.device)
        if group is None:
            return out, out, None
        rounded = RoundedInputs.empty(tokens, width, group, self.device, exact=out)  # for the router
        return rounded, out, rounded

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
        assert isinstance(into, StackedWeight) and isinstance(down, StackedWeight)
        if len(x) == 1:
            inner = self.grouped_linear(self.apply_scales(x), into, routes, activation)
            return mixing_matmul(inner, down, routes, self.card)
        return self.weighted_sum(self._apply_experts(x, into, down, routes, activation), routes.weights)

    def mix_held_experts(
        self, x: Values, into: GroupedWeight, down: GroupedWeight, routes: Routes, activation: Activation, first: int
    ) -> Tensor:
        assert isinstance(into, StackedWeight) and isinstance(down, StackedWeight)
        held = range(first, first + into.groups)
        results = self._apply_experts(x, into, down, routing.sort_held(routes, held), activation)
        return sums.weighted_sum(results, routes.weights, results.dtype, only=(routes.experts, held))

    def _apply_experts(
        self, x: Values, into: StackedWeight, down: StackedWeight, routes: Routes, activation: Activation
    ) -> Tensor:
        """[tokens, count, hidden]. A choice that is among no expert's members is not written."""
        into_group, down_group = self.input_group(into, len(x)), self.input_group(down, len(x))
        if into_group is None or down_group is None:
            inner = self.grouped_linear(self.apply_scales(x), into, routes, activation)
            return self.grouped_linear(inner, down, routes)
        products = fp8.grouped_product(self.round_inputs(x, into_group), into, routes, self.dtype)
        rounded = RoundedInputs.empty(len(products), into.out_features, down_group, self.device)
        activations.finish_into(None, rounded, products, activation, into.gated)
        return fp8.grouped_product(rounded, down, routes, self.dtype).view(len(x), -1, down.out_features)

    def _as_groups(self, matrices: Tensor) -> GroupedWeight:
        groups, outputs, inputs = matrices.shape
        stacked = Weight(matrices.flatten(0, 1), None, inputs, groups * outputs, False)
        return StackedWeight(stacked.data, None, inputs, outputs, False, groups, stacked=stacked)

    def weighted_sum(self, x: Tensor, weights: Tensor) -> Tensor:
        return sums.weighted_sum(x, weights, x.dtype)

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
        journal: Tensor | None = None,
    ) -> Tensor:
        chunking = None
        if not self.deterministic:
            chunking = recurrent.chunking_for(self.card, k, layout)
        return recurrent.scan(q, k, v, steps, betas, recurrence, state, layout, journal, chunking)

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
        return norms.norm(x, weight, bias, eps, centered, residual)

    def scaled_norm(
        self,
        x: Values,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        *,
        centered: bool,
        residual: Tensor | None = None,
        reader: Weight | None = None,
    ) -> Values:
        if isinstance(x, RoundedInputs):
            x = self.apply_scales(x)
        if isinstance(x, Tensor) and (reader is None or self.input_group(reader, len(x)) is None):
            return self.norm(x, weight, bias, eps, centered=centered, residual=residual)
        result, out, rounded = self._outputs_for(reader, len(x), len(weight))
        norms.norm_into(out, rounded, x, weight, bias, eps, centered, residual)
        return result

    def rotate(self, q: Tensor, angles: Tensor) -> None:
        kv_write.rotate(q, angles)

    def write_kv(
        self,
        cache: Tensor,
        slots: Tensor,
        k: Tensor,
        v: Tensor,
        rope: tuple[Tensor, Tensor] | None = None,
        scales: KVScales = UNSCALED,
    ) -> None:
        kv_write.write_kv(cache, slots, k, v, rope, scales)

    def write_projection(
        self, cache: Tensor, slots: Tensor, qkv: Values, angles: Tensor | None, scales: KVScales = UNSCALED
    ) -> Tensor:
        if isinstance(qkv, Scaled):
            return kv_write.write_projection(cache, slots, qkv, angles, scales, self.dtype)
        return super().write_projection(cache, slots, qkv, angles, scales)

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
        scale *= scales.keys
        paged = PagedAttention(
            q, cache, layout, scale, self.card, deterministic=self.deterministic, causal=causal, window=window,
            chunked=chunked, bias=bias, cap=cap, sinks=sinks, value_size=value_size, value_scale=scales.values,
        )  # fmt: skip
        is_plain = causal and layout.key_ends is None and bias is None and not cap and value_size is None
        if layout.long_prompts is None or not is_plain:
            return paged.run()
        chunks = layout.long_prompts.chunks
        if not self._cudnn.serves(Heads(q.shape[1], cache.shape[2], q.shape[2]), chunks, window):
            return paged.run()
        out = paged.run(without_long_prompts=True)
        for chunk in chunks:
            attend_chunk(q, cache, layout.block_tables[chunk.sequence], chunk, scale, sinks, out, scales.values)
        return out

    def write_index_keys(self, cache: Tensor, slots: Tensor, keys: Tensor) -> None:
        choice.write_index_keys(cache, slots, keys)

    def choose_keys(self, q: Tensor, weights: Tensor | None, cache: Tensor, layout: Layout, budget: int) -> Tensor:
        return choice.choose_keys(q, weights, cache, layout, budget, self.card)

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
        return sparse.sparse_attention(
            q, cache, layout, chosen, scale * scales.keys, self.card,
            deterministic=self.deterministic, value_size=value_size, value_scale=scales.values,
        )  # fmt: skip

    def prefix_finder(self, heads: Heads, block_size: int) -> PrefixFinder:
        return prefix_finder(heads, block_size, self.card, self.dtype, self.deterministic)

    def prepare_long_prompts(self, heads: Heads, block_size: int, max_queries: int, max_length: int) -> None:
        if not self.deterministic:  # cuDNN's bits depend on where a prompt is cut
            self._cudnn.prepare(heads, block_size, max_queries, max_length, self.card)

    def long_prompt_chunks(self, prompt: PromptChunk, heads: Heads) -> list[PromptChunk]:
        return self._cudnn.cut(prompt, heads)

    def log_normalizer(self, logits: Tensor) -> Tensor:
        return sampling.log_normalizer(logits)

    def penalize(self, logits: Tensor, history: Tensor, spans: Tensor, amounts: Tensor, longest: int) -> None:
        penalties.penalize(logits, history, spans, amounts)

    def truncate(self, logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        sampling.truncate(logits, top_k.contiguous(), top_p.contiguous())

    def draw(self, logits: Tensor, keys: Tensor) -> Tensor:
        return sampling.draw(logits, keys.contiguous())
