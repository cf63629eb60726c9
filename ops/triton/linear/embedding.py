# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Rows of a matrix, written out in the type of the activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Weight
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.linear.weights import STEP, QuantizedWeight, kernel_arguments, load_tile
from tercet.ops.triton.tiles import ELEMENTS, cdiv


def embed(ids: Tensor | None, table: Weight, scale: float, dtype: torch.dtype) -> Tensor:
    """Without `ids`, the whole table."""
    inputs, arguments = table.in_features, kernel_arguments(table)
    tokens = arguments["height"] if ids is None else ids.shape[0]
    out = table.data.new_empty((tokens, inputs), dtype=dtype)
    order = table.order if isinstance(table, QuantizedWeight) else None
    rows = 4 * ELEMENTS // STEP
    _embed[cdiv(tokens, rows), cdiv(arguments["width"], STEP)](
        ids, order, out, tokens, float(scale), inputs, **arguments, ROWS=rows, **options()
    )
    return out


@triton.jit(do_not_specialize=["ids", "count"])
def _embed(
    ids, order, out, count, scale, inputs, data, high, scales, zeros, offsets, subscales, submins, height, width,
    ENCODING: tl.constexpr, ZERO: tl.constexpr, STRIDE: tl.constexpr, GROUP: tl.constexpr, SUBGROUP: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    wait_for_inputs()
    tokens, start = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * 64
    chosen = tokens if ids is None else tl.load(ids + tokens, tokens < count, 0).to(tl.int64)
    x = load_tile(
        data, high, scales, zeros, offsets, subscales, submins, chosen, tokens < count, start, height, width,
        ENCODING, ZERO, STRIDE, GROUP, SUBGROUP, 64,
    )  # fmt: skip
    features = start + tl.arange(0, 64)[None, :]
    if order is not None:
        features = tl.load(order + features, features < width, inputs)
    tl.store(out + tokens * inputs + features, x.to(tl.float32) * scale, (tokens < count) & (features < inputs))
