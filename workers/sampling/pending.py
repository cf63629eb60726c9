"""What the sampler has started on the device, and how it becomes a step's result on the host."""

import math

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.messages import TokenLogprobs
from tercet.core.protocol.steps import StepResult
from tercet.workers.sampling.logprobs import PendingCandidates, PendingDetails
from tercet.workers.sampling.rows import SamplingRows
from tercet.workers.transfer import Array, download, upload

NOT_FINITE = "The model's logits are not finite. With float16, try dtype='bfloat16' or 'float32'."
NO_TOKEN = "No token is left to choose: the request's bans, constraint and logits processors rule out every one."


def as_index(picked: Array, device: torch.device) -> slice | Tensor:
    """Ascending rows as an index; a slice, which copies nothing, if they are neighbours."""
    first, last = int(picked[0]), int(picked[-1])
    return slice(first, last + 1) if last - first + 1 == len(picked) else upload(picked, device)


def _groups(picked: Array, *settings: Array) -> dict[tuple[int, ...], Array]:
    """The picked rows, split by the values that they have in `settings`."""
    values = np.stack([setting[picked] for setting in settings], axis=1).astype(np.int64)  # [picked, settings]
    return {key: picked[(values == key).all(axis=1)] for key in set(map(tuple, values.tolist()))}


class PendingSamples:
    """A step's tokens, on their way to the host."""

    def __init__(self, rows: SamplingRows, logits: Tensor, normalizers: Tensor, drawn: Tensor) -> None:
        self.token_ids = drawn.clamp(min=0).masked_fill_(normalizers.isnan(), 0)  # [rows] int32, on the device
        self._rows, self._logits, self._normalizers = rows, logits, normalizers
        self._tokens = self.token_ids.long().unsqueeze(1)
        self._drawn = download(drawn)
        self._logprobs = download(logits.gather(1, self._tokens).view(-1).sub_(normalizers))
        self._details: list[tuple[Array, PendingDetails]] = []
        self._candidates: list[tuple[Array, PendingCandidates]] = []
        self._mirostat: tuple[SamplingRows, Tensor] | None = None

    def add_details(self, picked: Array) -> None:
        for (count,), group in _groups(picked, self._rows["logprobs"]).items():
            index = as_index(group, self._logits.device)
            logits, normalizers, tokens = self._logits[index], self._normalizers[index], self._tokens[index]
            pending = PendingDetails(self._rows.ops, logits, normalizers, tokens, count)
            self._details.append((group, pending))

    def add_candidates(self, picked: Array, scores: Tensor) -> None:
        counts, logprobs = self._rows.tables.beam_candidates[self._rows.seq_ids], self._rows["logprobs"]
        for sizes, group in _groups(picked, counts, logprobs).items():
            index = as_index(group, scores.device)
            pending = PendingCandidates(
                self._rows.ops, self._logits[index], self._normalizers[index], scores[index], *sizes
            )
            self._candidates.append((group, pending))

    def add_mirostat(self, picked: Array, scores: Tensor) -> None:
        self._mirostat = self._rows.subset(picked), download(scores.gather(1, self._tokens))

    def fetch(self) -> StepResult:
        """Call once, when the device is done, and before the sampler's next call."""
        drawn, logprobs = self._drawn.tolist(), self._logprobs.tolist()
        result = StepResult(token_ids=drawn, logprobs=logprobs, failures=self._rows.failures)
        for group, details in self._details:
            result.details.update(zip(group.tolist(), (row[0] for row in details.fetch()), strict=True))
        for group, candidates in self._candidates:
            result.candidates.update(zip(group.tolist(), candidates.fetch(), strict=True))
        if self._mirostat:
            rows, scores = self._mirostat
            surprises = scores.numpy()[rows.entries, 0].astype(float) / -math.log(2)
            mus = rows.tables.sampler_states[rows.seq_ids] - rows["mirostat_eta"] * (surprises - rows["mirostat_tau"])
            rows.tables.sampler_states[rows.seq_ids] = mus
            result.sampler_states.update(zip(rows.entries.tolist(), mus.tolist(), strict=True))
        if min(drawn) < 0 or math.isnan(sum(logprobs)):
            _mark_failures(result)
        return result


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
