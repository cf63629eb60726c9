"""Requests for a vector, through the scheduler and the scripted worker."""

import random

import pytest

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Pooling, PoolingInfo, Request
from tercet.core.protocol.params import TokenParams
from tests.core import scripted
from tests.core.scripted import make_info
from tests.core.simulation import Simulation, request

EMBEDDER = PoolingInfo(task="embed", size=4)
WHOLE = PoolingInfo(task="embed", size=4, whole_prompts=True)


def embedding(key, prompt, priority=0, **fields):
    return Request(key, prompt, priority=priority, pooling=Pooling(**{"task": "embed"} | fields))


@pytest.mark.parametrize("pooling", [EMBEDDER, WHOLE], ids=["chunked", "whole"])
@pytest.mark.parametrize("kind", [{}, scripted.WINDOWS, scripted.ONLY_WINDOWS, scripted.HYBRID], ids=str)
def test_every_vector_is_what_it_is_alone(kind, pooling):
    hits = 0
    for seed in range(15):
        rng = random.Random(seed)
        sizes = {"num_kv_blocks": rng.choice([12, 200]), "max_num_batched_tokens": rng.choice([1, 8, 64])}
        crowd = Simulation(make_info(pooling=pooling, **sizes, **kind), pipeline_parallel_size=rng.choice([1, 1, 3]))
        stems = [rng.choices(range(1, 11), k=40) for _ in range(2)]
        requests = [embedding(key, rng.choice(stems)[: rng.randint(1, 40)], -rng.randrange(2)) for key in range(12)]
        for each in requests:
            crowd.add(each)
            for _ in range(rng.choice([0, 0, 3])):
                rng.choice([crowd.plan, crowd.complete])()
            if each.id == 5:
                crowd.scheduler.abort("client", 4)
                crowd.crash()
        crowd.run()
        for each in requests[:4] + requests[5:]:
            alone = Simulation(make_info(pooling=pooling, **kind)).run(each)[each.id]
            assert alone.vector and crowd.heard[each.id] == alone, seed
        assert not pooling.whole_prompts or not any(start for step in crowd.steps for start in step.starts)
        hits += crowd.counts["cache_hits"]
    assert bool(hits) != pooling.whole_prompts


def test_whole_prompts_fill_a_step_and_one_over_the_budget_runs_alone():
    simulation = Simulation(make_info(pooling=WHOLE))
    simulation.run(*(embedding(key, [1] * length) for key, length in enumerate([10, 20, 5, 96, 3])))
    assert [step.counts for step in simulation.steps] == [[10, 20], [5], [96], [3]]


@pytest.mark.parametrize(
    ("pooling", "asked", "message"),
    [
        (EMBEDDER, request(0, [1]), "lacks the task generate. Its tasks are embed and score."),
        (EMBEDDER, embedding(0, [1], task="classify"), "lacks the task classify"),
        (PoolingInfo(task="classify", size=2), embedding(0, [1]), "Its only task is classify."),
        (None, embedding(0, [1]), "lacks the task embed. Its only task is generate."),
        (EMBEDDER, embedding(0, [1], dimensions=5), "dimensions is 5, but this model gives 4"),
        (EMBEDDER, embedding(0, [1], skipped_tokens=1), "no token to pool"),
        (EMBEDDER, embedding(0, [1], pair_start=2), "past the prompt's end"),
        (EMBEDDER, embedding(0, []), "empty"),
        (EMBEDDER, embedding(0, [99]), "holds the id 99"),
        (EMBEDDER, embedding(0, [1] * 97), "this model takes 96"),
        (EMBEDDER, Request(0, [1], TokenParams(), pooling=Pooling("embed")), "takes no params"),
    ],
)
def test_a_bad_request_is_refused(pooling, asked, message):
    with pytest.raises(InvalidRequestError, match=message):
        Simulation(make_info(**{"pooling": pooling} if pooling else {})).add(asked)
