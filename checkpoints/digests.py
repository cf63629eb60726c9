"""Telling whether a model's files are the same: by a digest of every byte, and cheaply by what the system notes."""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tercet.core.transport.machine import usable_cpus

PIECE_BYTES = 64 << 20  # each is hashed by itself, so that threads can share one file
READ_BYTES = 1 << 20
SAMPLE_BYTES = 4096
MAX_THREADS = 16
DIGEST_LENGTH = 64
# A file system's clock ticks this slowly at worst. A younger file could change again and keep its times.
SETTLED_SECONDS = 2


class FileVersion(NamedTuple):
    """It changes with any write to a file, even one that restores the time of modification."""

    path: str
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def file_version(file: Path) -> FileVersion:
    found = file.stat()
    return FileVersion(str(file.resolve()), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class WatchedFiles:
    """Files that must stay as they are now."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._versions = {file: file_version(file) for file in files}

    def check(self) -> None:
        for file, version in self._versions.items():
            if not file.exists() or file_version(file) != version:
                raise OSError(f"The checkpoint has changed since it began to load: {file} is no longer the same.")


def content_digest(file: Path) -> str:
    """Of all of a file's bytes. A large file is read only once for each of its versions."""
    version = file_version(file)
    age = time.time() - version.changed_ns / 1e9
    if version.size <= PIECE_BYTES or age < SETTLED_SECONDS:
        return _hash_file(file, version.size)
    try:
        return _remembered_digest(file, version)
    except OSError:  # the cache may be read-only, or on a file system without locks
        return _hash_file(file, version.size)


def _remembered_digest(file: Path, version: FileVersion) -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(cache, "tercet", "digests")
    folder.mkdir(parents=True, exist_ok=True)
    name = hashlib.sha256(ascii(tuple(version)).encode()).hexdigest()
    with (folder / name).open("a+") as note:
        fcntl.flock(note, fcntl.LOCK_EX)  # of several workers, one reads the file and the others wait
        note.seek(0)
        digest = note.read()
        if len(digest) != DIGEST_LENGTH:
            digest = _hash_file(file, version.size)
            note.truncate(0)
            note.write(digest)
    return digest


def _hash_file(file: Path, size: int) -> str:
    """The SHA-256 of the SHA-256 of each piece. Batches' fingerprints depend on its exact value."""

    def hash_piece(start: int) -> bytes:
        digest = hashlib.sha256()
        with file.open("rb") as source:
            source.seek(start)
            for _ in range(PIECE_BYTES // READ_BYTES):
                digest.update(source.read(READ_BYTES))
        return digest.digest()

    with ThreadPoolExecutor(min(usable_cpus(), MAX_THREADS)) as threads:
        pieces = threads.map(hash_piece, range(0, size, PIECE_BYTES))
        return hashlib.sha256(b"".join(pieces)).hexdigest()


def sampled_digest(file: Path, samples: int) -> str:
    """Of a file's size, and of so many evenly spaced pieces of it. Batches' fingerprints depend on its exact value."""
    size = file.stat().st_size
    digest = hashlib.sha256(b"%d" % size)
    with file.open("rb") as source:
        for offset in range(0, size, max(SAMPLE_BYTES, size // samples)):
            source.seek(offset)
            digest.update(source.read(SAMPLE_BYTES))
    return digest.hexdigest()
