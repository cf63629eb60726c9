"""One caller's connection: what uvicorn's protocol lacks, so that no caller can hold a socket or memory for ever."""

import asyncio
import math
import resource
import time
from collections import deque
from typing import cast

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

MAX_HEAD_BYTES = 1 << 16
HEAD_SECONDS = 10.0  # for a request's line and headers, from the first byte or from the start of the connection
KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so that they close it first
UNREAD_SECONDS = 60.0  # for a caller to read anything of a reply that waits for it
MAX_PIPELINED = 128  # requests that are sent before the reply to an earlier one
PIPELINE_BYTES = 1 << 16  # of such requests, after which reading waits for their turn
SPARE_FILES = 96  # descriptors that connections leave to the engine and to fetching images
EVICTED_AT_ONCE = 32


def max_connections() -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(files - SPARE_FILES, files // 2) if files != resource.RLIM_INFINITY else 2**31


class HttpConnection(HttpToolsProtocol):
    """The server calls `check` about once a second."""

    _room = MAX_HEAD_BYTES  # the bytes that may still come before a head ends or a body goes on
    _pipelined = 0  # the bytes that have come since the pipeline was last empty
    _request_due = math.inf  # when to give up waiting for the next request's head
    _unread, _read_due = 0, math.inf  # the bytes that waited at the last check, and when some must have been read

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._unanswered: deque[RequestResponseCycle] = deque()  # the first is being answered
        self._last_request_at = time.monotonic()
        self._request_due = self._last_request_at + HEAD_SECONDS
        if len(self.connections) > max_connections() and not self._make_room():
            self._refuse(503, "The server has all the connections that its limit on open files allows.")

    def connection_lost(self, exc: Exception | None) -> None:
        """uvicorn tells only the newest request, but in a pipeline it is the oldest that runs."""
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def check(self) -> None:
        now, unread = time.monotonic(), self.transport.get_write_buffer_size()
        if unread < self._unread or not self._unread:
            self._read_due = now + UNREAD_SECONDS
        self._unread = unread
        if now > self._read_due:
            self.transport.abort()
        elif now > self._request_due and not self._unanswered:
            self.transport.close()

    def data_received(self, data: bytes | memoryview) -> None:
        """httptools gathers headers and trailers without limit, so it is fed no more than they may hold."""
        self._unset_keepalive_if_required()
        self._pipelined = len(data) + (self._pipelined if self.pipeline else 0)
        while data and not self.transport.is_closing():
            part, data = data[: self._room], data[self._room :]
            self._room -= len(part)
            try:
                self.parser.feed_data(part)
            except httptools.HttpParserUpgrade as offer:
                data = self._without_upgrade() + part[offer.args[0] :] + data
            except httptools.HttpParserError as error:
                cause = error.__context__ or error  # the parser wraps what uvicorn's checks raise
                self._refuse(400, f"This is not a valid HTTP/1.1 request: {cause}.")
            if not self._room:
                self._refuse(400, f"The request's line and headers have over {MAX_HEAD_BYTES:,} bytes.")
            if len(self.pipeline) > MAX_PIPELINED:
                self.transport.abort()
        if self.pipeline and self._pipelined < PIPELINE_BYTES and not self.transport.is_closing():
            self.flow.resume_reading()  # uvicorn has paused it, and would not see the caller leave

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._request_due = min(self._request_due, time.monotonic() + HEAD_SECONDS)

    def on_headers_complete(self) -> None:
        self._room, self._request_due, self._last_request_at = MAX_HEAD_BYTES, math.inf, time.monotonic()
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._room = MAX_HEAD_BYTES
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._room = MAX_HEAD_BYTES
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        if not self._unanswered:  # uvicorn's own timer for this ends at any byte, even one of a refused body
            self._request_due = time.monotonic() + KEEP_ALIVE_SECONDS

    @property
    def _waits_for_caller(self) -> bool:
        return not self._unanswered or self._unanswered[0].more_body

    def _without_upgrade(self) -> bytes:
        """The head of a request that offers another protocol, such as h2c, to be parsed again without the offer.

        The parser takes all that follows such a head for the other protocol, so the body would be lost.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version()
        if method == b"CONNECT":
            self._refuse(400, "This server is not a proxy.")
        self.parser = httptools.HttpRequestParser(self)
        headers = [b"%b:%b" % (name, value) for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join([b"%b %b HTTP/%b" % (method, self.url, version.encode()), *headers, b"", b""])

    def _make_room(self) -> bool:
        """Drop the connections that have kept the server waiting longest for a request, or for the rest of one."""
        waiting = [
            other
            for other in cast(set[HttpConnection], self.connections) - {self}
            if other._waits_for_caller and not other.transport.get_write_buffer_size()
        ]
        for other in sorted(waiting, key=lambda other: other._last_request_at)[:EVICTED_AT_ONCE]:
            other.transport.abort()
            self.connections.discard(other)
        return bool(waiting)

    def _refuse(self, status: int, message: str) -> None:
        if not self.transport.is_closing():
            body = message.encode()
            headers = b"content-type: text/plain\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[status] + headers + body)
            self.transport.close()
