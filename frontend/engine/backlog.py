"""Requests that wait in the frontend until their core's queue has room, whichever thread or task made them."""

import contextlib
import heapq
import threading

from tercet.core.client.connection import Connection
from tercet.core.protocol.errors import QueueFullError, TercetError
from tercet.core.protocol.messages import Ended, Request, RequestId, TokenLogprobs
from tercet.core.transport.processes import refuse_fork
from tercet.frontend.engine.stream import Stream


class Backlog:
    """Stands in front of a connection. It holds a request only while another is at the core, whose end sends it on."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.RLock()
        self._sent: dict[RequestId, Ticket] = {}
        self._held: dict[RequestId, Ticket] = {}
        self._turns: list[tuple[int, RequestId]] = []  # a heap of the held requests' priorities and ids
        self._limit = connection.info.max_queued_requests  # lower for a while after the core refuses one

    def submit(self, request: Request, stream: Stream) -> None:
        ticket = Ticket(self, request, stream)
        with self._lock:
            if len(self._sent) < self._limit:
                self._send(ticket)
            else:
                self._hold(ticket)

    def abort(self, request_id: RequestId, index: int | None = None) -> None:
        with contextlib.suppress(TercetError):  # a held request that cannot be sent fails in its turn
            refuse_fork(self._connection.pid)
            with self._lock:
                if held := self._held.get(request_id):
                    self._send(held)  # only the connection's thread may end a stream, so the core has to answer
                if index is None and (sent := self._sent.get(request_id)):
                    sent.aborted = True
                self._connection.abort(request_id, index)

    def finish(self, ticket: "Ticket", error: TercetError | None) -> None:
        with self._lock:
            self._sent.pop(ticket.request.id, None)
            refused = isinstance(error, QueueFullError)
            if refused and ticket.aborted:
                ticket.stream.on_finish(None)
            elif refused and self._sent:  # the queue is full in bytes, or is shared with other clients
                self._limit = len(self._sent)
                self._hold(ticket)
            else:
                self._limit = min(self._limit + 1, self._connection.info.max_queued_requests)
                ticket.stream.on_finish(error)
            while self._turns and len(self._sent) < self._limit:
                if held := self._held.pop(heapq.heappop(self._turns)[1], None):
                    try:
                        self._send(held)
                    except TercetError as failure:
                        held.stream.on_finish(failure)

    def _hold(self, ticket: "Ticket") -> None:
        heapq.heappush(self._turns, (ticket.request.priority, ticket.request.id))
        self._held[ticket.request.id] = ticket

    def _send(self, ticket: "Ticket") -> None:
        self._sent[ticket.request.id] = ticket
        try:
            self._connection.submit(ticket.request, ticket)
        except BaseException:
            self._sent.pop(ticket.request.id, None)
            raise
        self._held.pop(ticket.request.id, None)


class Ticket:
    """The listener for a stream. It keeps the request until it starts, in case the core refuses it."""

    def __init__(self, backlog: Backlog, request: Request, stream: Stream) -> None:
        self.request, self.stream = request, stream
        self.aborted = False
        self._backlog = backlog

    def on_start(self, num_cached_tokens: int) -> None:
        self.request = self.stream.prepared.request  # the same, but without its pixels
        self.stream.on_start(num_cached_tokens)

    def on_prompt_logprobs(self, entries: list[TokenLogprobs]) -> None:
        self.stream.on_prompt_logprobs(entries)

    def on_token(self, index: int, token_id: int, logprob: float, details: TokenLogprobs | None) -> None:
        self.stream.on_token(index, token_id, logprob, details)

    def on_vector(self, values: bytes) -> None:
        self.stream.on_vector(values)

    def on_end(self, ended: Ended) -> None:
        self.stream.on_end(ended)

    def on_finish(self, error: TercetError | None) -> None:
        self._backlog.finish(self, error)
