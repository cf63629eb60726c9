"""Pausing, sleeping and new weights, for all of a frontend's cores together.

The frontend notes what it has had the cores do, and brings a core that joins later to the same state before that gets
any request. New weights are first written to a private folder. Workers read them from there, now and at any restart,
so the trainer may do with its tensors and files what it likes. With several cores, all check an update before any
takes it.
"""

import contextlib
import functools
import os
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from tercet.checkpoints.snapshots import copy_checkpoint, tensor_names, write_tensors
from tercet.core.client.connection import Connection
from tercet.core.client.launchers import Launcher
from tercet.core.protocol.controls import (
    UPDATE_FOLDER_PREFIX,
    Activity,
    CheckWeights,
    ControlAction,
    Label,
    LoadWeights,
    PauseMode,
    WeightFile,
    WeightVersion,
)
from tercet.core.protocol.errors import EngineError, InvalidRequestError
from tercet.core.protocol.messages import EngineInfo
from tercet.core.transport.processes import private_folder, refuse_fork
from tercet.core.wording import describe
from tercet.frontend.engine.routing import Replica

T = TypeVar("T")
# A checkpoint's folder, a safetensors file, a model, its state_dict(), or pairs of a name and a tensor.
Weights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]] | Any

RETRY_SECONDS = 0.05  # while no core is up
REFUSAL = "The new weights are refused, and the old ones stay."


class Update(NamedTuple):
    folder: Path
    files: list[WeightFile]
    names: set[str]  # of its tensors


class Controller:
    """Its methods return at once, but for `save`. What they ask for is done in the order of their calls."""

    def __init__(self, replicas: list[Replica], launcher: Launcher, error: Callable[[], EngineError | None]) -> None:
        self.activity = Activity()  # as this frontend has left it
        self.joining = threading.RLock()  # no core joins while a control is at the others
        self._replicas = replicas
        self._launcher = launcher
        self._error = error
        self._pid = os.getpid()
        self._weights: WeightVersion | None = None
        self._updates: list[Update] = []
        self._num_loads = 0
        self._sets_activity = False  # until then, a core that others run stays as they have left it
        self._lock = threading.Lock()  # for the next three
        self._store: str | None = None
        self._spare: Path | None = None  # the folder of an update that is no longer needed
        self._last: Future[Any] | None = None

    def perform(self, action: ControlAction) -> Future[None]:
        def perform() -> None:
            self._everywhere(action, note)

        def note() -> None:
            self.activity = self.activity.after(action)
            self._sets_activity = True

        action = checked(action, type(action))
        return self._in_turn(perform)

    def new_folder(self) -> Path:
        """An empty one, which `load` takes over once it holds safetensors files."""
        refuse_fork(self._pid)
        if (error := self._error()) is not None:
            raise EngineError(*error.args)
        with self._lock:
            self._store = private_folder(self._store)
            return Path(tempfile.mkdtemp(prefix=UPDATE_FOLDER_PREFIX, dir=self._store))

    def save(self, weights: Weights) -> Path:
        """Write the weights to a `new_folder`, on the caller's thread."""
        folder = self.new_folder()
        spare = self._exchange_spare(None)
        try:
            if isinstance(weights, str | os.PathLike):
                copy_checkpoint(Path(weights).expanduser(), folder, spare)
            else:
                write_tensors(_pairs(weights), folder, spare)
        except BaseException as error:
            _remove(folder)
            if isinstance(error, ValueError | OSError):
                raise InvalidRequestError(f"{REFUSAL} {error}") from error
            raise
        finally:
            _remove(spare)
        return folder

    def load(self, folder: Path, info: EngineInfo, version: str | None, mode: PauseMode) -> Future[str]:
        """Gives the name of the new version, which `info` then has too."""
        return self._in_turn(functools.partial(self._load, folder, info, version, mode))

    def catch_up(self, connection: Connection, activity: Activity) -> None:
        """For a core that joins. Hold `joining` until it is among the others."""
        weights = self._weights
        if weights is not None and connection.info.model_digest != weights.digest:
            connection.control(LoadWeights(weights)).result()
            connection.info.model_digest = weights.digest
        if self._sets_activity:
            for action in self.activity.actions_from(activity):
                connection.control(action).result()

    def close(self) -> None:
        """Cores that others run may need the last weights for a restart, so those stay."""
        _remove(self._exchange_spare(None))
        with self._lock:
            if self._store is not None and (self._launcher.restarts or not self._updates):
                shutil.rmtree(self._store, ignore_errors=True)

    def _load(self, folder: Path, info: EngineInfo, version: str | None, mode: PauseMode) -> str:
        earlier = self._updates
        try:
            updates = _without_replaced([*earlier, _describe(folder)])
            name = checked(self._next_name(info) if version is None else version, Label, "weight_version")
            weights = WeightVersion(name, secrets.token_hex(32), [update.files for update in updates])
            action = LoadWeights(weights, checked(mode, PauseMode, "mode"))

            def note() -> None:
                self._updates = updates
                self._num_loads += 1
                self._weights = self._launcher.weights = weights
                info.model_digest = weights.digest
                info.weight_version = name

            if len(self._replicas) > 1:
                self._everywhere(CheckWeights(weights))
            self._everywhere(action, note)
            return name
        finally:
            needed = {update.folder for update in self._updates}
            for unneeded in {folder, *(update.folder for update in earlier)} - needed:
                _remove(self._exchange_spare(unneeded))

    def _exchange_spare(self, folder: Path | None) -> Path | None:
        with self._lock:
            spare, self._spare = self._spare, folder
        return spare

    def _next_name(self, info: EngineInfo) -> str:
        """It goes on from a name that is a number."""
        last = info.weight_version
        return str(int(last) + 1 if last.isdecimal() else self._num_loads + 1)

    def _everywhere(self, action: ControlAction, note: Callable[[], None] | None = None) -> None:
        """Until at least one core has done it. With a `note`, which is then called, the others must catch up."""
        began = time.monotonic()
        while (error := self._error()) is None:
            with self.joining:
                outcomes = self._ask_all(action)
                refusals = {
                    core: fault for core, fault in outcomes.items() if fault and not isinstance(fault, EngineError)
                }
                if note is not None and None in outcomes.values():
                    note()
                    for core in refusals:  # it is then started or joined anew
                        core.close()
                    return
                if refusals:
                    raise next(iter(refusals.values()))
                if None in outcomes.values():
                    return
            if time.monotonic() - began > self._launcher.patience:
                raise EngineError("Every core has died or cannot be reached.")
            time.sleep(RETRY_SECONDS)
        raise EngineError(*error.args)

    def _ask_all(self, action: ControlAction) -> dict[Connection, BaseException | None]:
        replies = {}
        for replica in self._replicas:
            if (connection := replica.connection) is not None:
                with contextlib.suppress(EngineError):
                    replies[connection] = connection.control(action)
        return {connection: reply.exception() for connection, reply in replies.items()}

    def _in_turn(self, work: Callable[[], T]) -> Future[T]:
        """On a thread of its own, so that Ctrl-C or a cancelled task leaves nothing half done."""
        refuse_fork(self._pid)
        done: Future[T] = Future()
        done.set_running_or_notify_cancel()
        with self._lock:
            before = [] if self._last is None else [self._last]
            self._last = done

        def run() -> None:
            wait(before)
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)

        threading.Thread(target=run, name="tercet-control", daemon=True).start()
        return done


