"""The sampler on scripted logits: properties of whole batches, logprobs, beams' candidates, processors and faults."""

import itertools
import math
import random

import cloudpickle
import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tercet.core.protocol.params import TokenParams
from tercet.ops import load_ops
from tercet.workers.sampling import Sampler
from tercet.workers.sequence import WorkerSequence
from tests.checkpoints import VOCAB as TOKENS
from tests.checkpoints import tiny_tokenizer

VOCAB = 211
SIZES = [1, 2, 7, 33, 256]
INF = math.inf


@pytest.fixture(params=["reference", "cpu"])
def ops(request):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a worker
    yield load_ops(request.param, torch.device("cpu"), torch.float32)
    torch.set_num_threads(threads)


class Batch:
    """A sampler with the state that the runner keeps for it."""

    def __init__(self, ops, vocab=VOCAB, tokenizer=None, named=(), seq_ids=256):
        self.sampler = Sampler(
            ops, num_seqs=seq_ids, vocab_size=vocab, tokenizer=tokenizer, named_processors=list(named)
        )
        self.history = torch.full((seq_ids, 400), 2**30, dtype=torch.int32)  # what lies past a length is never read
        self.sequences = {}
        self.keys = itertools.count()

    def join(self, prompt=(1,), output=(), *, seq_id=None, index=0, mu=None, **settings):
        seq_id = len(self.sequences) if seq_id is None else seq_id
        params = TokenParams(**{"temperature": 0, "seed": 0, "max_tokens": 300} | settings)
        sequence = self.sequences[seq_id] = WorkerSequence(
            seq_id, [*prompt, *output], len(prompt), params, index, 0, mu
        )
        if params.structured_outputs:
            self.compile(params.structured_outputs)
        self.sampler.join(sequence)
        return sequence

    def compile(self, constraint):
        process = self.sampler.constraints.hold(next(self.keys), constraint)
        process.compiled.result()
        return process

    def fork(self, parent):
        seq_id = len(self.sequences)
        sequence = self.sequences[seq_id] = replace(parent, seq_id=seq_id, token_ids=list(parent.token_ids))
        self.sampler.fork(sequence, parent)
        return sequence

    def sample(self, logits, seq_ids=None, lengths=None):
        seq_ids = list(self.sequences) if seq_ids is None else seq_ids
        for seq_id in set(seq_ids):
            tokens = self.sequences[seq_id].token_ids
            self.history[seq_id, : len(tokens)] = torch.tensor(tokens)
        lengths = lengths or [len(self.sequences[seq_id].token_ids) for seq_id in seq_ids]
        logits = logits.expand(len(seq_ids), -1).clone(memory_format=torch.contiguous_format)
        pending = self.sampler.sample(logits, np.array(seq_ids, np.int32), np.array(lengths, np.int32), self.history)
        result = pending.fetch()
        assert pending.token_ids.dtype == torch.int32
        assert pending.token_ids.tolist() == result.token_ids
        return result

    def step(self, logits):
        result = self.sample(logits)
        for sequence, token in zip(self.sequences.values(), result.token_ids, strict=True):
            sequence.token_ids.append(token)
        return result

    def drawn_from(self, logits, seq_ids=None):
        """The logits that the stages leave for the draw."""
        ops, seen = self.sampler._ops, []
        ops.draw = lambda scores, keys: (seen.append(scores.clone()), type(ops).draw(ops, scores, keys))[1]
        try:
            self.sample(logits, seq_ids)
        finally:
            del ops.draw
        return seen[0]


def random_logits(seed, rows, vocab=VOCAB):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, vocab, generator=generator) * (0.5 + 3 * torch.rand(rows, 1, generator=generator))


def some_ids(rng, most, among=8):
    return [rng.randrange(among) for _ in range(rng.randint(1, most))]


