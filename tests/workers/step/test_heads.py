"""Trained heads in the real runner. A wrongly wired head gives right text, so its own logits are compared too."""

import json
import logging
import shutil
from functools import cache
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet.workers.models.heads.mtp import MtpHead
from tercet.workers.process import pool_sizes, startup
from tercet.workers.process.draft_costs import measure_costs
from tercet.workers.step.heads import HeadProposer
from tests import heads
from tests.core.simulation import Simulation, request
from tests.workers.step.test_drafts import DRAFTS, STYLES, cramped_run, requests
from tests.workers.step.test_runner import Worker, prompts, restore_torch  # noqa: F401

NONE = {"speculative_config": {"method": "none"}}
MTP = ["qwen3_5", "qwen3_next", "nemotron_h", "deepseek_v3", "deepseek_v32", "glm4_moe"]


@cache
def case(name):
    """The worker, the model's folder, and the head's reference."""
    folder, drafts, reference = heads.head_options(name)
    return Worker(folder=folder, ops_backend="cpu", max_num_seqs=16, **drafts), folder, reference


def watch_guesses(monkeypatch, worker):
    """A list that gets each draft's known tokens, its own tokens, and their logits."""
    drafts, under_way, runner = [], {}, worker.runner
    guess, draft = runner.sampler.guess, runner.proposer.draft

    def watched_guess(logits, seq_ids, positions, history, shifts):
        for seq_id, row in zip(seq_ids.tolist(), logits, strict=True):
            under_way.setdefault(seq_id, []).append(row.clone())
        # By the noise alone, as a random head would seldom be right.
        return guess(logits.zero_(), seq_ids, positions, history, shifts)

    def watched_draft(seq_ids, known, limits, sampler):
        proposal = draft(seq_ids, known, limits, sampler)
        for seq_id, length, count in zip(seq_ids.tolist(), known.tolist(), proposal.lengths, strict=True):
            tokens = runner.table.history[seq_id, : length + count].tolist()
            drafts.append((tokens[:length], tokens[length:], under_way.pop(seq_id)))
        return proposal

    monkeypatch.setattr(runner.sampler, "guess", watched_guess)
    monkeypatch.setattr(runner.proposer, "draft", watched_draft)
    return drafts


