"""`logprobs_mode`, against transformers' processors on scripted logits, and then through a worker."""

# ruff: noqa: F811

import math

import pytest
import torch
import transformers

from tests.checkpoints import VOCAB as TOKENS
from tests.checkpoints import tiny_tokenizer
from tests.core.simulation import request
from tests.workers.sampling.test_sampler import VOCAB, Batch, ops  # noqa: F401
from tests.workers.step.test_captured_sampler import with_sampler_graphs
from tests.workers.step.test_runner import Worker, restore_torch  # noqa: F401

MODES = ["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
PROMPT = [3, 9, 27]
PENALTY = transformers.RepetitionPenaltyLogitsProcessor(1.7)
FILTERS = [transformers.TemperatureLogitsWarper(0.6), transformers.TopKLogitsWarper(3)]
STYLES = [
    ({"temperature": 1}, []),
    ({"temperature": 0.6, "top_k": 3, "repetition_penalty": 1.7}, [PENALTY, *FILTERS]),
    ({"temperature": 1, "top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
    ({"temperature": 0, "top_k": 3, "repetition_penalty": 1.7}, [PENALTY]),  # a greedy request has no filters
]


def in_mode(ops, mode, **options):
    batch = Batch(ops, **options)
    batch.sampler._logprobs_mode = mode
    return batch


def expected_values(mode, logits, processors):
    if mode.startswith("processed"):
        logits = transformers.LogitsProcessorList(processors)(torch.tensor([PROMPT]), logits[None].clone())[0]
    if mode.endswith("logprobs"):
        return logits.double().log_softmax(-1)
    return logits


def check(details, token, values):
    assert details.logprob == pytest.approx(values[token].item(), abs=1e-5)
    assert details.rank == 1 + (values > values[token]).sum()
    assert details.top_logprobs == pytest.approx(values.topk(5).values.tolist(), abs=1e-5)
    assert details.top_logprobs == pytest.approx(values[details.top_token_ids].tolist(), abs=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_reports_its_values_for_samples_beams_and_prompts(ops, mode):
    logits = 2 * torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))
    logits[PROMPT] = 6.0 + torch.arange(3)
    raw = logits.double().log_softmax(-1)
    batch = in_mode(ops, mode)
    for settings, _ in STYLES:
        batch.join(PROMPT, logprobs=5, **settings)
    beam = batch.join(PROMPT, logprobs=5, use_beam_search=True, best_of=2, repetition_penalty=1.7).seq_id
    result = batch.sample(logits)

    for row, (_, processors) in enumerate(STYLES):
        token = result.token_ids[row]
        check(result.details[row], token, expected_values(mode, logits, processors))
        assert result.logprobs[row] == pytest.approx(raw[token].item(), abs=1e-5)
        assert batch.sample(logits, [row]).details[0] == result.details[row]
    assert result.candidates[beam]
    beams_input = raw.float() if mode.startswith("processed") else logits
    for candidate in result.candidates[beam]:
        check(candidate.details, candidate.token_id, expected_values(mode, beams_input, [PENALTY]))

    broken = logits.index_fill(0, torch.tensor([0]), math.inf)
    scored, failed = batch.sampler.score(torch.stack([logits, broken]), torch.tensor([7, 7]), 5).fetch()
    check(scored, 7, expected_values(mode, logits, []))
    assert math.isnan(failed.logprob)
    assert set(batch.sample(broken, [0, 1]).failures) == {0, 1}


def test_a_constraint_leaves_all_the_probability_to_the_tokens_that_it_allows(ops):
    tokenizer = tiny_tokenizer()
    batch = in_mode(ops, "processed_logprobs", vocab=TOKENS, tokenizer=tokenizer)
    batch.join(temperature=1, logprobs=3, structured_outputs={"regex": "[xz]"}, eos_token_ids=[tokenizer.eos_token_id])
    details = batch.sample(torch.zeros(TOKENS)).details[0]
    assert set(details.top_token_ids[:2]) == set(tokenizer.convert_tokens_to_ids(["x", "z"]))
    assert details.top_logprobs == pytest.approx([math.log(0.5), math.log(0.5), -math.inf])


def test_drafts_and_the_samplers_graphs_change_no_processed_logprob(monkeypatch):
    options = {"ops_backend": "cpu", "max_num_seqs": 9, "num_kv_blocks": 64, "logprobs_mode": "processed_logprobs"}
    worker = Worker("llama", num_speculative_tokens=3, **options)
    settings = {"temperature": 0.7, "max_tokens": 16, "ignore_eos": True, "seed": 1}
    requests = [
        request(0, [5, 6] * 4, allowed_token_ids=[5, 6], logprobs=2, **settings),
        request(1, [5, 6] * 4, **settings | {"max_tokens": 18}),
    ]
    plain = worker.simulation().run(*requests)
    assert len(plain[0].details) == 16
    for details in plain[0].details:
        assert sum(map(math.exp, details.top_logprobs)) == pytest.approx(1)
    replays = with_sampler_graphs(worker, monkeypatch)
    drafting = worker.simulation(num_speculative_tokens=3)
    assert drafting.run(*requests) == plain
    assert drafting.counts["accepted_draft_tokens"] > 0
    assert replays
