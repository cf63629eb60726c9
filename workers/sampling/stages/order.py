"""Everything that can happen to a row of logits, in order. A new sampler is one function and one line here."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tercet.core.protocol.messages import SpeechInfo
from tercet.core.protocol.params import GREEDY_TEMPERATURE, TokenParams
from tercet.workers.constraints.processes import ConstraintProcesses
from tercet.workers.sampling.pending import NextState
from tercet.workers.sampling.rows import SamplingRows
from tercet.workers.sampling.stages import filters, mirostat, penalties
from tercet.workers.sampling.stages.constraint import Cursor, constrain
from tercet.workers.sampling.stages.processors import Chain, Processor, run_processors
from tercet.workers.sampling.stages.reasoning import ThinkingBudget, end_reasoning, may_end_reasoning
from tercet.workers.sampling.stages.speech import timestamps, wants_timestamps
from tercet.workers.transfer import Array

Apply = Callable[[Tensor, SamplingRows], None]
Test = Callable[[TokenParams], object]


class Stage(NamedTuple):
    apply: Apply  # changes contiguous [rows, vocab] logits in place, for the rows that use it
    wanted: Test  # whether a request uses it
    prepare: Callable[[TokenParams], object] | None = None  # what it keeps for a request, in `SamplingRows.prepared`
    when: Callable[[SamplingRows], Array] | None = None  # which of those rows it acts on at this position
    on_host: bool = False  # it reads a sequence's `token_ids`, and not the history on the device
    # What it remembers after each token, as the sequence's `sampler_state`. A request may use only one such stage.
    next_state: NextState | None = None


def is_random(params: TokenParams) -> bool:
    return (params.temperature or 0) > GREEDY_TEMPERATURE


def _filter(apply: Apply, wanted: Test, when: Callable[[SamplingRows], Array] | None = None) -> Stage:
    return Stage(apply, lambda p: is_random(p) and wanted(p), when=when)


def _temperatures(last: bool) -> list[Stage]:
    def here(params: TokenParams) -> bool:
        return last == (params.temperature_last and not params.mirostat_mode)

    return [
        _filter(filters.temperature, lambda p: here(p) and not p.dynatemp_max and p.temperature != 1),
        _filter(filters.dynamic_temperature, lambda p: here(p) and p.dynatemp_max),
    ]


def _speech_rules(speech: SpeechInfo) -> list[Stage]:
    """A request that lists its tokens asks for a language or the like, and not for a transcript."""
    suppressed = np.array(speech.begin_suppress_token_ids, np.int64)
    return [
        Stage(
            penalties.ban_listed, lambda p: not p.allowed_token_ids, lambda p: suppressed, lambda r: r.generated == 0
        ),
        Stage(partial(timestamps, speech), lambda p: not p.allowed_token_ids, when=partial(wants_timestamps, speech)),
    ]


def ban_padding(logits: Tensor, rows: SamplingRows) -> None:
    logits[:, rows.num_tokens :] = -math.inf


def build_stages(
    constraints: ConstraintProcesses,
    named: dict[str, Processor],
    tokenizer: Any,
    speech: SpeechInfo | None,
    *,
    padded: bool,
) -> list[Stage]:
    """Up to the processors the order is transformers'; the filters' order is Aphrodite's."""
    return [
        Stage(penalties.bias, lambda p: p.logit_bias, penalties.bias_items),
        Stage(penalties.dry, lambda p: p.dry_multiplier, penalties.breaker_items),
        Stage(penalties.repetition, penalties.wants_repetition),
        Stage(penalties.no_repeat_ngram, lambda p: p.no_repeat_ngram_size),
        Stage(penalties.bad_words, lambda p: p.bad_token_ids, penalties.BannedRuns, on_host=True),
        Stage(penalties.allow_listed, lambda p: p.allowed_token_ids, lambda p: np.array(p.allowed_token_ids)),
        Stage(
            penalties.ban_listed,
            lambda p: p.min_tokens and p.end_token_ids and not p.structured_outputs,  # a constraint sees to it itself
            lambda p: np.array(p.end_token_ids),
            when=lambda rows: rows.generated < rows["min_tokens"],
        ),
        Stage(penalties.force_bos, lambda p: p.forced_bos_token_id not in (None, -1), when=lambda r: r.lengths == 1),
        Stage(
            penalties.force_eos,
            lambda p: p.forced_eos_token_id not in (None, -1) and not p.structured_outputs,
            when=lambda rows: rows.generated == rows["max_tokens"] - 1,
        ),
        Stage(
            penalties.ban_listed,
            lambda p: p.begin_suppress_token_ids and not p.structured_outputs,
            lambda p: np.array(p.begin_suppress_token_ids),
            when=penalties.is_first_choice,
        ),
        *(_speech_rules(speech) if speech else ()),
        Stage(
            run_processors,
            lambda p: p.logits_processors,
            lambda p: Chain(p.logits_processors or [], named),
            on_host=True,
        ),
        Stage(
            end_reasoning,
            lambda p: p.thinking_token_budget is not None,
            lambda p: ThinkingBudget(tokenizer, p),
            when=may_end_reasoning,
            on_host=True,
        ),
        Stage(
            constrain,
            lambda p: p.structured_outputs,
            lambda p: Cursor(constraints, p),
            when=lambda rows: (rows.lengths > 1) | (rows["forced_bos_token_id"] < 0),
            on_host=True,
        ),
        Stage(ban_padding, lambda p: padded),
        Stage(penalties.renormalize, lambda p: p.renormalize_logits and p.use_beam_search),
        *_temperatures(last=False),
        _filter(filters.top_nsigma, lambda p: p.nsigma),
        _filter(filters.top_k_top_p, lambda p: (p.top_k or 0) > 0 or p.top_p not in (None, 1)),
        _filter(filters.top_a, lambda p: p.top_a),
        _filter(filters.min_p, lambda p: p.min_p),
        _filter(filters.tail_free, lambda p: p.tfs not in (None, 1)),
        _filter(filters.eta_cutoff, lambda p: p.eta_cutoff),
        _filter(filters.epsilon_cutoff, lambda p: p.epsilon_cutoff),
        _filter(filters.typical, lambda p: p.typical_p not in (None, 1)),
        _filter(filters.quadratic, lambda p: p.smoothing_factor),
        _filter(filters.xtc, lambda p: p.xtc_probability, when=lambda rows: rows.coins() < rows["xtc_probability"]),
        *_temperatures(last=True),
        _filter(mirostat.cut, lambda p: p.mirostat_mode)._replace(next_state=mirostat.next_threshold),
    ]
