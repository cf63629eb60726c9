"""The one test that starts Ray, on loopback. `make cluster-check` has several nodes."""

import runpy
import tempfile

import numpy as np
import psutil
import pytest

from tercet import LLM, Client, EngineError, SamplingParams
from tercet.core.client.ray_driver import CoreActor, core_variables, resources
from tercet.core.config import EngineConfig
from tests.checkpoints import tiny_checkpoint
from tests.end_to_end.test_examples import EXAMPLES
from tests.frontend.http.processors import SLOW
from tests.helpers import is_gone, wait_until


@pytest.mark.slow
def test_ray_starts_by_itself_and_restarts_a_core_in_mid_stream(monkeypatch):
    params = SamplingParams(temperature=1, seed=1, max_tokens=60, ignore_eos=True, logits_processors=[SLOW])
    options = {"device": "cpu", "skip_tokenizer_init": True, "logits_processors": [SLOW], "num_kv_blocks": 64}
    before = set(psutil.Process().children(recursive=True))
    with tempfile.TemporaryDirectory() as folder:  # where no other cluster has left its address
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        with LLM(tiny_checkpoint("llama"), data_parallel_backend="ray", **options) as llm:
            expected = llm.generate([[5]], params)[0].outputs[0].token_ids
            started = set(psutil.Process().children(recursive=True)) - before
            (core,) = [process for process in started if not is_gone(process) and "tercet.core" in process.cmdline()]
            endpoint = llm.stats().replicas[0].endpoint
            assert endpoint.startswith("tcp://127.0.0.1:")
            with pytest.raises(EngineError, match="keys"):
                Client(endpoint, timeout=0.3)
            first = next(stream := llm.stream([5], params))
            core.kill()
            assert [token for delta in (first, *stream) for token in delta.outputs[0].token_ids] == expected
            assert llm.stats().replicas[0].losses == 1
            started |= set(psutil.Process().children(recursive=True)) - before
        wait_until(lambda: all(map(is_gone, started)))


@pytest.mark.parametrize(
    ("options", "nodes", "expected"),
    [
        ({"data_parallel_size": 3}, [{"CPU": 16}, {"CPU": 8}, {}], (8, 0)),
        ({"data_parallel_size": 2, "tensor_parallel_size": 2}, [{"CPU": 7}], (2, 0)),
        ({"tensor_parallel_size": 2}, [{"CPU": 64, "GPU": 8}], (2, 2)),
        ({"device": "cpu"}, [{"CPU": 64, "GPU": 8}], (64, 0)),
        ({"device": "cuda"}, [{}], (1, 1)),
    ],
)
def test_a_replica_asks_for_its_share_of_the_cluster(monkeypatch, options, nodes, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert resources(EngineConfig(model="any", **options), nodes) == expected


def test_a_core_gets_the_callers_token_and_settings_but_not_its_places(monkeypatch):
    shared = {"HF_TOKEN": "secret", "HF_ENDPOINT": "http://127.0.0.1:1", "NCCL_DEBUG": "INFO", "TERCET_LOG_LEVEL": "x"}
    network = {"NCCL_SOCKET_IFNAME": "eth0", "GLOO_SOCKET_IFNAME": "eth0"}
    local = {"HF_HOME": "/home/me/hf", "CUDA_VISIBLE_DEVICES": "3", "PATH": "/bin", "AWS_SECRET_ACCESS_KEY": "other"}
    variables = core_variables(shared | network | local)
    assert variables == shared | network
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib0")  # on the actor's machine
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    actor = CoreActor(b'{"model": "any"}', {}, variables)
    assert actor._variables == shared | {"GLOO_SOCKET_IFNAME": "eth0"}


def test_the_stage_for_ray_data_answers_a_batch(monkeypatch, tiny_llm):
    monkeypatch.setattr("tercet.LLM", lambda model: tiny_llm)
    example, questions = runpy.run_path(str(EXAMPLES / "ray_data.py")), ["Why?", "What for?"]
    batch = example["Answer"]("any")({"question": np.array(questions, dtype=object)})
    alone = [tiny_llm.chat([{"role": "user", "content": text}], example["PARAMS"])[0] for text in questions]
    assert (list(batch["question"]), batch["answer"]) == (questions, [result.outputs[0].text for result in alone])
