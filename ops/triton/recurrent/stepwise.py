# mypy: allow-untyped-decorators
"""The scan, one token at a time. No bit of it depends on where a sequence is cut."""

import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Recurrence, StateLayout
from tercet.ops.triton import tiles
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.recurrent.chunks import Chunking, scan_chunks
from tercet.ops.triton.recurrent.common import count_of, is_chunked, softplus, span_of
from tercet.ops.triton.tiles import cdiv, next_power_of_2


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
    chunking: Chunking | None = None,
) -> Tensor:
    """As `Ops.scan`. With `chunking`, the sequences that have a whole chunk of tokens are left to `chunks.py`."""
    tokens, heads, value_size = v.shape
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
    chunk = tokens + 1  # which no sequence reaches
    if chunking is not None:
        chunk = chunking.tile.rows
    _scan[(cdiv(value_size, tile.columns) * heads * sequences,)](
        q, k, v, steps, betas, recurrence.rates, recurrence.step_bias, recurrence.skip, state, journal, entries, out,
        layout.query_starts, layout.rows, layout.accepted, layout.drafts, chunk,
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
    if chunking is not None:
        scan_chunks(q, k, v, steps, betas, recurrence, state, layout, out, chunking)
    return out


@triton.jit(do_not_specialize=["query_starts", "state_rows", "all_accepted", "all_drafts", "chunk"])
def _scan(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, steps: tl.tensor, betas: tl.tensor, rates: tl.tensor,
    step_bias: tl.tensor, skip: tl.tensor, state: tl.tensor, journal: tl.tensor, entries: tl.tensor, out: tl.tensor,
    query_starts: tl.tensor, state_rows: tl.tensor, all_accepted: tl.tensor, all_drafts: tl.tensor, chunk: tl.tensor,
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

    own_tokens = tl.where(is_chunked(count, drafts, chunk), 0, count)
    for index in tl.range(own_tokens, num_stages=STAGES):
        if journal is not None:  # noqa: SIM102 - only this is known when it compiles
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
