"""What `LLM` and `AsyncLLM` share: an engine's life, and the reading of prompts and options."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Stats
from tercet.core.protocol.params import SamplingParams
from tercet.frontend import compat
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.stream import Stream
from tercet.frontend.inputs.adapters import LoRARequest
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import RequestOutput
from tercet.frontend.speech.options import Audio, SpeechKeywords, SpeechOptions
from tercet.frontend.speech.service import Speech

if TYPE_CHECKING:
    from tercet.frontend.speech.transcriber import Transcriber

Preparation = Callable[[], PreparedRequest]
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
        params = params or SamplingParams()
        return functools.partial(prepare, prompt, params, allow_paths=True, stop_at_context=True, **options)


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def as_many(prompts: Iterable[Any]) -> Iterable[Any]:
    """A text or a dict is one prompt."""
    return [prompts] if isinstance(prompts, str | bytes | Mapping) else prompts


def as_list(prompts: Iterable[Any]) -> list[Any]:
    """As `as_many`, where a list of ids is one prompt too."""
    many = list(as_many(prompts))
    return [many] if many and all(isinstance(item, int) for item in many) else many


def prepare_numbered(index: int, preparation: Preparation) -> PreparedRequest:
    try:
        return preparation()
    except InvalidRequestError as error:
        raise InvalidRequestError(f"Prompt {index}: {error}") from None


def result_numbered(index: int, stream: Stream) -> RequestOutput:
    if stream.error is not None:
        raise type(stream.error)(f"Prompt {index}: {stream.error}")
    result = stream.snapshot()
    result.index = index
    return result


def with_progress(items: Iterable[tuple[int, Stream]], total: int, label: str) -> Iterable[tuple[int, Stream]]:
    from tqdm import tqdm

    counted: Iterable[tuple[int, Stream]] = tqdm(items, label, total)
    return counted
