"""Stages that change a few logits, chosen by a request's lists or by its tokens so far."""

import math
from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tercet.core.protocol.params import TokenParams
from tercet.workers.sampling.rows import SamplingRows
from tercet.workers.transfer import Array


def bias_items(params: TokenParams) -> Array:
    return np.array(list((params.logit_bias or {}).items()))


def bias(logits: Tensor, rows: SamplingRows) -> None:
    row, items = rows.items()
    places = rows.upload(row * logits.shape[1] + items[:, 0])
    logits.view(-1).index_add_(0, places, rows.upload(items[:, 1], np.float32))


def wants_repetition(params: TokenParams) -> bool:
    has_penalty = params.presence_penalty or params.frequency_penalty or params.repetition_penalty not in (None, 1)
    return bool(has_penalty) and params.repeat_last_n != 0


def repetition_settings(rows: SamplingRows) -> tuple[Array, Array]:
    """The spans and the amounts, as `Ops.penalize` takes them."""
    scales, last_n = rows["repetition_penalty"], rows["repeat_last_n"]
    window = np.where(last_n > 0, np.minimum(last_n, rows.lengths), rows.lengths)
    generated = np.minimum(rows.generated, window)
    counts = np.where(scales == 1, np.maximum(generated, 1), window)
    spans = np.array([rows.seq_ids, rows.lengths, counts, generated], np.int32).T
    amounts = np.array([scales, rows["frequency_penalty"], rows["presence_penalty"]], np.float32).T
    return spans, amounts


def repetition(logits: Tensor, rows: SamplingRows) -> None:
    """The repetition penalty, over prompt and output; then presence and frequency, over the output alone."""
    spans, amounts = repetition_settings(rows)
    longest = int(spans[:, 2].max())
    rows.ops.penalize(logits, rows.history, rows.upload(spans, np.int32), rows.upload(amounts, np.float32), longest)


def _repeat_lengths(recent: Tensor, suffix: Tensor) -> Tensor:
    """For each of the `recent` tokens, how many of those before it repeat the row's `suffix`. Both are newest first."""
    width = recent.shape[1]
    earlier = F.pad(recent, (0, suffix.shape[1]), value=-2)
    matching = recent >= 0
    lengths = torch.zeros_like(recent, dtype=torch.uint8)
    for back in range(suffix.shape[1]):
        matching &= earlier[:, back + 1 : back + 1 + width] == suffix[:, back, None]
        lengths += matching
    return lengths


def no_repeat_ngram(logits: Tensor, rows: SamplingRows) -> None:
    context = rows["no_repeat_ngram_size"] - 1
    recent = rows.recent(rows.lengths)
    lengths = _repeat_lengths(recent, recent[:, : int(context.max())])
    banned = (lengths >= rows.column(context, np.uint8)) & (recent >= 0)
    logits.scatter_add_(1, recent.clamp(min=0), torch.where(banned, -math.inf, 0.0))


def breaker_items(params: TokenParams) -> Array:
    return np.unique(np.array(params.dry_sequence_breaker_ids or [], np.int64))


def dry(logits: Tensor, rows: SamplingRows) -> None:
    """A token that would extend a repeat of length L loses multiplier * base^(L - allowed_length)."""
    vocab, allowed, reach = logits.shape[1], rows["dry_allowed_length"], rows["dry_range"]
    longest = np.maximum(rows["dry_max_ngram"], allowed)
    recent = rows.recent(np.where(reach > 0, np.minimum(reach, rows.lengths), rows.lengths))
    tokens = recent.clamp(min=0)

    row, ids = rows.items()
    breakers = rows.upload(np.append(row * vocab + ids, logits.numel()))  # ascending, with an end mark
    places = tokens + rows.column(np.arange(len(logits)) * vocab, np.int64)
    # Neither a breaker nor a missing token is part of a repeat, or is penalised.
    recent.masked_fill_(breakers[torch.searchsorted(breakers, places)] == places, -1)
    suffix = recent[:, : int(longest.max())]
    lengths = _repeat_lengths(recent, suffix.masked_fill(suffix < 0, -3))

    excess = np.minimum(np.arange(longest.max() + 1), longest[:, None]) - allowed[:, None]  # [rows, lengths]
    log_losses = np.log(rows["dry_multiplier"])[:, None] + excess * np.log(rows["dry_base"])[:, None]
    losses = rows.upload(np.exp(np.minimum(log_losses, 60)) * (excess >= 0), np.float32)  # finite in float32
    logits.scatter_reduce_(1, tokens, logits.gather(1, tokens) - losses.gather(1, lengths.long()), "amin")


class BannedRuns:
    """A request's `bad_token_ids`, indexed so that a step's work does not grow with their number."""

    def __init__(self, params: TokenParams) -> None:
        last_ids = defaultdict(set)
        for *beginning, last in params.bad_token_ids or ():
            last_ids[tuple(beginning)].add(last)
        self._last_ids = {beginning: np.array(list(ids)) for beginning, ids in last_ids.items()}
        self._sizes = sorted({len(beginning) for beginning in last_ids})

    def after(self, tokens: list[int], length: int) -> list[Array]:
        """The ids that would complete a run after the first `length` of `tokens`."""
        endings = (tuple(tokens[length - size : length]) for size in self._sizes if size <= length)
        return [self._last_ids[ending] for ending in endings if ending in self._last_ids]


def bad_words(logits: Tensor, rows: SamplingRows) -> None:
    each_row = zip(rows.prepared, rows.sequences, rows.lengths.tolist(), strict=True)
    places = [
        row * logits.shape[1] + ids
        for row, (runs, sequence, length) in enumerate(each_row)
        for ids in runs.after(sequence.token_ids, length)
    ]
    if places:
        logits.view(-1).index_fill_(0, rows.upload(np.concatenate(places)), -math.inf)


def _listed(logits: Tensor, rows: SamplingRows) -> Tensor:
    """The places, in the flattened logits, of each row's prepared ids."""
    row, ids = rows.items()
    return rows.upload(row * logits.shape[1] + ids)


def allow_listed(logits: Tensor, rows: SamplingRows) -> None:
    flat, places = logits.view(-1), _listed(logits, rows)
    kept = flat[places]
    flat.fill_(-math.inf).scatter_(0, places, kept)


def ban_listed(logits: Tensor, rows: SamplingRows) -> None:
    logits.view(-1).index_fill_(0, _listed(logits, rows), -math.inf)


def force_bos(logits: Tensor, rows: SamplingRows) -> None:
    logits.fill_(-math.inf).scatter_(1, rows.column("forced_bos_token_id", np.int64), 0.0)


def force_eos(logits: Tensor, rows: SamplingRows) -> None:
    logits.fill_(-math.inf).scatter_(1, rows.column("forced_eos_token_id", np.int64), 0.0)


def is_first_choice(rows: SamplingRows) -> Array:
    """Whether a row chooses its first token, not counting one that is forced after a decoder's start token."""
    is_forced = (rows.lengths - rows.generated == 1) & (rows["forced_bos_token_id"] >= 0)
    return np.asarray(rows.generated == is_forced)


def renormalize(logits: Tensor, rows: SamplingRows) -> None:
    """A row in which every token is banned stays so."""
    logits.copy_(logits.log_softmax(-1).nan_to_num_(nan=-math.inf, neginf=-math.inf))
