"""Updates and sleep through the real processes: two replicas of two pipeline stages each, which are killed."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tercet import LLM, SamplingParams
from tercet.core.protocol.errors import InvalidRequestError
from tests.checkpoints import tiny_checkpoint
from tests.helpers import cores, wait_until, workers
from tests.workers.step.test_runner import restore_torch  # noqa: F401
from tests.workers.weights.engine import OPTIONS, PROMPT
from tests.workers.weights.test_updates import NORM, changed, fresh_answer

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


def test_all_workers_of_all_replicas_keep_to_an_update_whatever_is_killed(tmp_path):
    old = Path(tiny_checkpoint("llama"))
    own, new = Path(shutil.copytree(old, tmp_path / "own")), changed(old)
    others = set(cores())

    def answers():
        """From each replica."""
        wait_until(lambda: llm.stats().state == "ready")
        results = llm.generate([PROMPT] * 12, GREEDY)
        assert all(replica.total.generated_tokens for replica in llm.stats().replicas)
        return {(result.weight_version, *result.outputs[0].token_ids) for result in results}

    def expected(version, folder):
        return {(version, *(token for token, _ in fresh_answer(folder)))}

    with LLM(own, data_parallel_size=2, pipeline_parallel_size=2, enable_sleep_mode=True, **OPTIONS) as llm:
        tensors = load_file(new / "model.safetensors")
        with pytest.raises(InvalidRequestError, match="has the shape"):  # only the last stage reads this one
            llm.load_weights(tensors | {NORM: tensors[NORM][1:]})
        assert answers() == expected("0", old)

        shutil.copy(new / "model.safetensors", own)
        assert llm.load_weights(own) == llm.weight_version == "1"
        assert answers() == expected("1", new) != expected("1", old)
        (own / "model.safetensors").write_bytes((old / "model.safetensors").read_bytes()[::-1])

        llm.sleep(level=2)
        first, second = set(cores()) - others
        first.kill(), workers(second)[0].kill()
        wait_until(lambda: sum(each.losses + each.worker_restarts for each in llm.stats().replicas) == 2)
        assert llm.is_sleeping()
        with pytest.raises(InvalidRequestError, match="asleep"):
            llm.generate([PROMPT])
        llm.wake_up()
        assert answers() == expected("1", new)

        assert llm.load_weights(load_file(old / "model.safetensors").items(), version="step 7") == "step 7"
        assert answers() == expected("step 7", old)
        store = Path(llm._engine._replicas.controller._store)
        assert len(list(store.iterdir())) == 2  # the weights, and a spare
    assert not store.exists()
