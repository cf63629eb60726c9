"""One generation of workers: starting them, talking to them, and noticing that one is dead or hung."""

import shutil
import signal
import sys
import time

import msgspec

from tercet.core.client.launch import CoreArguments
from tercet.core.protocol import steps
from tercet.core.protocol.errors import CheckpointChangedError, EngineError
from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.provenance import Provenance
from tercet.core.transport.processes import private_folder, spawn
from tercet.core.transport.router import Router

CHECK_SECONDS = 0.25


class WorkerLostError(Exception):
    """The workers must be replaced."""


class WorkerMissingError(WorkerLostError):
    """A remote worker has not joined, which no restart can mend."""


class Workers:
    def __init__(self, arguments: CoreArguments, generation: int) -> None:
        config, folder, replica = arguments.config, arguments.folder, arguments.replica
        self.provenance = arguments.provenance  # what they must load, and what they have
        self._earlier_provenance = arguments.provenance
        self.info: EngineInfo | None = None  # set once all are ready
        self.draft_costs: steps.DraftCosts | None = None
        self._config = config
        self._core_folder, self._folder = folder, private_folder(folder)
        self._adapter_store = private_folder(arguments.adapter_store or self._folder)
        self._rendezvous = f"file://{self._folder}/group-{generation}"
        self._sampler = config.num_workers - config.tensor_parallel_size  # the last stage's first rank
        self._ranks: dict[bytes, int] = {}  # by identity
        self._infos: dict[int, EngineInfo] = {}
        self._adapter_errors: dict[int, list[str | None]] = {}  # by slot, from the workers that have answered
        self._decoder = msgspec.msgpack.Decoder(steps.FromWorker)
        self._started = self._moved = self._next_check = time.monotonic()
        self._pulses: dict[int, tuple[float, int]] = {}  # by rank: when it last reported, and its counter

        endpoint = config.worker_endpoint or f"ipc://{self._folder}/workers-{generation}"
        self.router = Router(endpoint, config if config.worker_endpoint else None)
        local = config.num_workers - config.num_remote_workers
        keys = ["--keys", config.zmq_keys] if config.worker_endpoint and config.zmq_keys else []
        self._processes = [
            spawn(
                "tercet.workers",
                *(endpoint, str(rank), "--child", *keys),
                env=_environment(replica * local + rank, local * config.data_parallel_size),
                stdout=sys.stderr,  # the core's own is its report to its parent
            )
            for rank in range(local)
        ]

    def send(self, message: steps.ToWorker) -> None:
        frame = msgspec.msgpack.encode(message)
        for identity, rank in self._ranks.items():
            if rank == self._sampler or isinstance(message, steps.Load | steps.LoadAdapter | steps.Step):
                self._send(identity, frame)

    def receive(self) -> steps.StepResult | steps.ConstraintCompiled | steps.AdapterLoaded | None:
        """The next message that is for the scheduler, if one is waiting."""
        while (frames := self.router.receive()) is not None:
            try:
                message = self._decoder.decode(frames[-1])
            except (msgspec.DecodeError, ValueError, RecursionError):
                continue  # not from a worker
            rank = self._ranks.get(frames[0])
            match message:
                case steps.Register():
                    self._register(frames[0], message)
                case steps.Progress() if message.rank in self._pulses:
                    if message.counter != self._pulses[message.rank][1]:
                        self._moved = time.monotonic()
                    self._pulses[message.rank] = time.monotonic(), message.counter
                case steps.Ready() if rank is not None:
                    self.draft_costs = message.draft_costs if rank == self._sampler else self.draft_costs
                    self._check_provenance(rank, message.provenance)
                    self._ready(rank, message.info)
                case steps.Failed() if rank is not None:
                    raise WorkerLostError(message.message)
                case steps.AdapterLoaded() if rank is not None:
                    errors = self._adapter_errors.setdefault(message.slot, [])
                    errors.append(message.error)
                    if len(errors) == self._config.num_workers:
                        del self._adapter_errors[message.slot]
                        return steps.AdapterLoaded(message.slot, next(filter(None, errors), None))
                case steps.StepResult() | steps.ConstraintCompiled() if rank == self._sampler:
                    self._moved = time.monotonic()
                    return message
        return None

    def check(self, *, busy: bool) -> None:
        """Raise `WorkerLostError` if one has died, is silent, or if they have work and none of them moves."""
        now, patience = time.monotonic(), self._config.worker_join_timeout
        # A library that loads from a slow disk holds Python's lock, and so silences the pulse.
        timeout = max(self._config.worker_timeout, patience if self.info is None else 0)
        if not busy:
            self._moved = now
        if now < self._next_check:
            return
        self._next_check = now + CHECK_SECONDS
        for rank, process in enumerate(self._processes):
            if process.poll() is not None:
                raise self._lost(rank)
        for identity, rank in self._ranks.items():
            if rank >= len(self._processes):
                self._send(identity, b"")
            if now - self._pulses[rank][0] > timeout:
                raise WorkerLostError(f"Worker {rank} has not answered for {timeout:g} s.")
        if now - self._moved > timeout:
            raise WorkerLostError(f"The workers have made no progress for {timeout:g} s.")
        missing = sorted(set(range(self._config.num_workers)) - self._pulses.keys())
        if missing and now - self._started > patience:
            raise WorkerMissingError(f"The workers of rank {missing} have not joined in {patience:g} s.")

    def close(self) -> None:
        """Remote workers see the socket close, and start afresh."""
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.communicate()
        self.router.close()
        if self._folder != self._core_folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _send(self, identity: bytes, frame: bytes) -> None:
        try:
            if self.router.send(identity, frame):
                return
        except ConnectionError:
            pass
        raise self._lost(self._ranks[identity])

    def _register(self, identity: bytes, message: steps.Register) -> None:
        count = self._config.num_workers
        if message.rank in self._pulses or not 0 <= message.rank < count:
            # If it replaces a worker that has just died, the restart that follows lets it in.
            print(f"A worker asks for rank {message.rank} of {count}, which is not free.", file=sys.stderr)
            return
        self._ranks[identity] = message.rank
        self._pulses[message.rank] = time.monotonic(), -1
        if message.rank == 0 and message.address is not None:
            self._rendezvous = f"tcp://{message.address}"
        if len(self._ranks) == count:
            self.send(steps.Load(self._config, self._rendezvous, self._adapter_store, self.provenance.commits))

    def _check_provenance(self, rank: int, loaded: Provenance) -> None:
        if part := self._earlier_provenance.difference(loaded):
            raise CheckpointChangedError(
                f"The checkpoint has changed since the engine started, in {part}. The engine ends, so that no reply "
                "mixes two models. Start it again to serve the new files."
            )
        if part := self.provenance.difference(loaded):
            raise EngineError(f"The checkpoint that worker {rank} has loaded differs from the others' in {part}.")
        self.provenance |= loaded

    def _ready(self, rank: int, info: EngineInfo) -> None:
        self._infos[rank] = info
        infos = self._infos.values()
        if len(infos) == self._config.num_workers:
            self.info = msgspec.structs.replace(
                min(infos, key=lambda each: each.num_kv_blocks),
                num_states=min(each.num_states or 0 for each in infos) or msgspec.UNSET,
                max_num_seqs=min(each.max_num_seqs for each in infos),
                weight_bytes=sum(each.weight_bytes for each in infos),
                kv_bytes=sum(each.kv_bytes for each in infos),
            )

    def _lost(self, rank: int) -> WorkerLostError:
        code = self._processes[rank].poll() if rank < len(self._processes) else None
        if code is None:
            return WorkerLostError(f"Worker {rank} is gone.")
        if code == -signal.SIGKILL:
            return WorkerLostError(f"Worker {rank} was killed, perhaps for lack of memory.")
        how = f"of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with exit code {code}"
        return WorkerLostError(f"Worker {rank} died {how}.")


def _environment(local_rank: int, on_this_machine: int) -> dict[str, str]:
    """The worker's device and its share of the CPUs, as torchrun sets them, and its allocator's settings."""
    environment = {"RANK": "0", "LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(on_this_machine)}
    # Or glibc would hand each step's logits back to the system, and fault them in again for the next.
    environment |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
    return environment