PENALTIES = {
    "bias": lambda rng: {"logit_bias": {token: rng.uniform(-3, 3) for token in some_ids(rng, 5)}},
    "presence": lambda rng: {"presence_penalty": rng.uniform(-2, 2)},
    "frequency": lambda rng: {"frequency_penalty": rng.uniform(-0.2, 2)},
    "repetition": lambda rng: {"repetition_penalty": rng.uniform(0.7, 2)},
    "window": lambda rng: {
        "repetition_penalty": rng.choice([1, 1.5]),
        "frequency_penalty": rng.uniform(0, 2),
        "repeat_last_n": rng.choice([0, 1, 3, 10, 1000]),
    },
    "ngram": lambda rng: {"no_repeat_ngram_size": rng.randint(1, 5)},
    "dry": lambda rng: {
        "dry_multiplier": rng.uniform(0.1, 2),
        "dry_base": rng.uniform(1, 2),
        "dry_allowed_length": rng.randint(1, 3),
        "dry_max_ngram": rng.randint(1, 8),
        "dry_range": rng.choice([0, 0, 1, 6, 20]),
        "dry_sequence_breaker_ids": rng.choice([None, [0], [5, 2, 2]]),
    },
    "bad_words": lambda rng: {"bad_token_ids": [some_ids(rng, 4, among=3) for _ in range(rng.randint(1, 6))]},
    "allowed": lambda rng: {"allowed_token_ids": [*some_ids(rng, 90, among=VOCAB), 100, 100]},
    "min_tokens": lambda rng: {"min_tokens": rng.randint(1, 30), "eos_token_ids": [3], "stop_token_ids": [3, 9]},
}
FILTERS = {
    "temperature": lambda rng: {"temperature": rng.uniform(0.3, 2), "temperature_last": rng.random() < 0.3},
    "dynatemp": lambda rng: {
        "dynatemp_min": rng.uniform(0.2, 0.8),
        "dynatemp_max": rng.uniform(1, 2),
        "dynatemp_exponent": rng.choice([0.5, 1, 1.7]),
    },
    "nsigma": lambda rng: {"nsigma": rng.uniform(0.1, 3)},
    "top_k": lambda rng: {"top_k": rng.choice([1, 2, 5, 40, VOCAB - 1])},
    "top_p": lambda rng: {"top_p": rng.uniform(0.01, 0.99)},
    "top_a": lambda rng: {"top_a": rng.choice([0.01, 0.2, 1, 500])},
    "min_p": lambda rng: {"min_p": rng.choice([0.001, 0.05, 0.5, 1])},
    "tfs": lambda rng: {"tfs": rng.uniform(0.1, 0.99)},
    "eta": lambda rng: {"eta_cutoff": rng.choice([3e-4, 0.01, 0.3, 1])},
    "epsilon": lambda rng: {"epsilon_cutoff": rng.choice([3e-4, 0.01, 0.3, 1])},
    "typical": lambda rng: {"typical_p": rng.uniform(0.01, 0.99)},
    "quadratic": lambda rng: {"smoothing_factor": rng.uniform(0.1, 1), "smoothing_curve": rng.choice([1, 1.5, 3])},
    "xtc": lambda rng: {"xtc_probability": 1, "xtc_threshold": rng.choice([0.01, 0.05, 0.1, 0.6])},
}


def mixture(rng, makers, share):
    return {key: value for make in makers.values() if rng.random() < share for key, value in make(rng).items()}


def random_request(rng):
    """Greedy, random, Mirostat or a beam, with a history that repeats itself."""
    settings = mixture(rng, PENALTIES, 0.25) | {"seed": rng.randrange(2**63), "logprobs": rng.choice([None, 0, 2, 7])}
    settings |= rng.choice(
        [
            {},
            {"temperature": 1} | mixture(rng, FILTERS, 0.25),
            {"temperature": 1} | mixture(rng, FILTERS, 0.25) | {"xtc_probability": 0.5},
            {"temperature": 0.8, "mirostat_mode": 2},
            {"use_beam_search": True, "best_of": rng.randint(1, 4)},
        ]
    )
    return {"prompt": some_ids(rng, 30, among=4), "output": some_ids(rng, 40, among=4)[1:], **settings}


def entry(result, number):
    extras = (result.details, result.candidates, result.sampler_states, result.failures)
    return result.token_ids[number], result.logprobs[number], *(extra.get(number) for extra in extras)


