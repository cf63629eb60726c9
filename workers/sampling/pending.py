"""What the sampler has started on the device, and how it becomes a step's result on the host."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tercet.core.config import LogprobsMode
from tercet.core.protocol.messages import TokenLogprobs
from tercet.core.protocol.steps import StepResult
from tercet.workers.sampling.logprobs import PendingCandidates, PendingDetails, Reported, reported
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


def describe_draws(logits: Tensor, normalizers: Tensor, drawn: Tensor) -> Tensor:
    """[3, rows] int32, so that one copy brings all to the host: the token ids, `drawn`, and the bits of raw logprobs.

    A token id is 0 where the draw failed, so that the next step can embed it.
    """
    token_ids = drawn.clamp(min=0).masked_fill_(normalizers.isnan(), 0)
    logprobs = logits.gather(1, token_ids.long().unsqueeze(1)).view(-1).sub_(normalizers)
    return torch.stack([token_ids, drawn, logprobs.view(torch.int32)])


class PendingTokens:
    """A step's tokens, on their way to the host."""

    def __init__(self, draws: Tensor, count: int) -> None:
        """`draws` is from `describe_draws`. Its rows after the first `count` are padding."""
        self.token_ids = draws[0, :count]  # on the device
        self._count = count
        self._draws = download(draws)

    def fetch(self) -> StepResult:
        """Call once, when the device is done, and before these sequences are sampled again."""
        _, drawn, logprobs = self._draws.numpy()[:, : self._count]
        result = StepResult(token_ids=drawn.tolist(), logprobs=logprobs.view(np.float32).tolist())
        self._add_extras(result)
        if min(result.token_ids) < 0 or math.isnan(sum(result.logprobs)):
            _mark_failures(result)
        return result

    def _add_extras(self, result: StepResult) -> None:
        pass


class PendingSamples(PendingTokens):
    """With what some rows get besides their token."""

    def __init__(
        self, rows: SamplingRows, logits: Tensor, normalizers: Tensor, scores: Tensor, drawn: Tensor, mode: LogprobsMode
    ) -> None:
        """`scores` are what the stages have made of the `logits`."""
        super().__init__(describe_draws(logits, normalizers, drawn), len(rows.seq_ids))
        self._rows = rows
        self._logits = logits
        self._normalizers = normalizers
        self._scores = scores
        self._mode: LogprobsMode = mode
        self._details: list[tuple[Array, PendingDetails]] = []
        self._candidates: list[tuple[Array, PendingCandidates]] = []
        self._states: list[tuple[dict[int, WorkerSequence], Tensor, NextState]] = []

    def add_details(self, picked: Array) -> None:
        tokens = self.token_ids.long().unsqueeze(1)
        for (count,), group in _groups(picked, self._rows["logprobs"]).items():
            index = as_index(group, self._logits.device)
            self._details.append((group, PendingDetails(self._rows.ops, self._reported(index), tokens[index], count)))

    def add_candidates(self, picked: Array) -> None:
        counts = self._rows.tables.beam_candidates[self._rows.seq_ids]
        for (count, num_logprobs), group in _groups(picked, counts, self._rows["logprobs"]).items():
            index = as_index(group, self._scores.device)
            logits, normalizers = self._logits[index], self._normalizers[index]
            pending = PendingCandidates(self._rows.ops, logits, normalizers, self._scores[index], count)
            if num_logprobs >= 0:
                pending.add_details(self._rows.ops, self._reported(index), num_logprobs)
            self._candidates.append((group, pending))

    def add_states(self, picked: Array, next_state: NextState) -> None:
        # Taken now, as the next step may give their seq_ids to others before this one is fetched.
        sequences = dict(zip(picked.tolist(), self._rows.sequences[picked], strict=True))
        drawn_scores = download(self._scores.gather(1, self.token_ids.long().unsqueeze(1)).view(-1))
        self._states.append((sequences, drawn_scores, next_state))

    def _reported(self, index: slice | Tensor) -> Reported:
        scores = None
        if self._mode in ("processed_logprobs", "processed_logits") and self._scores is not self._logits:
            scores = self._scores[index]
        return reported(self._rows.ops, self._mode, self._logits[index], self._normalizers[index], scores)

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
