"""Models on the hub and on its mirrors, through the hub's own library."""

import contextlib
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tercet.checkpoints import files
from tercet.checkpoints.gguf.locate import find_gguf
from tercet.checkpoints.model_config import transformers_config
from tercet.checkpoints.remote import downloaded
from tercet.checkpoints.tokenizer import open_tokenizer
from tercet.core.config import EngineConfig
from tercet.workers.loader.checkpoint import open_checkpoint
from tercet.workers.process.startup import start_runner
from tests.checkpoints import CHAT_TEMPLATE, tiny_checkpoint
from tests.gguf_files import LLAMA, QWEN2, QWEN3, convert
from tests.workers.loader.test_loader import UP, save_shards, take_tensors
from tests.workers.model_driver import assert_close, causal_logits, load, run

MODEL = "some/model"


@pytest.fixture
def copy(tmp_path):
    return lambda name, family="llama": Path(shutil.copytree(tiny_checkpoint(family), tmp_path / name))


def started():
    return start_runner(EngineConfig(model=MODEL, device="cpu", num_kv_blocks=40, max_num_seqs=1))[1]


@pytest.mark.parametrize(("status", "lists_files"), [(404, True), (403, True), (404, False)])
def test_a_sharded_model_loads_through_a_mirror_and_then_offline(hub, copy, status, lists_files):
    hub.files, hub.is_mirror, hub.missing_status = copy("hub"), True, status
    hub.routes = hub.routes if lists_files else {"file"}
    save_shards(take_tensors(hub.files), hub.files, "model.safetensors", save_file)
    (hub.files / "generation_config.json").unlink()
    assert_close(run(*load(MODEL)), causal_logits(tiny_checkpoint("llama")))
    online = started()
    hub.go_offline()
    assert started().model_digest == online.model_digest


@pytest.mark.parametrize("name", ["model.safetensors", "generation_config.json"])
def test_a_listed_file_that_a_mirror_does_not_give_is_not_taken_for_absent(hub, name):
    hub.is_mirror, hub.failing = True, {name}
    with pytest.raises(OSError, match=f"{name} could not be fetched"):
        started()


@pytest.mark.parametrize("keeps_history", [True, False])
@pytest.mark.parametrize("family", ["llama", "helium"])
def test_a_cached_model_keeps_to_its_commit_when_the_repository_changes(hub, copy, family, keeps_history):
    hub.files, newer = copy("old", family), copy("new", "qwen2")
    for folder in (hub.files, newer):
        (folder / "example.py").touch()  # which might be a tokenizer's code, so the hub is asked about it
    (newer / "chat_template.jinja").write_text("newer")
    first = started()
    assert first.revision == hub.commit
    hub.push(newer)
    if not keeps_history:
        hub.earlier.clear()
    for _ in ("online", "offline"):
        files._listings.clear()  # as in a new process
        assert open_tokenizer(MODEL, None, False).chat_template == CHAT_TEMPLATE
        assert transformers_config(MODEL, None, {}).model_type == family
        assert started() == first
        hub.go_offline()


def test_a_push_during_the_first_download_changes_nothing(hub, copy):
    checkpoint, newer = open_checkpoint(EngineConfig(model=MODEL)), copy("new", "qwen2")
    (newer / "chat_template.jinja").write_text("newer")
    hub.push(newer)
    assert open_tokenizer(MODEL, None, False).chat_template == CHAT_TEMPLATE
    assert checkpoint.digest() == open_checkpoint(EngineConfig(model=tiny_checkpoint("llama"))).digest()


def test_a_part_of_a_commit_that_the_hub_has_lost_says_what_to_do(hub, copy):
    open_checkpoint(EngineConfig(model=MODEL))
    hub.push(copy("new"))
    hub.earlier.clear()
    with pytest.raises(OSError, match="hf download some/model"):
        load(MODEL)


def test_a_quantisation_that_was_added_later_leaves_the_cached_one_usable(hub, tmp_path):
    for folder, names in {"old": [LLAMA], "new": [LLAMA, QWEN3]}.items():
        (tmp_path / folder).mkdir()
        for name in names:
            shutil.copy(name, tmp_path / folder)
    hub.files = tmp_path / "old"
    first = [*map(downloaded, find_gguf(MODEL, None))]
    hub.push(tmp_path / "new")
    second = [*map(downloaded, find_gguf(f"{MODEL}:mixed", None))]
    hub.go_offline()
    assert [find_gguf(MODEL + tag, None) for tag in ("", ":Q4_K_M", ":mixed")] == [first, first, second]


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"general.architecture": "bloom"}, {}, "some/model/m.gguf has the architecture 'bloom'"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "unknown pre-tokenizer"),
        ({}, {"hf_overrides": {"intermediate_size": 2**31 - 1}}, "The weights need"),
        ({}, {"max_model_len": 10_000}, "max_model_len"),
    ],
)
def test_a_gguf_file_is_refused_by_its_header(hub, tmp_path, keys, options, message):
    hub.files = tmp_path / "hub"
    hub.files.mkdir()
    convert(hub.files / "m.gguf", keys=keys | {"general.description": "a long header " * 9000})
    with pytest.raises(ValueError, match=message):
        load(MODEL, **options)
    with contextlib.suppress(ValueError):  # the frontend does this meanwhile
        open_tokenizer(MODEL, None, False)
    assert not hub.asked


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("file", [LLAMA, QWEN2], ids=["rope_freqs", "shards"])
def test_a_gguf_file_on_the_hub_is_the_one_on_disk(hub, tmp_path, file, has_ranges):
    hub.files, hub.has_ranges = tmp_path / "hub", has_ranges
    hub.files.mkdir()
    for shard in find_gguf(str(file), None):
        shutil.copy(shard, hub.files)
    assert_close(run(*load(MODEL)), run(*load(file)), 0)


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("tensor", [None, torch.zeros(3, 64), torch.zeros(160, 64, dtype=torch.int8)])
def test_a_faulty_tensor_is_refused_by_the_header_of_its_file(hub, copy, tensor, is_sharded):
    hub.files = copy("hub")
    tensors = {name: x for name, x in (take_tensors(hub.files) | {UP: tensor}).items() if x is not None}
    if is_sharded:
        save_shards(tensors, hub.files, "model.safetensors", save_file)
    else:
        save_file(tensors, hub.files / "model.safetensors")
    with pytest.raises(ValueError, match=UP):
        load(MODEL)
    assert not any(name.endswith(".safetensors") for name in hub.asked)


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "qwen3_next", "t5", "marian", "whisper", "idefics3"])
def test_the_headers_of_a_sound_checkpoint_pass(hub, family):
    hub.files = Path(tiny_checkpoint(family))
    assert load(MODEL)[0].digest == load(hub.files)[0].digest


def test_a_model_without_a_tokenizer_is_refused_before_its_download(hub, copy):
    hub.files = copy("hub")
    for file in hub.files.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ValueError, match="tokenizer of some/model cannot be loaded"):
        started()
    assert "model.safetensors" not in hub.asked
