# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""One kernel, launched apart for the sequences that decode and for the others, and one that joins split results.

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
from tercet.ops.triton.attention.work import find_piece, find_tile, first_key
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.rowwise import tanh
from tercet.ops.triton.tiles import Card, cdiv, next_power_of_2

UNLIMITED = 1 << 30
LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row without keys never computes inf - inf
TRAILER = tl.constexpr(16)  # a stored part ends with its highest score and its sum
MERGE_HEADS = 4


def attention(
    q: Tensor,
    cache: Tensor,
    layout: Layout,
    scale: float,
    card: Card,
    *,
    deterministic: bool,
    causal: bool,
    window: int | None,
    bias: Tensor | None,
    cap: float | None,
    sinks: Tensor | None,
    value_size: int | None,
) -> Tensor:
    """The launches depend on shapes alone, never on the lengths, so a graph can replay them."""
    tokens, heads, head_size = q.shape
    _, cache_parts, kv_heads, block_size, _ = cache.shape
    sequences, group, value_size = layout.kv_lengths.shape[0], heads // kv_heads, value_size or head_size
    width, few = max(16, next_power_of_2(value_size)), min(layout.max_query_length, tiles.MAX_DECODE_QUERIES)
    span = tiles.DETERMINISTIC_SPAN if deterministic else tiles.MIN_SPAN
    ahead, behind = (0, min(window or UNLIMITED, UNLIMITED)) if causal else (UNLIMITED, UNLIMITED)
    out = q.new_empty((tokens, heads * value_size))

    def launch(
        tile: tiles.Tile, programs: int, parts: Tensor | None, joins: Tensor | None, tiles_each: int, shares: int
    ) -> None:
        _attention[(programs * kv_heads,)](
            q, cache, out, parts, joins, None if bias is None else bias.contiguous(), sinks,
            layout.key_ends if causal else None, layout.query_starts, layout.kv_lengths, layout.block_tables,
            layout.block_tables.stride(0), q.stride(0), sequences, few, tiles_each, shares,
            0 if joins is None else joins.shape[0], 0 if parts is None else parts.shape[0], ahead, behind,
            0 if bias is None else bias.shape[1] // 2, float(scale), cap / scale if cap else None,
            KV_HEADS=kv_heads, GROUP=group, HEAD=head_size, VALUE=value_size, WIDTH=width,
            FRONT=max(16, next_power_of_2(head_size - value_size)), LATENT=cache_parts == 1, BLOCK=block_size,
            ROWS=tile.rows, KEYS=tile.columns, SPAN=span, FIXED_SPANS=deterministic,
            num_warps=tile.warps, num_stages=tile.stages, **options(),
        )  # fmt: skip

    def make_parts(max_parts: int, pieces: int) -> tuple[Tensor, Tensor]:
        """And for each piece, what `_join` must do: the first token, the queries, its first part and their number."""
        parts = q.new_empty((max_parts, few * heads, width + TRAILER.value), dtype=torch.float32)
        return parts, q.new_empty((pieces, 4), dtype=torch.int32)

    if layout.max_query_length > few:
        tile = tiles.attention_tile(card, q.dtype, "deterministic" if deterministic else "prefill", head_size)
        no_parts, no_joins = make_parts(0, 0) if deterministic else (None, None)  # so that one kernel serves both
        launch(tile, tokens * group // tile.rows + min(sequences, tokens // (few + 1)), no_parts, no_joins, 0, 0)
        if tokens == sequences * layout.max_query_length:
            return out

    phase: tiles.Phase = "deterministic" if deterministic else "decode" if group <= 32 else "prefill"
    tile = tiles.attention_tile(card, q.dtype, phase, head_size)
    shares = card.processors * tiles.PROGRAMS_PER_PROCESSOR // (kv_heads * cdiv(group, tile.rows))
    shares, most_spans = min(max(shares, 1), tiles.MAX_SHARES), cdiv(layout.block_tables.shape[1] * block_size, span)
    pieces = min(shares + min(shares, sequences), sequences * most_spans) if most_spans > 1 else 0
    max_parts = min(tiles.DETERMINISTIC_PARTS, sequences * most_spans) if deterministic else pieces
    parts, joins = make_parts(max_parts, pieces)
    tiles_each = cdiv(group, tile.rows)
    launch(tile, (pieces + sequences) * tiles_each, parts, joins, tiles_each, shares)
    if pieces:
        _join[pieces, cdiv(heads, MERGE_HEADS)](
            parts, joins, sinks, out, few, HEADS=heads, VALUE=value_size, WIDTH=width, ROWS=MERGE_HEADS, **options()
        )
    return out


@triton.jit(
    do_not_specialize=[
        "key_ends", "query_starts", "kv_lengths", "tables", "table_stride", "sequences", "few", "tiles_each", "shares",
        "pieces", "max_parts", "ahead", "behind",
    ]
)  # fmt: skip
def _attention(
    q, cache, out, parts, joins, bias, sinks, key_ends, query_starts, kv_lengths, tables, table_stride, q_stride,
    sequences, few, tiles_each, shares, pieces, max_parts, ahead, behind, reach, scale, cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, VALUE: tl.constexpr, WIDTH: tl.constexpr,
    FRONT: tl.constexpr, LATENT: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    SPAN: tl.constexpr, FIXED_SPANS: tl.constexpr,
):  # fmt: skip
    """A program takes one KV head, and ROWS of one sequence's (query, head of the group) pairs."""
    wait_for_inputs()
    kv_head, index = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    item, piece, share, first_part = 0, 0, 0, -1
    if parts is not None and tiles_each > 0:
        item, first_row = index // tiles_each, index % tiles_each * ROWS
        sequence, piece, share, first_part = find_piece(
            query_starts, kv_lengths, sequences, item, few, behind, shares, pieces, max_parts, SPAN, FIXED_SPANS
        )
    else:  # late tiles see the most keys, so they start first
        last_tile = tl.num_programs(0) // KV_HEADS - 1
        sequence, first_row = find_tile(query_starts, sequences, last_tile - index, few, GROUP, ROWS)
    first_token = tl.load(query_starts + sequence, sequence >= 0, 0)
    queries = tl.load(query_starts + sequence + 1, sequence >= 0, 0) - first_token
    length = tl.load(kv_lengths + sequence, sequence >= 0, 0)
    origin = first_key(length, queries, behind, SPAN)
    size = SPAN if FIXED_SPANS else tl.where(first_part < 0, length + 1, share)
    spans = tl.maximum(length - origin - 1, 0) // size + 1
    if parts is not None and (item < pieces) & (kv_head == 0) & (first_row == 0):
        tl.store(joins + 4 * item, first_token)
        tl.store(joins + 4 * item + 1, tl.where(piece == 0, queries, 0))
        tl.store(joins + 4 * item + 2, first_part)
        tl.store(joins + 4 * item + 3, spans)
    if (first_row >= queries * GROUP) | ((tiles_each > 0) & (queries > few)):
        return

    cache += kv_head * (BLOCK * HEAD)
    tables += sequence.to(tl.int64) * table_stride
    # Drafts are rare, so a decoding program takes their rows in turn, and no programs are launched for them.
    end = tl.where(tiles_each > 0, queries * GROUP, first_row + 1)
    for first in range(first_row, end, tl.maximum(tiles_each, 1) * ROWS):
        _attend_rows(
            q, cache, out, parts, bias, sinks, key_ends, tables, q_stride, kv_head, first, first_token, queries, length,
            origin, size, spans, piece, share, first_part, few, ahead, behind, reach, scale, cap,
            KV_HEADS, GROUP, HEAD, VALUE, WIDTH, FRONT, LATENT, BLOCK, ROWS, KEYS, FIXED_SPANS,
        )  # fmt: skip


@triton.jit
def _attend_rows(
    q, cache, out, parts, bias, sinks, key_ends, tables, q_stride, kv_head, first_row, first_token, queries, length,
    origin, size, spans, piece, share, first_part, few, ahead, behind, reach, scale, cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, VALUE: tl.constexpr, WIDTH: tl.constexpr,
    FRONT: tl.constexpr, LATENT: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    FIXED_SPANS: tl.constexpr,
):  # fmt: skip
    """A key is FRONT elements, which only a latent has, and then VALUE elements; both are padded to powers of 2."""
    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    real = rows < queries * GROUP
    tokens, heads = (first_token + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    inside = real[:, None] & (dims < VALUE)
    q += (tokens * q_stride + heads * HEAD)[:, None]
    query, front = tl.load(q + (HEAD - VALUE) + dims, inside, 0.0), None
    if VALUE < HEAD:
        front_dims = tl.arange(0, FRONT)[None, :]
        front = tl.load(q + front_dims, real[:, None] & (front_dims < HEAD - VALUE), 0.0)
    positions = length - queries + rows // GROUP
    earliest = length - queries + first_row // GROUP
    latest = tl.minimum(length - queries + (first_row + ROWS - 1) // GROUP, length - 1)
    low, high = tl.maximum(earliest - behind + 1, 0) // KEYS * KEYS, tl.minimum(latest + ahead + 1, length)
    firsts, ends = tl.maximum(positions - behind + 1, 0), positions + ahead + 1
    if key_ends is not None:
        ends = tl.load(key_ends + tokens, real, 0)
        high = tl.minimum(tl.max(ends), length)
    if bias is not None:
        bias += (heads * (2 * reach + 1) + reach)[:, None]

    top, mass, total = _no_part(ROWS, WIDTH)
    if parts is None:  # the keys that all rows see need no mask
        clear = tl.where(latest < behind, tl.maximum(tl.minimum(earliest + ahead + 1, length), 0) // KEYS * KEYS, low)
        for masked in tl.static_range(2):
            begin, end = clear if masked else low, high if masked else clear
            top, mass, total = _attend(
                top, mass, total, query, front, cache, tables, bias, begin, end,
                positions, firsts, ends, reach, scale, cap, KV_HEADS, HEAD, VALUE, LATENT, BLOCK, KEYS, masked,
            )  # fmt: skip
    else:
        each = tl.where(first_part < 0, spans, share // size)
        for span in range(piece * each, tl.minimum((piece + 1) * each, spans)):
            part_top, part_mass, part = _no_part(ROWS, WIDTH)
            part_top, part_mass, part = _attend(
                part_top, part_mass, part, query, front, cache, tables, bias,
                tl.maximum(origin + span * size, low), tl.minimum(origin + (span + 1) * size, high),
                positions, firsts, ends, reach, scale, cap, KV_HEADS, HEAD, VALUE, LATENT, BLOCK, KEYS, True,
            )  # fmt: skip
            if first_part >= 0:
                places = ((first_part + span) * few + rows // GROUP) * (KV_HEADS * GROUP) + heads
                stored = parts + places.to(tl.int64) * (WIDTH + TRAILER)
                tl.store(stored[:, None] + dims, part, real[:, None])
                tl.store(stored + WIDTH, part_top, real)
                tl.store(stored + WIDTH + 1, part_mass, real)
            if FIXED_SPANS:
                top, mass, total = _merge(top, mass, total, part_top, part_mass, part)
            else:
                top, mass, total = part_top, part_mass, part  # the only one
    if first_part < 0:
        results = out + ((tokens * (KV_HEADS * GROUP) + heads) * VALUE)[:, None]
        tl.store(results + dims, _mean(top, mass, total, sinks, heads), inside)


@triton.jit
def _attend(
    top, mass, total, query, front, cache, table, bias, begin, end, positions, firsts, ends, reach, scale, cap,
    KV_HEADS: tl.constexpr, HEAD: tl.constexpr, VALUE: tl.constexpr, LATENT: tl.constexpr, BLOCK: tl.constexpr,
    KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Adds the keys in [begin, end) to a part. Each row sees those in [firsts, ends). Scores are scaled to base 2."""
    dims, to_base_2 = tl.arange(0, query.shape[1])[None, :], scale * LOG2_E
    counts = tl.maximum(tl.minimum(ends, end) - firsts, 0).to(tl.uint32)[:, None]
    for start in range(begin, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        places = keys.to(tl.uint32)  # which divide in fewer instructions
        real = keys < end if MASKED else tl.full([KEYS], True, tl.int1)  # what lies past the end may be NaN
        blocks = tl.load(table + places // BLOCK, real, 0).to(tl.int64)
        stored = cache + (blocks * ((1 if LATENT else 2) * KV_HEADS * BLOCK * HEAD) + places % BLOCK * HEAD)[:, None]
        inside = real[:, None] & (dims < VALUE)
        values = tl.load(stored + (HEAD - VALUE) + dims, inside, 0.0)
        scores = tl.dot(query, tl.trans(values), input_precision="ieee")
        if VALUE < HEAD:
            front_dims = tl.arange(0, front.shape[1])[None, :]
            fronts = tl.load(stored + front_dims, real[:, None] & (front_dims < HEAD - VALUE), 0.0)
            scores = tl.dot(front, tl.trans(fronts), scores, input_precision="ieee")
        if cap is not None:
            scores = tanh(scores * (1 / cap)) * cap
        if bias is not None:
            offsets = tl.minimum(tl.maximum(keys[None, :] - positions[:, None], -reach), reach)
            scores += tl.load(bias + offsets) * (1 / scale)
        if MASKED:  # a key before the first wraps round
            scores = tl.where((keys[None, :] - firsts[:, None]).to(tl.uint32) < counts, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * to_base_2)
        shares, fade = tl.exp2(tl.fma(scores, to_base_2, -new_top[:, None])), tl.exp2(top - new_top)
        if not LATENT:
            values = tl.load(stored + KV_HEADS * BLOCK * HEAD + dims, inside, 0.0)
        total = tl.dot(shares.to(values.dtype), values, total * fade[:, None], input_precision="ieee")
        top, mass = new_top, mass * fade + tl.sum(shares, 1)
    return top, mass, total


@triton.jit(do_not_specialize=["few"])
def _join(
    parts, joins, sinks, out, few, HEADS: tl.constexpr, VALUE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr
):
    wait_for_inputs()
    joins += 4 * tl.program_id(0)
    first_token, queries, first_part, spans = tl.load(joins), tl.load(joins + 1), tl.load(joins + 2), tl.load(joins + 3)
    heads, dims = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), HEADS - 1), tl.arange(0, WIDTH)[None, :]
    for query in range(queries):
        top, mass, total = _no_part(ROWS, WIDTH)
        for first in range(0, spans, 8):
            for step in tl.static_range(8):  # unrolled, so that the loads overlap
                span = tl.full([ROWS], step, tl.int32) + first
                places, real = ((first_part + span) * few + query) * HEADS + heads, span < spans
                stored = parts + places.to(tl.int64) * (WIDTH + TRAILER)
                part_top, part_mass = tl.load(stored + WIDTH, real, NO_SCORE), tl.load(stored + WIDTH + 1, real, 0.0)
                part = tl.load(stored[:, None] + dims, real[:, None], 0.0)
                top, mass, total = _merge(top, mass, total, part_top, part_mass, part)
        places = ((first_token + query).to(tl.int64) * HEADS + heads) * VALUE
        tl.store(out + places[:, None] + dims, _mean(top, mass, total, sinks, heads), dims < VALUE)


@triton.jit
def _no_part(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    return tl.full([ROWS], NO_SCORE, tl.float32), tl.full([ROWS], 0, tl.float32), tl.full([ROWS, WIDTH], 0, tl.float32)


@triton.jit
def _merge(top, mass, total, part_top, part_mass, part):
    new_top = tl.maximum(top, part_top)
    fade, part_fade = tl.exp2(top - new_top), tl.exp2(part_top - new_top)
    return new_top, mass * fade + part_mass * part_fade, total * fade[:, None] + part * part_fade[:, None]


@triton.jit
def _mean(top, mass, total, sinks, heads):
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + heads) * LOG2_E - top)  # which is inf without keys, and so gives zeros
    return total * (1 / tl.where(mass == 0, 1.0, mass))[:, None]
