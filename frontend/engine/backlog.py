"""Every open request of a frontend. Each is at a core, or is held here until one can take it.

A request whose core is lost goes to another with the tokens that it has. A core runs no model, so a
request is hardly ever the cause, and none is suspected. But none moves for ever.
"""

import contextlib
import heapq
import itertools
import threading
import time
from collections.abc import Iterator

from msgspec.structs import replace

from tercet.core.client.launchers import Launcher
from tercet.core.protocol.errors import EngineError, GenerationError, QueueFullError, TercetError
from tercet.core.protocol.messages import Request, RequestId
from tercet.core.protocol.seeds import SeedSource
from tercet.core.transport.processes import refuse_fork
from tercet.frontend.engine.routing import Replica, ReplicaChooser
from tercet.frontend.engine.stream import Stream, wake
from tercet.frontend.inputs.prompts import PreparedRequest

MAX_LOSSES = 8  # of cores that held one request
MAX_HELD_BYTES = 1 << 31  # while no core is up
MOST_URGENT = -(2**63)


class Ticket:
    """A request, and the listener for its stream."""

    def __init__(self, backlog: "Backlog", request: Request, stream: Stream, waits_for_room: bool) -> None:
        self.request = request
        self.stream = stream
        self.waits_for_room = waits_for_room
        self.size = stream.prepared.num_bytes + sum(map(len, request.images))
        self.replica: Replica | None = None  # None while it is held
        self.aborted = False
        self.losses = 0  # of cores that it was at
        self._backlog = backlog
        # All but the end goes straight to the stream.
        self.on_start = stream.on_start
        self.on_version = stream.on_version
        self.on_prompt_logprobs = stream.on_prompt_logprobs
        self.on_prompt_experts = stream.on_prompt_experts
        self.on_routed_experts = stream.on_routed_experts
        self.on_token = stream.on_token
        self.on_sampler_state = stream.on_sampler_state
        self.on_vector = stream.on_vector
        self.on_end = stream.on_end

    def on_finish(self, error: TercetError | None) -> None:
        self._backlog.finish(self, error)

    def what_is_left(self) -> Request:
        """The request as its next core must get it."""
        request = self.request
        if self.losses and not request.pooling:
            request = replace(request, resume=self.stream.so_far())
        if self.losses and self.stream.started_at:  # it does not queue for a second time
            request = replace(request, priority=max(MOST_URGENT, request.priority - 1))
        return request


