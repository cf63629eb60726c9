"""Running a responder for one HTTP caller, in plain ASGI: this is the path that every token takes."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tercet.core.protocol.errors import TercetError
from tercet.frontend.api.json_text import one_line
from tercet.frontend.api.responder import Responder
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.stream import Stream
from tercet.frontend.http.metrics import Metrics

ErrorReply = Callable[[TercetError], tuple[int, Any]]
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
STATUS_SECONDS = 1.0  # a stream's status waits this long for a first token, so that a refusal can still set it
MAX_INLINE_ENTRIES = 2048  # a reply about more tokens than this is built off the event loop


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, ERROR_HEADERS.get(status), "application/json")


def error_response(error: TercetError, error_reply: ErrorReply) -> Response:
    status, content = error_reply(error)
    return json_response(content, status)


class Exchange(Response):
    """Submits the requests when it is called, and aborts whatever is left of them when it ends in any way."""

    def __init__(
        self, responder: Responder, error_reply: ErrorReply, engine: Engine, metrics: Metrics, pool: Executor
    ) -> None:
        self._responder, self._error_reply = responder, error_reply
        self._engine, self._metrics, self._pool = engine, metrics, pool
        self._opened = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        # The body has been read, so the next message can only be the disconnection.
        gone = asyncio.ensure_future(receive())
        work = asyncio.create_task(self._run())
        either = [gone, work]
        try:
            patience = STATUS_SECONDS if self._responder.stream else None
            if not (await asyncio.wait(either, timeout=patience, return_when=asyncio.FIRST_COMPLETED))[0]:
                await self._write(b"")
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                return
            if (response := work.result()) is not None:
                await response(scope, receive, send)
            else:
                await self._write(self._responder.terminator, more=False)
        except TercetError as error:
            if self._opened:
                await self._write(_event(self._error_reply(error)[1]) + self._responder.terminator, more=False)
            else:
                await error_response(error, self._error_reply)(scope, receive, send)
        finally:
            gone.cancel()
            work.cancel()

    async def _run(self) -> Response | None:
        """The whole reply, or None once it has been streamed."""
        responder = self._responder
        with contextlib.ExitStack() as cleanup:
            readers = []
            for place, request in enumerate(responder.requests):
                stream = cleanup.enter_context(self._engine.submit(request))
                stream.add_done_callback(self._metrics.observe)
                readers.append(asyncio.create_task(self._forward(place, stream) if responder.stream else stream.wait()))
                cleanup.callback(readers[-1].cancel)
            outputs: list[Any] = await asyncio.gather(*readers)
        if responder.stream:
            return None
        if sum(each.num_generated_tokens + len(each.prompt_logprobs or ()) for each in outputs) <= MAX_INLINE_ENTRIES:
            return json_response(responder.response(outputs))
        return await asyncio.wrap_future(self._pool.submit(lambda: json_response(responder.response(outputs))))

    async def _forward(self, place: int, stream: Stream) -> None:
        """While a slow caller holds up `_write`, tokens gather in the stream, and come as one larger delta."""
        last = 0.0
        async for delta in stream:
            if events := self._responder.events(place, delta):
                await self._write(b"".join(map(_event, events)))
            now = time.monotonic()
            if last and (count := len(delta.outputs[0].token_ids) if delta.outputs else 0):
                self._metrics.observe_gap((now - last) / count)
            last = now

    async def _write(self, data: bytes, more: bool = True) -> None:
        if not self._opened:
            self._opened = True
            await self._send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


def _event(content: Any) -> bytes:
    return b"data: %b\n\n" % one_line(content)
