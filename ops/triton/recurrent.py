# mypy: allow-untyped-decorators
"""Recurrent layers. A program takes one sequence's tokens in order, so no bit depends on where its chunks end."""

import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Activation, Recurrence, StateLayout
from tercet.ops.triton import tiles
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.rowwise import activated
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


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    steps: Tensor,
    betas: Tensor | None,
    recurrence: Recurrence,
    state: Tensor,
    layout: StateLayout,
    journal: Tensor | None = None,
) -> Tensor:
    _, heads, value_size = v.shape
    _, key_heads, key_size = k.shape
    sequences = len(layout.rows)
    tile = tiles.SCAN
    out = v.new_empty(v.shape)
    # All programs of a head read its keys in the journal, so the new entries wait elsewhere until they have ended.
    entries = None
    max_drafts = journal_stride = 0
    if journal is not None:
        entries = journal.new_empty(sequences, *journal.shape[1:])
        max_drafts = journal.shape[2]
        journal_stride = journal.stride(0)
    _scan[(cdiv(value_size, tile.columns) * heads * sequences,)](
        q, k, v, steps, betas, recurrence.rates, recurrence.step_bias, recurrence.skip, state, journal, entries, out,
        layout.query_starts, layout.rows, layout.accepted, layout.drafts,
        q.stride(0), k.stride(0), v.stride(0), steps.stride(0), 0 if betas is None else betas.stride(0),
        state.stride(0), journal_stride,
        HEADS=heads, SHARING=heads // key_heads, KEY=key_size, VALUE=value_size, MAX_DRAFTS=max_drafts,
        ROWS=next_power_of_2(key_size), COLUMNS=tile.columns, STAGES=tile.stages, num_warps=tile.warps, **options(),
    )  # fmt: skip
    if journal is not None:
        _write_journal[sequences, heads](
            entries, journal, layout.query_starts, layout.rows, layout.drafts, journal_stride,
            MAX_DRAFTS=max_drafts, ENTRY=journal.shape[3], BLOCK=tiles.ELEMENTS, **options(),
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["query_starts", "state_rows", "all_accepted", "all_drafts"])
def _scan(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, steps: tl.tensor, betas: tl.tensor, rates: tl.tensor,
    step_bias: tl.tensor, skip: tl.tensor, state: tl.tensor, journal: tl.tensor, entries: tl.tensor, out: tl.tensor,
    query_starts: tl.tensor, state_rows: tl.tensor, all_accepted: tl.tensor, all_drafts: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, step_stride: tl.tensor, beta_stride: tl.tensor,
    state_stride: tl.tensor, journal_stride: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, MAX_DRAFTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps some columns of one head's state in registers."""
    wait_for_inputs()
    SLICES: tl.constexpr = (VALUE + COLUMNS - 1) // COLUMNS
    ENTRY: tl.constexpr = KEY + VALUE + 1
    part = tl.program_id(0) % SLICES
    head = tl.program_id(0) // SLICES % HEADS
    sequence = tl.program_id(0) // (SLICES * HEADS)
    first, count, row = span_of(query_starts, state_rows, sequence)
    dims = tl.arange(0, ROWS)[:, None]
    columns = part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (dims < KEY) & (columns < tl.where(row * count > 0, VALUE, 0))
    state += row * state_stride + (head * KEY + dims) * VALUE + columns
    memory = tl.load(state, live, 0.0)
    rate = tl.load(rates + head)
    bias = tl.load(step_bias + head)

    drafts = count_of(all_drafts, sequence)
    first_draft = count - drafts  # negative, if the accepted drafts stay drafts
    if journal is not None:
        journal += row * journal_stride + head * MAX_DRAFTS * ENTRY
        entries += (sequence.to(tl.int64) * HEADS + head) * MAX_DRAFTS * ENTRY
        # This has no sums, so however it is compiled it repeats the bits of the loop below.
        for draft in range(count_of(all_accepted, sequence)):
            old_key = tl.load(journal + draft * ENTRY + dims, dims < KEY, 0.0)
            old_update = tl.load(journal + draft * ENTRY + KEY + columns, columns < VALUE, 0.0)
            memory = tl.fma(old_key, old_update, memory * tl.load(journal + draft * ENTRY + KEY + VALUE))

    for index in tl.range(count, num_stages=STAGES):
        if journal is not None:  # noqa: SIM102, as only this is known when it compiles
            if index == first_draft:
                tl.store(state, memory, live)
        token = first + index
        query = tl.load(q + token * q_stride + head // SHARING * KEY + dims, dims < KEY, 0.0).to(tl.float32)
        key = tl.load(k + token * k_stride + head // SHARING * KEY + dims, dims < KEY, 0.0).to(tl.float32)
        value = tl.load(v + token * v_stride + head * VALUE + columns, columns < VALUE, 0.0).to(tl.float32)
        step = softplus(tl.load(steps + token * step_stride + head).to(tl.float32) + bias)
        decay = tl.exp(-rate * step)
        memory *= decay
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
        if journal is not None:  # noqa: SIM102
            if index >= first_draft:
                entry = entries + (index - first_draft) * ENTRY
                tl.store(entry + KEY + columns, update, columns < VALUE)
                if part == 0:
                    tl.store(entry + dims, key, dims < KEY)
                    tl.store(entry + KEY + VALUE, decay)
    if drafts == 0:
        tl.store(state, memory, live)


@triton.jit(do_not_specialize=["query_starts", "state_rows", "all_drafts"])
def _write_journal(
    entries: tl.tensor, journal: tl.tensor, query_starts: tl.tensor, state_rows: tl.tensor, all_drafts: tl.tensor,
    journal_stride: tl.tensor, MAX_DRAFTS: tl.constexpr, ENTRY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program copies the entries that one head has for the step's own drafts."""
    wait_for_inputs()
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    _, count, row = span_of(query_starts, state_rows, sequence)
    drafts = count_of(all_drafts, sequence)
    entries += (sequence.to(tl.int64) * tl.num_programs(1) + head) * MAX_DRAFTS * ENTRY
    journal += row * journal_stride + head * MAX_DRAFTS * ENTRY
    for start in range(tl.maximum(drafts - count, 0) * ENTRY, drafts * ENTRY, BLOCK):
        places = start + tl.arange(0, BLOCK)
        real = places < drafts * ENTRY
        tl.store(journal + places, tl.load(entries + places, real), real)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """The language has no log1p, and a logarithm near 1 is coarse on a card, so small values take its series."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))


@triton.jit
def span_of(query_starts: tl.tensor, state_rows: tl.tensor, sequence: tl.tensor) -> tl.tuple:
    """Its first token, its number of tokens, and its row of the state."""
    first = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first
    return first.to(tl.int64), count, tl.load(state_rows + sequence).to(tl.int64)


@triton.jit
def count_of(counts: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """An entry of the layout's `accepted` or `drafts`, which an engine without drafts does not have."""
    count = tl.full([], 0, tl.int32)
    if counts is not None:
        count = tl.load(counts + sequence)
    return count
