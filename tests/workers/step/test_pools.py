import itertools

import pytest
import torch

from tercet.core.protocol.steps import Join, Step
from tercet.ops import Ops
from tercet.workers.models.base import KVSpec, ModelSpec
from tercet.workers.step.pools import PoolPlan, Pools

OPS = Ops(torch.device("cpu"), torch.float32)


def spec(*layers, states=()):
    return ModelSpec(vocab_size=1, max_model_len=1, layer_kv=list(layers), states=list(states))


@pytest.mark.parametrize(
    ("layers", "windows", "depth"),
    [
        ([KVSpec(8, 128)] * 32, [0], 32),
        ([KVSpec(8, 128, 4096)] * 32, [4096], 32),
        ([KVSpec(8, 64, 128), KVSpec(8, 64)] * 12, [0, 128], 12),
        ([KVSpec(1, 256, 512)] * 22 + [KVSpec(1, 256)] * 4, [0] + [512] * 6, 4),
        ([KVSpec(16, 256, 1024)] * 50 + [KVSpec(4, 512)] * 10, [0] + [1024] * 10, 5),
        ([KVSpec(1, 576, parts=1)] * 61, [0], 61),
        ([], [0], 0),
    ],
)
def test_layers_are_grouped_with_little_waste(layers, windows, depth):
    plan = PoolPlan(spec(*layers), spec(*layers))
    assert (plan.windows.tolist(), plan.depth) == (windows, depth)


def test_stages_agree_on_the_groups_and_each_holds_only_its_layers():
    layers = ([KVSpec(2, 8, 32)] * 5 + [KVSpec(2, 8)]) * 2
    plans = [PoolPlan(spec(*layers[first : first + 4]), spec(*layers)) for first in (0, 4, 8)]
    assert {tuple(plan.windows.tolist()) for plan in plans} == {(0, 32, 32, 32, 32, 32)}
    assert [plan.depth for plan in plans] == [1, 1, 1]


def test_layers_of_any_shape_share_the_blocks_without_touching():
    layers = [KVSpec(4, 8, 16)] * 5 + [KVSpec(1, 16)] * 3 + [KVSpec(1, 24, parts=1)] * 2
    plan = PoolPlan(spec(*layers), spec(*layers))
    pools, groups = Pools(plan, OPS, 2, 16, 0), len(plan.groups)
    for turn in range(groups):  # each block goes to each group once
        held = [
            cache[(1 + (group + turn) % groups + groups * half) * plan.id_scales[group]]
            for (cache, group), half in itertools.product(pools.layers, range(2))
        ]
        for mark, block in enumerate(held):
            block.fill_(mark)
        assert [block.unique().tolist() for block in held] == [[mark] for mark in range(len(held))]
    for (cache, _), layer in zip(pools.layers, layers, strict=True):
        assert cache.is_contiguous() and cache.shape[1:] == (layer.parts, layer.heads, 16, layer.head_size)
        assert not cache[0].any()


def test_states_are_copied_in_order_and_start_as_zeros():
    recurrent = spec(states=[(3,), (2, 2), (3,)])
    pools = Pools(PoolPlan(recurrent, recurrent), OPS, 1, 16, 3)
    for layer, state in enumerate(pools.states):
        state.fill_(torch.nan)[1] = layer + 1
    pools.copy(Step(state_copies=[(2, 1), (1, 0), (3, 2)]))
    for layer, state in enumerate(pools.states):
        assert state.is_contiguous() and [row.unique().item() for row in state[1:]] == [0, layer + 1, layer + 1]


def test_the_slots_of_the_narrowest_layer_fit_an_int32():
    layers = [KVSpec(2, 256), KVSpec(1, 32, parts=1)] * 12  # Qwen3.8-Flash-Next's attention, and its indexer
    whole = ModelSpec(vocab_size=1, max_model_len=1, layer_kv=layers)
    plan = PoolPlan(whole, whole)
    slots_each = len(plan.groups) * 32 * 16
    assert 2**31 - slots_each < plan.most_blocks(16) * slots_each + 32 * 16 <= 2**31


def test_each_block_is_made_resident_once_before_its_first_step(monkeypatch):
    layers = spec(KVSpec(1, 4))
    pools, stretches = Pools(PoolPlan(layers, layers), OPS, 9, 16, 0), []
    pools.kv[0] = torch.arange(10).view(-1, 1, 1, 1, 1)
    monkeypatch.setattr(OPS, "make_resident", lambda kv: stretches.append(kv.unique().tolist()))
    for blocks in ([2, 1], [], [2], [5]):
        pools.make_resident(Step(block_edits=[(0, 0, block) for block in blocks]))
    pools.make_resident(Step(joins=[Join(0, [1], 1, None, 0, None, 0, [6, 7], [], 0)]))
    assert stretches == [[1, 2], [3, 4, 5], [6, 7]]


def test_a_stage_that_has_only_narrow_layers_copies_the_right_blocks():
    narrow, wide = KVSpec(1, 8, 32), KVSpec(1, 16)
    plan = PoolPlan(spec(*[narrow] * 4), spec(*[narrow] * 4, wide, *[narrow] * 3))
    pools = Pools(plan, OPS, 4, 16, 0)
    pools.kv.zero_()
    for cache, group in pools.layers:
        cache[plan.id_scales[group]] = 1
    pools.copy(Step(block_copies=[(3, 1)]))
    assert all((cache[3 * plan.id_scales[group]] == 1).all() for cache, group in pools.layers)
