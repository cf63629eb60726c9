"""`LLM`, whose methods block."""

import contextlib
import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, Unpack

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Stats
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.engine.pages import read_in_order
from tercet.frontend.engine.window import MAX_BYTES_IN_FLIGHT
from tercet.frontend.inputs.chat import user_message
from tercet.frontend.inputs.documents import DocumentPage, document_pages
from tercet.frontend.inputs.prompts import Messages, PreparedRequest, Prompt
from tercet.frontend.llm.base import (
    BaseLLM,
    ChatOptions,
    Options,
    Preparation,
    as_list,
    as_many,
    prepare_numbered,
    result_numbered,
    with_progress,
)
from tercet.frontend.llm.pooling import PoolingMethods
from tercet.frontend.outputs import RequestOutput, Segment, Transcription
from tercet.frontend.speech.options import Audio, SpeechKeywords

PerPrompt = SamplingParams | Sequence[SamplingParams] | None


class LLM(BaseLLM, PoolingMethods):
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
        many = _per_prompt(as_list(prompts), sampling_params, options)
        return self._run([self._preparation(*each) for each in many], use_tqdm)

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
        preparations = (self._preparation(prompt, sampling_params, options) for prompt in as_many(prompts))
        with contextlib.closing(
            self._engine.as_completed(itertools.starmap(prepare_numbered, enumerate(preparations)))
        ) as ended:
            for index, stream in ended:
                yield result_numbered(index, stream)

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

    def reset_prefix_cache(self) -> bool:
        """Forget the cached prompts and images. Running requests go on. Returns True, as vLLM does on success."""
        self._engine.reset_prefix_cache().result()
        return True

    def _run(self, preparations: list[Preparation], show_progress: bool) -> list[RequestOutput]:
        kept: dict[int, PreparedRequest] = {}
        size = 0
        for index, preparation in enumerate(preparations):
            prepared = prepare_numbered(index, preparation)
            if (size := size + prepared.num_bytes) <= MAX_BYTES_IN_FLIGHT:  # the rest are prepared again in their turn
                kept[index] = prepared
        requests = (
            kept.pop(index) if index in kept else prepare_numbered(index, preparation)
            for index, preparation in enumerate(preparations)
        )
        with contextlib.closing(self._engine.as_completed(requests)) as ended:
            counted = with_progress(ended, len(preparations), "Generating") if show_progress else ended
            results = {index: result_numbered(index, stream) for index, stream in counted}
        return [results[index] for index in range(len(preparations))]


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
