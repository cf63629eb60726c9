"""Offloading, on the scripted worker, which checks that every slot and state it reads holds the right prefix."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from tercet.core.protocol.controls import ResetPrefixCache
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.steps import LoadOffloaded
from tests.core import scripted
from tests.core.offloading import OffloadSimulation
from tests.core.scheduling.test_adapters import INFO, AdaptedWorker, asking
from tests.core.scheduling.test_scheduler_properties import KINDS, random_request
from tests.core.scripted import make_info
from tests.core.simulation import Simulation, request

PROMPT = random.Random(0).choices(range(1, 11), k=41)
GREEDY = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}


def stored(*requests, info=None, worker=None):
    """The store that an earlier engine has left."""
    earlier = OffloadSimulation(info, worker)
    earlier.run(*requests)
    return earlier.store


def advance_until_loading(simulation):
    for _ in range(20):
        simulation.plan()
        simulation.complete()
        if any(isinstance(action, LoadOffloaded) for _, action in simulation.offloader.tasks):
            return
        simulation.copy()
    raise AssertionError("nothing was loaded")


def is_loading(simulation):
    return any(fetch.is_load for fetch in simulation.scheduler.queues.fetches.under_way)


def random_simulation(rng, kind, store):
    info = make_info(
        num_kv_blocks=rng.choice([10, 10, 16, 200] if "kv_windows" in KINDS[kind] else [16, 16, 24, 200]),
        max_num_batched_tokens=rng.choice([3, 8, 64]),
        max_num_seqs=rng.choice([3, 8]),
        **KINDS[kind],
    )
    return OffloadSimulation(
        info,
        store=store,
        seed=rng.random(),
        loss=rng.choice([0, 0, 0.1]),
        admission_policy=rng.choice(["max-utilization", "max-utilization", "no-evict"]),
        num_speculative_tokens=rng.choice([0, 4]),
        pipeline_parallel_size=rng.choice([1, 1, 1, 3]),
    )


def check_random_traffic(kind, seeds):
    seen, store = Counter(), {}  # each engine finds what the earlier ones left
    for seed in seeds:
        rng = random.Random(seed)
        crowd, requests, aborted, crashes = random_simulation(rng, kind, store), [], set(), 0
        for key in range(12):
            try:
                crowd.add(new := random_request(rng, key, kind))
                requests.append(new)
            except InvalidRequestError as error:
                assert "KV blocks" in str(error)
            for _ in range(rng.choice([0, 8, 30, 60])):
                rng.choice([crowd.plan, crowd.complete, crowd.complete, crowd.copy, crowd.answer_constraints])()
                if rng.random() < 0.2 and is_loading(crowd):
                    break
            fetches = crowd.scheduler.queues.fetches.under_way
            if rng.random() < 0.2:
                victim = max([fetch.job.id for fetch in fetches], default=rng.randint(0, key))
                crowd.scheduler.abort("client", victim)
                aborted.add(victim)
                seen["aborts in a load"] += is_loading(crowd)
            if rng.random() < (0.5 if is_loading(crowd) else 0.03) and (crashes := crashes + 1) <= 2:
                seen["kills in a load"] += is_loading(crowd)
                crowd.crash()
            if rng.random() < 0.02:
                crowd.scheduler.controls.add(ResetPrefixCache(), lambda _: None)
        crowd.run()

        for each in requests:
            got, alone = crowd.heard[each.id], Simulation(make_info(**KINDS[kind])).run(each)[each.id]
            assert got.finished, seed
            if each.id not in aborted:
                assert got.error == alone.error, seed
                assert got == alone or alone.error is not None, seed
        queues = crowd.scheduler.queues
        assert queues.fetches.kept_blocks == queues.fetches.kept_seqs == queues.fetches.promised_blocks == 0
        assert not queues.fetches._searches and not queues.fetches._loading
        seen["hits"] += crowd.counts["offload_hits"]
        seen["preemptions"] += queues.num_preemptions
    return seen


@pytest.mark.parametrize("kind", KINDS)
def test_every_request_gets_what_it_gets_alone(kind):
    seen = check_random_traffic(kind, range(10))
    assert seen["hits"] and seen["preemptions"] and seen["kills in a load"], seen


@pytest.mark.parametrize("kind", [{}, scripted.WINDOWS, scripted.ONLY_WINDOWS, scripted.HYBRID])
def test_a_new_engine_computes_only_what_a_warm_one_would(kind):
    info, asked = make_info(**kind), request(0, PROMPT, **GREEDY)
    later = OffloadSimulation(info, store=stored(asked, info=info))
    assert later.run(asked) == Simulation(info).run(asked)
    counts = later.counts
    assert (later.cached[0], counts["prompt_tokens"]) == (40, 1)
    assert (counts["offload_queries"], counts["offload_hits"], counts["cache_hits"]) == (41, 40, 40)


def test_only_a_window_and_one_state_are_loaded():
    info, asked = make_info(**scripted.ONLY_WINDOWS | scripted.HYBRID), request(0, PROMPT, **GREEDY)
    later = OffloadSimulation(info, store=stored(asked, info=info))
    later.run(asked)
    assert later.offload_counts.offload_loaded_bytes == 2 + 1


def test_an_encoder_does_not_run_again():
    info, asked = make_info(**scripted.TEXT_ENCODER), request(0, [], source=PROMPT, **GREEDY)
    later = OffloadSimulation(info, store=stored(asked, info=info))
    assert later.run(asked) == Simulation(info).run(asked)
    assert later.worker.encoder_runs == 0


def test_an_evicted_prompt_comes_back():
    simulation = OffloadSimulation(make_info(num_kv_blocks=12))
    for key, prompt in enumerate([PROMPT, PROMPT[::-1], PROMPT]):
        simulation.run(request(key, prompt, **GREEDY))
    assert simulation.cached == {0: 0, 1: 0, 2: 40}
    assert simulation.counts["offload_hits"] >= 36


def test_requests_that_arrive_together_load_their_prefix_once():
    later = OffloadSimulation(store=stored(request(0, PROMPT, **GREEDY)))
    later.run(*(request(key, [*PROMPT, key + 1], **GREEDY) for key in range(6)))
    assert set(later.cached.values()) == {40}
    assert later.offload_counts.offload_loaded_bytes == 10


def test_salts_and_adapters_share_nothing():
    def asked(key, digest, salt):
        each = asking(key, 0, cache_salt=salt)  # the token 0 goes with any adapter
        return replace(each, adapter=replace(each.adapter, digest=digest))

    later = OffloadSimulation(INFO, AdaptedWorker(), stored(asked(0, "1", "a"), info=INFO, worker=AdaptedWorker()))
    later.run(asked("salt", "1", "b"), asked("adapter", "2", "a"), asked("same", "1", "a"))
    assert later.cached == {"salt": 0, "adapter": 0, "same": 4}


def test_a_slow_load_holds_up_nobody_and_keeps_its_room():
    later = OffloadSimulation(make_info(num_kv_blocks=16), store=stored(request(0, PROMPT, **GREEDY)))
    later.add(request("slow", PROMPT, **GREEDY))
    advance_until_loading(later)
    load = later.offloader.tasks.pop()
    later.add(request("small", [9] * 9, **GREEDY), request("large", [8] * 21, **GREEDY))
    later.advance(30)
    assert later.finish_order == ["small"] and "large" not in later.cached
    later.offloader.tasks.append(load)
    later.run()
    assert later.finish_order == ["small", "slow", "large"] and later.cached["slow"] == 40


def test_what_was_loaded_before_a_reset_is_not_used_after_it():
    later = OffloadSimulation(store=stored(request(0, PROMPT, **GREEDY)))
    later.add(request(0, PROMPT, **GREEDY))
    advance_until_loading(later)
    later.scheduler.controls.add(ResetPrefixCache(), lambda _: None)
    later.copy()  # the load ends before the worker hears of the reset
    later.run()
    assert later.offload_counts.offload_loaded_bytes == 10 and later.cached[0] == 0


def test_a_prompt_is_sent_to_the_store_chunk_by_chunk():
    simulation = OffloadSimulation(make_info(max_num_batched_tokens=8))
    simulation.add(request(0, PROMPT, **GREEDY))
    while len(simulation.store) < 4:
        simulation.advance()
    assert not simulation.heard[0].tokens
    simulation.crash()
    simulation.run()
    assert simulation.counts["offload_hits"] >= 16
