"""The replicas' statistics as one.

Counters go on where they stood when a replica's core is replaced.
"""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace

from tercet.core.client.connection import Connection
from tercet.core.protocol.errors import EngineError
from tercet.core.protocol.messages import Counts, ReplicaState, ReplicaStats, Stats
from tercet.frontend.engine.routing import Replica

log = logging.getLogger(__name__)

COUNTERS = ("iteration", "worker_restarts", "total")
GAUGES = ("running", "waiting", "paused", "running_sequences", "used_blocks", "free_blocks", "weight_bytes", "kv_bytes")
NOTHING = Stats(
    reply=True,
    state="recovering",
    timestamp=0.0,
    step_seconds=0.0,
    step=Counts(),
    total=Counts(),
    **dict[str, Any](dict.fromkeys(("iteration", "worker_restarts", *GAUGES), 0)),
)
Callback = Callable[[Stats], object]


class Statistics:
    def __init__(self, replicas: list[Replica], error: Callable[[], EngineError | None]) -> None:
        self._replicas = replicas
        self._error = error
        self._latest = dict.fromkeys(replicas, NOTHING)  # with the offsets
        self._offsets: dict[Replica, dict[str, Any]] = {replica: {} for replica in replicas}
        self._losses = dict.fromkeys(replicas, 0)
        self._callbacks: list[Callback] = []  # replaced, never changed in place
        self._unsubscribe: dict[Replica, Callable[[], None]] = {}
        self._lock = threading.RLock()
        self._turn = threading.Lock()  # the callbacks run one at a time

    def join(self, replica: Replica, connection: Connection, first: Stats) -> None:
        """`first` is what the connection's core has just said."""
        with self._lock:
            if (last := self._latest[replica]) is not NOTHING:
                self._offsets[replica] = {name: getattr(last, name) - getattr(first, name) for name in COUNTERS}
            self._note(replica, first)
            replica.connection = connection
            if self._callbacks:
                self._listen(replica)

    def lose(self, replica: Replica) -> None:
        with self._lock:
            self._losses[replica] += 1
            self._unsubscribe.pop(replica, None)
            lasting = (*COUNTERS, "activity", "weight_version")  # its next core will be brought to these
            self._latest[replica] = replace(NOTHING, **{name: getattr(self._latest[replica], name) for name in lasting})

    def ask(self) -> Future[Stats]:
        """A replica that is silent is not waited for, and one that is lost meanwhile counts as down."""
        if (error := self._error()) is not None:
            raise EngineError(*error.args)
        replies = self._refresh()
        total: Future[Stats] = Future()
        total.set_running_or_notify_cancel()

        def gather(_: object = None) -> None:
            if waiting := [reply for reply in replies if not reply.done()]:
                waiting[0].add_done_callback(gather)
            elif (error := self._error()) is not None:
                total.set_exception(EngineError(*error.args))
            else:
                described = [self._describe(replica) for replica in self._replicas]
                state = "ready" if all(each.state == "ready" for each in described) else "recovering"
                newest = max(self._latest.values(), key=lambda stats: stats.timestamp)
                step = sum((stats.step for stats in self._latest.values()), Counts())
                total.set_result(replace(self._sum(newest), reply=True, state=state, step=step, replicas=described))

        gather()
        return total

    def subscribe(self, callback: Callback) -> Callable[[], None]:
        """Each step of any replica gives its own `step`, and the sums of the latest from all."""
        self.ask()  # an idle replica takes no step, but still counts
        with self._lock:
            self._callbacks = [*self._callbacks, callback]
            for replica in self._replicas:
                self._listen(replica)

        def cancel() -> None:
            with self._lock:
                self._callbacks = [other for other in self._callbacks if other is not callback]
                while self._unsubscribe and not self._callbacks:
                    self._unsubscribe.popitem()[1]()

        return cancel

    def _refresh(self) -> list[Future[None]]:
        def on_reply(replica: Replica, noted: Future[None], reply: Future[Stats]) -> None:
            if reply.exception() is None:
                self._note(replica, reply.result())
            noted.set_result(None)

        waiting = []
        for replica in self._replicas:
            if (connection := replica.connection) is not None and not connection.silent:
                with contextlib.suppress(EngineError):
                    noted = Future[None]()
                    connection.stats().add_done_callback(functools.partial(on_reply, replica, noted))
                    waiting.append(noted)
        return waiting

    def _listen(self, replica: Replica) -> None:
        if (connection := replica.connection) is not None and replica not in self._unsubscribe:
            with contextlib.suppress(EngineError):
                self._unsubscribe[replica] = connection.subscribe(functools.partial(self._on_step, replica))

    def _on_step(self, replica: Replica, stats: Stats) -> None:
        with self._turn:
            self._note(replica, stats)
            total = self._sum(stats)
            for callback in self._callbacks:
                try:
                    callback(total)
                except Exception:
                    log.exception("A statistics subscriber failed.")

    def _note(self, replica: Replica, stats: Stats) -> None:
        offsets = self._offsets[replica]
        self._latest[replica] = replace(stats, **{name: getattr(stats, name) + offsets[name] for name in offsets})

    def _sum(self, newest: Stats) -> Stats:
        parts = list(self._latest.values())
        return replace(
            newest,
            state="ready" if all(part.state == "ready" for part in parts) else "recovering",
            total=sum((part.total for part in parts), Counts()),
            **{name: sum(getattr(part, name) for part in parts) for name in ("iteration", "worker_restarts", *GAUGES)},
        )

    def _describe(self, replica: Replica) -> ReplicaStats:
        stats = self._latest[replica]
        connection = replica.connection
        state: ReplicaState = stats.state
        if connection is None or connection.error:
            state = "down"
        elif connection.silent:
            state = "unresponsive"
        return ReplicaStats(
            endpoint=replica.endpoint,
            state=state,
            losses=self._losses[replica],
            **{name: getattr(stats, name) for name in ReplicaStats.__struct_fields__ if name in (*GAUGES, *COUNTERS)},
        )
