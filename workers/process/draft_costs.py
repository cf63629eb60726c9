"""What it costs on this device to make drafts and to check them, measured at the start."""

import math
import random
import time
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.steps import DraftCosts, PassCosts, Step
from tercet.workers.process.trials import Trials
from tercet.workers.step.heads import BlockProposer, HeadProposer
from tercet.workers.step.proposers import ModelProposer
from tercet.workers.step.rows import StepRows
from tercet.workers.step.runner import Runner
from tercet.workers.transfer import Fence

# The sizes of the passes that are timed. A larger step is taken to have no arithmetic to spare, and gets no drafts.
CPU_SIZES = (1, 2, 4, 6, 8, 24)  # close at first, where a kernel's tile makes the cost rise in steps
GPU_SIZES = (1, 8, 32, 128, 256, 512)
TIMED_CONTEXT = 2048
ROUNDS = 3  # of which the fastest counts


def measure_costs(runner: Runner, max_model_len: int, budget: int) -> DraftCosts:
    """Time passes of several sizes, all in the null block. The workers that share a model do so together."""
    on_cpu = runner.ops.device.type == "cpu"
    draft = runner.proposer if isinstance(runner.proposer, ModelProposer) else None
    length = min(TIMED_CONTEXT, max_model_len - 1)
    if draft is not None:
        length = min(length, draft.model.spec.max_model_len - 1)
    timed_sizes = CPU_SIZES if on_cpu else GPU_SIZES
    sizes = sorted({max(1, min(size, budget, length)) for size in timed_sizes})

    tokens = random.Random(0).choices(range(runner.model.spec.vocab_size), k=length)  # which choose various experts
    trials = Trials(runner, adapted=runner.config.takes_adapters)
    trials.run(Step(joins=[trials.join(0, tokens, TokenParams(max_tokens=1, temperature=0, seed=0))]))
    launch_times = []

    def check(step: Step) -> None:
        began = time.perf_counter()
        pending = runner.sample(runner.forward(replace(step, samples=step.counts)))
        launch_times.append(time.perf_counter() - began)
        pending.finish()

    def guess(step: Step) -> None:
        assert draft is not None
        draft.run(StepRows(step), runner.sampler)
        Fence(runner.ops.device).wait()

    costs = DraftCosts(_time_passes(check, sizes, length))
    assert runner.proposer is not None
    if not on_cpu and not runner.proposer.drafts_ahead:
        host_time = min(launch_times)
        device_time = max(0.0, costs.model.times[0] - host_time)
        costs.stall = min(host_time, device_time)
    if draft is not None:
        costs.draft_model = _time_passes(guess, sizes, length)
    if isinstance(head := runner.proposer, HeadProposer):
        costs.draft_model = _time_head(runner, head, sizes, length)
        costs.head_length = head.longest
        costs.one_pass = isinstance(head, BlockProposer)
    return costs


def _time_head(runner: Runner, head: HeadProposer, sizes: list[int], length: int) -> PassCosts:
    """One pass for each number of sequences, all of which are the first."""
    tokens_each = 1 + head.longest if isinstance(head, BlockProposer) else 1

    def guess(step: Step) -> None:
        ones = np.ones(step.counts[0], np.int32)
        known = max(2, step.starts[0] - head.longest)
        head.draft(0 * ones, known * ones, tokens_each * ones, runner.sampler)
        Fence(runner.ops.device).wait()

    return _time_passes(guess, sorted({min(math.ceil(size / tokens_each), head.num_seqs) for size in sizes}), length)


def _time_passes(run: Callable[[Step], None], sizes: list[int], length: int) -> PassCosts:
    """Each size at the start of a sequence, and then the largest at its end."""
    far = length - sizes[-1]
    passes = [(0, size) for size in sizes] + [(far, sizes[-1])]
    times = [math.inf] * len(passes)
    for _ in range(ROUNDS):
        for index, (start, count) in enumerate(passes):
            began = time.perf_counter()
            run(Step(seq_ids=[0], starts=[start], counts=[count], samples=[1]))
            times[index] = min(times[index], time.perf_counter() - began)  # a disturbance only ever adds time
    for index in reversed(range(len(sizes))):  # no pass is slower than a larger one
        times[index] = min(times[index], times[index + 1])
    *near, with_context = times
    key_seconds = (with_context - near[-1]) / max(1, far * sizes[-1])
    return PassCosts(sizes, near, key_seconds)
