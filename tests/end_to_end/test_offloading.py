"""A folder of offloaded KV, through the real processes."""

import random

import pytest

from tercet import LLM, SamplingParams
from tests.checkpoints import tiny_checkpoint
from tests.end_to_end.test_identity import kill
from tests.helpers import start_watched, wait_until, workers

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
PROMPT = random.Random(0).choices(range(6, 380), k=100)


def options_for(folder):
    return {"num_kv_blocks": 64, "max_num_seqs": 4, "kv_offloading_size": 0.1, "kv_offloading_dir": str(folder)}


def ask(llm, prompt=PROMPT):
    """The output with its logprobs, and the tokens that were cached."""
    (result,) = llm.generate([prompt], GREEDY)
    return result.outputs[0], result.num_cached_tokens


def test_the_folder_outlives_a_close_and_kills_but_not_a_reset(tmp_path):
    model = tiny_checkpoint("qwen3_next")
    with LLM(model, device="cpu", **options_for(tmp_path)) as llm:
        expected, cached = ask(llm)
    assert cached == 0

    llm, core = start_watched(model, **options_for(tmp_path))
    with llm:
        assert ask(llm) == (expected, 96)
        total = llm.stats().total
        assert (total.offload_queries, total.offload_hits, total.offload_failures) == (100, 96, 0)
        other, _ = ask(llm, PROMPT[::-1])
        wait_until(lambda: llm.stats().total.offload_saved_bytes == total.offload_loaded_bytes > 0)
        kill(workers(core)[0])
        assert ask(llm, PROMPT[::-1]) == (other, 96)
        kill(core)
        assert ask(llm) == (expected, 96)
        llm.reset_prefix_cache()
        assert not list(tmp_path.rglob("*.kv"))
        assert ask(llm) == (expected, 0)


@pytest.mark.parametrize("kind", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_hit_needs_every_workers_part(kind, tmp_path):
    with LLM(tiny_checkpoint("llama"), device="cpu", **options_for(tmp_path) | {"num_kv_blocks": 7, kind: 2}) as llm:

        def saved_files(count):
            wait_until(lambda: len(list(tmp_path.rglob("*.kv"))) == count)
            return sorted(tmp_path.rglob("*.kv"))

        expected, _ = ask(llm)
        files = saved_files(12)
        ask(llm, PROMPT[::-1])  # it takes the whole pool
        assert ask(llm) == (expected, 96)
        ask(llm, PROMPT[::-1])
        for file in files[:6]:  # one worker's
            file.unlink()
        assert ask(llm) == (expected, 0)