@pytest.mark.parametrize("rows", SIZES)
def test_greedy_picks_the_argmax(ops, rows):
    batch, logits = Batch(ops), random_logits(rows, rows)
    for _ in range(rows):
        batch.join()
    result = batch.sample(logits)
    assert result.token_ids == logits.argmax(-1).tolist()
    assert result.logprobs == pytest.approx(logits.double().log_softmax(-1).amax(-1).tolist(), abs=1e-5)
    assert not (result.details or result.candidates or result.sampler_states or result.failures)


@pytest.mark.parametrize("n", range(1, 11))
def test_a_dominant_logit_wins_every_sample(ops, n):
    rng, batch = random.Random(n), Batch(ops)
    winners = [rng.randrange(VOCAB) for _ in range(rng.randint(1, 256 // n))]
    for seed in range(len(winners)):
        settings = {"temperature": 1} | mixture(rng, FILTERS, 0.2)
        for index in range(n):
            batch.join(index=index, seed=seed, **settings)
    expected = torch.tensor(winners).repeat_interleave(n)
    logits = random_logits(n, len(expected)).scatter_(1, expected[:, None], 100.0)
    assert batch.sample(logits).token_ids == expected.tolist()


@pytest.mark.parametrize(("rows", "vocab"), [*((rows, VOCAB) for rows in SIZES), (24, 40_003)])
@pytest.mark.parametrize("ties", [False, True])
def test_mixed_rows_give_the_bits_that_they_give_alone(ops, rows, vocab, ties):
    rng, together, alone = random.Random(rows + ties), Batch(ops, vocab), Batch(ops, vocab)
    requests = [random_request(rng) for _ in range(rows)]
    logits = random_logits(rows, rows, vocab)
    logits = logits.round() if ties else logits
    for seq_id, request in zip(rng.sample(range(256), rows), requests, strict=True):
        together.join(seq_id=seq_id, **request)
    result = together.sample(logits)
    assert not result.failures
    for row, request in enumerate(requests):
        alone.join(seq_id=0, **request)  # which also shows that a seq_id keeps nothing of its last sequence
        assert entry(alone.sample(logits[row]), 0) == entry(result, row), request


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 0.6, "top_k": 6},
        {"temperature": 1.5, "top_p": 0.8},
        {"temperature": 2, "min_p": 0.2, "temperature_last": True},
    ],
)
@pytest.mark.parametrize("varied", ["seed", "index", "position"])
def test_sampled_frequencies_pass_a_chi_square_test(ops, settings, varied):
    batch, logits, counts = Batch(ops, 12), torch.linspace(0, 3, 12), torch.zeros(12)
    for first in range(0, 2560, 256):
        if varied == "position":
            batch.join([1] * 256, seq_id=0, seed=first, **settings)
            result = batch.sample(logits, [0] * 256, list(range(1, 257)))
        else:
            for seq_id in range(256):
                batch.join(seq_id=seq_id, **{varied: first + seq_id}, **settings)
            result = batch.sample(logits)
        counts += torch.tensor(result.token_ids).bincount(minlength=12)
    expected = batch.drawn_from(logits, [0])[0].softmax(-1) * counts.sum()
    kept = expected > 0
    assert counts[~kept].sum() == 0
    statistic = ((counts - expected)[kept].square() / expected[kept]).sum()
    assert torch.special.gammaincc((kept.sum() - 1) / 2, statistic / 2) > 1e-3


def test_xtc_acts_with_its_probability_and_apart_from_the_draw(ops):
    batch, logits = Batch(ops, 3), torch.tensor([0.6, 0.3, 0.1]).log()
    tokens = []
    for seed in range(20):
        batch.join([1] * 256, seq_id=0, seed=seed, temperature=1, xtc_probability=0.4, xtc_threshold=0.2)
        tokens += batch.sample(logits, [0] * 256, list(range(1, 257))).token_ids
    expected = (0.6 * logits.exp() + 0.4 * torch.tensor([0, 0.75, 0.25])) * len(tokens)
    assert ((torch.tensor(tokens).bincount() - expected).square() / expected).sum() < 13.8  # p = 0.001


