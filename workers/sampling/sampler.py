"""Runs the stages that each row uses, draws, and gathers what the core is told."""

import copy
import math
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.messages import TokenLogprobs
from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.steps import StepResult, beam_candidates
from tercet.ops import Ops
from tercet.workers.sampling.grammar import Compiler, Cursor
from tercet.workers.sampling.logprobs import PendingCandidates, PendingDetails
from tercet.workers.sampling.processors import import_processor
from tercet.workers.sampling.rows import Rows, Tables
from tercet.workers.sampling.stages import build_stages, is_random
from tercet.workers.sequence import Sequence
from tercet.workers.transfer import Array, download, upload

# A slot's features: a bit for each stage from the lowest up, and these.
RANDOM, DETAILS, BEAM, MIROSTAT = (1 << bit for bit in range(59, 63))

NOT_FINITE = "The model's logits are not finite. With float16, try dtype='bfloat16' or 'float32'."
NO_TOKEN = "No token is left to choose: the request's bans, constraint and logits processors rule out every one."


def _index(picked: Array, device: torch.device) -> slice | Tensor:
    """Ascending rows as an index; a slice, which copies nothing, if they are neighbours."""
    first, last = int(picked[0]), int(picked[-1])
    return slice(first, last + 1) if last - first + 1 == len(picked) else upload(picked, device)


def _groups(picked: Array, values: Array) -> list[Array]:
    """The picked rows, split by their values."""
    return [picked[values == value] for value in set(values.tolist())]


class PendingSamples:
    """A step's tokens, on their way to the host."""

    def __init__(self, rows: Rows, logits: Tensor, normalizers: Tensor, drawn: Tensor) -> None:
        self.token_ids = drawn.clamp(min=0).masked_fill_(normalizers.isnan(), 0)  # [rows] int32, on the device
        self._rows, self._logits, self._normalizers = rows, logits, normalizers
        self._tokens = self.token_ids.long().unsqueeze(1)
        self._drawn = download(drawn)
        self._logprobs = download(logits.gather(1, self._tokens).view(-1).sub_(normalizers))
        self._details: list[tuple[Array, PendingDetails]] = []
        self._candidates: list[tuple[Array, PendingCandidates]] = []
        self._mirostat: tuple[Rows, Tensor] | None = None

    def add_details(self, picked: Array) -> None:
        counts = self._rows["logprobs"]
        for group in _groups(picked, counts[picked]):
            index = _index(group, self._logits.device)
            pending = PendingDetails(
                self._rows.ops,
                self._logits[index],
                self._normalizers[index],
                self._tokens[index],
                int(counts[group[0]]),
            )
            self._details.append((group, pending))

    def add_candidates(self, picked: Array, scores: Tensor) -> None:
        counts, logprobs = self._rows.tables.beam_candidates[self._rows.slots], self._rows["logprobs"]
        for group in _groups(picked, counts[picked] + 1j * logprobs[picked]):
            index, sizes = _index(group, scores.device), (int(counts[group[0]]), int(logprobs[group[0]]))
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
            mus = rows.tables.mirostat_mus[rows.slots] - rows["mirostat_eta"] * (surprises - rows["mirostat_tau"])
            rows.tables.mirostat_mus[rows.slots] = mus
            result.mirostat_mus.update(zip(rows.entries.tolist(), mus.tolist(), strict=True))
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
            result.mirostat_mus.pop(entry, None)


class PendingScores:
    """The logprobs of given tokens, on their way to the host."""

    def __init__(self, details: PendingDetails) -> None:
        self._details = details

    def fetch(self) -> list[TokenLogprobs]:
        return [row[0] for row in self._details.fetch()]


