"""Setting drafts up: the proposer, with its model if it has one, and what they cost on this device."""

import math
import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from tercet.checkpoints.tokenizer import open_tokenizer
from tercet.core.config import EngineConfig
from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.steps import DraftCosts, PassCosts, Step
from tercet.core.speculation import SpeculativeConfig
from tercet.ops import Ops
from tercet.workers.loader.checkpoint import open_checkpoint
from tercet.workers.models.base import ModelSpec
from tercet.workers.models.load import load_model
from tercet.workers.parallel import Parallel
from tercet.workers.process.trials import Trials
from tercet.workers.step.heads import BlockProposer, HeadProposer
from tercet.workers.step.lookup import lookup_proposer
from tercet.workers.step.pools import PoolPlan
from tercet.workers.step.proposers import ModelProposer, Proposer
from tercet.workers.step.rows import StepRows
from tercet.workers.step.runner import Runner
from tercet.workers.transfer import Fence

# The sizes of the passes that are timed. A larger step is taken to have no arithmetic to spare, and gets no drafts.
CPU_SIZES = (1, 2, 4, 6, 8, 24)  # close at first, where a kernel's tile makes the cost rise in steps
GPU_SIZES = (1, 8, 32, 128, 256, 512)
TIMED_CONTEXT = 2048
ROUNDS = 3  # of which the fastest counts


def load_proposer(
    config: EngineConfig, spec: ModelSpec, plan: PoolPlan, ops: Ops, parallel: Parallel, tokenizer: Any, budget: int
) -> Proposer | None:
    """`spec`, `plan` and `tokenizer` are those of the model that checks the drafts."""
    if (speculation := config.speculation) is None:
        return None
    if speculation.model is None:
        return lookup_proposer(speculation)
    if spec.encoder:
        raise ValueError("An encoder-decoder cannot have a draft model. Use the method 'ngram' in speculative_config.")
    if plan.windows.all():
        raise ValueError(
            "A draft model needs all of a sequence's blocks, but all layers of this model free those behind a window. "
            f"Set max_model_len to {plan.windows.max():,} or less, or use the method 'ngram' in speculative_config."
        )
    own = _options_of_draft_model(config, speculation)
    checkpoint = open_checkpoint(own)
    has_real_tokens = config.load_format != "dummy" and not config.skip_tokenizer_init
    if has_real_tokens and tokenizer is not None:
        _check_same_tokens(tokenizer, own)
    model = load_model(checkpoint, ops, own, Parallel(), is_draft=True)  # small enough for each worker to run whole
    if model.spec.encoder:
        raise ValueError(f"The draft model {own.model} is an encoder-decoder. It must be decoder-only.")
    if not has_real_tokens and model.spec.vocab_size != spec.vocab_size:
        raise ValueError(
            f"The draft model {own.model} has another vocabulary: {model.spec.vocab_size:,} tokens, not "
            f"{spec.vocab_size:,}."
        )
    return ModelProposer(model, ops, parallel, plan, spec.vocab_size, budget)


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


def _options_of_draft_model(config: EngineConfig, speculation: SpeculativeConfig) -> EngineConfig:
    assert speculation.model is not None
    return EngineConfig(
        model=speculation.model,
        revision=speculation.revision,
        trust_remote_code=config.trust_remote_code,
        skip_tokenizer_init=config.skip_tokenizer_init,
        load_format=config.load_format,
        quantization="int8" if config.quantization == "int8" else None,
        seed=config.seed,
        num_speculative_tokens=speculation.num_speculative_tokens,
        limit_mm_per_prompt={"image": 0},
    )


def _check_same_tokens(tokenizer: Any, draft: EngineConfig) -> None:
    """Added tokens may differ, as they do between a base model and its chat model."""
    other = open_tokenizer(draft.model, draft.revision, draft.trust_remote_code)
    added = tokenizer.added_tokens_decoder.keys() | other.added_tokens_decoder.keys()
    ours = {id_: token for token, id_ in tokenizer.get_vocab().items()}
    theirs = {id_: token for token, id_ in other.get_vocab().items()}
    compared = (ours.keys() | theirs.keys()) - added
    if differing := [id_ for id_ in compared if ours.get(id_) != theirs.get(id_)]:
        first = min(differing)
        raise ValueError(
            f"The draft model {draft.model} has another vocabulary: {len(differing):,} ids differ, such as {first}, "
            f"which is {theirs.get(first)!r} there and {ours.get(first)!r} in the model. Choose one of the same family."
        )
