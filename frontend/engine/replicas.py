"""The cores behind one frontend: joining them, noticing that one is lost, and taking it back when it returns."""

import functools
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec.structs import replace

from tercet.core.client.connection import Connection, NoAnswerError
from tercet.core.client.launchers import Launcher
from tercet.core.protocol.controls import ControlAction
from tercet.core.protocol.errors import EngineError, InvalidRequestError
from tercet.core.protocol.messages import EngineInfo, Stats
from tercet.core.transport.processes import refuse_fork
from tercet.frontend.engine.backlog import Backlog
from tercet.frontend.engine.control import Controller
from tercet.frontend.engine.routing import Replica
from tercet.frontend.engine.statistics import Statistics
from tercet.frontend.engine.stream import wake

log = logging.getLogger(__name__)

REVIEW_SECONDS = 1.0
GRACE_SECONDS = 0.05  # cores on one machine die together, and should not be handed each other's requests
RETRY_SECONDS = 2.0  # for an answer from a core that may have returned
# What decides a request's tokens, and so must be equal in all the cores.
SAME = (
    *("model_type", "model_digest", "dtype", "kv_cache_dtype", "vocab_size", "defaults", "stop_strings"),
    *("decoder_prompt", "image_shape", "max_image_tokens", "mm_processor_kwargs"),
    *("pooling", "speech", "routed_experts"),
)
# Each core has its own, and a request must fit wherever it goes.
LIMITS = ("max_model_len", "max_encoder_len", "max_num_seqs", "max_logprobs", "max_queued_requests")


class OtherModelError(EngineError):
    """A core would give other tokens than the rest."""


class Replicas:
    def __init__(self, launcher: Launcher, timeout: float = 10.0, seed: int | None = None) -> None:
        """Block until the cores are ready.

        Of several that others run, one that answers is enough.
        """
        self.launcher = launcher
        self.pid = os.getpid()
        self._all = [Replica(index, endpoint) for index, endpoint in enumerate(launcher.wait_ready())]
        self._fails_over = launcher.fails_over
        self.backlog = Backlog(self._all, launcher, self.pid, seed)
        self._statistics = Statistics(self._all, lambda: self.error)
        self.controller = Controller(self._all, launcher, lambda: self.error)
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._lost = {replica: threading.Event() for replica in self._all}
        self._given_up: set[Replica] = set()
        self._connections: set[Connection] = set()  # all that are open, in use or not yet
        self._keepers: list[threading.Thread] = []
        try:
            self._join_all(timeout)
        except BaseException:
            self.close()
            raise
        if self._fails_over:
            for replica in self._all:
                keeper = threading.Thread(target=self._keep, args=(replica,), name="tercet-replica", daemon=True)
                keeper.start()
                self._keepers.append(keeper)

    def __len__(self) -> int:
        return len(self._all)

    @property
    def error(self) -> EngineError | None:
        connection = self._all[0].connection
        if self.backlog.error is None and not self._fails_over and connection is not None:
            return connection.error
        return self.backlog.error

    @property
    def any_ready(self) -> bool:
        return len(self._all) > 1 and any(replica.is_ready for replica in self._all)

    def stats(self) -> Future[Stats]:
        refuse_fork(self.pid)
        return self._statistics.ask()

    def subscribe(self, callback: Callable[[Stats], object]) -> Callable[[], None]:
        refuse_fork(self.pid)
        return self._statistics.subscribe(callback)

    def control(self, action: ControlAction) -> Future[None]:
        """Done once every core that is up has done the action, with all its workers."""
        refuse_fork(self.pid)
        if (error := self.error) is not None:
            raise EngineError(*error.args)
        connections = [replica.connection for replica in self._all if replica.is_up]
        return _all_done([connection.control(action) for connection in connections if connection is not None])

    def close(self) -> None:
        if os.getpid() != self.pid:  # a fork is exiting
            return
        error = EngineError("The engine is closed.")
        self.backlog.fail(error)
        with self._lock:
            self._closed.set()
            connections = list(self._connections)
        for connection in connections:
            connection.close()
        for replica in self._all:
            replica.connection = None
            self._lost[replica].set()
        self.backlog.fail(error)  # for the requests whose core was lost a moment ago
        self.launcher.close()
        self.controller.close()
        for keeper in self._keepers:
            if keeper is not threading.current_thread():
                keeper.join(2 * RETRY_SECONDS)

    def _join_all(self, timeout: float) -> None:
        with ThreadPoolExecutor(len(self._all)) as pool:
            attempts = {replica: pool.submit(self._connect, replica, timeout) for replica in self._all}
        answered = {replica: attempt.result() for replica, attempt in attempts.items() if not attempt.exception()}
        may_come_later = bool(answered) and not self.launcher.restarts
        for replica, attempt in attempts.items():
            error = attempt.exception()
            if error is None:
                continue
            if not (may_come_later and isinstance(error, NoAnswerError)):
                raise error
            log.warning("%s It will be used once it answers.", error)
            self._lost[replica].set()
        self.info = _common_info([connection.info for connection, _ in answered.values()])
        self.backlog.max_queued_requests = self.info.max_queued_requests
        for replica, (connection, stats) in answered.items():
            self._admit(replica, connection, stats)

    def _connect(self, replica: Replica, timeout: float) -> tuple[Connection, Stats]:
        connection = Connection(
            replica.endpoint,
            keys=self.launcher.keys,
            timeout=timeout,
            after_outputs=functools.partial(wake, replica.changed),
            on_end=functools.partial(self._on_end, replica),
            watch=len(self._all) > 1,
        )
        with self._lock:
            self._connections.add(connection)
        try:
            if self._closed.is_set():
                raise EngineError("The engine is closed.")
            return connection, connection.stats().result()
        except BaseException:
            self._drop(connection)
            raise

    def _admit(self, replica: Replica, connection: Connection, stats: Stats) -> None:
        with self.controller.joining:
            try:
                self.controller.catch_up(connection, stats.activity)
                fault = _difference(self.info, connection.info)
            except InvalidRequestError as error:
                fault = str(error).removesuffix(".")
            except EngineError:
                self._drop(connection)
                raise
            if self._fails_over and fault:
                self._drop(connection)
                raise OtherModelError(f"The core at {replica.endpoint} cannot stand in for the others: {fault}.")
            replica.limit = self.info.max_queued_requests
            self._statistics.join(replica, connection, stats)

    def _drop(self, connection: Connection) -> None:
        connection.close()
        with self._lock:
            self._connections.discard(connection)

    def _on_end(self, replica: Replica) -> None:
        self._lost[replica].set()
        if not self._fails_over and (error := self.error) is not None:
            self.backlog.fail(error)

    def _keep(self, replica: Replica) -> None:
        """On a thread of its own, for as long as the replica may have a core."""
        while not self._closed.is_set():
            if not self._lost[replica].wait(REVIEW_SECONDS):
                self.backlog.review()
            elif not self._closed.wait(GRACE_SECONDS):
                try:
                    self._lose(replica)
                    self._regain(replica)
                except EngineError as error:
                    self._give_up(replica, error)
                    return

    def _lose(self, replica: Replica) -> None:
        connection = replica.connection
        if connection is None:
            return
        self._drop(connection)
        replica.connection = None
        self._statistics.lose(replica)
        count = self.backlog.hand_over(replica)
        log.warning("Replica %d is lost, and its %d requests will go on. %s", replica.index, count, connection.error)

    def _regain(self, replica: Replica) -> None:
        last_refusal = ""
        while not self._closed.is_set():
            replica.endpoint = self.launcher.recover(replica.index)
            self._lost[replica].clear()
            try:
                self._admit(replica, *self._connect(replica, RETRY_SECONDS))
                log.info("Replica %d is ready at %s.", replica.index, replica.endpoint)
                return
            except NoAnswerError:
                pass
            except EngineError as error:
                if self.launcher.restarts and isinstance(error, OtherModelError):  # as its next start would be
                    raise
                if str(error) != last_refusal and not self._closed.is_set():
                    log.warning("%s", error)
                last_refusal = str(error)
                self._closed.wait(RETRY_SECONDS)
            finally:
                self.backlog.review()

    def _give_up(self, replica: Replica, error: EngineError) -> None:
        with self._lock:
            self._given_up.add(replica)
        if len(self._given_up) == len(self._all):
            self.backlog.fail(error)
        elif not self._closed.is_set():
            log.error("Replica %d will not return. %s", replica.index, error)


