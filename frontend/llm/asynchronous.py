"""`AsyncLLM`, which runs on an event loop."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Coroutine, Generator, Iterable
from typing import Any, Self, Unpack

from tercet.core.protocol.messages import Stats
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.stream import Stream
from tercet.frontend.inputs.prompts import Messages, PreparedRequest, Prompt
from tercet.frontend.llm.base import (
    BaseLLM,
    ChatOptions,
    Options,
    Preparation,
    as_many,
    prepare_numbered,
    result_numbered,
)
from tercet.frontend.llm.pooling import AsyncPoolingMethods
from tercet.frontend.outputs import RequestOutput, Segment, Transcription, accumulate
from tercet.frontend.speech.options import Audio, SpeechKeywords


class Generation(Coroutine[Any, Any, RequestOutput]):
    """A request that starts when it is used: iterate for its output as it grows, or await the final one.

    It has a coroutine's methods, so that `create_task` and `run` take it, and an async generator's.
    """

    def __init__(self, engine: Engine, preparation: Preparation, request_id: str | None) -> None:
        self._steps = _final(engine, preparation, request_id)
        self._growing = _outputs(engine, preparation, request_id, cumulative=True)

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[RequestOutput]:
        return self._growing.__anext__()

    async def aclose(self) -> None:
        await self._growing.aclose()

    def __await__(self) -> Generator[Any, Any, RequestOutput]:
        return self._steps

    def send(self, value: Any) -> Any:
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        return self._steps.throw(*error)

    def close(self) -> None:
        self._steps.close()


class AsyncLLM(BaseLLM, AsyncPoolingMethods):
    """An engine for asyncio. Prompts are tokenised off the loop, and cancelling a task aborts its request."""

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        **options: Unpack[Options],
    ) -> Generation:
        return Generation(self._engine, self._preparation(prompt, sampling_params, options), request_id)

    def chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generation:
        """As `generate`, for one conversation."""
        return Generation(self._engine, self._preparation(messages, sampling_params, options, chat=True), request_id)

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[RequestOutput, None]:
        """Deltas, each with only what is new. Leaving early aborts the request."""
        return _outputs(self._engine, self._preparation(prompt, sampling_params, options), request_id, cumulative=False)

    async def as_completed(
        self,
        prompts: Iterable[Prompt | Messages] | AsyncIterable[Prompt | Messages],
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[RequestOutput, None]:
        """Results as they end, each with its prompt's place as `index`. Prompts are read only a little ahead."""
        loop = asyncio.get_running_loop()
        ended: asyncio.Queue[Stream | None] = asyncio.Queue()
        unread = aiter(prompts) if isinstance(prompts, AsyncIterable) else _as_async(as_many(prompts))
        places = itertools.count()

        async def read() -> PreparedRequest | None:
            async for prompt in unread:
                return await asyncio.to_thread(
                    prepare_numbered, next(places), self._preparation(prompt, sampling_params, options)
                )
            return None

        def on_end(stream: Stream) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ended.put_nowait, stream)

        # Reading is a task of its own, so that results are not held up while the next prompt is awaited.
        reading: asyncio.Task[PreparedRequest | None] | None = None
        with self._engine.window(on_end) as window:
            try:
                while not window.finished:
                    if reading is None and window.wants_more():
                        reading = loop.create_task(read())
                        reading.add_done_callback(lambda _: ended.put_nowait(None))
                    if (stream := await ended.get()) is not None:
                        yield result_numbered(window.remove(stream), stream)
                    elif reading is not None:
                        window.add(reading.result())
                        reading = None
            finally:
                if reading is not None:
                    reading.cancel()

    async def transcribe(
        self, audio: Audio, sampling_params: SamplingParams | None = None, **options: Unpack[SpeechKeywords]
    ) -> Transcription:
        """As `LLM.transcribe`, for one recording."""
        transcriber = await asyncio.to_thread(self._transcriber, audio, sampling_params, options)
        async for _ in self._speech.windows(transcriber):
            pass
        return transcriber.result

    async def stream_transcription(
        self, audio: Audio, sampling_params: SamplingParams | None = None, **options: Unpack[SpeechKeywords]
    ) -> AsyncGenerator[Segment, None]:
        transcriber = await asyncio.to_thread(self._transcriber, audio, sampling_params, options)
        async for segments in self._speech.windows(transcriber):
            for segment in segments:
                yield segment

    async def abort(self, request_id: str) -> None:
        """As `LLM.abort`. It is awaited, as vLLM's is."""
        self._engine.abort(request_id)

    async def stats(self) -> Stats:
        return await asyncio.wrap_future(self._engine.stats())

    async def reset_prefix_cache(self) -> bool:
        await asyncio.wrap_future(self._engine.reset_prefix_cache())
        return True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)


def _final(engine: Engine, preparation: Preparation, request_id: str | None) -> Generator[Any, Any, RequestOutput]:
    prepared = yield from asyncio.to_thread(preparation).__await__()
    waiting = engine.submit(prepared, request_id=request_id, wait_for_room=True).wait()
    del prepared  # with its pixels
    return (yield from waiting.__await__())


async def _outputs(
    engine: Engine, preparation: Preparation, request_id: str | None, cumulative: bool
) -> AsyncGenerator[RequestOutput, None]:
    with engine.submit(await asyncio.to_thread(preparation), request_id=request_id, wait_for_room=True) as stream:
        whole = None
        async for delta in stream:
            whole = delta if whole is None or not cumulative else accumulate(whole, delta)
            yield whole


async def _as_async(items: Iterable[Any]) -> AsyncGenerator[Any, None]:
    for item in items:
        yield item
