# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Paged attention: one kernel for prefill, decode and any mix of them, and one that joins split results.

A sequence's keys are cut into spans. Each span gives a part: the highest score, the sum of exp(score - highest), and
the values weighted likewise. Parts are merged left to right, and a part without keys changes no bit of the total.
When deterministic, spans and key tiles lie at fixed positions and one compiled kernel serves every step, so a
row's bits depend neither on its neighbours nor on whether one program or several computed its parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Layout
from tercet.ops.triton import tiles
from tercet.ops.triton.tiles import Card, cdiv, next_power_of_2

UNLIMITED = 1 << 30
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row without keys never computes inf - inf
TRAILER = tl.constexpr(16)  # a stored part ends with its highest score, its sum and the row's count of parts
MERGE_ROWS = 4


def attention(
    q: Tensor,
    cache: Tensor,
    layout: Layout,
    scale: float,
    causal: bool,
    window: int | None,
    bias: Tensor | None,
    card: Card,
    deterministic: bool,
) -> Tensor:
    """The launch depends on shapes alone, never on the lengths, so a graph can replay it."""
    tokens, heads, head_size = q.shape
    _, _, kv_heads, block_size, _ = cache.shape
    sequences, group, width = layout.kv_lengths.shape[0], heads // kv_heads, max(16, next_power_of_2(head_size))
    decoding = layout.max_query_length <= tiles.MAX_DECODE_QUERIES
    phase: tiles.Phase = "deterministic" if deterministic else "decode" if decoding else "prefill"
    tile = tiles.attention_tile(card, q.dtype, phase, head_size)
    tiles_each = cdiv(layout.max_query_length * group, tile.rows) if decoding else 0
    programs = kv_heads * (sequences * tiles_each if decoding else tokens * group // tile.rows + sequences)

    span = tiles.DETERMINISTIC_SPAN if deterministic else tiles.MIN_SPAN
    most_spans = cdiv(layout.block_tables.shape[1] * block_size, span)
    splits = min(cdiv(card.processors * tiles.PROGRAMS_PER_PROCESSOR, max(programs, 1)), most_spans, tiles.MAX_SPLITS)
    slots, part_size = most_spans if deterministic else splits, width + TRAILER.value
    if not decoding or splits <= 1 or 4 * tokens * heads * slots * part_size > tiles.MAX_PARTS_BYTES:
        splits, slots = 1, 0
    parts = None if phase == "prefill" else q.new_empty((tokens * heads, slots, part_size), dtype=torch.float32)
    out = q.new_empty((tokens, heads * head_size))

    ahead, behind = (0, min(window or UNLIMITED, UNLIMITED)) if causal else (UNLIMITED, UNLIMITED)
    _attention[programs, splits](
        q, cache, out, parts, None if bias is None else bias.contiguous(),
        layout.query_starts, layout.kv_lengths, layout.block_tables, layout.block_tables.stride(0), q.stride(0),
        sequences, tiles_each, slots, ahead, behind, 0 if bias is None else bias.shape[1] // 2,
        scale * math.log2(math.e), 1 / scale,
        KV_HEADS=kv_heads, GROUP=group, HEAD=head_size, WIDTH=width, BLOCK=block_size, ROWS=tile.rows,
        KEYS=tile.columns, SPAN=span, FIXED_SPANS=deterministic,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
    )  # fmt: skip
    if slots:
        _join[(cdiv(tokens * heads, MERGE_ROWS),)](
            parts, out, tokens * heads, slots, HEAD=head_size, WIDTH=width, ROWS=MERGE_ROWS, enable_fp_fusion=False
        )
    return out


@triton.jit(
    do_not_specialize=[
        "query_starts", "kv_lengths", "tables", "table_stride", "sequences", "tiles_each", "slots", "ahead", "behind"
    ]
)  # fmt: skip
def _attention(
    q, cache, out, parts, bias, query_starts, kv_lengths, tables, table_stride, q_stride,
    sequences, tiles_each, slots, ahead, behind, reach, scale, bias_scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SPAN: tl.constexpr, FIXED_SPANS: tl.constexpr,
):  # fmt: skip
    """A program takes one KV head, and ROWS of one sequence's (query, head of the group) pairs."""
    kv_head, split, splits = tl.program_id(0) % KV_HEADS, tl.program_id(1), tl.num_programs(1)
    sequence, first_row = _locate(query_starts, sequences, tiles_each, KV_HEADS, GROUP, ROWS)
    first_token = tl.load(query_starts + sequence)
    queries = tl.load(query_starts + sequence + 1) - first_token
    length = tl.load(kv_lengths + sequence)
    if first_row >= queries * GROUP:
        return

    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    real = rows < queries * GROUP
    tokens, heads = (first_token + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    inside = real[:, None] & (dims < HEAD)
    query = tl.load(q + (tokens * q_stride + heads * HEAD)[:, None] + dims, inside, 0.0)
    out_rows = tokens * (KV_HEADS * GROUP) + heads
    positions = length - queries + rows // GROUP
    earliest = length - queries + first_row // GROUP
    latest = tl.minimum(length - queries + (first_row + ROWS - 1) // GROUP, length - 1)
    low, high = tl.maximum(earliest - behind + 1, 0) // KEYS * KEYS, tl.minimum(latest + ahead + 1, length)

    origin = tl.maximum(length - queries - behind + 1, 0) // SPAN * SPAN
    size = SPAN if FIXED_SPANS else (tl.maximum(length - origin - 1, 0) // (splits * SPAN) + 1) * SPAN
    spans = tl.maximum(length - origin - 1, 0) // size + 1
    if bias is not None:
        bias += (heads * (2 * reach + 1) + reach)[:, None]
    top, mass, total = _no_part(ROWS, WIDTH)
    for span in range(split, spans, splits):
        part_top, part_mass, part = _attend(
            query, cache + kv_head * (BLOCK * HEAD), tables + sequence.to(tl.int64) * table_stride, bias,
            tl.maximum(origin + span * size, low), tl.minimum(origin + (span + 1) * size, high),
            positions, ahead, behind, reach, scale, bias_scale,
            KV_HEADS, HEAD, WIDTH, BLOCK, ROWS, KEYS,
        )  # fmt: skip
        if parts is not None and splits > 1:
            stored = parts + (out_rows * slots + span) * (WIDTH + TRAILER)
            tl.store(stored[:, None] + dims, part, real[:, None])
            tl.store(stored + WIDTH, part_top, real)
            tl.store(stored + WIDTH + 1, part_mass, real)
            tl.store(stored + WIDTH + 2, spans.to(tl.float32), real)
        if FIXED_SPANS:
            top, mass, total = _merge(top, mass, total, part_top, part_mass, part)
        else:
            top, mass, total = part_top, part_mass, part  # the only one, unless split
    if splits == 1:
        tl.store(out + out_rows[:, None] * HEAD + dims, _mean(mass, total), inside)


@triton.jit
def _locate(query_starts, sequences, tiles_each, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """This program's sequence and its first row there. Late tiles see the most keys, so they start first."""
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    if tiles_each > 0:
        sequence = tile // tiles_each
        first_tile = sequence * tiles_each
    else:
        # Sequence s owns the tiles from query_starts[s] * GROUP // ROWS + s on: enough, without a running sum.
        sequence = -1
        for first in range(0, sequences, 256):
            others = first + tl.arange(0, 256)
            first_tiles = tl.load(query_starts + others, others < sequences, 0) * GROUP // ROWS + others
            sequence += tl.sum(((first_tiles <= tile) & (others < sequences)).to(tl.int32))
        first_tile = tl.load(query_starts + sequence) * GROUP // ROWS + sequence
    return sequence, (tile - first_tile) * ROWS


@triton.jit
def _attend(
    query, cache, table, bias, begin, end, positions, ahead, behind, reach, scale, bias_scale,
    KV_HEADS: tl.constexpr, HEAD: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The part that the keys in [begin, end) give. Scores are scaled to base 2."""
    top, mass, total = _no_part(ROWS, WIDTH)
    dims = tl.arange(0, WIDTH)[None, :]
    firsts = tl.maximum(positions - behind + 1, 0)[:, None]
    counts = tl.maximum(tl.minimum(positions + ahead + 1, end)[:, None] - firsts, 0).to(tl.uint32)
    for start in range(begin, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        places = keys.to(tl.uint32)  # which divide in fewer instructions
        blocks = tl.load(table + places // BLOCK, keys < end, 0).to(tl.int64)
        stored = cache + (blocks * (2 * KV_HEADS * BLOCK * HEAD) + places % BLOCK * HEAD)[:, None] + dims
        inside = (keys < end)[:, None] & (dims < HEAD)  # what lies past the end may be NaN
        scores = tl.dot(query, tl.trans(tl.load(stored, inside, 0.0)), input_precision="ieee")
        if bias is not None:
            offsets = tl.minimum(tl.maximum(keys[None, :] - positions[:, None], -reach), reach)
            scores += tl.load(bias + offsets) * bias_scale
        seen = (keys[None, :] - firsts).to(tl.uint32) < counts  # a key before the first wraps round
        scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        shares, fade = tl.exp2(tl.fma(scores, scale, -new_top[:, None])), tl.exp2(top - new_top)
        values = tl.load(stored + KV_HEADS * BLOCK * HEAD, inside, 0.0)
        total = tl.dot(shares.to(values.dtype), values, total * fade[:, None], input_precision="ieee")
        top, mass = new_top, mass * fade + tl.sum(shares, 1)
    return top, mass, total


@triton.jit(do_not_specialize=["count", "slots"])
def _join(parts, out, count, slots, HEAD: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    rows, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    first_parts = parts + rows * slots * (WIDTH + TRAILER)
    spans = tl.minimum(tl.load(first_parts + WIDTH + 2, rows < count, 0.0).to(tl.int32), slots)
    top, mass, total = _no_part(ROWS, WIDTH)
    for first in range(0, tl.max(spans), 4):
        for step in tl.static_range(4):  # unrolled, so that the loads overlap
            stored, real = first_parts + (first + step) * (WIDTH + TRAILER), first + step < spans
            part_top, part_mass = tl.load(stored + WIDTH, real, NO_SCORE), tl.load(stored + WIDTH + 1, real, 0.0)
            part = tl.load(stored[:, None] + dims, real[:, None], 0.0)
            top, mass, total = _merge(top, mass, total, part_top, part_mass, part)
    tl.store(out + rows[:, None] * HEAD + dims, _mean(mass, total), (rows < count)[:, None] & (dims < HEAD))


@triton.jit
def _no_part(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    return tl.full([ROWS], NO_SCORE, tl.float32), tl.full([ROWS], 0, tl.float32), tl.full([ROWS, WIDTH], 0, tl.float32)


@triton.jit
def _merge(top, mass, total, part_top, part_mass, part):
    new_top = tl.maximum(top, part_top)
    fade, part_fade = tl.exp2(top - new_top), tl.exp2(part_top - new_top)
    return new_top, mass * fade + part_mass * part_fade, total * fade[:, None] + part * part_fade[:, None]


@triton.jit
def _mean(mass, total):
    return total * (1 / tl.where(mass == 0, 1.0, mass))[:, None]