class Backlog:
    """Any thread may call it.

    A stream is written by its replica's thread, and a held one by whoever has the lock.
    """

    def __init__(self, replicas: list[Replica], launcher: Launcher, pid: int, seed: int | None) -> None:
        self.error: EngineError | None = None  # set for good, when no core will come any more
        self.max_queued_requests = 0
        self._replicas = replicas
        self._fails_over = launcher.fails_over
        self._patience = launcher.patience
        self._pid = pid
        self._chooser = ReplicaChooser(len(replicas))
        self._ids = itertools.count()
        self._seeds = SeedSource(seed)
        self._lock = threading.RLock()
        self._tickets: dict[RequestId, Ticket] = {}
        self._num_bytes = 0
        # A heap of the held requests' priorities and ids. An entry may outlive its request.
        self._turns: list[tuple[int, RequestId]] = []
        self._ended: set[Stream] = set()  # held ones, to be woken once the lock is free
        self._last_up = time.monotonic()  # when a core was last known to be there

    def new_request(self, prepared: PreparedRequest) -> Request:
        """With an id, and with nothing left open that two cores might fill in differently."""
        params = prepared.request.params
        if self._fails_over and params is not None:
            params = self._seeds.seeded(replace(params, max_tokens=prepared.resolved.max_tokens))
        return replace(prepared.request, id=next(self._ids), params=params)

    def submit(self, request: Request, stream: Stream, wait_for_room: bool) -> None:
        ticket = Ticket(self, request, stream, wait_for_room)
        with self._lock:
            if self.error is not None:
                raise EngineError(*self.error.args)
            self._tickets[request.id] = ticket
            self._num_bytes += ticket.size
            try:
                if self._send(ticket):
                    return
            except BaseException:
                if ticket.replica is None:
                    self._forget(ticket)
                raise
            self._hold_or_refuse(ticket)
        self._wake()

    def abort(self, request_id: RequestId, index: int | None = None) -> None:
        with contextlib.suppress(EngineError), self._changing():
            ticket = self._tickets.get(request_id)
            if ticket is None:
                return
            if index is None:
                ticket.aborted = True
            if ticket.replica is None:
                self._end(ticket, None)
            elif (connection := ticket.replica.connection) is not None:
                connection.abort(request_id, index)

    def finish(self, ticket: Ticket, error: TercetError | None) -> None:
        """On the thread of the ticket's replica."""
        with self._changing():
            replica = ticket.replica
            will_move = isinstance(error, EngineError) and self._fails_over and self.error is None
            if replica is None or will_move:
                return  # it stays there for `hand_over`
            self._take_back(ticket, replica)
            if ticket.aborted and isinstance(error, QueueFullError):
                error = None
            refused = isinstance(error, QueueFullError)
            if refused and ticket.waits_for_room and (replica.load or ticket.losses):
                replica.limit = replica.load  # the queue is full in bytes, or is shared with other clients
                self._hold(ticket)
            else:
                replica.limit = min(replica.limit + 1, self.max_queued_requests)
                self._forget(ticket)
                ticket.stream.on_finish(error)
            self._send_held()

    def hand_over(self, replica: Replica) -> int:
        """Take back the requests of a replica whose connection has ended.

        Returns how many they were.
        """
        with self._changing():
            self._last_up = time.monotonic()
            orphans = self._tickets_at(replica)
            for ticket in orphans:
                self._take_back(ticket, replica)
                ticket.losses += 1
                ticket.waits_for_room = True
                if ticket.aborted or ticket.stream.so_far() is None:
                    self._end(ticket, None)
                elif ticket.losses >= MAX_LOSSES:
                    self._end(ticket, GenerationError(f"{MAX_LOSSES} cores were lost while they held this request."))
                else:
                    self._hold(ticket)
            self._send_held()
        return len(orphans)

    def review(self) -> None:
        """Try the held requests again, and fail those that have waited too long for a core.

        Call it now and then.
        """
        with self._changing():
            for replica in self._up():
                self._last_up = time.monotonic()
                replica.limit = max(1, replica.limit)
            self._send_held()
            if self._has_waited_too_long():
                for ticket in self._tickets_at(None):
                    self._end(ticket, self._no_core())

    def fail(self, error: EngineError) -> None:
        """End for good. Requests at a core that is still connected end when its connection does."""
        with self._changing():
            self.error = self.error or error
            for ticket in list(self._tickets.values()):
                if ticket.replica is None or ticket.replica.connection is None:
                    ticket.replica = None
                    self._end(ticket, EngineError(*self.error.args))

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        refuse_fork(self._pid)  # first, because in a fork the lock may be held for ever
        try:
            with self._lock:
                yield
        finally:
            self._wake()

    def _wake(self) -> None:
        if self._ended:
            with self._lock:
                ended = self._ended
                self._ended = set()
            wake(ended)

    def _up(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.is_up]

    def _tickets_at(self, replica: Replica | None) -> list[Ticket]:
        return [ticket for ticket in self._tickets.values() if ticket.replica is replica]

    def _has_waited_too_long(self) -> bool:
        return not self._up() and time.monotonic() - self._last_up > self._patience

    def _no_core(self) -> EngineError:
        return EngineError(f"Every core has died or cannot be reached, and none has returned in {self._patience:g} s.")

    def _hold_or_refuse(self, ticket: Ticket) -> None:
        is_full = len(self._tickets) > self.max_queued_requests or self._num_bytes > MAX_HELD_BYTES
        if is_full and not ticket.waits_for_room:
            self._end(ticket, QueueFullError("The queue is full, and waits for a core. Try again later."))
        elif self._has_waited_too_long():
            self._end(ticket, self._no_core())
        else:
            self._hold(ticket)

    def _hold(self, ticket: Ticket) -> None:
        heapq.heappush(self._turns, (ticket.request.priority, ticket.request.id))

    def _send_held(self) -> None:
        while self._turns:
            _, request_id = heapq.heappop(self._turns)
            ticket = self._tickets.get(request_id)
            if ticket is None:
                continue
            try:
                if not self._send(ticket):
                    self._hold(ticket)
                    return
            except TercetError as error:
                self._end(ticket, error)

    def _send(self, ticket: Ticket) -> bool:
        """False if no core can take it."""
        candidates = self._up()
        if ticket.waits_for_room:
            candidates = [replica for replica in candidates if replica.load < replica.limit]
        while candidates:
            replica = self._chooser.choose(ticket.request, candidates)
            if self._send_to(replica, ticket):
                return True
            candidates.remove(replica)
        return False

    def _send_to(self, replica: Replica, ticket: Ticket) -> bool:
        """False if its core was lost just now."""
        connection = replica.connection
        if connection is None:
            return False
        request = ticket.what_is_left()
        ticket.replica = replica
        ticket.stream.changed = replica.changed
        ticket.stream.replica = replica.index
        replica.load += 1
        try:
            connection.submit(request, ticket)
        except TercetError as error:
            self._take_back(ticket, replica)
            if isinstance(error, EngineError) and self._fails_over:
                return False
            raise
        return True

    def _take_back(self, ticket: Ticket, replica: Replica) -> None:
        ticket.replica = None
        replica.load -= 1

    def _forget(self, ticket: Ticket) -> None:
        del self._tickets[ticket.request.id]
        self._num_bytes -= ticket.size

    def _end(self, ticket: Ticket, error: TercetError | None) -> None:
        """Of a request that no core has."""
        self._forget(ticket)
        ticket.stream.changed = self._ended
        ticket.stream.on_finish(error)
