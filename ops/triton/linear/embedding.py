# mypy: allow-untyped-decorators
"""Rows of a matrix, written out in the type of the activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Weight
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.linear import weights
from tercet.ops.triton.linear.unpacking import STEP, load_part
from tercet.ops.triton.tiles import ELEMENTS, cdiv


def embed(ids: Tensor | None, table: Weight, scale: float, dtype: torch.dtype) -> Tensor:
    """Without `ids`, the whole table."""
    inputs, arguments = table.in_features, weights.kernel_arguments(table)
    tokens = weights.height(table) if ids is None else len(ids)
    out = table.data.new_empty((tokens, inputs), dtype=dtype)
    order = table.order if isinstance(table, weights.QuantizedWeight) else None
    rows = 4 * ELEMENTS // weights.STEP
    _embed[cdiv(tokens, rows), cdiv(arguments["width"], weights.STEP)](
        ids, order, out, tokens, float(scale), inputs, **arguments, ROWS=rows, **options()
    )
    return out


@triton.jit(do_not_specialize=["ids", "count"])
def _embed(
    ids: tl.tensor, order: tl.tensor, out: tl.tensor, count: tl.tensor, scale: tl.tensor, inputs: tl.tensor,
    matrix: tl.tuple, row_scales: tl.tensor, width: tl.tensor, PACKING: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    tokens, step = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    rows, steps = tl.minimum(tokens, count - 1), tl.cdiv(width, STEP)
    if ids is not None:
        rows = tl.load(ids + rows).to(tl.int64)
    PART: tl.constexpr = STEP if PACKING is None else PACKING.part
    for part in tl.static_range(STEP // PART):
        features = step * STEP + part * PART + tl.arange(0, PART)[None, :]
        if PACKING is None:
            x = tl.load(matrix[0] + rows * width + features, features < width).to(tl.float32)
        else:
            x = load_part(matrix, row_scales, rows, step, steps, part, PACKING, tl.float32)
        if order is not None:
            features = tl.load(order + features, features < width, inputs)
        tl.store(out + tokens * inputs + features, x * scale, (tokens < count) & (features < inputs))
