"""The core's loop: clients on one side, workers on the other, the scheduler between."""

import itertools
import logging
import time

import msgspec
import zmq

from tercet.core.client.launch import CoreArguments
from tercet.core.clients import Clients
from tercet.core.protocol.errors import EngineError
from tercet.core.protocol.messages import Counts, EngineInfo, Error, Stats
from tercet.core.protocol.steps import AdapterLoaded, StepResult
from tercet.core.scheduling.scheduler import Scheduler
from tercet.core.supervisor import CHECK_SECONDS, WorkerLostError, WorkerMissingError, Workers
from tercet.core.transport.router import Router

log = logging.getLogger(__name__)

RETRY_MS = 10  # for a client whose socket was full


class Core:
    def __init__(self, arguments: CoreArguments) -> None:
        self._arguments = arguments
        self._config = arguments.config
        self.provenance = arguments.provenance
        self._generations = itertools.count()
        self._routers: list[Router] = []
        self._workers: Workers | None = None
        self._clients: Clients | None = None
        self._iteration = self._restarts = self._fruitless_restarts = 0
        self._step_began = self._step_seconds = 0.0
        self._step, self._total = Counts(), Counts()

    def start(self) -> None:
        """Bind the sockets and wait for the model. Clients that connect meanwhile are answered afterwards."""
        self._routers.append(Router(f"ipc://{self._arguments.folder}/clients"))
        if self._config.zmq is not None:
            self._routers.append(Router(self._config.zmq, self._config))
        workers = self._replace_workers()
        try:
            while workers.info is None:
                workers.check(busy=False)
                workers.router.socket.poll(int(CHECK_SECONDS * 1000))
                workers.receive()
        except WorkerLostError as error:
            raise EngineError(str(error)) from None
        self._info: EngineInfo = workers.info
        # Later workers must load the same model, and hold the pool that the scheduler counts on.
        self.provenance = workers.provenance
        self._config = msgspec.structs.replace(self._config, num_kv_blocks=self._info.num_kv_blocks)
        self._scheduler = Scheduler(self._config, self._info, workers.draft_costs)
        self._clients = Clients(self._scheduler, self._info, self._stats, allow_pickles=workers.router.private)

    def run(self) -> None:
        """Serve until the workers cannot be kept alive, and then raise `EngineError`."""
        assert self._workers is not None and self._clients is not None
        while True:
            try:
                self._serve(self._workers, self._clients)
            except WorkerLostError as error:
                self._recover(error)

    def close(self, cause: str) -> None:
        if self._clients is not None:
            self._clients.say_farewell(Error("engine_failed", cause))
        if self._workers is not None:
            self._workers.close()
        for router in self._routers:
            router.close(linger_ms=500)

    def _serve(self, workers: Workers, clients: Clients) -> None:
        scheduler, poller = self._scheduler, zmq.Poller()
        for router in (*self._routers, workers.router):
            poller.register(router.socket, zmq.POLLIN)
        while True:
            clients.deliver()
            ready = dict(poller.poll(RETRY_MS if clients.outboxes else int(CHECK_SECONDS * 1000)))
            for router in self._routers:
                if router.socket in ready:
                    clients.receive(router)
            while workers.router.socket in ready and (message := workers.receive()) is not None:
                if isinstance(message, StepResult):
                    self._count(scheduler.apply(message))
                    clients.publish_stats()
                elif isinstance(message, AdapterLoaded):
                    scheduler.loaded(message)
                else:
                    scheduler.compiled(message)
            workers.check(busy=bool(scheduler.in_flight))
            if workers.info is not None:
                self._feed(workers)

    def _feed(self, workers: Workers) -> None:
        if not self._scheduler.in_flight:
            self._step_began = time.monotonic()
        while (step := self._scheduler.plan()) is not None:
            workers.send(step)
        for message in (*self._scheduler.take_constraints(), *self._scheduler.take_adapter_loads()):
            workers.send(message)

    def _recover(self, error: WorkerLostError) -> None:
        if isinstance(error, WorkerMissingError):
            raise EngineError(str(error))
        self._scheduler.lose_workers()
        self._fruitless_restarts += 1  # until the new workers complete their trial step
        if self._fruitless_restarts > (limit := self._config.max_worker_restarts):
            raise EngineError(f"{error} The engine gives up, as {limit} restarts in a row completed no step.")
        log.warning("%s Restarting; requests will go on.", error)
        self._restarts += 1
        self._replace_workers()

    def _replace_workers(self) -> Workers:
        old, self._workers = self._workers, None
        if old is not None:
            old.close()
        arguments = msgspec.structs.replace(self._arguments, config=self._config, provenance=self.provenance)
        self._workers = Workers(arguments, next(self._generations))
        return self._workers

    def _count(self, step: Counts) -> None:
        now = time.monotonic()
        self._step_seconds, self._step_began = now - self._step_began, now
        self._iteration += 1
        self._fruitless_restarts = 0
        step.preemptions = self._scheduler.queues.num_preemptions - self._total.preemptions
        self._step = step
        self._total += step

    def _stats(self, reply: bool) -> Stats:
        queues = self._scheduler.queues
        free_blocks = queues.kv.pool.num_free // len(self._info.windows)
        return Stats(
            reply=reply,
            state="ready" if self._workers is not None and self._workers.info is not None else "recovering",
            iteration=self._iteration,
            timestamp=time.time(),
            step_seconds=self._step_seconds,
            running=len(queues.running),
            waiting=queues.num_jobs - queues.num_started,
            paused=queues.num_started - len(queues.running),
            running_sequences=self._info.max_num_seqs - len(queues.free_seq_ids),
            used_blocks=self._info.num_kv_blocks - free_blocks,
            free_blocks=free_blocks,
            weight_bytes=self._info.weight_bytes,
            kv_bytes=self._info.kv_bytes,
            worker_restarts=self._restarts,
            step=self._step,
            total=self._total,
        )
