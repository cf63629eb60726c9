# mypy: allow-untyped-decorators
"""The indexer of sparse attention: its keys, their scores, and the choice of the best.

Tokens are scored in waves, whose scores fit a fixed amount of memory. Each is then ranked by a program of its own,
which finds the lowest chosen score digit by digit and so needs no sort. No bit depends on a token's neighbours.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Layout
from tercet.ops.reference import sparse
from tercet.ops.triton import float8, tiles
from tercet.ops.triton.attention.form import MIN_WIDTH, form_of
from tercet.ops.triton.attention.key_loop import locate
from tercet.ops.triton.attention.work import find_query
from tercet.ops.triton.float8 import from_stored, to_stored
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.tiles import Card, cdiv, next_power_of_2

NO_KEY = tl.constexpr(sparse.NO_KEY)
DIGIT_BITS = tl.constexpr(8)
DIGITS = tl.constexpr(256)


def write_index_keys(cache: Tensor, slots: Tensor, keys: Tensor) -> None:
    tokens, size = keys.shape
    rows, columns = tiles.row_tile(size)
    _write_index_keys[(cdiv(tokens, rows),)](
        float8.for_kernel(cache), slots, keys, tokens,
        SIZE=size, RUN=size // cache.shape[4], FLOAT8=float8.NAMES.get(cache.dtype), ROWS=rows, COLUMNS=columns,
        **options(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["slots", "count"])
def _write_index_keys(
    cache: tl.tensor, slots: tl.tensor, keys: tl.tensor, count: tl.tensor,
    SIZE: tl.constexpr, RUN: tl.constexpr, FLOAT8: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    slot = tl.load(slots + tokens, tokens < count, 0).to(tl.int64)
    inside = (tokens < count) & (slot % RUN == RUN - 1) & (columns < SIZE)
    key = tl.load(keys + tokens * SIZE + columns, inside, 0.0).to(tl.float32)
    tl.store(cache + slot // RUN * SIZE + columns, to_stored(key, 1.0, FLOAT8), inside)


def choose_keys(q: Tensor, weights: Tensor | None, cache: Tensor, layout: Layout, budget: int, card: Card) -> Tensor:
    tokens, heads, size = q.shape
    run = size // cache.shape[4]
    most_runs = layout.block_tables.shape[1] * cache.shape[3] // run
    wave = max(1, min(tokens, tiles.INDEX_SCORES // most_runs))
    ranks = q.new_empty((wave, most_runs), dtype=torch.int32)
    chosen = q.new_empty((tokens, budget + run - 1), dtype=torch.int32)

    tile = tiles.index_tile(card, q.dtype, size)
    programs_each = cdiv(card.processors * tiles.INDEX_PROGRAMS_PER_PROCESSOR, wave)
    programs_each = min(programs_each, cdiv(most_runs, tile.columns))
    sequences = layout.query_starts, layout.kv_lengths, len(layout.kv_lengths)
    form = form_of(heads, cache.shape[1:], cache.dtype, None)
    for first in range(0, tokens, wave):
        count = min(wave, tokens - first)
        _score_runs[count, programs_each](
            q, weights, 0 if weights is None else weights.stride(0), float8.for_kernel(cache), ranks, most_runs,
            *sequences, layout.block_tables, layout.block_tables.stride(0), first,
            FORM=form, RUN=run, WANTED=budget // run, KEYS=tile.columns, WIDTH=max(MIN_WIDTH, next_power_of_2(size)),
            ROWS=min(tile.rows, max(MIN_WIDTH, next_power_of_2(heads))),
            num_warps=tile.warps, num_stages=tile.stages, **options(),
        )  # fmt: skip
        _choose_best[(count,)](
            ranks, most_runs, chosen, *sequences, first,
            RUN=run, WANTED=budget // run, BLOCK=tiles.INDEX_RANKS.columns, num_warps=tiles.INDEX_RANKS.warps,
            **options(),
        )  # fmt: skip
    return chosen


@triton.jit(
    do_not_specialize=[
        "weights", "weight_stride", "most_runs", "query_starts", "kv_lengths", "sequences", "tables", "table_stride",
        "first_token",
    ]
)  # fmt: skip
def _score_runs(
    q: tl.tensor, weights: tl.tensor, weight_stride: tl.tensor, cache: tl.tensor, ranks: tl.tensor,
    most_runs: tl.tensor, query_starts: tl.tensor, kv_lengths: tl.tensor, sequences: tl.tensor, tables: tl.tensor,
    table_stride: tl.tensor, first_token: tl.tensor,
    FORM: tl.constexpr, RUN: tl.constexpr, WANTED: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A token's programs take its tiles of runs in turn. A rank is a score's bits, in the order of unsigned numbers."""
    wait_for_inputs()
    token = (first_token + tl.program_id(0)).to(tl.int64)
    sequence, visible = find_query(query_starts, kv_lengths, sequences, token)
    runs = visible // RUN
    if runs <= WANTED:
        return
    SIZE: tl.constexpr = FORM.head_size * RUN
    HEADS: tl.constexpr = FORM.heads
    table = tables + sequence.to(tl.int64) * table_stride
    ranks += tl.program_id(0).to(tl.int64) * most_runs
    dims = tl.arange(0, WIDTH)[None, :]
    for start in range(tl.program_id(1) * KEYS, runs, tl.num_programs(1) * KEYS):
        numbers = start + tl.arange(0, KEYS)
        real = numbers < runs
        stored = tl.load(locate(cache, table, numbers * RUN, real, FORM) + dims, real[:, None] & (dims < SIZE), 0)
        keys = from_stored(stored, q.dtype.element_ty, FORM.float8)
        scores = tl.full([KEYS], 0, tl.float32)
        for first_head in tl.static_range(0, HEADS, ROWS):
            heads = first_head + tl.arange(0, ROWS)
            inside = (heads < HEADS)[:, None] & (dims < SIZE)
            query = tl.load(q + (token * HEADS + heads)[:, None] * SIZE + dims, inside, 0.0)
            terms = tl.maximum(tl.dot(keys, tl.trans(query), input_precision="ieee"), 0.0)
            if weights is not None:
                terms *= tl.load(weights + token * weight_stride + heads, heads < HEADS, 0.0).to(tl.float32)[None, :]
            scores += tl.sum(terms, 1)
        bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # the two zeros tie
        tl.store(ranks + numbers, bits ^ ((bits >> 31) | -(2**31)), real)


