"""`AsyncLLM`, which runs on an event loop."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Coroutine, Generator, Iterable
from typing import Any, Self, TypeVar, Unpack

from tercet.core.protocol.controls import PauseMode, SleepLevel, SleepTag
from tercet.core.protocol.messages import Stats
from tercet.core.protocol.params import RequestOutputKind, SamplingParams
from tercet.frontend.engine.control import Weights
from tercet.frontend.engine.task import Compute, Submit, Task, TaskRun, deferred, run_requests
from tercet.frontend.engine.window import as_completed_async
from tercet.frontend.inputs.prompts import Messages, Prompt
from tercet.frontend.llm.base_llm import (
    BaseLLM,
    ChatOptions,
    Options,
    Preparation,
    Texts,
    as_many,
    output_kind,
    pooling_call,
    prepare_numbered,
    result_numbered,
)
from tercet.frontend.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    Segment,
    Transcription,
    accumulate,
)
from tercet.frontend.tasks.pooling.calls import PoolingCall, pooling_calls
from tercet.frontend.tasks.pooling.preparer import Pair, PoolingParams
from tercet.frontend.tasks.speech.options import Audio, SpeechKeywords

T = TypeVar("T")
Start = Callable[[bool], TaskRun[list[RequestOutput]]]  # takes whether to stream


class Generation(Coroutine[Any, Any, RequestOutput]):
    """A request that starts when it is used: iterate for its output as it grows, or await the final one.

    It has a coroutine's methods, so that `create_task` and `run` take it, and an async generator's.
    """

    def __init__(self, start: Start, params: SamplingParams | None) -> None:
        self._steps = _final(start)
        self._outputs = _outputs(start, output_kind(params))

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[RequestOutput]:
        return self._outputs.__anext__()

    async def aclose(self) -> None:
        await self._outputs.aclose()

    def __await__(self) -> Generator[Any, Any, RequestOutput]:
        return self._steps

    def send(self, value: Any) -> Any:
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        return self._steps.throw(*error)

    def close(self) -> None:
        self._steps.close()


class AsyncLLM(BaseLLM):
    """An engine for asyncio. Prompts are tokenised off the loop, and cancelling a task aborts its request."""

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        **options: Unpack[Options],
    ) -> Generation:
        preparation = self._preparation(prompt, sampling_params, options)
        return Generation(functools.partial(self._start_prompt, preparation, request_id), sampling_params)

    def chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generation:
        """As `generate`, for one conversation."""
        preparation = self._preparation(messages, sampling_params, options, chat=True)
        return Generation(functools.partial(self._start_prompt, preparation, request_id), sampling_params)

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[RequestOutput, None]:
        """Deltas, each with only what is new. Leaving early aborts the request."""
        preparation = self._preparation(prompt, sampling_params, options)
        return self._start_prompt(preparation, request_id, stream=True).__aiter__()

    async def as_completed(
        self,
        prompts: Iterable[Prompt | Messages] | AsyncIterable[Prompt | Messages],
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[RequestOutput, None]:
        """Results as they end, each with its prompt's place as `index`. Prompts are read only a little ahead."""

        async def tasks() -> AsyncGenerator[Task[list[RequestOutput]], None]:
            index = 0
            async for prompt in _each(prompts):
                preparation = self._preparation(prompt, sampling_params, options)
                yield run_requests([await asyncio.to_thread(prepare_numbered, index, preparation)])
                index += 1

        async with contextlib.aclosing(as_completed_async(self._engine, tasks())) as outcomes:
            async for outcome in outcomes:
                yield result_numbered(outcome)

    async def transcribe(
        self, audio: Audio, sampling_params: SamplingParams | None = None, **options: Unpack[SpeechKeywords]
    ) -> Transcription:
        """As `LLM.transcribe`, for one recording."""
        task = deferred(lambda: self._transcription(audio, sampling_params, options))
        return await self._start(task).wait()

    async def stream_transcription(
        self, audio: Audio, sampling_params: SamplingParams | None = None, **options: Unpack[SpeechKeywords]
    ) -> AsyncGenerator[Segment, None]:
        task = deferred(lambda: self._transcription(audio, sampling_params, options))
        with self._start(task) as run:
            async for segments in run:
                for segment in segments:
                    yield segment

    async def embed(
        self, prompts: Prompt | Iterable[Prompt], pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        return await self._pool(pooling_calls(self._engine).embed, [prompts], pooling_params, options)

    async def classify(
        self, prompts: Prompt | Iterable[Prompt | Pair], pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        return await self._pool(pooling_calls(self._engine).classify, [prompts], pooling_params, options)

    async def score(
        self, queries: Texts, documents: Texts, pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        return await self._pool(pooling_calls(self._engine).score, [queries, documents], pooling_params, options)

    async def abort(self, request_id: str) -> None:
        """As `LLM.abort`. It is awaited, as vLLM's is."""
        self._engine.abort(request_id)

    async def stats(self) -> Stats:
        return await asyncio.wrap_future(self._engine.stats())

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = True) -> bool:
        await asyncio.wrap_future(self._engine.reset_prefix_cache(reset_running_requests, reset_connector))
        return True

    async def load_weights(self, weights: Weights, *, version: str | None = None, mode: PauseMode = "wait") -> str:
        """As `LLM.load_weights`. The tensors are read on another thread."""
        folder = await asyncio.to_thread(self._engine.save_weights, weights)
        return await asyncio.wrap_future(self._engine.load_saved_weights(folder, version, mode))

    async def pause(self, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        await asyncio.wrap_future(self._engine.pause(mode, clear_cache))

    async def resume(self) -> None:
        await asyncio.wrap_future(self._engine.resume())

    pause_generation = pause  # vLLM's names
    resume_generation = resume

    async def is_paused(self) -> bool:
        return (await self.stats()).activity.is_stopped

    async def sleep(self, level: SleepLevel = 1, mode: PauseMode = "abort") -> None:
        await asyncio.wrap_future(self._engine.sleep(level, mode))

    async def wake_up(self, tags: list[SleepTag] | None = None) -> None:
        await asyncio.wrap_future(self._engine.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return (await self.stats()).activity.is_sleeping

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _start_prompt(
        self, preparation: Preparation, request_id: str | None, stream: bool
    ) -> TaskRun[list[RequestOutput]]:
        return self._start(_prepare_and_run(preparation, stream), request_id)

    async def _pool(
        self,
        method: Callable[..., PoolingCall[T]],
        inputs: list[Any],
        params: PoolingParams | None,
        options: dict[str, Any],
    ) -> list[PoolingRequestOutput[T]]:
        task = deferred(lambda: pooling_call(method, inputs, params, options).task())
        return await self._start(task).wait()


def _prepare_and_run(preparation: Preparation, stream: bool) -> Task[list[RequestOutput]]:
    prepared = yield Compute(preparation)
    outputs: list[RequestOutput] = yield Submit([prepared], stream)
    return outputs


def _final(start: Start) -> Generator[Any, Any, RequestOutput]:
    (output,) = yield from start(False).wait().__await__()
    return output


async def _outputs(start: Start, kind: RequestOutputKind) -> AsyncGenerator[RequestOutput, None]:
    if kind is RequestOutputKind.FINAL_ONLY:
        (final,) = await start(False).wait()
        yield final
        return
    last = None
    with start(True) as run:
        async for output in run:
            if last is not None and kind is RequestOutputKind.CUMULATIVE:
                output = accumulate(last, output)
            last = output
            yield output


async def _each(prompts: Iterable[Any] | AsyncIterable[Any]) -> AsyncGenerator[Any, None]:
    if isinstance(prompts, AsyncIterable):
        async for prompt in prompts:
            yield prompt
    else:
        for prompt in as_many(prompts):
            yield prompt
