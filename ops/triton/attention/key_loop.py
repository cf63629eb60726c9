# mypy: allow-untyped-decorators
"""The only code that reads the cache, and the loop over a sequence's keys."""

import triton
import triton.language as tl

from tercet.ops.triton.attention.parts import LOG2_E
from tercet.ops.triton.float8 import from_stored
from tercet.ops.triton.rowwise.activations import tanh


@triton.jit
def locate(cache: tl.tensor, table: tl.tensor, keys: tl.tensor, real: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """[keys, 1] pointers to these positions of a sequence. `cache` points at one KV head of the first block."""
    places = keys.to(tl.uint32)  # which divide in fewer instructions
    blocks = tl.load(table + places // FORM.block_size, real, 0).to(tl.int64)
    BLOCK_STRIDE: tl.constexpr = (1 if FORM.latent else 2) * FORM.kv_heads * FORM.block_size * FORM.head_size
    return cache + (blocks * BLOCK_STRIDE + places % FORM.block_size * FORM.head_size)[:, None]


@triton.jit
def load_keys(stored: tl.tensor, real: tl.tensor, DTYPE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """[keys, width], without their fronts. Those that are not `real` are zeros."""
    return _load(stored + (FORM.head_size - FORM.value_size), real, FORM.value_size, FORM.width, DTYPE, FORM)


@triton.jit
def load_fronts(stored: tl.tensor, real: tl.tensor, DTYPE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    return _load(stored, real, FORM.head_size - FORM.value_size, FORM.front_width, DTYPE, FORM)


@triton.jit
def load_values(stored: tl.tensor, real: tl.tensor, DTYPE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Not for a latent, whose values are its keys."""
    return _load(
        stored + FORM.kv_heads * FORM.block_size * FORM.head_size, real, FORM.value_size, FORM.width, DTYPE, FORM
    )


@triton.jit
def _load(
    first: tl.tensor, real: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    dims = tl.arange(0, WIDTH)[None, :]
    return from_stored(tl.load(first + dims, real[:, None] & (dims < SIZE), 0), DTYPE, FORM.float8)


@triton.jit
def attend(
    top: tl.tensor, mass: tl.tensor, total: tl.tensor, query: tl.tensor, front: tl.tensor,
    cache: tl.tensor, table: tl.tensor, begin: tl.tensor, end: tl.tensor,
    positions: tl.tensor, firsts: tl.tensor, ends: tl.tensor,
    bias: tl.tensor, reach: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    FORM: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr, chosen: tl.tensor = None,
) -> tl.tuple:  # fmt: skip
    """Adds the keys in [begin, end) to a part. Each row sees those in [firsts, ends). Scores are scaled to base 2.

    With `chosen`, keys count among the positions that it points at.
    """
    to_base_2 = scale * LOG2_E
    counts = tl.maximum(tl.minimum(ends, end) - firsts, 0).to(tl.uint32)[:, None]
    for start in range(begin, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        real = keys < end if MASKED else tl.full([KEYS], True, tl.int1)  # what lies past the end may be NaN
        stored = locate(cache, table, keys if chosen is None else tl.load(chosen + keys, real, 0), real, FORM)
        values = load_keys(stored, real, query.dtype, FORM)
        scores = tl.dot(query, tl.trans(values), input_precision="ieee")
        if FORM.value_size < FORM.head_size:
            scores = tl.dot(
                front, tl.trans(load_fronts(stored, real, query.dtype, FORM)), scores, input_precision="ieee"
            )
        if cap is not None:
            scores = tanh(scores * (1 / cap)) * cap
        if bias is not None:
            offsets = tl.minimum(tl.maximum(keys[None, :] - positions[:, None], -reach), reach)
            scores += tl.load(bias + offsets) * (1 / scale)
        if MASKED:  # a key before the first wraps round
            scores = tl.where((keys[None, :] - firsts[:, None]).to(tl.uint32) < counts, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * to_base_2)
        shares, fade = tl.exp2(tl.fma(scores, to_base_2, -new_top[:, None])), tl.exp2(top - new_top)
        if not FORM.latent:
            values = load_values(stored, real, query.dtype, FORM)
        total = tl.dot(shares.to(values.dtype), values, total * fade[:, None], input_precision="ieee")
        top, mass = new_top, mass * fade + tl.sum(shares, 1)
    return top, mass, total
