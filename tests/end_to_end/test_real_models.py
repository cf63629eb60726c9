"""Real checkpoints through the three processes."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tercet import SamplingParams
from tercet.testing import Reference, check_outputs_equal
from tests.conftest import GPT2, SMOLLM
from tests.sweeps import slow

STORY = "The lighthouse keeper counted the ships that passed, and wrote each name in a book that nobody read. "
PROMPTS = ["Hello", "The capital of France is", "def fibonacci(n):\n", STORY * 3, STORY * 14 + "One day,", "1, 2, 3,"]
GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=2)


@pytest.mark.parametrize(("engine", "model"), [("smollm", SMOLLM), slow("gpt2", GPT2)])
def test_staggered_greedy_requests_equal_transformers_and_their_solo_runs(request, engine, model):
    llm = request.getfixturevalue(engine)

    def arrive(place):
        time.sleep(0.04 * place)
        return llm.generate(PROMPTS[place], GREEDY)[0]

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        crowd = list(pool.map(arrive, range(len(PROMPTS))))
    check_outputs_equal(Reference(model).generate(PROMPTS, GREEDY), crowd, tolerance=1e-3, tie=1e-4)

    alone = [llm.generate(prompt, GREEDY)[0] for prompt in PROMPTS]
    assert [result.outputs for result in alone] == [result.outputs for result in crowd]
    assert alone[4].num_cached_tokens > 256
