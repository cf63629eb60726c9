"""Logprobs, ranks and best tokens as `logprobs_mode` has them, and the candidates of beams.

The mode shapes only what a request asks for with `logprobs` or `prompt_logprobs`. The logprob that goes with every
token stays raw, since `best_of` and Whisper's rules compare those.

Rows that share a call share their `count`: which of several equal logits `ops.top` returns may depend on it.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tercet.core.config import LogprobsMode
from tercet.core.protocol.messages import TokenLogprobs
from tercet.core.protocol.steps import Candidate
from tercet.ops import Ops
from tercet.workers.transfer import download

LARGEST_SCORE = 1e30  # stands for infinity, which `Ops.log_normalizer` takes for a fault


class Reported(NamedTuple):
    """A token's reported value is its entry in `values`, less its row's shift."""

    values: Tensor  # [rows, vocab]
    shifts: Tensor  # [rows]


def reported(ops: Ops, mode: LogprobsMode, logits: Tensor, normalizers: Tensor, scores: Tensor | None) -> Reported:
    """`scores` are what the stages have made of the logits, or None where no stage has run."""
    values, shifts = logits, normalizers
    if scores is not None:
        values = scores.clamp(max=LARGEST_SCORE)
    if mode in ("raw_logits", "processed_logits"):
        shifts = normalizers * 0  # which is still NaN for logits that are not finite
    elif scores is not None:
        shifts = ops.log_normalizer(values.clamp(min=-LARGEST_SCORE))
    return Reported(values, shifts)


def _ranks(logits: Tensor, chosen: Tensor) -> Tensor:
    """1 + how many of a row's logits are above each of its `chosen` ones, [rows, any]."""
    if chosen.shape[1] == 1:
        return 1 + (logits > chosen).sum(-1, keepdim=True, dtype=torch.int32)
    ordered, order = chosen.sort(-1)
    beaten = torch.searchsorted(ordered, logits)  # how many of the chosen each logit is above
    counts = order.new_zeros(len(order), order.shape[1] + 1).scatter_add_(
        1, beaten, order.new_ones(1).expand_as(beaten)
    )
    return torch.empty_like(order).scatter_(1, order, 1 + logits.shape[1] - counts.cumsum(-1)[:, :-1])


class PendingDetails:
    """Of `tokens`, [rows, any] int64, each with the `count` best of its row."""

    def __init__(self, ops: Ops, source: Reported, tokens: Tensor, count: int) -> None:
        values, shifts = source.values, source.shifts[:, None]
        chosen = values.gather(1, tokens)
        best, best_ids = ops.top(values, min(count, values.shape[1]))
        self._columns = list(map(download, (chosen - shifts, _ranks(values, chosen), best_ids, best - shifts)))

    def fetch(self) -> list[list[TokenLogprobs]]:
        return [
            [TokenLogprobs(logprob, rank, best_ids, best) for logprob, rank in zip(logprobs, ranks, strict=True)]
            for logprobs, ranks, best_ids, best in zip(*(column.tolist() for column in self._columns), strict=True)
        ]


class PendingCandidates:
    """The `count` best tokens of each row of `scores`, which `add_details` may describe further."""

    def __init__(self, ops: Ops, logits: Tensor, normalizers: Tensor, scores: Tensor, count: int) -> None:
        best, self._tokens = ops.top(scores, min(count, scores.shape[1]))
        logprobs = logits.gather(1, self._tokens) - normalizers[:, None]
        self._columns = list(map(download, (self._tokens, best, logprobs)))
        self._details: PendingDetails | None = None

    def add_details(self, ops: Ops, source: Reported, count: int) -> None:
        self._details = PendingDetails(ops, source, self._tokens, count)

    def fetch(self) -> list[list[Candidate]]:
        tokens, scores, logprobs = (column.tolist() for column in self._columns)
        details: list[Any] = self._details.fetch() if self._details else [[None] * len(tokens[0])] * len(tokens)
        return [
            [candidate for candidate in map(Candidate, *row) if candidate.score > -math.inf]
            for row in zip(tokens, scores, logprobs, details, strict=True)
        ]
