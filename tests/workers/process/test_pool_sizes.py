from types import SimpleNamespace

import pytest
import torch

from tercet.core.config import EngineConfig
from tercet.workers.models.base import KVSpec, ModelSpec
from tercet.workers.process import pool_sizes
from tercet.workers.step.pools import PoolPlan
from tests.core.scripted import make_info

LARGE, SMALL = {"layer_kv": [KVSpec(32, 64)] * 24}, {"layer_kv": [KVSpec(3, 64)] * 30}  # SmolLM2's 1.7B and 135M
HYBRID = {"layer_kv": [KVSpec(2, 256)] * 6, "states": [(16, 128, 128)] * 18}


def sized(monkeypatch, free, caches, **options):
    spec, config = ModelSpec(vocab_size=1, max_model_len=8192, **caches), EngineConfig(model="m", **options)
    ops, plan = SimpleNamespace(device=torch.device("cpu"), kv_dtype=torch.float32), PoolPlan(spec, spec)
    limits = {"max_model_len": 8192, "max_num_seqs": config.max_num_seqs, "max_num_batched_tokens": 256}
    info = make_info(block_size=16, kv_windows=plan.windows.tolist(), **limits)
    monkeypatch.setattr(pool_sizes, "free_memory", lambda _: free)
    model = SimpleNamespace(spec=spec, expert_layers=[])
    runner = SimpleNamespace(config=config, ops=ops, plan=plan, proposer=None, model=model)
    return pool_sizes.with_pool_sizes(runner, info, free)


@pytest.mark.parametrize(
    ("shape", "free", "options", "tokens"),
    [
        (LARGE, 17 * 10**9, {}, 21_616),  # half of what is free
        (LARGE, 17 * 10**9, {"data_parallel_size": 2}, 10_800),
        (LARGE, 17 * 10**9, {"kv_cache_share": 0.5}, 10_800),
        (LARGE, 17 * 10**9, {"kv_cache_share": 0.01}, 8208),  # one context
        (LARGE, 1 << 30, {"kv_cache_share": 0.5}, 1360),
        (LARGE, 1 << 30, {}, 1360),
        (SMALL, 17 * 10**9, {}, 65_536),
        (SMALL, 17 * 10**9, {"max_num_seqs": 1}, 32_768),
    ],
)
def test_the_cpu_pool_follows_the_free_memory(monkeypatch, shape, free, options, tokens):
    assert 16 * sized(monkeypatch, free, shape, **options).num_kv_blocks == tokens


def test_a_small_share_still_holds_a_hybrids_context(monkeypatch):
    info = sized(monkeypatch, 17 * 10**9, HYBRID, kv_cache_share=0.001)
    assert info.max_model_len == 8192 and info.num_states < 16


def test_windows_let_a_pool_hold_a_longer_sequence(monkeypatch):
    def longest(window):
        layers = [KVSpec(32, 64, window)] * 20 + [KVSpec(32, 64)] * 4
        return sized(monkeypatch, 1 << 30, {"layer_kv": layers}).max_model_len

    assert (longest(None), longest(512)) == (1360, 4240)


@pytest.mark.parametrize(
    ("free", "options", "states", "seqs"),
    [
        (17 * 10**9, {}, 113, 85),
        (17 * 10**9, {"max_num_seqs": 8}, 64, 8),
        (1 << 30, {}, 14, 11),
    ],
)
def test_recurrent_states_share_the_memory_and_bound_the_sequences(monkeypatch, free, options, states, seqs):
    info = sized(monkeypatch, free, HYBRID, **options)
    assert (info.num_states, info.max_num_seqs) == (states, seqs)
    assert (states + 1) * (18 << 20) + info.num_kv_blocks * 16 * 6 * 4096 <= free // 2
