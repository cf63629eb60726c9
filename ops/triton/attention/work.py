# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""How a program of attention finds its work. It reads the lengths itself, so a launch depends on shapes alone.

Sequences with many queries are cut into tiles of queries. Those that decode have their keys added up and divided into
shares. A sequence with more keys than one share is cut into pieces of that size, each for a program of its own.
"""

import triton
import triton.language as tl

SEQUENCES = tl.constexpr(512)  # that are looked at together


@triton.jit
def find_tile(query_starts, sequences, tile, few, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """The sequence and the first row of a `tile`, counting over the sequences with more than a `few` queries."""
    sequence, first_tile, tiles_before = 0, 0, 0
    for first in range(0, sequences, SEQUENCES):
        others = first + tl.arange(0, SEQUENCES)
        queries = _queries(query_starts, others, others < sequences)
        tiles = tl.where(queries > few, (queries * GROUP + ROWS - 1) // ROWS, 0)
        passed = (tiles_before + tl.cumsum(tiles) <= tile) & (others < sequences)
        sequence += tl.sum(passed.to(tl.int32))
        first_tile += tl.sum(tl.where(passed, tiles, 0))
        tiles_before += tl.sum(tiles)
    return tl.where(sequence < sequences, sequence, -1), (tile - first_tile) * ROWS


@triton.jit
def find_piece(
    query_starts, kv_lengths, sequences, item, few, behind, shares, pieces, max_parts,
    SPAN: tl.constexpr, FIXED_SPANS: tl.constexpr,
):  # fmt: skip
    """The first so many `item`s are `pieces`, and each of the others is a whole sequence, unless that is cut up.

    Returns the sequence, or a negative number for none; the piece's number in it; the keys of a share; and the first
    of the sequence's parts among the `max_parts`, or -1 if it is whole.
    """
    whole = item - pieces
    own_keys = _keys(query_starts, kv_lengths, whole, whole >= 0, few, behind, SPAN)
    sequence, piece, share, first_part = whole, 0, SPAN + 0, -1
    total, longest = 0, 0
    if (whole < 0) | (own_keys > SPAN):
        for first in range(0, sequences, SEQUENCES):
            others = first + tl.arange(0, SEQUENCES)
            keys = _keys(query_starts, kv_lengths, others, others < sequences, few, behind, SPAN)
            total, longest = total + tl.sum((keys + 15) // 16), tl.maximum(longest, tl.max(keys))
        share = tl.maximum(tl.cdiv(tl.cdiv(total, shares) * 16, SPAN), 1) * SPAN  # sixteens cannot overflow
    if tl.where(whole < 0, longest, own_keys) > share:
        sequence, parts_before, pieces_before = -1, 0, 0
        for first in range(0, sequences, SEQUENCES):
            others = first + tl.arange(0, SEQUENCES)
            keys = _keys(query_starts, kv_lengths, others, others < sequences, few, behind, SPAN)
            counts = tl.where(keys > share, tl.cdiv(keys, share), 0)
            if FIXED_SPANS:  # a piece gives a part for each of its spans, and their room may run out
                spans = tl.where(keys > share, tl.cdiv(keys, SPAN), 0)
                part_ends = parts_before + tl.cumsum(spans)
                counts = tl.where(part_ends <= max_parts, counts, 0)
                parts_before += tl.sum(spans)
            numbers = item - (pieces_before + tl.cumsum(counts) - counts)
            mine = (numbers >= 0) & (numbers < counts)
            sequence += tl.sum(tl.where(mine | ((others == whole) & (counts == 0)), others + 1, 0))
            piece += tl.sum(tl.where(mine, numbers, 0))
            first_part += tl.sum(tl.where(mine, (part_ends - spans if FIXED_SPANS else item - numbers) + 1, 0))
            pieces_before += tl.sum(counts)
    return sequence, piece, share, first_part


@triton.jit
def first_key(length, queries, behind, SPAN: tl.constexpr):
    """The start of the span in which the first query's window begins."""
    return tl.maximum(length - queries - behind + 1, 0) // SPAN * SPAN


@triton.jit
def _keys(query_starts, kv_lengths, sequence, real, few, behind, SPAN: tl.constexpr):
    """Those that a decoding sequence reads, and 0 for any other."""
    queries, length = _queries(query_starts, sequence, real), tl.load(kv_lengths + sequence, real, 0)
    return tl.where((queries > 0) & (queries <= few), length - first_key(length, queries, behind, SPAN), 0)


@triton.jit
def _queries(query_starts, sequence, real):
    return tl.load(query_starts + sequence + 1, real, 0) - tl.load(query_starts + sequence, real, 0)
