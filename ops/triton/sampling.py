# mypy: allow-untyped-decorators
"""Sampling without a sort. Programs take fixed blocks of a row of logits, and one joins what they found.

So a single row uses many processors, and no result depends on the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.triton import tiles
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.tiles import SEARCH_BLOCK, VOCAB_BLOCK, cdiv, next_power_of_2

INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234e38)
BANNED = tl.constexpr(0x007FFFFF)  # the ordinal of -inf


def log_normalizer(logits: Tensor) -> Tensor:
    tops, masses = _summaries(logits, VOCAB_BLOCK, finite=True)
    rows, runs = tops.shape
    out = logits.new_empty(rows)
    _log_normalizer[(rows,)](tops, masses, out, runs, BLOCK=next_power_of_2(runs), num_warps=1, **options())
    return out


@triton.jit
def _log_normalizer(tops: tl.tensor, masses: tl.tensor, out: tl.tensor, runs: tl.tensor, BLOCK: tl.constexpr) -> None:
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    top, mass = _whole_row(tops + row * runs, masses + row * runs, runs, BLOCK)
    tl.store(out + row, top + tl.log(mass))


def _summaries(logits: Tensor, run: int, *, finite: bool) -> tuple[Tensor, Tensor]:
    """For each run of tokens, the top logit and the sum of exp(logit - top). That is NaN if it had to be `finite`."""
    rows, vocab = logits.shape
    runs = cdiv(vocab, run)
    tops, masses = logits.new_empty((rows, runs)), logits.new_empty((rows, runs))
    _summarize[rows, cdiv(vocab, VOCAB_BLOCK)](
        logits, tops, masses, vocab, runs, RUN=run, RUNS=VOCAB_BLOCK // run, FINITE=finite, **options()
    )
    return tops, masses


@triton.jit
def _summarize(
    logits: tl.tensor, tops: tl.tensor, masses: tl.tensor, vocab: tl.tensor, runs: tl.tensor, RUN: tl.constexpr,
    RUNS: tl.constexpr, FINITE: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    row, own = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUNS + tl.arange(0, RUNS)
    ids = own[:, None] * RUN + tl.arange(0, RUN)[None, :]
    x = tl.load(logits + row * vocab + ids, ids < vocab, -INF)
    top = tl.max(x, 1)
    shares = tl.exp(x - tl.maximum(top, LOWEST)[:, None])
    if FINITE:
        shares = tl.where((tl.abs(x) < INF) | (ids >= vocab), shares, float("nan"))
    tl.store(tops + row * runs + own, top, own < runs)
    tl.store(masses + row * runs + own, tl.sum(shares, 1), own < runs)


@triton.jit
def _whole_row(tops: tl.tensor, masses: tl.tensor, runs: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    own = tl.arange(0, BLOCK)
    each = tl.load(tops + own, own < runs, -INF)
    top = tl.max(each)
    return top, tl.sum(tl.load(masses + own, own < runs, 0.0) * tl.exp(each - top))


def truncate(logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    rows, vocab = logits.shape
    run, most = tiles.CANDIDATE_RUN, tiles.CANDIDATE_RUNS
    tops, masses = _summaries(logits, run, finite=False)
    best_runs, floors = top_k.new_empty((rows, most)), top_k.new_empty(rows)
    _find_floor[(rows,)](
        logits, tops, masses, top_k, top_p, best_runs, logits.new_empty((rows, most * run)), floors, vocab,
        tops.shape[1], RUN=run, RUNS=next_power_of_2(tops.shape[1]), MOST=most, BLOCK=SEARCH_BLOCK, num_warps=8,
        **options(),
    )  # fmt: skip
    _drop[rows, cdiv(vocab, VOCAB_BLOCK)](logits, floors, vocab, BLOCK=VOCAB_BLOCK, **options())


@triton.jit(do_not_specialize=["top_ks", "top_ps"])
def _find_floor(
    logits: tl.tensor, tops: tl.tensor, masses: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor, best_runs: tl.tensor,
    candidates: tl.tensor, floors: tl.tensor, vocab: tl.tensor, runs: tl.tensor, RUN: tl.constexpr, RUNS: tl.constexpr,
    MOST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The ordinal of the lowest logit that stays.

    Every logit above the top of the MOST-th best run lies in a better run. So those runs are searched first, and the
    whole row only if what stays reaches down to that top.
    """
    wait_for_inputs()
    row, own = tl.program_id(0).to(tl.int64), tl.arange(0, RUNS)
    logits, tops, masses = logits + row * vocab, tops + row * runs, masses + row * runs
    best_runs, candidates = best_runs + row * MOST, candidates + row * (MOST * RUN)
    top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
    top_k = tl.where(top_k < vocab, top_k, 0)
    top, mass = _whole_row(tops, masses, runs, RUNS)

    cutoff = tl.maximum(_search(tops, runs, MOST, None, BLOCK), BANNED)
    better = (_ordinal(tl.load(tops + own, own < runs, -INF)) > cutoff).to(tl.int32)
    tl.store(best_runs + tl.cumsum(better) - 1, own, better > 0)
    count = tl.sum(better)
    tl.debug_barrier()
    places = tl.arange(0, MOST)[:, None]
    ids = tl.load(best_runs + places, places < count, runs) * RUN + tl.arange(0, RUN)[None, :]
    tl.store(candidates + places * RUN + tl.arange(0, RUN)[None, :], tl.load(logits + ids, ids < vocab, -INF))
    tl.debug_barrier()

    floor, sure = _floor(candidates, count * RUN, top_k, top_p, top, mass, BLOCK)
    if (sure <= cutoff) & (cutoff > BANNED):
        floor, sure = _floor(logits, vocab, top_k, top_p, top, mass, BLOCK)
    tl.store(floors + row, floor.to(tl.int32, bitcast=True))


