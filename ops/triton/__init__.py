"""The GPU back end: Triton kernels, cuBLAS and CUDA graphs. On CPU tensors, Triton's interpreter runs the kernels."""

import importlib
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Activation, Layout, Weight
from tercet.ops.quantization import QuantizedMatrix, quantize_int8
from tercet.ops.reference import Ops
from tercet.ops.triton import rowwise, sampling
from tercet.ops.triton.attention import attention
from tercet.ops.triton.capture import Replay
from tercet.ops.triton.linear.matmul import matmul
from tercet.ops.triton.linear.products import FP8Weight, Int4Weight, for_torch, product_works
from tercet.ops.triton.linear.weights import QuantizedWeight, pack_quantized
from tercet.ops.triton.tiles import GRAPH_SIZES, Card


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
        torch.backends.cudnn.allow_tf32 = False  # the default would round a vision model's float32 convolutions

    def pack(self, weight: Tensor | QuantizedMatrix, bias: Tensor | None = None, *, gated: bool = False) -> Weight:
        if isinstance(weight, Tensor):
            if self.quantization is None:
                return super().pack(weight, bias, gated=gated)
            weight = quantize_int8(weight.to(self.device))
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        packed = pack_quantized(weight, bias, gated, self.device)
        if self.device.type != "cuda" or self.dtype != torch.bfloat16 or self.deterministic:
            return packed
        theirs = for_torch(packed)
        return theirs if theirs and product_works(packed.encoding, self.device) else packed

    def graph_sizes(self, max_rows: int) -> Sequence[int]:
        return sorted({min(size, max_rows) for size in GRAPH_SIZES})

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return Replay(forward) if self.device.type == "cuda" else forward

    def embed(self, ids: Tensor, table: Weight, scale: float = 1.0) -> Tensor:
        return rowwise.embed(ids, table, scale, self.dtype)

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def _linear(self, x: Tensor, weight: Weight, activation: Activation | None) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            x = weight.in_column_order(x)
            y = weight.product(x) if isinstance(weight, Int4Weight | FP8Weight) else None
        else:
            y = None if self.deterministic else F.linear(x, weight.data, weight.bias)
        if y is None:
            y = matmul(x, weight, self.card)
        return y if activation is None else rowwise.activate(y, activation, weight.gated)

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
        if cap or sinks is not None or value_size or layout.key_ends is not None:
            raise ValueError("The Triton kernels have no caps, sinks, latent caches or key_ends.")
        return attention(q, cache, layout, scale, causal, window, bias, self.card, self.deterministic)

    def log_normalizer(self, logits: Tensor) -> Tensor:
        return sampling.log_normalizer(logits)

    def truncate(self, logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        sampling.truncate(logits, top_k.contiguous(), top_p.contiguous())

    def draw(self, logits: Tensor, keys: Tensor) -> Tensor:
        return sampling.draw(logits, keys.contiguous())
