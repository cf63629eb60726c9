# mypy: allow-untyped-decorators
"""The matmul for what cuBLAS cannot do: quantised weights, experts, and sums in an order that ignores the batch."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Activation, Routes, Weight
from tercet.ops.triton import tiles
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.linear.assembly import LOW_BITS
from tercet.ops.triton.linear.routing import SortedRoutes, find_members
from tercet.ops.triton.linear.unpacking import load_part
from tercet.ops.triton.linear.weights import STEP, QuantizedWeight, StackedWeight, height, kernel_arguments
from tercet.ops.triton.rowwise.activations import activate, activated
from tercet.ops.triton.rowwise.sums import weighted_sum
from tercet.ops.triton.tiles import Card, Tile, cdiv, next_power_of_2


def matmul(x: Tensor, weight: Weight, activation: Activation | None, card: Card, *, deterministic: bool) -> Tensor:
    """As `Ops.linear`.

    When `deterministic`, one program sums each result, from first to last. Otherwise a product that would leave
    processors idle is split along its inputs.
    """
    x = _prepare_inputs(x, weight)
    (tokens, inputs), rows = x.shape, height(weight)
    gated = weight.gated and activation is not None
    outputs = rows // 2 if gated else rows
    tile = _tile(card, x.dtype, weight, tokens, rows, may_split=not deterministic)
    token_tiles, row_tiles = cdiv(tokens, tile.columns), cdiv(rows, tile.rows)
    splits, parts = 1, None
    if not deterministic:
        splits = tiles.matmul_splits(card, tile, token_tiles * row_tiles, inputs)
        parts = x.new_empty((tokens if splits > 1 else 0, splits, rows), dtype=torch.float32)
    out = x.new_empty((tokens if splits == 1 else 0, outputs))
    neighbours = min(token_tiles, tiles.MATMUL_NEIGHBOURS)
    _matmul[neighbours, row_tiles, cdiv(token_tiles, tiles.MATMUL_NEIGHBOURS) * splits](
        x, weight.bias, out, parts, tokens, x.stride(0), inputs, outputs, splits, **kernel_arguments(weight),
        KIND=activation, GATED=gated, ROWS=tile.rows, TOKENS=tile.columns, DEPTH=tile.depth,
        RAGGED=inputs % tile.depth != 0, **_options(tile, card, weight),
    )  # fmt: skip
    if parts is None or splits == 1:
        return out
    return activate_product(weighted_sum(parts, None, x.dtype), activation, gated)


def activate_product(y: Tensor, activation: Activation | None, gated: bool) -> Tensor:
    """For a product that did not apply its activation itself."""
    if activation is None:
        return y
    if gated:
        gate, up = y.chunk(2, dim=1)
        return activate(gate, activation, up)
    return activate(y, activation, None)


def grouped_matmul(
    x: Tensor, weight: StackedWeight, routes: Routes | None, activation: Activation | None, card: Card
) -> Tensor:
    """As `Ops.grouped_linear`."""
    return _launch_grouped(x, weight, routes, activation, card, mixed=None)


def mixing_matmul(x: Tensor, weight: StackedWeight, routes: Routes, card: Card) -> Tensor:
    """For one token: the `weighted_sum` of a `grouped_matmul`, with the same bits, in one launch."""
    mixed = x.new_empty((1, weight.out_features))
    _launch_grouped(x, weight, routes, None, card, mixed)
    return mixed


def _launch_grouped(
    x: Tensor,
    weight: StackedWeight,
    routes: Routes | None,
    activation: Activation | None,
    card: Card,
    mixed: Tensor | None,
) -> Tensor:
    stacked, groups, outputs = weight.stacked, weight.groups, weight.out_features
    count = groups if routes is None else routes.experts.shape[1]
    x = _prepare_inputs(x, stacked)
    if x.ndim == 2:
        x = x[:, None].expand(-1, count, -1)
    (tokens, _, inputs), rows = x.shape, height(stacked) // groups
    pairs = tokens * count
    busiest = min(tokens, cdiv(2 * pairs, groups))  # a guess at the most tokens that choose one matrix
    tile = _tile(card, x.dtype, stacked, busiest, rows * min(groups, pairs), may_split=False)
    experts = members = sizes = mixing = None
    if routes is None:
        token_tiles = groups * cdiv(tokens, tile.columns)
    elif isinstance(routes, SortedRoutes):
        token_tiles, members, sizes = min(pairs, pairs // tile.columns + groups), routes.members, routes.sizes
    else:
        assert tokens == 1
        token_tiles, experts = count, routes.experts
        if mixed is not None:
            mixing = (mixed, routes.weights, weight.arrivals)
    out = x.new_empty((tokens, count, outputs))
    _grouped_matmul[(token_tiles * cdiv(rows, tile.rows),)](
        x, stacked.bias, out, experts, members, sizes, mixing, tokens, x.stride(0), x.stride(1), inputs, outputs,
        groups, **kernel_arguments(stacked), KIND=activation, GATED=weight.gated, COUNT=count,
        GROUPS=next_power_of_2(groups), ROWS=tile.rows, TOKENS=tile.columns, DEPTH=tile.depth,
        RAGGED=inputs % tile.depth != 0, **_options(tile, card, stacked),
    )  # fmt: skip
    return out


def _options(tile: Tile, card: Card, weight: Weight) -> dict[str, Any]:
    chosen = options() | {"num_warps": tile.warps, "num_stages": tile.stages}
    has_two_bit_fields = isinstance(weight, QuantizedWeight) and weight.packing.encoding in LOW_BITS
    if card.capability == 120 or (has_two_bit_fields and tile.columns >= 64):
        chosen["maxnreg"] = 255  # all that there are: unless it is told so, ptxas spills to fit more programs
    return chosen


def _prepare_inputs(x: Tensor, weight: Weight) -> Tensor:
    """Triton fetches inputs ahead only if their width is a multiple of 16. A quantised matrix has room for that."""
    if not isinstance(weight, QuantizedWeight):
        return x
    x = weight.in_column_order(x)
    if x.shape[-1] % 16:
        x = F.pad(x, (0, -x.shape[-1] % 16))
    return x


def _tile(card: Card, dtype: torch.dtype, weight: Weight, tokens: int, rows: int, may_split: bool) -> Tile:
    if not isinstance(weight, QuantizedWeight):
        return tiles.matmul_tile(card, dtype, tokens, rows)
    packing = weight.packing
    tile = tiles.quantized_tile(card, dtype, tokens, rows, packing.step_bytes, may_split)
    if packing.encoding in ("nl4", "odd4") and packing.subscales is not None:
        tile = tiles.with_spare_registers(card, tile)
    return tile._replace(depth=STEP)


@triton.jit(do_not_specialize=["count", "splits"])
def _matmul(
    x: tl.tensor, bias: tl.tensor, out: tl.tensor, parts: tl.tensor, count: tl.tensor, x_stride: tl.tensor,
    inputs: tl.tensor, outputs: tl.tensor, splits: tl.tensor,
    matrix: tl.tuple, row_scales: tl.tensor, width: tl.tensor, PACKING: tl.constexpr,
    KIND: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    """With several `splits` it writes only `parts`, and leaves their sum and the activation to other kernels."""
    wait_for_inputs()
    split = tl.program_id(2) % splits
    first_token = (tl.program_id(2) // splits * tl.num_programs(0) + tl.program_id(0)) * TOKENS
    if first_token >= count:
        return
    tokens = (first_token + tl.arange(0, TOKENS)).to(tl.int64)[None, :]
    rows, features = _rows_of_tile(tl.program_id(1), outputs, ROWS, GATED)
    steps = tl.cdiv(inputs, DEPTH)
    real = tokens < count if PACKING is None else None  # unpacking leaves no instructions to spare for a mask
    first_step, end_step = split * steps // splits, (split + 1) * steps // splits
    total = _product(
        x + tl.minimum(tokens, count - 1) * x_stride, real, inputs, rows, first_step, end_step,
        matrix, row_scales, width, PACKING, DEPTH, RAGGED,
    )  # fmt: skip
    if bias is not None and split == 0:
        total += tl.load(bias + rows).to(tl.float32)
    y, times = total, None
    if GATED:
        y, times = _gate_and_up(total)
    inside = (tokens < count) & (features < outputs)
    if parts is not None and splits > 1:
        places = (tokens * splits + split) * (2 * outputs if GATED else outputs) + features
        tl.store(parts + places, y, inside)
        if GATED:
            tl.store(parts + places + outputs, times, inside)
    else:
        tl.store(out + tokens * outputs + features, activated(y, times, KIND), inside)


@triton.jit(do_not_specialize=["experts", "count"])
def _grouped_matmul(
    x: tl.tensor, bias: tl.tensor, out: tl.tensor, experts: tl.tensor, members: tl.tensor, sizes: tl.tensor,
    mixing: tl.tuple, count: tl.tensor, token_stride: tl.tensor, row_stride: tl.tensor, inputs: tl.tensor,
    outputs: tl.tensor, groups: tl.tensor,
    matrix: tl.tuple, row_scales: tl.tensor, width: tl.tensor, PACKING: tl.constexpr,
    KIND: tl.constexpr, GATED: tl.constexpr, COUNT: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some rows of one matrix, and TOKENS of the pairs that use it: token * COUNT + choice."""
    wait_for_inputs()
    height = 2 * outputs if GATED else outputs
    row_tiles = tl.cdiv(height, ROWS)
    tile, row_tile = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles
    if members is not None:
        group, pairs, real = find_members(members, sizes, count, groups, tile, GROUPS, TOKENS)
        if group >= groups:
            return
    elif experts is not None:  # one token
        group, pairs, real = tl.load(experts + tile), tl.full([TOKENS], tile, tl.int32), tl.arange(0, TOKENS) == 0
    else:
        group, tokens = tile // tl.cdiv(count, TOKENS), tile % tl.cdiv(count, TOKENS) * TOKENS + tl.arange(0, TOKENS)
        pairs, real = tokens * COUNT + group, tokens < count
    pairs, real = pairs.to(tl.int64)[None, :], real[None, :]
    rows, features = _rows_of_tile(row_tile, outputs, ROWS, GATED)
    rows += group.to(tl.int64) * height
    total = _product(
        x + pairs // COUNT * token_stride + pairs % COUNT * row_stride, real, inputs, rows, 0, tl.cdiv(inputs, DEPTH),
        matrix, row_scales, width, PACKING, DEPTH, RAGGED,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)
    y, times = total, None
    if GATED:
        y, times = _gate_and_up(total)
    tl.store(out + pairs * outputs + features, activated(y, times, KIND), real & (features < outputs))
    if mixing is not None:
        _add_up_choices(out, mixing, row_tile, features, outputs, COUNT)


