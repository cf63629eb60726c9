# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Recurrent layers. A program takes one sequence's tokens in order, so no bit depends on where its chunks end."""

import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Activation, Recurrence, StateLayout
from tercet.ops.triton import tiles
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.rowwise import activated
from tercet.ops.triton.tiles import cdiv, next_power_of_2


def convolve(
    x: Tensor, kernel: Tensor, bias: Tensor | None, state: Tensor, layout: StateLayout, activation: Activation | None
) -> Tensor:
    (tokens, channels), sequences, taps = x.shape, layout.rows.shape[0], kernel.shape[0]
    out = x.new_empty(x.shape)
    rows, columns = (1, 512) if tokens <= sequences else (32, 64)
    _convolve[sequences, cdiv(channels, columns)](
        x, kernel, bias, state, out, layout.query_starts, layout.rows, x.stride(0), state.stride(0),
        CHANNELS=channels, TAPS=taps, KEPT=next_power_of_2(taps - 1), KIND=activation, ROWS=rows, COLUMNS=columns,
        **options(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["query_starts", "state_rows"])
def _convolve(
    x, kernel, bias, state, out, query_starts, state_rows, x_stride, state_stride,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, KEPT: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    wait_for_inputs()
    first, count, row = _sequence(query_starts, state_rows, tl.program_id(0))
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = channels < tl.where(row * count > 0, CHANNELS, 0)
    x += first * x_stride + channels
    state += row * state_stride + channels
    for start in range(0, count, ROWS):
        tokens = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        total = tl.full([ROWS, COLUMNS], 0, tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = _inputs(x, state, tokens + (tap + 1 - TAPS), live & (tokens < count), x_stride, CHANNELS, TAPS)
            total += inputs * tl.load(kernel + tap * CHANNELS + channels, live, 0.0)
        if bias is not None:
            total += tl.load(bias + channels, live, 0.0)
        total = tl.where(live, activated(total, None, KIND), 0.0)
        tl.store(out + (first + tokens) * CHANNELS + channels, total, (channels < CHANNELS) & (tokens < count))
    kept = tl.arange(0, KEPT)[:, None].to(tl.int64)
    latest = _inputs(x, state, count + kept + (1 - TAPS), live & (kept < TAPS - 1), x_stride, CHANNELS, TAPS)
    tl.debug_barrier()  # other threads still read the old state
    tl.store(state + kept * CHANNELS, latest, live & (kept < TAPS - 1))


@triton.jit
def _inputs(x, state, tokens, real, x_stride, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    """Those of the tokens before the first come from the state."""
    new = tl.load(x + tokens * x_stride, real & (tokens >= 0), 0.0).to(tl.float32)
    return new + tl.load(state + (tokens + TAPS - 1) * CHANNELS, real & (tokens < 0), 0.0)


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    steps: Tensor,
    betas: Tensor | None,
    recurrence: Recurrence,
    state: Tensor,
    layout: StateLayout,
) -> Tensor:
    (_, heads, value_size), (_, key_heads, key_size), tile = v.shape, k.shape, tiles.SCAN
    out = v.new_empty(v.shape)
    _scan[(cdiv(value_size, tile.columns) * heads * layout.rows.shape[0],)](
        q, k, v, steps, betas, recurrence.rates, recurrence.step_bias, recurrence.skip, state, out,
        layout.query_starts, layout.rows, q.stride(0), k.stride(0), v.stride(0), steps.stride(0),
        0 if betas is None else betas.stride(0), state.stride(0),
        HEADS=heads, SHARING=heads // key_heads, KEY=key_size, VALUE=value_size, ROWS=next_power_of_2(key_size),
        COLUMNS=tile.columns, STAGES=tile.stages, num_warps=tile.warps, **options(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["query_starts", "state_rows"])
def _scan(
    q, k, v, steps, betas, rates, step_bias, skip, state, out, query_starts, state_rows,
    q_stride, k_stride, v_stride, step_stride, beta_stride, state_stride,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A program keeps some columns of one head's state in registers."""
    wait_for_inputs()
    SLICES: tl.constexpr = (VALUE + COLUMNS - 1) // COLUMNS
    head, dims = tl.program_id(0) // SLICES % HEADS, tl.arange(0, ROWS)[:, None]
    first, count, row = _sequence(query_starts, state_rows, tl.program_id(0) // (SLICES * HEADS))
    columns = tl.program_id(0) % SLICES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (dims < KEY) & (columns < tl.where(row * count > 0, VALUE, 0))
    state += row * state_stride + (head * KEY + dims) * VALUE + columns
    memory, rate, bias = tl.load(state, live, 0.0), tl.load(rates + head), tl.load(step_bias + head)
    for index in tl.range(count, num_stages=STAGES):
        token = first + index
        query = tl.load(q + token * q_stride + head // SHARING * KEY + dims, dims < KEY, 0.0).to(tl.float32)
        key = tl.load(k + token * k_stride + head // SHARING * KEY + dims, dims < KEY, 0.0).to(tl.float32)
        value = tl.load(v + token * v_stride + head * VALUE + columns, columns < VALUE, 0.0).to(tl.float32)
        step = _softplus(tl.load(steps + token * step_stride + head).to(tl.float32) + bias)
        memory *= tl.exp(-rate * step)
        if betas is None:
            update = value * step
        else:
            query *= tl.rsqrt(tl.sum(query * query, 0, keep_dims=True) + 1e-6) * KEY**-0.5
            key *= tl.rsqrt(tl.sum(key * key, 0, keep_dims=True) + 1e-6)
            beta = 1 / (1 + tl.exp(-tl.load(betas + token * beta_stride + head).to(tl.float32)))
            update = (value - tl.sum(memory * key, 0, keep_dims=True)) * beta
        memory = tl.fma(key, update, memory)
        recalled = tl.sum(memory * query, 0, keep_dims=True)
        if skip is not None:
            recalled += tl.load(skip + head) * value
        tl.store(out + (token * HEADS + head) * VALUE + columns, tl.where(row > 0, recalled, 0.0), columns < VALUE)
    tl.store(state, memory, live)


@triton.jit
def _softplus(x):
    """The language has no log1p, and a logarithm near 1 is coarse on a card, so small values take its series."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))


@triton.jit
def _sequence(query_starts, state_rows, sequence):
    """Its first token, its number of tokens, and its row of the state."""
    first = tl.load(query_starts + sequence)
    return first.to(tl.int64), tl.load(query_starts + sequence + 1) - first, tl.load(state_rows + sequence).to(tl.int64)
