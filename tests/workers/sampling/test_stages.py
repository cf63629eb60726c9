"""Each stage against a plain implementation for one row, and against transformers where it has one."""

import random

import numpy as np
import pytest
import torch
import transformers

from tests.workers.sampling.test_sampler import FILTERS, INF, PENALTIES, SIZES, Batch, mixture, random_logits, some_ids
from tests.workers.sampling.test_sampler import ops as ops


def plain_dry(z, tokens, p):
    tokens, breakers = tokens[-p.dry_range :], p.dry_sequence_breaker_ids or ()
    longest = {}
    for place, token in enumerate(tokens):
        length = 0
        while length < place and tokens[place - 1 - length] == tokens[-1 - length] not in breakers:
            length += 1
        if token not in breakers and length >= p.dry_allowed_length:
            longest[token] = max(length, longest.get(token, 0))
    for token, length in longest.items():
        z[token] -= p.dry_multiplier * p.dry_base ** max(0, min(length, p.dry_max_ngram) - p.dry_allowed_length)


def plain_penalties(z, prompt, output, p):
    tokens = prompt + output
    for token, amount in (p.logit_bias or {}).items():
        z[token] += amount
    if p.dry_multiplier:
        plain_dry(z, tokens, p)
    reach = len(tokens) if p.repeat_last_n == -1 else p.repeat_last_n
    seen, written = tokens[::-1][:reach], output[::-1][:reach]
    for token in set(seen):
        z[token] *= (p.repetition_penalty or 1) ** (1 if z[token] < 0 else -1)
    for token in set(written):
        z[token] -= (p.presence_penalty or 0) + (p.frequency_penalty or 0) * written.count(token)
    n = p.no_repeat_ngram_size
    ngrams = [tokens[first : first + n] for first in range(len(tokens) - n + 1)] if n else []
    for *before, last in ngrams + (p.bad_token_ids or []):
        if not before or tokens[-len(before) :] == before:
            z[last] = -INF
    if p.allowed_token_ids:
        z[[token for token in range(len(z)) if token not in p.allowed_token_ids]] = -INF
    if len(output) < (p.min_tokens or 0):
        z[p.end_token_ids] = -INF
    return z


def softmax(z):
    return np.exp(z - z.max()) / np.exp(z - z.max()).sum()


def entropy(z):
    return -sum(share * np.log(share) for share in softmax(z) if share > 0)


def keep(z, tokens):
    return np.where(np.isin(np.arange(len(z)), tokens), z, -INF)


def at_least(z, floor):
    return np.where((softmax(z) >= floor) | (z == z.max()), z, -INF)


def until_mass(z, order, mass):
    shares, kept = softmax(z), []
    for token in order:
        if shares[kept].sum() < mass:
            kept.append(token)
    return keep(z, kept)


def plain_temperature(z, p):
    if not p.dynatemp_max:
        return z / p.temperature
    spread = entropy(z) / np.log(max(2, np.isfinite(z).sum()))
    return z / (p.dynatemp_min + (p.dynatemp_max - p.dynatemp_min) * spread**p.dynatemp_exponent)


def plain_filters(z, p):
    if not p.temperature_last:
        z = plain_temperature(z, p)
    if p.nsigma and np.isfinite(z).sum() > 1:
        z = np.where(z >= z.max() - p.nsigma * z[np.isfinite(z)].std(ddof=1), z, -INF)
    if p.top_k:
        z = keep(z, np.argsort(-z)[: p.top_k])
    if p.top_p:
        z = until_mass(z, np.argsort(-z), p.top_p)
    if p.top_a:
        z = at_least(z, p.top_a * softmax(z).max() ** 2)
    if p.min_p:
        z = at_least(z, p.min_p * softmax(z).max())
    if p.tfs:
        order = np.argsort(-z)
        bends = np.abs(np.diff(softmax(z)[order], 2))
        z = keep(z, order[[True, *(np.cumsum(bends / bends.sum()) <= p.tfs), False]])
    if p.eta_cutoff:
        z = at_least(z, min(p.eta_cutoff, p.eta_cutoff**0.5 * np.exp(-entropy(z))))
    if p.epsilon_cutoff:
        z = at_least(z, p.epsilon_cutoff)
    if p.typical_p:
        with np.errstate(divide="ignore"):
            z = until_mass(z, np.argsort(np.abs(-np.log(softmax(z)) - entropy(z))), p.typical_p)
    if f := p.smoothing_factor:
        c, d = p.smoothing_curve, z[np.isfinite(z)] - z.max()
        z[np.isfinite(z)] = z.max() - f * (3 - c) * d**2 / 2 + f * (c - 1) * d**3 / 2
    if p.xtc_probability:
        likely = sorted(np.flatnonzero(softmax(z) >= p.xtc_threshold), key=z.__getitem__)
        z[likely[1:]] = -INF
    return plain_temperature(z, p) if p.temperature_last else z


