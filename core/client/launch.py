"""Starting a core, with its workers, as a child of this process."""

import contextlib
import os
import shutil
import signal
import subprocess
import weakref

import msgspec

from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import EngineError
from tercet.core.transport.processes import private_folder, spawn

GAVE_UP = 3  # the exit status of a core that ended because its workers cannot run


class CoreProcess:
    """The constructor returns at once, so that the caller's imports overlap with the workers'.

    The core ends when this object is closed or collected, or when this process ends in any way.
    `close` returns the cause if the core had given up by itself.
    """

    def __init__(self, config: EngineConfig, replica: int = 0, env: dict[str, str] | None = None) -> None:
        """`replica` says which of `data_parallel_size` copies this is, and so which devices it takes."""
        folder = private_folder()
        self.endpoint = f"ipc://{folder}/clients"
        arguments = msgspec.json.encode(config).decode(), folder, str(replica)
        # In a session of its own, Ctrl-C reaches only the caller, which decides what to stop.
        self._process = spawn("tercet.core", *arguments, env=env, stdout=subprocess.PIPE, start_new_session=True)
        self.pid = self._process.pid
        self.close = weakref.finalize(self, stop, self._process, folder, os.getpid())

    def wait_ready(self) -> None:
        """Block until the model is loaded. Otherwise close, and raise `EngineError` with the cause."""
        try:
            if (failure := self._report()) is not None:
                raise EngineError(failure)
        except BaseException:
            self.close()
            raise

    def wait(self) -> str:
        """Once it is ready: block until the core fails, and return the cause."""
        return self._report() or ""

    def _report(self) -> str | None:
        assert self._process.stdout is not None
        try:
            line = self._process.stdout.readline()
        except ValueError:  # another thread has closed it
            line = b""
        cause: str | None = msgspec.json.decode(line) if line else "The engine's core process has died."
        return cause


def stop(process: subprocess.Popen[bytes], folder: str, owner: int, seconds: float = 3) -> str | None:
    if os.getpid() != owner:  # a fork of the owner is exiting
        return None
    assert process.stdin is not None and process.stdout is not None
    with contextlib.suppress(BrokenPipeError), process.stdin:
        process.stdin.write(b"stop")  # closing it would not do while a fork holds it open
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout=seconds)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)  # whatever is left of the core and its workers
    process.wait()
    with process.stdout:
        last_words = process.stdout.readline() if process.returncode == GAVE_UP else b""
    shutil.rmtree(folder, ignore_errors=True)
    cause: str | None = msgspec.json.decode(last_words or b"null")
    return cause
