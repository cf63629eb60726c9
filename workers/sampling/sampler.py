"""Runs the stages that each row uses, draws, and gathers what the core is told."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.core.config import LogprobsMode
from tercet.core.protocol.messages import SpeechInfo
from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.steps import beam_candidates
from tercet.ops import Ops
from tercet.workers.constraints.processes import ConstraintProcesses
from tercet.workers.sampling.logprobs import PendingDetails, reported
from tercet.workers.sampling.pending import PendingSamples, PendingScores, as_index
from tercet.workers.sampling.rows import SamplingRows, Tables
from tercet.workers.sampling.stages import filters, penalties
from tercet.workers.sampling.stages.constraint import Cursor
from tercet.workers.sampling.stages.order import ban_padding, build_stages, is_random
from tercet.workers.sampling.stages.processors import Chain, import_processor
from tercet.workers.sequence import WorkerSequence
from tercet.workers.shifts import Shifts
from tercet.workers.transfer import Array

# A sequence's features: a bit for each stage from the lowest up, and these.
RANDOM, DETAILS, BEAM = (1 << bit for bit in range(60, 63))
STAGE_BITS = RANDOM - 1
# A stage makes several arrays as large as its input, so it gets this many values at most: logits, tokens or listed ids.
STAGE_VALUES = 1 << 22
NO_PENALTIES = (1, 0, 0)  # as amounts of `Ops.penalize`


class Shaping(IntEnum):
    """How much is done to plain rows before the draw. Each includes those before it."""

    NONE = 0
    TEMPERATURE = 1
    TRUNCATION = 2  # top-k and top-p
    PENALTIES = 3  # repetition, frequency and presence


class PlainSettings(NamedTuple):
    """What `CapturedSampler` needs for some rows."""

    shaping: Shaping
    inputs: dict[str, Array]  # by the name of its buffer; a row that leaves a stage out has values that change nothing


class Sampler:
    """Chooses tokens for a batch in which every row has its own settings.

    A stage is a function of the logits, the settings and the tokens so far, so a sequence can resume or fork at any
    point. Only a constraint's cursor and a sequence's `sampler_state` are kept from one token to the next.
    """

    def __init__(
        self,
        ops: Ops,
        *,
        num_seqs: int,
        vocab_size: int,
        tokenizer: Any,
        named_processors: list[str],
        speech: SpeechInfo | None = None,  # whose timestamps its tokenizer may lack
        logprobs_mode: LogprobsMode = "raw_logprobs",
    ) -> None:
        self._ops = ops
        self._logprobs_mode: LogprobsMode = logprobs_mode
        self.tokenizer = tokenizer
        self.num_tokens = vocab_size  # the ids from here on are the output layer's padding
        if tokenizer is not None and speech is None:
            self.num_tokens = max(tokenizer.get_vocab().values()) + 1
        self.constraints = ConstraintProcesses(tokenizer, max(vocab_size, self.num_tokens))
        named = {name: import_processor(name) for name in named_processors}
        self._stages = build_stages(self.constraints, named, tokenizer, speech, padded=self.num_tokens < vocab_size)
        self._host_bits = sum(stage.on_host << number for number, stage in enumerate(self._stages))
        self._temperature_bit = self._first_bit(filters.temperature)  # the other one follows the filters
        self._truncation_bit = self._first_bit(filters.top_k_top_p)
        self._penalty_bit = self._first_bit(penalties.repetition)
        shaping_bits = self._temperature_bit | self._truncation_bit | self._penalty_bit
        self._plain_bits = RANDOM | self._first_bit(ban_padding) | shaping_bits
        self._vocab_size = vocab_size
        self._tables = Tables(num_seqs, len(self._stages))
        self._last_joined: tuple[TokenParams, int, list[object]] | None = None  # and what `_prepare` made of them

    def join(self, sequence: WorkerSequence) -> None:
        """A sequence takes its seq_id, perhaps with output already. `constraints` must hold its constraint."""
        tables, seq_id, params = self._tables, sequence.seq_id, sequence.params
        if self._last_joined is None or self._last_joined[0] is not params:  # a request's samples join in a row
            self._last_joined = params, *self._prepare(params)
        _, tables.features[seq_id], prepared = self._last_joined
        for number, shared in enumerate(prepared):
            tables.prepared[seq_id, number] = shared.fork() if isinstance(shared, Cursor | Chain) else shared
        tables.assign(sequence)
        tables.set_params(seq_id, params)
        tables.beam_candidates[seq_id] = beam_candidates(params)

    def fork(self, sequence: WorkerSequence, parent: WorkerSequence) -> None:
        """A sequence takes its seq_id as a copy of `parent`."""
        self._tables.copy(sequence.seq_id, parent.seq_id)
        self._tables.assign(sequence)
        if sequence.params.structured_outputs:
            prepared = self._tables.prepared[sequence.seq_id]
            for number, kept in enumerate(prepared):
                prepared[number] = kept.fork() if isinstance(kept, Cursor) else kept

    def sample(self, logits: Tensor, seq_ids: Array, lengths: Array, history: Tensor) -> PendingSamples:
        """Row r of `logits` chooses the token at position `lengths[r]` of the sequence `seq_ids[r]`."""
        rows = self._rows(seq_ids, lengths, history)
        features = self._tables.features[seq_ids]
        used = int(np.bitwise_or.reduce(features))
        normalizers = self._ops.log_normalizer(logits)

        scores = logits  # which stay raw
        if used & BEAM:  # stages act on a beam's logprobs, as in transformers
            shifts = torch.where(rows.column(features & BEAM, np.bool_), -normalizers[:, None], 0.0)
            scores = self._ops.add(logits, shifts)
        elif used & STAGE_BITS:
            scores = logits.clone()
        drawn = self._draw(scores, rows, features)
        pending = PendingSamples(rows, logits, normalizers, scores, drawn, self._logprobs_mode)
        if used & DETAILS:
            pending.add_details(np.flatnonzero(features & DETAILS))
        if used & BEAM:
            pending.add_candidates(np.flatnonzero(features & BEAM))
        for number in _stage_numbers(used):
            if (next_state := self._stages[number].next_state) is not None:
                pending.add_states(np.flatnonzero(features & (1 << number)), next_state)
        return pending

    def plain_settings(self, seq_ids: Array, lengths: Array, history: Tensor) -> PlainSettings | None:
        """For rows as in `sample`. None if any of them is not plain."""
        features = self._tables.features[seq_ids]
        used = int(np.bitwise_or.reduce(features))
        if used & ~self._plain_bits:
            return None
        rows = self._rows(seq_ids, lengths, history)
        shaping = Shaping.NONE
        inputs = {"noise_keys": _noise_keys(rows, features, used)}
        if used & self._temperature_bit:
            shaping = Shaping.TEMPERATURE
            inputs["temperatures"] = np.where(features & self._temperature_bit, rows["temperature"], 1)
        if used & self._truncation_bit:
            shaping = Shaping.TRUNCATION
            truncated = features & self._truncation_bit
            inputs["top_k"] = np.where(truncated, filters.top_k_limits(rows, self._vocab_size), 0)
            inputs["top_p"] = np.where(truncated, rows["top_p"], 1)
        if used & self._penalty_bit:
            shaping = Shaping.PENALTIES
            inputs["spans"], amounts = penalties.repetition_settings(rows)
            penalized = features & self._penalty_bit
            inputs["amounts"] = np.where(penalized[:, None], amounts, NO_PENALTIES)
        return PlainSettings(shaping, inputs)

    def guess(self, logits: Tensor, seq_ids: Array, lengths: Array, history: Tensor, shifts: Shifts | None) -> Tensor:
        """A draft model's tokens, by the same noise and all stages that need no wait. It overwrites `logits`.

        The noise follows the `shifts`. Penalties do not, so they miss as many of the last tokens.
        """
        features = self._tables.features[seq_ids] & ~self._host_bits
        rows = self._rows(seq_ids, lengths, history)
        keys = None
        if shifts is not None and (features & RANDOM).any():
            choices = shifts.choices(lengths)
            width = choices.shape[1]
            possible = self._rows(seq_ids.repeat(width), choices.ravel(), history)
            keys = shifts.pick(_noise_keys(possible, features.repeat(width), RANDOM).reshape(choices.shape))
        return self._draw(logits, rows, features, keys).clamp_(0, logits.shape[1] - 1)

    def reads_on_host(self, seq_ids: list[int]) -> bool:
        """Whether `sample` needs the `token_ids` of any of these sequences."""
        return bool((self._tables.features[seq_ids] & self._host_bits).any())

    def score(self, logits: Tensor, targets: Tensor, top_k: int) -> PendingScores:
        """The logprob of each row's target, which is NaN where the logits are not finite."""
        source = reported(self._ops, self._logprobs_mode, logits, self._ops.log_normalizer(logits), None)
        return PendingScores(PendingDetails(self._ops, source, targets.long()[:, None], top_k))

    def _rows(self, seq_ids: Array, lengths: Array, history: Tensor) -> SamplingRows:
        entries = np.arange(len(seq_ids))
        return SamplingRows(self._ops, self._tables, history, self.num_tokens, {}, entries, seq_ids, lengths)

    def _draw(self, scores: Tensor, rows: SamplingRows, features: Array, keys: Tensor | None = None) -> Tensor:
        used = int(np.bitwise_or.reduce(features))
        for number in _stage_numbers(used):
            self._apply(number, scores, rows, np.flatnonzero(features & (1 << number)))
        if keys is None:
            keys = rows.upload(_noise_keys(rows, features, used))
        return self._ops.draw(scores, keys)

    def _first_bit(self, apply: Callable[[Tensor, SamplingRows], None]) -> int:
        """The feature of the first stage with this function."""
        return 1 << [stage.apply for stage in self._stages].index(apply)

    def _prepare(self, params: TokenParams) -> tuple[int, list[object]]:
        """A request's features, and what each stage keeps for it."""
        features = 0
        if params.use_beam_search:
            features |= BEAM
        elif params.logprobs is not None:
            features |= DETAILS
        if is_random(params):
            features |= RANDOM
        prepared: list[object] = [None] * len(self._stages)
        for number, stage in enumerate(self._stages):
            if stage.wanted(params):
                features |= 1 << number
                prepared[number] = stage.prepare(params) if stage.prepare else None
        return features, prepared

    def _apply(self, number: int, scores: Tensor, rows: SamplingRows, picked: Array) -> None:
        stage = self._stages[number]
        if stage.when:
            picked = picked[stage.when(rows.subset(picked))]
        # A GPU has memory set aside for whole steps, so there only the lists of ids count, which the host joins.
        width = 1
        if scores.device.type == "cpu":
            width = max(scores.shape[1], int(rows.lengths.max()))
        if stage.prepare:
            for ids in rows.subset(picked, number).prepared:
                if isinstance(ids, np.ndarray):
                    width = max(width, len(ids))
        at_once = max(1, STAGE_VALUES // width)
        for first in range(0, len(picked), at_once):
            some = picked[first : first + at_once]
            index = as_index(some, scores.device)
            part = scores[index]
            stage.apply(part, rows.subset(some, number))
            if isinstance(index, Tensor):
                scores.index_copy_(0, index, part)


def _stage_numbers(features: int) -> list[int]:
    stages = features & STAGE_BITS
    return [number for number in range(stages.bit_length()) if stages >> number & 1]


def _noise_keys(rows: SamplingRows, features: Array, used: int) -> Array:
    """As `Ops.draw` takes them, with 0 for a greedy row. `used` is all of the `features` together."""
    if not used & RANDOM:
        return np.zeros(len(features), np.int64)
    return np.where(features & RANDOM, rows.noise_keys(), 0)
