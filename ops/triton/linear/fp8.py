# mypy: allow-untyped-decorators
"""The products of FP8 weights with inputs that are rounded to FP8 too, which tensor cores take at twice the rate.

torch's products take the matrices that they can. The kernel here takes the others, and experts.
"""

import logging
from functools import cache
from typing import Literal

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from msgspec.structs import asdict, replace
from torch import Tensor

from tercet.ops.interface import FP8_BLOCK, Routes, Scaled, Values, Weight
from tercet.ops.quantization import round_to_fp8
from tercet.ops.triton import tiles
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.linear.routing import SortedRoutes, find_members
from tercet.ops.triton.linear.weights import QuantizedWeight, StackedWeight
from tercet.ops.triton.scales import BLOCK, RoundedInputs
from tercet.ops.triton.tiles import Card, cdiv, next_power_of_2

log = logging.getLogger(__name__)

# What scales torch's product applies: none, those of rows and tokens, or those of blocks.
Recipe = Literal["bare", "rows", "blocks"]
TRIAL_TOLERANCE = 0.01  # a few roundings of bfloat16


class FP8Weight(QuantizedWeight, frozen=True, kw_only=True):
    """The product with weights alone reads the same `data`."""

    scales: Tensor  # [groups, rows / scale_rows] float32; for whole blocks, column-major with the groups in fours
    scale_rows: int  # the neighbouring rows that share a scale
    input_group: int
    recipes: tuple[Recipe, ...]  # of torch's products that take this weight

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.scales.nbytes

    @property
    def codes(self) -> Tensor:
        return self.data.view(torch.float8_e4m3fn)


def prepare(
    weight: QuantizedWeight, card: Card, dtype: torch.dtype, *, may_round: bool, stacked: bool
) -> QuantizedWeight:
    """An `FP8Weight`, if its makers declared FP8 inputs, and its scales are those of whole rows or of blocks."""
    stored, weight = weight.fp8_scales, replace(weight, fp8_scales=None)
    if stored is None or not may_round or weight.order is not None:
        return weight
    groups, rows, inputs = len(stored), weight.rows, weight.in_features
    if weight.data.shape[1] != inputs + -inputs % FP8_BLOCK or (groups > 1 and weight.columns != groups * FP8_BLOCK):
        return weight
    scales, scale_rows = stored.float(), 1
    candidates: list[Recipe] = []
    if groups == 1 and rows % 16 == 0:
        candidates = ["bare", "rows"] if card.hopper and dtype == torch.bfloat16 else ["bare"]
    elif groups > 1 and rows % FP8_BLOCK == 0:
        corners = scales[:, ::FP8_BLOCK]
        if torch.equal(corners.repeat_interleave(FP8_BLOCK, 1), scales):
            scales, scale_rows, candidates = _block_scales(corners), FP8_BLOCK, ["blocks"]
    if stacked:
        candidates = []
    recipes = tuple(recipe for recipe in candidates if torch_product_works(recipe, scales.device, dtype))
    group = inputs if groups == 1 else FP8_BLOCK
    return FP8Weight(**asdict(weight), scales=scales, scale_rows=scale_rows, input_group=group, recipes=recipes)


def _block_scales(scales: Tensor) -> Tensor:
    """[groups, blocks of rows], as cuBLAS wants them."""
    return F.pad(scales.T, (0, -len(scales) % 4)).contiguous().T


def input_group(weight: Weight, tokens: int) -> int | None:
    """As in `Ops`. One token only waits for the weights, and reads them directly."""
    matrix = weight.stacked if isinstance(weight, StackedWeight) else weight
    if not isinstance(matrix, FP8Weight) or tokens <= 1:
        return None
    if matrix is weight and not matrix.recipes and tokens < tiles.FP8_MATMUL_TOKENS:
        return None
    return matrix.input_group


