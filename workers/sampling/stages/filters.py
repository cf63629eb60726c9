"""Stages that shape a random draw. Each keeps at least one token, and equal logits share their fate."""

import math

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.params import GREEDY_TEMPERATURE
from tercet.workers.sampling.rows import SamplingRows
from tercet.workers.transfer import Array


def _drop_below(logits: Tensor, shares: Tensor, floor: Tensor) -> None:
    """Drop the tokens whose probability is under `floor`, [rows, 1], but for the best."""
    logits.masked_fill_(shares < torch.minimum(floor, shares.amax(-1, keepdim=True)), -math.inf)


def _entropy(shares: Tensor, logprobs: Tensor) -> Tensor:
    return -(shares * logprobs.clamp(min=-1e30)).sum(-1, keepdim=True)


def temperature(logits: Tensor, rows: SamplingRows) -> None:
    logits /= rows.column("temperature")


def dynamic_temperature(logits: Tensor, rows: SamplingRows) -> None:
    most = (logits > -math.inf).sum(-1, keepdim=True).clamp(min=2).double().log()
    # In float64, as torch's power may round differently at different places in a batch.
    spread = (_entropy(logits.softmax(-1), logits.log_softmax(-1)) / most) ** rows.column("dynatemp_exponent")
    low, high = rows.column("dynatemp_min"), rows.column("dynatemp_max")
    logits /= (low + (high - low) * spread.float()).clamp(min=GREEDY_TEMPERATURE)


def top_nsigma(logits: Tensor, rows: SamplingRows) -> None:
    banned = logits < -1e30  # processors often ban with the lowest float
    count = (~banned).sum(-1, keepdim=True)
    mean = logits.masked_fill(banned, 0).sum(-1, keepdim=True) / count
    variance = (logits - mean).masked_fill_(banned, 0).square_().sum(-1, keepdim=True) / (count - 1).clamp(min=1)
    logits.masked_fill_(logits < logits.amax(-1, keepdim=True) - rows.column("nsigma") * variance.sqrt(), -math.inf)


def top_k_limits(rows: SamplingRows, vocab_size: int) -> Array:
    """As `Ops.truncate` takes them, with 0 for no limit."""
    top_k = rows["top_k"]
    return np.where((top_k > 0) & (top_k < vocab_size), top_k, 0)


def top_k_top_p(logits: Tensor, rows: SamplingRows) -> None:
    top_k = top_k_limits(rows, logits.shape[1])
    rows.ops.truncate(logits, rows.upload(top_k, np.int32), rows.upload(rows["top_p"], np.float32))


def top_a(logits: Tensor, rows: SamplingRows) -> None:
    shares = logits.softmax(-1)
    _drop_below(logits, shares, rows.column("top_a") * shares.amax(-1, keepdim=True).square())


def min_p(logits: Tensor, rows: SamplingRows) -> None:
    logits.masked_fill_(logits < logits.amax(-1, keepdim=True) + rows.column(np.log(rows["min_p"])), -math.inf)


def tail_free(logits: Tensor, rows: SamplingRows) -> None:
    ordered = logits.sort(-1, descending=True).values
    bends = ordered.double().softmax(-1).diff(n=2).abs().cumsum(-1)
    last = (bends <= rows.column("tfs") * bends[:, -1:]).sum(-1, keepdim=True)
    logits.masked_fill_(logits < ordered.gather(1, last), -math.inf)


def eta_cutoff(logits: Tensor, rows: SamplingRows) -> None:
    shares, eta = logits.softmax(-1), rows.column("eta_cutoff")
    scale = (-_entropy(shares, logits.log_softmax(-1))).double().exp().float()
    _drop_below(logits, shares, torch.minimum(eta, eta.sqrt() * scale))


def epsilon_cutoff(logits: Tensor, rows: SamplingRows) -> None:
    _drop_below(logits, logits.softmax(-1), rows.column("epsilon_cutoff"))


def typical(logits: Tensor, rows: SamplingRows) -> None:
    shares, logprobs = logits.softmax(-1), logits.log_softmax(-1)
    distances = (logprobs + _entropy(shares, logprobs)).abs_()
    logits.masked_fill_(distances > _quantile(distances, shares, rows.column("typical_p")), -math.inf)


def _quantile(values: Tensor, shares: Tensor, mass: Tensor) -> Tensor:
    """[rows, 1]: the least of the non-negative `values` up to which their `shares` add up to `mass`.

    Such floats are in the order of their bits, so three histograms find it, several times faster than a sort.
    """
    bits, weights = values.view(torch.int32), (shares * 2.0**40).long()  # sums of integers are exact in any order
    wanted = (weights.sum(-1, keepdim=True) * mass.double()).clamp(min=1)
    found = torch.zeros_like(bits[:, :1])
    for shift in (20, 10, 0):
        found <<= 10
        bins = (bits >> shift).sub_(found - 1).clamp_(0, 2049).long()  # the outer two take all that is below or above
        totals = weights.new_zeros(len(bits), 2050).scatter_add_(1, bins, weights).cumsum(-1)
        found += (totals < wanted).sum(-1, keepdim=True) - 1
    return found.view(torch.float32)


def quadratic(logits: Tensor, rows: SamplingRows) -> None:
    best, curve = logits.amax(-1, keepdim=True), rows.column("smoothing_curve")
    gaps = logits - best
    bent = best + gaps.square() * ((curve - 1) * gaps - (3 - curve)) * (rows.column("smoothing_factor") / 2)
    logits.copy_(bent.nan_to_num_(nan=-math.inf, neginf=-math.inf))  # a banned token gives 0 * inf


def xtc(logits: Tensor, rows: SamplingRows) -> None:
    shares = logits.softmax(-1)
    unlikely = (shares < rows.column("xtc_threshold")) | (shares == 0)
    logits.masked_fill_(shares > shares.masked_fill(unlikely, 1).amin(-1, keepdim=True), -math.inf)
