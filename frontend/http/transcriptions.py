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
from tercet.frontend.http.exchange import STREAM_HEADERS, error_response, json_response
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

    async def run(self, reply: TranscriptionReply, send: Send) -> Response | None:
        """The whole reply, or None once it has been streamed. A stream opens when the recording has been checked."""
        size, opened = reply.num_bytes + WINDOW_BYTES, False
        write = functools.partial(_write, send)
        try:
            if self._open and (len(self._open) >= self._max_open or sum(self._open.values()) + size > MAX_HELD_BYTES):
                raise QueueFullError(f"The server already holds {len(self._open):,} recordings. Try again later.")
            self._open[reply] = size
            async with contextlib.aclosing(self._speech.windows(reply.transcriber)) as windows:
                async for segments in windows:
                    if reply.stream and not opened:
                        opened = True
                        await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
                    if reply.stream:
                        await write(reply.events(segments))
        except TercetError as error:
            if not opened:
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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gone, work = asyncio.ensure_future(receive()), asyncio.create_task(self._run(send))
        try:
            await asyncio.wait([gone, work], return_when=asyncio.FIRST_COMPLETED)
            if work.done() and (response := work.result()) is not None:
                await response(scope, receive, send)
        finally:
            gone.cancel()
            work.cancel()
            result = self._result
            scope[COUNTS] = {"audio_seconds": round(result.duration, 3), "output_tokens": result.num_generated_tokens}


async def _write(send: Send, events: Iterable[Json], last: bool = False) -> None:
    data = b"".join(b"data: %b\n\n" % one_line(event) for event in events) + b"data: [DONE]\n\n" * last
    await send({"type": "http.response.body", "body": data, "more_body": not last})