def test_rows_of_drafts_equal_single_steps(ops):
    rng = random.Random(0)
    for seed in range(20):
        batch, tokens, logits = Batch(ops), some_ids(rng, 9, among=3) + [0] * 5, random_logits(seed, 5)
        settings = {"temperature": 1} | mixture(rng, PENALTIES | FILTERS, 0.4)
        lengths = list(range(len(tokens) - 4, len(tokens) + 1))
        batch.join(tokens[:2], tokens[2:], logprobs=1, **settings)
        result = batch.sample(logits, [0] * 5, lengths)
        for row, length in enumerate(lengths):
            batch.join(tokens[:2], tokens[2:length], seq_id=0, logprobs=1, **settings)
            assert entry(batch.sample(logits[row]), 0) == entry(result, row)


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": tiny} for tiny in (1e-4, 1e-8, 1e-40)),
        {"temperature": 1, "top_p": 1e-60},
        {"temperature": 1, "dynatemp_max": 1e-40},
    ],
)
def test_tiny_settings_equal_greedy(ops, settings):
    batch, logits = Batch(ops), (random_logits(0, 16) * 1000).half().float()
    if settings["temperature"] < 1:
        logits[:, -1] = logits.amax(-1)  # ties, as 16-bit logits have
    for seed in range(16):
        batch.join(seed=seed, **settings)
    assert batch.sample(logits).token_ids == logits.argmax(-1).tolist()


def test_extreme_settings_leave_a_token(ops):
    extremes = {
        "temperature": [2e-4, 1e6],
        "repetition_penalty": [1e-6, 1e6],
        "dynatemp_max": [1e-50, 1e6],
        "dynatemp_exponent": [0, 1e6],
        "dry_multiplier": [1e-50, 1e6],
        "dry_base": [1, 1e6],
        "dry_max_ngram": [1, 64],
        "smoothing_factor": [1e-50, 1e6],
        "smoothing_curve": [1, 3],
        "allowed_token_ids": [[1], [1, 2]],
        "xtc_threshold": [0, 1],
        **{name: [1e-50, 1e6] for name in ("nsigma", "top_a")},
        **{name: [1e-50, 1] for name in ("top_p", "min_p", "typical_p", "tfs", "eta_cutoff", "epsilon_cutoff")},
        "xtc_probability": [1],
        "temperature_last": [True],
    }
    rng, batch = random.Random(0), Batch(ops)
    for seed in range(8):
        for seq_id in range(256):
            chosen = {name: rng.choice(values) for name, values in extremes.items() if rng.random() < 0.4}
            batch.join([1] * 80, seq_id=seq_id, **{"temperature": 1} | chosen)
        logits = random_logits(seed, 256) * (seed % 4)
        assert [batch.sequences[seq_id].params for seq_id in batch.sample(logits).failures] == []


@pytest.mark.parametrize("top_k", [VOCAB, VOCAB + 1, 2**31, 2**63 - 1, 0, -1])
def test_a_top_k_past_the_vocabulary_drops_nothing(ops, top_k):
    batch, logits = Batch(ops), random_logits(0, 1)
    batch.join(temperature=1, top_k=top_k)
    assert torch.equal(batch.drawn_from(logits), logits)


def test_mirostat_moves_mu_and_resumes_from_it(ops):
    batch, resumed, mu = Batch(ops), Batch(ops), 6.0
    settings = {"temperature": 0.9, "mirostat_mode": 2, "mirostat_tau": 3.0, "mirostat_eta": 0.3}
    sequence = batch.join(**settings)
    for step in range(40):
        logits = random_logits(step, 1)
        surprises = -(logits[0].double() / 0.9).log_softmax(-1) / math.log(2)
        resumed.join(output=sequence.token_ids[1:], seq_id=0, mu=mu, **settings)
        assert torch.equal(resumed.drawn_from(logits)[0] > -INF, surprises <= max(mu, surprises.min()))
        resumed.join(output=sequence.token_ids[1:], seq_id=0, mu=mu, **settings)
        result = batch.step(logits)
        assert result == resumed.sample(logits)
        assert result.sampler_states[0] == pytest.approx(
            mu - 0.3 * (surprises[result.token_ids[0]].item() - 3), abs=1e-5
        )
        mu = result.sampler_states[0]