class Sampler:
    """Chooses tokens for a batch in which every row has its own settings.

    A stage is a function of the logits, the settings and the tokens so far, so a sequence can resume or fork at any
    point. Only grammars and Mirostat keep state.
    """

    def __init__(
        self, ops: Ops, *, num_slots: int, vocab_size: int, tokenizer: Any, named_processors: list[str]
    ) -> None:
        self._ops = ops
        self._num_tokens = vocab_size if tokenizer is None else max(tokenizer.get_vocab().values()) + 1
        self._compiler = Compiler(tokenizer, max(vocab_size, self._num_tokens))
        named = {name: import_processor(name) for name in named_processors}
        self._stages = build_stages(self._compiler, named, padded=self._num_tokens < vocab_size)
        self._tables = Tables(num_slots, len(self._stages))

    def prepare(self, params: TokenParams) -> Future[Any]:
        """Compile a request's constraint in the background. The future raises ValueError for a bad one."""
        return self._compiler.compile(params)

    def join(self, sequence: Sequence, mirostat_mu: float | None) -> None:
        """A sequence takes its slot, perhaps with output already."""
        tables, slot, params = self._tables, sequence.slot, sequence.params
        tables.seat(sequence)
        tables.set_params(slot, params)
        tables.beam_candidates[slot] = beam_candidates(params)
        tables.mirostat_mus[slot] = 2 * params.mirostat_tau if mirostat_mu is None else mirostat_mu
        features = BEAM if params.use_beam_search else DETAILS * (params.logprobs is not None)
        if is_random(params):
            features |= RANDOM | MIROSTAT * bool(params.mirostat_mode)
        tables.prepared[slot] = None
        for number, stage in enumerate(self._stages):
            if stage.wanted(params):
                features |= 1 << number
                tables.prepared[slot, number] = stage.prepare and stage.prepare(params)
        tables.features[slot] = features

    def fork(self, sequence: Sequence, parent: Sequence) -> None:
        """A sequence takes its slot as a copy of `parent`."""
        self._tables.copy(sequence.slot, parent.slot)
        self._tables.seat(sequence)
        if sequence.params.structured_outputs:
            prepared = self._tables.prepared[sequence.slot]
            for number, kept in enumerate(prepared):
                prepared[number] = copy.copy(kept) if isinstance(kept, Cursor) else kept

    def sample(self, logits: Tensor, slots: Array, lengths: Array, history: Tensor) -> PendingSamples:
        """Row r of `logits` chooses the token at position `lengths[r]` of the sequence in `slots[r]`."""
        rows = Rows(self._ops, self._tables, history, self._num_tokens, {}, np.arange(len(slots)), slots, lengths)
        features = self._tables.features[slots]
        used = int(np.bitwise_or.reduce(features))
        normalizers = self._ops.log_normalizer(logits)

        scores = logits  # which stay raw
        if used & BEAM:  # stages act on a beam's logprobs, as in transformers
            scores = logits - torch.where(rows.column(features & BEAM, np.bool_), normalizers[:, None], 0.0)
        elif used % RANDOM:
            scores = logits.clone()
        for number in range((used % RANDOM).bit_length()):
            if used >> number & 1:
                self._apply(number, scores, rows, np.flatnonzero(features & 1 << number))

        keys = np.where(features & RANDOM, rows.noise_keys(), 0) if used & RANDOM else np.zeros(len(slots), np.int64)
        pending = PendingSamples(rows, logits, normalizers, self._ops.draw(scores, rows.upload(keys)))
        if used & DETAILS:
            pending.add_details(np.flatnonzero(features & DETAILS))
        if used & BEAM:
            pending.add_candidates(np.flatnonzero(features & BEAM), scores)
        if used & MIROSTAT:
            pending.add_mirostat(np.flatnonzero(features & MIROSTAT), scores)
        return pending

    def score(self, logits: Tensor, targets: Tensor, top_k: int) -> PendingScores:
        """The logprob of each row's target, which is NaN where the logits are not finite."""
        normalizers = self._ops.log_normalizer(logits)
        return PendingScores(PendingDetails(self._ops, logits, normalizers, targets.long()[:, None], top_k))

    def _apply(self, number: int, scores: Tensor, rows: Rows, picked: Array) -> None:
        stage = self._stages[number]
        if stage.when:
            picked = picked[stage.when(rows.subset(picked))]
        if len(picked):
            index = _index(picked, scores.device)
            part = scores[index]
            stage.apply(part, rows.subset(picked, number))
            if isinstance(index, Tensor):
                scores.index_copy_(0, index, part)
