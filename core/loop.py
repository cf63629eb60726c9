"""The core's loop: clients on one side, workers on the other, the scheduler between."""

import contextlib
import itertools
import logging
import time

import zmq
from msgspec.structs import replace

from tercet.core.gateway import Gateway
from tercet.core.protocol.controls import WeightVersion
from tercet.core.protocol.errors import EngineError
from tercet.core.protocol.lifecycle import CoreArguments
from tercet.core.protocol.messages import Counts, EngineInfo, Error, Stats
from tercet.core.protocol.provenance import Provenance
from tercet.core.protocol.steps import StepResult
from tercet.core.scheduling.scheduler import Scheduler
from tercet.core.supervisor import CHECK_SECONDS, WorkerLostError, WorkerMissingError, Workers
from tercet.core.transport.router import RouterSocket

log = logging.getLogger(__name__)

CHECK_MS = int(CHECK_SECONDS * 1000)
RETRY_MS = 10  # for a client whose socket was full
FAREWELL_MS = 500
LAST_SAVES_SECONDS = 2.0  # of the three that the launcher gives a core to end


class Core:
    def __init__(self, arguments: CoreArguments) -> None:
        self._arguments = arguments
        self._generations = itertools.count()
        self._routers: list[RouterSocket] = []
        self._workers: Workers | None = None
        self._gateway: Gateway | None = None
        self._is_fed = True  # all that is planned has been sent. The signal to stop can come between the two.
        self._restarts = 0
        self._fruitless_restarts = 0  # since a step was last completed
        self._iteration = 0
        self._step_began = 0.0
        self._step_seconds = 0.0
        self._last_step = Counts()
        self._total = Counts()

    @property
    def provenance(self) -> Provenance:
        return self._arguments.provenance

    def start(self) -> None:
        """Bind the sockets and wait for the model.

        Clients that connect meanwhile are answered afterwards.
        """
        config = self._arguments.config
        self._routers.append(RouterSocket(f"ipc://{self._arguments.folder}/clients"))
        if config.zmq is not None:
            self._routers.append(RouterSocket(config.zmq, config))
        workers = self._replace_workers()
        self._info = _wait_until_ready(workers)
        # Later workers must load the same model, and hold the pool that the scheduler counts on.
        config = replace(config, num_kv_blocks=self._info.num_kv_blocks, kv_cache_share=None)
        self._arguments = replace(self._arguments, config=config, provenance=workers.provenance)
        self._scheduler = Scheduler(config, self._info, workers.draft_costs, workers.times_steps)
        self._scheduler.controls.on_weights = self._note_weights
        if self.provenance.weights is not None:
            self._scheduler.controls.take_weights(self.provenance.weights)
        self._gateway = Gateway(
            self._scheduler,
            self._info,
            self._stats,
            allow_pickles=workers.router.private,
            allow_controls=config.zmq_controls,
        )

    def run(self) -> None:
        """Serve until the workers cannot be kept alive, and then raise `EngineError`."""
        assert self._workers is not None and self._gateway is not None
        while True:
            try:
                self._serve(self._workers, self._gateway)
            except WorkerLostError as error:
                self._recover(error)

    def close(self, cause: str) -> None:
        if self._gateway is not None:
            self._gateway.say_farewell(Error("engine_failed", cause))
        if self._workers is not None:
            if self._gateway is not None and self._arguments.config.kv_offloading_dir is not None:
                with contextlib.suppress(WorkerLostError, EngineError):
                    self._finish_saves(self._workers)
            self._workers.close()
        for router in self._routers:
            router.close(linger_ms=FAREWELL_MS)

    def _serve(self, workers: Workers, gateway: Gateway) -> None:
        poller = zmq.Poller()
        for router in (*self._routers, workers.router):
            poller.register(router.socket, zmq.POLLIN)
        while True:
            gateway.deliver()
            ready = dict(poller.poll(RETRY_MS if gateway.is_behind else CHECK_MS))
            for router in self._routers:
                if router.socket in ready:
                    gateway.receive(router)
            if workers.router.socket in ready:
                self._take_answers(workers, gateway)
            workers.check(busy=bool(self._scheduler.in_flight))
            if workers.info is not None:
                self._info.weight_bytes = workers.info.weight_bytes
                self._feed(workers)

    def _take_answers(self, workers: Workers, gateway: Gateway) -> None:
        while (message := workers.receive()) is not None:
            if isinstance(message, StepResult):
                self._count(self._scheduler.apply(message))
                gateway.publish_stats()
            else:
                self._scheduler.commands.answer(message)

    def _feed(self, workers: Workers) -> None:
        if not self._scheduler.in_flight:
            self._step_began = time.monotonic()
        self._is_fed = False
        self._send_commands(workers)
        while (step := self._scheduler.plan()) is not None:
            workers.send(step)
        self._send_commands(workers)
        self._is_fed = True

    def _send_commands(self, workers: Workers) -> None:
        for command in self._scheduler.commands.take():
            workers.send(command)

    def _finish_saves(self, workers: Workers) -> None:
        """Let the last blocks reach the disk, for a program that ends as soon as it has its reply."""
        saves = self._scheduler.saves
        assert saves is not None
        deadline = time.monotonic() + LAST_SAVES_SECONDS
        while workers.info is not None and saves.is_busy and time.monotonic() < deadline:
            if self._is_fed:
                saves.send()
                self._send_commands(workers)
            workers.router.socket.poll(RETRY_MS)
            while (message := workers.receive()) is not None:
                if not isinstance(message, StepResult):
                    self._scheduler.commands.answer(message)

    def _recover(self, error: WorkerLostError) -> None:
        if isinstance(error, WorkerMissingError):
            raise EngineError(str(error))
        self._scheduler.lose_workers()
        self._fruitless_restarts += 1  # until the new workers complete their trial step
        limit = self._arguments.config.max_worker_restarts
        if self._fruitless_restarts > limit:
            raise EngineError(f"{error} The engine gives up, as {limit} restarts in a row completed no step.")
        log.warning("%s Restarting; requests will go on.", error)
        self._restarts += 1
        self._close_workers()
        self._serve_without_workers()
        self._replace_workers()

    def _serve_without_workers(self) -> None:
        gateway = self._gateway
        assert gateway is not None
        poller = zmq.Poller()
        for router in self._routers:
            poller.register(router.socket, zmq.POLLIN)
        while not self._scheduler.controls.needs_workers:
            gateway.deliver()
            poller.poll(RETRY_MS if gateway.is_behind else CHECK_MS)
            for router in self._routers:
                gateway.receive(router)

    def _note_weights(self, weights: WeightVersion) -> None:
        """From now on, new workers start with these."""
        self._arguments = replace(self._arguments, provenance=self.provenance.with_weights(weights))
        self._info.model_digest = weights.digest
        self._info.weight_version = weights.name

    def _close_workers(self) -> None:
        old = self._workers
        self._workers = None
        if old is not None:
            old.close()

    def _replace_workers(self) -> Workers:
        self._workers = Workers(self._arguments, next(self._generations))
        return self._workers

    def _count(self, step: Counts) -> None:
        now = time.monotonic()
        self._step_seconds = now - self._step_began
        self._step_began = now
        self._iteration += 1
        self._fruitless_restarts = 0
        step.preemptions = self._scheduler.queues.num_preemptions - self._total.preemptions
        self._last_step = step
        self._total += step

    def _stats(self, reply: bool) -> Stats:
        queues = self._scheduler.queues
        free_blocks = queues.kv.pool.num_free // len(self._info.windows)
        controls = self._scheduler.controls
        is_ready = not controls.needs_workers if self._workers is None else self._workers.info is not None
        return Stats(
            reply=reply,
            state="ready" if is_ready else "recovering",
            iteration=self._iteration,
            timestamp=time.time(),
            step_seconds=self._step_seconds,
            running=len(queues.running),
            waiting=queues.num_jobs - queues.num_started,
            paused=queues.num_started - len(queues.running),
            running_sequences=queues.num_running_sequences,
            used_blocks=self._info.num_kv_blocks - free_blocks,
            free_blocks=free_blocks,
            weight_bytes=self._info.weight_bytes,
            kv_bytes=self._info.kv_bytes,
            worker_restarts=self._restarts,
            step=self._last_step,
            total=self._total + queues.offload_counts,
            activity=controls.activity,
            weight_version=queues.weight_version,
        )


def _wait_until_ready(workers: Workers) -> EngineInfo:
    try:
        while workers.info is None:
            workers.check(busy=False)
            workers.router.socket.poll(CHECK_MS)
            workers.receive()
    except WorkerLostError as error:
        raise EngineError(str(error)) from None
    return workers.info
