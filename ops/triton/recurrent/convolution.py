# mypy: allow-untyped-decorators
"""The short convolution. No bit of it depends on where a sequence is cut."""

import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Activation, StateLayout
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.recurrent.common import count_of, span_of
from tercet.ops.triton.rowwise.activations import activated
from tercet.ops.triton.tiles import cdiv, next_power_of_2

KEPT_INPUTS = 8192  # the most that a program of the convolution holds in registers


def convolve(
    x: Tensor, kernel: Tensor, bias: Tensor | None, state: Tensor, layout: StateLayout, activation: Activation | None
) -> Tensor:
    tokens, channels = x.shape
    sequences = len(layout.rows)
    kept = next_power_of_2(state.shape[1])
    rows, columns = 32, 64
    if tokens <= sequences:
        rows, columns = 1, min(512, KEPT_INPUTS // kept)
    out = x.new_empty(x.shape)
    _convolve[sequences, cdiv(channels, columns)](
        x, kernel, bias, state, out, layout.query_starts, layout.rows, layout.accepted, layout.drafts,
        x.stride(0), state.stride(0),
        CHANNELS=channels, TAPS=len(kernel), KEPT=kept, KIND=activation, ROWS=rows, COLUMNS=columns, **options(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["query_starts", "state_rows", "all_accepted", "all_drafts"])
def _convolve(
    x: tl.tensor, kernel: tl.tensor, bias: tl.tensor, state: tl.tensor, out: tl.tensor,
    query_starts: tl.tensor, state_rows: tl.tensor, all_accepted: tl.tensor, all_drafts: tl.tensor,
    x_stride: tl.tensor, state_stride: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, KEPT: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    sequence = tl.program_id(0)
    first, count, row = span_of(query_starts, state_rows, sequence)
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = channels < tl.where(row * count > 0, CHANNELS, 0)
    x += first * x_stride + channels
    state += row * state_stride + channels
    state_end = state + (TAPS - 1 + count_of(all_accepted, sequence)) * CHANNELS
    for start in range(0, count, ROWS):
        tokens = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        total = tl.full([ROWS, COLUMNS], 0, tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = _inputs(x, state_end, tokens + (tap + 1 - TAPS), live & (tokens < count), x_stride, CHANNELS)
            total += inputs * tl.load(kernel + tap * CHANNELS + channels, live, 0.0)
        if bias is not None:
            total += tl.load(bias + channels, live, 0.0)
        total = tl.where(live, activated(total, None, KIND), 0.0)
        tl.store(out + (first + tokens) * CHANNELS + channels, total, (channels < CHANNELS) & (tokens < count))

    kept = TAPS - 1 + count_of(all_drafts, sequence)
    places = tl.arange(0, KEPT)[:, None].to(tl.int64)
    latest = _inputs(x, state_end, count - kept + places, live & (places < kept), x_stride, CHANNELS)
    tl.debug_barrier()  # other threads still read the old state
    tl.store(state + places * CHANNELS, latest, live & (places < kept))


@triton.jit
def _inputs(
    x: tl.tensor, state_end: tl.tensor, tokens: tl.tensor, real: tl.tensor, x_stride: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """Those of the tokens before the first come from the state."""
    new = tl.load(x + tokens * x_stride, real & (tokens >= 0), 0.0).to(tl.float32)
    return new + tl.load(state_end + tokens * CHANNELS, real & (tokens < 0), 0.0)
