# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Sampling without a sort. One program takes one row of logits, so no result depends on the batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.triton.tiles import SEARCH_BLOCK, VOCAB_BLOCK

INF = tl.constexpr(float("inf"))


def log_normalizer(logits: Tensor) -> Tensor:
    rows, vocab = logits.shape
    out = logits.new_empty(rows)
    _log_normalizer[(rows,)](logits, out, vocab, BLOCK=VOCAB_BLOCK, num_warps=16, enable_fp_fusion=False)
    return out


@triton.jit
def _log_normalizer(logits, out, vocab, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    # Each lane keeps its own highest logit and sum, so that the loop waits for nothing but its loads.
    tops, masses = tl.full([BLOCK], -3.4028234e38, tl.float32), tl.full([BLOCK], 0, tl.float32)
    for start in tl.range(0, vocab, BLOCK, num_stages=3):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(logits + row * vocab + ids, ids < vocab, 0.0)
        x = tl.where(ids < vocab, tl.where(tl.abs(x) < INF, x, float("nan")), -INF)
        fade = tl.exp(-tl.abs(x - tops))
        masses = tl.where(x > tops, masses * fade + 1, masses + fade)
        tops = tl.where(x > tops, x, tops)
    top = tl.max(tops)
    tl.store(out + row, top + tl.log(tl.sum(masses * tl.exp(tops - top))))


def truncate(logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    rows, vocab = logits.shape
    _truncate[(rows,)](logits, top_k, top_p, vocab, BLOCK=SEARCH_BLOCK, num_warps=8, enable_fp_fusion=False)


@triton.jit(do_not_specialize=["top_ks", "top_ps"])
def _truncate(logits, top_ks, top_ps, vocab, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * vocab
    top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
    floor = tl.full([], 0, tl.uint32)
    if (top_k > 0) & (top_k < vocab):
        floor = _search(logits, vocab, top_k.to(tl.float32), None, BLOCK)
    if top_p < 1:
        lanes = tl.full([BLOCK], -INF, tl.float32)
        for start in tl.range(0, vocab, BLOCK, num_stages=4):
            ids = start + tl.arange(0, BLOCK)
            lanes = tl.maximum(lanes, tl.load(logits + ids, ids < vocab, -INF))
        top = tl.max(lanes)
        lanes = tl.full([BLOCK], 0, tl.float32)
        for start in tl.range(0, vocab, BLOCK, num_stages=4):
            ids = start + tl.arange(0, BLOCK)
            x = tl.load(logits + ids, ids < vocab, -INF)
            lanes += tl.where(_ordinal(x) >= floor, tl.exp(x - top), 0.0)
        # The best token weighs 1, so a goal of at least a half keeps it.
        floor = tl.maximum(floor, _search(logits, vocab, tl.maximum(top_p * tl.sum(lanes), 0.5), top, BLOCK))
    if floor > 0:
        for start in tl.range(0, vocab, BLOCK, num_stages=4):
            ids = start + tl.arange(0, BLOCK)
            x = tl.load(logits + ids, ids < vocab, INF)
            tl.store(logits + ids, -INF, (_ordinal(x) < floor) & (x < INF))


@triton.jit
def _search(logits, vocab, goal, top, BLOCK: tl.constexpr):
    """The highest ordinal such that the tokens at or above it weigh `goal`, found four bits a pass.

    A token weighs exp(logit - top), or 1 without a `top`.
    """
    floor = tl.full([], 0, tl.uint32)
    step = tl.full([], 1 << 28, tl.uint32)
    for _ in range(8):
        candidates = floor + tl.arange(0, 16).to(tl.uint32) * step
        weights = tl.full([16, BLOCK], 0, tl.float32)
        for start in tl.range(0, vocab, BLOCK, num_stages=4):
            ids = start + tl.arange(0, BLOCK)[None, :]
            x = tl.load(logits + ids, ids < vocab, -INF)
            weights += tl.where(_ordinal(x) >= candidates[:, None], 1.0 if top is None else tl.exp(x - top), 0.0)
        floor = tl.max(tl.where(tl.sum(weights, 1) >= goal, candidates, floor))
        step >>= 4
    return floor


@triton.jit
def _ordinal(x):
    """Unsigned integers in the order of the floats; the two zeros share one."""
    bits = x.to(tl.uint32, bitcast=True)
    return tl.where(x < 0, bits ^ 0xFFFFFFFF, bits | 0x80000000)


def draw(logits: Tensor, keys: Tensor) -> Tensor:
    rows, vocab = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    _draw[(rows,)](logits, keys, out, vocab, BLOCK=VOCAB_BLOCK, num_warps=16, enable_fp_fusion=False)
    return out


@triton.jit(do_not_specialize=["keys"])
def _draw(logits, keys, out, vocab, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    key = tl.load(keys + row)
    bests, winners = tl.full([BLOCK], -INF, tl.float32), tl.full([BLOCK], -1, tl.int32)
    broken = tl.full([BLOCK], 0, tl.int32)
    for start in tl.range(0, vocab, BLOCK, num_stages=3):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(logits + row * vocab + ids, ids < vocab, -INF)
        if key != 0:
            x += _gumbel_noise(key, ids)
        broken |= (x != x).to(tl.int32)
        bests, winners = tl.where(x > bests, x, bests), tl.where(x > bests, ids, winners)
    winner = tl.min(tl.where(bests == tl.max(bests), winners, vocab))
    tl.store(out + row, tl.where(tl.max(broken) > 0, -1, winner))


@triton.jit
def _gumbel_noise(key, ids):
    bits = _mix(_mix(ids.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    small = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # The language has no log1p. Dividing by what the subtraction really took off cancels its rounding.
    rest = 1 - small
    return -tl.log(tl.where(rest == 1, small, -tl.log(rest) * (small / (1 - rest))))


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
