"""What the sampler has started on the device, and how it becomes a step's result on the host."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.messages import TokenLogprobs
from tercet.core.protocol.steps import StepResult
from tercet.workers.sampling.logprobs import PendingCandidates, PendingDetails
from tercet.workers.sampling.rows import SamplingRows
from tercet.workers.sequence import WorkerSequence
from tercet.workers.transfer import Array, download, upload

NOT_FINITE = "The model's logits are not finite. With float16, try dtype='bfloat16' or 'float32'."
NO_TOKEN = "No token is left to choose: the request's bans, constraint and logits processors rule out every one."

NextState = Callable[[WorkerSequence, float], float]  # from the score that the stages left the drawn token


def as_index(picked: Array, device: torch.device) -> slice | Tensor:
    """Ascending rows as an index; a slice, which copies nothing, if they are neighbours."""
    first, last = int(picked[0]), int(picked[-1])
    if last - first + 1 == len(picked):
        return slice(first, last + 1)
    return upload(picked, device)


def _groups(picked: Array, *settings: Array) -> dict[tuple[int, ...], Array]:
    """The picked rows, split by the values that they have in `settings`."""
    values = np.stack([setting[picked] for setting in settings], axis=1).astype(np.int64)  # [picked, settings]
    return {key: picked[(values == key).all(axis=1)] for key in set(map(tuple, values.tolist()))}


class Draws(NamedTuple):
    """Each is [rows], on the device."""

    drawn: Tensor  # int32, as `Ops.draw` gives them
    token_ids: Tensor  # int32, the same with 0 in place of a failure, so that the next step can embed them
    logprobs: Tensor  # raw; NaN where the logits are not finite

    @classmethod
    def of(cls, logits: Tensor, normalizers: Tensor, drawn: Tensor) -> "Draws":
        token_ids = drawn.clamp(min=0).masked_fill_(normalizers.isnan(), 0)
        logprobs = logits.gather(1, token_ids.long().unsqueeze(1)).view(-1).sub_(normalizers)
        return cls(drawn, token_ids, logprobs)


class PendingTokens:
    """A step's tokens, on their way to the host."""

    def __init__(self, draws: Draws, count: int) -> None:
        """The rows after the first `count` are padding."""
        self._token_ids = draws.token_ids
        self._count = count
        self._drawn = download(draws.drawn)
        self._logprobs = download(draws.logprobs)

    @property
    def token_ids(self) -> Tensor:
        """[rows] int32, on the device."""
        return self._token_ids[: self._count]

    def fetch(self) -> StepResult:
        """Call once, when the device is done, and before these sequences are sampled again."""
        result = StepResult(
            token_ids=self._drawn.tolist()[: self._count], logprobs=self._logprobs.tolist()[: self._count]
        )
        self._add_extras(result)
        if min(result.token_ids) < 0 or math.isnan(sum(result.logprobs)):
            _mark_failures(result)
        return result

    def _add_extras(self, result: StepResult) -> None:
        pass


class PendingSamples(PendingTokens):
    """With what some rows get besides their token."""

    def __init__(self, rows: SamplingRows, logits: Tensor, normalizers: Tensor, drawn: Tensor) -> None:
        super().__init__(Draws.of(logits, normalizers, drawn), len(rows.seq_ids))
        self._rows = rows
        self._logits = logits
        self._normalizers = normalizers
        self._details: list[tuple[Array, PendingDetails]] = []
        self._candidates: list[tuple[Array, PendingCandidates]] = []
        self._states: list[tuple[dict[int, WorkerSequence], Tensor, NextState]] = []

    def add_details(self, picked: Array) -> None:
        tokens = self._token_ids.long().unsqueeze(1)
        for (count,), group in _groups(picked, self._rows["logprobs"]).items():
            index = as_index(group, self._logits.device)
            logits, normalizers = self._logits[index], self._normalizers[index]
            self._details.append((group, PendingDetails(self._rows.ops, logits, normalizers, tokens[index], count)))

    def add_candidates(self, picked: Array, scores: Tensor) -> None:
        counts = self._rows.tables.beam_candidates[self._rows.seq_ids]
        for (count, num_logprobs), group in _groups(picked, counts, self._rows["logprobs"]).items():
            index = as_index(group, scores.device)
            logits, normalizers = self._logits[index], self._normalizers[index]
            pending = PendingCandidates(self._rows.ops, logits, normalizers, scores[index], count, num_logprobs)
            self._candidates.append((group, pending))

    def add_states(self, picked: Array, scores: Tensor, next_state: NextState) -> None:
        # Taken now, as the next step may give their seq_ids to others before this one is fetched.
        sequences = dict(zip(picked.tolist(), self._rows.sequences[picked], strict=True))
        drawn_scores = download(scores.gather(1, self._token_ids.long().unsqueeze(1)).view(-1))
        self._states.append((sequences, drawn_scores, next_state))

    def _add_extras(self, result: StepResult) -> None:
        result.failures = self._rows.failures
        for group, details in self._details:
            for entry, (logprobs,) in zip(group.tolist(), details.fetch(), strict=True):
                result.details[entry] = logprobs
        for group, candidates in self._candidates:
            result.candidates.update(zip(group.tolist(), candidates.fetch(), strict=True))
        for sequences, drawn_scores, next_state in self._states:
            scores = drawn_scores.tolist()
            for entry, sequence in sequences.items():
                sequence.sampler_state = result.sampler_states[entry] = next_state(sequence, scores[entry])


def _mark_failures(result: StepResult) -> None:
    for entry, (token, logprob) in enumerate(zip(result.token_ids, result.logprobs, strict=True)):
        if math.isnan(logprob):
            result.failures[entry] = NOT_FINITE
        elif token < 0 and entry not in result.candidates:  # the other beams may go on
            result.failures.setdefault(entry, NO_TOKEN)
        if token < 0 or entry in result.failures:
            result.token_ids[entry] = 0
            result.sampler_states.pop(entry, None)


class PendingScores:
    """The logprobs of given tokens, on their way to the host."""

    def __init__(self, details: PendingDetails) -> None:
        self._details = details

    def fetch(self) -> list[TokenLogprobs]:
        return [row[0] for row in self._details.fetch()]
