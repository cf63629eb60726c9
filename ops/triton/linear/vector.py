# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""One token times a float matrix. That only reads memory, so it needs no tensor cores, and beats cuBLAS by a tenth."""

import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Activation, Weight
from tercet.ops.triton import tiles
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.rowwise import activated
from tercet.ops.triton.tiles import cdiv, next_power_of_2


def vector_product(x: Tensor, weight: Weight, activation: Activation | None) -> Tensor:
    """[1, in_features] -> [1, out_features], with the bias and the activation."""
    inputs, outputs, tile = weight.in_features, weight.out_features, tiles.VECTOR
    depth, out = min(tile.depth, next_power_of_2(inputs)), x.new_empty((1, outputs))
    rows = max(1, tile.rows * tile.depth // depth // (1 + weight.gated))
    _vector_product[(cdiv(outputs, rows),)](
        x, weight.data, weight.bias, out, outputs, INPUTS=inputs, GATED=weight.gated, KIND=activation, ROWS=rows,
        DEPTH=depth, num_warps=tile.warps, **options(),
    )  # fmt: skip
    return out


@triton.jit
def _vector_product(
    x, data, bias, out, outputs,
    INPUTS: tl.constexpr, GATED: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows, columns = tl.minimum(own, outputs - 1).to(tl.int64), tl.arange(0, DEPTH)[None, :]
    if GATED:  # each gate's row, and after it the row that it multiplies
        rows = tl.interleave(rows, rows + outputs)
    data += rows[:, None] * INPUTS + columns
    # No kernel writes weights, so the first are read while the kernel before this one still runs.
    first = tl.load(data, columns < INPUTS, 0.0, eviction_policy="evict_first")
    wait_for_inputs()
    total = first.to(tl.float32) * tl.load(x + columns, columns < INPUTS, 0.0).to(tl.float32)
    for start in range(DEPTH, INPUTS, DEPTH):
        weights = tl.load(data + start, columns + start < INPUTS, 0.0, eviction_policy="evict_first").to(tl.float32)
        total = tl.fma(weights, tl.load(x + start + columns, columns + start < INPUTS, 0.0).to(tl.float32), total)
    y, times = tl.sum(total, 1), None
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)
    if GATED:
        y, times = tl.split(tl.reshape(y, [ROWS, 2]))
    tl.store(out + own, activated(y, times, KIND), own < outputs)
