"""The Python API: `LLM` blocks, and `AsyncLLM` runs on an event loop."""

import asyncio
import contextlib
import functools
import itertools
import os
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Stats
from tercet.core.protocol.params import SamplingParams
from tercet.frontend import compat
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.pages import read_in_order
from tercet.frontend.engine.pooling_methods import AsyncPoolingMethods, PoolingMethods, with_progress
from tercet.frontend.engine.stream import Stream
from tercet.frontend.engine.window import MAX_BYTES_IN_FLIGHT
from tercet.frontend.inputs.adapters import LoRARequest
from tercet.frontend.inputs.chat import user_message
from tercet.frontend.inputs.documents import DocumentPage, document_pages
from tercet.frontend.inputs.prompts import Messages, PreparedRequest, Prompt
from tercet.frontend.outputs import RequestOutput, Segment, Transcription, accumulate
from tercet.frontend.speech.options import Audio, SpeechKeywords, SpeechOptions
from tercet.frontend.speech.service import Speech

if TYPE_CHECKING:
    from tercet.frontend.speech.transcriber import Transcriber

Preparation = Callable[[], PreparedRequest]
PerPrompt = SamplingParams | Sequence[SamplingParams] | None
SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
BEAM_DEFAULTS = ("use_beam_search", "best_of", "length_penalty", "early_stopping")
OTHER_DEFAULTS = ("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size", "max_tokens")


class Options(TypedDict, total=False):
    """What every method that generates takes."""

    priority: int
    cache_salt: str
    add_special_tokens: bool
    lora_request: LoRARequest | str | Sequence[LoRARequest | str | None] | None  # `generate` and `chat` take a list


class ChatOptions(Options, total=False):
    """And with messages, what goes to the chat template."""

    tools: Sequence[Any] | None
    documents: Sequence[Any] | None
    chat_template: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool


