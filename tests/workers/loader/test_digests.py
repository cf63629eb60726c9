"""Telling a model's files apart, and needing them no more once they are loaded."""

import os
import shutil

import pytest

from tercet.checkpoints import digests, files
from tercet.core.config import EngineConfig
from tercet.workers.layers import Builder
from tercet.workers.loader.checkpoint import open_checkpoint
from tests.checkpoints import tiny_checkpoint
from tests.pooling_checkpoints import CHECKPOINTS as POOLING
from tests.workers.model_driver import assert_close, load, run


def flip(file, offset):
    """One bit, in place, and with the file's size and time as they were."""
    before = os.stat(file)
    with open(file, "r+b") as stream:
        stream.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        byte = stream.read(1)[0]
        stream.seek(-1, os.SEEK_CUR)
        stream.write(bytes([byte ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("can_remember", [True, False])
def test_any_bit_changes_the_digest_and_a_large_file_is_read_once(tmp_path, monkeypatch, can_remember):
    (file := tmp_path / "weights").write_bytes(bytes(10_000))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache" if can_remember else file))
    for name, value in {"PIECE_BYTES": 4096, "READ_BYTES": 1024, "SETTLED_SECONDS": -1}.items():
        monkeypatch.setattr(digests, name, value)
    reads, hash_file = [], digests._hash_file
    monkeypatch.setattr(digests, "_hash_file", lambda *arguments: reads.append(1) or hash_file(*arguments))
    seen = {digests.content_digest(file), digests.content_digest(file)}
    assert (len(seen), len(reads)) == (1, 1 if can_remember else 2)
    for offset in (0, 4095, 4096, 9999):
        version = digests.file_version(file)
        flip(file, offset)
        while digests.file_version(file) == version:  # the clock has not ticked, as `SETTLED_SECONDS` allows for
            file.chmod(0o644)
        seen.add(digests.content_digest(file))
    assert len(seen) == 5


def test_the_layers_and_the_pooling_of_an_embedder_are_in_its_digest(tmp_path):
    folder = shutil.copytree(POOLING["every module"](), tmp_path / "model")

    def digest():
        return open_checkpoint(EngineConfig(model=str(folder))).digest()

    seen = {digest()}
    flip(next(folder.glob("*_Dense/*.safetensors")), -1)
    seen.add(digest())
    next(folder.glob("*_Pooling/config.json")).write_text('{"pooling_mode": "lasttoken"}')
    assert len(seen | {digest()}) == 3


def test_a_file_that_is_replaced_while_it_loads_is_refused(tmp_path, monkeypatch):
    folder, keep = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "model"), Builder.keep

    def keep_and_replace(build, *arguments):
        if not build.dry_run:
            shutil.copy(folder / "model.safetensors", folder / "new").replace(folder / "model.safetensors")
        return keep(build, *arguments)

    monkeypatch.setattr(Builder, "keep", keep_and_replace)
    with pytest.raises(OSError, match=r"checkpoint has changed since it began to load: .*model\.safetensors"):
        load(str(folder))


@pytest.mark.parametrize("family", ["llama", "helium"])
def test_a_loaded_model_is_the_same_when_its_file_is_overwritten_in_place(tmp_path, family):
    folder = shutil.copytree(tiny_checkpoint(family), tmp_path / "model")
    model, ops = load(str(folder))
    before = run(model, ops)
    (folder / "model.safetensors").write_bytes(bytes((folder / "model.safetensors").stat().st_size))
    assert_close(run(model, ops), before)


def test_a_process_keeps_to_a_commit_when_the_cache_moves_on(hub, tmp_path, monkeypatch):
    def commit():
        return open_checkpoint(EngineConfig(model="some/model")).commit

    files.keep_commits(kept := {})
    first = commit()
    assert kept == {"some/model@main": first}
    hub.push(shutil.copytree(tiny_checkpoint("qwen2"), tmp_path / "new"))
    files._reference("some/model", None).write_text(hub.commit)  # as `hf download` does
    files.keep_commits(dict(kept))
    assert commit() == first
    files.keep_commits({})
    assert commit() == hub.commit != first
