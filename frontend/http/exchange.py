"""Running a responder's task for one HTTP caller, in plain ASGI. Every token takes this path."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tercet.core.protocol.errors import QueueFullError, TercetError
from tercet.frontend.api.framing import NAMED_EVENTS
from tercet.frontend.api.json_text import in_pieces
from tercet.frontend.api.keys import KeyScope
from tercet.frontend.api.responder import Responder, ShortStream, TextReply
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.stream import Stream
from tercet.frontend.engine.task import TaskRun
from tercet.frontend.http.logs import COUNTS, LATE_ERROR, STREAMS
from tercet.frontend.http.metrics import Metrics
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import RequestOutput

ErrorReply = Callable[[TercetError], tuple[int, Any]]
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
JSON_HEADERS = [(b"content-type", b"application/json")]
STATUS_SECONDS = 1.0  # a stream's status waits this long for a first token, so that a refusal can still set it
PING_SECONDS = 5.0  # a stream that has been silent from one look to the next gets a sign of life
PING = b": ping\n\n"
MAX_INLINE_WEIGHT = 4096  # more tokens and logprobs than this are turned into JSON off the event loop
WRITE_BYTES = 1 << 18
MAX_HELD_BYTES = 1 << 31  # for the uploads of all the tasks that are under way
SEND_BODY = "tercet.send"  # in a request's scope: the server's own `send`, as the layers above it change only headers


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, ERROR_HEADERS.get(status), "application/json")


def error_response(error: TercetError, error_reply: ErrorReply) -> Response:
    status, content = error_reply(error)
    return json_response(content, status)


def stream_response(stream: ShortStream) -> Response:
    headers = {name.decode(): value.decode() for name, value in NAMED_EVENTS.headers}
    return Response(NAMED_EVENTS.write(stream.events), headers=headers)


class ServerState:
    """What the exchanges of one server share."""

    def __init__(self, engine: Engine, metrics: Metrics, reply_threads: Executor) -> None:
        self.engine = engine
        self.metrics = metrics
        self.reply_threads = reply_threads
        self._num_uploads = 0
        self._held_bytes = 0

    @contextlib.contextmanager
    def holding(self, num_bytes: int) -> Iterator[None]:
        """The engine's queue bounds requests, but not the uploads from which tasks make them."""
        has_too_many = self._num_uploads >= self.engine.info.max_queued_requests
        is_too_large = self._held_bytes + num_bytes > MAX_HELD_BYTES
        if self._num_uploads and (has_too_many or is_too_large):
            raise QueueFullError(f"The server already holds {self._num_uploads:,} uploads. Try again later.")
        self._num_uploads += 1
        self._held_bytes += num_bytes
        try:
            yield
        finally:
            self._num_uploads -= 1
            self._held_bytes -= num_bytes


