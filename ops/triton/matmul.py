# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The matmul for what cuBLAS cannot do: int8 weights, and sums whose order does not depend on the batch."""

import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.quantization import INT8_GROUP
from tercet.ops.triton import tiles
from tercet.ops.triton.tiles import Card, cdiv


def matmul(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, card: Card) -> Tensor:
    """x @ weight.T + bias. One program sums each result, from the first input feature to the last."""
    tokens, (outputs, inputs) = x.shape[0], weight.shape
    out = x.new_empty((tokens, outputs))
    tile = tiles.matmul_tile(card, x.dtype, tokens)
    token_tiles = cdiv(tokens, tile.columns)
    neighbours = min(token_tiles, tiles.MATMUL_NEIGHBOURS)
    _matmul[neighbours, cdiv(outputs, tile.rows), cdiv(token_tiles, tiles.MATMUL_NEIGHBOURS)](
        x, weight, scales, bias, out, tokens, x.stride(0), outputs, inputs,
        ROWS=tile.rows, TOKENS=tile.columns, GROUP=INT8_GROUP,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _matmul(
    x, weight, scales, bias, out, count, x_stride, outputs, inputs,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Computes the transpose: tensor cores take a narrow right operand, and widen the left one in registers."""
    first_token = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * TOKENS
    if first_token >= count:
        return
    tokens = (first_token + tl.arange(0, TOKENS)).to(tl.int64)[None, :]
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    total = tl.full([ROWS, TOKENS], 0, tl.float32)
    for start in range(0, inputs, GROUP):
        features = start + tl.arange(0, GROUP)
        right = tl.load(x + tokens * x_stride + features[:, None], (tokens < count) & (features < inputs)[:, None], 0.0)
        left = tl.load(weight + rows * inputs + features[None, :], (rows < outputs) & (features < inputs)[None, :], 0)
        if scales is not None:
            scale = tl.load(scales + rows * ((inputs + GROUP - 1) // GROUP) + start // GROUP, rows < outputs, 0.0)
            left = (left.to(tl.float32) * scale).to(right.dtype)
        total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + rows, rows < outputs).to(tl.float32)
    tl.store(out + tokens * outputs + rows, total, (tokens < count) & (rows < outputs))