class _BaseLLM:
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Start an engine, and block until its model is loaded. The options are `EngineConfig`'s, or vLLM's."""
        options = {name: os.fspath(o) if isinstance(o, os.PathLike) else o for name, o in options.items()}
        self._engine = Engine.start(compat.engine_config({"model": os.fspath(model), **options}))

    @classmethod
    def connect(
        cls,
        endpoint: str | Sequence[str],
        *,
        keys: str | None = None,
        timeout: float = 10.0,
        tokenizer: str | None = None,
        trust_remote_code: bool = False,
    ) -> Self:
        """Use the core that listens at `endpoint`, if it answers in `timeout` seconds. Closing leaves it running.

        With a list of endpoints, the cores share the requests, and take over those of one that is lost.
        """
        return cls._over(
            Engine.connect(
                endpoint, keys=keys, timeout=timeout, tokenizer=tokenizer, trust_remote_code=trust_remote_code
            )
        )

    @classmethod
    def _over(cls, engine: Engine) -> Self:
        self = cls.__new__(cls)
        self._engine = engine
        return self

    def get_tokenizer(self) -> Any:
        return self._engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """The checkpoint's settings, which hold for a request that leaves them unset."""
        defaults = self._engine.info.defaults
        names = BEAM_DEFAULTS if defaults.use_beam_search else SAMPLING_DEFAULTS
        return SamplingParams(**{name: getattr(defaults, name) for name in (*names, *OTHER_DEFAULTS)})

    def subscribe(self, callback: Callable[[Stats], object]) -> Callable[[], None]:
        """Call back, on another thread, with every step's statistics, until the function returned is called."""
        return self._engine.subscribe(callback)

    def close(self) -> None:
        self._engine.close()

    def shutdown(self) -> None:
        """vLLM's name for `close`."""
        self.close()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise compat.missing_name(f"{type(self).__name__!r} object", name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _speech(self) -> Speech:
        return Speech(self._engine)

    def _transcriber(self, audio: Audio, params: SamplingParams | None, options: SpeechKeywords) -> "Transcriber":
        return self._speech.open(audio, params or SamplingParams(), SpeechOptions.checked(options))

    def _preparation(
        self, prompt: Any, params: SamplingParams | None, options: Options, chat: bool = False
    ) -> Preparation:
        """A list of messages is a chat, wherever a prompt may stand."""
        chat = chat or _is_chat(prompt)
        if unknown := options.keys() - (known := (ChatOptions if chat else Options).__optional_keys__):
            raise TypeError(f"A {'chat' if chat else 'prompt'} takes {', '.join(sorted(known))}, not {min(unknown)}.")
        prepare: Callable[..., PreparedRequest] = self._engine.prepare_chat if chat else self._engine.prepare
        return functools.partial(prepare, prompt, params or SamplingParams(), allow_paths=True, **options)


class LLM(_BaseLLM, PoolingMethods):
    """An engine for blocking code. Several threads may share it."""

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: PerPrompt = None,
        *,
        use_tqdm: bool = False,
        **options: Unpack[Options],
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any prompt is bad, this raises before it queues the first."""
        many = list(_not_one(prompts))
        if many and all(isinstance(item, int) for item in many):
            many = [many]
        return self._run([self._preparation(*each) for each in _per_prompt(many, sampling_params, options)], use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: PerPrompt = None,
        *,
        use_tqdm: bool = False,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them."""
        is_many = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        chats = _per_prompt(messages if is_many else [messages], sampling_params, options)
        return self._run([self._preparation(*each, chat=True) for each in chats], use_tqdm)

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[RequestOutput, None, None]:
        """Deltas, each with only what is new. The request starts when the first is asked for; leaving aborts it."""
        prepared = self._preparation(prompt, sampling_params, options)()

        def deltas() -> Generator[RequestOutput, None, None]:
            yield from self._engine.submit(prepared, request_id=request_id, wait_for_room=True)

        return deltas()

    def as_completed(
        self,
        prompts: Iterable[Prompt | Messages],
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[RequestOutput, None, None]:
        """Results as they end, each with its prompt's place as `index`. Prompts are read only a little ahead."""
        preparations = (self._preparation(prompt, sampling_params, options) for prompt in _not_one(prompts))
        with contextlib.closing(
            self._engine.as_completed(itertools.starmap(_prepare, enumerate(preparations)))
        ) as ended:
            for index, stream in ended:
                yield _result(index, stream)

    def read_pages(
        self,
        document: str | os.PathLike[str] | bytes,
        prompt: str = "",
        sampling_params: SamplingParams | None = None,
        **options: Unpack[Options],
    ) -> Generator[RequestOutput, None, None]:
        """A result for each page of a PDF or a TIFF file, in order. A model that chats gets `prompt` as a message."""

        def prepare(page: DocumentPage) -> PreparedRequest:
            plain = {"prompt": prompt, "multi_modal_data": {"image": page}}
            asked = [user_message(prompt, [page])] if self._engine.chat_template else plain
            return self._preparation(asked, sampling_params, options)()

        return read_in_order(self._engine, document_pages(document), prepare)

    def transcribe(
        self, audio: Audio | list[Audio], sampling_params: PerPrompt = None, **options: Unpack[SpeechKeywords]
    ) -> list[Transcription]:
        """One result for each recording, in order. A recording is a path, a file's bytes, or (samples, rate)."""
        pairs = _pairs(audio if isinstance(audio, list) else [audio], sampling_params)
        return self._speech.run([self._transcriber(*pair, options) for pair in pairs])

    def stream_transcription(
        self, audio: Audio, sampling_params: SamplingParams | None = None, **options: Unpack[SpeechKeywords]
    ) -> Iterator[Segment]:
        """One recording's segments, as each 30 seconds of it are done."""
        return itertools.chain.from_iterable(self._transcriber(audio, sampling_params, options).windows())

    def abort(self, request_id: str) -> None:
        """End a request. Its caller gets what it has so far, with the finish reason "abort"."""
        self._engine.abort(request_id)

    def stats(self) -> Stats:
        return self._engine.stats().result()

    def _run(self, preparations: list[Preparation], show_progress: bool) -> list[RequestOutput]:
        kept: dict[int, PreparedRequest] = {}
        size = 0
        for index, preparation in enumerate(preparations):
            prepared = _prepare(index, preparation)
            if (size := size + prepared.num_bytes) <= MAX_BYTES_IN_FLIGHT:  # the rest are prepared again in their turn
                kept[index] = prepared
        requests = (
            kept.pop(index) if index in kept else _prepare(index, preparation)
            for index, preparation in enumerate(preparations)
        )
        with contextlib.closing(self._engine.as_completed(requests)) as ended:
            counted = with_progress(ended, len(preparations), "Generating") if show_progress else ended
            results = {index: _result(index, stream) for index, stream in counted}
        return [results[index] for index in range(len(preparations))]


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


class AsyncLLM(_BaseLLM, AsyncPoolingMethods):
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
        unread = aiter(prompts) if isinstance(prompts, AsyncIterable) else _as_async(_not_one(prompts))
        places = itertools.count()

        async def read() -> PreparedRequest | None:
            async for prompt in unread:
                return await asyncio.to_thread(
                    _prepare, next(places), self._preparation(prompt, sampling_params, options)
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
                        yield _result(window.remove(stream), stream)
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


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _not_one(prompts: Iterable[Any]) -> Iterable[Any]:
    return [prompts] if isinstance(prompts, str | bytes | Mapping) else prompts


def _pairs(prompts: Sequence[Any], params: PerPrompt) -> Iterator[tuple[Any, SamplingParams | None]]:
    if not isinstance(params, Sequence):
        return zip(prompts, itertools.repeat(params), strict=False)
    if len(params) != len(prompts):
        raise InvalidRequestError(f"There are {len(prompts)} prompts but {len(params)} SamplingParams.")
    return zip(prompts, params, strict=True)


def _per_prompt(
    prompts: Sequence[Any], params: PerPrompt, options: Options
) -> Iterator[tuple[Any, SamplingParams | None, Options]]:
    adapters = options.get("lora_request")
    if not isinstance(adapters, list | tuple):
        return ((*pair, options) for pair in _pairs(prompts, params))
    if len(adapters) != len(prompts):
        raise InvalidRequestError(f"There are {len(prompts)} prompts but {len(adapters)} entries in lora_request.")
    pairs = zip(_pairs(prompts, params), adapters, strict=True)
    return ((*pair, options | {"lora_request": adapter}) for pair, adapter in pairs)


def _prepare(index: int, preparation: Preparation) -> PreparedRequest:
    try:
        return preparation()
    except InvalidRequestError as error:
        raise InvalidRequestError(f"Prompt {index}: {error}") from None


def _result(index: int, stream: Stream) -> RequestOutput:
    if stream.error is not None:
        raise type(stream.error)(f"Prompt {index}: {stream.error}")
    result = stream.snapshot()
    result.index = index
    return result
