"""Files that change under a running engine: it goes on with what it loaded, or says that the checkpoint changed."""

import gc
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tercet import EngineError, LoRARequest, SamplingParams
from tercet.frontend.inputs import adapters
from tests.adapters import save_adapter
from tests.checkpoints import tiny_checkpoint
from tests.helpers import cores, free_port, is_gone, start_watched, wait_until, workers
from tests.workers.loader.test_digests import flip

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
SMALL = {"num_kv_blocks": 64, "max_num_seqs": 4}


def tokens(llm, adapter=None):
    return llm.generate([[5, 6, 7]], GREEDY, lora_request=adapter)[0].outputs[0].token_ids


def kill(process):
    process.kill()
    wait_until(lambda: is_gone(process))


def change_weights(folder):
    flip(folder / "model.safetensors", -5000)


def change_config(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))


def test_the_same_bytes_in_a_new_file_go_on_and_one_other_bit_ends_the_engine(tmp_path):
    model = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "model")
    llm, core = start_watched(model, **SMALL)
    with llm:
        expected = tokens(llm)
        shutil.copy(model / "model.safetensors", model / "new").replace(model / "model.safetensors")
        kill(workers(core)[0])
        assert tokens(llm) == expected
        change_weights(model)
        assert tokens(llm) == expected
        kill(workers(core)[0])
        with pytest.raises(EngineError, match="checkpoint has changed since the engine started, in the model's"):
            tokens(llm)


@pytest.mark.parametrize(("changed", "change"), [("model", change_config), ("draft model", change_weights)])
def test_a_restarted_core_refuses_another_checkpoint(tmp_path, changed, change):
    model, draft = (shutil.copytree(tiny_checkpoint("llama"), tmp_path / name) for name in ("model", "draft model"))
    llm, core = start_watched(model, speculative_config={"model": str(draft)}, skip_tokenizer_init=True, **SMALL)
    with llm:
        change(tmp_path / changed)
        kill(core)
        with pytest.raises(EngineError, match=f"checkpoint has changed since the engine started, in the {changed}'s"):
            tokens(llm)


def test_adapters_outlive_their_files_their_slots_and_their_core(tmp_path, monkeypatch):
    monkeypatch.setattr(adapters, "MAX_IDLE_COPIES", 0)
    model, others = tiny_checkpoint("llama"), set(cores())
    named, given, twin = (
        Path(save_adapter(model, seed, tmp_path / name)) for seed, name in [(0, "a"), (1, "b"), (1, "c")]
    )
    llm, core = start_watched(model, lora_modules=[f"named={named}"], max_loras=1, skip_tokenizer_init=True, **SMALL)
    with llm:
        engine, store = llm._engine, Path(llm._engine._replicas.launcher.adapter_store)
        kept = [engine.prepare([5], GREEDY, lora_request=LoRARequest("x", 1, path)) for path in (given, twin)]
        asked = ["named", *(prepared.request.adapter for prepared in kept)]
        expected = [tokens(llm, adapter) for adapter in asked]
        assert expected[0] != expected[1] == expected[2]
        shutil.copytree(named, given, dirs_exist_ok=True)
        assert tokens(llm, LoRARequest("x", 1, given)) == expected[0]
        shutil.copytree(twin, named, dirs_exist_ok=True)
        shutil.rmtree(twin)
        assert [tokens(llm, adapter) for adapter in asked] == expected
        kill(core)
        assert [tokens(llm, adapter) for adapter in asked] == expected
        assert len(set(cores()) - others) == 1

        digest = asked[1].digest
        del kept, asked
        gc.collect()
        tokens(llm, LoRARequest("y", 1, given))
        assert not (store / digest).exists()
    assert not store.exists()


def test_the_copies_go_when_the_program_that_made_them_is_killed():
    program = """
import sys
from tercet.core.client.launchers import EngineConfig, LocalCores
cores = LocalCores(EngineConfig(model="none", enable_lora=True, num_remote_workers=1, worker_endpoint=sys.argv[1]))
print(cores.adapter_store, cores.processes[0].endpoint.removeprefix("ipc://"), flush=True)
sys.stdin.read()
"""
    command = [sys.executable, "-c", program, f"tcp://127.0.0.1:{free_port()}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as running:
        store, socket = map(Path, running.stdout.readline().split())
        wait_until(socket.exists)
        assert store.is_dir()
        running.kill()
    wait_until(lambda: not store.exists())
