# mypy: allow-untyped-decorators
"""A *part* is what some of a query's keys give it: the highest score, the sum of exp2(score - highest), and the values
weighted likewise. They are called its top, its mass and its total. A part without keys changes no bit in a merge.
"""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row without keys never computes inf - inf
TRAILER = tl.constexpr(16)  # a stored part is its total, and then so many floats that begin with its top and its mass


@triton.jit
def no_part(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    return tl.full([ROWS], NO_SCORE, tl.float32), tl.full([ROWS], 0, tl.float32), tl.full([ROWS, WIDTH], 0, tl.float32)


@triton.jit
def merge(
    top: tl.tensor, mass: tl.tensor, total: tl.tensor, part_top: tl.tensor, part_mass: tl.tensor, part: tl.tensor
) -> tl.tuple:
    new_top = tl.maximum(top, part_top)
    fade, part_fade = tl.exp2(top - new_top), tl.exp2(part_top - new_top)
    return new_top, mass * fade + part_mass * part_fade, total * fade[:, None] + part * part_fade[:, None]


@triton.jit
def mean(
    top: tl.tensor, mass: tl.tensor, total: tl.tensor, sink_scores: tl.tensor, value_scale: tl.tensor
) -> tl.tensor:
    """The result of attention, from the part that has all of a row's keys."""
    if sink_scores is not None:
        mass += tl.exp2(sink_scores * LOG2_E - top)  # which is inf without keys, and so gives zeros
    return total * (value_scale / tl.where(mass == 0, 1.0, mass))[:, None]


@triton.jit
def store_part(
    parts: tl.tensor, places: tl.tensor, real: tl.tensor, top: tl.tensor, mass: tl.tensor, total: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    stored = parts + places.to(tl.int64) * (WIDTH + TRAILER)
    tl.store(stored[:, None] + tl.arange(0, WIDTH)[None, :], total, real[:, None])
    tl.store(stored + WIDTH, top, real)
    tl.store(stored + WIDTH + 1, mass, real)


@triton.jit
def load_part(parts: tl.tensor, places: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    stored = parts + places.to(tl.int64) * (WIDTH + TRAILER)
    total = tl.load(stored[:, None] + tl.arange(0, WIDTH)[None, :], real[:, None], 0.0)
    return tl.load(stored + WIDTH, real, NO_SCORE), tl.load(stored + WIDTH + 1, real, 0.0), total


@triton.jit
def merge_stored(
    parts: tl.tensor, places: tl.tensor, stride: tl.tensor, count: tl.tensor, real: tl.tensor,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, TOGETHER: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Merge `count` parts for each row, left to right. So many are loaded TOGETHER, so that their waits overlap."""
    top, mass, total = no_part(ROWS, WIDTH)
    counts = tl.where(real, count, 0)
    for first in range(0, count, TOGETHER):
        for step in tl.static_range(TOGETHER):
            number = first + step
            part_top, part_mass, part = load_part(parts, places + number * stride, counts > number, WIDTH)
            top, mass, total = merge(top, mass, total, part_top, part_mass, part)
    return top, mass, total
