# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The matmul for what cuBLAS cannot do: quantised weights, and sums whose order does not depend on the batch."""

import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Weight
from tercet.ops.triton import tiles
from tercet.ops.triton.linear.weights import kernel_arguments, load_tile
from tercet.ops.triton.tiles import Card, cdiv


def matmul(x: Tensor, weight: Weight, card: Card) -> Tensor:
    """x @ weight.T + bias, for `x` in the order of the columns. One program sums each result, from first to last."""
    (tokens, inputs), arguments = x.shape, kernel_arguments(weight)
    outputs = arguments["height"]
    out = x.new_empty((tokens, outputs))
    tile = tiles.matmul_tile(card, x.dtype, tokens)
    token_tiles = cdiv(tokens, tile.columns)
    neighbours = min(token_tiles, tiles.MATMUL_NEIGHBOURS)
    _matmul[neighbours, cdiv(outputs, tile.rows), cdiv(token_tiles, tiles.MATMUL_NEIGHBOURS)](
        x, weight.bias, out, tokens, x.stride(0), inputs, **arguments, ROWS=tile.rows, TOKENS=tile.columns,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _matmul(
    x, bias, out, count, x_stride, inputs, data, high, scales, zeros, offsets, subscales, submins, height, width,
    ENCODING: tl.constexpr, ZERO: tl.constexpr, STRIDE: tl.constexpr, GROUP: tl.constexpr, SUBGROUP: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """Computes the transpose: tensor cores take a narrow right operand, and widen the left one in registers."""
    first_token = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * TOKENS
    if first_token >= count:
        return
    tokens = (first_token + tl.arange(0, TOKENS)).to(tl.int64)[None, :]
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    total = tl.full([ROWS, TOKENS], 0, tl.float32)
    for start in range(0, inputs, 64):
        features = start + tl.arange(0, 64)[:, None]
        right = tl.load(x + tokens * x_stride + features, (tokens < count) & (features < inputs), 0.0)
        left = load_tile(
            data, high, scales, zeros, offsets, subscales, submins, rows, rows < height, start, height, width,
            ENCODING, ZERO, STRIDE, GROUP, SUBGROUP,
        )  # fmt: skip
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + rows, rows < height).to(tl.float32)
    tl.store(out + tokens * height + rows, total, (tokens < count) & (rows < height))
