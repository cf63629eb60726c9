# mypy: allow-untyped-decorators
"""Activations: as a kernel, and as a function for other kernels' results."""

import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Scaled, Values
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.scales import RoundedInputs, apply_scales, load_token_scales, scale_arguments, store_rounded
from tercet.ops.triton.tiles import ELEMENTS, cdiv, row_tile, row_warps

ALPHA, LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


def activate(x: Tensor, activation: Activation, times: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    _launch_activate(out, None, x, times, None, activation)
    return out


def finish_into(
    out: Tensor | None, rounded: RoundedInputs | None, y: Values, activation: Activation | None, gated: bool
) -> None:
    """All that may follow a product: the scales that it left, the activation, and rounding for the next product."""
    values, scaled = (y, None) if isinstance(y, Tensor) else (y.values, y)
    gate, up = values.chunk(2, dim=1) if gated else (values, None)
    _launch_activate(out, rounded, gate, up, scaled, activation)


def _launch_activate(
    out: Tensor | None,
    rounded: RoundedInputs | None,
    x: Tensor,
    times: Tensor | None,
    scaled: Scaled | None,
    activation: Activation | None,
) -> None:
    tokens, width = x.shape
    covered = width if rounded is None else rounded.codes.shape[1]
    needs_whole_rows = rounded is not None and not rounded.in_blocks
    rows, columns = row_tile(covered if needs_whole_rows else min(covered, ELEMENTS))
    _activate[cdiv(tokens, rows), cdiv(covered, columns)](
        x, times, *scale_arguments(scaled)[1:], out, tokens, x.stride(0), 0 if times is None else times.stride(0),
        **RoundedInputs.arguments(rounded), WIDTH=width, KIND=activation, ROWS=rows, COLUMNS=columns,
        num_warps=row_warps(columns), **options(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "scale_stride"])
def _activate(
    x: tl.tensor, times: tl.tensor, token_scales: tl.tensor, column_scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    count: tl.tensor, x_stride: tl.tensor, times_stride: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    scale_stride: tl.tensor, PADDED: tl.constexpr, IN_BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Scales are those of the columns of `x` and `times`, side by side."""
    wait_for_inputs()
    rows, first = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS
    columns = first + tl.arange(0, COLUMNS)[None, :]
    inside, token_scale = (rows < count) & (columns < WIDTH), load_token_scales(token_scales, rows, rows < count)
    gate, up = tl.load(x + rows * x_stride + columns, inside).to(tl.float32), None
    gate = apply_scales(gate, token_scale, column_scales, bias, columns, columns < WIDTH)
    if times is not None:
        up = tl.load(times + rows * times_stride + columns, inside).to(tl.float32)
        up = apply_scales(up, token_scale, column_scales, bias, WIDTH + columns, columns < WIDTH)
    y = activated(gate, up, KIND)
    if out is not None:
        tl.store(out + rows * WIDTH + columns, y, inside)
    if codes is not None:
        y = tl.where(inside, y, 0.0)
        store_rounded(y, codes, scales, scale_stride, rows, rows < count, first, PADDED, IN_BLOCKS)


@triton.jit
def activated(x: tl.tensor, times: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Limits are set with `where`, which keeps a NaN that a maximum would hide."""
    if KIND == "silu":
        x /= 1 + tl.exp(-x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), with u = sqrt(2 / pi) * (x + 0.044715 x^3)
        x /= 1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif KIND == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif KIND == "tanh":
        x = tanh(x)
    elif KIND == "sigmoid_of_root":
        root = tl.sqrt(tl.maximum(tl.abs(x), 1e-6))
        x = 1 / (1 + tl.exp(tl.where(x > 0, -root, tl.where(x < 0, root, x))))
    elif KIND == "clamped_swiglu":
        x = tl.where(x > LIMIT, LIMIT, x)
        x /= 1 + tl.exp(x * -ALPHA)
        times = tl.where(times > LIMIT, LIMIT, tl.where(times < -LIMIT, -LIMIT, times)) + 1
    else:
        tl.static_assert(KIND is None)
    return x if times is None else x * times


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the difference would lose its precision, so there it is the series."""
    square = x * x
    return tl.where(square < 0.01, x * (1 - square * (1 / 3 - square * (2 / 15))), 1 - 2 / (1 + tl.exp(2 * x)))
