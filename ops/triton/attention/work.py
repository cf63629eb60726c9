# mypy: allow-untyped-decorators
"""How a program of attention finds its work. It reads the lengths itself, so a launch depends on shapes alone.

Sequences with many queries are cut into tiles of queries. Those that decode have their keys added up and divided into
shares. A sequence with more keys than one share is cut into pieces of that size, each for a program of its own.
"""

import triton
import triton.language as tl

from tercet.ops import interface

SEQUENCES = tl.constexpr(512)  # that are looked at together
HEIR_FIELDS = tl.constexpr(interface.HEIR_FIELDS)


@triton.jit
def find_tile(
    query_starts: tl.tensor, query_ends: tl.tensor, sequences: tl.tensor, tile: tl.tensor, few: tl.tensor,
    GROUP: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The sequence and the first row of a `tile`, counting over the sequences with more than a `few` queries.

    The tiles of a sequence cover its queries before its `query_ends`.
    """
    sequence, first_tile, tiles_before = 0, 0, 0
    for first in range(0, sequences, SEQUENCES):
        others = first + tl.arange(0, SEQUENCES)
        real = others < sequences
        covered = tl.load(query_ends + others, real, 0) - tl.load(query_starts + others, real, 0)
        tiles = tl.where(_queries(query_starts, others, real) > few, (covered * GROUP + ROWS - 1) // ROWS, 0)
        passed = (tiles_before + tl.cumsum(tiles) <= tile) & real
        sequence += tl.sum(passed.to(tl.int32))
        first_tile += tl.sum(tl.where(passed, tiles, 0))
        tiles_before += tl.sum(tiles)
    return tl.where(sequence < sequences, sequence, -1), (tile - first_tile) * ROWS


@triton.jit
def find_piece(
    query_starts: tl.tensor, kv_lengths: tl.tensor, sequences: tl.tensor, heirs: tl.tensor, num_heirs: tl.tensor,
    item: tl.tensor, few: tl.tensor, behind: tl.tensor, shares: tl.tensor, pieces: tl.tensor, max_parts: tl.tensor,
    SPAN: tl.constexpr, FIXED_SPANS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The first so many `item`s are `pieces`, and each of the others is a whole sequence, unless that is cut up.

    Returns the sequence, or a negative number for none; the piece's number in it; the keys of a share; and the first
    of the sequence's parts among the `max_parts`, or -1 if it is whole.
    """
    whole = item - pieces
    own_keys = _keys(query_starts, kv_lengths, heirs, num_heirs, whole, whole >= 0, few, behind, SPAN)
    sequence, piece, share, first_part = whole, 0, SPAN + 0, -1
    total, longest = 0, 0
    if (whole < 0) | (own_keys > SPAN):
        for first in range(0, sequences, SEQUENCES):
            others = first + tl.arange(0, SEQUENCES)
            keys = _keys(query_starts, kv_lengths, heirs, num_heirs, others, others < sequences, few, behind, SPAN)
            total, longest = total + tl.sum((keys + 15) // 16), tl.maximum(longest, tl.max(keys))
        share = tl.maximum(tl.cdiv(tl.cdiv(total, shares) * 16, SPAN), 1) * SPAN  # sixteens cannot overflow
    if tl.where(whole < 0, longest, own_keys) > share:
        sequence, parts_before, pieces_before = -1, 0, 0
        for first in range(0, sequences, SEQUENCES):
            others = first + tl.arange(0, SEQUENCES)
            keys = _keys(query_starts, kv_lengths, heirs, num_heirs, others, others < sequences, few, behind, SPAN)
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
def find_query(query_starts: tl.tensor, kv_lengths: tl.tensor, sequences: tl.tensor, token: tl.tensor) -> tl.tuple:
    """A token's sequence, and how many keys there are up to its own: none, for padding."""
    sequence = 0
    for first in range(0, sequences, SEQUENCES):
        others = first + tl.arange(0, SEQUENCES)
        real = others < sequences
        sequence += tl.sum((real & (tl.load(query_starts + others + 1, real, 0) <= token)).to(tl.int32))
    length = tl.load(kv_lengths + sequence, sequence < sequences, 0)
    later = tl.load(query_starts + sequence + 1, sequence < sequences, 0) - 1 - token.to(tl.int32)
    return sequence, tl.where(length > 0, length - later, 0)


@triton.jit
def first_key(
    heirs: tl.tensor, num_heirs: tl.tensor, sequence: tl.tensor, real: tl.tensor,
    length: tl.tensor, queries: tl.tensor, behind: tl.tensor, SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where a sequence's own reading begins: after what it shares, or at the span in which its window begins."""
    first = tl.maximum(length - queries - behind + 1, 0) // SPAN * SPAN
    if heirs is not None:
        first = tl.maximum(first, tl.load(heirs + HEIR_FIELDS * sequence, real & (sequence < num_heirs), 0))
    return first


@triton.jit
def _keys(
    query_starts: tl.tensor, kv_lengths: tl.tensor, heirs: tl.tensor, num_heirs: tl.tensor,
    sequence: tl.tensor, real: tl.tensor, few: tl.tensor, behind: tl.tensor, SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Those that a decoding sequence reads, and 0 for any other."""
    queries, length = _queries(query_starts, sequence, real), tl.load(kv_lengths + sequence, real, 0)
    first = first_key(heirs, num_heirs, sequence, real, length, queries, behind, SPAN)
    return tl.where((queries > 0) & (queries <= few), length - first, 0)


@triton.jit
def _queries(query_starts: tl.tensor, sequence: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.load(query_starts + sequence + 1, real, 0) - tl.load(query_starts + sequence, real, 0)
