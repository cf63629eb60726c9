"""The part that checks offloading on a card."""

import tempfile

from benchmarks.gpu_check.checks import SMALL_POOL
from tercet import SamplingParams


def offloading(bench):
    """With `deterministic`, a new engine gives the same bits from KV that an earlier one left on disk."""
    prompts = bench.prompts(bench.size([3001, 700, *range(40, 1200, 120)], [18]))
    params = SamplingParams(temperature=0, max_tokens=bench.size(50, 2), ignore_eos=True, logprobs=0)
    with tempfile.TemporaryDirectory() as folder:
        options = {"deterministic": True, "kv_offloading_size": 8, "kv_offloading_dir": folder} | SMALL_POOL
        with bench.engine("qwen3", bench.half, **options) as llm:
            computed = llm.generate(prompts, params)
        with bench.engine("qwen3", bench.half, **options) as llm:
            loaded = llm.generate(prompts, params)
    for prompt, before, after in zip(prompts, computed, loaded, strict=True):
        assert after.num_cached_tokens == (len(prompt) - 1) // 16 * 16, "the prompt was not loaded"
        assert after.outputs == before.outputs, "loading changed the result"
