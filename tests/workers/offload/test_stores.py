"""The stores by themselves: their limits, and files that are not what the store wrote."""

import os
import random
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tercet.workers.offload.folder import FolderStore
from tercet.workers.offload.stores import MemoryStore

SIZE = 8000  # with its checksum, a file of two pages
IDENTITY = bytes(32)


def contents(key):
    return np.frombuffer(random.Random(key).randbytes(SIZE), np.uint8)


def holds(store, key):
    into = np.zeros(SIZE, np.uint8)
    found = store.read(key, into)
    assert not found or (into == contents(key)).all()
    return found


def filled(folder, *keys, capacity=1 << 20, identity=IDENTITY):
    store = FolderStore(folder, capacity, identity)
    for key in keys:
        assert store.write(key, contents(key))
    return store


def disk_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.kv"))


@pytest.mark.parametrize("kind", ["memory", "folder"])
def test_the_least_recently_used_make_room(kind, tmp_path):
    capacity = 10 * 8192
    store = MemoryStore(capacity) if kind == "memory" else FolderStore(tmp_path, capacity, IDENTITY)
    keys = [bytes([number]) for number in range(40)]
    for key in keys:
        assert not store.refresh(key, SIZE)
        assert store.write(key, contents(key)) and store.refresh(keys[0], SIZE)
        assert sum(store.has(each, SIZE) for each in keys) <= 10
    kept = [key for key in keys if holds(store, key)]
    assert len(kept) >= 9 and kept == [keys[0], *keys[1 - len(kept) :]]
    assert not store.write(b"large", np.zeros(capacity + 1, np.uint8)) and holds(store, keys[0])
    store.clear()
    assert not any(holds(store, key) for key in keys)


def test_engines_share_one_limit_and_delete_only_what_is_theirs(tmp_path):
    capacity = 20 * 8192
    stores = [FolderStore(tmp_path, capacity, bytes([number] * 32)) for number in range(3)]
    strangers = [tmp_path / "notes.kv", stores[0].folder / "notes.kv.txt"]
    for file in strangers:
        file.write_text("mine")

    def write_many(store):
        for number in range(60):
            store.write(bytes([number]), contents(bytes([number])))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(write_many, stores))
    assert capacity * 0.8 < disk_bytes(tmp_path) <= capacity
    for store in stores:
        store.write(b"key", contents(b"key"))
    stores[0].clear()
    assert [holds(store, b"key") for store in stores] == [False, True, True]
    assert all(file.read_text() == "mine" for file in strangers)


def test_files_are_private_whatever_the_umask(tmp_path):
    umask = os.umask(0)
    try:
        store = filled(tmp_path, b"key")
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(file.stat().st_mode) for file in store.folder.iterdir()} == {0o600}
    store.folder.chmod(0o777)
    assert stat.S_IMODE(filled(tmp_path).folder.stat().st_mode) == 0o700


def test_another_users_folder_is_refused_and_their_files_are_misses(tmp_path, monkeypatch):
    store = filled(tmp_path, b"key")
    other = os.getuid() + 1
    (tmp_path / f"tercet-kv-{other}").mkdir()
    monkeypatch.setattr(os, "getuid", lambda: other)
    assert not store.has(b"key", SIZE) and not holds(store, b"key")
    with pytest.raises(PermissionError, match="belongs to another user"):
        filled(tmp_path)


def test_any_damage_is_a_miss_and_is_mended_by_the_next_write(tmp_path):
    store = filled(tmp_path, b"key")
    file = Path(store._path(b"key"))
    whole, rng = file.read_bytes(), random.Random(0)
    for _ in range(600):
        at, length = rng.choice([rng.randrange(20), rng.randrange(len(whole))]), rng.choice([1, 16, 4096])
        damaged = rng.choice(
            [
                whole[:at],
                whole + rng.randbytes(length),
                whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :],
                (whole[:at] + bytes(length) + whole[at + length :])[: len(whole)],
                (whole[:at] + whole[at + length :] + whole[at : at + length]),
                rng.randbytes(len(whole)),
            ]
        )
        file.write_bytes(damaged)
        assert holds(store, b"key") == (damaged == whole) == store.refresh(b"key", SIZE)
        assert store.write(b"key", contents(b"key")) and holds(store, b"key")


FOREIGN = {
    "another key's": lambda file, other: shutil.copy(other, file),
    "a link to a copy": lambda file, other: file.symlink_to(file.with_name("copy")),
    "a pipe": lambda file, other: os.mkfifo(file),
    "a folder": lambda file, other: file.mkdir(),
    "open to all": lambda file, other: shutil.copy(file.with_name("copy"), file).chmod(0o666),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_file_is_a_miss(kind, tmp_path):
    store = filled(tmp_path, b"key", b"other")
    file = Path(store._path(b"key"))
    file.rename(file.with_name("copy"))
    FOREIGN[kind](file, store._path(b"other"))
    descriptors = len(os.listdir("/dev/fd"))
    assert not holds(store, b"key") and not store.has(b"key", SIZE)
    assert len(os.listdir("/dev/fd")) == descriptors


def test_another_identitys_file_is_a_miss_even_under_the_right_name(tmp_path):
    theirs, ours = filled(tmp_path, b"key", identity=bytes(31) + b"1"), filled(tmp_path)
    assert not ours.has(b"key", SIZE)
    os.rename(theirs._path(b"key"), ours._path(b"key"))
    assert not holds(ours, b"key")


@pytest.mark.parametrize("ledger", [b"", b"-5", b"\xff" * 40, b"9" * 20])
def test_what_a_killed_writer_or_a_cleaner_leaves_does_no_harm(ledger, tmp_path):
    store = filled(tmp_path, b"a", b"b", capacity=3 * 8192)
    (store.folder / "ledger").write_bytes(ledger)
    (store.folder / "unfinished").write_bytes(bytes(100))
    for key in (b"c", b"d"):
        store.write(key, contents(key))
    assert holds(store, b"d") and disk_bytes(tmp_path) <= 3 * 8192 and not (store.folder / "unfinished").exists()
    shutil.rmtree(store.folder)
    assert not holds(store, b"d") and store.write(b"d", contents(b"d")) and holds(store, b"d")
