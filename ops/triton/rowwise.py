# mypy: allow-untyped-decorators
"""The kernels that pass over each token's row once: norm, rope with the KV write, activation and sums.

They also stand on both sides of a product in FP8. They apply the scales that it left, and round its inputs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Scaled, Values
from tercet.ops.kv_types import KVScales
from tercet.ops.triton import float8
from tercet.ops.triton.float8 import to_stored
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.scales import RoundedInputs, apply_scales, load_token_scales, scale_arguments, store_rounded
from tercet.ops.triton.tiles import ELEMENTS, cdiv, next_power_of_2

ALPHA, LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


def _tile(width: int) -> tuple[int, int]:
    """Rows and columns that cover `width`. Narrow rows share a program."""
    columns = next_power_of_2(width)
    return max(1, ELEMENTS // columns), columns


def _warps(columns: int) -> int:
    return min(16, max(4, columns // 512))


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool, residual: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    norm_into(out, None, x, weight, bias, eps, centered, residual)
    return out


def norm_into(
    out: Tensor | None,
    rounded: RoundedInputs | None,
    x: Values,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    residual: Tensor | None,
) -> None:
    """Writes the result as it is, or rounded, or both. A scaled `x` is the result of a product."""
    values, *scales = scale_arguments(x)
    assert values is not None
    width, heads = values.shape[-1], values.shape[1] if values.ndim == 3 else 1
    count = len(values) * heads
    rows, columns = _tile(width if rounded is None else rounded.codes.shape[1])
    _norm[(cdiv(count, rows),)](
        values, *scales, residual, weight, bias, out, count, values.stride(0),
        0 if residual is None else residual.stride(0), float(eps), **RoundedInputs.arguments(rounded),
        HEADS=heads, WIDTH=width, CENTERED=centered, ROWS=rows, COLUMNS=columns, num_warps=_warps(columns), **options(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "scale_stride"])
def _norm(
    x: tl.tensor, token_scales: tl.tensor, column_scales: tl.tensor, x_bias: tl.tensor, residual: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, out: tl.tensor, count: tl.tensor, x_stride: tl.tensor,
    residual_stride: tl.tensor, eps: tl.tensor, codes: tl.tensor, scales: tl.tensor, scale_stride: tl.tensor,
    PADDED: tl.constexpr, IN_BLOCKS: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, CENTERED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    tokens, offsets = rows // HEADS, rows % HEADS * WIDTH + columns
    y = tl.load(x + tokens * x_stride + offsets, inside, 0.0).to(tl.float32)
    token_scale = load_token_scales(token_scales, tokens, rows < count)
    y = apply_scales(y, token_scale, column_scales, x_bias, columns, columns < WIDTH)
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
    if out is not None:
        tl.store(out + rows * WIDTH + columns, y, inside)
    if codes is not None:
        store_rounded(tl.where(inside, y, 0.0), codes, scales, scale_stride, rows, rows < count, 0, PADDED, IN_BLOCKS)


def write_kv(
    cache: Tensor, slots: Tensor, k: Tensor, v: Tensor, rope: tuple[Tensor, Tensor] | None, scales: KVScales
) -> None:
    q, angles = rope or (None, None)
    _launch_write_kv(cache, slots, q, k, v, angles, None, None, scales)


def write_projection(
    cache: Tensor, slots: Tensor, qkv: Scaled, angles: Tensor | None, scales: KVScales, dtype: torch.dtype
) -> Tensor:
    """For the result of a product that has left its scales."""
    kv_heads, heads = cache.shape[2], qkv.values.unflatten(1, (-1, cache.shape[4]))
    q, k, v = heads.split_with_sizes([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    q_out = torch.empty(q.shape, dtype=dtype, device=q.device)
    _launch_write_kv(cache, slots, q, k, v, angles, qkv, q_out, scales)
    return q_out


def _launch_write_kv(
    cache: Tensor,
    slots: Tensor,
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    angles: Tensor | None,
    qkv: Scaled | None,
    q_out: Tensor | None,
    scales: KVScales,
) -> None:
    tokens, kv_heads, head_size = k.shape
    heads, q_stride = (0, 0) if q is None else (q.shape[1], q.stride(0))
    half, angle_stride = (0, 0) if angles is None else (angles.shape[1] // 2, angles.stride(0))
    rows, columns = _tile(head_size)
    kv_programs = cdiv(tokens * kv_heads, rows)
    _write_kv[(kv_programs + cdiv(tokens * heads, rows),)](
        float8.for_kernel(cache), slots, q, k, v, *scale_arguments(qkv)[1:], q_out, angles, tokens, kv_programs,
        q_stride, k.stride(0), v.stride(0), angle_stride, 1 / scales.keys, 1 / scales.values,
        HEADS=heads, KV_HEADS=kv_heads, HEAD=head_size, HALF=half, PARTS=cache.shape[1], BLOCK=cache.shape[3],
        FLOAT8=float8.NAMES.get(cache.dtype), ROWS=rows, COLUMNS=columns, **options(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["slots", "count", "kv_programs"])
def _write_kv(
    cache: tl.tensor, slots: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, token_scales: tl.tensor,
    column_scales: tl.tensor, bias: tl.tensor, q_out: tl.tensor, angles: tl.tensor, count: tl.tensor,
    kv_programs: tl.tensor, q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, angle_stride: tl.tensor,
    key_factor: tl.tensor, value_factor: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD: tl.constexpr, HALF: tl.constexpr, PARTS: tl.constexpr,
    BLOCK: tl.constexpr, FLOAT8: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Rows are (token, head) pairs. The first programs store keys and values; the others rotate queries.

    Scales are those of the columns of q, k and v, side by side. With them, the queries go to `q_out`.
    """
    wait_for_inputs()
    program, columns = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    if program < kv_programs:
        rows = program * ROWS + tl.arange(0, ROWS)[:, None]
        tokens, heads, real = (rows // KV_HEADS).to(tl.int64), rows % KV_HEADS, rows < count * KV_HEADS
        slot, token_scale = tl.load(slots + tokens, real, 0), load_token_scales(token_scales, tokens, real)
        stored = cache + (((slot // BLOCK).to(tl.int64) * PARTS * KV_HEADS + heads) * BLOCK + slot % BLOCK) * HEAD
        inside = real & (columns < HEAD)
        if PARTS == 2:
            values = _load_head(
                v + tokens * v_stride + heads * HEAD, (HEADS + KV_HEADS + heads) * HEAD, columns, inside,
                token_scale, column_scales, bias,
            )  # fmt: skip
        _move_head(
            k + tokens * k_stride + heads * HEAD, stored, (HEADS + heads) * HEAD, angles, tokens * angle_stride, real,
            token_scale, column_scales, bias, key_factor, FLOAT8, HEAD, HALF, COLUMNS,
        )  # fmt: skip
        if PARTS == 2:
            tl.store(stored + KV_HEADS * BLOCK * HEAD + columns, to_stored(values, value_factor, FLOAT8), inside)
    elif q is not None:
        _move_queries(
            q, q_out, angles, token_scales, column_scales, bias, program - kv_programs, count, q_stride, angle_stride,
            HEADS, HEAD, HALF, ROWS, COLUMNS,
        )  # fmt: skip


def rotate(q: Tensor, angles: Tensor) -> None:
    tokens, heads, head_size = q.shape
    rows, columns = _tile(head_size)
    _rotate_alone[(cdiv(tokens * heads, rows),)](
        q, angles, tokens, q.stride(0), angles.stride(0),
        HEADS=heads, HEAD=head_size, HALF=angles.shape[1] // 2, ROWS=rows, COLUMNS=columns, **options(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _rotate_alone(
    q: tl.tensor, angles: tl.tensor, count: tl.tensor, q_stride: tl.tensor, angle_stride: tl.tensor,
    HEADS: tl.constexpr, HEAD: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    _move_queries(
        q, None, angles, None, None, None, tl.program_id(0), count, q_stride, angle_stride,
        HEADS, HEAD, HALF, ROWS, COLUMNS,
    )  # fmt: skip


@triton.jit
def _move_queries(
    q: tl.tensor, q_out: tl.tensor, angles: tl.tensor, token_scales: tl.tensor, column_scales: tl.tensor,
    bias: tl.tensor, program: tl.tensor, count: tl.tensor, q_stride: tl.tensor, angle_stride: tl.tensor,
    HEADS: tl.constexpr, HEAD: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Without `q_out` they stay in their place, and only what is rotated is touched."""
    rows = program * ROWS + tl.arange(0, ROWS)[:, None]
    tokens, first, real = (rows // HEADS).to(tl.int64), rows % HEADS * HEAD, rows < count * HEADS
    source = q + tokens * q_stride + first
    target = source if q_out is None else q_out + tokens * HEADS * HEAD + first
    _move_head(
        source, target, first, angles, tokens * angle_stride, real, load_token_scales(token_scales, tokens, real),
        column_scales, bias, 1.0, None, 2 * HALF if q_out is None else HEAD, HALF, COLUMNS,
    )  # fmt: skip


@triton.jit
def _move_head(
    source: tl.tensor, target: tl.tensor, first: tl.tensor, angles: tl.tensor, angle_rows: tl.tensor, real: tl.tensor,
    token_scale: tl.tensor, column_scales: tl.tensor, bias: tl.tensor, factor: tl.tensor, FLOAT8: tl.constexpr,
    MOVED: tl.constexpr, HALF: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Moves the first MOVED elements of each head, and rotates the first 2 * HALF of those."""
    if angles is not None:
        pairs = tl.arange(0, COLUMNS // 2)[None, :]
        inside = real & (pairs < HALF)
        cos, sin = tl.load(angles + angle_rows + pairs, inside), tl.load(angles + angle_rows + HALF + pairs, inside)
        low = _load_head(source, first, pairs, inside, token_scale, column_scales, bias)
        high = _load_head(source, first, HALF + pairs, inside, token_scale, column_scales, bias)
        tl.store(target + pairs, to_stored(low * cos - high * sin, factor, FLOAT8), inside)
        tl.store(target + HALF + pairs, to_stored(high * cos + low * sin, factor, FLOAT8), inside)
    if 2 * HALF < MOVED:
        columns = tl.arange(0, COLUMNS)[None, :]
        rest = real & (columns >= 2 * HALF) & (columns < MOVED)
        unrotated = _load_head(source, first, columns, rest, token_scale, column_scales, bias)
        tl.store(target + columns, to_stored(unrotated, factor, FLOAT8), rest)


@triton.jit
def _load_head(
    source: tl.tensor, first: tl.tensor, columns: tl.tensor, inside: tl.tensor, token_scale: tl.tensor,
    column_scales: tl.tensor, bias: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """`first` is where each head begins among the scaled columns."""
    y = tl.load(source + columns, inside).to(tl.float32)
    return apply_scales(y, token_scale, column_scales, bias, first + columns, inside)


def activate(x: Tensor, activation: Activation, times: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    _launch_activate(out, None, x, times, None, activation)
    return out


def finish_into(
    out: Tensor | None, rounded: RoundedInputs | None, y: Values, activation: Activation | None, gated: bool
) -> None:
    """All that may follow a product: the scales that it left, the activation, and rounding for the next product."""
    values, scaled = (y, None) if isinstance(y, Tensor) else (y.values, y)
    gate, up = values.chunk(2, dim=1) if gated else (values, None)
    _launch_activate(out, rounded, gate, up, scaled, activation)


def _launch_activate(
    out: Tensor | None,
    rounded: RoundedInputs | None,
    x: Tensor,
    times: Tensor | None,
    scaled: Scaled | None,
    activation: Activation | None,
) -> None:
    tokens, width = x.shape
    covered = width if rounded is None else rounded.codes.shape[1]
    needs_whole_rows = rounded is not None and not rounded.in_blocks
    rows, columns = _tile(covered if needs_whole_rows else min(covered, ELEMENTS))
    _activate[cdiv(tokens, rows), cdiv(covered, columns)](
        x, times, *scale_arguments(scaled)[1:], out, tokens, x.stride(0), 0 if times is None else times.stride(0),
        **RoundedInputs.arguments(rounded), WIDTH=width, KIND=activation, ROWS=rows, COLUMNS=columns,
        num_warps=_warps(columns), **options(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "scale_stride"])
def _activate(
    x: tl.tensor, times: tl.tensor, token_scales: tl.tensor, column_scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    count: tl.tensor, x_stride: tl.tensor, times_stride: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    scale_stride: tl.tensor, PADDED: tl.constexpr, IN_BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Scales are those of the columns of `x` and `times`, side by side."""
    wait_for_inputs()
    rows, first = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS
    columns = first + tl.arange(0, COLUMNS)[None, :]
    inside, token_scale = (rows < count) & (columns < WIDTH), load_token_scales(token_scales, rows, rows < count)
    gate, up = tl.load(x + rows * x_stride + columns, inside).to(tl.float32), None
    gate = apply_scales(gate, token_scale, column_scales, bias, columns, columns < WIDTH)
    if times is not None:
        up = tl.load(times + rows * times_stride + columns, inside).to(tl.float32)
        up = apply_scales(up, token_scale, column_scales, bias, WIDTH + columns, columns < WIDTH)
    y = activated(gate, up, KIND)
    if out is not None:
        tl.store(out + rows * WIDTH + columns, y, inside)
    if codes is not None:
        y = tl.where(inside, y, 0.0)
        store_rounded(y, codes, scales, scale_stride, rows, rows < count, first, PADDED, IN_BLOCKS)


@triton.jit
def activated(x: tl.tensor, times: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Limits are set with `where`, which keeps a NaN that a maximum would hide."""
    if KIND == "silu":
        x /= 1 + tl.exp(-x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), with u = sqrt(2 / pi) * (x + 0.044715 x^3)
        x /= 1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif KIND == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif KIND == "tanh":
        x = tanh(x)
    elif KIND == "sigmoid_of_root":
        root = tl.sqrt(tl.maximum(tl.abs(x), 1e-6))
        x = 1 / (1 + tl.exp(tl.where(x > 0, -root, tl.where(x < 0, root, x))))
    elif KIND == "clamped_swiglu":
        x = tl.where(x > LIMIT, LIMIT, x)
        x /= 1 + tl.exp(x * -ALPHA)
        times = tl.where(times > LIMIT, LIMIT, tl.where(times < -LIMIT, -LIMIT, times)) + 1
    else:
        tl.static_assert(KIND is None)
    return x if times is None else x * times


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the difference would lose its precision, so there it is the series."""
    square = x * x
    return tl.where(square < 0.01, x * (1 - square * (1 / 3 - square * (2 / 15))), 1 - 2 / (1 + tl.exp(2 * x)))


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
