"""Operations on each token by itself: sums, activations, norms and rounding."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tercet.ops.interface import (
    FP8_BLOCK,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    Scaled,
    Values,
    Weight,
)
from tercet.ops.quantization import round_to_fp8
from tercet.ops.reference.base import BaseOps

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "sigmoid_of_root": lambda x: torch.sigmoid(x.abs().clamp(min=1e-6).sqrt() * x.sign()),
}


class RowOps(BaseOps):
    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        """The given rows of a contiguous [any, width] tensor of float32 or `dtype`."""
        return x[rows]

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """The sum of two [tokens, width] tensors, with any stride between tokens. `y` may have one column."""
        return x + y

    def multiply(self, x: Tensor, y: Tensor | float) -> Tensor:
        """As `add`, for the product of each pair of elements. `y` may be one number."""
        return x * y

    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        """As `add`, for activation(x), or for activation(x) * times."""
        return _activated(x, activation, times)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        """Several [tokens, heads, any], with any strides between tokens and heads -> contiguous, side by side."""
        return torch.cat(list(parts), dim=-1)

    def round_inputs(self, x: Values, group: int) -> Scaled:
        """[tokens, width] -> the nearest E4M3 numbers, under scales that bring each group's largest to 448."""
        x = self.apply_scales(x)
        codes, scales = round_to_fp8(x, group)
        return Scaled(codes[:, : x.shape[1]], scales)

    def apply_scales(self, x: Values) -> Tensor:
        """The plain numbers, and of rounded ones the `exact` if they were kept."""
        if isinstance(x, Tensor):
            return x
        if x.exact is not None:
            return x.exact
        scales = x.token_scales
        if scales.shape[1] > 1:
            scales = scales.repeat_interleave(FP8_BLOCK, 1)[:, : x.values.shape[1]]
        y = x.values.float() * scales
        if x.column_scales is not None:
            y = y * x.column_scales
        if x.bias is not None:
            y = y + x.bias
        return y.to(self.dtype)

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
        """LayerNorm if `centered`, else RMSNorm, over the last dimension; the result is contiguous.

        `x` is [tokens, width], or [tokens, heads, width] with any stride between tokens.
        With a `residual`, `x` is first added to it in place, and the sum is what is normalised.
        """
        y = (x if residual is None else residual.add_(x)).float()
        if centered:
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps) * weight
        return (y if bias is None else y + bias).to(x.dtype).contiguous()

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
        """As `norm`. The result may come rounded for its `reader`, and if that is a layer's experts, `exact` too."""
        return self.norm(self.apply_scales(x), weight, bias, eps, centered=centered, residual=residual)

    def weighted_sum(self, x: Tensor, weights: Tensor) -> Tensor:
        """Contiguous [tokens, count, width], and [tokens, count] of float32 or `dtype` -> [tokens, width]."""
        return (x.float() * weights[..., None]).sum(1).to(x.dtype)

    def reduce(self, x: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
        """Contiguous [tokens, width] -> [sequences, width] float32: each sequence's weighted sum, or else its maximum.

        `starts` is [sequences + 1], from 0 to all the tokens. `weights` is [tokens] float32.
        """
        rows, kind = (x.float(), "max") if weights is None else (x * weights[:, None], "sum")
        return torch.segment_reduce(rows, kind, offsets=starts, unsafe=True)  # its checks would wait for a GPU


def _activated(x: Tensor, activation: Activation, times: Tensor | None) -> Tensor:
    if times is None:
        return ACTIVATIONS[activation](x)
    if activation == "clamped_swiglu":
        gate = x.clamp(max=SWIGLU_LIMIT)
        return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (times.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
    return ACTIVATIONS[activation](x) * times


def finished(y: Tensor, activation: Activation | None, gated: bool) -> Tensor:
    if activation is None:
        return y
    gate, up = y.chunk(2, dim=-1) if gated else (y, None)
    return _activated(gate, activation, up)
