"""Mirostat 2. Its threshold μ, in bits of surprise, is the sequence's `sampler_state`."""

import math

import numpy as np
import torch
from torch import Tensor

from tercet.workers.sampling.rows import SamplingRows
from tercet.workers.sequence import WorkerSequence


def cut(logits: Tensor, rows: SamplingRows) -> None:
    """Leaves logprobs from before the cut, so the drawn token's score is what moves μ."""
    logits.copy_(logits.log_softmax(-1))
    thresholds = np.array([_threshold(sequence) for sequence in rows.sequences])
    floor = rows.column(-math.log(2) * thresholds)
    logits.masked_fill_(logits < torch.minimum(floor, logits.amax(-1, keepdim=True)), -math.inf)


def next_threshold(sequence: WorkerSequence, score: float) -> float:
    surprise = score / -math.log(2)
    return _threshold(sequence) - sequence.params.mirostat_eta * (surprise - sequence.params.mirostat_tau)


def _threshold(sequence: WorkerSequence) -> float:
    if sequence.sampler_state is None:
        return 2.0 * sequence.params.mirostat_tau
    return sequence.sampler_state
