"""One model's end of vLLM's transfer of weights: join, and then start, update and finish for each version.

Nothing reaches the model before `finish`, and an update of which any part failed is refused there. TRL calls `finish`
even after an error.
"""

import contextlib
import shutil
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tercet.core.protocol.errors import TercetError
from tercet.core.transport.processes import spawn
from tercet.frontend.api.responder import Refusal
from tercet.frontend.engine.control import REFUSAL
from tercet.frontend.engine.handle import Engine
from tercet.frontend.training.transfer_info import InitInfo, JoinGroup, ReceiverReport, ReceiveWeights, UpdateInfo

SILENCE_SECONDS = 600.0  # the longest wait for the trainer to join, or for its next broadcast
OUT_OF_ORDER = 409
TRANSFER_FAILED = 424  # and not a 500, which TRL's client would send again


class ReceiverProcess:
    def __init__(self) -> None:
        self._channel, other_end = socket.socketpair()
        with other_end:
            number = other_end.fileno()
            self._process = spawn("tercet.frontend.training.receiver", str(number), pass_fds=[number])
        self._channel.settimeout(SILENCE_SECONDS)
        self._lines = self._channel.makefile("rb")

    def ask(self, command: JoinGroup | ReceiveWeights) -> ReceiverReport:
        """Blocks until it is done, or until another thread calls `kill`."""
        try:
            self._channel.sendall(msgspec.json.encode(command) + b"\n")
            for line in self._lines:
                report = msgspec.json.decode(line, type=ReceiverReport)
                if report.state != "working":
                    return report
        except TimeoutError:
            return ReceiverReport("failed", f"Nothing came from the trainer for {SILENCE_SECONDS:g} seconds.")
        except (OSError, msgspec.DecodeError):
            pass
        return ReceiverReport("failed", "The process that receives them has ended.")

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with self._process, self._channel, self._lines:
            self.kill()


@dataclass
class OpenUpdate:
    folder: Path
    names: set[str] = field(default_factory=set)
    fault: str | None = None


class WeightTransfer:
    """Its methods block, and any thread may call them. `join` and `close` break off a call that still waits."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._turn = threading.Lock()
        self._receiver: ReceiverProcess | None = None
        self._num_senders = 0
        self._last_sent: dict[int, UpdateInfo] = {}  # by the sender's rank
        self._update: OpenUpdate | None = None

    @property
    def is_joined(self) -> bool:
        return self._receiver is not None

    def join(self, info: InitInfo) -> None:
        """A trainer that starts again takes the place of the one before it."""
        with self._taking_over():
            self._receiver = ReceiverProcess()
            self._num_senders = info.rank_offset
            card = int(self._engine.info.device.partition(":")[2] or 0)
            if (fault := self._ask(JoinGroup(info, card))) is not None:
                raise Refusal(TRANSFER_FAILED, f"The server could not join the trainer's group. {fault}")

    def start(self) -> None:
        """An earlier update that was never finished is dropped."""
        with self._alone():
            self._check_joined()
            self._drop_update()
            self._update = OpenUpdate(self._engine.new_weights_folder())

    def receive(self, info: UpdateInfo) -> None:
        with self._alone():
            self._check_joined()
            update = self._open_update()
            try:
                info = self._in_full(info)
                if (fault := self._ask(ReceiveWeights(info, str(update.folder)))) is not None:
                    raise Refusal(TRANSFER_FAILED, f"The weights were not received. {fault}")
                if twice := update.names.intersection(info.names):
                    raise Refusal(400, f"The tensor {min(twice)} is given twice.")
            except TercetError as error:
                self.spoil(str(error))
                raise
            update.names.update(info.names)

    def spoil(self, fault: str) -> None:
        """A part of the open update is missing, so `finish` will refuse it."""
        update = self._update
        if update is not None and update.fault is None:
            update.fault = fault

    def finish(self, version: str | None) -> Future[str]:
        with self._alone():
            update = self._open_update()
            if update.fault is not None:
                self._drop_update()
                raise Refusal(TRANSFER_FAILED, f"{REFUSAL} {update.fault}")
            self._update = None
            return self._engine.load_saved_weights(update.folder, version)

    def close(self) -> None:
        with self._taking_over():
            pass

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._turn.acquire(blocking=False):
            raise Refusal(OUT_OF_ORDER, "An earlier call of this transfer is still waiting for the trainer.")
        try:
            yield
        finally:
            self._turn.release()

    @contextlib.contextmanager
    def _taking_over(self) -> Iterator[None]:
        while not self._turn.acquire(timeout=0.05):
            if (receiver := self._receiver) is not None:
                receiver.kill()
        try:
            self._leave_group()
            self._drop_update()
            yield
        finally:
            self._turn.release()

    def _ask(self, command: JoinGroup | ReceiveWeights) -> str | None:
        """Returns the fault, if there is one."""
        assert self._receiver is not None
        report = self._receiver.ask(command)
        if report.state == "failed":
            self._leave_group()
        return None if report.state == "done" else report.reason

    def _in_full(self, info: UpdateInfo) -> UpdateInfo:
        if info.src >= self._num_senders:
            raise Refusal(400, f"src is {info.src}, but the trainer's ranks end at {self._num_senders - 1}.")
        if info.names:
            self._last_sent[info.src] = info
        if info.src not in self._last_sent:
            raise Refusal(400, "update_info has no names, and there is no earlier one to repeat.")
        return self._last_sent[info.src]

    def _check_joined(self) -> None:
        if self._receiver is None:
            raise Refusal(OUT_OF_ORDER, "The server is in no trainer's group. Call /init_weight_transfer_engine first.")

    def _open_update(self) -> OpenUpdate:
        if self._update is None:
            raise Refusal(OUT_OF_ORDER, "No update is open. Call /start_weight_update first.")
        return self._update

    def _leave_group(self) -> None:
        if self._receiver is not None:
            self._receiver.close()
        self._receiver = None
        self._last_sent.clear()

    def _drop_update(self) -> None:
        if self._update is not None:
            shutil.rmtree(self._update.folder, ignore_errors=True)
        self._update = None
