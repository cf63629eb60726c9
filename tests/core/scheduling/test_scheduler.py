import random

import pytest

from tercet.core.protocol.controls import ResetPrefixCache
from tercet.core.protocol.errors import InvalidRequestError, QueueFullError
from tercet.core.protocol.steps import CommandDone, beam_candidates
from tercet.core.scheduling.needs import MAX_COMPILING, MAX_HELD_AHEAD
from tests.core import scripted
from tests.core.scripted import make_info
from tests.core.simulation import Simulation, request

LONG = {"ignore_eos": True, "temperature": 0}


def test_two_steps_are_in_flight_but_one_with_beams():
    simulation = Simulation()
    simulation.add(request(0, [1, 2], max_tokens=9, **LONG))
    simulation.plan()
    assert [step.counts for step in simulation.steps] == [[2], [1]]
    assert not simulation.steps[1].joins and not simulation.steps[1].token_edits

    beams = Simulation()
    beams.add(request(0, [1, 2], max_tokens=9, **LONG), request(1, [3], max_tokens=9, use_beam_search=True, n=2))
    beams.plan()
    assert len(beams.steps) == 1


def test_a_long_prompt_is_chunked_beside_decoding():
    simulation = Simulation(make_info(max_num_batched_tokens=10))
    simulation.run(request(0, [1], max_tokens=5, **LONG), request(1, [2] * 25, max_tokens=1))
    assert [step.counts for step in simulation.steps] == [[1, 9], [1, 9], [1, 7], [1], [1]]


def test_requests_that_arrive_together_compute_their_prefix_once():
    simulation = Simulation()
    simulation.run(*(request(key, [1] * 16 + [key + 2], max_tokens=1) for key in range(4)))
    assert [step.counts for step in simulation.steps] == [[17, 1, 1, 1]]
    assert list(simulation.cached.values()) == [0, 16, 16, 16]


def test_a_hit_leaves_the_last_token_and_those_whose_logprobs_are_owed():
    simulation = Simulation()
    for key, params in enumerate([{}, {}, {"prompt_logprobs": 0}]):
        simulation.run(request(key, [1] * 16, max_tokens=1, **params))
    assert simulation.cached == {0: 0, 1: 12, 2: 0}
    assert len(simulation.heard[2].scores) == 15


def test_a_hit_needs_the_same_past_salt_and_image():
    simulation, marks = Simulation(make_info(**scripted.IMAGE_CHAT)), [scripted.IMAGE_TOKEN] * scripted.IMAGE_TOKENS
    prompt = [1] * 4 + marks + [2] * 8
    red, blue = [b"red."], [b"blue"]
    for each in [
        request("first", prompt, images=red, max_tokens=1),
        request("again", prompt, images=red, max_tokens=1),
        request("image", prompt, images=blue, max_tokens=1),
        request("salt", prompt, images=red, cache_salt="x", max_tokens=1),
        request("parent", [3] * 4 + prompt[4:], images=red, max_tokens=1),
    ]:
        simulation.run(each)
    assert simulation.cached == {"first": 0, "again": 16, "image": 4, "salt": 0, "parent": 0}
    assert simulation.worker.encoder_runs == 3  # red's embeddings serve after another text, but not another salt


def test_the_cache_gives_up_the_prefix_that_was_used_longest_ago():
    simulation = Simulation(make_info(num_kv_blocks=7, max_model_len=12))  # room for three of these prompts
    for key, token in enumerate([1, 2, 3, 1, 4, 1, 3, 2]):
        simulation.run(request(key, [token] * 9, max_tokens=1))
    assert list(simulation.cached.values()) == [0, 0, 0, 8, 0, 8, 8, 0]


def test_samples_compute_their_prompt_once():
    simulation = Simulation(enable_prefix_caching=False)
    heard = simulation.run(request(0, [1] * 30, n=4, max_tokens=4, ignore_eos=True, seed=1))
    assert simulation.counts["prompt_tokens"] == 29 + 4
    assert len({tuple(tokens) for tokens in heard[0].tokens.values()}) == 4


