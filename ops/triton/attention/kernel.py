# mypy: allow-untyped-decorators
"""One kernel of attention, which is launched in three roles, and one that joins the parts of a split sequence.

A sequence's keys are cut into spans, whose parts are merged left to right. The keys that it shares with others come
first: a launch before has left their parts, and the sequence *inherits* them.

When deterministic, spans and key tiles lie at fixed positions, and one compiled kernel serves every role and step. So a
row's bits depend neither on its neighbours nor on which programs computed its parts.
"""

import triton
import triton.language as tl

from tercet.ops import interface
from tercet.ops.triton.attention.key_loop import attend
from tercet.ops.triton.attention.parts import mean, merge, merge_stored, no_part, store_part
from tercet.ops.triton.attention.work import HEIR_FIELDS, find_piece, find_tile, first_key
from tercet.ops.triton.launch import wait_for_inputs

PROMPTS = tl.constexpr(0)  # the role for sequences with many queries
DECODING = tl.constexpr(1)  # for those with few
SHARED = tl.constexpr(2)  # for the tasks of `SharedPrefixes`, each of which stands for a sequence
TASK_FIELDS = tl.constexpr(interface.TASK_FIELDS)
MEMBER_FIELDS = tl.constexpr(interface.MEMBER_FIELDS)
JOIN_FIELDS = tl.constexpr(4)  # a piece's first token, its queries, its sequence's first part, and their number
INHERITED_TOGETHER = tl.constexpr(8192)  # floats of parts that a program loads at a time