def checked(value: T, kind: Any, name: str = "") -> T:
    """The value as a core would decode it, or `InvalidRequestError`."""
    try:
        converted: T = msgspec.convert(msgspec.to_builtins(value), kind)
    except (msgspec.ValidationError, TypeError) as error:
        raise InvalidRequestError(f"Bad {name or 'argument'}: {describe(error)}") from None
    return converted


def _remove(folder: Path | None) -> None:
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)


def _pairs(weights: Any) -> Iterable[tuple[str, Any]]:
    if hasattr(weights, "state_dict"):
        weights = weights.state_dict()
    if isinstance(weights, Mapping):
        return weights.items()
    if not isinstance(weights, Iterable):
        raise ValueError("Give a checkpoint's folder, a model, or pairs of a name and a tensor.")
    return weights


def _describe(folder: Path) -> Update:
    update = Update(folder, [], set())
    try:
        for path in sorted(folder.iterdir()):
            found = path.stat()
            update.files.append(WeightFile(str(path), found.st_size, found.st_mtime_ns))
            if path.suffix == ".safetensors":
                update.names.update(tensor_names(path))
    except (ValueError, OSError) as error:
        raise InvalidRequestError(f"{REFUSAL} {error}") from None
    if not update.names:
        raise InvalidRequestError(f"{REFUSAL} There are no tensors in them.")
    return update


def _without_replaced(updates: list[Update]) -> list[Update]:
    """An update is needed for as long as it has a tensor that no later one has."""
    needed: list[Update] = []
    later: set[str] = set()
    for update in reversed(updates):
        if not update.names <= later:
            needed.insert(0, update)
        later |= update.names
    return needed
