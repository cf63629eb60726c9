"""One generation of workers: starting them, talking to them, and noticing that one is dead or hung."""

import shutil
import signal
import sys
import time
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tercet.core.protocol import steps
from tercet.core.protocol.errors import CheckpointChangedError, EngineError
from tercet.core.protocol.lifecycle import CoreArguments
from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.provenance import Provenance
from tercet.core.transport.forks import Child, start_child
from tercet.core.transport.processes import ALLOCATOR_SETTINGS, private_folder
from tercet.core.transport.router import RouterSocket

CHECK_SECONDS = 0.25


class WorkerLostError(Exception):
    """The workers must be replaced."""


class WorkerMissingError(WorkerLostError):
    """A remote worker has not joined, which no restart can mend."""


class Pulse(NamedTuple):
    time: float  # when a worker last reported
    counter: int


class Workers:
    def __init__(self, arguments: CoreArguments, generation: int) -> None:
        self.info: EngineInfo | None = None  # set once all are ready
        self.draft_costs: steps.DraftCosts | None = None
        self.times_steps = False
        self.provenance = arguments.provenance  # what they must load, and what they have
        self._arguments = arguments
        self._config = config = arguments.config
        self._folder = private_folder(arguments.folder)
        self._adapter_store = private_folder(arguments.adapter_store or self._folder)
        self._rendezvous = f"file://{self._folder}/group-{generation}"
        self._sampler = config.num_workers - config.tensor_parallel_size  # the last stage's first rank
        self._ranks: dict[bytes, int] = {}  # by identity
        self._infos: dict[int, EngineInfo] = {}  # by rank
        self._pulses: dict[int, Pulse] = {}  # by rank
        self._missing_answers: dict[int, int] = {}  # by a command's key
        self._reports: dict[int, steps.OffloadReport] = {}  # the sums of the answers so far, likewise
        self._decoder = msgspec.msgpack.Decoder(steps.FromWorker)
        self._started = self._moved = self._next_check = time.monotonic()

        if config.worker_endpoint is None:
            self.router = RouterSocket(f"ipc://{self._folder}/workers-{generation}")
        else:
            self.router = RouterSocket(config.worker_endpoint, config)
        self._num_local = config.num_workers - config.num_remote_workers
        self._processes = [self._spawn(rank) for rank in range(self._num_local)]

    def send(self, message: steps.ToWorker) -> None:
        """To every worker."""
        if isinstance(message, steps.WorkerCommand):
            self._missing_answers[message.key] = self._config.num_workers
        elif isinstance(message, steps.Release):
            self._missing_answers.pop(message.key, None)
        frame = msgspec.msgpack.encode(message)
        for identity in self._ranks:
            self._send(identity, frame)

    def receive(self) -> steps.StepResult | steps.CommandDone | None:
        """The next message that is for the scheduler, if one is waiting."""
        while (frames := self.router.receive()) is not None:
            try:
                message = self._decoder.decode(frames[-1])
            except (msgspec.DecodeError, ValueError, RecursionError):
                continue  # not from a worker
            rank = self._ranks.get(frames[0])
            match message:
                case steps.StepResult() if rank == self._sampler:
                    self._moved = time.monotonic()
                    return message
                case steps.CommandDone() if rank is not None:
                    if self._settles_its_command(message):
                        return message
                case steps.Progress():
                    self._note_pulse(message)
                case steps.Register():
                    self._register(frames[0], message)
                case steps.Ready() if rank is not None:
                    self._note_ready(rank, message)
                case steps.Failed() if rank is not None:
                    raise WorkerLostError(message.message)
        return None

    def check(self, *, busy: bool) -> None:
        """Raise `WorkerLostError` if one has died, is silent, or if they have work and none of them moves."""
        now = time.monotonic()
        if not busy:
            self._moved = now
        if now < self._next_check:
            return
        self._next_check = now + CHECK_SECONDS
        for rank, process in enumerate(self._processes):
            if process.poll() is not None:
                raise self._lost(rank)
        self._check_pulses(now)
        patience = self._config.worker_join_timeout
        missing = sorted(set(range(self._config.num_workers)) - self._pulses.keys())
        if missing and now - self._started > patience:
            raise WorkerMissingError(f"The workers of rank {missing} have not joined in {patience:g} s.")

    def close(self) -> None:
        """Remote workers see the socket close, and start afresh."""
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()
            assert process.stdin is not None
            process.stdin.close()
        self.router.close()
        for folder in {self._folder, self._adapter_store} - {self._arguments.folder, self._arguments.adapter_store}:
            assert folder is not None
            shutil.rmtree(folder, ignore_errors=True)  # it stood in for one whose name was taken

    def _spawn(self, rank: int) -> Child:
        config = self._config
        words = [self.router.endpoint, str(rank), "--child"]
        if config.worker_endpoint and config.zmq_keys:
            words += ["--keys", config.zmq_keys]
        placement = {  # its device and its share of the CPUs, as torchrun sets them
            "RANK": "0",
            "LOCAL_RANK": str(self._arguments.replica * self._num_local + rank),
            "LOCAL_WORLD_SIZE": str(self._num_local * config.data_parallel_size),
        }
        return start_child("tercet.workers", *words, env=placement | ALLOCATOR_SETTINGS)

    def _send(self, identity: bytes, frame: bytes) -> None:
        try:
            is_sent = self.router.send(identity, frame)
        except ConnectionError:
            is_sent = False
        if not is_sent:
            raise self._lost(self._ranks[identity])

    def _settles_its_command(self, done: steps.CommandDone) -> bool:
        """Any worker's error does, and otherwise the last worker's answer, which gets the others' reports."""
        if done.report is not None:
            done.report += self._reports.pop(done.key, steps.OffloadReport())
        missing = self._missing_answers.pop(done.key, 0)
        if done.error is not None or missing == 1:
            return True
        if missing > 1:
            self._missing_answers[done.key] = missing - 1
            if done.report is not None:
                self._reports[done.key] = done.report
        return False

    def _note_pulse(self, progress: steps.Progress) -> None:
        if last := self._pulses.get(progress.rank):
            now = time.monotonic()
            if progress.counter != last.counter:
                self._moved = now
            self._pulses[progress.rank] = Pulse(now, progress.counter)

    def _check_pulses(self, now: float) -> None:
        timeout = self._config.worker_timeout
        if self.info is None:  # a library that loads from a slow disk holds Python's lock, and so silences the pulse
            timeout = max(timeout, self._config.worker_join_timeout)
        for identity, rank in self._ranks.items():
            if rank >= len(self._processes):
                self._send(identity, b"")  # only a send shows that a remote worker is gone
            if now - self._pulses[rank].time > timeout:
                raise WorkerLostError(f"Worker {rank} has not answered for {timeout:g} s.")
        if now - self._moved > timeout:
            raise WorkerLostError(f"The workers have made no progress for {timeout:g} s.")

    def _register(self, identity: bytes, message: steps.Register) -> None:
        count = self._config.num_workers
        if message.rank in self._pulses or not 0 <= message.rank < count:
            # If it replaces a worker that has just died, the restart that follows lets it in.
            print(f"A worker asks for rank {message.rank} of {count}, which is not free.", file=sys.stderr)
            return
        self._ranks[identity] = message.rank
        self._pulses[message.rank] = Pulse(time.monotonic(), -1)
        if message.rank == 0 and message.address is not None:
            self._rendezvous = f"tcp://{message.address}"
        if len(self._ranks) == count:
            provenance = self.provenance
            config = replace(self._config, dtype=provenance.dtype or self._config.dtype)
            self.send(steps.Load(config, self._rendezvous, self._adapter_store, provenance.commits, provenance.weights))

    def _note_ready(self, rank: int, ready: steps.Ready) -> None:
        self._check_provenance(rank, ready.provenance)
        self.provenance |= ready.provenance
        if rank == self._sampler:
            self.draft_costs = ready.draft_costs
            self.times_steps = ready.times_steps
        self._infos[rank] = ready.info
        if len(self._infos) == self._config.num_workers:
            self.info = _combined(list(self._infos.values()))

    def _check_provenance(self, rank: int, loaded: Provenance) -> None:
        if part := self._arguments.provenance.difference(loaded):
            raise CheckpointChangedError(
                f"The checkpoint has changed since the engine started, in {part}. The engine ends, so that no reply "
                "mixes two models. Start it again to serve the new files."
            )
        if part := self.provenance.difference(loaded):
            raise EngineError(f"The checkpoint that worker {rank} has loaded differs from the others' in {part}.")

    def _lost(self, rank: int) -> WorkerLostError:
        code = None
        if rank < len(self._processes):
            code = self._processes[rank].poll()
        if code is None:
            return WorkerLostError(f"Worker {rank} is gone.")
        if code == -signal.SIGKILL:
            return WorkerLostError(f"Worker {rank} was killed, perhaps for lack of memory.")
        if code < 0:
            return WorkerLostError(f"Worker {rank} died of signal {-code} ({signal.strsignal(-code)}).")
        return WorkerLostError(f"Worker {rank} died with exit code {code}.")


def _combined(infos: list[EngineInfo]) -> EngineInfo:
    """The room that every worker has, and the bytes of all."""
    return replace(
        min(infos, key=lambda info: info.num_kv_blocks),
        num_states=min(info.num_states for info in infos),
        max_num_seqs=min(info.max_num_seqs for info in infos),
        weight_bytes=sum(info.weight_bytes for info in infos),
        kv_bytes=sum(info.kv_bytes for info in infos),
    )
