"""Each kind of cache gets all that Llama's gets, through the real scheduler and runner on tiny checkpoints."""

import re
from functools import cache

import pytest
from msgspec.structs import replace

from tercet import SamplingParams
from tercet.testing import Reference
from tests.checkpoints import tiny_checkpoint, tiny_tokenizer
from tests.core.simulation import request
from tests.workers.step.test_runner import Worker, prompts, restore_torch  # noqa: F401

KINDS = {
    "gpt_oss": "windows with sinks, and experts",
    "gemma4": "windows, shared KV and two head sizes",
    "deepseek_v3": "a latent",
    "qwen4_exp": "an indexer's keys for runs of tokens, and n-grams",
    "qwen3_next": "a gated delta net",
    "granite": "Mamba 2",
    "lfm2": "a short convolution",
}
WINDOW = 24
PATTERN = "[a-f]{6} [0-9]{3}"


@cache
def worker_of(family):
    return Worker(family, ops_backend="cpu", max_num_seqs=16)


def tokens_of(heard):
    return [token for token, _ in heard.tokens[0]]


@pytest.mark.parametrize("family", KINDS)
def test_results_are_bit_identical_whatever_else_happens(family):
    worker, stem = worker_of(family), prompts([40], seed=1)[0]
    styles = [
        {"temperature": 0, "prompt_logprobs": 1},
        {"temperature": 0.9, "n": 2},
        {"use_beam_search": True, "best_of": 3, "n": 2},
        {"temperature": 1, "structured_outputs": {"regex": PATTERN}, "ignore_eos": False},
    ]
    requests = [
        request(key, stem + ids, **{"max_tokens": 20, "ignore_eos": True, "seed": key} | styles[key])
        for key, ids in enumerate(prompts([30, 24, 9, 1]))
    ]
    alone = {each.id: worker.simulation().run(each)[each.id] for each in requests}
    assert re.fullmatch(PATTERN, tiny_tokenizer().decode(tokens_of(alone[3])[:-1]))
    assert worker.runner.model_runner.graphs.captured  # decoding was replayed

    crowd = worker.simulation()
    assert crowd.run(*requests) == alone
    again = crowd.run(*(replace(each, id=str(each.id)) for each in requests))
    assert {key: again[str(key)] for key in alone} == alone
    assert [crowd.cached[key] for key in "123"] == [48, 48, 32]  # the second prompt has 64 tokens

    cramped = worker.simulation({"num_kv_blocks": 9, "max_num_batched_tokens": 13})
    cramped.add(*requests)
    cramped.advance(14)
    cramped.crash()
    assert cramped.run() == alone
    assert cramped.scheduler.queues.num_preemptions > 0
    worker.runner.sampler.constraints.close()


@pytest.mark.parametrize("family", ["mistral", "gemma4"])
def test_at_ten_times_the_window_its_layers_hold_no_more_and_equal_transformers(family):
    def run(length):
        simulation = worker_of(family).simulation({"max_num_batched_tokens": 16})
        (ids,) = prompts([length - 2 * WINDOW])
        heard = simulation.run(request(0, ids, temperature=0, max_tokens=2 * WINDOW, ignore_eos=True))[0]
        return ids, tokens_of(heard), simulation.most_blocks - simulation.info.windows.count(0) * length // 16

    (*_, at_first), (ids, tokens, at_last) = run(4 * WINDOW), run(10 * WINDOW)
    assert at_first == at_last == 3 * worker_of(family).info.windows.count(WINDOW) > 0
    params = SamplingParams(max_tokens=2 * WINDOW, ignore_eos=True)
    assert tokens == Reference(tiny_checkpoint(family)).generate([ids], params)[0].outputs[0].token_ids
