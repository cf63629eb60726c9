"""How one of the engine's processes starts another, where they meet, and how a child ends with its parent."""

import contextlib
import os
import select
import signal
import stat
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import Any

from tercet.core.protocol.errors import EngineError

MAX_TEMP_PATH_BYTES = 64  # a socket's whole path has at most 103 bytes on macOS, and 107 on Linux
PARENT_CHECK_SECONDS = 0.5
STOP_WORD = b"stop"
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Or glibc would hand each step's logits back to the system, and fault them in again for the next.
ALLOCATOR_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


def child_environment(env: Mapping[str, str] | None = None) -> dict[str, str]:
    # The child imports what this process can, logits processors included.
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return {**os.environ, **(env or {}), "PYTHONPATH": path}


def spawn(
    module: str, *arguments: str, env: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Start `python -m module`.

    Its standard input is a lifeline: a pipe that closes when this process ends.
    """
    command = [sys.executable, "-P", "-m", module, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=child_environment(env), **options)


def when_parent_ends(action: Callable[[], object]) -> None:
    """Run `action` on another thread once the parent has ended, or has closed the lifeline or
    written to it.

    From now on only the parent decides when this process ends. systemd and Slurm signal all of a
    service's processes at once, and the parent needs its children while it finishes the open
    requests.
    """
    for number in ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    parent = os.getppid()

    def watch() -> None:
        # A fork of the parent keeps the pipe open, but this process still gets a new parent.
        while os.getppid() == parent and not select.select([0], [], [], PARENT_CHECK_SECONDS)[0]:
            pass
        action()

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def was_told_to_stop() -> bool:
    """After `when_parent_ends` has acted: whether the parent wrote to the lifeline, and so has not died."""
    readable, _, _ = select.select([0], [], [], 0)
    return bool(readable) and os.read(0, len(STOP_WORD)) == STOP_WORD


def private_folder(earlier: str | None = None) -> str:
    """A folder for sockets that only this user can enter, so that pickles may travel through them.

    An `earlier` one is used again. If a cleaner of temporary files has removed it, it is made anew,
    unless something else has taken its name.
    """
    if earlier is not None:
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileExistsError):
                os.mkdir(earlier, 0o700)
            found = os.lstat(earlier)
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077:
                return earlier
    for place in (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"):
        if len(os.fsencode(place)) <= MAX_TEMP_PATH_BYTES:
            with contextlib.suppress(OSError):
                return tempfile.mkdtemp(prefix="tercet-", dir=place)
    raise EngineError(
        f"There is no place for the engine's sockets. Set TMPDIR to a writable folder whose path has at most "
        f"{MAX_TEMP_PATH_BYTES} bytes."
    )


def refuse_fork(owner: int) -> None:
    """Raise unless this is the process `owner`.

    A fork has the engine's objects, but not the threads behind them.
    """
    if os.getpid() != owner:
        raise EngineError(
            "This engine belongs to the process that this one was forked from. Start the engine with a zmq endpoint "
            "and use LLM.connect in each child, or use threads, which may share an engine."
        )
