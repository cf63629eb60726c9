# mypy: allow-untyped-decorators
"""Sums over a token's rows: those of its experts, or the parts of a split product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.tiles import ELEMENTS, cdiv


def weighted_sum(
    x: Tensor, weights: Tensor | None, dtype: torch.dtype, only: tuple[Tensor, range] | None = None
) -> Tensor:
    """Without `weights`, the plain sum. `only` is each row's expert, and the experts whose rows are read."""
    experts, held = only or (None, range(0))
    tokens, count, width = x.shape
    out = x.new_empty((tokens, width), dtype=dtype)
    _weighted_sum[tokens, cdiv(width, ELEMENTS // 2)](
        x, None if weights is None else weights.contiguous(), experts, out, count, width,
        FIRST=held.start, END=held.stop, COLUMNS=ELEMENTS // 2, **options(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _weighted_sum(
    x: tl.tensor, weights: tl.tensor, experts: tl.tensor, out: tl.tensor, count: tl.tensor, width: tl.tensor,
    FIRST: tl.constexpr, END: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full([COLUMNS], 0, tl.float32)
    for first in range(0, count, 8):
        for step in tl.static_range(8):  # unrolled, so that the loads overlap
            row, real = token * count + first + step, first + step < count
            if experts is not None:
                expert = tl.load(experts + row, real, -1)
                real = (expert >= FIRST) & (expert < END)
            term = tl.load(x + row * width + columns, columns < tl.where(real, width, 0), 0.0).to(tl.float32)
            total += term if weights is None else term * tl.load(weights + row, real, 0.0).to(tl.float32)
    tl.store(out + token * width + columns, total, columns < width)
