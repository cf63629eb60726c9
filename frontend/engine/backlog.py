"""Every open request of a frontend. Each is at a core, or is held here until one can take it.

A request whose core is lost goes to another with the tokens that it has. One that was at two lost cores without
gaining a token is a suspect. Suspects go out one at a time: one that gains a token is cleared, and one that loses a
third core fails.
"""

import contextlib
import heapq
import itertools
import random
import threading
import time
from collections.abc import Iterator

from msgspec.structs import replace

from tercet.core.protocol.errors import EngineError, GenerationError, QueueFullError, TercetError
from tercet.core.protocol.messages import Request, RequestId
from tercet.core.transport.processes import refuse_fork
from tercet.frontend.engine.routing import Replica, Router
from tercet.frontend.engine.stream import Stream, wake
from tercet.frontend.inputs.prompts import PreparedRequest

LOSSES_OF_A_SUSPECT = 2
MAX_LOSSES = 8  # even with tokens in between
MAX_HELD_BYTES = 1 << 31  # while no core is up
MOST_URGENT = -(2**63)


class Ticket:
    """A request, and the listener for its stream."""

    def __init__(self, backlog: "Backlog", request: Request, stream: Stream, waits_for_room: bool) -> None:
        self.request, self.stream, self.waits_for_room = request, stream, waits_for_room
        self.size = stream.prepared.num_bytes + sum(map(len, request.images))
        self.replica: Replica | None = None  # None while it is held
        self.aborted = False
        self.losses = 0  # of cores that it was at
        self.fruitless_losses = 0  # the latest of those, since it gained a token
        self.tokens_at_loss = 0
        self.held_since = 0.0
        self._backlog = backlog
        self.on_start, self.on_prompt_logprobs, self.on_end = stream.on_start, stream.on_prompt_logprobs, stream.on_end
        self.on_token = stream.on_token
        self.on_sampler_state = stream.on_sampler_state
        self.on_vector = stream.on_vector

    @property
    def has_advanced(self) -> bool:
        return self.stream.num_generated_tokens > self.tokens_at_loss

    @property
    def is_suspect(self) -> bool:
        return self.fruitless_losses >= LOSSES_OF_A_SUSPECT

    def on_finish(self, error: TercetError | None) -> None:
        self._backlog.finish(self, error)


