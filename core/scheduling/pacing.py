"""How much of their prompts a step may compute while other requests decode.

On a CPU a step of 256 tokens takes from a tenth of a second to many seconds, by the model, the
machine and the context, and every stream pauses for that long. So the workers report each step's
time, and a step may be only so much larger than a recent one as that one was quicker than the
target. This needs no model of the costs: a step with twice the tokens and twice the keys never
takes more than twice as long, whatever its experts, windows or number types.

Steps thus grow from the size of those that only decode, and reach the target from below. A prompt
that runs alone holds nobody up, and takes the whole budget.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from tercet.core.requests.jobs import Job, Sequence
from tercet.core.scheduling.plan import Plan, PlannedRow

TARGET_SECONDS = 0.35  # which leaves room below half a second for a machine whose speed drifts
PROMPT_SECONDS = 0.15  # what prompts may add even to a step that is slow without them
TOLERANCE = 1.15  # times that differ by less are taken as equal
READ_COST = 4  # reading a key from memory costs about as much as this many tokens' attention to it
REMEMBERED_STEPS = 16


class Work(NamedTuple):
    """The size of a step."""

    tokens: float
    keys: float  # those that its tokens attend to


class TimedStep(NamedTuple):
    work: Work
    seconds: float

    def most_seconds(self, work: Work) -> float:
        return self.seconds * max(1, work.tokens / self.work.tokens, work.keys / self.work.keys)

    def least_seconds(self, work: Work) -> float:
        return self.seconds * min(1, work.tokens / self.work.tokens, work.keys / self.work.keys)


def row_keys(start: int, count: int) -> float:
    return (count + READ_COST) * (start + (count + 1) / 2)


class Allowance:
    """What is left for prompts in one step. Any one of the `limits` vouches for a step that is within it."""

    def __init__(self, limits: list[Work], decoding: Work, budget: int) -> None:
        self.is_spent = False
        self._limits = limits
        self._decoding = self._used = decoding
        # A prompt of a higher rank is planned first, and must leave the others their tokens.
        self._budget = budget

    def chunk_length(self, start: int, wanted: int) -> int:
        """The step's first prompt gets at least one token, so that it always advances.

        Nobody starts behind one that is cut short, to compute the same prefix again.
        """
        if self.is_spent:
            return 0
        fitting = max((self._fitting(limit, start, wanted) for limit in self._limits), default=0)
        least = 1 if self._used == self._decoding else 0
        length = max(least, min(fitting, self._budget - int(self._used.tokens)))
        self.is_spent = length < wanted
        return length

    def spend(self, start: int, count: int) -> None:
        self._used = Work(self._used.tokens + count, self._used.keys + row_keys(start, count))

    def _fitting(self, limit: Work, start: int, wanted: int) -> int:
        """Rounded up, or a step of few tokens could never grow."""
        most = min(wanted, math.ceil(limit.tokens - self._used.tokens))
        keys = limit.keys - self._used.keys
        if most <= 0 or keys <= 0:
            return 0
        return 1 + bisect_left(range(1, most), keys, key=lambda count: row_keys(start, count))


class Pacer:
    def __init__(self, stages: int) -> None:
        self._stages = stages  # a token passes through them all, each of which takes a step's time
        self._with_prompts: deque[TimedStep] = deque(maxlen=REMEMBERED_STEPS)
        self._decoding: TimedStep | None = None  # the last step that did little else

    def record(self, plan: Plan, seconds: float) -> None:
        """An encoder's tokens cost something else than the decoder's, so its step says nothing."""
        if not plan.rows or plan.step.encodes:
            return
        timing = TimedStep(_work_of(plan.rows), seconds * self._stages)
        for earlier in list(self._with_prompts):
            if timing.seconds > TOLERANCE * earlier.most_seconds(timing.work):  # the machine has become slower
                self._with_prompts.remove(earlier)
        if plan.counts.prompt_tokens:
            self._with_prompts.append(timing)
        if plan.counts.prompt_tokens <= 1:
            if rows := [row for row in plan.rows if row.start >= row.job.prompt_length]:
                self._decoding = TimedStep(_work_of(rows), timing.seconds)
        elif self._decoding is not None and self._decoding.least_seconds(timing.work) > TOLERANCE * timing.seconds:
            self._decoding = None  # something had disturbed it

    def allowance(self, running: list[Job], budget: int) -> Allowance | None:
        """None if prompts may take the whole budget."""
        positions = list(_decoding_positions(running))
        if not positions:
            return None
        # Of a pipeline's sequences, each step takes its share.
        keys = sum(row_keys(position, 1) for position in positions)
        decoding = Work(math.ceil(len(positions) / self._stages), keys / self._stages)
        timings = list(self._with_prompts)
        target = TARGET_SECONDS
        if self._decoding is not None:
            timings.append(self._decoding)
            target = _target_seconds(self._decoding.least_seconds(decoding))
        limits = [
            Work(work.tokens * target / seconds, work.keys * target / seconds)
            for work, seconds in timings
            if seconds <= TOLERANCE * target  # half of a slow step may take much more than half its time
        ]
        return Allowance(limits, decoding, budget)


def _work_of(rows: list[PlannedRow]) -> Work:
    return Work(sum(row.length for row in rows), sum(row_keys(row.start, row.length) for row in rows))


def _target_seconds(decoding_seconds: float) -> float:
    """Where decoding alone misses the target, the target bounds what prompts add."""
    if decoding_seconds > TARGET_SECONDS:
        return decoding_seconds + TARGET_SECONDS
    return max(TARGET_SECONDS, decoding_seconds + PROMPT_SECONDS)


def is_decoding(job: Job, sequence: Sequence) -> bool:
    """Whether it has computed its prompt, and after a preemption its output too."""
    return sequence.computed >= max(job.prompt_length, len(sequence.tokens) + sequence.pending - 1)


def _decoding_positions(running: list[Job]) -> Iterator[int]:
    for job in running:
        for sequence in job.sequences:
            if is_decoding(job, sequence) and sequence.computed < job.max_positions:
                yield sequence.computed
