"""Proposers in the real runner, on tiny checkpoints."""

import json
import re
import shutil
from functools import cache

import pytest
from msgspec.structs import replace

from tercet.core.config import EngineConfig
from tercet.workers.process.draft_costs import measure_costs
from tests.checkpoints import tiny_checkpoint, tiny_tokenizer
from tests.core.simulation import request
from tests.workers.step.test_runner import Worker, prompts, restore_torch  # noqa: F401

PATTERN = "[a-z ]{30}"
STYLES = [
    {"temperature": 0, "prompt_logprobs": 1},
    {"temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.5, "n": 2},
    {"use_beam_search": True, "n": 2},
    {"mirostat_mode": 2},
    {"temperature": 0, "bad_token_ids": [[token] for token in range(6, 380, 4)]},
    {"temperature": 1, "structured_outputs": {"regex": PATTERN}, "ignore_eos": False, "max_tokens": 40},
]
DRAFTS = {"num_speculative_tokens": 4}
HYBRIDS = ["qwen3_5", "granite", "lfm2"]  # with a gated delta net, Mamba 2 and a short convolution


def requests(styles):
    stem = prompts([40], seed=1)[0]
    return [
        request(key, stem + ids, **{"max_tokens": 30, "ignore_eos": True, "seed": key} | style)
        for key, (ids, style) in enumerate(zip(prompts([30, 24, 9, 1, 8, 17]), styles, strict=False))
    ]


@cache
def worker_of(family, draft):
    sizes = {"max_num_seqs": 16, "max_num_batched_tokens": 256}
    return Worker(family, ops_backend="cpu", speculative_config={"model": tiny_checkpoint(draft)}, **sizes)


def cramped_run(worker, asked):
    simulation = worker.simulation({"num_kv_blocks": 11, "max_num_batched_tokens": 13}, **DRAFTS)
    simulation.add(*asked)
    simulation.advance(14)
    simulation.crash()
    simulation.run()
    assert simulation.scheduler.queues.num_preemptions > 0
    return simulation


@pytest.mark.parametrize(
    ("family", "draft"),
    [("llama", "llama"), ("llama", "mistral"), ("gemma4", "llama"), *((each, each) for each in HYBRIDS)],
)
def test_a_draft_model_changes_no_bit(family, draft):
    worker, asked = worker_of(family, draft), requests(STYLES)
    asked[0].prompt_token_ids[-1] = worker.info.vocab_size - 1  # which a draft model with less padding lacks
    plain = worker.simulation().run(*asked)
    assert re.fullmatch(PATTERN, tiny_tokenizer().decode([token for token, _ in plain[5].tokens[0][:-1]]))
    crowd = worker.simulation(**DRAFTS)
    assert crowd.run(*asked) == plain == cramped_run(worker, asked).heard
    assert 0 < crowd.counts["accepted_draft_tokens"] < crowd.counts["draft_tokens"]
    worker.runner.sampler.constraints.close()


@pytest.mark.parametrize("family", ["qwen3", "gemma4", *HYBRIDS])
def test_a_model_that_drafts_for_itself_is_always_right(family):
    """So its KV is right after hits, forks, preemption and a crash, and it draws with the same noise."""
    worker, asked = worker_of(family, family), requests(STYLES[:2] * 2)
    for simulation in (cramped_run(worker, asked), worker.simulation(**DRAFTS)):
        simulation.run(*(replace(each, id=str(each.id)) for each in asked))
        assert simulation.counts["accepted_draft_tokens"] == simulation.counts["draft_tokens"] > 80


@pytest.mark.parametrize("family", ["qwen3", *HYBRIDS])
def test_a_draft_model_goes_on_rightly_from_a_wrong_guess(monkeypatch, family):
    """It does not see the bans, so it is wrong exactly where they rule out the best token."""
    worker, results = worker_of(family, family), []
    monkeypatch.setattr(worker, "run", lambda step: results.append(Worker.run(worker, step)) or results[-1])
    worker.simulation(**DRAFTS).run(*requests([STYLES[4] | {"logprobs": 0, "max_tokens": 90}]))
    verdicts = [(result.drafts[0], result.details) for result in results if result.drafts]
    for (proposed, accepted), details in verdicts:
        assert accepted == [*(details[entry].rank == 1 for entry in range(proposed)), False].index(False)
    assert sum(accepted < proposed for (proposed, accepted), _ in verdicts) > 5


def test_a_draft_model_reads_a_prompt_in_chunks_and_a_cached_one_not_again(monkeypatch):
    worker, read = worker_of("llama", "llama"), []
    proposer = worker.runner.proposer
    monkeypatch.setattr(
        proposer, "run", lambda rows, sampler, run=proposer.run: read.append(rows) or run(rows, sampler)
    )
    simulation, (ids,) = worker.simulation(**DRAFTS), prompts([300])
    for key, salt, starts in [(0, "", [0, 256]), (1, "", [288, 301]), (2, "another", [0, 256])]:
        read.clear()
        simulation.run(request(key, ids, cache_salt=salt, temperature=0, max_tokens=9, ignore_eos=True))
        assert [rows.starts[0] for rows in read[:2]] == starts
    read.clear()
    simulation.run(request(3, ids[:100], cache_salt="a third", n=3, seed=0, max_tokens=9, ignore_eos=True))
    assert read[0].starts.tolist() == [0, 96, 96]  # samples share the prompt's blocks


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrids_next_turn_goes_on_from_a_state_in_the_middle_of_a_draft(family):
    worker = worker_of(family, family)

    def next_turn(prompt_length, **options):
        simulation, (ids,) = worker.simulation(**options), prompts([prompt_length])
        answer = simulation.run(request(0, ids, temperature=0, max_tokens=30, ignore_eos=True))[0].tokens[0]
        ids += [token for token, _ in answer]
        heard = simulation.run(request(1, ids, temperature=0, max_tokens=6, ignore_eos=True))
        assert simulation.cached[1] == 128
        return heard

    for length in (110, 112):
        assert next_turn(length, **DRAFTS) == next_turn(length)


def test_reasoning_ends_at_its_budget_within_a_draft():
    worker, tokenizer = worker_of("qwen3", "qwen3"), tiny_tokenizer()
    asked = request(0, tokenizer.encode("<think>"), temperature=0, max_tokens=30, thinking_token_budget=8)
    heard = worker.simulation(**DRAFTS).run(asked)
    assert heard == worker.simulation().run(asked)
    assert "</think>" in tokenizer.decode([token for token, _ in heard[0].tokens[0]])


def test_constrained_text_is_drafted_from_repeats():
    worker = Worker("llama", ops_backend="cpu", **DRAFTS)
    asked = request(0, [7], temperature=1, seed=0, structured_outputs={"regex": "(QXZ-){7}[0-9](QXZ-){3}QX!"})
    drafting = worker.simulation(**DRAFTS)
    assert drafting.run(asked) == worker.simulation().run(asked) and drafting.heard[0].endings[0][0] == "stop"
    assert 20 < drafting.counts["accepted_draft_tokens"] < drafting.counts["draft_tokens"]
    worker.runner.sampler.constraints.close()


def test_costs_are_measured_for_both_models_within_the_limits():
    costs = measure_costs(worker_of("llama", "llama").runner, 512, 10)
    for passes in (costs.model, costs.draft_model):
        assert passes.tokens == [1, 2, 4, 6, 8, 10]
        assert 0 < passes.seconds(1) <= passes.seconds(4) <= passes.seconds(10) < passes.seconds(11, keys=500)


def test_a_draft_model_with_another_vocabulary_is_refused(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "draft", ignore=shutil.ignore_patterns("model.*"))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ValueError, match=r"another vocabulary: 2 ids differ, .* 'b' there and 'a' in the model"):
        Worker("llama", speculative_config={"model": str(folder)})
    with pytest.raises(ValueError, match="another vocabulary: 384 tokens, not 392"):
        Worker("llama", speculative_config={"model": tiny_checkpoint("gpt2")}, skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("family", "draft", "cause"),
    [
        ("bart", "llama", "An encoder-decoder cannot have a draft model"),
        ("llama", "bart", "is an encoder-decoder"),
        ("mistral", "llama", "Set max_model_len to 24 or less"),
    ],
)
def test_models_that_cannot_draft_or_be_drafted_for_are_refused(family, draft, cause):
    with pytest.raises(ValueError, match=cause):
        Worker(family, speculative_config={"model": tiny_checkpoint(draft)})


