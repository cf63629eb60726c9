from types import SimpleNamespace

import pytest
import torch

from tercet.core.config import EngineConfig
from tercet.workers.process import memory

LARGE, SMALL = {"kv_layers": 24, "kv_heads": 32}, {"kv_layers": 30, "kv_heads": 3}  # SmolLM2's 1.7B and 135M


@pytest.mark.parametrize(
    ("shape", "free", "options", "tokens"),
    [
        (LARGE, 17 * 10**9, {}, 21_616),  # half of what is free
        (LARGE, 17 * 10**9, {"data_parallel_size": 2}, 10_800),
        (LARGE, 1 << 30, {}, 1360),
        (LARGE, None, {}, 8192),
        (SMALL, 17 * 10**9, {}, 65_536),
        (SMALL, 17 * 10**9, {"max_num_seqs": 1}, 32_768),
    ],
)
def test_the_cpu_pool_follows_the_free_memory(monkeypatch, shape, free, options, tokens):
    spec = SimpleNamespace(**shape, head_size=64, max_model_len=8192, encoder=None, max_encoder_len=0)
    ops = SimpleNamespace(device=torch.device("cpu"), kv_dtype=torch.float32)
    runner = SimpleNamespace(config=EngineConfig(model="m", **options), model=SimpleNamespace(spec=spec), ops=ops)
    monkeypatch.setattr(memory, "free_memory", lambda _: free)
    assert 16 * memory.pool_blocks(runner, 256, None) == tokens