@triton.jit(do_not_specialize=["most_runs", "query_starts", "kv_lengths", "sequences", "first_token"])
def _choose_best(
    ranks: tl.tensor, most_runs: tl.tensor, chosen: tl.tensor, query_starts: tl.tensor, kv_lengths: tl.tensor,
    sequences: tl.tensor, first_token: tl.tensor, RUN: tl.constexpr, WANTED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    COLUMNS: tl.constexpr = (WANTED + 1) * RUN - 1
    token = (first_token + tl.program_id(0)).to(tl.int64)
    _, visible = find_query(query_starts, kv_lengths, sequences, token)
    runs = visible // RUN
    ranks += tl.program_id(0).to(tl.int64) * most_runs
    chosen += token * COLUMNS
    filled, skipped = 0, 0  # the columns that the ranking fills, and the tokens that it leaves out
    if runs > WANTED:
        lowest, ties = _lowest_chosen(ranks, runs, WANTED, BLOCK)
        for start in range(0, runs, BLOCK):
            numbers = start + tl.arange(0, BLOCK)
            rank = tl.load(ranks + numbers, numbers < runs, 0).to(tl.uint32, bitcast=True)
            tied = ((rank == lowest) & (numbers < runs)).to(tl.int32)
            taken = (rank > lowest) | ((tied > 0) & (tl.cumsum(tied) <= ties))
            columns = filled + (tl.cumsum(taken.to(tl.int32)) - 1) * RUN
            for within in tl.static_range(RUN):
                tl.store(chosen + columns + within, numbers * RUN + within, taken)
            filled += tl.sum(taken.to(tl.int32)) * RUN
            ties -= tl.sum(tied)
        skipped = (runs - WANTED) * RUN
    for start in range(filled, COLUMNS, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        positions = columns + skipped
        tl.store(chosen + columns, tl.where(positions < visible, positions, NO_KEY), columns < COLUMNS)


@triton.jit
def _lowest_chosen(ranks: tl.tensor, runs: tl.tensor, WANTED: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The lowest of the WANTED highest ranks, and how many of those are that low."""
    lowest, known, wanted = tl.full([], 0, tl.uint32), tl.full([], 0, tl.uint32), tl.full([], WANTED, tl.int32)
    digits = tl.arange(0, DIGITS)
    for shift in tl.static_range(32 - DIGIT_BITS, -1, -DIGIT_BITS):
        counts = tl.full([DIGITS], 0, tl.int32)
        for start in range(0, runs, BLOCK):
            numbers = start + tl.arange(0, BLOCK)
            rank = tl.load(ranks + numbers, numbers < runs, 0).to(tl.uint32, bitcast=True)
            matches = (numbers < runs) & ((rank & known) == lowest)
            counts += tl.histogram(((rank >> shift) & (DIGITS - 1)).to(tl.int32), DIGITS, matches)
        higher = tl.sum(counts) - tl.cumsum(counts)  # the ranks with a higher digit than each
        digit = tl.min(tl.where(higher < wanted, digits, DIGITS))
        wanted -= tl.sum(tl.where(digits > digit, counts, 0))
        lowest |= digit.to(tl.uint32) << shift
        known |= tl.full([], DIGITS - 1, tl.uint32) << shift
    return lowest, wanted
