"""Random traffic through the scheduler.

The scripted worker asserts that no block has two writers and that every slot it reads holds the right prefix. The
simulation asserts that no block or slot leaks, and that every request ends exactly once.
"""

import random

import pytest

from tercet.core.protocol.errors import InvalidRequestError
from tests.core import scripted
from tests.core.scripted import make_info
from tests.core.simulation import Simulation, request
from tests.sweeps import seed_ranges, seeds

KINDS = {
    "decoder": {},
    "text-encoder": scripted.TEXT_ENCODER,
    "image-encoder": scripted.IMAGE_ENCODER,
    "image-chat": scripted.IMAGE_CHAT,
    "windows-and-whole-images": scripted.WINDOWS | scripted.WHOLE_IMAGES,
    "only-windows": scripted.ONLY_WINDOWS,
    "hybrid": scripted.HYBRID,
    "hybrid-with-windows-and-images": scripted.WINDOWS | scripted.ANY_SIZE | {"num_states": 9},
}


def random_request(rng, key, kind):
    def tokens(longest):  # few stems, so that prefixes are shared
        stem = random.Random(rng.randrange(3)).choices(range(1, 4), k=rng.randrange(longest))
        return stem + rng.choices(range(1, 11), k=rng.randint(1, 3))

    prompt, extra = tokens(24), {}
    if kind == "text-encoder":
        prompt, extra = (
            rng.choice([[], prompt]),
            {"source": random.Random(rng.randrange(4)).choices([1, 2], k=rng.choice([3, 21]))},
        )
    elif kind == "image-encoder":
        extra = {"images": [bytes([rng.randrange(3)] * 4)]}
    elif "max_image_tokens" in KINDS[kind]:
        sizes = [(rng.randint(1, 3), rng.randint(1, 3)) for _ in range(rng.randrange(4))]
        extra = {"images": [bytes([rng.randrange(2)] * 4 * rows * columns) for rows, columns in sizes], "sizes": sizes}
        for rows, columns in reversed(sizes):
            prompt = ([scripted.IMAGE_TOKEN] * columns + rng.choice([[], [1]])) * rows + prompt
    elif "image_token_id" in KINDS[kind]:
        extra = {"images": [bytes([rng.randrange(9)] * 4) for _ in range(rng.randrange(4))]}
        for _ in extra["images"]:
            prompt = rng.choice([[], [1, 2]]) + [scripted.IMAGE_TOKEN] * scripted.IMAGE_TOKENS + prompt
    style = rng.choice(
        [
            {"temperature": 0},
            {"temperature": 0, "allowed_token_ids": [1, 2]},
            {"n": rng.randint(2, 3)},
            {"use_beam_search": True, "best_of": 3, "n": rng.randint(1, 3), "early_stopping": rng.random() < 0.5},
            {"mirostat_mode": 2, "n": rng.randint(1, 2)},
            {"structured_outputs": {"regex": rng.choice("ab")}},
        ]
    )
    return request(
        key,
        prompt,
        priority=rng.choice([0, 0, 0, -1, -2]),
        max_tokens=rng.randrange(20),
        seed=rng.randrange(20),
        prompt_logprobs=rng.choice([None, None, 0]),
        **style,
        **extra,
    )


