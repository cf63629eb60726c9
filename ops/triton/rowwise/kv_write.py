# mypy: allow-untyped-decorators
"""Rotary positions, and the write to the KV cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Scaled
from tercet.ops.kv_types import KVScales
from tercet.ops.triton import float8
from tercet.ops.triton.float8 import to_stored
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.scales import apply_scales, load_token_scales, scale_arguments
from tercet.ops.triton.tiles import cdiv, row_tile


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
    rows, columns = row_tile(head_size)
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
    rows, columns = row_tile(head_size)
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
