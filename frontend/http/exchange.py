"""Running a responder for one HTTP caller, in plain ASGI: this is the path that every token takes."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tercet.core.protocol.errors import TercetError
from tercet.frontend.api.json_text import in_pieces, one_line
from tercet.frontend.api.responder import Responder, ShortStream
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.stream import Stream
from tercet.frontend.http.logs import STREAMS
from tercet.frontend.http.metrics import Metrics
from tercet.frontend.outputs import RequestOutput

ErrorReply = Callable[[TercetError], tuple[int, Any]]
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
JSON_HEADERS = [(b"content-type", b"application/json")]
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
STATUS_SECONDS = 1.0  # a stream's status waits this long for a first token, so that a refusal can still set it
PING_SECONDS = 5.0  # a stream that has been silent from one look to the next gets a sign of life
PING = b": ping\n\n"
MAX_INLINE_WEIGHT = 4096  # more tokens and logprobs than this are turned into JSON off the event loop
WRITE_BYTES = 1 << 18
SEND_BODY = "tercet.send"  # in a request's scope: the server's own `send`, as the layers above it change only headers


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, ERROR_HEADERS.get(status), "application/json")


def error_response(error: TercetError, error_reply: ErrorReply) -> Response:
    status, content = error_reply(error)
    return json_response(content, status)


def stream_response(stream: ShortStream) -> Response:
    headers = {name.decode(): value.decode() for name, value in STREAM_HEADERS}
    return Response(_framed(stream.events, named=True), headers=headers)


class Exchange(Response):
    """Submits the requests when it is called, and aborts whatever is left of them when it ends in any way."""

    def __init__(
        self, responder: Responder, error_reply: ErrorReply, engine: Engine, metrics: Metrics, pool: Executor
    ) -> None:
        self._responder, self._error_reply = responder, error_reply
        self._engine, self._metrics, self._pool = engine, metrics, pool
        self._opened = False
        self._is_silent = True  # since the last look
        self._in_pool = False  # another thread is using the responder
        self._turn = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._send_body, self._streams = send, scope[SEND_BODY], scope[STREAMS]
        # The body has been read, so the next message can only be the disconnection.
        gone = asyncio.ensure_future(receive())
        work = asyncio.create_task(self._run())
        either = [gone, work]
        try:
            patience = STATUS_SECONDS if self._responder.stream else None
            if not (await asyncio.wait(either, timeout=patience, return_when=asyncio.FIRST_COMPLETED))[0]:
                await self._write(b"")
                while not (await asyncio.wait(either, timeout=PING_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
                    await self._ping_if_silent()
            if not work.done():
                return
            if (response := work.result()) is not None:
                await response(scope, receive, send)
            else:
                await self._write(self._responder.terminator if self._responder.stream else b"", more=False)
        except TercetError as error:
            error.__traceback__ = None  # a cycle, which would hold the request's pixels until the next collection
            if self._opened:
                events = self._responder.failure_events(self._error_reply(error)[1])
                data = _framed(events, self._responder.names_events)
                await self._write(data + self._responder.terminator, more=False)
            else:
                await error_response(error, self._error_reply)(scope, receive, send)
        finally:
            gone.cancel()
            work.cancel()

    async def _ping_if_silent(self) -> None:
        """Clients and proxies give up on a silent stream, and a long prompt may take minutes."""
        if self._is_silent and not self._in_pool:
            await self._write(_framed(self._responder.ping_events(), self._responder.names_events) or PING)
        self._is_silent = True

    async def _run(self) -> Response | None:
        """The whole reply, or None once it has been written."""
        responder = self._responder
        with contextlib.ExitStack() as cleanup:
            for request in responder.requests:
                self._streams.append(stream := cleanup.enter_context(self._engine.submit(request)))
                stream.add_done_callback(self._metrics.observe)
            read = self._forward if responder.stream else lambda _, stream: stream.wait()
            outputs = await _all(list(itertools.starmap(read, enumerate(self._streams))))
        if responder.stream:
            return None
        if sum(responder.weight(output, with_prompt=True) for output in outputs) <= MAX_INLINE_WEIGHT:
            return json_response(responder.response(outputs))
        await self._write_from_pool(_large_reply(responder, outputs))
        return None

    async def _forward(self, place: int, stream: Stream) -> None:
        """While a slow caller holds up `_write`, tokens gather in the stream, and come as one larger delta."""
        responder, last = self._responder, 0.0
        begun: set[int] = set()  # an output's first event may repeat the prompt
        write = self._write_events if len(responder.requests) == 1 else self._write_events_in_turn
        async for delta in stream:
            before = len(begun)
            if responder.prompt_copies:
                begun.update(output.index for output in delta.outputs)
            await write(place, delta, len(begun) > before)
            now = time.monotonic()
            if last and (count := len(delta.outputs[0].token_ids) if delta.outputs else 0):
                self._metrics.observe_gap(stream, (now - last) / count)
            last = now

    async def _write_events(self, place: int, delta: RequestOutput, with_prompt: bool) -> None:
        responder = self._responder
        if responder.weight(delta, with_prompt) > MAX_INLINE_WEIGHT:
            await self._write_from_pool(_large_events(responder, place, delta))
        elif events := responder.events(place, delta):
            await self._write(_framed(events, responder.names_events))

    async def _write_events_in_turn(self, place: int, delta: RequestOutput, with_prompt: bool) -> None:
        """One request at a time builds and writes its events, so they stay in order."""
        async with self._turn:
            await self._write_events(place, delta, with_prompt)

    async def _write_from_pool(self, pieces: Iterator[bytes]) -> None:
        """The pieces are made on another thread, and only as fast as the caller reads them."""
        self._in_pool = True
        while data := await asyncio.wrap_future(self._pool.submit(_next_write, pieces)):
            await self._write(data)
        self._in_pool = False

    async def _write(self, data: bytes, more: bool = True) -> None:
        self._is_silent = False
        if not self._opened:
            self._opened = True
            headers = STREAM_HEADERS if self._responder.stream else JSON_HEADERS
            await self._send({"type": "http.response.start", "status": 200, "headers": list(headers)})
        await self._send_body({"type": "http.response.body", "body": data, "more_body": more})


async def _all(coroutines: Sequence[Coroutine[Any, Any, Any]]) -> list[Any]:
    """Their results. When one fails, or the caller is cancelled, the rest are cancelled."""
    if len(coroutines) == 1:  # which needs no task of its own
        return [await coroutines[0]]
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _framed(events: Iterable[Any], named: bool) -> bytes:
    return b"".join([b"%b%b\n\n" % (_opening(event, named), one_line(event)) for event in events])


def _opening(event: Any, named: bool) -> bytes:
    return b"event: %b\ndata: " % event["type"].encode() if named else b"data: "


def _large_reply(responder: Responder, outputs: list[RequestOutput]) -> Iterator[bytes]:
    yield from in_pieces(responder.response(outputs))


def _large_events(responder: Responder, place: int, delta: RequestOutput) -> Iterator[bytes]:
    """Each event is one piece, so that an error can follow any write."""
    for event in responder.events(place, delta):
        yield b"".join([_opening(event, responder.names_events), *in_pieces(event), b"\n\n"])


def _next_write(pieces: Iterable[bytes]) -> bytes:
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= WRITE_BYTES:
            break
    return b"".join(taken)
