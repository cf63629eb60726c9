# mypy: allow-untyped-decorators
"""Each token's choice of experts, and each expert's list of tokens. Neither ever leaves the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import Router, Routes
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.tiles import next_power_of_2

LOWEST = tl.constexpr(-3e38)  # the rating of an expert that is chosen only if no other is left
INF = tl.constexpr(float("inf"))


class SortedRoutes(Routes, frozen=True):
    members: Tensor  # [experts, tokens] int32: token * count + choice, for the first `sizes` of each row
    sizes: Tensor  # [experts] int32


def route(logits: Tensor, router: Router) -> Routes:
    tokens, total = logits.shape
    experts = logits.new_empty((tokens, router.count), dtype=torch.int32)
    weights = logits.new_empty((tokens, router.count), dtype=torch.float32)
    _choose_experts[(tokens,)](
        logits, router.bias, router.scales, experts, weights, TOTAL=total, COLUMNS=next_power_of_2(total),
        COUNT=router.count, CHOICES=next_power_of_2(router.count), SIGMOID=router.sigmoid, NORMALIZE=router.normalize,
        GROUPS=router.groups, GROUP_ROWS=next_power_of_2(router.groups), KEPT_GROUPS=router.kept_groups,
        num_warps=1, **options(),
    )  # fmt: skip
    return sort_routes(experts, weights, total)


def sort_routes(experts: Tensor, weights: Tensor, total: int) -> Routes:
    """One token's routes need no sorting."""
    routes = Routes(experts, weights)
    if len(experts) == 1:
        return routes
    return sort_held(routes, range(total))


def sort_held(routes: Routes, held: range) -> SortedRoutes:
    """With the members of only these experts."""
    experts = routes.experts
    tokens, count = experts.shape
    members, sizes = experts.new_empty((len(held), tokens)), experts.new_empty(len(held))
    _list_members[(len(held),)](experts, members, sizes, tokens, FIRST=held.start, COUNT=count, BLOCK=2048, **options())
    return SortedRoutes(experts, routes.weights, members, sizes)


@triton.jit
def _choose_experts(
    logits: tl.tensor, bias: tl.tensor, scales: tl.tensor, experts: tl.tensor, weights: tl.tensor,
    TOTAL: tl.constexpr, COLUMNS: tl.constexpr, COUNT: tl.constexpr,
    CHOICES: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr,
    GROUP_ROWS: tl.constexpr, KEPT_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    token, ids, choices = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS), tl.arange(0, CHOICES)
    scores = tl.load(logits + token * TOTAL + ids, ids < TOTAL, -INF).to(tl.float32)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-scores))
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ratings = scores if bias is None else scores + tl.load(bias + ids, ids < TOTAL, 0.0)
    ratings = tl.where(ratings > LOWEST, ratings, LOWEST)  # a NaN too
    if KEPT_GROUPS < GROUPS:
        groups = tl.arange(0, GROUP_ROWS)
        within = (groups[:, None] == ids[None, :] // (TOTAL // GROUPS)) & (ids[None, :] < TOTAL)
        grouped = tl.where(within, ratings[None, :], -INF)
        best = tl.max(grouped, 1)
        best_ids = tl.min(tl.where(grouped == best[:, None], ids[None, :], COLUMNS), 1)
        sums = best + tl.max(tl.where(ids[None, :] == best_ids[:, None], -INF, grouped), 1)
        tied_before = (sums[None, :] == sums[:, None]) & (groups[None, :] < groups[:, None])
        ranks = tl.sum(((sums[None, :] > sums[:, None]) | tied_before).to(tl.int32), 1)
        ratings = tl.max(tl.where(within & (ranks[:, None] < KEPT_GROUPS), ratings[None, :], LOWEST), 0)
    ratings = tl.where(ids < TOTAL, ratings, -INF)
    chosen, shares = tl.full([CHOICES], 0, tl.int32), tl.full([CHOICES], 0, tl.float32)
    for choice in range(COUNT):
        expert = tl.min(tl.where(ratings == tl.max(ratings), ids, COLUMNS))
        chosen = tl.where(choices == choice, expert, chosen)
        shares = tl.where(choices == choice, tl.sum(tl.where(ids == expert, scores, 0.0)), shares)
        ratings = tl.where(ids == expert, -INF, ratings)
    if NORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    if scales is not None:
        shares *= tl.load(scales + chosen)
    tl.store(experts + token * COUNT + choices, chosen, choices < COUNT)
    tl.store(weights + token * COUNT + choices, shares, choices < COUNT)


@triton.jit(do_not_specialize=["tokens"])
def _list_members(
    experts: tl.tensor, members: tl.tensor, sizes: tl.tensor, tokens: tl.tensor,
    FIRST: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    expert, size = tl.program_id(0), 0
    for start in range(0, tokens * COUNT, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        mine = (tl.load(experts + pairs, pairs < tokens * COUNT, -1) == FIRST + expert).to(tl.int32)
        tl.store(members + expert.to(tl.int64) * tokens + size + tl.cumsum(mine) - 1, pairs, mine > 0)
        size += tl.sum(mine)
    tl.store(sizes + expert, size)


@triton.jit
def find_members(
    members: tl.tensor, sizes: tl.tensor, tokens: tl.tensor, experts: tl.tensor, tile: tl.tensor,
    EXPERTS: tl.constexpr, TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Counting each expert's tiles in turn: a `tile`'s expert, its members, and which of them are real.

    Past the last tile, the expert is out of range.
    """
    ids = tl.arange(0, EXPERTS)
    tiles = tl.cdiv(tl.load(sizes + ids, ids < experts, 0), TOKENS)
    passed = tl.cumsum(tiles) <= tile
    expert = tl.sum(passed.to(tl.int32))
    places = (tile - tl.sum(tl.where(passed, tiles, 0))) * TOKENS + tl.arange(0, TOKENS)
    real = places < tl.load(sizes + expert, expert < experts, 0)
    return expert, tl.load(members + expert.to(tl.int64) * tokens + places, real, 0), real
