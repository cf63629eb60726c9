"""Windows and recurrent states, case by case. `test_scheduler_properties.py` puts them under random traffic."""

import random

import pytest

from tercet.core.protocol.errors import InvalidRequestError
from tests.core import scripted
from tests.core.scripted import make_info
from tests.core.simulation import Simulation, request

LONG = {"ignore_eos": True, "temperature": 0}


def text(length, seed=0):
    return random.Random(seed).choices(range(1, 11), k=length)


def hybrid(**options):
    sizes = {"block_size": 16, "max_model_len": 1000, "max_num_batched_tokens": 256}
    return Simulation(make_info(**scripted.HYBRID, **sizes), **options)


@pytest.mark.parametrize("long_part", ["prompt", "output"])
def test_a_windows_kv_is_the_same_at_ten_times_its_length(long_part):
    def most_blocks(length, windows):
        simulation = Simulation(make_info(kv_windows=windows, max_model_len=400, max_num_batched_tokens=8))
        prompt, output = (length, 1) if long_part == "prompt" else (1, length)
        simulation.run(request(0, text(prompt), max_tokens=output, **LONG))
        return simulation.most_blocks

    assert most_blocks(64, [32]) == most_blocks(320, [32]) == (10 if long_part == "prompt" else 9)
    assert most_blocks(320, [0]) == 80
    assert most_blocks(320, [32, 0]) == 80 + most_blocks(320, [32])


def test_a_request_far_longer_than_the_pool_fits_if_its_window_does():
    sizes = {"num_kv_blocks": 6, "max_num_batched_tokens": 8}
    heard = Simulation(make_info(kv_windows=[8], **sizes)).run(request(0, text(50), **LONG))
    assert heard == Simulation().run(request(0, text(50), **LONG))
    assert len(heard[0].tokens[0]) == 46
    with pytest.raises(InvalidRequestError, match="may need 9 KV blocks but the pool has 6"):
        Simulation(make_info(kv_windows=[8, 0], **sizes)).add(request(0, text(50)))


def test_a_hit_needs_only_the_window_and_falls_back_when_part_of_that_is_gone():
    simulation = Simulation(make_info(kv_windows=[8], num_kv_blocks=6, max_num_batched_tokens=8))
    for key, prompt in enumerate([text(41), text(41), text(13)]):  # the pool has long lost the start
        simulation.run(request(key, prompt, max_tokens=1))
    assert simulation.cached == {0: 0, 1: 40, 2: 0}

    simulation = Simulation(make_info(kv_windows=[0, 8]))
    simulation.run(request(0, text(41), max_tokens=1))
    pool = simulation.scheduler.queues.kv.pool
    pool.withdraw(next(block for step in simulation.steps for _, entry, block in step.block_edits if entry == 17))
    simulation.run(request(1, text(41), max_tokens=1))
    assert simulation.cached[1] == 32  # the window's ninth block was lost


def test_a_hybrid_reuses_a_prompt_of_64_tokens():
    simulation = hybrid()
    for key, prompt in enumerate([text(64), text(64), text(64) + text(9, 1), text(64) + text(5, 2)]):
        simulation.run(request(key, prompt, max_tokens=1))
    assert simulation.cached == {0: 0, 1: 48, 2: 64, 3: 64}


def test_a_state_is_saved_at_chunk_ends_and_where_prompts_branch():
    simulation = hybrid()
    for key in range(3):
        simulation.run(request(key, text(330) + text(100, key + 1), max_tokens=1))
    assert simulation.cached == {0: 0, 1: 256, 2: 320}
    assert [step.counts for step in simulation.steps] == [[256], [160], [14], [64], [96], [14], [96], [14]]


def test_the_next_turn_of_a_chat_goes_on_from_a_state_in_the_last_answer():
    simulation = hybrid()
    answer = [token for token, _ in simulation.run(request(0, text(20), max_tokens=150, **LONG))[0].tokens[0]]
    simulation.run(request(1, text(20) + answer + text(5), max_tokens=1))
    assert simulation.cached[1] == 128


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("accuracy", [0, 0.7, 1])
def test_drafts_that_run_past_a_point_still_leave_its_state_in_the_cache(accuracy, stages):
    for length in range(110, 116):
        simulation = hybrid(num_speculative_tokens=5, pipeline_parallel_size=stages)
        simulation.worker.accuracy = accuracy
        first = request(0, text(length), max_tokens=32, **LONG)
        tokens = text(length) + [token for token, _ in simulation.run(first)[0].tokens[0]]
        assert simulation.counts["draft_tokens"]
        simulation.run(request(1, tokens[:140], max_tokens=1))
        assert simulation.cached == {0: 0, 1: 128}
        assert all(len(name) == 32 for name in simulation.scheduler.queues.kv.states.pool._by_hash), "a ticket is left"


@pytest.mark.parametrize("seed", range(10))
def test_later_turns_go_on_rightly_from_states_that_drafts_left_however_the_answer_ended(seed):
    """The scripted worker checks every state that it reads."""
    rng = random.Random(seed)
    info = make_info(
        num_states=rng.choice([9, 40]), block_size=rng.choice([1, 2]), num_kv_blocks=rng.choice([150, 900])
    )
    simulation = Simulation(info, num_speculative_tokens=rng.choice([3, 12]))
    prompts = {0: text(3, seed)}
    for key in range(24):
        earlier = max(0, key - 3)
        answer = [token for token, _ in simulation.heard[earlier].tokens.get(0, [])]
        prompts[key] = (prompts[earlier] + answer)[: rng.randint(20, 60)]
        simulation.add(request(key, prompts[key], max_tokens=30, temperature=0, ignore_eos=rng.random() < 0.7))
        for _ in range(rng.randrange(20)):
            rng.choice([simulation.plan, simulation.complete])()
        if rng.random() < 0.3:
            simulation.scheduler.abort("client", rng.randint(earlier, key))
    simulation.run()
    assert simulation.counts["accepted_draft_tokens"] and simulation.counts["cache_hits"]


def test_without_the_cache_a_hybrids_prompt_is_not_cut_and_its_state_not_copied():
    simulation = hybrid(enable_prefix_caching=False)
    simulation.run(request(0, text(100), max_tokens=60, **LONG))
    assert simulation.steps[0].counts == [100]
    assert [copy for step in simulation.steps for copy in step.state_copies] == [(1, 0)]


def test_samples_copy_the_state_after_the_prompt_and_the_last_keeps_it():
    simulation = hybrid(enable_prefix_caching=False)
    simulation.run(request(0, text(30), n=3, max_tokens=5, seed=0))
    assert [step.state_copies for step in simulation.steps[:3]] == [[(1, 0)], [(2, 1), (3, 1)], []]
    assert simulation.steps[1].state_rows == [2, 3, 1]
