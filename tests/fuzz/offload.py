"""An offloaded entry is read back exactly or is a miss, whatever has happened to its folder."""

import contextlib
import os
import random
import shutil
from pathlib import Path

import numpy as np

from tercet.workers.offload.folder import LEDGER, UNFINISHED, FolderStore
from tests.fuzz.mutations import INTEGERS, damaged, overwritten

KEYS = [b"a", b"b", b"c"]
IDENTITIES = [bytes(32), bytes(31) + b"1", b"1" * 32]  # the first two give their files' names one prefix
SIZES = [1, 16, 4080, 4081, 9000]


def contents(identity, key, size):
    return np.frombuffer(random.Random(identity + key).randbytes(size), np.uint8)


def remove(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def harm(rng, path, other):
    """Put something else in a file's place. `other` is a file that the store wrote for another purpose."""
    data, stale = (
        file.read_bytes() if file.is_file() and file.stat().st_size < 1 << 20 else b"" for file in (path, other)
    )
    remove(path)
    match rng.randrange(12):
        case 0:
            os.mkfifo(path)
        case 1:
            path.mkdir()
        case 2:
            path.symlink_to(rng.choice([other, path, path.parent]))
        case 3:
            path.write_bytes(data)
            os.truncate(path, 8 << 30)
        case 4:
            path.write_bytes(b"%020d" % rng.choice(INTEGERS))
        case 5 | 6:
            path.write_bytes(rng.choice([stale, data[:16] + stale[16:], stale[:16] + data[16:]]))
        case 7:
            pass
        case _:
            path.write_bytes(rng.choice([damaged, overwritten])(rng, data))


def is_hit(store, identity, key, size):
    into = np.zeros(size, np.uint8)
    is_listed, is_read = store.has(key, size), store.read(key, into)
    assert is_listed or not is_read
    assert not is_read or np.array_equal(into, contents(identity, key, size)), "a hit gave other bytes"
    assert is_read or not store.refresh(key, size), "a bad entry would never be written again"
    return is_read


def attempt(rng, folder):
    size = rng.choice(SIZES)
    stores = {identity: FolderStore(folder, 1 << 20, identity) for identity in IDENTITIES}
    entries = {Path(store._path(key)): (store, identity, key) for identity, store in stores.items() for key in KEYS}
    for store, identity, key in entries.values():
        store.write(key, contents(identity, key, size))
    files = [*entries, store.folder / LEDGER, store.folder / UNFINISHED]
    harmed = rng.sample(files, rng.randint(1, 3))
    for path in harmed:
        harm(rng, path, rng.choice([file for file in files if file != path]))
    misses = [path for path, entry in entries.items() if not is_hit(*entry, size)]
    assert set(misses) <= set(harmed), "the damage cost another entry"

    for path in misses:
        store, identity, key = entries[path]
        is_blocked = not (store.folder / LEDGER).is_file() or (store.folder / LEDGER).is_symlink()
        is_blocked |= any(file.is_dir() for file in (path, store.folder / UNFINISHED))
        with contextlib.suppress(*([OSError] if is_blocked else [])):  # which the saver reports
            assert store.write(key, contents(identity, key, size))
            assert is_hit(store, identity, key, size), "a write did not mend the entry"
    store.clear()
    assert not any(is_hit(store, identity, key, size) for key in KEYS)
    return "missed" if misses else "found"
