"""Where a frontend's cores come from: its own children, cores that already run, or a Ray cluster."""

import contextlib
import importlib.util
import math
import os
import shutil
import subprocess
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence

import msgspec

from tercet.core.client.core_process import CoreProcess, stop
from tercet.core.config import EngineConfig
from tercet.core.protocol.controls import WeightVersion
from tercet.core.protocol.errors import CheckpointChangedError, EngineError
from tercet.core.transport.forks import would_wait
from tercet.core.transport.processes import private_folder, spawn
from tercet.core.transport.sockets import create_keys

RETURN_SECONDS = 60.0  # how long requests wait for one of the cores that others run
RAY_STOP_SECONDS = 20.0
CLOSE_CHECK_SECONDS = 0.1


class Launcher(ABC):
    """Its constructor returns at once, so that the caller's imports overlap with the cores' start."""

    size: int  # the replicas
    keys: str | None = None
    adapter_store: str | None = None  # a folder in which the workers look for copies of adapters
    weights: WeightVersion | None = None  # the last that its cores have loaded, with which a new one should start
    restarts = True  # whether it replaces a core that dies
    patience = math.inf  # the seconds that a request waits while no core can take it

    @property
    def fails_over(self) -> bool:
        """Whether a request whose core is lost may have another to go to."""
        return self.restarts or self.size > 1

    @abstractmethod
    def wait_ready(self) -> list[str]:
        """Block until the cores have started, and return their endpoints.

        Or raise `EngineError` with the cause.
        """

    @abstractmethod
    def recover(self, replica: int) -> str:
        """Where to look for a replica that is lost.

        It may block. `EngineError` says that it will not return.
        """

    @abstractmethod
    def close(self) -> None:
        """End the cores that it started. Any thread may call it."""


class RunningCores(Launcher):
    restarts = False
    patience = RETURN_SECONDS

    def __init__(self, endpoints: Sequence[str], keys: str | None = None) -> None:
        if not endpoints:
            raise ValueError("Give the endpoint of at least one core.")
        self.size = len(endpoints)
        self.keys = keys
        self._endpoints = list(endpoints)

    def wait_ready(self) -> list[str]:
        return self._endpoints

    def recover(self, replica: int) -> str:
        return self._endpoints[replica]

    def close(self) -> None:
        pass


class LocalCores(Launcher):
    def __init__(self, config: EngineConfig) -> None:
        self.size = config.data_parallel_size
        self._config = config
        self._environment = dict(os.environ)  # as it is now, with the hub's cache and the log's format
        self._lock = threading.Lock()
        self._closed = False
        if config.takes_adapters:
            self.adapter_store = private_folder()
        self._remove_store = weakref.finalize(self, _remove_folder, self.adapter_store, os.getpid())
        self.processes: list[CoreProcess] = []
        if not would_wait(self._environment):
            self._start()

    def _start(self) -> None:
        with self._lock:
            if self._closed:
                raise EngineError("The engine was shut down.")
            for replica in range(len(self.processes), self.size):
                self.processes.append(
                    CoreProcess(self._config, replica, self._environment, adapter_store=self.adapter_store)
                )

    def _wait_for_fork_server(self) -> None:
        """Without the lock, so that `close` need not wait too."""
        while not self._closed and would_wait(self._environment, CLOSE_CHECK_SECONDS):
            pass

    def wait_ready(self) -> list[str]:
        if not self.processes:
            self._wait_for_fork_server()
            self._start()
        for process in self.processes:
            process.wait_ready()
        return [process.endpoint for process in self.processes]

    def recover(self, replica: int) -> str:
        if (cause := self.processes[replica].close()) is not None:
            raise EngineError(cause)  # it has already restarted its workers in vain
        cause = "The engine's core has died."
        limit = self._config.max_worker_restarts
        provenance = self.processes[replica].provenance
        for _ in range(limit):
            self._wait_for_fork_server()
            with self._lock:
                if self._closed:
                    break
                if self.weights is not None:
                    provenance = provenance.with_weights(self.weights)
                process = CoreProcess(
                    self._config, replica, self._environment, adapter_store=self.adapter_store, provenance=provenance
                )
                self.processes[replica] = process
                process.close.atexit = False  # it would end before the older engine does, and look like a loss
            try:
                process.wait_ready()
                return process.endpoint
            except CheckpointChangedError:
                raise
            except EngineError as error:
                cause = str(error)
        raise EngineError(f"{cause} The engine gives up, as {limit} restarts in a row of its core failed.")

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process in self.processes:
            process.close()
        self._remove_store()


def _remove_folder(folder: str | None, owner: int) -> None:
    if folder is not None and os.getpid() == owner:  # and not a fork that exits
        shutil.rmtree(folder, ignore_errors=True)


class Placement(msgspec.Struct):
    """A line from `ray_driver`: where a replica now listens, or why it never will."""

    replica: int
    endpoint: str = ""
    failure: str = ""


class RayCores(Launcher):
    """Ray's driver runs in a child.

    It would take over this process's SIGTERM, and end it if Ray's head died.
    """

    def __init__(self, config: EngineConfig) -> None:
        if importlib.util.find_spec("ray") is None:
            raise EngineError("data_parallel_backend 'ray' needs Ray. Install it with: pip install 'tercet[ray]'")
        self.size = config.data_parallel_size
        self.patience = config.worker_join_timeout
        self._placements: dict[int, Placement] = {}
        self._news = threading.Condition()
        folder = private_folder()
        self.keys = f"{folder}/keys"
        create_keys(self.keys)
        ray = sys.modules.get("ray")  # a caller that is itself on a cluster stays on that one
        address = {}
        if ray is not None and ray.is_initialized():
            address["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
        arguments = msgspec.json.encode(config).decode(), folder
        process = spawn(
            "tercet.core.client.ray_driver", *arguments, env=address, stdout=subprocess.PIPE, start_new_session=True
        )
        self._stop = weakref.finalize(self, stop, process, folder, os.getpid(), RAY_STOP_SECONDS)
        threading.Thread(target=self._read, args=(process,), name="tercet-ray", daemon=True).start()

    def wait_ready(self) -> list[str]:
        with self._news:
            placed = self._placements.values()
            self._news.wait_for(lambda: len(placed) == self.size or any(each.failure for each in placed))
            for placement in placed:
                if placement.failure:
                    raise EngineError(placement.failure)
            return [self._placements[replica].endpoint for replica in range(self.size)]

    def recover(self, replica: int) -> str:
        placement = self._placements[replica]
        if placement.failure:
            raise EngineError(placement.failure)
        return placement.endpoint

    def close(self) -> None:
        self._stop()

    def _read(self, process: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(ValueError):  # it was closed
            for line in process.stdout or ():
                self._note(msgspec.json.decode(line, type=Placement))
        for replica in range(self.size):
            if replica not in self._placements or not self._placements[replica].failure:
                self._note(Placement(replica, failure="Ray's driver has ended, and its replicas with it."))

    def _note(self, placement: Placement) -> None:
        with self._news:
            self._placements[placement.replica] = placement
            self._news.notify_all()
