"""Starting a core, with its workers, as a child of this process."""

import contextlib
import os
import shutil
import signal
import subprocess
import weakref

import msgspec

from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import CheckpointChangedError, EngineError
from tercet.core.protocol.lifecycle import GAVE_UP, CoreArguments, CoreReport
from tercet.core.protocol.provenance import Provenance
from tercet.core.transport.forks import Child, start_child
from tercet.core.transport.processes import STOP_WORD, private_folder


class CoreProcess:
    """The constructor does not wait for the model, so that the caller's imports overlap with the workers'.

    The core ends when this object is closed or collected, or when this process ends in any way.
    `close` returns the cause if the core had given up by itself.
    """

    def __init__(
        self,
        config: EngineConfig,
        replica: int = 0,
        env: dict[str, str] | None = None,
        *,
        adapter_store: str | None = None,
        provenance: Provenance | None = None,
    ) -> None:
        """`replica` says which of `data_parallel_size` copies this is, and so which devices it
        takes.

        A core that replaces another is given that one's `adapter_store` and `provenance`.
        """
        folder = private_folder()
        self.endpoint = f"ipc://{folder}/clients"
        self.provenance = provenance or Provenance()
        arguments = CoreArguments(config, folder, replica, adapter_store, self.provenance)
        described = msgspec.json.encode(arguments).decode()
        self._process = start_child("tercet.core", described, env=env, reports=True, forks_too=True)
        self.pid = self._process.pid
        self.close = weakref.finalize(self, stop, self._process, folder, os.getpid())

    def wait_ready(self) -> None:
        """Block until the model is loaded.

        Otherwise close, and raise `EngineError` with the cause.
        """
        try:
            report = self._next_report()
            if report.checkpoint_changed:
                raise CheckpointChangedError(report.cause)
            if report.provenance is None:
                raise EngineError(report.cause)
            self.provenance = report.provenance
        except BaseException:
            self.close()
            raise

    def wait(self) -> str:
        """Once it is ready: block until the core fails, and return the cause."""
        return self._next_report().cause

    def _next_report(self) -> CoreReport:
        assert self._process.stdout is not None
        try:
            line = self._process.stdout.readline()
        except ValueError:  # another thread has closed it
            line = b""
        if not line:
            return CoreReport(cause="The engine's core process has died.")
        return msgspec.json.decode(line, type=CoreReport)


def stop(process: Child, folder: str, owner: int, seconds: float = 3) -> str | None:
    """End a child and its children. Returns the cause, if it is a core that had given up."""
    if os.getpid() != owner:  # a fork of the owner is exiting
        return None
    assert process.stdin is not None and process.stdout is not None
    with contextlib.suppress(BrokenPipeError), process.stdin:
        process.stdin.write(STOP_WORD)  # closing it would not do while a fork holds it open
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout=seconds)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)  # whatever is left of the core and its workers
    process.wait()
    shutil.rmtree(folder, ignore_errors=True)
    with process.stdout:
        if process.returncode == GAVE_UP and (last_words := process.stdout.readline()):
            return msgspec.json.decode(last_words, type=CoreReport).cause
    return None