@pytest.mark.parametrize(
    ("config", "others", "cause"),
    [
        ({"method": "eagle", "model": "m"}, {}, "the method 'eagle' is not supported"),
        ({"method": "ngram", "model": "m"}, {}, "either a model, or the method 'ngram'"),
        ({"model": "m", "prompt_lookup_max": 4}, {}, "go with the method 'ngram'"),
        ({"model": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, {}, "is above prompt_lookup_max"),
        ({"model": "m", "tokens": 4}, {}, "unknown field `tokens`"),
        ({"model": "m", "num_speculative_tokens": 33}, {}, "<= 32"),
        ({"model": "m", "num_speculative_tokens": 3}, DRAFTS, "differs from the one in speculative_config"),
        ({"model": "m"}, {"pipeline_parallel_size": 2}, "a draft model needs pipeline_parallel_size 1"),
    ],
)
def test_a_bad_speculative_config_is_refused(config, others, cause):
    with pytest.raises(ValueError, match=cause):
        EngineConfig.from_options(model="m", speculative_config=config, **others)


def test_vllms_spellings_of_ngram_drafts_are_taken():
    spellings = [
        {"speculative_config": {"method": "ngram"} | DRAFTS},
        {"speculative_config": {"model": "ngram"}} | DRAFTS,
    ]
    assert {EngineConfig(model="m", **each).speculation for each in spellings} == {
        EngineConfig(model="m", **DRAFTS).speculation
    }
