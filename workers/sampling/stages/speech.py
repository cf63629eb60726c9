"""Whisper's rules for what may follow what. They read a sequence's tokens on the device."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tercet.core.protocol.messages import SpeechInfo
from tercet.workers.sampling.rows import SamplingRows
from tercet.workers.transfer import Array


def wants_timestamps(speech: SpeechInfo, rows: SamplingRows) -> Array:
    prompts = (sequence.token_ids[: sequence.prompt_length] for sequence in rows.sequences)
    return np.array([speech.no_timestamps_token_id not in prompt for prompt in prompts])


def timestamps(speech: SpeechInfo, logits: Tensor, rows: SamplingRows) -> None:
    """A segment is text between two timestamps, and timestamps never fall."""
    first = speech.no_timestamps_token_id + 1
    text, times = logits[:, :first], logits[:, first:]
    generated = rows.column(rows.generated, np.int64)
    output = rows.recent(np.maximum(rows.generated, 0))  # the passes that are timed at start sample inside a prompt
    recent = F.pad(output, (0, 2), value=-1) - first  # from 0 up, they are timestamps
    after_timestamp = recent[:, :1] >= 0
    opened = after_timestamp & ((recent[:, 1:2] >= 0) | (generated == 1))
    closed = after_timestamp & ~opened

    earliest = recent.amax(1, keepdim=True) + ~closed  # a segment may begin where the last one ended
    candidates = torch.arange(times.shape[1], device=logits.device)
    too_late = (generated == 0) & (candidates > speech.max_initial_timestamp)
    times.masked_fill_(opened | (candidates < earliest) | too_late, -math.inf)
    text[:, -1:].fill_(-math.inf)
    text[:, : speech.end_token_id].masked_fill_(closed, -math.inf)
    # Neighbouring timestamps share their probability, so they count together against the best of the other tokens.
    text.masked_fill_((generated == 0) | (times.logsumexp(1, keepdim=True) > text.amax(1, keepdim=True)), -math.inf)
