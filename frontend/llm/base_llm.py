"""What `LLM` and `AsyncLLM` share: an engine's life, and the reading of prompts and options."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Stats
from tercet.core.protocol.params import RequestOutputKind, SamplingParams
from tercet.frontend import compat
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.task import Task, TaskRun
from tercet.frontend.engine.window import Outcome
from tercet.frontend.inputs.adapters import LoRARequest
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import RequestOutput, Transcription
from tercet.frontend.tasks.pooling.calls import PoolingCall
from tercet.frontend.tasks.pooling.preparer import PoolingOptions, PoolingParams
from tercet.frontend.tasks.speech.options import Audio, SpeechKeywords, SpeechOptions

if TYPE_CHECKING:
    from tercet.engine.arg_utils import EngineArgs

T = TypeVar("T")
Preparation = Callable[[], PreparedRequest]
Texts = str | Iterable[str]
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
    split_special_tokens: bool


class BaseLLM:
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Start an engine, and block until its model is loaded. The options are `EngineConfig`'s, or vLLM's."""
        for name, value in options.items():
            if isinstance(value, os.PathLike):
                options[name] = os.fspath(value)
        self._engine = Engine.start(compat.engine_config({"model": os.fspath(model), **options}))

    @classmethod
    def from_engine_args(cls, engine_args: "EngineArgs") -> Self:
        return cls(**vars(engine_args))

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
        engine = Engine.connect(
            endpoint,
            keys=keys,
            timeout=timeout,
            tokenizer=tokenizer,
            trust_remote_code=trust_remote_code,
        )
        return cls._over(engine)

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

    @property
    def weight_version(self) -> str:
        """That of the last `load_weights`, or "0"."""
        return self._engine.info.weight_version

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

    def _start(self, task: Task[T], request_id: str | None = None) -> TaskRun[T]:
        """The task begins when its run is first iterated or awaited."""
        submit = functools.partial(self._engine.submit, request_id=request_id, wait_for_room=True)
        return TaskRun(task, submit)

    def _preparation(
        self, prompt: Any, params: SamplingParams | None, options: Options, chat: bool = False
    ) -> Preparation:
        """A list of messages is a chat, wherever a prompt may stand."""
        prepare: Callable[..., PreparedRequest]
        if chat or _is_chat(prompt):
            _refuse_unknown(options, ChatOptions.__optional_keys__, "chat")
            prepare = self._engine.prepare_chat
        else:
            _refuse_unknown(options, Options.__optional_keys__, "prompt")
            prepare = self._engine.prepare
        keywords: dict[str, Any] = {"allow_paths": True, "stop_at_context": True, **options}
        return functools.partial(prepare, prompt, params or SamplingParams(), **keywords)

    def _transcription(
        self, audio: Audio, params: SamplingParams | None, options: SpeechKeywords
    ) -> Task[Transcription]:
        # It imports numpy, which would delay an engine's start.
        from tercet.frontend.tasks.speech.transcriber import Transcriber

        checked = SpeechOptions.checked(options)
        return Transcriber(self._engine, audio, params or SamplingParams(), checked).task()


def pooling_call(
    method: Callable[..., PoolingCall[T]],
    inputs: list[Any],
    params: PoolingParams | None,
    options: Mapping[str, Any],
) -> PoolingCall[T]:
    """`method` is one of `PoolingCalls`, and `inputs` are its arguments as the caller gave them."""
    return method(*map(as_list, inputs), PoolingOptions.of(params, options))


def output_kind(params: SamplingParams | None) -> RequestOutputKind:
    """Bad `params` are refused later, as the request is prepared."""
    for kind in RequestOutputKind:
        if getattr(params, "output_kind", None) == kind:
            return kind
    return RequestOutputKind.CUMULATIVE


def _refuse_unknown(options: Options, known: frozenset[str], what: str) -> None:
    if unknown := options.keys() - known:
        raise TypeError(f"A {what} takes {', '.join(sorted(known))}, not {min(unknown)}.")


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def as_many(prompts: Iterable[Any]) -> Iterable[Any]:
    """A text or a dict is one prompt."""
    if isinstance(prompts, str | bytes | Mapping):
        return [prompts]
    return prompts


def as_list(prompts: Iterable[Any]) -> list[Any]:
    """As `as_many`, where a list of ids is one prompt too."""
    many = list(as_many(prompts))
    if many and all(isinstance(item, int) for item in many):
        return [many]
    return many


def prepare_numbered(index: int, preparation: Preparation) -> PreparedRequest:
    try:
        return preparation()
    except InvalidRequestError as error:
        raise InvalidRequestError(f"Prompt {index}: {error}") from None


def result_numbered(outcome: Outcome[list[RequestOutput]]) -> RequestOutput:
    (result,) = outcome.result(f"Prompt {outcome.place}")
    result.index = outcome.place
    return result