def test_beams_and_later_requests_share_the_encoders_blocks():
    simulation = Simulation(make_info(**scripted.TEXT_ENCODER))
    beams = {"use_beam_search": True, "best_of": 4, "max_tokens": 3}
    simulation.run(*(request(key, [], source=[1] * 60, **beams) for key in range(5)))  # and 60 is over the budget
    assert simulation.worker.encoder_runs == 1
    assert len({tuple(join.cross_blocks) for step in simulation.steps for join in step.joins}) == 1


def test_beams_leave_only_their_prompt_in_the_cache():
    simulation = Simulation(make_info(**scripted.HYBRID))
    block_size, kv = simulation.scheduler._info.block_size, simulation.scheduler._kv
    simulation.run(request(0, [1] * 2 * block_size, use_beam_search=True, best_of=3, max_tokens=3 * block_size, **LONG))
    blocks, states = (sum(map(pool.is_cached, range(1, pool.size + 1))) for pool in (kv.pool, kv.states.pool))
    assert blocks == 2 and states <= 2


@pytest.mark.parametrize(("policy", "preempts"), [("max-utilization", True), ("no-evict", False)])
def test_admission_policies(policy, preempts):
    simulation = Simulation(make_info(num_kv_blocks=10), admission_policy=policy)
    simulation.run(*(request(key, [key + 1] * 4, max_tokens=20, **LONG) for key in range(4)))
    assert (len(simulation.steps[0].seq_ids), simulation.scheduler.queues.num_preemptions > 0) == (
        4 if preempts else 1,
        preempts,
    )


def test_lower_priority_values_run_earlier():
    simulation = Simulation(make_info(max_num_seqs=1))
    simulation.run(*(request(key, [1], priority=priority, max_tokens=2) for key, priority in enumerate([1, 0, -5, 0])))
    assert simulation.finish_order == [2, 1, 3, 0]


@pytest.mark.parametrize(
    ("policy", "priority", "preemptions"),
    [("max-utilization", -10, 1), ("max-utilization", 10, 0), ("no-evict", -10, 0)],
)
def test_a_more_urgent_request_takes_the_place_of_a_running_one(policy, priority, preemptions):
    info = make_info(max_num_seqs=256, max_num_batched_tokens=256, num_kv_blocks=1000)
    simulation = Simulation(info, admission_policy=policy)
    simulation.add(*(request(key, [1], priority=10, max_tokens=8, **LONG) for key in range(256)))
    simulation.advance()
    simulation.run(request("late", [2], priority=priority, max_tokens=2, **LONG))
    assert simulation.scheduler.queues.num_preemptions == preemptions
    assert simulation.finish_order.index("late") == (0 if preemptions else 256)


def test_what_cannot_fit_the_pool_is_refused_and_what_just_fits_runs():
    simulation = Simulation(make_info(num_kv_blocks=8, max_model_len=32))
    with pytest.raises(InvalidRequestError, match="33 tokens but this model takes 32"):
        simulation.add(request(0, [1] * 33))
    with pytest.raises(InvalidRequestError, match="may need 12 KV blocks but the pool has 8"):
        simulation.add(request(0, [1], n=3, max_tokens=16))
    heard = simulation.run(request(1, [1] * 31), request(2, [2], **LONG), request(3, [3], n=3, ignore_eos=True, seed=0))
    assert [len(tokens) for key in (1, 2, 3) for tokens in heard[key].tokens.values()] == [1, 31, 8, 8, 8]


def test_the_queue_is_bounded_in_requests_and_bytes():
    simulation = Simulation(max_queued_requests=2)
    simulation.add(request(0, [1]), request(1, [1]))
    with pytest.raises(QueueFullError, match="2 requests"):
        simulation.add(request(2, [1]))
    simulation = Simulation(max_queued_bytes=1000)
    simulation.add(request(0, [1] * 10))
    with pytest.raises(QueueFullError, match="bytes"):
        simulation.add(request(1, [1] * 10))


