"""Steps with drafts that are launched before the verdict on the step before is fetched."""

import pytest
import torch
from msgspec.structs import replace

from tests.checkpoints import tiny_checkpoint
from tests.core.simulation import request
from tests.gpu.scenarios import adapter_styles, requests_for
from tests.sweeps import sweep
from tests.vision_checkpoints import vision_checkpoint
from tests.workers.step.overlap import Overlapping
from tests.workers.step.test_drafts import DRAFTS, HYBRIDS, STYLES, requests, worker_of
from tests.workers.step.test_heads import case
from tests.workers.step.test_runner import Worker, restore_torch  # noqa: F401

CRAMPED = {"num_kv_blocks": 11, "max_num_batched_tokens": 13}
WITHOUT_BEAMS = [style for style in STYLES if "use_beam_search" not in style]  # which keep one step in flight
# Unrelated models then agree often, so that every count of accepted drafts occurs.
FEW_TOKENS = {"temperature": 4, "allowed_token_ids": [7, 8, 9]}


def overlapping(worker, **info):
    return Overlapping(replace(worker.info, **info), worker, **DRAFTS)


@pytest.mark.parametrize("family", ["llama", "gemma4", *sweep(HYBRIDS, usual=HYBRIDS[:1])])
def test_shifted_steps_change_no_bit(family):
    worker, asked = worker_of(family, "llama"), requests([FEW_TOKENS, *WITHOUT_BEAMS])
    plain = worker.simulation().run(*asked)
    roomy, cramped = overlapping(worker), overlapping(worker, **CRAMPED)
    assert roomy.run(*asked) == plain
    cramped.add(*asked)
    cramped.advance(14)
    cramped.crash()
    assert cramped.run() == plain and cramped.scheduler.queues.num_preemptions
    for simulation in (roomy, cramped):
        assert simulation.tally["shifted"] > 5 and not simulation.tally["waits"]
        assert 5 < simulation.counts["accepted_draft_tokens"] < simulation.counts["draft_tokens"]
    worker.runner.sampler.constraints.close()


def test_a_model_that_drafts_ahead_for_itself_is_always_right():
    """So its own positions and its noise are shifted too."""
    simulation = overlapping(worker_of("qwen3", "qwen3"))
    simulation.run(*requests([{"temperature": 0}, {"temperature": 0.9, "top_p": 0.9, "n": 2}]))
    assert simulation.counts["accepted_draft_tokens"] == simulation.counts["draft_tokens"] > 50
    assert simulation.tally["shifted"] > 3


@pytest.mark.parametrize("proposer", ["draft model", "qwen3_5", "eagle3", "dflash2", "assistant"])
def test_a_proposers_logits_are_the_same_ahead_as_after_a_wait(monkeypatch, proposer):
    """A misplaced proposer would still give right text."""
    worker = worker_of("gemma4", "llama") if proposer == "draft model" else case(proposer)[0]
    asked, seen, guess = requests([FEW_TOKENS]), [], worker.runner.sampler.guess

    def watched_guess(logits, *others):
        seen.append(logits.clone())
        return guess(logits.zero_(), *others)  # by the noise alone, as a random head would seldom be right

    monkeypatch.setattr(worker.runner.sampler, "guess", watched_guess)
    ahead, waiting = overlapping(worker), worker.simulation(**DRAFTS)
    heard, logits = ahead.run(*asked), torch.cat(seen)
    seen.clear()
    assert waiting.run(*asked) == heard and torch.equal(torch.cat(seen), logits)
    assert ahead.counts == waiting.counts and ahead.tally["shifted"] > 3 and not ahead.tally["waits"]
    assert 3 < ahead.counts["accepted_draft_tokens"] < ahead.counts["draft_tokens"]


@pytest.mark.parametrize("inputs", ["adapters", "images"])
def test_shifted_steps_keep_adapters_and_the_rotary_positions_after_an_image(inputs):
    folder, styles = vision_checkpoint("qwen2_5_vl"), [{}] * 3
    if inputs == "adapters":
        folder = tiny_checkpoint("llama")
        styles = adapter_styles(folder)
    options = {"speculative_config": {"model": folder}, "enable_lora": inputs == "adapters"}
    worker = Worker(folder=folder, ops_backend="cpu", skip_tokenizer_init=True, num_kv_blocks=64, **options | DRAFTS)
    asked = requests_for(worker.info, [style | FEW_TOKENS | {"seed": 0, "max_tokens": 24} for style in styles])
    simulation = overlapping(worker)
    assert simulation.run(*asked) == worker.simulation().run(*asked)
    assert simulation.tally["shifted"] > 2 and simulation.counts["accepted_draft_tokens"] > 10


@pytest.mark.parametrize("kind", ["lookup", "recurrent draft model"])
def test_a_proposer_that_needs_the_verdict_waits_for_it(kind):
    worker = Worker("lfm2", ops_backend="cpu", **DRAFTS) if kind == "lookup" else worker_of("lfm2", "lfm2")
    asked = request(0, [7, 8] * 4, max_tokens=60, ignore_eos=True, seed=0, **FEW_TOKENS)
    simulation = overlapping(worker)
    assert simulation.run(asked) == worker.simulation().run(asked)
    assert simulation.tally["waits"] > 5 and simulation.counts["accepted_draft_tokens"]
