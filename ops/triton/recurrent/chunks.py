# mypy: allow-untyped-decorators
"""The scan of a prompt, a chunk of tokens at a time, as products on tensor cores. It rounds more than `stepwise.py`.

Token t decays a head's state S by exp(g_t), and adds the product of its key and its update. Let G be the running sum
of g within a chunk, S the state before the chunk, and U the chunk's updates, one in each row. Then

    out    = exp(G) Q S + P U,    where P[i, j] = exp(G_i - G_j) q_i.k_j for j <= i
    next S = exp(G_last) S + (exp(G_last - G) K)^T U

Mamba 2's updates are its values, and its steps scale its keys. In a delta net an update depends on the earlier ones:

    U = (I + A)^-1 beta (V - exp(G) K S),    where A[i, j] = beta_i exp(G_i - G_j) k_i.k_j for j < i

P and the inverse need no state, so one kernel makes them for all chunks at once. Another then walks through each
sequence's chunks with the state in registers. Queries and keys enter the products as they are stored, and their lengths
and the decays scale the results in float32. Which sequences are long enough is decided on the device, so a graph serves
any step.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Recurrence, StateLayout
from tercet.ops.triton import tiles
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.recurrent.common import count_of, is_chunked, softplus, span_of
from tercet.ops.triton.tiles import Card, Tile, cdiv, next_power_of_2

SEARCH = tl.constexpr(256)  # sequences that a program looks through at a time
SMALLEST_PRODUCT = 16  # in each dimension
# The planes of `scales`, each [heads, tokens].
QUERY_SCALE = tl.constexpr(0)  # of what a query reads in the state before its chunk
KEY_SCALE = tl.constexpr(1)  # the same for a key
UPDATE_SCALE = tl.constexpr(2)  # of what an update adds to the state after its chunk
CHUNK_DECAY = tl.constexpr(3)
PLANES = 4


class Chunking(NamedTuple):
    tile: Tile  # its rows are a chunk's tokens
    operands: torch.dtype  # of the products. float32 stands for TF32
    programs: int  # that keep the card busy


def chunking_for(card: Card, k: Tensor, layout: StateLayout) -> Chunking | None:
    """None if no sequence can go in chunks."""
    if not card.uses_tensor_cores(k.dtype):
        return None
    tokens, _, key_size = k.shape
    operands = torch.bfloat16
    if k.dtype == torch.float16:  # a state can exceed its range. TF32 has as many digits, and float32's range
        operands = torch.float32
    key_bytes = next_power_of_2(key_size) * operands.itemsize
    tile = next((tile for most, tile in tiles.CHUNKED_SCAN.items() if key_bytes <= most), None)
    if tile is None or (layout.max_query_length or tokens) < tile.rows:
        return None
    return Chunking(tile, operands, tiles.CHUNKED_SCAN_WAVES * card.processors)


def scan_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    steps: Tensor,
    betas: Tensor | None,
    recurrence: Recurrence,
    state: Tensor,
    layout: StateLayout,
    out: Tensor,
    chunking: Chunking,
) -> None:
    """As `Ops.scan`, for the sequences that `is_chunked`. Their states must hold their accepted drafts already."""
    tokens, heads, value_size = v.shape
    _, key_heads, key_size = k.shape
    sequences = len(layout.rows)
    tile = chunking.tile
    mixes = v.new_empty(tokens, heads, tile.rows, dtype=chunking.operands)  # each token's row of P
    inverses = None if betas is None else torch.empty_like(mixes)  # and of the inverse, times beta
    scales = v.new_empty(PLANES, heads, tokens, dtype=torch.float32)
    sizes = {
        "HEADS": heads,
        "SHARING": heads // key_heads,
        "KEY": key_size,
        "DIMS": max(SMALLEST_PRODUCT, next_power_of_2(key_size)),
        "CHUNK": tile.rows,
    }
    _prepare_chunks[cdiv(tokens, tile.rows), heads](
        q, k, steps, betas, recurrence.rates, recurrence.step_bias, mixes, inverses, scales,
        layout.query_starts, layout.rows, layout.drafts, sequences, tokens,
        q.stride(0), k.stride(0), steps.stride(0), 0 if betas is None else betas.stride(0),
        **sizes, LEVELS=tile.rows.bit_length() - 1, num_warps=tile.warps, num_stages=1, **options(),
    )  # fmt: skip
    parts = cdiv(value_size, tile.columns) * heads
    teams = min(sequences, tokens // tile.rows, cdiv(chunking.programs, parts))
    _scan_chunks[parts, teams](
        q, k, v, recurrence.skip, mixes, inverses, scales, state, out,
        layout.query_starts, layout.rows, layout.drafts, sequences, tokens,
        q.stride(0), k.stride(0), v.stride(0), state.stride(0),
        **sizes, VALUE=value_size, COLUMNS=tile.columns, num_warps=tile.warps, num_stages=tile.stages, **options(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["query_starts", "state_rows", "all_drafts", "sequences", "num_tokens"])
def _prepare_chunks(
    q: tl.tensor, k: tl.tensor, steps: tl.tensor, betas: tl.tensor, rates: tl.tensor, step_bias: tl.tensor,
    mixes: tl.tensor, inverses: tl.tensor, scales: tl.tensor,
    query_starts: tl.tensor, state_rows: tl.tensor, all_drafts: tl.tensor, sequences: tl.tensor, num_tokens: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, step_stride: tl.tensor, beta_stride: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, DIMS: tl.constexpr, CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head, and the chunks that begin within CHUNK tokens of the batch.

    A chunked sequence is at least that long, so it has the first of those tokens, or the last, or none.
    """
    wait_for_inputs()
    OPERANDS: tl.constexpr = mixes.dtype.element_ty
    head = tl.program_id(1)
    begin = tl.program_id(0) * CHUNK
    end = tl.minimum(begin + CHUNK, num_tokens)
    first_sequence = _sequence_with(begin, query_starts, sequences)
    last_sequence = _sequence_with(end - 1, query_starts, sequences)
    for sequence in range(first_sequence, last_sequence + 1, tl.maximum(last_sequence - first_sequence, 1)):
        first, count, _ = span_of(query_starts, state_rows, sequence)
        start = first + tl.cdiv(tl.maximum(begin - first, 0), CHUNK) * CHUNK
        if is_chunked(count, count_of(all_drafts, sequence), CHUNK) & (start < tl.minimum(first + count, end)):
            places = tl.arange(0, CHUNK)
            tokens = start + places
            real = tokens < first + count
            query = _rows(q + head // SHARING * KEY, tokens, real, q_stride, KEY, DIMS).to(OPERANDS)
            key = _rows(k + head // SHARING * KEY, tokens, real, k_stride, KEY, DIMS).to(OPERANDS)
            raw_step = tl.load(steps + tokens * step_stride + head, real, 0.0).to(tl.float32)
            step = tl.where(real, softplus(raw_step + tl.load(step_bias + head)), 0.0)
            log_decays = tl.cumsum(-tl.load(rates + head) * step, 0)
            last_log_decay = tl.min(log_decays, 0)
            causal = places[:, None] >= places[None, :]
            decays = tl.exp(tl.where(causal, log_decays[:, None] - log_decays[None, :], -float("inf")))

            entries = (tokens[:, None] * HEADS + head) * CHUNK + places[None, :]
            if betas is None:
                query_scale = tl.full([CHUNK], 1, tl.float32)
                key_scale = step
            else:
                query_scale = _inverse_lengths(query) * KEY**-0.5
                key_scale = _inverse_lengths(key)
            mix = _product(query, tl.trans(key)) * decays * query_scale[:, None] * key_scale[None, :]
            tl.store(mixes + entries, mix, real[:, None])

            own_scales = scales + head * num_tokens + tokens
            plane = HEADS * num_tokens
            tl.store(own_scales + QUERY_SCALE * plane, tl.exp(log_decays) * query_scale, real)
            tl.store(own_scales + KEY_SCALE * plane, tl.exp(log_decays) * key_scale, real)
            tl.store(own_scales + UPDATE_SCALE * plane, tl.exp(last_log_decay - log_decays) * key_scale, real)
            tl.store(scales + CHUNK_DECAY * plane + head * num_tokens + start, tl.exp(last_log_decay))

            if betas is not None:  # last, as the inverse needs all the registers
                beta = 1 / (1 + tl.exp(-tl.load(betas + tokens * beta_stride + head, real, 0.0).to(tl.float32)))
                overlaps = _product(key, tl.trans(key)) * decays * (beta * key_scale)[:, None] * key_scale[None, :]
                tl.store(inverses + entries, _inverse(overlaps, LEVELS) * beta[None, :], real[:, None])


@triton.jit
def _sequence_with(token: tl.tensor, query_starts: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    ended = tl.full([], 0, tl.int32)
    for start in range(0, sequences, SEARCH):
        candidates = start + tl.arange(0, SEARCH)
        ends = tl.load(query_starts + candidates + 1, candidates < sequences, token + 1)
        ended += tl.sum((ends <= token).to(tl.int32), 0)
    return ended


@triton.jit
def _inverse_lengths(rows: tl.tensor) -> tl.tensor:
    rows = rows.to(tl.float32)
    return tl.rsqrt(tl.sum(rows * rows, 1) + 1e-6)


@triton.jit
def _inverse(matrix: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Of the identity plus what lies below the diagonal of `matrix`, which has 2 ** LEVELS rows.

    Blocks on the diagonal double in each round, as [[X, 0], [B, Y]] has the inverse [[X', 0], [-Y' B X', Y']].
    """
    SIZE: tl.constexpr = matrix.shape[0]
    rows = tl.arange(0, SIZE)[:, None]
    columns = tl.arange(0, SIZE)[None, :]
    below = tl.where(rows > columns, matrix, 0.0)
    inverse = tl.where(rows == columns, 1.0, tl.where(rows // 2 == columns // 2, -below, 0.0))
    for level in range(1, LEVELS):
        between_blocks = tl.where((rows ^ columns) >> level == 1, below, 0.0)
        inverse -= _product(_product(inverse, between_blocks), inverse)
    return inverse


@triton.jit(do_not_specialize=["query_starts", "state_rows", "all_drafts", "sequences", "num_tokens"])
def _scan_chunks(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, skip: tl.tensor, mixes: tl.tensor, inverses: tl.tensor,
    scales: tl.tensor, state: tl.tensor, out: tl.tensor,
    query_starts: tl.tensor, state_rows: tl.tensor, all_drafts: tl.tensor, sequences: tl.tensor, num_tokens: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, state_stride: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, DIMS: tl.constexpr, CHUNK: tl.constexpr,
    VALUE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some columns of one head. A team of programs has all of them, and teams take sequences in turn.

    Most sequences of a step may only decode, and a program for each of those would cost more than the prompts do.
    """
    wait_for_inputs()
    SLICES: tl.constexpr = (VALUE + COLUMNS - 1) // COLUMNS
    head = tl.program_id(0) // SLICES
    columns = tl.program_id(0) % SLICES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    dims = tl.arange(0, DIMS)[:, None]
    for search_start in range(0, sequences, SEARCH):
        candidates = search_start + tl.arange(0, SEARCH)
        exists = candidates < sequences
        counts = tl.load(query_starts + candidates + 1, exists, 0) - tl.load(query_starts + candidates, exists, 0)
        drafts = count_of(all_drafts, tl.minimum(candidates, sequences - 1))
        ranks = tl.cumsum(is_chunked(counts, drafts, CHUNK).to(tl.int32), 0)  # the chunked ones so far
        for rank in range(tl.program_id(1), tl.max(ranks, 0), tl.num_programs(1)):
            sequence = search_start + tl.sum((ranks <= rank).to(tl.int32), 0)
            first, count, row = span_of(query_starts, state_rows, sequence)
            stored = state + row * state_stride + (head * KEY + dims) * VALUE + columns
            live = (dims < KEY) & (columns < tl.where(row > 0, VALUE, 0))
            memory = tl.load(stored, live, 0.0)
            for done in range(0, count, CHUNK):
                memory = _scan_chunk(
                    q + head // SHARING * KEY, k + head // SHARING * KEY, v + head * VALUE, skip, mixes, inverses,
                    scales + head * num_tokens, out, memory, head, columns, first + done, count - done, row > 0,
                    q_stride, k_stride, v_stride, HEADS * num_tokens, HEADS, KEY, CHUNK, VALUE,
                )  # fmt: skip
            tl.store(stored, memory, live)


@triton.jit
def _scan_chunk(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, skip: tl.tensor, mixes: tl.tensor, inverses: tl.tensor,
    scales: tl.tensor, out: tl.tensor, memory: tl.tensor, head: tl.tensor, columns: tl.tensor, start: tl.tensor,
    tokens_left: tl.tensor, has_state: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor, plane: tl.tensor,
    HEADS: tl.constexpr, KEY: tl.constexpr, CHUNK: tl.constexpr, VALUE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Write the chunk's outputs, and return the state after it. `q`, `k`, `v` and `scales` are the head's own."""
    OPERANDS: tl.constexpr = mixes.dtype.element_ty
    DIMS: tl.constexpr = memory.shape[0]
    places = tl.arange(0, CHUNK)
    tokens = start + places
    real = places < tokens_left
    real_values = real[:, None] & (columns < VALUE)
    entries = (tokens[:, None] * HEADS + head) * CHUNK + places[None, :]
    query = _rows(q, tokens, real, q_stride, KEY, DIMS).to(OPERANDS)
    key = _rows(k, tokens, real, k_stride, KEY, DIMS).to(OPERANDS)
    value = tl.load(v + tokens[:, None] * v_stride + columns, real_values, 0.0).to(tl.float32)
    before = memory.to(OPERANDS)

    update = value
    if inverses is not None:
        known = _product(key, before) * tl.load(scales + KEY_SCALE * plane + tokens, real, 0.0)[:, None]
        update = _product(tl.load(inverses + entries, real[:, None], 0.0), (value - known).to(OPERANDS))

    recalled = _product(query, before) * tl.load(scales + QUERY_SCALE * plane + tokens, real, 0.0)[:, None]
    recalled = _product(tl.load(mixes + entries, real[:, None], 0.0), update.to(OPERANDS), recalled)
    if skip is not None:
        recalled += tl.load(skip + head) * value
    tl.store(out + (tokens[:, None] * HEADS + head) * VALUE + columns, tl.where(has_state, recalled, 0.0), real_values)

    update *= tl.load(scales + UPDATE_SCALE * plane + tokens, real, 0.0)[:, None]
    return _product(tl.trans(key), update.to(OPERANDS), memory * tl.load(scales + CHUNK_DECAY * plane + start))


@triton.jit
def _rows(
    x: tl.tensor, tokens: tl.tensor, real: tl.tensor, stride: tl.tensor, KEY: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    """[tokens, DIMS] queries or keys, with zeros for padding."""
    dims = tl.arange(0, DIMS)[None, :]
    return tl.load(x + tokens[:, None] * stride + dims, real[:, None] & (dims < KEY), 0.0)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, start: tl.tensor = None) -> tl.tensor:
    return tl.dot(left, right, start, input_precision="tf32")
