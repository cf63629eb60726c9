"""Long prompts beside requests that decode, on machines whose steps take a pretended time."""

import itertools
import random

import pytest

from tercet.core.config import EngineConfig
from tercet.core.protocol.steps import StepResult
from tercet.core.scheduling.scheduler import Scheduler
from tests.core.scripted import HYBRID, WINDOWS, make_info
from tests.core.simulation import Simulation, request

INFO = make_info(max_model_len=20_000, max_num_batched_tokens=256, max_num_seqs=64, block_size=16, num_kv_blocks=4000)
# The seconds of a step: for its tokens, and for each key that one of them attends to.
SMALL = (lambda tokens: 0.007 + tokens * 0.001), 5e-7
MEDIUM = (lambda tokens: max(0.033, 0.007 + tokens * 0.0066)), 2e-6
LARGE = (lambda tokens: max(0.2, 0.05 + tokens * 0.026)), 3e-6
EXPERTS = (lambda tokens: 0.05 + (1 - 0.94**tokens) + tokens * 0.005), 2e-6  # the first tokens cost most


def ids(count, seed=0):
    return random.Random(seed).choices(range(1, 11), k=count)


class Machine:
    """Runs no model, and notes when each request gets a token."""

    def __init__(self, costs, times_steps=True, **options):
        self.scheduler = Scheduler(EngineConfig(model="scripted", **options), INFO, None, times_steps)
        self.for_tokens, self.for_a_key = costs
        self.slowness, self.now, self.noise = 1, 0, random.Random(0)
        self.sent, self.sizes, self.arrivals = [], [], {}

    def add(self, name, prompt, max_tokens, **options):
        self.scheduler.add("client", request(name, prompt, max_tokens=max_tokens, **options))

    def step(self):
        self.sent += iter(self.scheduler.plan, None)
        step = self.sent.pop(0)
        keys = sum((count + 2) * (start + count / 2) for start, count in zip(step.starts, step.counts, strict=True))
        seconds = self.for_tokens(sum(step.counts)) + keys * self.for_a_key
        seconds *= self.slowness * self.noise.uniform(0.93, 1.07)
        self.now += seconds
        self.sizes.append(sum(step.counts))
        for row in self.scheduler.in_flight[0].rows:
            if row.samples:
                self.arrivals.setdefault(row.job.id, []).append(self.now)
        sampled = sum(step.samples)
        self.scheduler.apply(StepResult([1] * sampled, [0.0] * sampled, seconds=seconds))
        self.scheduler.take_outputs()

    def until_token(self, name, count=1):
        while len(self.arrivals.get(name, ())) < count:
            self.step()

    def gaps(self, name):
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals[name])]


def beside_a_stream(machine, length, **options):
    machine.add("stream", ids(5, seed=1), 10_000)
    machine.add("long", ids(length), 1, **options)
    machine.until_token("long")
    return machine


@pytest.mark.parametrize(("costs", "length"), [(SMALL, 16_000), (LARGE, 3000), (EXPERTS, 1000)])
def test_no_stream_waits_half_a_second_for_a_prompt(costs, length):
    assert max(beside_a_stream(Machine(costs, times_steps=False), length).gaps("stream")) > 2
    gaps = beside_a_stream(Machine(costs), length).gaps("stream")
    assert max(gaps) < 0.5
    assert sum(gaps) / len(gaps) > 0.3  # and the steps are no smaller than they must be


def test_nor_for_a_more_urgent_one():
    machine = Machine(SMALL)
    machine.add("stream", ids(5, seed=1), 10_000)
    machine.until_token("stream", 3)
    machine.add("long", ids(4000), 1, priority=-1)
    machine.until_token("long")
    assert machine.arrivals["stream"][-1] == machine.now and max(machine.gaps("stream")) < 0.5


def test_nor_for_one_that_goes_on_from_a_long_cached_prefix():
    machine = Machine(SMALL)
    machine.add("prefix", ids(15_000), 1)
    machine.until_token("prefix")
    machine.add("stream", ids(1000, seed=1), 10_000)
    machine.until_token("stream", 3)
    machine.add("long", ids(16_000), 1)
    machine.until_token("long")
    assert max(machine.gaps("stream")) < 0.5


def test_steps_shrink_when_the_machine_slows_down():
    machine = Machine(SMALL)
    machine.add("stream", ids(5, seed=1), 10_000)
    machine.add("long", ids(8000), 1)
    machine.until_token("stream", 15)
    machine.slowness = 3
    machine.until_token("long")
    assert sum(gap > 0.5 for gap in machine.gaps("stream")) == 2  # those that were in flight


def test_a_prompt_advances_where_decoding_alone_is_slower_than_the_target():
    machine = beside_a_stream(Machine(((lambda tokens: 1.5 + tokens * 0.02), 0)), 600)
    assert max(machine.gaps("stream")) < 1.5 + 0.5 and len(machine.sizes) < 120


def test_a_prompt_alone_takes_whole_steps_and_so_does_any_with_a_budget_that_was_set():
    machine = Machine(LARGE)
    machine.add("long", ids(1024), 1)
    machine.until_token("long")
    assert machine.sizes == [256] * 4
    assert beside_a_stream(Machine(LARGE, max_num_batched_tokens=256), 1000).sizes[:3] == [256] * 3


@pytest.mark.parametrize("costs", [SMALL, MEDIUM])
def test_a_crowd_of_short_requests_takes_no_longer(costs):
    def seconds(machine):
        lengths = random.Random(0)
        for name in range(32):
            machine.add(name, ids(lengths.randint(32, 256), name), lengths.randint(16, 192))
        while machine.scheduler.queues.num_jobs:
            machine.step()
        return machine.now

    assert seconds(Machine(costs)) < 1.02 * seconds(Machine(costs, times_steps=False))


class Paced(Simulation):
    def __init__(self, info):
        super().__init__(info)
        self.scheduler = Scheduler(EngineConfig(model="scripted"), info, None, times_steps=True)

    def run_step(self, step):
        result = super().run_step(step)
        result.seconds = 0.04 * sum(step.counts)
        return result


@pytest.mark.parametrize("kind", [{}, WINDOWS, HYBRID])
def test_pacing_changes_no_token_with_forks_shared_prefixes_and_preemption(kind):
    info = make_info(num_kv_blocks=30 * len(kind.get("kv_windows", [0])), **kind)
    requests = [
        request(name, ids(10 + 7 * name, name % 2), n=1 + name % 3, max_tokens=20, ignore_eos=True, seed=name)
        for name in range(6)
    ]
    paced, plain = Paced(info), Simulation(info)
    assert paced.run(*requests) == plain.run(*requests)
    assert [step.counts for step in paced.steps] != [step.counts for step in plain.steps]
