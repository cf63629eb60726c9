# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The kernels that pass over each token's row once: embedding, norm, rope with the KV write, and activation.

Multiplies and adds are not fused, as the compiler could fuse them differently from one row of a tile to the next.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Activation, Weight
from tercet.ops.triton.linear.weights import STEP, QuantizedWeight, kernel_arguments, load_tile
from tercet.ops.triton.tiles import ELEMENTS, cdiv, next_power_of_2


def _tile(width: int) -> tuple[int, int]:
    """Rows and columns that cover `width`. Narrow rows share a program."""
    columns = next_power_of_2(width)
    return max(1, ELEMENTS // columns), columns


def embed(ids: Tensor, table: Weight, scale: float, dtype: torch.dtype) -> Tensor:
    tokens, inputs, arguments = ids.shape[0], table.in_features, kernel_arguments(table)
    out = table.data.new_empty((tokens, inputs), dtype=dtype)
    order = table.order if isinstance(table, QuantizedWeight) else None
    rows = ELEMENTS // STEP
    _embed[cdiv(tokens, rows), cdiv(arguments["width"], STEP)](
        ids, order, out, tokens, float(scale), inputs, **arguments, ROWS=rows, enable_fp_fusion=False
    )
    return out


@triton.jit(do_not_specialize=["ids", "count"])
def _embed(
    ids, order, out, count, scale, inputs, data, high, scales, zeros, offsets, subscales, submins, height, width,
    ENCODING: tl.constexpr, ZERO: tl.constexpr, STRIDE: tl.constexpr, GROUP: tl.constexpr, SUBGROUP: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    tokens, start = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * 64
    chosen = tl.load(ids + tokens, tokens < count, 0).to(tl.int64)
    x = load_tile(
        data, high, scales, zeros, offsets, subscales, submins, chosen, tokens < count, start, height, width,
        ENCODING, ZERO, STRIDE, GROUP, SUBGROUP,
    )  # fmt: skip
    features = start + tl.arange(0, 64)[None, :]
    if order is not None:
        features = tl.load(order + features, features < width, inputs)
    tl.store(out + tokens * inputs + features, x.to(tl.float32) * scale, (tokens < count) & (features < inputs))


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool, residual: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    width, heads = x.shape[-1], x.shape[1] if x.ndim == 3 else 1
    count = x.shape[0] * heads
    rows, columns = _tile(width)
    _norm[(cdiv(count, rows),)](
        x, residual, weight, bias, out, count, x.stride(0), 0 if residual is None else residual.stride(0), float(eps),
        HEADS=heads, WIDTH=width, CENTERED=centered, ROWS=rows, COLUMNS=columns,
        num_warps=min(16, max(4, columns // 512)), enable_fp_fusion=False,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _norm(
    x, residual, weight, bias, out, count, x_stride, residual_stride, eps,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, CENTERED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    tokens, offsets = rows // HEADS, rows % HEADS * WIDTH + columns
    y = tl.load(x + tokens * x_stride + offsets, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + columns, columns < WIDTH, 0.0)
    if residual is not None:
        residual += tokens * residual_stride + offsets
        summed = (y + tl.load(residual, inside, 0.0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.store(residual, summed, inside)
        y = summed.to(tl.float32)
    if CENTERED:
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / WIDTH, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y, 1)[:, None] / WIDTH + eps) * gain
    if bias is not None:
        y += tl.load(bias + columns, columns < WIDTH, 0.0)
    tl.store(out + rows * WIDTH + columns, y, inside)


def write_kv(cache: Tensor, slots: Tensor, k: Tensor, v: Tensor, rope: tuple[Tensor, Tensor] | None) -> None:
    tokens, kv_heads, head_size = k.shape
    q, angles = rope or (None, None)
    heads, q_stride = (0, 0) if q is None else (q.shape[1], q.stride(0))
    half, angle_stride = (0, 0) if angles is None else (angles.shape[1] // 2, angles.stride(0))
    rows, columns = _tile(head_size)
    kv_programs = cdiv(tokens * kv_heads, rows)
    _write_kv[(kv_programs + cdiv(tokens * heads, rows),)](
        cache, slots, q, k, v, angles, tokens, kv_programs, q_stride, k.stride(0), v.stride(0), angle_stride,
        HEADS=heads, KV_HEADS=kv_heads, HEAD=head_size, HALF=half, BLOCK=cache.shape[3],
        ROWS=rows, COLUMNS=columns, enable_fp_fusion=False,
    )  # fmt: skip


@triton.jit(do_not_specialize=["slots", "count", "kv_programs"])
def _write_kv(
    cache, slots, q, k, v, angles, count, kv_programs, q_stride, k_stride, v_stride, angle_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Rows are (token, head) pairs. The first programs store keys and values; the others rotate queries."""
    program, columns = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    if program < kv_programs:
        rows = program * ROWS + tl.arange(0, ROWS)[:, None]
        tokens, heads, real = (rows // KV_HEADS).to(tl.int64), rows % KV_HEADS, rows < count * KV_HEADS
        slot = tl.load(slots + tokens, real, 0)
        stored = cache + (((slot // BLOCK).to(tl.int64) * 2 * KV_HEADS + heads) * BLOCK + slot % BLOCK) * HEAD
        keys, inside = k + tokens * k_stride + heads * HEAD, real & (columns < HEAD)
        values = tl.load(v + tokens * v_stride + heads * HEAD + columns, inside)
        if angles is not None:
            _rotate(keys, stored, angles + tokens * angle_stride, real, HALF, COLUMNS // 2)
        if 2 * HALF < HEAD:
            unrotated = inside & (columns >= 2 * HALF)
            tl.store(stored + columns, tl.load(keys + columns, unrotated), unrotated)
        tl.store(stored + KV_HEADS * BLOCK * HEAD + columns, values, inside)
    elif angles is not None:
        rows = (program - kv_programs) * ROWS + tl.arange(0, ROWS)[:, None]
        tokens = (rows // HEADS).to(tl.int64)
        queries = q + tokens * q_stride + rows % HEADS * HEAD
        _rotate(queries, queries, angles + tokens * angle_stride, rows < count * HEADS, HALF, COLUMNS // 2)


@triton.jit
def _rotate(source, target, angles, real, HALF: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = real & (columns < HALF)
    cos, sin = tl.load(angles + columns, inside), tl.load(angles + HALF + columns, inside)
    first = tl.load(source + columns, inside).to(tl.float32)
    second = tl.load(source + HALF + columns, inside).to(tl.float32)
    tl.store(target + columns, first * cos - second * sin, inside)
    tl.store(target + HALF + columns, second * cos + first * sin, inside)


def activate(y: Tensor, activation: Activation, gated: bool) -> Tensor:
    """`y` is contiguous; if `gated`, each row is the gates followed by what they multiply."""
    tokens, width = y.shape[0], y.shape[1] // 2 if gated else y.shape[1]
    out = y.new_empty((tokens, width))
    rows, columns = _tile(min(width, ELEMENTS))
    _activate[cdiv(tokens, rows), cdiv(width, columns)](
        y, out, tokens, WIDTH=width, KIND=activation, GATED=gated, ROWS=rows, COLUMNS=columns, enable_fp_fusion=False
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _activate(
    y, out, count,
    WIDTH: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    y += rows * (2 * WIDTH if GATED else WIDTH) + columns
    x = tl.load(y, inside).to(tl.float32)
    if KIND == "silu":
        x /= 1 + tl.exp(-x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), with u = sqrt(2 / pi) * (x + 0.044715 x^3)
        x /= 1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(KIND == "relu")
        x = tl.where(x < 0, 0.0, x)  # keeps a NaN, which a maximum would hide
    if GATED:
        x *= tl.load(y + WIDTH, inside).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, x, inside)
