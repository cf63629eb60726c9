"""The store on disk, which engines share across restarts and replicas.

An entry is one file: a checksum of its file's name and its bytes, and then those bytes. Nothing in a
file is parsed, as the reader knows the size to expect. Nothing is synced either, since a file that a
power cut has torn fails its checksum.

Readers take no lock. A writer holds the lock of the ledger, a file with the bytes that the entries
take. It counts an entry before it writes it, so a writer that is killed leaves the count too high
and never too low. When the count reaches the limit, the folder is measured anew.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from tercet.workers.transfer import Array

CHECKSUM_BYTES = 16
PAGE_BYTES = 4096  # a file takes whole pages of the disk
KEPT_SHARE = 0.9  # of the limit, after making room. The rest spares the next writes a listing of the folder.
ENTRY_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}\.kv")
LEDGER = "ledger"
LEDGER_DIGITS = 20
UNFINISHED = "unfinished"  # there is one writer at a time, so one name serves, and a killed writer's file is replaced


class FolderStore:
    def __init__(self, parent: Path, capacity: int, identity: bytes) -> None:
        """`identity` is a digest of all that the entries depend on besides their keys.

        `capacity` is in bytes, for the entries of all identities together.
        """
        self.folder = parent / f"tercet-kv-{os.getuid()}"
        self._capacity = capacity
        self.switch(identity)
        self._is_measured = False
        self._make_folder()

    def switch(self, identity: bytes) -> None:
        """The earlier entries may serve other engines, and make room in their turn."""
        self._identity = identity
        self._prefix = identity.hex()[:16]

    def has(self, key: bytes, size: int) -> bool:
        try:
            return _is_entry(os.lstat(self._path(key)), size)
        except OSError:
            return False

    def refresh(self, key: bytes, size: int) -> bool:
        if not self.has(key, size):
            return False
        with contextlib.suppress(OSError):  # the folder may be read-only
            _mark_used(self._path(key))
        return True

    def read(self, key: bytes, into: Array) -> bool:
        path = self._path(key)
        checksum = bytearray(CHECKSUM_BYTES)
        try:
            with open(path, "rb", opener=_open_privately) as file:
                if not _is_entry(os.fstat(file.fileno()), into.nbytes):
                    return False
                length = file.readinto(checksum) + file.readinto(into.data)
            if length == CHECKSUM_BYTES + into.nbytes and checksum == _checksum(path, into):
                return True
            os.unlink(path)  # or it would look whole, and never be written again
        except OSError:
            pass
        return False

    def write(self, key: bytes, data: Array) -> bool:
        size = _disk_bytes(CHECKSUM_BYTES + data.nbytes)
        if size > self._capacity:
            return False
        path = self._path(key)
        checksum = _checksum(path, data)
        unfinished = self.folder / UNFINISHED
        with self._locked_ledger() as ledger:
            unfinished.unlink(missing_ok=True)
            self._reserve(ledger, size)
            try:
                with open(unfinished, "xb", opener=_open_privately) as file:
                    file.write(checksum)
                    file.write(data.data)
                _mark_used(str(unfinished))
                os.replace(unfinished, path)
            except OSError:
                unfinished.unlink(missing_ok=True)
                raise
        return True

    def clear(self) -> None:
        """Delete the entries of this identity."""
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(self.folder):
                if name.startswith(self._prefix) and ENTRY_NAME.fullmatch(name):
                    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                        os.unlink(self.folder / name)

    def _path(self, key: bytes) -> str:
        return f"{self.folder}/{self._prefix}-{hashlib.sha256(self._identity + key).hexdigest()}.kv"

    def _make_folder(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = os.lstat(self.folder)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
            raise PermissionError(f"{self.folder} is a link, or belongs to another user")
        if found.st_mode & 0o077:  # as after a copy
            self.folder.chmod(0o700)

    @contextlib.contextmanager
    def _locked_ledger(self) -> Iterator[int]:
        self._make_folder()  # deleting it is a way to empty the cache
        ledger = _open_privately(str(self.folder / LEDGER), os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            os.close(ledger)

    def _reserve(self, ledger: int, size: int) -> None:
        noted = os.pread(ledger, LEDGER_DIGITS, 0)
        if self._is_measured and noted.isdigit() and int(noted) + size <= self._capacity:
            used = int(noted)
        else:
            used = self._make_room(size)
            self._is_measured = True
        os.pwrite(ledger, b"%0*d" % (LEDGER_DIGITS, used + size), 0)

    def _make_room(self, size: int) -> int:
        """Delete the least recently used entries if the folder is nearly full. Returns the bytes of the rest."""
        entries = []
        for name in filter(ENTRY_NAME.fullmatch, os.listdir(self.folder)):
            with contextlib.suppress(FileNotFoundError):
                found = os.lstat(self.folder / name)
                if not stat.S_ISDIR(found.st_mode):
                    entries.append((found.st_mtime_ns, name, _disk_bytes(found.st_size)))
        used = sum(taken for _, _, taken in entries)
        most = min(self._capacity * KEPT_SHARE, self._capacity - size)
        for _, name, taken in sorted(entries):
            if used <= most:
                break
            (self.folder / name).unlink(missing_ok=True)
            used -= taken
        return used


def _open_privately(path: str, flags: int) -> int:
    """A link could lead anywhere, and opening a pipe would block for ever."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _is_entry(found: os.stat_result, size: int) -> bool:
    """A checksum finds accidents, but anyone can compute one. So only the owner may have written the file."""
    is_private = found.st_uid == os.getuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(found.st_mode) and is_private and found.st_size == CHECKSUM_BYTES + size


def _checksum(path: str, data: Array) -> bytes:
    hasher = xxhash.xxh3_128(os.path.basename(path).encode())
    hasher.update(data.data)
    return hasher.digest()


def _mark_used(path: str) -> None:
    now = time.time_ns()  # the file system's own clock ticks too slowly to keep the order of a prompt's blocks
    os.utime(path, ns=(now, now))


def _disk_bytes(size: int) -> int:
    return size + -size % PAGE_BYTES
