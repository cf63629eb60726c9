"""The cores behind one frontend, and which of them takes a request."""

import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from msgspec.structs import replace

from tercet.core.client.connection import Connection
from tercet.core.client.launch import CoreProcess
from tercet.core.protocol.errors import EngineError
from tercet.core.protocol.messages import Counts, Request, Stats
from tercet.frontend.engine.backlog import Backlog
from tercet.frontend.engine.stream import Stream, wake

PREFIX_SPAN = 64  # tokens; shorter shared prefixes are not worth a detour
MAX_PREFIXES = 1 << 16
SLACK = 4  # the requests by which a replica may lead the idlest and still be chosen for its cache
SUMMED = (
    *("iteration", "running", "waiting", "paused", "running_sequences", "worker_restarts"),
    *("used_blocks", "free_blocks", "weight_bytes", "kv_bytes"),
)


class Replica:
    def __init__(self, endpoint: str, keys: str | None, timeout: float, watch: bool) -> None:
        self.streams: set[Stream] = set()  # unfinished
        self.changed: set[Stream] = set()  # in this step
        after_outputs = functools.partial(wake, self.changed)
        self.connection = Connection(endpoint, keys=keys, timeout=timeout, after_outputs=after_outputs, watch=watch)
        self.backlog = Backlog(self.connection)


class Replicas:
    def __init__(
        self,
        endpoints: Sequence[str],
        processes: Sequence[CoreProcess] = (),
        keys: str | None = None,
        timeout: float = 10.0,
    ) -> None:
        self.processes = processes
        self.pid = os.getpid()
        self._homes: OrderedDict[int, Replica] = OrderedDict()  # by a prefix's hash, where it last went
        self._lock = threading.Lock()
        self._all: list[Replica] = []
        try:
            for endpoint in endpoints:
                self._all.append(Replica(endpoint, keys, timeout, watch=len(endpoints) > 1))
        except BaseException:
            self.close()
            raise
        # Each sizes its own pool, and a request must fit wherever it goes.
        self.info = min((replica.connection.info for replica in self._all), key=lambda info: info.num_kv_blocks)

    def __len__(self) -> int:
        return len(self._all)

    @property
    def error(self) -> EngineError | None:
        return next((replica.connection.error for replica in self._all if replica.connection.error), None)

    def choose(self, request: Request) -> Replica:
        """The replica that has seen the longest prefix of the request, unless it is much busier than the idlest.

        One that is restarting its workers is chosen only if all are.
        """
        if len(self._all) == 1:
            return self._all[0]
        prefixes = _prefix_hashes(request)
        with self._lock:
            ready = [replica for replica in self._all if not replica.connection.recovering] or self._all
            idlest = min(ready, key=lambda replica: len(replica.streams))
            homes = (self._homes[prefix] for prefix in reversed(prefixes) if self._homes.get(prefix) in ready)
            chosen = next((home for home in homes if len(home.streams) <= len(idlest.streams) + SLACK), idlest)
            for prefix in prefixes:
                self._homes[prefix] = chosen
                self._homes.move_to_end(prefix)
            while len(self._homes) > MAX_PREFIXES:
                self._homes.popitem(last=False)
        return chosen

    def stats(self) -> Future[Stats]:
        replies = [replica.connection.stats() for replica in self._all]
        total: Future[Stats] = Future()
        total.set_running_or_notify_cancel()

        def gather(_: object = None) -> None:
            if waiting := [reply for reply in replies if not reply.done()]:
                waiting[0].add_done_callback(gather)
                return
            try:
                total.set_result(_sum([reply.result() for reply in replies]))
            except EngineError as error:
                total.set_exception(error)

        gather()
        return total

    def subscribe(self, callback: Callable[[Stats], object]) -> Callable[[], None]:
        """Each step of any replica gives its own `step`, and the sums of the latest from all."""
        latest: dict[Replica, Stats] = {}
        turn = threading.Lock()

        def on_step(replica: Replica, stats: Stats) -> None:
            with turn:
                latest[replica] = stats
                others = [other for other in list(latest.values()) if other is not stats]
                callback(replace(_sum([stats, *others]), step=stats.step))

        def on_reply(replica: Replica, reply: Future[Stats]) -> None:
            if reply.exception() is None:  # without `turn`, which a callback may hold as it waits for this thread
                latest.setdefault(replica, reply.result())

        for replica in self._all:  # an idle one takes no step, but still counts
            replica.connection.stats().add_done_callback(functools.partial(on_reply, replica))
        cancels = [replica.connection.subscribe(functools.partial(on_step, replica)) for replica in self._all]

        def cancel() -> None:
            for each in cancels:
                each()

        return cancel

    def close(self) -> None:
        if os.getpid() == self.pid:  # not a fork that is exiting
            for replica in self._all:
                replica.connection.close()
            for process in self.processes:
                process.close()


def _prefix_hashes(request: Request) -> list[int]:
    ids = request.prompt_token_ids
    state = hash((request.cache_salt, *request.encoder_token_ids, *request.images))
    hashes = [state] if request.encoder_token_ids or request.images else []
    for end in range(PREFIX_SPAN, len(ids) + 1, PREFIX_SPAN):
        hashes.append(state := hash((state, *ids[end - PREFIX_SPAN : end])))
    return hashes


def _sum(parts: list[Stats]) -> Stats:
    return replace(
        parts[0],
        state="ready" if all(part.state == "ready" for part in parts) else "recovering",
        step=sum((part.step for part in parts), Counts()),
        total=sum((part.total for part in parts), Counts()),
        **{name: sum(getattr(part, name) for part in parts) for name in SUMMED},
    )