def check_guesses(monkeypatch, worker, reference, tolerance=1e-3):
    """With a prompt in chunks, a cache hit, and two rows at once. Few tokens are allowed, so that some guesses hold."""
    drafts = watch_guesses(monkeypatch, worker)
    simulation = worker.simulation({"max_num_batched_tokens": 29}, **DRAFTS)
    long, short = ([token % worker.info.vocab_size for token in ids] for ids in prompts([70, 3]))
    style = {"temperature": 5, "max_tokens": 8, "allowed_token_ids": [9, 12]}
    simulation.run(request(0, long, seed=0, **style), request(1, short, seed=1, **style))
    simulation.run(request(2, long, seed=2, **style))
    assert simulation.cached[2] == 64
    assert any(len(later[0]) > len(earlier[0]) + 1 > 70 for earlier, later in pairwise(drafts))
    for known, draft, logits in drafts:
        torch.testing.assert_close(logits, reference(known, draft), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", [*MTP, "GLM-4.7-Flash", "glm5", *heads.SEPARATE])
def test_a_heads_logits_equal_the_references(monkeypatch, name):
    worker, _, reference = case(name)
    check_guesses(monkeypatch, worker, reference)


@pytest.mark.parametrize("name", ["qwen3_5", "dflash", "assistant"])
def test_a_head_changes_no_bit(name):
    worker, folder, _ = case(name)
    asked = requests(STYLES)
    without = Worker(folder=folder, ops_backend="cpu", max_num_seqs=16, **NONE)
    assert without.runner.proposer is None
    crowd = worker.simulation(**DRAFTS)
    assert without.simulation().run(*asked) == crowd.run(*asked) == cramped_run(worker, asked).heard
    assert crowd.counts["draft_tokens"] > 100
    for each in (worker, without):
        each.runner.sampler.constraints.close()


@pytest.mark.parametrize("name", ["qwen3_5", "dflash"])
def test_the_core_learns_of_a_head_from_its_costs(name):
    worker, _, _ = case(name)
    costs = measure_costs(worker.runner, worker.info.max_model_len, worker.info.max_num_batched_tokens)
    assert (costs.head_length, costs.one_pass) == (4, name == "dflash")
    costs.model.times = [1.0] * len(costs.model.times)
    simulation = Simulation(worker.info, worker, costs)
    simulation.run(request(0, prompts([400])[0], temperature=0, max_tokens=5, ignore_eos=True))
    assert simulation.counts["draft_tokens"] > 0


def test_a_checkpoints_own_head_is_used_where_it_changes_no_bit():
    folder, _ = heads.with_mtp("qwen3_5")
    assert isinstance(Worker(folder=folder, ops_backend="cpu").runner.proposer, HeadProposer)
    assert Worker(folder=folder, ops_backend="reference").runner.proposer is None
    assert not Worker("qwen3_5", ops_backend="cpu").runner.model.spec.max_drafts


def changed(source, folder, config=None, without=None):
    shutil.copytree(source, folder)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | (config or {})))
    tensors = load_file(Path(source) / "model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if name != without}, folder / "model.safetensors")
    return str(folder)


def test_a_default_head_gives_way_if_it_is_damaged_or_would_shorten_the_context(monkeypatch, tmp_path, caplog):
    folder, _ = heads.with_mtp("glm4_moe")
    asked = request(0, prompts([20])[0], temperature=0, max_tokens=5)
    plain = Worker(folder=folder, ops_backend="cpu", **NONE)
    damaged = changed(folder, tmp_path / "damaged", without="model.layers.2.enorm.weight")
    with caplog.at_level(logging.WARNING):
        workers = [Worker(folder=damaged, ops_backend="cpu")]
        with patch.object(MtpHead, "round_output", side_effect=RuntimeError("an unforeseen fault")):
            workers.append(Worker(folder=folder, ops_backend="cpu"))
        monkeypatch.setattr(pool_sizes, "_room", lambda *_: 32 * pool_sizes.block_bytes(plain.runner))
        workers += [Worker(folder=folder, ops_backend="cpu", max_model_len=length) for length in (None, 512)]
    assert "lacks the tensor model.layers.2.enorm" in caplog.text and "would shorten the context" in caplog.text
    for worker in workers:
        assert worker.runner.proposer is None and worker.info.max_model_len == 512
        assert worker.simulation().run(asked) == plain.simulation().run(asked)


@pytest.mark.parametrize(
    ("family", "head", "method", "config", "message"),
    [
        ("qwen3", None, "mtp", {}, "cannot use an MTP head. Only Qwen3.5"),
        ("qwen3_5", None, "qwen3_next_mtp", {}, "lacks the tensor mtp.pre_fc_norm_embedding"),
        ("gpt2", "eagle3", None, {}, "needs a decoder-only model of Llama's kind"),
        ("llama", "eagle3", None, {}, "vocab_size is 384, but the model needs 392"),
        ("qwen3", "eagle3", None, {"target_hidden_size": 128}, "target_hidden_size is 128, but the model needs 64"),
        ("qwen3", "eagle3", None, {"eagle_config": {}}, r"after \[2, 1, -1\] layers, but the model has 2"),
        ("qwen3", "eagle3", None, {"intermediate_size": 8}, "gate_proj.weight has the shape"),
        ("qwen3", "eagle3", "dflash", {}, "is a head for the method 'eagle3', not for 'dflash'"),
        ("qwen3", "dflash", "dflash", {"num_target_layers": 36}, "num_target_layers is 36, but the model needs 2"),
        ("qwen3", "dflash", None, {"speculators_model_type": "dspark", "architectures": []}, "none of the heads"),
        ("qwen3", "assistant", "mtp", {}, "is an assistant for Gemma 4"),
        ("gemma4", "assistant", "mtp", {"backbone_hidden_size": 96}, "backbone_hidden_size is 96"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_before_the_weights_load(
    monkeypatch, tmp_path, family, head, method, config, message
):
    drafts = {"method": method}
    if head is not None:
        own_family, make = heads.SEPARATE[head]
        drafts["model"] = changed(make(own_family)[0], tmp_path / "head", config)
    load_model = startup.load_model
    monkeypatch.setattr(startup, "load_model", lambda *given: load_model(*given) and pytest.fail("it has loaded"))
    with pytest.raises(ValueError, match=message):
        Worker(family, speculative_config=drafts)
