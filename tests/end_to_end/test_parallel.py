"""Several workers share one model, over Gloo."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tercet import LLM, SamplingParams
from tercet.testing import check_outputs_equal
from tests.checkpoints import tiny_checkpoint
from tests.heads import with_mtp
from tests.helpers import free_port, is_gone, start_watched, wait_until, workers

PROMPTS = [list(range(10, 10 + length)) for length in (3, 40, 17, 90, 5)]
STYLES = [
    {"temperature": 0, "prompt_logprobs": 1},
    {"temperature": 1, "seed": 1, "n": 2, "frequency_penalty": 1},
    {"use_beam_search": True, "best_of": 3, "n": 2},
    {"temperature": 0},
    {"temperature": 1, "seed": 2, "structured_outputs": {"regex": "[a-z]{40}"}},
]
PARAMS = [SamplingParams(max_tokens=16, logprobs=0, **style) for style in STYLES]
LONG = SamplingParams(temperature=0, max_tokens=300, ignore_eos=True)


def tokens_despite(llm, disturbance, params=LONG):
    stream = llm.stream(PROMPTS[0], params)
    tokens = list(next(stream).outputs[0].token_ids)
    disturbance()
    return tokens + [token for delta in stream for token in delta.outputs[0].token_ids]


@pytest.mark.parametrize(("tensor", "pipeline"), [pytest.param(2, 1, marks=pytest.mark.fresh), (1, 2), (2, 2)])
def test_parallel_workers_give_the_tokens_of_one(tiny_llm, tensor, pipeline):
    options = {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline, "max_num_batched_tokens": 32}
    draft = {"model": tiny_checkpoint("llama")} if pipeline == 1 else {"method": "ngram"}
    options["speculative_config"] = None if tensor == pipeline else draft
    llm, core = start_watched(tiny_checkpoint("llama"), **options)
    with llm:
        assert len(workers(core)) == tensor * pipeline
        check_outputs_equal(tiny_llm.generate(PROMPTS, PARAMS), llm.generate(PROMPTS, PARAMS), tolerance=1e-3)
        if tensor == 1:
            assert tokens_despite(llm, workers(core)[0].kill) == tokens_despite(tiny_llm, lambda: None)
            assert llm.stats().worker_restarts == 1


@pytest.mark.parametrize(("family", "tensor", "pipeline"), [("qwen3_5", 2, 1), ("granite", 1, 2)])
def test_a_hybrids_workers_take_drafts_back_together_and_after_one_is_killed(family, tensor, pipeline):
    model = tiny_checkpoint(family)
    few_tokens = SamplingParams(temperature=1, seed=0, max_tokens=150, ignore_eos=True, allowed_token_ids=[10, 11])
    with LLM(model, device="cpu") as plain:
        (expected,) = plain.generate([PROMPTS[0]], few_tokens)
    options = {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline, "num_speculative_tokens": 3}
    llm, core = start_watched(model, **options)
    with llm:
        assert tokens_despite(llm, workers(core)[0].kill, few_tokens) == list(expected.outputs[0].token_ids)
        stats = llm.stats()
        assert stats.worker_restarts == 1 and 0 < stats.total.accepted_draft_tokens < stats.total.draft_tokens


def test_a_checkpoints_own_head_changes_no_token_when_a_worker_is_killed():
    model, _ = with_mtp("qwen3_5")
    params = SamplingParams(temperature=1, seed=0, max_tokens=150, ignore_eos=True, allowed_token_ids=[10, 11])
    with LLM(model, device="cpu", speculative_config={"method": "none"}) as plain:
        (expected,) = plain.generate([PROMPTS[0]], params)
        plain_bytes = plain._engine.info.weight_bytes
    llm, core = start_watched(model)
    with llm:
        assert llm._engine.info.weight_bytes > plain_bytes
        assert tokens_despite(llm, workers(core)[0].kill, params) == list(expected.outputs[0].token_ids)
        assert llm.stats().worker_restarts == 1


@pytest.mark.slow
def test_a_worker_under_torchrun_joins_over_tcp_and_rejoins_when_killed(tiny_llm):
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=1", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_port()}", "-m", "tercet.workers", endpoint, "1"]
    options = {"tensor_parallel_size": 2, "worker_endpoint": endpoint, "num_remote_workers": 1}
    agent = subprocess.Popen(torchrun, stderr=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})
    try:
        with LLM(tiny_checkpoint("llama"), device="cpu", **options) as llm:
            (remote,) = workers(psutil.Process(agent.pid))
            assert tokens_despite(llm, remote.kill) == tokens_despite(tiny_llm, lambda: None)
            assert llm.stats().worker_restarts >= 1
            (remote,) = workers(psutil.Process(agent.pid))
    finally:
        agent.send_signal(signal.SIGTERM)
        agent.wait()
    wait_until(lambda: is_gone(remote))