def _all_done(futures: list[Future[None]]) -> Future[None]:
    """Done once they all are, with the first of their errors."""
    together: Future[None] = Future()
    together.set_running_or_notify_cancel()

    def check(_: object = None) -> None:
        for future in futures:
            if not future.done():
                future.add_done_callback(check)
                return
        for future in futures:
            if error := future.exception():
                together.set_exception(error)
                return
        together.set_result(None)

    check()
    return together


def _common_info(infos: list[EngineInfo]) -> EngineInfo:
    """What holds at every core."""
    processors = infos[0].logits_processors
    for info in infos:
        processors = [name for name in processors if name in info.logits_processors]
    limits = {name: min(getattr(info, name) for info in infos) for name in LIMITS}
    smallest = min(infos, key=lambda info: info.num_kv_blocks)
    return replace(smallest, logits_processors=processors, **limits)


def _difference(ours: EngineInfo, theirs: EngineInfo) -> str | None:
    if (ours.tokenizer is None) != (theirs.tokenizer is None):
        return "only one of them has a tokenizer"
    if _adapters(ours) != _adapters(theirs):
        return "its adapters differ from theirs"
    for name in SAME:
        if getattr(ours, name) == getattr(theirs, name):
            continue
        if name == "model_digest":
            return f"its model, {theirs.model}, differs from {ours.model} in its weights or its config"
        fault = f"its {name} is {getattr(theirs, name)}, and theirs is {getattr(ours, name)}"
        if name == "dtype":
            return f"{fault}. As auto depends on the machine, start all cores with the same dtype"
        return fault
    return None


def _adapters(info: EngineInfo) -> dict[str, str] | None:
    if info.adapters is None:
        return None
    return {adapter.name: adapter.digest for adapter in info.adapters}
