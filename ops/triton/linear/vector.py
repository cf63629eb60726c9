# mypy: allow-untyped-decorators
"""One token times a matrix that lies in plain rows. That only reads memory, so it needs no tensor cores.

With float weights it beats cuBLAS by a tenth. With FP8 it spares the second launch of a product that is split.
"""

import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Activation, Weight
from tercet.ops.triton import tiles
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.linear.unpacking import STEP, load_factor
from tercet.ops.triton.linear.weights import QuantizedWeight
from tercet.ops.triton.rowwise.activations import activated
from tercet.ops.triton.tiles import Card, cdiv, next_power_of_2

SPAN = tl.constexpr(8)  # the inputs of one load, whose weights share a scale


def suits_vector_product(weight: Weight, card: Card) -> bool:
    if not isinstance(weight, QuantizedWeight):
        return True
    packing = weight.packing
    only_scales = packing.mins is None and packing.subscales is None
    return packing.encoding == "fp8" and only_scales and card.has_fp8


def vector_product(x: Tensor, weight: Weight, activation: Activation | None) -> Tensor:
    """[1, in_features] -> [1, out_features], with the bias and the activation."""
    tile, launch = tiles.VECTOR, options()
    packing = groups = row_scales = None
    if isinstance(weight, QuantizedWeight):
        x, tile = weight.in_column_order(x), tiles.FP8_VECTOR
        packing, groups, row_scales = weight.packing, weight.groups, weight.row_scales
        launch = launch | {"enable_fp_fusion": True}  # `deterministic` never comes here
    inputs, outputs = x.shape[1], weight.out_features
    depth, out = min(tile.depth, next_power_of_2(weight.data.shape[1])), x.new_empty((1, outputs))
    rows = max(1, tile.rows * tile.depth // depth // (1 + weight.gated))
    _vector_product[(cdiv(outputs, rows),)](
        x, weight.data, groups, row_scales, weight.bias, out, outputs, INPUTS=inputs, WIDTH=weight.data.shape[1],
        PACKING=packing, GATED=weight.gated, KIND=activation, ROWS=rows, DEPTH=depth, num_warps=tile.warps, **launch,
    )  # fmt: skip
    return out


@triton.jit
def _vector_product(
    x: tl.tensor, data: tl.tensor, groups: tl.tensor, row_scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    outputs: tl.tensor, INPUTS: tl.constexpr, WIDTH: tl.constexpr, PACKING: tl.constexpr, GATED: tl.constexpr,
    KIND: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(own, outputs - 1).to(tl.int64)
    if GATED:  # each gate's row, and after it the row that it multiplies
        rows = tl.interleave(rows, rows + outputs)
    if PACKING is None:
        y = _times_floats(x, data, rows, INPUTS, DEPTH)
    else:
        y = _times_fp8(x, data, groups, rows, INPUTS, WIDTH, PACKING, DEPTH)
    if row_scales is not None:
        y *= tl.load(row_scales + rows)
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)
    times = None
    if GATED:
        y, times = tl.split(tl.reshape(y, [ROWS, 2]))
    tl.store(out + own, activated(y, times, KIND), own < outputs)


@triton.jit
def _times_floats(
    x: tl.tensor, data: tl.tensor, rows: tl.tensor, INPUTS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, DEPTH)[None, :]
    data += rows[:, None] * INPUTS + columns
    # No kernel writes weights, so the first are read while the kernel before this one still runs.
    first = tl.load(data, columns < INPUTS, 0.0, eviction_policy="evict_first")
    wait_for_inputs()
    total = first.to(tl.float32) * tl.load(x + columns, columns < INPUTS, 0.0).to(tl.float32)
    for start in range(DEPTH, INPUTS, DEPTH):
        weights = tl.load(data + start, columns + start < INPUTS, 0.0, eviction_policy="evict_first").to(tl.float32)
        total = tl.fma(weights, tl.load(x + start + columns, columns + start < INPUTS, 0.0).to(tl.float32), total)
    return tl.sum(total, 1)


@triton.jit
def _times_fp8(
    x: tl.tensor, data: tl.tensor, groups: tl.tensor, rows: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, PACKING: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    # A thread then loads the same columns of the weights as of `x`, and converts those inputs once for all rows.
    columns = tl.max_contiguous(tl.arange(0, DEPTH), SPAN)[None, :]
    data += rows[:, None] * WIDTH + columns
    first = tl.load(data, columns < WIDTH, 0, eviction_policy="evict_first")  # early, as above
    wait_for_inputs()
    total = _sum_spans(x, first, groups, rows, 0, INPUTS, WIDTH, PACKING)
    for start in range(DEPTH, INPUTS, DEPTH):
        codes = tl.load(data + start, columns + start < WIDTH, 0, eviction_policy="evict_first")
        total += _sum_spans(x, codes, groups, rows, start, INPUTS, WIDTH, PACKING)
    return tl.sum(total, 1)


@triton.jit
def _sum_spans(
    x: tl.tensor, codes: tl.tensor, groups: tl.tensor, rows: tl.tensor, start: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, PACKING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, depth] codes, from the column `start` -> [rows, spans]."""
    ROWS: tl.constexpr = codes.shape[0]
    SPANS: tl.constexpr = codes.shape[1] // SPAN
    columns = start + tl.arange(0, codes.shape[1])[None, :]
    inputs = tl.load(x + columns, columns < INPUTS, 0.0).to(tl.float32)
    products = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32) * inputs
    sums = tl.sum(tl.reshape(products, [ROWS, SPANS, SPAN]), 2)
    SCALES: tl.constexpr = PACKING.scales
    if SCALES is not None:
        # As one list, the scales come to the threads that have their sums, in every version of Triton.
        each_row = tl.reshape(tl.broadcast_to(rows[:, None], [ROWS, SPANS]), [ROWS * SPANS])
        firsts = tl.minimum(start + tl.arange(0, ROWS * SPANS) % SPANS * SPAN, WIDTH - SPAN)
        scales = load_factor(groups, each_row, firsts // STEP, WIDTH // STEP, firsts % STEP, SCALES)
        sums *= tl.reshape(scales, [ROWS, SPANS])
    return sums
