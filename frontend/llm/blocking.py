"""`LLM`, whose methods block."""

import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar, Unpack

from tercet.core.protocol.controls import PauseMode, SleepLevel, SleepTag
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Stats
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.engine import window
from tercet.frontend.engine.control import Weights
from tercet.frontend.engine.task import Task, run_requests
from tercet.frontend.inputs.chat import user_message
from tercet.frontend.inputs.documents import DocumentPage, document_pages
from tercet.frontend.inputs.prompts import Messages, PreparedRequest, Prompt
from tercet.frontend.llm.base_llm import (
    BaseLLM,
    ChatOptions,
    Options,
    Preparation,
    Texts,
    as_list,
    as_many,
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
)
from tercet.frontend.tasks.pages import read_in_order
from tercet.frontend.tasks.pooling.calls import PoolingCall, pooling_calls
from tercet.frontend.tasks.pooling.preparer import Pair, PoolingParams
from tercet.frontend.tasks.speech.options import Audio, SpeechKeywords

T = TypeVar("T")
PerPrompt = SamplingParams | Sequence[SamplingParams] | None


class LLM(BaseLLM):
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
        return self._generate([self._preparation(*each) for each in many], use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: PerPrompt = None,
        *,
        use_tqdm: bool = False,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them."""
        chats = _per_prompt(_as_chats(messages), sampling_params, options)
        return self._generate([self._preparation(*each, chat=True) for each in chats], use_tqdm)

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[RequestOutput, None, None]:
        """Deltas, each with only what is new. The request starts when the first is asked for; leaving aborts it."""
        self._refuse_while_asleep()
        prepared = self._preparation(prompt, sampling_params, options)()
        return self._start(run_requests([prepared], stream=True), request_id).__iter__()

    def as_completed(
        self,
        prompts: Iterable[Prompt | Messages],
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[RequestOutput, None, None]:
        """Results as they end, each with its prompt's place as `index`. Prompts are read only a little ahead."""
        self._refuse_while_asleep()
        preparations = (self._preparation(prompt, sampling_params, options) for prompt in as_many(prompts))
        tasks = (run_requests([prepare_numbered(*each)]) for each in enumerate(preparations))
        with contextlib.closing(window.as_completed(self._engine, tasks)) as outcomes:
            yield from map(result_numbered, outcomes)

    def read_pages(
        self,
        document: str | os.PathLike[str] | bytes,
        prompt: str = "",
        sampling_params: SamplingParams | None = None,
        **options: Unpack[Options],
    ) -> Generator[RequestOutput, None, None]:
        """A result for each page of a PDF or a TIFF file, in order. A model that chats gets `prompt` as a message."""

        def prepare(page: DocumentPage) -> PreparedRequest:
            asked: Prompt | Messages
            if self._engine.chat_template:
                asked = [user_message(prompt, [page])]
            else:
                asked = {"prompt": prompt, "multi_modal_data": {"image": page}}
            return self._preparation(asked, sampling_params, options)()

        self._refuse_while_asleep()
        return read_in_order(self._engine, document_pages(document), prepare)

    def transcribe(
        self, audio: Audio | list[Audio], sampling_params: PerPrompt = None, **options: Unpack[SpeechKeywords]
    ) -> list[Transcription]:
        """One result for each recording, in order. A recording is a path, a file's bytes, or (samples, rate)."""
        self._refuse_while_asleep()
        recordings = audio if isinstance(audio, list) else [audio]
        all_params = _params_for(recordings, sampling_params)
        tasks = [self._transcription(*each, options) for each in zip(recordings, all_params, strict=True)]
        return self._run_all(tasks, "Recording")

    def stream_transcription(
        self, audio: Audio, sampling_params: SamplingParams | None = None, **options: Unpack[SpeechKeywords]
    ) -> Iterator[Segment]:
        """One recording's segments, as each 30 seconds of it are done."""
        self._refuse_while_asleep()
        run = self._start(self._transcription(audio, sampling_params, options))
        return itertools.chain.from_iterable(run)

    def embed(
        self, prompts: Prompt | Iterable[Prompt], pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """One embedding for each text, in order. The options are `generate`'s, and `PoolingParams`' fields."""
        return self._pool(pooling_calls(self._engine).embed, [prompts], pooling_params, **options)

    def classify(
        self, prompts: Prompt | Iterable[Prompt | Pair], pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """As `embed`, for the probability of each class. An entry of a list may be a pair of texts."""
        return self._pool(pooling_calls(self._engine).classify, [prompts], pooling_params, **options)

    def score(
        self, queries: Texts, documents: Texts, pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """As `embed`, for how well each document suits the one query, or the query in its place."""
        return self._pool(pooling_calls(self._engine).score, [queries, documents], pooling_params, **options)

    def abort(self, request_id: str) -> None:
        """End a request. Its caller gets what it has so far, with the finish reason "abort"."""
        self._engine.abort(request_id)

    def stats(self) -> Stats:
        return self._engine.stats().result()

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = True) -> bool:
        """Forget the cached prompts and images, and with `reset_connector` the offloaded ones too.

        Running requests go on, and compute their KV again if they are reset. Returns True, as vLLM does on success.
        """
        self._engine.reset_prefix_cache(reset_running_requests, reset_connector).result()
        return True

    def load_weights(self, weights: Weights, *, version: str | None = None, mode: PauseMode = "wait") -> str:
        """Replace some or all of the model's tensors, or raise `InvalidRequestError` and replace none.

        `weights` is a checkpoint's folder, a model of transformers, its `state_dict()`, or pairs of a name and a
        tensor. Returns the version's name, which results then carry. `mode` is as for `pause`.
        """
        return self._engine.load_saved_weights(self._engine.save_weights(weights), version, mode).result()

    def pause(self, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Compute nothing until `resume`.

        Open requests end at once with "abort". With "wait" those that have started finish first, and with "keep" they
        stand still. New requests wait.
        """
        self._engine.pause(mode, clear_cache).result()

    def resume(self) -> None:
        self._engine.resume().result()

    def is_paused(self) -> bool:
        return self.stats().activity.is_stopped

    def sleep(self, level: SleepLevel = 1, mode: PauseMode = "abort") -> None:
        """Compute nothing until `wake_up`. Level 1 drops the KV and moves the weights to the host, and 2 drops both."""
        self._engine.sleep(level, mode).result()

    def wake_up(self, tags: list[SleepTag] | None = None) -> None:
        """Take back the memory of "weights", of "kv_cache" or by default of both. With both, requests run again."""
        self._engine.wake_up(tags).result()

    def is_sleeping(self) -> bool:
        return self.stats().activity.is_sleeping

    def _refuse_while_asleep(self) -> None:
        """The call would block the very thread that is to wake the engine."""
        if self._engine.activity.gave_up_memory:
            raise InvalidRequestError("The engine is asleep. Call wake_up() first.")

    def _generate(self, preparations: list[Preparation], show_progress: bool) -> list[RequestOutput]:
        self._refuse_while_asleep()
        kept: dict[int, PreparedRequest] = {}
        size = 0
        for index, preparation in enumerate(preparations):
            prepared = prepare_numbered(index, preparation)
            size += prepared.num_bytes
            if size <= window.MAX_BYTES_IN_FLIGHT:  # the rest are prepared again in their turn
                kept[index] = prepared

        def tasks() -> Iterator[Task[list[RequestOutput]]]:
            for index, preparation in enumerate(preparations):
                if index in kept:
                    yield run_requests([kept.pop(index)])
                else:
                    yield run_requests([prepare_numbered(index, preparation)])

        with _progress("Generating", len(preparations), show_progress) as advance:
            results = [result for (result,) in self._run_all(tasks(), "Prompt", advance)]
        for index, result in enumerate(results):
            result.index = index
        return results

    def _pool(
        self,
        method: Callable[..., PoolingCall[T]],
        inputs: list[Any],
        params: PoolingParams | None,
        use_tqdm: bool = False,
        **options: Any,
    ) -> list[PoolingRequestOutput[T]]:
        self._refuse_while_asleep()
        call = pooling_call(method, inputs, params, options)
        with _progress("Reading", len(call.requests), use_tqdm) as advance:
            (outcome,) = window.as_completed(self._engine, [call.task()], advance)
        return outcome.result()

    def _run_all(
        self, tasks: Iterable[Task[T]], noun: str, on_request_end: Callable[[], object] | None = None
    ) -> list[T]:
        """The results in order. The first failure ends them all, and is named by `noun` and its place."""
        results = {}
        with contextlib.closing(window.as_completed(self._engine, tasks, on_request_end)) as outcomes:
            for outcome in outcomes:
                results[outcome.place] = outcome.result(f"{noun} {outcome.place}")
        return [results[place] for place in range(len(results))]


@contextlib.contextmanager
def _progress(label: str, total: int, is_shown: bool) -> Iterator[Callable[[], object] | None]:
    """Gives the function that moves the bar on, if there is one."""
    if not is_shown:
        yield None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total) as bar:
        yield bar.update


def _as_chats(messages: Messages | Sequence[Messages]) -> Sequence[Any]:
    if isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple):
        return messages
    return [messages]


def _params_for(prompts: Sequence[Any], params: PerPrompt) -> Sequence[SamplingParams | None]:
    if not isinstance(params, Sequence):
        return [params] * len(prompts)
    if len(params) != len(prompts):
        raise InvalidRequestError(f"There are {len(prompts)} prompts but {len(params)} SamplingParams.")
    return params


def _options_for(prompts: Sequence[Any], options: Options) -> list[Options]:
    adapters = options.get("lora_request")
    if not isinstance(adapters, list | tuple):
        return [options] * len(prompts)
    if len(adapters) != len(prompts):
        raise InvalidRequestError(f"There are {len(prompts)} prompts but {len(adapters)} entries in lora_request.")
    return [options | {"lora_request": adapter} for adapter in adapters]


def _per_prompt(
    prompts: Sequence[Any], params: PerPrompt, options: Options
) -> Iterator[tuple[Any, SamplingParams | None, Options]]:
    return zip(prompts, _params_for(prompts, params), _options_for(prompts, options), strict=True)
