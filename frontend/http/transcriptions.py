"""Running a transcription for one HTTP caller."""

import asyncio
import contextlib
import functools
from collections.abc import Iterable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tercet.core.protocol.errors import QueueFullError, TercetError
from tercet.frontend.api.json_text import Json, one_line
from tercet.frontend.api.openai.service import OpenAI, error_reply
from tercet.frontend.api.openai.transcriptions import MEDIA_TYPES, Task, TranscriptionReply
from tercet.frontend.engine.handle import Engine
from tercet.frontend.http.exchange import PING, PING_SECONDS, STREAM_HEADERS, error_response, json_response
from tercet.frontend.http.logs import COUNTS
from tercet.frontend.http.metrics import Metrics
from tercet.frontend.speech.service import Speech

MAX_HELD_BYTES = 1 << 31  # for all the recordings that are under way
WINDOW_BYTES = 1 << 21  # what each holds besides its file


class Transcriptions:
    def __init__(self, engine: Engine, api: OpenAI, metrics: Metrics) -> None:
        self._speech, self._api, self._metrics = Speech(engine), api, metrics
        self._max_open = engine.info.max_queued_requests
        self._open: dict[TranscriptionReply, int] = {}  # with their bytes

    def respond(self, task: Task, fields: Json) -> Response:
        reply = TranscriptionReply(self._api, self._speech, fields, task)
        reply.transcriber.on_attempt = self._metrics.observe
        return _Exchange(self, reply)

    async def run(self, reply: TranscriptionReply, stream: "_EventStream") -> Response | None:
        """The whole reply, or None once it has been streamed."""
        size, write = reply.num_bytes + WINDOW_BYTES, stream.write_events
        try:
            if self._open and (len(self._open) >= self._max_open or sum(self._open.values()) + size > MAX_HELD_BYTES):
                raise QueueFullError(f"The server already holds {len(self._open):,} recordings. Try again later.")
            self._open[reply] = size
            async with contextlib.aclosing(self._speech.windows(reply.transcriber)) as windows:
                async for segments in windows:
                    if reply.stream:
                        await write(reply.events(segments))
        except TercetError as error:
            if not stream.is_open:
                return error_response(error, error_reply)
            await write([error_reply(error)[1]], last=True)
            return None
        finally:
            self._open.pop(reply, None)
        if reply.stream:
            await write([reply.last_event()], last=True)
            return None
        if isinstance(content := reply.response(), str):
            finish_reason = "length" if reply.transcriber.result.cut_off else "stop"
            headers = {"X-Content-Type-Options": "nosniff", "X-Finish-Reason": finish_reason}
            return Response(content, 200, headers, MEDIA_TYPES[reply.format])
        return json_response(content)


class _Exchange(Response):
    """Aborts the transcription if the caller goes away."""

    def __init__(self, transcriptions: Transcriptions, reply: TranscriptionReply) -> None:
        self._run = functools.partial(transcriptions.run, reply)
        self._result = reply.transcriber.result
        self._patience = PING_SECONDS if reply.stream else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = _EventStream(send)
        gone, work = asyncio.ensure_future(receive()), asyncio.create_task(self._run(stream))
        try:
            while not (await asyncio.wait([gone, work], timeout=self._patience, return_when=asyncio.FIRST_COMPLETED))[
                0
            ]:
                await stream.write(PING)
            if work.done() and (response := work.result()) is not None:
                await response(scope, receive, send)
        finally:
            gone.cancel()
            work.cancel()
            result = self._result
            scope[COUNTS] = {"audio_seconds": round(result.duration, 3), "output_tokens": result.num_generated_tokens}


class _EventStream:
    """It opens with its first write, so that a recording that is refused at once still gets its status."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.is_open = False
        self._has_ended = False

    async def write_events(self, events: Iterable[Json], last: bool = False) -> None:
        data = b"".join(b"data: %b\n\n" % one_line(event) for event in events)
        await self.write(data + b"data: [DONE]\n\n" if last else data, last)

    async def write(self, data: bytes, last: bool = False) -> None:
        if not self.is_open:
            self.is_open = True
            await self._send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        if not self._has_ended:
            self._has_ended = last
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})