class Exchange(Response):
    """Runs the task when it is called, and aborts whatever is left of it when it ends in any way."""

    def __init__(self, responder: Responder[Any], error_reply: ErrorReply, key: KeyScope, server: ServerState) -> None:
        self._responder = responder
        self._error_reply = error_reply
        self._key = key
        self._server = server
        self._opened = False
        self._is_silent = True  # since the last look
        self._in_pool = False  # another thread is using the responder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responder = self._responder
        self._send = send
        self._send_body = scope[SEND_BODY]
        # A task with counts of its own may make too many requests to keep for the log.
        self._logged: list[Stream] | None = None if responder.log_counts() else scope[STREAMS]
        # The body has been read, so the next message can only be the disconnection.
        gone = asyncio.ensure_future(receive())
        work = asyncio.create_task(self._run_with_upload() if responder.held_bytes else self._run())
        try:
            await self._wait_for_either([gone, work])
            if not work.done():
                return
            ending = work.result()
            if isinstance(ending, bytes):
                await self._write(ending, more=False)
            else:
                await ending(scope, receive, send)
        except TercetError as error:
            error.__traceback__ = None  # a cycle, which would hold the request's pixels until the next collection
            if self._opened:
                scope[LATE_ERROR] = error
                _, body = self._error_reply(error)
                await self._write(self._last_bytes(responder.failure_events(body)), more=False)
            else:
                await error_response(error, self._error_reply)(scope, receive, send)
        finally:
            gone.cancel()
            work.cancel()
            if self._logged is None:
                scope[COUNTS] = responder.log_counts()

    async def _wait_for_either(self, either: list[asyncio.Future[Any]]) -> None:
        """Meanwhile a stream gets its status and its pings."""
        responder = self._responder
        if not responder.stream:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            return
        if not responder.checks_as_it_runs:
            if await _any_ends(either, STATUS_SECONDS):
                return
            await self._write(b"")
        # Clients and proxies give up on a silent stream, and a long prompt may take minutes.
        while not await _any_ends(either, PING_SECONDS):
            if self._is_silent and not self._in_pool:
                await self._write(responder.framing.write(responder.ping_events()) or PING)
            self._is_silent = True

    def _submit(self, request: PreparedRequest) -> Stream:
        stream = self._server.engine.submit(self._key.salted(request), wait_for_room=bool(self._responder.held_bytes))
        if self._logged is not None:
            self._logged.append(stream)
        if not request.is_probe:
            stream.add_done_callback(self._server.metrics.observe)
        return stream

    async def _run_with_upload(self) -> Response | bytes:
        """Once its upload is admitted, a task's requests wait for room, and are not refused halfway."""
        with self._server.holding(self._responder.held_bytes):
            return await self._run()

    async def _run(self) -> Response | bytes:
        """The whole reply, or the last bytes of one that has been begun."""
        responder = self._responder
        with TaskRun(responder.task(), self._submit) as run:
            if responder.stream:
                await self._forward(run)
                return self._last_bytes(responder.last_events(run.value))
            async for delta in run:
                responder.gather(delta)
        result = run.value
        if responder.reply_weight(result) > MAX_INLINE_WEIGHT:
            await self._write_from_pool(_large_reply(responder, result))
            return b""
        content = responder.response(result)
        if isinstance(content, TextReply):
            return Response(content.text, 200, content.headers, content.media_type)
        return json_response(content)

    async def _forward(self, run: TaskRun[Any]) -> None:
        """While a slow caller holds up `_write`, tokens gather in the stream, and come as one delta."""
        responder = self._responder
        metrics = self._server.metrics
        written_at: dict[int, float] = {}  # by a request's place
        async for delta in run:
            if responder.delta_weight(delta) > MAX_INLINE_WEIGHT:
                await self._write_from_pool(_large_events(responder, delta))
            elif events := responder.events(delta):
                await self._write(responder.framing.write(events))
            elif responder.checks_as_it_runs and not self._opened:
                await self._write(b"")
            if type(delta) is RequestOutput:
                now = time.monotonic()
                place = delta.index
                if place in written_at and delta.outputs and (count := len(delta.outputs[0].token_ids)):
                    metrics.observe_gap(run.streams[place], (now - written_at[place]) / count)
                written_at[place] = now

    def _last_bytes(self, events: Iterable[Any]) -> bytes:
        return self._responder.framing.write(events) + self._responder.terminator

    async def _write_from_pool(self, pieces: Iterator[bytes]) -> None:
        """The pieces are made on another thread, and only as fast as the caller reads them."""
        self._in_pool = True
        while data := await asyncio.wrap_future(self._server.reply_threads.submit(_next_write, pieces)):
            await self._write(data)
        self._in_pool = False

    async def _write(self, data: bytes, more: bool = True) -> None:
        self._is_silent = False
        if not self._opened:
            self._opened = True
            headers = self._responder.framing.headers if self._responder.stream else list(JSON_HEADERS)
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send_body({"type": "http.response.body", "body": data, "more_body": more})


async def _any_ends(futures: list[asyncio.Future[Any]], seconds: float) -> bool:
    done, _ = await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    return bool(done)


def _large_reply(responder: Responder[Any], result: Any) -> Iterator[bytes]:
    yield from in_pieces(responder.response(result))


def _large_events(responder: Responder[Any], delta: Any) -> Iterator[bytes]:
    """Each event is one piece, so that an error can follow any write."""
    for event in responder.events(delta):
        yield responder.framing.write_large(event)


def _next_write(pieces: Iterable[bytes]) -> bytes:
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= WRITE_BYTES:
            break
    return b"".join(taken)