@triton.jit(
    do_not_specialize=[
        "tasks", "members", "heirs", "num_heirs", "key_ends", "query_starts", "query_ends", "kv_lengths", "tables",
        "table_stride", "sequences", "few", "tiles_each", "shares", "pieces", "max_parts", "ahead", "behind", "role",
    ]
)  # fmt: skip
def _attention(
    q: tl.tensor, q_stride: tl.tensor, cache: tl.tensor, out: tl.tensor,
    query_starts: tl.tensor, query_ends: tl.tensor, kv_lengths: tl.tensor, key_ends: tl.tensor, sequences: tl.tensor,
    tables: tl.tensor, table_stride: tl.tensor, few: tl.tensor, ahead: tl.tensor, behind: tl.tensor,
    bias: tl.tensor, reach: tl.tensor, sinks: tl.tensor, scale: tl.tensor, cap: tl.tensor, value_scale: tl.tensor,
    shared_parts: tl.tensor, tasks: tl.tensor, members: tl.tensor, heirs: tl.tensor, num_heirs: tl.tensor,
    parts: tl.tensor, max_parts: tl.tensor, joins: tl.tensor, pieces: tl.tensor, tiles_each: tl.tensor,
    shares: tl.tensor, role: tl.tensor,
    FORM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SPAN: tl.constexpr, FIXED_SPANS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one KV head, and ROWS of one sequence's (query, head of the group) pairs.

    What only another role needs is None, so that its code is left out: `tasks`, and `parts` with `joins`.
    """
    wait_for_inputs()
    kv_head, index = tl.program_id(0) % FORM.kv_heads, tl.program_id(0) // FORM.kv_heads
    item, piece, share, first_part = 0, 0, 0, -1
    first_row, task_part = 0, -1
    if tasks is not None and (not FIXED_SPANS or role == SHARED):
        task = tasks + TASK_FIELDS * index
        sequence, first_token, queries = tl.load(task), tl.load(task + 1), tl.load(task + 2)
        origin, length, task_part = tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
    else:
        if parts is not None and role == DECODING:
            item, first_row = index // tiles_each, index % tiles_each * ROWS
            sequence, piece, share, first_part = find_piece(
                query_starts, kv_lengths, sequences, heirs, num_heirs, item, few, behind, shares, pieces, max_parts,
                SPAN, FIXED_SPANS,
            )  # fmt: skip
        else:  # late tiles see the most keys, so they start first
            tile = tl.num_programs(0) // FORM.kv_heads - 1 - index
            sequence, first_row = find_tile(query_starts, query_ends, sequences, tile, few, FORM.group, ROWS)
        first_token = tl.load(query_starts + sequence, sequence >= 0, 0)
        queries = tl.load(query_starts + sequence + 1, sequence >= 0, 0) - first_token
        length = tl.load(kv_lengths + sequence, sequence >= 0, 0)
        origin = first_key(heirs, num_heirs, sequence, sequence >= 0, length, queries, behind, SPAN)

    size = SPAN if FIXED_SPANS else tl.where(first_part < 0, length + 1, share)
    spans = tl.maximum(length - origin - 1, 0) // size + 1
    if parts is not None and (item < pieces) & (kv_head == 0) & (first_row == 0):
        tl.store(joins + JOIN_FIELDS * item, first_token)
        tl.store(joins + JOIN_FIELDS * item + 1, tl.where(piece == 0, queries, 0))
        tl.store(joins + JOIN_FIELDS * item + 2, first_part)
        tl.store(joins + JOIN_FIELDS * item + 3, spans)
    if (first_row >= queries * FORM.group) | ((role == DECODING) & (queries > few)):
        return

    first_inherited, inherited = 0, 0
    if heirs is not None:
        inherits = (sequence < num_heirs) & (piece == 0)
        first_inherited = tl.load(heirs + HEIR_FIELDS * sequence + 1, inherits, 0)
        inherited = tl.load(heirs + HEIR_FIELDS * sequence + 2, inherits, 0)
    cache += kv_head * (FORM.block_size * FORM.head_size)
    tables += sequence.to(tl.int64) * table_stride
    # Drafts are rare, so a decoding program takes their rows in turn, and no programs are launched for them.
    end = tl.where(role == PROMPTS, first_row + 1, queries * FORM.group)
    for first in range(first_row, end, tiles_each * ROWS):
        _attend_rows(
            q, q_stride, cache, out, key_ends, tables, few, ahead, behind, bias, reach, sinks, scale, cap, value_scale,
            shared_parts, members, heirs, task_part, first_inherited, inherited, parts, first_part, piece, share,
            kv_head, first, first_token, queries, length, origin, size, spans, FORM, ROWS, KEYS, FIXED_SPANS,
        )  # fmt: skip


@triton.jit
def _attend_rows(
    q: tl.tensor, q_stride: tl.tensor, cache: tl.tensor, out: tl.tensor, key_ends: tl.tensor, table: tl.tensor,
    few: tl.tensor, ahead: tl.tensor, behind: tl.tensor,
    bias: tl.tensor, reach: tl.tensor, sinks: tl.tensor, scale: tl.tensor, cap: tl.tensor, value_scale: tl.tensor,
    shared_parts: tl.tensor, members: tl.tensor, heirs: tl.tensor, task_part: tl.tensor,
    first_inherited: tl.tensor, inherited: tl.tensor,
    parts: tl.tensor, first_part: tl.tensor, piece: tl.tensor, share: tl.tensor,
    kv_head: tl.tensor, first_row: tl.tensor, first_token: tl.tensor, queries: tl.tensor, length: tl.tensor,
    origin: tl.tensor, size: tl.tensor, spans: tl.tensor,
    FORM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, FIXED_SPANS: tl.constexpr,
) -> None:  # fmt: skip
    """In a shared task, `first_token` counts among the `members`, and `task_part` is not negative."""
    rows = first_row + tl.arange(0, ROWS)
    real = rows < queries * FORM.group
    numbers = rows // FORM.group  # of the rows' queries
    heads = kv_head * FORM.group + rows % FORM.group
    if members is not None and (not FIXED_SPANS or task_part >= 0):
        member = members + MEMBER_FIELDS * (first_token + tl.minimum(numbers, queries - 1))
        tokens, positions = tl.load(member), tl.load(member + 1)
        earliest, latest = tl.min(positions), tl.max(positions)
    else:
        tokens, positions = first_token + numbers, length - queries + numbers
        earliest = length - queries + first_row // FORM.group
        latest = tl.minimum(length - queries + (first_row + ROWS - 1) // FORM.group, length - 1)
    tokens = tokens.to(tl.int64)

    dims = tl.arange(0, FORM.width)[None, :]
    inside = real[:, None] & (dims < FORM.value_size)
    q += (tokens * q_stride + heads * FORM.head_size)[:, None]
    query, front = tl.load(q + (FORM.head_size - FORM.value_size) + dims, inside, 0.0), None
    if FORM.value_size < FORM.head_size:
        front_dims = tl.arange(0, FORM.front_width)[None, :]
        front = tl.load(q + front_dims, real[:, None] & (front_dims < FORM.head_size - FORM.value_size), 0.0)

    # Some row sees each key in [low, high), and each row those in [firsts, ends).
    low = tl.maximum(tl.maximum(earliest - behind + 1, 0) // KEYS * KEYS, origin)
    high = tl.minimum(latest + ahead + 1, length)
    firsts, ends = tl.maximum(positions - behind + 1, 0), positions + ahead + 1
    if FORM.chunked:
        low = tl.maximum(tl.maximum(earliest, 0) // behind * behind // KEYS * KEYS, origin)
        firsts = tl.maximum(positions, 0) // behind * behind
    if key_ends is not None:
        ends = tl.load(key_ends + tokens, real, 0)
        high = tl.minimum(tl.max(ends), length)
    if bias is not None:
        bias += (heads * (2 * reach + 1) + reach)[:, None]

    if heirs is not None:
        TOGETHER: tl.constexpr = max(1, INHERITED_TOGETHER // (ROWS * FORM.width))
        places = (first_inherited + numbers * inherited) * FORM.heads + heads
        top, mass, total = merge_stored(shared_parts, places, FORM.heads, inherited, real, ROWS, FORM.width, TOGETHER)
    else:
        top, mass, total = no_part(ROWS, FORM.width)

    if parts is None:  # the keys that all rows see need no mask
        clear = tl.where(latest < behind, tl.maximum(tl.minimum(earliest + ahead + 1, length), 0) // KEYS * KEYS, low)
        for masked in tl.static_range(2):
            begin, end = clear if masked else low, high if masked else clear
            top, mass, total = attend(
                top, mass, total, query, front, cache, table, begin, end, positions, firsts, ends,
                bias, reach, scale, cap, FORM, KEYS, masked,
            )  # fmt: skip
    else:
        each = tl.where(first_part < 0, spans, share // size)
        for span in range(piece * each, tl.minimum((piece + 1) * each, spans)):
            begin, end = tl.maximum(origin + span * size, low), tl.minimum(origin + (span + 1) * size, high)
            if FIXED_SPANS:
                part_top, part_mass, part = no_part(ROWS, FORM.width)
                part_top, part_mass, part = attend(
                    part_top, part_mass, part, query, front, cache, table, begin, end, positions, firsts, ends,
                    bias, reach, scale, cap, FORM, KEYS, True,
                )  # fmt: skip
                top, mass, total = merge(top, mass, total, part_top, part_mass, part)
            else:  # it is the program's only span
                top, mass, total = attend(
                    top, mass, total, query, front, cache, table, begin, end, positions, firsts, ends,
                    bias, reach, scale, cap, FORM, KEYS, True,
                )  # fmt: skip
            if first_part >= 0:
                slots = (first_part + span) * few + numbers
                store_part(parts, slots * FORM.heads + heads, real, top, mass, total, FORM.width)
                top, mass, total = no_part(ROWS, FORM.width)

    if members is not None and (not FIXED_SPANS or task_part >= 0):
        first_slots = tl.load(members + MEMBER_FIELDS * (first_token + numbers) + 2, real, 0)
        store_part(shared_parts, (first_slots + task_part) * FORM.heads + heads, real, top, mass, total, FORM.width)
    elif first_part < 0:
        results = out + ((tokens * FORM.heads + heads) * FORM.value_size)[:, None]
        result = mean(top, mass, total, None if sinks is None else tl.load(sinks + heads), value_scale)
        tl.store(results + dims, result, inside)


@triton.jit(do_not_specialize=["few"])
def _join(
    parts: tl.tensor, joins: tl.tensor, sinks: tl.tensor, value_scale: tl.tensor, out: tl.tensor, few: tl.tensor,
    FORM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes ROWS heads of one piece's sequence, if that piece is the first."""
    wait_for_inputs()
    joins += JOIN_FIELDS * tl.program_id(0)
    first_token, queries, first_part, spans = tl.load(joins), tl.load(joins + 1), tl.load(joins + 2), tl.load(joins + 3)
    heads = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), FORM.heads - 1)
    dims = tl.arange(0, FORM.width)[None, :]
    every_row = tl.full([ROWS], True, tl.int1)
    for query in range(queries):
        places = (first_part * few + query) * FORM.heads + heads
        top, mass, total = merge_stored(parts, places, few * FORM.heads, spans, every_row, ROWS, FORM.width, 8)
        results = out + (((first_token + query).to(tl.int64) * FORM.heads + heads) * FORM.value_size)[:, None]
        result = mean(top, mass, total, None if sinks is None else tl.load(sinks + heads), value_scale)
        tl.store(results + dims, result, dims < FORM.value_size)