def constrained(key, regex, **params):
    return request(
        key, [1], structured_outputs={"regex": regex}, max_tokens=9, min_tokens=9, allowed_token_ids=[1], **params
    )


@pytest.mark.parametrize("distinct", [1, 100])
def test_constraints_that_are_compiling_hold_nobody_up(distinct):
    simulation = Simulation()
    simulation.add(*(constrained(key, f"({key % distinct}") for key in range(100)), request("plain", [2], max_tokens=1))
    simulation.plan()
    simulation.complete()
    assert simulation.finish_order == ["plain"]
    assert len(simulation.compiling) == min(distinct, MAX_COMPILING)
    while simulation.compiling:
        simulation.answer_constraints("unclosed group")
        simulation.plan()
    assert {simulation.heard[key].error.code for key in range(100)} == {"invalid_request"}


def test_compiling_stops_when_the_last_caller_leaves():
    simulation = Simulation()
    simulation.add(constrained(0, "a"), constrained(1, "a"))
    for key in range(2):
        simulation.plan()
        assert list(simulation.compiling.values()) == [{"regex": "a"}]
        simulation.scheduler.abort("client", key)
    simulation.plan()
    assert not simulation.compiling


def test_the_constraints_held_at_once_are_bounded():
    simulation, most = Simulation(make_info(max_num_seqs=1)), 0
    for key in range(60):  # each is more urgent than the last, so each is compiled before any ends
        simulation.add(constrained(key, str(key), priority=-key))
        simulation.plan()
        simulation.answer_constraints()
        simulation.complete()
        most = max(most, len(simulation.compiled))
    assert most == 1 + MAX_HELD_AHEAD
    assert all(heard.finished and heard.error is None for heard in simulation.run().values())


def test_a_reset_forgets_prefixes_and_images_under_running_requests_and_survives_a_crash():
    info, answers = make_info(**scripted.IMAGE_CHAT, max_num_batched_tokens=4), []
    prompt = [1, 2, *[scripted.IMAGE_TOKEN] * scripted.IMAGE_TOKENS, 3, 4]
    asked = [request(key, prompt, images=[bytes(4)], max_tokens=9, **LONG) for key in range(3)]
    expected = Simulation(info).run(asked[0])[0].tokens
    simulation = Simulation(info)
    simulation.add(asked[0])
    for _ in range(4):  # also between two chunks of the image
        simulation.advance()
        simulation.scheduler.controls.add(ResetPrefixCache(), answers.append)
    simulation.run()
    simulation.scheduler.controls.add(ResetPrefixCache(), answers.append)
    simulation.plan()
    simulation.crash()
    simulation.run(asked[1])
    simulation.scheduler.controls.add(ResetPrefixCache(), answers.append)
    heard = simulation.run(asked[2])
    assert [heard[key].tokens for key in range(3)] == [expected] * 3
    assert (answers, simulation.cached[2]) == ([None] * 6, 0)


def test_a_lost_constraint_is_compiled_anew_for_the_next_request():
    simulation = Simulation()
    simulation.add(constrained(0, "a"))
    simulation.advance()
    simulation.plan()
    simulation.scheduler.commands.answer(CommandDone(*simulation.compiled, "its process ended"))
    simulation.complete()
    simulation.add(constrained(1, "a"))
    simulation.plan()
    assert list(simulation.compiling.values()) == [{"regex": "a"}]
    assert simulation.run()[1].error is None


@pytest.mark.parametrize("crash_at", [0, 5])
def test_only_the_request_that_crashes_a_worker_alone_is_failed(crash_at):
    requests = [request(key, [key + 1] * 6, max_tokens=12, **LONG) for key in range(5)]
    simulation, crashes = Simulation(), 0
    simulation.add(*requests)
    while simulation.scheduler.queues.jobs:
        simulation.plan()
        rows = simulation.scheduler.in_flight[0].rows
        if any(row.job.id == 2 and row.start + row.length == 6 + crash_at for row in rows):
            crashes += 1
            simulation.crash()
        simulation.complete()
    assert crashes == 3
    assert "crashed the worker" in simulation.heard.pop(2).error.message
    assert simulation.heard == {key: heard for key, heard in Simulation().run(*requests).items() if key != 2}


