"""Engines leave nothing behind, however they end."""

import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest
import safetensors.torch

from tercet import LLM, EngineError, GenerationError, SamplingParams
from tests import forks
from tests.checkpoints import tiny_checkpoint
from tests.helpers import cores, is_gone, start_watched, wait_until, workers


def holdings():
    forks.start_server()
    gc.collect()
    me = psutil.Process()
    folders = set(Path(tempfile.gettempdir()).iterdir())
    return set(me.children(recursive=True)), me.num_fds(), threading.active_count(), folders


@pytest.fixture
def model(tmp_path, monkeypatch):
    copy = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "model")
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's path
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield copy


@pytest.mark.fresh
def test_three_engines_in_turn_give_everything_back(model):
    before = holdings()
    for ending in ("close", "with", "collect"):
        llm, core = start_watched(model, skip_tokenizer_init=True)
        (worker,) = workers(core)
        assert llm.generate([[5]], SamplingParams(max_tokens=2))[0].outputs[0].token_ids
        assert any("libtorch" in mapping.path for mapping in worker.memory_maps())
        assert not any("torch" in mapping.path or "numpy" in mapping.path for mapping in core.memory_maps())
        if ending == "close":
            llm.close()
        elif ending == "with":
            with llm:
                pass
        del llm
        assert holdings() == before
        assert is_gone(core) and is_gone(worker)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "quanti"),
        ({}, {"quantization": "awq"}, "quantization is 'awq', but .* is not quantised"),
        ({}, {"num_kv_blocks": 10**10}, "GB free"),
    ],
)
def test_a_failed_start_names_the_cause_and_leaves_nothing(model, changes, options, cause):
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    before = holdings()
    with pytest.raises(EngineError, match=cause) as failure:
        LLM(model, device="cpu", skip_tokenizer_init=True, **options)
    assert len(str(failure.value)) < 300
    assert holdings() == before


def test_unknown_and_bad_options_are_refused_before_anything_starts():
    with pytest.raises(TypeError, match="Did you mean 'max_model_len'"):
        LLM("any", max_model_length=5)
    with pytest.raises(ValueError, match="block_size"):
        LLM("any", block_size=7)


def test_logits_that_are_not_finite_fail_only_their_request(model):
    weights = safetensors.torch.load_file(model / "model.safetensors")
    weights["lm_head.weight"] = weights.get("lm_head.weight", weights["model.embed_tokens.weight"]).clone()
    weights["model.embed_tokens.weight"][9] = float("nan")
    safetensors.torch.save_file(weights, model / "model.safetensors")
    params = SamplingParams(temperature=0, max_tokens=20, bad_token_ids=[[9]])
    with LLM(model, device="cpu", skip_tokenizer_init=True, hf_overrides={"tie_word_embeddings": False}) as llm:
        expected = llm.generate([[5]], params)[0].outputs
        for failing in (params, SamplingParams(max_tokens=0, prompt_logprobs=0)):
            with pytest.raises(GenerationError, match="not finite"):
                llm.generate([[9] * 40], failing)
        assert llm.generate([[5]], params)[0].outputs == expected  # in blocks that held NaN


def test_a_replica_restarts_without_its_socket_folder_while_the_other_answers(model, tmp_path, monkeypatch):
    (long := tmp_path / ("t" * 100)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    params = SamplingParams(temperature=0, max_tokens=4)
    with LLM(model, device="cpu", skip_tokenizer_init=True, data_parallel_size=2) as llm:
        expected = llm.generate([[5]], params)[0].outputs
        path = llm.stats().replicas[0].endpoint.removeprefix("ipc://")
        (core,) = (each for each in cores() if path in (link.laddr for link in each.net_connections("unix")))
        folder = Path(path).parent
        shutil.rmtree(folder)
        (worker,) = workers(core)
        worker.kill()
        (worker,) = wait_until(lambda: set(workers(core)) - {worker})
        worker.suspend()
        wait_until(lambda: llm.stats().replicas[0].state == "recovering")
        assert [result.outputs for result in llm.generate([[5]] * 4, params)] == [expected] * 4
        assert llm.stats().state == "recovering"
        worker.resume()
        wait_until(lambda: llm.stats().state == "ready", 60)
        assert folder.stat().st_mode & 0o777 == 0o700

        closed = threading.Event()
        llm.subscribe(lambda _: (llm.stats(), llm.close(), closed.set()))
        with pytest.raises(EngineError, match="closed"):
            llm.generate([[5]] * 2000, SamplingParams(ignore_eos=True))
        assert closed.wait(20)
    wait_until(lambda: not folder.exists())


SCRIPT = """
import os, sys
from tercet import LLM, SamplingParams
llm = LLM(sys.argv[1], device="cpu", skip_tokenizer_init=True)
if not os.fork():  # a helper, which holds the parent's pipes until the test ends
    sys.stdin.read()
    os._exit(0)
while True:
    llm.generate([[5]] * 8, SamplingParams(ignore_eos=True))
    print("decoding", flush=True)
"""


@pytest.mark.parametrize("moment", ["loading", "decoding"])
def test_no_child_outlives_a_killed_parent_by_five_seconds(model, moment):
    environment = os.environ | {"TMPDIR": tempfile.gettempdir()}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SCRIPT, model], env=environment, **pipes) as parent:
        try:
            (core,) = wait_until(lambda: cores(parent.pid))
            (worker,) = wait_until(lambda: workers(core))
            assert moment == "loading" or parent.stdout.readline() == b"decoding\n"
        finally:
            parent.kill()
        wait_until(lambda: is_gone(core) and is_gone(worker), seconds=5)
    assert not list(Path(tempfile.gettempdir()).glob("tercet-*"))