@triton.jit
def _floor(
    logits: tl.tensor, count: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, top: tl.tensor, mass: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """And the lowest ordinal that it rests on. `top` and `mass` are those of the whole row."""
    floor = tl.full([], 0, tl.uint32)
    if top_k > 0:
        floor = _search(logits, count, top_k.to(tl.float32), None, BLOCK)
    lowest = floor
    if top_p < 1:
        if top_k > 0:
            lanes = tl.full([BLOCK], 0, tl.float32)
            for start in range(0, count, BLOCK):
                ids = start + tl.arange(0, BLOCK)
                x = tl.load(logits + ids, ids < count, -INF)
                lanes += tl.where(_ordinal(x) >= floor, tl.exp(x - top), 0.0)
            mass = tl.sum(lanes)
        # The best token weighs 1, so a goal of at least a half keeps it.
        floor = tl.maximum(floor, _search(logits, count, tl.maximum(top_p * mass, 0.5), top, BLOCK))
    return floor, tl.where(top_k > 0, lowest, floor)


@triton.jit
def _drop(logits: tl.tensor, floors: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr) -> None:
    wait_for_inputs()
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x, floor = tl.load(logits + row * vocab + ids, ids < vocab), tl.load(floors + row).to(tl.uint32, bitcast=True)
    tl.store(logits + row * vocab + ids, tl.where((_ordinal(x) < floor) & (x < INF), -INF, x), ids < vocab)


@triton.jit
def _search(logits: tl.tensor, vocab: tl.tensor, goal: tl.tensor, top: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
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
def _ordinal(x: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the floats; the two zeros share one."""
    bits = x.to(tl.uint32, bitcast=True)
    return tl.where(x < 0, bits ^ 0xFFFFFFFF, bits | 0x80000000)


def draw(logits: Tensor, keys: Tensor) -> Tensor:
    rows, vocab = logits.shape
    blocks = cdiv(vocab, VOCAB_BLOCK)
    bests, winners = logits.new_empty((rows, blocks)), logits.new_empty((rows, blocks), dtype=torch.int32)
    out = winners.new_empty(rows)
    _draw[rows, blocks](logits, keys, bests, winners, vocab, BLOCK=VOCAB_BLOCK, **options())
    _choose_winner[(rows,)](bests, winners, out, blocks, BLOCK=next_power_of_2(blocks), num_warps=1, **options())
    return out


@triton.jit(do_not_specialize=["keys"])
def _draw(
    logits: tl.tensor, keys: tl.tensor, bests: tl.tensor, winners: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    key, x = tl.load(keys + row), tl.load(logits + row * vocab + ids, ids < vocab, -INF)
    if key != 0:
        x += _gumbel_noise(key, ids)
    best, winner = _winner(tl.where(x == x, x, INF), tl.where(x == x, ids, -1))  # a NaN wins, as the id -1
    place = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(bests + place, best)
    tl.store(winners + place, winner)


@triton.jit
def _choose_winner(
    bests: tl.tensor, winners: tl.tensor, out: tl.tensor, blocks: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    row, own = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    places, real = row * blocks + own, own < blocks
    best, winner = _winner(tl.load(bests + places, real, -INF), tl.load(winners + places, real, 0))
    tl.store(out + row, tl.where(best > -INF, winner, -1))


@triton.jit
def _winner(scores: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, ids, 1 << 30))


@triton.jit
def _gumbel_noise(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(ids.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    small = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # The language has no log1p. Dividing by what the subtraction really took off cancels its rounding.
    rest = 1 - small
    return -tl.log(tl.where(rest == 1, small, -tl.log(rest) * (small / (1 - rest))))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
