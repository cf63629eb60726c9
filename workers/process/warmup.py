"""Compiling before ready: a GPU runs steps of every kind and of rising sizes, so that no request waits for a kernel.

Triton compiles a kernel for each combination of its constants, and launch code chooses those by a step's sizes. The
steps here go through that code, so nothing lists kernels. `make gpu-dry-run` fails if they miss a variant.
"""

import math
from collections.abc import Iterator
from itertools import chain

from msgspec.structs import replace

from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.steps import Splice, Step
from tercet.ops.prefixes import MIN_ROWS
from tercet.workers.process.trials import TRIAL_IMAGE, TrialRow, Trials
from tercet.workers.step.attention_plan import AttentionPlanner
from tercet.workers.step.heads import HeadProposer
from tercet.workers.step.proposers import ModelProposer
from tercet.workers.step.rows import StepRows
from tercet.workers.step.runner import Runner
from tercet.workers.step.tokens import SCORE_SLICE

CONTEXT = 1024  # tokens, enough for attention to split a sequence's keys
SHORT_PROMPT = 16  # tokens, more than attention takes for decoding
MOST_IMAGE_CELLS = 1024  # larger images take seconds
GREEDY = TokenParams(max_tokens=1, seed=0, temperature=0)
# torch's kernels need no compiling, but each is loaded when it is first used.
SAMPLED = replace(
    GREEDY, temperature=0.5, top_k=2, top_p=0.9, min_p=0.1, repetition_penalty=1.1, logit_bias={0: 1}, logprobs=1
)
SCORED = replace(SAMPLED, prompt_logprobs=1)


def warm_up(runner: Runner, max_model_len: int, max_rows: int, budget: int) -> None:
    """Workers that share a model do this together, so they must have the same limits."""
    for adapted in (False, True) if runner.config.takes_adapters else (False,):
        warmup = Warmup(runner, Trials(runner, adapted=adapted), max_model_len, max_rows, budget)
        warmup.run_model()
        if runner.model.spec.image_shape is not None:
            warmup.run_images()
    if isinstance(draft := runner.proposer, ModelProposer):
        length = min(max_model_len, draft.model.spec.max_model_len)
        Warmup(runner, Trials(runner, adapted=False), length, max_rows, budget).run_draft_model(draft)
    if isinstance(head := runner.proposer, HeadProposer):
        Warmup(runner, Trials(runner, adapted=False), max_model_len, max_rows, budget).run_head(head)
    runner.model_runner.pools.reset()


def rising_sizes(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on, and `most`. So one lies in any range whose end is 1.5 times its start."""
    sizes = {factor << power for power in range(most.bit_length()) for factor in (1, 3)}
    return sorted({min(size, most) for size in sizes})


class Warmup:
    def __init__(self, runner: Runner, trials: Trials, max_model_len: int, max_rows: int, budget: int) -> None:
        self._runner = runner
        self._trials = trials
        self._spec = runner.model.spec
        self._max_rows = min(max_rows, budget)
        self._budget = budget
        pooler = runner.model.pooler
        if pooler is not None and pooler.info.whole_prompts:
            self._longest = max_model_len
            self._context = 0
            self._budget = max(budget, max_model_len)
        else:
            self._longest = max(1, max_model_len - 1)  # the sampled token needs a position too
            self._context = min(CONTEXT, self._longest)

    def run_model(self) -> None:
        for step in chain(self._steps(), self._sharing_steps(self._runner.model_runner.planner)):
            self._trials.run(step)
        if self._spec.encoder == "text":
            longest = self._spec.max_encoder_len
            for tokens in rising_sizes(max(self._budget, longest)):
                lengths = self._lengths(tokens, longest)
                self._trials.run(Step(encodes=[self._trials.text(length) for length in lengths]))

    def run_images(self) -> None:
        most_cells = min(self._spec.max_image_tokens, MOST_IMAGE_CELLS) or 1
        for cells in rising_sizes(most_cells):
            rows = math.isqrt(cells)
            self._trials.run(Step(encodes=[self._trials.image(rows, cells // rows)]))
        if not self._spec.encoder:  # attention has other variants in a step with an image's tokens
            step = self._mixed_step(min(self._budget, SCORE_SLICE))
            step.splices = [Splice(row=0, position=step.starts[0], digest=TRIAL_IMAGE, first=0, length=1)]
            self._trials.run(step)
        self._trials.drop_image()

    def run_draft_model(self, draft: ModelProposer) -> None:
        for step in chain(self._steps(), self._sharing_steps(draft.planner)):
            self._trials.run(Step(joins=step.joins))
            draft.run(StepRows(step), self._runner.sampler)

    def run_head(self, head: HeadProposer) -> None:
        """Its drafts. It has absorbed the model's own steps."""
        prompt = [0] * max(2, self._context - head.longest)
        for rows in rising_sizes(self._max_rows):
            self._trials.run(Step(joins=[self._trials.join(seq_id, prompt, SAMPLED) for seq_id in range(rows)]))
            for length in rising_sizes(min(head.longest, max(1, self._budget // rows))):
                head.propose(list(range(rows)), [length] * rows, self._runner.sampler)

    def _steps(self) -> Iterator[Step]:
        for rows in rising_sizes(self._max_rows):
            yield self._decoding_step(rows)
        for tokens in rising_sizes(self._budget):
            yield self._mixed_step(tokens)

    def _sharing_steps(self, planner: AttentionPlanner) -> Iterator[Step]:
        """A prompt beside rows that decode, to be run while the planner acts as if they shared a prefix."""
        if planner.sharing_groups(self._max_rows):
            length = min(SHORT_PROMPT, self._longest, self._budget - (MIN_ROWS - 1))
            prompt = TrialRow([0] * max(length, self._context), length, samples=1, params=GREEDY)
            decoding = TrialRow([0], length=1, samples=1, params=GREEDY)
            with planner.as_if_shared():
                yield self._trials.step([prompt] + [decoding] * (MIN_ROWS - 1))

    def _decoding_step(self, count: int) -> Step:
        """The first row is greedy, so that the stages get logits that begin at the second row's alignment."""
        first = TrialRow([0] * max(1, self._context), length=1, samples=1, params=GREEDY)
        other = TrialRow([0], length=1, samples=1, params=SAMPLED)
        return self._trials.step([first] + [other] * (count - 1))

    def _mixed_step(self, tokens: int) -> Step:
        """The output layer meets as many rows here as drafts or prompt logprobs can bring it."""
        speculation = self._runner.config.speculation
        checks_drafts = speculation and tokens <= self._max_rows * (1 + speculation.num_speculative_tokens)
        params = SCORED if tokens <= 2 * SCORE_SLICE else SAMPLED
        rows = []
        for length in self._lengths(tokens, self._longest):
            prompt = [0] * max(length, self._context)
            samples = length if checks_drafts else 1
            rows.append(TrialRow(prompt, length, samples, params))
        return self._trials.step(rows)

    def _lengths(self, tokens: int, longest: int) -> list[int]:
        """Of rows that hold so many tokens, as far as there are rows. Long ones come first, and the last has one."""
        if tokens == 1 or self._max_rows == 1:
            return [min(tokens, longest)]
        lengths = [min(longest, left) for left in range(tokens - 1, 0, -longest)]
        if len(lengths) < self._max_rows:
            lengths.append(1)
        return lengths[: self._max_rows]