def check_details(details, logits, token, count):
    logprobs = logits.double().log_softmax(-1)
    assert details.logprob == pytest.approx(logprobs[token].item(), abs=1e-5)
    assert details.rank == 1 + (logits > logits[token]).sum()
    assert details.top_logprobs == pytest.approx(logprobs.topk(count).values.tolist(), abs=1e-5)
    assert details.top_logprobs == pytest.approx(logprobs[details.top_token_ids].tolist(), abs=1e-5)
    assert len(set(details.top_token_ids)) == count


def test_logprobs_are_raw_whatever_the_settings(ops):
    rng, batch, logits = random.Random(0), Batch(ops), random_logits(0, 128).round(decimals=1)
    counts = [batch.join(**random_request(rng)).params.logprobs for _ in logits]
    result = batch.sample(logits)
    for row, count in enumerate(counts):
        chosen = [(c.token_id, c.logprob, c.details) for c in result.candidates.get(row, [])]
        for token, logprob, details in chosen or [entry(result, row)[:3]]:
            assert logprob == pytest.approx(logits[row].log_softmax(-1)[token].item(), abs=1e-5)
            assert (details is None) == (count is None)
            if details:
                assert details.logprob == logprob
                check_details(details, logits[row], token, count)


@pytest.mark.parametrize("count", [0, 5, VOCAB + 1])
def test_scores_of_a_prompt(ops, count):
    logits, targets = random_logits(0, 9), torch.arange(9, dtype=torch.int32) * 20
    logits[8, 3] = INF
    *entries, broken = Batch(ops).sampler.score(logits.clone(), targets, count).fetch()
    assert math.isnan(broken.logprob)
    for row, details in enumerate(entries):
        check_details(details, logits[row], targets[row], min(count, VOCAB))


def test_a_beams_stages_act_on_logprobs_and_its_candidates_omit_banned_tokens(ops):
    batch, logits = Batch(ops), random_logits(0, 1)
    best, beams = logits.argmax().item(), {"use_beam_search": True, "best_of": 3}
    batch.join([best], repetition_penalty=1.01, eos_token_ids=[1, 2], stop_token_ids=[2, 3], **beams)
    batch.join(allowed_token_ids=[4, 5], **beams)
    batch.join(allowed_token_ids=[4], bad_token_ids=[[4]], **beams)
    result = batch.sample(logits)
    expected = logits[0].log_softmax(-1)
    expected[best] *= 1.01
    assert [c.token_id for c in result.candidates[0]] == expected.topk(12).indices.tolist()
    assert [c.score for c in result.candidates[0]] == pytest.approx(expected.topk(12).values.tolist(), abs=1e-5)
    assert {c.token_id for c in result.candidates[1]} == {4, 5}
    assert result.candidates[2] == []
    assert not result.failures


def test_a_fork_goes_on_like_its_parent(ops):
    rng = random.Random(1)
    for seed in range(20):
        batch = Batch(ops)
        parent = batch.join(**random_request(rng))
        batch.step(random_logits(seed, 1))
        batch.fork(parent)
        result = batch.sample(random_logits(seed + 100, 1))
        assert entry(result, 0) == entry(result, 1)


@pytest.mark.parametrize("bad", [math.nan, INF, -INF])
def test_logits_that_are_not_finite_fail_their_row_only(ops, bad):
    rng, batch, logits = random.Random(0), Batch(ops), random_logits(0, 128)
    requests = [random_request(rng) for _ in logits]
    for request in requests:
        batch.join(**request)
    clean = batch.sample(logits)
    for seq_id, request in enumerate(requests):
        batch.join(seq_id=seq_id, **request)
    logits[::2, 2] = bad
    result = batch.sample(logits)
    assert sorted(result.failures) == list(range(0, 128, 2))
    assert all("not finite" in message for message in result.failures.values())
    assert set(result.token_ids[::2]) == {0}
    assert all(entry(result, row) == entry(clean, row) for row in range(1, 128, 2))


