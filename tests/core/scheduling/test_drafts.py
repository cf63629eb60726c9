"""How many drafts are offered. The scripted worker's steps are priced by the costs that the scheduler is given."""

import random

import pytest

from tercet.core.protocol.steps import DraftCosts, PassCosts
from tests.core.scripted import ScriptedWorker, make_info
from tests.core.simulation import Simulation, request

SIZES = [1, 3, 6, 12, 24]
COSTS = DraftCosts(PassCosts(SIZES, [1, 1.05, 1.3, 2.4, 4.6], 0), PassCosts(SIZES, [0.1, 0.1, 0.12, 0.2, 0.4], 0))
INFO = make_info(block_size=16, max_model_len=2000, num_kv_blocks=200, max_num_seqs=32, max_num_batched_tokens=256)


class PricedWorker(ScriptedWorker):
    """Its draft model must first read a sequence's prompt."""

    def __init__(self, accuracy):
        super().__init__(INFO)
        self.accuracy, self.seconds, self.unread = accuracy, 0, {}

    def run(self, step):
        self.unread |= {join.seq_id: join.prompt_length for join in step.joins}
        result = super().run(step)
        result.draft_passes += [(self.unread.pop(step.seq_ids[row], 0), 0) for row in result.drafts]
        result.draft_passes = [each for each in result.draft_passes if each[0]]
        self.seconds += COSTS.model.seconds(sum(step.counts))
        self.seconds += sum(COSTS.draft_model.seconds(*each) for each in result.draft_passes)
        return result


def simulation(accuracy, most=8):
    return Simulation(INFO, PricedWorker(accuracy), costs=COSTS, num_speculative_tokens=most)


def story(key, prompt=20, output=100, **params):
    ids = random.Random(key).choices(range(1, 11), k=prompt)
    return request(key, ids, **{"max_tokens": output, "ignore_eos": True, "temperature": 0} | params)


def speedup(drafting, requests):
    """One after another."""
    plain, before = simulation(0, most=0), drafting.worker.seconds
    for each in requests:
        assert drafting.run(each)[each.id] == plain.run(each)[each.id]
    return plain.worker.seconds / (drafting.worker.seconds - before)


def test_two_steps_with_drafts_are_in_flight():
    drafting = simulation(1)
    drafting.add(story(0))
    drafting.advance(3)
    drafting.plan()
    assert [bool(plan.step.max_drafts[0]) for plan in drafting.scheduler.in_flight] == [True, True]


def test_drafts_are_longer_the_more_often_they_are_right():
    lengths = []
    for accuracy in (0.3, 0.7, 1):
        drafting = simulation(accuracy)
        assert speedup(drafting, [story(0, output=200)]) > {0.3: 1.05, 0.7: 1.55, 1: 3}[accuracy]
        lengths.append(drafting.counts["draft_tokens"] / len(drafting.steps))
    assert lengths[0] < 2 < lengths[1] < 5 < lengths[2]


def test_useless_drafts_cost_under_three_percent_and_come_back_when_they_help():
    drafting = simulation(0)
    assert speedup(drafting, map(story, range(4))) > 0.97
    drafting.worker.accuracy = 0.9
    assert speedup(drafting, map(story, range(4, 6))) > 1.8


def test_short_answers_to_long_prompts_soon_stop_paying_for_the_draft_model(monkeypatch):
    monkeypatch.setattr("tercet.core.scheduling.draft_policy.FIRST_CREDIT", 4)
    requests = [story(key, 300, 500, stop_token_ids=[1, 2, 3]) for key in range(20)]
    assert speedup(simulation(0.8), requests) > 0.97
    monkeypatch.setattr("tercet.core.scheduling.draft_policy.FIRST_CREDIT", 1000)
    assert speedup(simulation(0.8), requests) < 0.97


@pytest.mark.parametrize(("crowd", "longest"), [(1, 6), (3, 3), (30, 0)])
def test_drafts_are_shorter_the_fuller_the_batch(crowd, longest):
    drafting = simulation(1)
    drafting.run(*(story(key, 2, 60) for key in range(crowd)))
    full = [step for step in drafting.steps if len(step.seq_ids) == crowd]
    assert max(length for step in full for length in (0, *step.max_drafts.values())) == longest
