# mypy: allow-untyped-decorators
"""LayerNorm and RMSNorm, with the sum that comes before them."""

import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Values
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.scales import RoundedInputs, apply_scales, load_token_scales, scale_arguments, store_rounded
from tercet.ops.triton.tiles import cdiv, row_tile, row_warps


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool, residual: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    norm_into(out, None, x, weight, bias, eps, centered, residual)
    return out


def norm_into(
    out: Tensor | None,
    rounded: RoundedInputs | None,
    x: Values,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    residual: Tensor | None,
) -> None:
    """Writes the result as it is, or rounded, or both. A scaled `x` is the result of a product."""
    values, *scales = scale_arguments(x)
    assert values is not None
    width, heads = values.shape[-1], values.shape[1] if values.ndim == 3 else 1
    count = len(values) * heads
    rows, columns = row_tile(width if rounded is None else rounded.codes.shape[1])
    _norm[(cdiv(count, rows),)](
        values, *scales, residual, weight, bias, out, count, values.stride(0),
        0 if residual is None else residual.stride(0), float(eps), **RoundedInputs.arguments(rounded),
        HEADS=heads, WIDTH=width, CENTERED=centered, ROWS=rows, COLUMNS=columns,
        num_warps=row_warps(columns), **options(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "scale_stride"])
def _norm(
    x: tl.tensor, token_scales: tl.tensor, column_scales: tl.tensor, x_bias: tl.tensor, residual: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, out: tl.tensor, count: tl.tensor, x_stride: tl.tensor,
    residual_stride: tl.tensor, eps: tl.tensor, codes: tl.tensor, scales: tl.tensor, scale_stride: tl.tensor,
    PADDED: tl.constexpr, IN_BLOCKS: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, CENTERED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    tokens, offsets = rows // HEADS, rows % HEADS * WIDTH + columns
    y = tl.load(x + tokens * x_stride + offsets, inside, 0.0).to(tl.float32)
    token_scale = load_token_scales(token_scales, tokens, rows < count)
    y = apply_scales(y, token_scale, column_scales, x_bias, columns, columns < WIDTH)
    gain = tl.load(weight + columns, columns < WIDTH, 0.0)
    if residual is not None:
        residual += tokens * residual_stride + offsets
        summed = (y + tl.load(residual, inside, 0.0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.store(residual, summed, inside)
        y = summed.to(tl.float32)
    if CENTERED:
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / WIDTH, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y, 1)[:, None] / WIDTH + eps) * gain
    if bias is not None:
        y += tl.load(bias + columns, columns < WIDTH, 0.0)
    if out is not None:
        tl.store(out + rows * WIDTH + columns, y, inside)
    if codes is not None:
        store_rounded(tl.where(inside, y, 0.0), codes, scales, scale_stride, rows, rows < count, 0, PADDED, IN_BLOCKS)