def test_a_row_with_no_token_left_fails(ops):
    rng, batch = random.Random(0), Batch(ops)
    for settings in [{"temperature": 0}, {"mirostat_mode": 2}, *(make(rng) for make in FILTERS.values())]:
        batch.join(allowed_token_ids=[4], min_tokens=1, eos_token_ids=[4], **{"temperature": 1} | settings)
    result = batch.sample(random_logits(0, 1))
    assert len(result.failures) == len(batch.sequences)
    assert all("No token is left" in message for message in result.failures.values())
    assert not result.sampler_states


def pickled(*processors):
    return {"logits_processors": [cloudpickle.dumps(processor) for processor in processors]}


def test_padding_ids_are_never_sampled(ops):
    batch, logits = Batch(ops, TOKENS + 8, tiny_tokenizer()), random_logits(0, 1, TOKENS + 8)
    logits[0, TOKENS:] = 50
    batch.join()
    batch.join(temperature=1, top_k=3)
    batch.join(**pickled(lambda output, logits: logits.index_fill(0, torch.tensor(TOKENS), 1000)))
    batch.join(use_beam_search=True, best_of=2)
    result = batch.sample(logits)
    assert not result.failures
    assert max(*result.token_ids, *(c.token_id for c in result.candidates[3])) < TOKENS
    assert result.token_ids[0] == result.token_ids[2] == logits[0, :TOKENS].argmax()
    assert result.logprobs[0] == pytest.approx(logits.log_softmax(-1)[0, result.token_ids[0]].item())


def prefer_seven(output_ids, logits):
    return logits.index_fill(0, torch.tensor(7), 1000)


def test_processors_see_their_tokens_and_may_return_infinity(ops):
    def count(output, logits):
        logits[len(output)] = INF
        return logits

    def add_up(prompt, output, logits):
        return logits.double().index_fill(0, torch.tensor(sum(prompt) + output[-1]), 3e38)

    name = f"{__name__}:prefer_seven"
    rng, batch = random.Random(0), Batch(ops, named=[name])
    batch.join([10, 20], [1], temperature=0.5, **pickled(add_up))
    batch.join(logits_processors=[name])
    for make in FILTERS.values():
        batch.join(**{"temperature": 1} | make(rng), **pickled(prefer_seven, count))
    for step in range(5):
        result = batch.step(random_logits(step, 1))
        assert result.token_ids == [31 + 30 * step, 7] + [step] * len(FILTERS)
        assert all(map(math.isfinite, result.logprobs))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (pickled(lambda output, logits: 1 / 0), "ZeroDivisionError"),
        (pickled(lambda output, logits: __import__("sys").exit(3)), "SystemExit"),
        (pickled(lambda output, logits: None), "not NoneType"),
        (pickled(lambda output, logits: logits[:1]), "not the shape [1]"),
        (pickled(lambda output, logits: logits * math.nan), "NaN"),
        (pickled(lambda logits: logits), "(output_ids, logits)"),
        ({"logits_processors": [b"not a pickle"]}, "UnpicklingError"),
    ],
)
def test_a_faulty_processor_fails_its_own_row(ops, settings, cause):
    batch = Batch(ops)
    batch.join(temperature=1, top_p=0.5, **settings)
    batch.join(**pickled(prefer_seven))
    batch.join(use_beam_search=True, **settings)
    result = batch.sample(random_logits(0, 1))
    assert result.token_ids == [0, 7, 0]
    assert list(result.failures) == [0, 2]
    assert cause in result.failures[0]


@pytest.mark.parametrize(
    ("name", "cause"), [("no_such_module:f", "No module"), ("math:nothing", "no attribute"), ("math:pi", "callable")]
)
def test_a_bad_processor_name_is_refused_with_the_cause(ops, name, cause):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        Batch(ops, named=[name])
