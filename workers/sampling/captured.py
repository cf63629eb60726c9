"""The output layer and the sampler in one graph, for steps whose requests are all plain.

A plain request is greedy or has a temperature, top-k and top-p. It may have repetition, frequency and presence
penalties, and asks for no further logprobs. The graph is apart from the model's, so that it serves steps of any shape
and its variants do not multiply those large graphs.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tercet.ops import Ops
from tercet.workers.sampling.pending import PendingTokens, describe_draws
from tercet.workers.sampling.sampler import NO_PENALTIES, Sampler, Shaping
from tercet.workers.transfer import Array, Staging

FIRST_TOKEN = (0, 1, 1, 0)  # as a span of `Ops.penalize`, for a row of padding


@dataclass
class PlainDraw:
    """What a graph runs. It holds no `CapturedSampler`, as that cycle would keep dead graphs in memory."""

    ops: Ops
    logits: Callable[[Tensor], Tensor]  # the model's output layer
    num_tokens: int  # as in `SamplingRows`
    history: Tensor  # likewise
    flat_history: Tensor  # the same tokens, and a spare address after them

    def __call__(self, states: Tensor, inputs: dict[str, Tensor], shaping: Shaping) -> Tensor:
        logits = self.logits(states)
        normalizers = self.ops.log_normalizer(logits)
        if self.num_tokens < logits.shape[1]:  # never drawn, so their raw logits are not needed again
            logits[:, self.num_tokens :].fill_(-math.inf)
        scores = logits
        if shaping >= Shaping.PENALTIES:
            scores = logits.clone()
            self.ops.penalize(scores, self.history, inputs["spans"], inputs["amounts"], self.history.shape[1])
            scores /= inputs["temperatures"][:, None]
        elif shaping >= Shaping.TEMPERATURE:
            scores = logits / inputs["temperatures"][:, None]
        if shaping >= Shaping.TRUNCATION:
            self.ops.truncate(scores, inputs["top_k"], inputs["top_p"])
        draws = describe_draws(logits, normalizers, self.ops.draw(scores, inputs["noise_keys"]))
        self.flat_history.index_copy_(0, inputs["addresses"], draws[0])
        return draws


class SamplerGraphs(NamedTuple):
    """Those for one number of rows."""

    staging: Staging
    replays: dict[Shaping, Callable[[], Tensor]]


class CapturedSampler:
    def __init__(
        self,
        sampler: Sampler,
        ops: Ops,
        logits: Callable[[Tensor], Tensor],
        example_states: Tensor,
        history: Tensor,
        flat_history: Tensor,
        sizes: list[int],
    ) -> None:
        """`logits` is the model's output layer, and `sizes` are the ascending numbers of rows that get graphs."""
        self._sampler = sampler
        self._ops = ops
        self._draw = PlainDraw(ops, logits, sampler.num_tokens, history, flat_history)
        self._sizes = sizes
        self._states = example_states.new_zeros((sizes[-1], example_states.shape[1]))
        # The smaller ones reuse the memory of the largest.
        self._graphs = {size: self._capture(size) for size in reversed(sizes)}

    def sample(self, states: Tensor, seq_ids: Array, lengths: Array, addresses: Array) -> PendingTokens | None:
        """As `Sampler.sample`, and the tokens go to these `addresses` of the history. None if the rows do not suit."""
        count = len(seq_ids)
        if count > self._sizes[-1]:
            return None
        settings = self._sampler.plain_settings(seq_ids, lengths, self._draw.history)
        if settings is None:
            return None
        staging, replays = self._graphs[self._sizes[bisect_left(self._sizes, count)]]
        self._pad(staging)
        staging.arrays["addresses"][:count] = addresses
        for name, values in settings.inputs.items():
            staging.arrays[name][:count] = values
        staging.send()
        self._states[:count].copy_(states)
        return PendingTokens(replays[settings.shaping](), count)

    def _pad(self, staging: Staging) -> None:
        """Make every row a greedy one, whose token goes to the history's spare address."""
        arrays = staging.arrays
        staging.clear()
        arrays["addresses"].fill(self._draw.flat_history.shape[0] - 1)
        arrays["temperatures"].fill(1)
        arrays["top_p"].fill(1)
        arrays["spans"][:] = FIRST_TOKEN
        arrays["amounts"][:] = NO_PENALTIES

    def _capture(self, size: int) -> SamplerGraphs:
        fields: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
            "addresses": ((size,), torch.int64),
            "noise_keys": ((size,), torch.int64),
            "temperatures": ((size,), torch.float32),
            "top_k": ((size,), torch.int32),
            "top_p": ((size,), torch.float32),
            "spans": ((size, 4), torch.int32),
            "amounts": ((size, 3), torch.float32),
        }
        staging = Staging(fields, self._ops.device)
        self._pad(staging)
        staging.send()
        replays = {}
        for shaping in reversed(Shaping):
            replays[shaping] = self._ops.capture(partial(self._draw, self._states[:size], staging.tensors, shaping))
        return SamplerGraphs(staging, replays)
