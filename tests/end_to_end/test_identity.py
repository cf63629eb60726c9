"""Files that change under a running engine: it goes on with what it loaded, or says that the checkpoint changed."""

import json
import shutil

import pytest

from tercet import EngineError, SamplingParams
from tests.checkpoints import tiny_checkpoint
from tests.helpers import is_gone, start_watched, wait_until, workers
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