def test_each_of_several_requests_that_crash_workers_is_failed_and_a_step_completes_between_crashes():
    innocent = request("innocent", [9], max_tokens=12, **LONG)
    simulation, steps_since_crash = Simulation(), []
    simulation.add(*(request(key, [key + 1], max_tokens=3, **LONG) for key in range(3)), innocent)
    completed = 1
    while simulation.scheduler.queues.jobs:
        simulation.plan()
        if any(job.id != "innocent" for job in simulation.scheduler.in_flight[0].jobs):
            steps_since_crash.append(completed)
            completed = 0
            simulation.crash()
        else:
            completed += 1
            simulation.complete()
    assert len(steps_since_crash) == 5 and min(steps_since_crash) > 0  # so the engine does not give up
    assert all("crashed the worker" in simulation.heard[key].error.message for key in range(3))
    assert simulation.heard["innocent"] == Simulation().run(innocent)["innocent"]


def test_a_beam_that_crashes_workers_is_failed_though_the_others_compute():
    simulation = Simulation(make_info(max_num_batched_tokens=2))
    simulation.add(request(0, [1], use_beam_search=True, best_of=3, max_tokens=6, ignore_eos=True))
    crashes = 0
    while simulation.scheduler.queues.jobs:
        simulation.plan()
        rows = simulation.scheduler.in_flight[0].rows
        if any(row.sequence is row.job.sequences[-1] and row.start + row.length == 3 for row in rows[-1:]):
            crashes += 1
            simulation.crash()
        simulation.complete()
    assert crashes == 3
    assert "crashed the worker" in simulation.heard[0].error.message


@pytest.mark.parametrize("kind", [{}, scripted.TEXT_ENCODER, scripted.IMAGE_ENCODER, scripted.IMAGE_CHAT])
def test_new_workers_first_run_a_trial_step_for_which_no_request_is_blamed(kind):
    inputs = {"text": {"source": [1]}, "image": {"images": [b"pict"]}, None: {}}[kind.get("encoder")]
    innocent = request(0, [1], max_tokens=3, **inputs, **LONG)
    simulation = Simulation(make_info(**kind))
    simulation.add(innocent)
    for _ in range(6):
        simulation.crash()
        simulation.plan()
        assert [plan.jobs for plan in simulation.scheduler.in_flight] == [set()]
    assert simulation.run() == Simulation(make_info(**kind)).run(innocent)


def test_an_engine_with_a_seed_repeats_the_seeds_that_it_draws():
    simulation, seeds = Simulation(seed=0), random.Random(0)
    simulation.run(*(request(key, [1], max_tokens=1) for key in range(4)))
    assert [join.params.seed for join in simulation.steps[0].joins] == [seeds.getrandbits(63) for _ in range(4)]


def test_samples_send_their_settings_and_prompt_once():
    simulation = Simulation()
    simulation.run(*(request(key, [1], n=3, max_tokens=1, seed=key) for key in range(2)))
    assert [join.params and join.params.seed for join in simulation.steps[0].joins] == [0, None, None, 1, None, None]
    assert [join.token_ids for join in simulation.steps[0].joins] == [[1], [], []] * 2


def test_a_beam_needs_only_a_width_of_candidates_beside_the_end_ids(monkeypatch):
    info = make_info(vocab_size=200)
    wide = {"use_beam_search": True, "n": 8, "max_tokens": 6, "ignore_eos": True, "allowed_token_ids": [*range(90)]}
    search = request(0, [1], stop_token_ids=[*range(64)], **wide)
    assert beam_candidates(search.params) == 8 + 64
    heard = Simulation(info).run(search)
    monkeypatch.setattr("tercet.core.protocol.steps.beam_candidates", lambda params: 200)
    assert heard == Simulation(info).run(search)