def random_simulation(rng, kind):
    info = make_info(
        num_kv_blocks=rng.choice([10, 16, 200] if "kv_windows" in KINDS[kind] else [16, 24, 200]),
        max_num_batched_tokens=rng.choice([1, 3, 8, 64]),
        max_num_seqs=rng.choice([3, 8]),
        **KINDS[kind],
    )
    return Simulation(
        info,
        enable_prefix_caching=rng.random() < 0.8,
        admission_policy=rng.choice(["max-utilization", "max-utilization", "no-evict"]),
        num_speculative_tokens=rng.choice([0, 4]),
        pipeline_parallel_size=rng.choice([1, 1, 1, 3]),
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("some_seeds", seed_ranges(60, usual=10))
def test_every_request_gets_what_it_gets_alone(kind, some_seeds, monkeypatch):
    monkeypatch.setattr("tercet.core.protocol.capacity.IMAGE_CACHE_TOKENS", 0)
    seen = {"preemptions": 0, "cache_hits": 0, "accepted_draft_tokens": 0}
    for seed in some_seeds:
        rng = random.Random(seed)
        crowd, requests, disturbed, crashes = random_simulation(rng, kind), [], {}, 0
        for key in range(12):
            try:
                crowd.add(new := random_request(rng, key, kind))
                requests.append(new)
            except InvalidRequestError as error:
                assert "KV blocks" in str(error)
            for _ in range(rng.choice([0, 0, 2, 12])):
                rng.choice([crowd.plan, crowd.plan, crowd.complete, crowd.complete, crowd.answer_constraints])()
            if rng.random() < 0.2:
                victim, index = rng.randint(0, key), rng.choice([None, 0, 1])
                crowd.scheduler.abort("client", victim, index)
                disturbed.setdefault(victim, set()).update(range(3) if index is None else [index])
            if rng.random() < 0.1 and (crashes := crashes + 1) <= 2:
                crowd.crash()
        crowd.run()

        for each in requests:
            got, alone = crowd.heard[each.id], Simulation(make_info(**KINDS[kind])).run(each)[each.id]
            assert got.finished, seed
            if each.id not in disturbed and alone.error is None:
                assert got == alone, seed
                continue
            assert got.scores == alone.scores[: len(got.scores)]
            if alone.error is not None:
                assert each.id in disturbed or got.error == alone.error
                continue
            for index, tokens in alone.tokens.items():
                mine = got.tokens.get(index, [])
                assert mine == (tokens[: len(mine)] if index in disturbed[each.id] else tokens), seed
        crowd.counts["preemptions"] = crowd.scheduler.queues.num_preemptions
        seen = {name: count + crowd.counts[name] for name, count in seen.items()}
    assert all(seen.values()), seen


@pytest.mark.parametrize("kind", ["decoder", "windows-and-whole-images", "hybrid"])
@pytest.mark.parametrize("seed", seeds(20, usual=6))
def test_the_oldest_request_advances_in_every_step(seed, kind):
    rng = random.Random(seed)
    simulation = Simulation(make_info(num_kv_blocks=14, max_num_batched_tokens=rng.choice([2, 16]), **KINDS[kind]))
    for key in range(8):
        prompt = rng.choices(range(1, 11), k=rng.randint(1, 20))
        simulation.add(request(key, prompt, max_tokens=rng.randint(10, 30), ignore_eos=True, seed=0))
    scheduler = simulation.scheduler
    while scheduler.queues.jobs:
        oldest = min(scheduler.queues.jobs["client"].values(), key=lambda job: job.key)
        step = scheduler.plan()
        assert scheduler.in_flight[0].rows[0].job is oldest
        scheduler.apply(simulation.worker.run(step))
        simulation.listen()


@pytest.mark.parametrize("seed", seeds(40, usual=10))
def test_an_urgent_request_starts_in_the_next_step_and_is_never_delayed(seed):
    rng = random.Random(seed)
    info = make_info(
        num_kv_blocks=rng.choice([24, 200]), max_num_batched_tokens=rng.choice([4, 32]), max_num_seqs=rng.choice([3, 8])
    )
    long = {"max_tokens": 30, "ignore_eos": True, "seed": 0}
    others = [
        request(key, rng.choices(range(1, 11), k=rng.randint(1, 30)), priority=rng.choice([0, 10]), **long)
        for key in range(12)
    ]
    urgent = request("urgent", [1] * rng.randint(1, 20), priority=-10, n=rng.randint(1, 3), **long | {"max_tokens": 8})
    crowd, alone = Simulation(info, enable_prefix_caching=False), Simulation(info, enable_prefix_caching=False)
    crowd.add(*others)
    crowd.advance(rng.randint(1, 20))
    planned = len(crowd.steps)
    crowd.add(urgent)
    while not crowd.heard["urgent"].finished:
        crowd.advance()
    assert crowd.heard["urgent"] == alone.run(urgent)["urgent"]
    assert len(crowd.steps) - planned <= len(alone.steps) + 1  # the last step in flight is the others'
    assert crowd.run() == Simulation(info).run(urgent, *others)