def product(x: RoundedInputs, weight: FP8Weight, dtype: torch.dtype) -> Values:
    """With row scales, torch has one large tile whatever the batch. So few tokens leave them to the next kernel."""
    tokens, recipes = len(x), weight.recipes
    if "blocks" in recipes:
        y = _torch_product("blocks", x.codes, x.scales, weight.codes, weight.scales, dtype)[:tokens]
    elif "rows" in recipes and tokens >= tiles.FP8_ROW_PRODUCT_TOKENS:
        y = _torch_product("rows", x.codes, x.scales, weight.codes, weight.scales, dtype)[:tokens]
    elif "bare" in recipes:
        sums = _torch_product("bare", x.codes, x.scales, weight.codes, weight.scales, dtype)[:tokens]
        return Scaled(sums, x.token_scales, weight.scales[0], weight.bias)
    else:
        return _matmul(x, weight, 1, None, dtype)
    return y if weight.bias is None else y.add_(weight.bias)


def _torch_product(
    recipe: Recipe, x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """`x_scales` is [groups, tokens]. Bare sums are in bfloat16, as they would overflow float16."""
    kinds = F.ScalingType
    if recipe == "bare":
        one = _one(x.device)
        return F.scaled_mm(x, weight.T, one, kinds.TensorWise, one, kinds.TensorWise, output_dtype=torch.bfloat16)
    if recipe == "rows":
        return F.scaled_mm(
            x, weight.T, x_scales.view(-1, 1), kinds.RowWise, weight_scales.view(1, -1), kinds.RowWise,
            output_dtype=dtype, use_fast_accum=True,
        )  # fmt: skip
    return F.scaled_mm(
        x, weight.T, x_scales.T, kinds.BlockWise1x128, weight_scales, kinds.BlockWise128x128, output_dtype=dtype
    )


@cache
def _one(device: torch.device) -> Tensor:
    """The trial makes it, so it is never in the memory of a captured graph."""
    return torch.ones((), dtype=torch.float32, device=device)


@cache
def torch_product_works(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> bool:
    """A trial, because it depends on the card, on torch's build and on the version of cuBLAS."""
    generator = torch.Generator().manual_seed(0)
    tokens, rows, groups = 4, 2 * FP8_BLOCK, 5
    inputs = groups * FP8_BLOCK
    x, weight = (round_to_fp8(torch.randn(count, inputs, generator=generator), inputs)[0] for count in (tokens, rows))
    x_scales, scales = torch.ones(1, tokens), torch.ones(1, rows)
    if recipe != "bare":
        shapes = [(1, tokens), (1, rows)] if recipe == "rows" else [(groups, tokens), (groups, 2)]
        x_scales, scales = (torch.rand(shape, generator=generator) / 100 for shape in shapes)

    def plain(codes: Tensor, scales: Tensor) -> Tensor:
        each = scales.T.repeat_interleave(len(codes) // scales.shape[1], 0)
        return codes.float() * each.repeat_interleave(inputs // len(scales), 1)

    expected = plain(x, x_scales) @ plain(weight, scales).T
    if recipe == "blocks":
        scales = _block_scales(scales)
    try:
        result = _torch_product(recipe, x.to(device), x_scales.to(device), weight.to(device), scales.to(device), dtype)
        if (result.cpu().float() - expected).norm() < TRIAL_TOLERANCE * expected.norm():
            return True
        cause = "its result is wrong"
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
    log.info("torch's FP8 product (%s) is not used, and another takes its place: %s", recipe, cause)
    return False


def grouped_product(x: RoundedInputs, weight: StackedWeight, routes: Routes, dtype: torch.dtype) -> Tensor:
    """A row for each choice of each token, before any activation. `x` has such rows too, or one for each token."""
    assert isinstance(weight.stacked, FP8Weight) and isinstance(routes, SortedRoutes)
    return _matmul(x, weight.stacked, weight.groups, routes, dtype)


def _matmul(
    x: RoundedInputs, weight: FP8Weight, experts: int, routes: SortedRoutes | None, dtype: torch.dtype
) -> Tensor:
    """With every scale and the bias. The experts' matrices lie one below another."""
    tokens, count = (len(x), 1) if routes is None else routes.experts.shape
    pairs, outputs = tokens * count, weight.rows // experts
    tile = tiles.fp8_tile(min(tokens, cdiv(2 * pairs, experts)))
    token_tiles = cdiv(tokens, tile.columns) if routes is None else min(pairs, pairs // tile.columns + experts)
    out = torch.empty(pairs, outputs, dtype=dtype, device=x.codes.device)
    members, sizes = (None, None) if routes is None else (routes.members, routes.sizes)
    neighbours = min(token_tiles, tiles.MATMUL_NEIGHBOURS)
    _fp8_matmul[neighbours, cdiv(outputs, tile.rows), cdiv(token_tiles, tiles.MATMUL_NEIGHBOURS)](
        x.codes, x.scales, weight.codes, weight.scales, weight.bias, out, members, sizes,
        tokens, x.scales.stride(0), x.codes.shape[1], outputs, experts, *weight.scales.stride(),
        IN_BLOCKS=x.in_blocks, SCALE_ROWS=weight.scale_rows, PAIRS_PER_ROW=1 if len(x) == pairs else count,
        EXPERTS=next_power_of_2(experts), ROWS=tile.rows, TOKENS=tile.columns, STAGES=tile.stages,
        num_warps=tile.warps, **options(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens", "x_scale_stride"])
def _fp8_matmul(
    x: tl.tensor, x_scales: tl.tensor, data: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    members: tl.tensor, sizes: tl.tensor, tokens: tl.tensor, x_scale_stride: tl.tensor, width: tl.tensor,
    outputs: tl.tensor, experts: tl.tensor, group_stride: tl.tensor, row_stride: tl.tensor,
    IN_BLOCKS: tl.constexpr, SCALE_ROWS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some rows of one matrix, and TOKENS of the pairs that use it: token * count + choice."""
    wait_for_inputs()
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if members is None:
        pairs = tile * TOKENS + tl.arange(0, TOKENS)
        real, expert = pairs < tokens, (tile * TOKENS >= tokens).to(tl.int32)
    else:
        expert, pairs, real = find_members(members, sizes, tokens, experts, tile, EXPERTS, TOKENS)
    if expert >= experts:
        return
    # What lies past an edge reads some other row, and is not stored. So no load needs a mask.
    own_rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    rows = expert.to(tl.int64) * outputs + tl.minimum(own_rows, outputs - 1)
    sources = (tl.where(real, pairs, 0) // PAIRS_PER_ROW).to(tl.int64)
    depth = tl.arange(0, BLOCK)
    left, right = data + rows[:, None] * width + depth[None, :], x + sources[None, :] * width + depth[:, None]
    row_scales, token_scales = scales + rows // SCALE_ROWS * row_stride, x_scales + sources
    total = tl.full([ROWS, TOKENS], 0, tl.float32)  # the transpose, as tensor cores take a narrow right operand
    for step in tl.range(0, width // BLOCK, num_stages=STAGES):
        # Hopper's FP8 sums keep fewer bits than float32, so each block's is added to the total apart.
        if IN_BLOCKS:
            part = tl.dot(tl.load(left + step * BLOCK), tl.load(right + step * BLOCK))
            part *= tl.load(row_scales + step * group_stride)[:, None]
            total = tl.fma(part, tl.load(token_scales + step * x_scale_stride)[None, :], total)
        else:
            weights, inputs = tl.load(left + step * BLOCK), tl.load(right + step * BLOCK)
            total = tl.dot(weights, inputs, total, max_num_imprecise_acc=BLOCK)
    if not IN_BLOCKS:
        total = total * tl.load(row_scales)[:, None] * tl.load(token_scales)[None, :]
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)[:, None]
    places = pairs.to(tl.int64)[None, :] * outputs + own_rows[:, None]
    tl.store(out + places, total, real[None, :] & (own_rows < outputs)[:, None])
