# mypy: allow-untyped-decorators
"""Attention over chosen keys. No two tokens read the same, so the rows of a product are the heads of one token.

In a step with few tokens their keys are cut into pieces, so that all processors work. `deterministic` never cuts them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Layout
from tercet.ops.triton import float8, tiles
from tercet.ops.triton.attention.choice import NO_KEY
from tercet.ops.triton.attention.form import form_of
from tercet.ops.triton.attention.key_loop import attend
from tercet.ops.triton.attention.paged import JOIN_HEADS
from tercet.ops.triton.attention.parts import TRAILER, mean, merge_stored, no_part, store_part
from tercet.ops.triton.attention.work import find_query
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.tiles import Card, cdiv

COUNTED_TOGETHER = tl.constexpr(1024)


def sparse_attention(
    q: Tensor,
    cache: Tensor,
    layout: Layout,
    chosen: Tensor,
    scale: float,
    card: Card,
    *,
    deterministic: bool,
    value_size: int | None,
    value_scale: float,
) -> Tensor:
    tokens, heads, head_size = q.shape
    form = form_of(heads, cache.shape[1:], cache.dtype, value_size)
    tile = tiles.attention_tile(card, q.dtype, tiles.decoding_phase(form.group), head_size)
    tiles_each = form.kv_heads * cdiv(form.group, tile.rows)
    pieces = 1
    if not deterministic:
        room = card.processors * tiles.PROGRAMS_PER_PROCESSOR // (tokens * tiles_each)
        pieces = max(1, min(room, chosen.shape[1] // tiles.MIN_SPAN))

    out = q.new_empty((tokens, heads * form.value_size))
    parts = q.new_empty((tokens * pieces if pieces > 1 else 0, heads, form.width + TRAILER.value), dtype=torch.float32)
    _sparse_attention[tokens * tiles_each, pieces](
        q, q.stride(0), float8.for_kernel(cache), out, parts, chosen, layout.query_starts, layout.kv_lengths,
        len(layout.kv_lengths), layout.block_tables, layout.block_tables.stride(0), float(scale), value_scale,
        FORM=form, CHOSEN=chosen.shape[1], ROWS=tile.rows, KEYS=tile.columns,
        num_warps=tile.warps, num_stages=tile.stages, **options(),
    )  # fmt: skip
    if pieces > 1:
        _join_pieces[tokens, cdiv(heads, JOIN_HEADS)](
            parts, out, pieces, value_scale, FORM=form, ROWS=JOIN_HEADS, **options()
        )
    return out


@triton.jit(do_not_specialize=["query_starts", "kv_lengths", "sequences", "tables", "table_stride"])
def _sparse_attention(
    q: tl.tensor, q_stride: tl.tensor, cache: tl.tensor, out: tl.tensor, parts: tl.tensor, chosen: tl.tensor,
    query_starts: tl.tensor, kv_lengths: tl.tensor, sequences: tl.tensor, tables: tl.tensor, table_stride: tl.tensor,
    scale: tl.tensor, value_scale: tl.tensor,
    FORM: tl.constexpr, CHOSEN: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes ROWS of one token's heads that share a KV head, and one piece of its keys."""
    wait_for_inputs()
    TILES: tl.constexpr = (FORM.group + ROWS - 1) // ROWS
    token = (tl.program_id(0) // (TILES * FORM.kv_heads)).to(tl.int64)
    kv_head = tl.program_id(0) // TILES % FORM.kv_heads
    rows = tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    real, heads = rows < FORM.group, kv_head * FORM.group + rows
    sequence, _ = find_query(query_starts, kv_lengths, sequences, token)

    chosen += token * CHOSEN
    count = 0
    for first in range(0, CHOSEN, COUNTED_TOGETHER):
        columns = first + tl.arange(0, COUNTED_TOGETHER)
        count += tl.sum((tl.load(chosen + columns, columns < CHOSEN, NO_KEY) != NO_KEY).to(tl.int32))
    piece, pieces = tl.program_id(1), tl.num_programs(1)
    share = tl.cdiv(tl.cdiv(count, pieces), KEYS) * KEYS

    q += (token * q_stride + heads * FORM.head_size)[:, None]
    FRONT: tl.constexpr = FORM.head_size - FORM.value_size
    dims = tl.arange(0, FORM.width)[None, :]
    query, front = tl.load(q + FRONT + dims, real[:, None] & (dims < FORM.value_size), 0.0), None
    if FRONT > 0:
        front_dims = tl.arange(0, FORM.front_width)[None, :]
        front = tl.load(q + front_dims, real[:, None] & (front_dims < FRONT), 0.0)
    cache += kv_head * (FORM.block_size * FORM.head_size)
    table = tables + sequence.to(tl.int64) * table_stride
    firsts = tl.full([ROWS], 0, tl.int32)
    top, mass, total = no_part(ROWS, FORM.width)
    top, mass, total = attend(
        top, mass, total, query, front, cache, table, piece * share, tl.minimum((piece + 1) * share, count),
        None, firsts, firsts + count, None, None, scale, None, FORM, KEYS, True, chosen,
    )  # fmt: skip
    if pieces > 1:
        store_part(parts, (token * pieces + piece) * FORM.heads + heads, real, top, mass, total, FORM.width)
    else:
        _store_mean(out, token, heads, real, top, mass, total, value_scale, FORM)


@triton.jit(do_not_specialize=["pieces"])
def _join_pieces(
    parts: tl.tensor, out: tl.tensor, pieces: tl.tensor, value_scale: tl.tensor, FORM: tl.constexpr, ROWS: tl.constexpr
) -> None:
    wait_for_inputs()
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    real, places = heads < FORM.heads, token * pieces * FORM.heads + heads
    top, mass, total = merge_stored(parts, places, FORM.heads, pieces, real, ROWS, FORM.width, 8)
    _store_mean(out, token, heads, real, top, mass, total, value_scale, FORM)


@triton.jit
def _store_mean(
    out: tl.tensor, token: tl.tensor, heads: tl.tensor, real: tl.tensor, top: tl.tensor, mass: tl.tensor,
    total: tl.tensor, value_scale: tl.tensor, FORM: tl.constexpr,
) -> None:  # fmt: skip
    dims = tl.arange(0, FORM.width)[None, :]
    results = out + ((token * FORM.heads + heads) * FORM.value_size)[:, None]
    tl.store(results + dims, mean(top, mass, total, None, value_scale), real[:, None] & (dims < FORM.value_size))