def check(ops, seed, rows, make_settings):
    rng, batch, logits = random.Random(seed), Batch(ops), random_logits(rows, rows)
    requests = []
    for _ in range(rows):
        among = rng.randint(1, 6)
        prompt, output = some_ids(rng, rng.choice([2, 30]), among), some_ids(rng, rng.choice([2, 40]), among)[1:]
        requests.append((prompt, output, batch.join(prompt, output, **{"temperature": 1} | make_settings(rng)).params))
    for raw, got, request in zip(logits.double().numpy(), batch.drawn_from(logits).numpy(), requests, strict=True):
        expected = plain_filters(plain_penalties(raw, *request), request[2])
        assert np.flatnonzero(got > -INF).tolist() == np.flatnonzero(expected > -INF).tolist(), request
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, err_msg=str(request))


@pytest.mark.parametrize("name", PENALTIES | FILTERS)
def test_a_stage_equals_its_plain_form(ops, name):
    make = (PENALTIES | FILTERS)[name]
    check(ops, name, 1, make)
    check(ops, name, 64, lambda rng: make(rng) if rng.random() < 0.8 else {})


@pytest.mark.parametrize("rows", SIZES)
def test_stages_run_in_the_documented_order(ops, rows):
    check(ops, rows, rows, lambda rng: mixture(rng, PENALTIES | FILTERS, 0.3))


@pytest.mark.parametrize(
    ("setting", "value", "warper"),
    [
        ("top_k", 9, transformers.TopKLogitsWarper),
        ("top_p", 0.8, transformers.TopPLogitsWarper),
        ("min_p", 0.1, transformers.MinPLogitsWarper),
        ("typical_p", 0.6, transformers.TypicalLogitsWarper),
        ("eta_cutoff", 0.01, transformers.EtaLogitsWarper),
        ("epsilon_cutoff", 0.01, transformers.EpsilonLogitsWarper),
    ],
)
def test_a_filter_equals_transformers(ops, setting, value, warper):
    batch, logits = Batch(ops), random_logits(0, 64)
    for _ in logits:
        batch.join(temperature=1, **{setting: value})
    assert torch.equal(batch.drawn_from(logits), warper(value)(None, logits))


def test_the_defaults_of_bart_equal_transformers(ops):
    batch = Batch(ops, 6)
    sequence = batch.join(
        [2],
        max_tokens=30,
        min_tokens=20,
        eos_token_ids=[2],
        forced_bos_token_id=0,
        forced_eos_token_id=2,
        no_repeat_ngram_size=3,
        repetition_penalty=1.1,
    )
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.1),
            transformers.NoRepeatNGramLogitsProcessor(3),
            transformers.MinLengthLogitsProcessor(21, 2),
            transformers.ForcedBOSTokenLogitsProcessor(0),
            transformers.ForcedEOSTokenLogitsProcessor(31, 2),
        ]
    )
    for step in range(30):
        logits = random_logits(step, 1, 6) + torch.arange(6)
        assert torch.equal(batch.drawn_from(logits), processors(torch.tensor([sequence.token_ids]), logits))
        batch.step(logits)
