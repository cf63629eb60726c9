# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The kernels that pass over each token's row once: norm, rope with the KV write, activation and sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.tiles import ELEMENTS, cdiv, next_power_of_2

ALPHA, LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


def _tile(width: int) -> tuple[int, int]:
    """Rows and columns that cover `width`. Narrow rows share a program."""
    columns = next_power_of_2(width)
    return max(1, ELEMENTS // columns), columns


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool, residual: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    width, heads = x.shape[-1], x.shape[1] if x.ndim == 3 else 1
    count = x.shape[0] * heads
    rows, columns = _tile(width)
    _norm[(cdiv(count, rows),)](
        x, residual, weight, bias, out, count, x.stride(0), 0 if residual is None else residual.stride(0), float(eps),
        HEADS=heads, WIDTH=width, CENTERED=centered, ROWS=rows, COLUMNS=columns,
        num_warps=min(16, max(4, columns // 512)), **options(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _norm(
    x, residual, weight, bias, out, count, x_stride, residual_stride, eps,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, CENTERED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    wait_for_inputs()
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
        HEADS=heads, KV_HEADS=kv_heads, HEAD=head_size, HALF=half, PARTS=cache.shape[1], BLOCK=cache.shape[3],
        ROWS=rows, COLUMNS=columns, **options(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["slots", "count", "kv_programs"])
def _write_kv(
    cache, slots, q, k, v, angles, count, kv_programs, q_stride, k_stride, v_stride, angle_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD: tl.constexpr, HALF: tl.constexpr, PARTS: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Rows are (token, head) pairs. The first programs store keys and values; the others rotate queries."""
    wait_for_inputs()
    program, columns = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    if program < kv_programs:
        rows = program * ROWS + tl.arange(0, ROWS)[:, None]
        tokens, heads, real = (rows // KV_HEADS).to(tl.int64), rows % KV_HEADS, rows < count * KV_HEADS
        slot = tl.load(slots + tokens, real, 0)
        stored = cache + (((slot // BLOCK).to(tl.int64) * PARTS * KV_HEADS + heads) * BLOCK + slot % BLOCK) * HEAD
        keys, inside = k + tokens * k_stride + heads * HEAD, real & (columns < HEAD)
        if PARTS == 2:
            values = tl.load(v + tokens * v_stride + heads * HEAD + columns, inside)
        if angles is not None:
            _rotate(keys, stored, angles + tokens * angle_stride, real, HALF, COLUMNS // 2)
        if 2 * HALF < HEAD:
            unrotated = inside & (columns >= 2 * HALF)
            tl.store(stored + columns, tl.load(keys + columns, unrotated), unrotated)
        if PARTS == 2:
            tl.store(stored + KV_HEADS * BLOCK * HEAD + columns, values, inside)
    elif angles is not None:
        program -= kv_programs
        _rotate_queries(q, angles, program, count, q_stride, angle_stride, HEADS, HEAD, HALF, ROWS, COLUMNS)


def rotate(q: Tensor, angles: Tensor) -> None:
    tokens, heads, head_size = q.shape
    rows, columns = _tile(head_size)
    _rotate_alone[(cdiv(tokens * heads, rows),)](
        q, angles, tokens, q.stride(0), angles.stride(0),
        HEADS=heads, HEAD=head_size, HALF=angles.shape[1] // 2, ROWS=rows, COLUMNS=columns, **options(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _rotate_alone(
    q, angles, count, q_stride, angle_stride,
    HEADS: tl.constexpr, HEAD: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    wait_for_inputs()
    _rotate_queries(q, angles, tl.program_id(0), count, q_stride, angle_stride, HEADS, HEAD, HALF, ROWS, COLUMNS)


@triton.jit
def _rotate_queries(
    q, angles, program, count, q_stride, angle_stride,
    HEADS: tl.constexpr, HEAD: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = program * ROWS + tl.arange(0, ROWS)[:, None]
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


def activate(x: Tensor, activation: Activation, times: Tensor | None) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(x.shape)
    rows, columns = _tile(min(width, ELEMENTS))
    _activate[cdiv(tokens, rows), cdiv(width, columns)](
        x, times, out, tokens, x.stride(0), 0 if times is None else times.stride(0),
        WIDTH=width, KIND=activation, ROWS=rows, COLUMNS=columns, **options(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _activate(
    x, times, out, count, x_stride, times_stride,
    WIDTH: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    wait_for_inputs()
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    gate = tl.load(x + rows * x_stride + columns, inside).to(tl.float32)
    up = None if times is None else tl.load(times + rows * times_stride + columns, inside).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, activated(gate, up, KIND), inside)


@triton.jit
def activated(x, times, KIND: tl.constexpr):
    """Limits are set with `where`, which keeps a NaN that a maximum would hide."""
    if KIND == "silu":
        x /= 1 + tl.exp(-x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), with u = sqrt(2 / pi) * (x + 0.044715 x^3)
        x /= 1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif KIND == "tanh":
        x = tanh(x)
    elif KIND == "clamped_swiglu":
        x = tl.where(x > LIMIT, LIMIT, x)
        x /= 1 + tl.exp(x * -ALPHA)
        times = tl.where(times > LIMIT, LIMIT, tl.where(times < -LIMIT, -LIMIT, times)) + 1
    else:
        tl.static_assert(KIND is None)
    return x if times is None else x * times


@triton.jit
def tanh(x):
    """Near 0 the difference would lose its precision, so there it is the series."""
    square = x * x
    return tl.where(square < 0.01, x * (1 - square * (1 / 3 - square * (2 / 15))), 1 - 2 / (1 + tl.exp(2 * x)))


def weighted_sum(x: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Without `weights`, the plain sum."""
    tokens, count, width = x.shape
    out = x.new_empty((tokens, width), dtype=dtype)
    _weighted_sum[tokens, cdiv(width, ELEMENTS // 2)](
        x, None if weights is None else weights.contiguous(), out, count, width, COLUMNS=ELEMENTS // 2, **options()
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _weighted_sum(x, weights, out, count, width, COLUMNS: tl.constexpr):
    wait_for_inputs()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full([COLUMNS], 0, tl.float32)
    for first in range(0, count, 8):
        for step in tl.static_range(8):  # unrolled, so that the loads overlap
            row, real = token * count + first + step, first + step < count
            term = tl.load(x + row * width + columns, columns < tl.where(real, width, 0), 0.0).to(tl.float32)
            total += term if weights is None else term * tl.load(weights + row, real, 0.0).to(tl.float32)
    tl.store(out + token * width + columns, total, columns < width)
