from pathlib import Path

import pytest

from tercet.core.config import EngineConfig
from tercet.frontend.batch.fingerprint import model_digest
from tercet.frontend.engine.handle import Engine
from tests.checkpoints import tiny_checkpoint
from tests.frontend.batch import test_resume
from tests.frontend.batch.test_resume import BATCH, A, B
from tests.frontend.command_line import read_records, write_lines
from tests.workers.loader.test_digests import flip

tercet = test_resume.tercet  # the command line, over a scripted core


def test_a_folder_of_sentence_transformers_that_generates_has_the_digest_of_its_model_alone(tmp_path):
    def digest(**options):
        return model_digest(EngineConfig(model=str(tmp_path), **options))

    (tmp_path / "config.json").write_text("{}")
    alone = digest()
    (tmp_path / "modules.json").write_text("[]")
    assert digest(convert="none") == alone
    assert len({alone, digest(), digest(convert="embed")}) == 3


@pytest.fixture
def folder(tercet):
    """A model's folder, and an output with one of its two rows."""
    Path("m/pool").mkdir(parents=True)
    Path("m/model.safetensors").write_bytes(bytes(1 << 20))
    Path("m/modules.json").write_text('[{"type": "sentence_transformers.Pooling", "path": "pool"}]')
    write_lines("in", A)
    assert tercet(*BATCH) == 0
    write_lines("in", A, B)
    return Path("m")


@pytest.mark.parametrize(
    "name",
    [
        *("chat_template.jinja", "additional_chat_templates/tool_use.jinja", "tokenizer.json", "tokenizer_config.json"),
        *("merges.txt", "spiece.model", "preprocessor_config.json", "model.safetensors.index.json", "pool/config.json"),
    ],
)
def test_every_file_that_is_read_counts(tercet, folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("edited")
    assert "its model's files" in tercet.refusal(*BATCH)


def test_every_byte_counts_but_no_other_file(tercet, folder):
    for name in ("README.md", "trainer_state.json", "optimizer.pt", "train.py"):
        (folder / name).write_text("edited")
    assert (tercet(*BATCH), tercet.ran()) == (0, "ab")
    flip(folder / "model.safetensors", 5000)  # between two samples
    assert "its model's files" in tercet.refusal(*BATCH)


def test_a_tokenizer_from_another_folder_counts(tercet, folder):
    Path("t").mkdir()
    assert tercet(*BATCH, "-o", "other", "--tokenizer", "t") == 0
    Path("t/tokenizer.json").write_text("edited")
    assert "its model's files" in tercet.refusal(*BATCH, "-o", "other", "--tokenizer", "t")


def test_files_that_change_while_the_model_loads_are_noticed(tercet, folder, monkeypatch):
    def start(config):
        (folder / "tokenizer.json").write_text("edited")
        return tercet.start(config)

    monkeypatch.setattr("tercet.frontend.cli.commands.start_engine", start)
    assert (tercet(*BATCH), read_records().keys()) == (1, {"a"})
    assert "changed while it loaded" in tercet.err


def test_a_run_goes_on_with_its_commit_when_the_branch_has_moved(tercet):
    def download(commit):
        Path("cache/models--m/snapshots", commit).mkdir(parents=True)
        Path("cache/models--m/snapshots", commit, "model.safetensors").touch()
        Path("cache/models--m/refs").mkdir(exist_ok=True)
        Path("cache/models--m/refs/main").write_text(commit)

    download("a" * 40)
    write_lines("in", A)
    assert tercet(*BATCH, "--download-dir", "cache") == 0
    download("b" * 40)
    write_lines("in", A, B)
    assert tercet(*BATCH, "--download-dir", "cache") == 0
    assert tercet(*BATCH, "--download-dir", "cache", "-o", "new") == 0
    assert [config.revision for config in tercet.started] == [None, "a" * 40, None]
    first, second, new = (read_records(name)[id_]["tercet"] for name, id_ in [("out", "a"), ("out", "b"), ("new", "a")])
    assert first["commit"] == second["commit"] != new["commit"] and first["fingerprint"] != new["fingerprint"]


def test_the_context_counts_for_the_results_that_it_ended(tercet):
    limit = tercet.engine.info.max_model_len
    write_lines("in", A)
    assert tercet(*BATCH) == 0
    assert tercet(*BATCH, "--max-model-len", limit + 1) == 0
    write_lines("in", A, {"custom_id": "long", "prompt": [7] * (limit - 1)})
    assert tercet(*BATCH) == 0
    assert f"'long', but its --max-model-len (it was {limit})" in tercet.refusal(*BATCH, "--max-model-len", limit + 1)
    write_lines("in", A, {"custom_id": "long", "prompt": [7] * (limit - 1)}, B)
    tercet.engine.info.max_model_len += 1  # as on a machine with more memory
    assert (tercet(*BATCH), read_records().keys()) == (1, {"a", "long"})


def test_the_context_counts_for_texts_that_may_be_cut_to_it(no_model):
    model = tiny_checkpoint("llama")
    command = "batch", model, *BATCH[2:], "--convert", "embed", "--max-model-len"
    with Engine.start(EngineConfig(model=model, convert="embed", max_model_len=16, device="cpu")) as no_model.engine:
        write_lines("in", {"input": "a"})
        assert no_model(*command, 16) == no_model(*command, 32) == 0
        write_lines("in", {"input": "a"}, {"input": "a", "truncate": True})
        assert no_model(*command, 16) == 0
    assert "'2', but its --max-model-len (it was 16) changed" in no_model.refusal(*command, 8)
