"""Logprobs, ranks and best tokens under the model's raw distribution, and the candidates of beams.

Rows that share a call share their `count`: which of several equal logits `ops.top` returns may depend on it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tercet.core.protocol.messages import TokenLogprobs
from tercet.core.protocol.steps import Candidate
from tercet.ops import Ops
from tercet.workers.transfer import download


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

    def __init__(self, ops: Ops, logits: Tensor, normalizers: Tensor, tokens: Tensor, count: int) -> None:
        chosen, normalizers = logits.gather(1, tokens), normalizers[:, None]
        best, best_ids = ops.top(logits, min(count, logits.shape[1]))
        self._columns = list(
            map(download, (chosen - normalizers, _ranks(logits, chosen), best_ids, best - normalizers))
        )

    def fetch(self) -> list[list[TokenLogprobs]]:
        return [
            [TokenLogprobs(logprob, rank, best_ids, best) for logprob, rank in zip(logprobs, ranks, strict=True)]
            for logprobs, ranks, best_ids, best in zip(*(column.tolist() for column in self._columns), strict=True)
        ]


class PendingCandidates:
    """The `count` best tokens of each row of `scores`, with details if `num_logprobs` is not negative."""

    def __init__(
        self, ops: Ops, logits: Tensor, normalizers: Tensor, scores: Tensor, count: int, num_logprobs: int
    ) -> None:
        best, tokens = ops.top(scores, min(count, scores.shape[1]))
        self._columns = list(map(download, (tokens, best, logits.gather(1, tokens) - normalizers[:, None])))
        self._details = PendingDetails(ops, logits, normalizers, tokens, num_logprobs) if num_logprobs >= 0 else None

    def fetch(self) -> list[list[Candidate]]:
        tokens, scores, logprobs = (column.tolist() for column in self._columns)
        details: list[Any] = self._details.fetch() if self._details else [[None] * len(tokens[0])] * len(tokens)
        return [
            [candidate for candidate in map(Candidate, *row) if candidate.score > -math.inf]
            for row in zip(tokens, scores, logprobs, details, strict=True)
        ]