@triton.jit
def _rows_of_tile(tile: tl.tensor, outputs: tl.tensor, ROWS: tl.constexpr, GATED: tl.constexpr) -> tl.tuple:
    """The [ROWS, 1] rows to read, which repeat the last where the matrix ends, and the features that they give.

    Eight rows of a gate alternate with the eight that they multiply, so that both results land in one thread.
    """
    places = tl.arange(0, ROWS)[:, None]
    if GATED:
        rows = tl.minimum(tile * (ROWS // 2) + places // 16 * 8 + places % 8, outputs - 1) + places // 8 % 2 * outputs
        features = tile * (ROWS // 2) + tl.arange(0, ROWS // 2)[:, None]
    else:
        features = tile * ROWS + places
        rows = tl.minimum(features, outputs - 1)
    return rows.to(tl.int64), features


@triton.jit
def _gate_and_up(total: tl.tensor) -> tl.tuple:
    ROWS: tl.constexpr = total.shape[0]
    TOKENS: tl.constexpr = total.shape[1]
    gate, up = tl.split(tl.permute(tl.reshape(total, [ROWS // 16, 2, 8, TOKENS]), [0, 2, 3, 1]))
    return tl.reshape(gate, [ROWS // 2, TOKENS]), tl.reshape(up, [ROWS // 2, TOKENS])


@triton.jit
def _product(
    x: tl.tensor, real: tl.tensor, inputs: tl.tensor, rows: tl.tensor, first_step: tl.tensor, end_step: tl.tensor,
    matrix: tl.tuple, row_scales: tl.tensor, width: tl.tensor,
    PACKING: tl.constexpr, DEPTH: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, tokens], the transpose: tensor cores take a narrow right operand, and widen the left one in registers.

    `x` is [1, tokens] pointers. Those that are not `real` are not read.
    """
    total = tl.full([rows.shape[0], x.shape[1]], 0, tl.float32)
    steps = tl.cdiv(width, DEPTH)
    # There is always a step. Unless ptxas can see that, it waits for each of Hopper's products before the next.
    for index in range(tl.maximum(end_step - first_step, 1)):
        step = first_step + index
        if PACKING is None:
            places = tl.arange(0, DEPTH)
            left = _load_columns(matrix[0] + rows * width, None, step * DEPTH, places[None, :], inputs, RAGGED)
            right = _load_columns(x, real, step * DEPTH, places[:, None], inputs, RAGGED)
            total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
        else:
            for part in tl.static_range(DEPTH // PACKING.part):
                left = load_part(matrix, None, rows, step, steps, part, PACKING, x.dtype.element_ty)
                places = part * PACKING.part + tl.arange(0, PACKING.part)
                right = _load_columns(x, real, step * DEPTH, places[:, None], inputs, RAGGED)
                total = tl.dot(left, right, total, input_precision="ieee")
    if row_scales is not None:
        total *= tl.load(row_scales + rows)
    return total


@triton.jit
def _load_columns(
    rows: tl.tensor, real: tl.tensor, first: tl.tensor, places: tl.tensor, width: tl.tensor, RAGGED: tl.constexpr
) -> tl.tensor:
    inside = real
    if RAGGED:
        inside = first + places < width
        if real is not None:
            inside &= real
    return tl.load(rows + places + first, inside, None if inside is None else 0.0)


@triton.jit
def _add_up_choices(
    out: tl.tensor, mixing: tl.tuple, row_tile: tl.tensor, features: tl.tensor, outputs: tl.tensor, COUNT: tl.constexpr
) -> None:
    """COUNT programs write these features of `out`, one for each choice. The last to finish adds them up, in order."""
    mixed, shares, arrivals = mixing
    tl.debug_barrier()  # every thread has stored its results, before one of them says so
    if tl.atomic_add(arrivals + row_tile, 1, sem="acq_rel", scope="gpu") == COUNT - 1:
        total = tl.full(features.shape, 0, tl.float32)
        for choice in tl.static_range(COUNT):
            term = tl.load(out + choice * outputs + features, features < outputs, 0.0, cache_modifier=".cg")
            total += term.to(tl.float32) * tl.load(shares + choice).to(tl.float32)
        tl.store(mixed + features, total, features < outputs)
        tl.store(arrivals + row_tile, 0)