class Backlog:
    """Any thread may call it. A stream is written by its replica's thread, and a held one by whoever has the lock."""

    def __init__(
        self, replicas: list[Replica], pid: int, *, fails_over: bool, restarts: bool, patience: float, seed: int | None
    ) -> None:
        self.error: EngineError | None = None  # set for good, when no core will come any more
        self.max_queued_requests = 0
        self._replicas, self._pid = replicas, pid
        self._fails_over, self._restarts, self._patience = fails_over, restarts, patience
        self._router = Router(len(replicas))
        self._ids, self._seeds = itertools.count(), random.Random(seed)
        self._lock = threading.RLock()
        self._tickets: dict[RequestId, Ticket] = {}
        self._num_bytes = 0
        # Heaps of the held requests' priorities and ids. An entry may outlive its request.
        self._turns: list[tuple[int, RequestId]] = []
        self._suspects: list[tuple[int, RequestId]] = []
        self._on_trial: Ticket | None = None
        self._ended: set[Stream] = set()  # held ones, to be woken once the lock is free
        self._last_up = time.monotonic()  # when a core was last known to be there

    def new_request(self, prepared: PreparedRequest) -> Request:
        """With an id, and with nothing left open that two cores might fill in differently."""
        request, params, resolved = prepared.request, prepared.request.params, prepared.resolved
        if self._fails_over and params is not None:
            seed = self._seeds.getrandbits(63) if resolved.seed is None else resolved.seed
            params = replace(params, seed=seed, max_tokens=resolved.max_tokens)
        return replace(request, id=next(self._ids), params=params)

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
            is_full = len(self._tickets) > self.max_queued_requests or self._num_bytes > MAX_HELD_BYTES
            if is_full and not wait_for_room:
                self._end(ticket, QueueFullError("The queue is full, and waits for a core. Try again later."))
            elif not self._up() and time.monotonic() - self._last_up > self._patience:
                self._end(ticket, self._no_core())
            else:
                self._hold(ticket)
        self._wake()

    def abort(self, request_id: RequestId, index: int | None = None) -> None:
        with contextlib.suppress(EngineError), self._changing():
            if (ticket := self._tickets.get(request_id)) is None:
                return
            ticket.aborted |= index is None
            if ticket.replica is None:
                self._end(ticket, None)
            elif (connection := ticket.replica.connection) is not None:
                connection.abort(request_id, index)

    def finish(self, ticket: Ticket, error: TercetError | None) -> None:
        """On the thread of the ticket's replica."""
        with self._changing():
            replica = ticket.replica
            if replica is None or (isinstance(error, EngineError) and self._fails_over and self.error is None):
                return  # it stays there for `hand_over`
            self._take_back(ticket, replica)
            refused = isinstance(error, QueueFullError)
            if refused and ticket.waits_for_room and not ticket.aborted and (replica.load or ticket.losses):
                replica.limit = replica.load  # the queue is full in bytes, or is shared with other clients
                self._hold(ticket)
            else:
                replica.limit = min(replica.limit + 1, self.max_queued_requests)
                self._forget(ticket)
                ticket.stream.on_finish(None if refused and ticket.aborted else error)
            self._send_held()

    def after_outputs(self, replica: Replica) -> None:
        wake(replica.changed)
        if (suspect := self._on_trial) is not None and suspect.has_advanced:
            with self._changing():
                self._send_held()

    def hand_over(self, replica: Replica) -> int:
        """Take back the requests of a replica whose connection has ended. Returns how many they were."""
        with self._changing():
            self._last_up = time.monotonic()
            orphans = [ticket for ticket in self._tickets.values() if ticket.replica is replica]
            for ticket in orphans:
                self._take_back(ticket, replica)
                ticket.fruitless_losses = 1 if ticket.has_advanced else ticket.fruitless_losses + 1
                ticket.losses += 1
                ticket.tokens_at_loss, ticket.waits_for_room = ticket.stream.num_generated_tokens, True
                if ticket.aborted or ticket.stream.so_far() is None:
                    self._end(ticket, None)
                elif ticket.fruitless_losses > LOSSES_OF_A_SUSPECT or ticket.losses >= MAX_LOSSES:
                    cause = (
                        f"{ticket.losses} cores were lost while they held this request, so it is taken to be the cause."
                    )
                    self._end(ticket, GenerationError(cause))
                else:
                    self._hold(ticket)
            self._send_held()
        return len(orphans)

    def review(self) -> None:
        """Try the held requests again, and fail those that have waited too long for a core. Call it now and then."""
        with self._changing():
            now, up = time.monotonic(), self._up()
            self._last_up = now if up else self._last_up
            for replica in up:
                replica.limit = max(1, replica.limit)
            self._send_held()
            if now - self._last_up > self._patience:
                for ticket in self._held():
                    self._end(ticket, self._no_core())
            elif self._suspects and not self._may_risk_a_core():
                cause = "Two cores were lost while they held this request, and the last one is not risked on it."
                for ticket in self._held():
                    if ticket.is_suspect and now - ticket.held_since > self._patience:
                        self._end(ticket, GenerationError(cause))

    def fail(self, error: EngineError) -> None:
        """End for good. Requests at a core that is still connected end when its connection does."""
        with self._changing():
            self.error = error = self.error or error
            for ticket in list(self._tickets.values()):
                if ticket.replica is None or ticket.replica.connection is None:
                    ticket.replica = None
                    self._end(ticket, EngineError(*error.args))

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
                ended, self._ended = self._ended, set()
            wake(ended)

    def _up(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.is_up]

    def _held(self) -> list[Ticket]:
        return [ticket for ticket in self._tickets.values() if ticket.replica is None]

    def _no_core(self) -> EngineError:
        return EngineError(f"Every core has died or cannot be reached, and none has returned in {self._patience:g} s.")

    def _may_risk_a_core(self) -> bool:
        return self._restarts or len(self._up()) > 1

    def _hold(self, ticket: Ticket) -> None:
        ticket.held_since = time.monotonic()
        heapq.heappush(
            self._suspects if ticket.is_suspect else self._turns, (ticket.request.priority, ticket.request.id)
        )

    def _send_held(self) -> None:
        if self._on_trial is not None and self._on_trial.has_advanced:
            self._on_trial = None
        while self._suspects and not self._on_trial and self._may_risk_a_core() and self._send_first(self._suspects):
            pass
        while self._turns and self._send_first(self._turns):
            pass

    def _send_first(self, turns: list[tuple[int, RequestId]]) -> bool:
        """False if no core can take it."""
        turn = heapq.heappop(turns)
        if (ticket := self._tickets.get(turn[1])) is None:
            return True
        try:
            if not self._send(ticket):
                heapq.heappush(turns, turn)
                return False
        except TercetError as error:
            self._end(ticket, error)
        return True

    def _send(self, ticket: Ticket) -> bool:
        """False if no core can take it."""
        request, stream = ticket.request, ticket.stream
        if ticket.losses and not request.pooling:
            request = replace(request, resume=stream.so_far())
        if ticket.is_suspect or (ticket.losses and stream.started_at):  # these do not queue for a second time
            request = replace(request, priority=max(MOST_URGENT, request.priority - 1))
        candidates = [each for each in self._up() if each.load < each.limit or not ticket.waits_for_room]
        while candidates:
            replica = ticket.replica = self._router.choose(request, candidates)
            stream.changed, stream.replica = replica.changed, replica.index
            replica.load += 1
            self._on_trial = ticket if ticket.is_suspect else self._on_trial
            try:
                if (connection := replica.connection) is not None:
                    connection.submit(request, ticket)
                    return True
            except TercetError as error:
                if not (isinstance(error, EngineError) and self._fails_over):
                    self._take_back(ticket, replica)
                    raise
            self._take_back(ticket, replica)  # it was lost just now
            candidates.remove(replica)
        return False

    def _take_back(self, ticket: Ticket, replica: Replica) -> None:
        ticket.replica = None
        replica.load -= 1
        if ticket is self._on_trial:
            self._on_trial = None

    def _forget(self, ticket: Ticket) -> None:
        del self._tickets[ticket.request.id]
        self._num_bytes -= ticket.size

    def _end(self, ticket: Ticket, error: TercetError | None) -> None:
        """Of a request that no core has."""
        self._forget(ticket)
        ticket.stream.changed = self._ended
        ticket.stream.on_finish(error)
