# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The matmul for what cuBLAS cannot do: quantised weights, experts, and sums in an order that ignores the batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Weight
from tercet.ops.triton import tiles
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.linear.routing import SortedRoutes, find_members
from tercet.ops.triton.linear.weights import STEP, QuantizedWeight, kernel_arguments, load_tile
from tercet.ops.triton.rowwise import weighted_sum
from tercet.ops.triton.tiles import Card, cdiv, next_power_of_2


def matmul(x: Tensor, weight: Weight, card: Card, *, deterministic: bool) -> Tensor:
    """x @ weight.T + bias, for `x` in the order of the columns.

    When `deterministic`, one program sums each result, from first to last. Otherwise a product that would leave
    processors idle is split along its inputs.
    """
    (tokens, inputs), arguments = x.shape, kernel_arguments(weight)
    outputs = arguments["height"]
    tile = _tile(card, x, weight, tokens, outputs)
    token_tiles, row_tiles = cdiv(tokens, tile.columns), cdiv(outputs, tile.rows)
    splits = card.processors * tiles.MATMUL_PROGRAMS_PER_PROCESSOR // max(token_tiles * row_tiles, 1)
    splits = 1 if deterministic or token_tiles > 1 else max(1, min(splits, inputs // tiles.MIN_SPLIT_INPUTS))
    out = x.new_empty((tokens, splits, outputs), dtype=torch.float32) if splits > 1 else x.new_empty((tokens, outputs))
    neighbours = min(token_tiles, tiles.MATMUL_NEIGHBOURS)
    _matmul[neighbours, row_tiles, cdiv(token_tiles, tiles.MATMUL_NEIGHBOURS) * splits](
        x, weight.bias, out, tokens, x.stride(0), inputs, cdiv(inputs, splits * tile.depth) * tile.depth, splits,
        **arguments, ROWS=tile.rows, TOKENS=tile.columns, DEPTH=tile.depth,
        num_warps=tile.warps, num_stages=tile.stages, **options(),
    )  # fmt: skip
    return weighted_sum(out, None, x.dtype) if splits > 1 else out


def grouped_matmul(x: Tensor, stacked: Weight, groups: int, routes: SortedRoutes | None, card: Card) -> Tensor:
    """[tokens, count, inputs] -> [tokens, count, outputs], where `stacked` has one matrix below another."""
    (tokens, count, inputs), arguments = x.shape, kernel_arguments(stacked)
    outputs, pairs = arguments["height"] // groups, tokens * count
    tile = _tile(card, x, stacked, min(tokens, cdiv(2 * pairs, groups)), outputs * min(groups, pairs))
    token_tiles = min(pairs, pairs // tile.columns + groups) if routes else groups * cdiv(tokens, tile.columns)
    out, row_tiles = x.new_empty((tokens, count, outputs)), cdiv(outputs, tile.rows)
    _grouped_matmul[(token_tiles * row_tiles,)](
        x, stacked.bias, out, routes and routes.members, routes and routes.sizes, tokens, x.stride(0), x.stride(1),
        inputs, outputs, groups, **arguments, COUNT=count, GROUPS=next_power_of_2(groups), ROWS=tile.rows,
        TOKENS=tile.columns, DEPTH=tile.depth, num_warps=tile.warps, num_stages=tile.stages, **options(),
    )  # fmt: skip
    return out


def _tile(card: Card, x: Tensor, weight: Weight, tokens: int, outputs: int) -> tiles.Tile:
    tile = tiles.matmul_tile(card, x.dtype, tokens, outputs)
    return tile._replace(depth=STEP) if isinstance(weight, QuantizedWeight) else tile


@triton.jit(do_not_specialize=["count", "splits"])
def _matmul(
    x, bias, out, count, x_stride, inputs, split_inputs, splits,
    data, high, scales, zeros, offsets, subscales, submins, height, width,
    ENCODING: tl.constexpr, ZERO: tl.constexpr, STRIDE: tl.constexpr, GROUP: tl.constexpr, SUBGROUP: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    wait_for_inputs()
    split = tl.program_id(2) % splits
    first_token = (tl.program_id(2) // splits * tl.num_programs(0) + tl.program_id(0)) * TOKENS
    if first_token >= count:
        return
    tokens = (first_token + tl.arange(0, TOKENS)).to(tl.int64)[None, :]
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    total = _product(
        x + tokens * x_stride, tokens < count, rows, rows < height, split * split_inputs,
        tl.minimum((split + 1) * split_inputs, inputs), inputs,
        data, high, scales, zeros, offsets, subscales, submins, height, width,
        ENCODING, ZERO, STRIDE, GROUP, SUBGROUP, DEPTH,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + rows, rows < tl.where(split == 0, height, 0), 0.0).to(tl.float32)
    tl.store(out + (tokens * splits + split) * height + rows, total, (tokens < count) & (rows < height))


@triton.jit(do_not_specialize=["count"])
def _grouped_matmul(
    x, bias, out, members, sizes, count, token_stride, row_stride, inputs, outputs, groups,
    data, high, scales, zeros, offsets, subscales, submins, height, width,
    ENCODING: tl.constexpr, ZERO: tl.constexpr, STRIDE: tl.constexpr, GROUP: tl.constexpr, SUBGROUP: tl.constexpr,
    COUNT: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program takes some rows of one matrix, and TOKENS of the pairs that use it: token * COUNT + choice."""
    wait_for_inputs()
    row_tiles = tl.cdiv(outputs, ROWS)
    tile = tl.program_id(0) // row_tiles
    if members is None:
        group, tokens = tile // tl.cdiv(count, TOKENS), tile % tl.cdiv(count, TOKENS) * TOKENS + tl.arange(0, TOKENS)
        pairs, real = tokens * COUNT + group, tokens < count
    else:
        group, pairs, real = find_members(members, sizes, count, groups, tile, GROUPS, TOKENS)
    if group >= groups:
        return
    pairs, real = pairs.to(tl.int64)[None, :], real[None, :]
    own_rows = (tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS))[:, None]
    rows = group.to(tl.int64) * outputs + own_rows
    total = _product(
        x + pairs // COUNT * token_stride + pairs % COUNT * row_stride, real, rows, own_rows < outputs, 0, inputs,
        inputs, data, high, scales, zeros, offsets, subscales, submins, height, width,
        ENCODING, ZERO, STRIDE, GROUP, SUBGROUP, DEPTH,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + rows, own_rows < outputs, 0.0).to(tl.float32)
    tl.store(out + pairs * outputs + own_rows, total, real & (own_rows < outputs))


@triton.jit
def _product(
    x, real_tokens, rows, real_rows, begin, end, inputs,
    data, high, scales, zeros, offsets, subscales, submins, height, width,
    ENCODING: tl.constexpr, ZERO: tl.constexpr, STRIDE: tl.constexpr, GROUP: tl.constexpr, SUBGROUP: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    """[rows, tokens], the transpose: tensor cores take a narrow right operand, and widen the left one in registers."""
    total = tl.full([rows.shape[0], x.shape[1]], 0, tl.float32)
    for step in range(begin // DEPTH, tl.cdiv(end, DEPTH)):
        features = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        right = tl.load(x + features, real_tokens & (features < inputs), 0.0)
        left = load_tile(
            data, high, scales, zeros, offsets, subscales, submins, rows, real_rows, step * DEPTH, height, width,
            ENCODING, ZERO, STRIDE, GROUP, SUBGROUP, DEPTH,
        )  # fmt: skip
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    return total
