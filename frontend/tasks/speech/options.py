"""A transcription's own settings. How its tokens are chosen is in `SamplingParams`."""

import importlib.util
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypedDict

import msgspec
from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Int64
from tercet.core.protocol.params import SamplingParams
from tercet.core.wording import describe
from tercet.frontend.inputs.settings import checked_params

# The other settings are about one output of text, or would break Whisper's rules for its tokens.
SAMPLING_SETTINGS = (
    *("max_tokens", "seed", "temperature", "top_k", "top_p", "min_p", "logit_bias", "bad_words"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "no_repeat_ngram_size"),
    *("use_beam_search", "best_of", "length_penalty", "early_stopping"),
)
Audio = bytes | str | os.PathLike[str] | tuple[Any, int]  # a file, its path, or (samples, rate)
ResponseFormat = Literal["json", "text", "srt", "vtt", "verbose_json"]
REQUEST_OPTIONS = ("priority", "cache_salt")  # which have no flags


class SpeechOptions(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    language: Annotated[
        str | None, doc("The language that is spoken, such as en or french. Without it, the model detects it.")
    ] = None
    task: Annotated[
        Literal["transcribe", "translate"], doc("Write the speech down in its own language, or in English.")
    ] = "transcribe"
    prompt: Annotated[
        str | None, doc("Text that the model takes as said before the recording, to show it names and spellings.")
    ] = None
    timestamps: Annotated[
        bool, doc("Cut the text into timed segments. A recording of over 30 seconds is always cut so.")
    ] = False
    condition_on_previous_text: Annotated[
        bool, doc("Show the model the text so far as it goes on to the next 30 seconds.")
    ] = True
    temperature_fallback: Annotated[
        bool, doc("When the text at temperature 0 is repetitive or unlikely, try again at higher temperatures.")
    ] = True
    skip_silence: Annotated[bool, doc("Write nothing for stretches without speech.")] = True
    priority: Int64 = 0
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""

    @classmethod
    def checked(cls, options: Mapping[str, Any]) -> Self:
        try:
            return msgspec.msgpack.decode(msgspec.msgpack.encode(options), type=cls)
        except (msgspec.MsgspecError, TypeError, OverflowError, UnicodeError) as error:
            raise InvalidRequestError(f"Bad option for a transcription: {describe(error)}") from None


class SpeechKeywords(TypedDict, total=False):
    """The same, for a type checker."""

    language: str | None
    task: Literal["transcribe", "translate"]
    prompt: str | None
    timestamps: bool
    condition_on_previous_text: bool
    temperature_fallback: bool
    skip_silence: bool
    priority: int
    cache_salt: str


def check_audio_extra() -> None:
    if importlib.util.find_spec("av") is None:
        raise InvalidRequestError("Reading recordings needs PyAV: pip install 'tercet[audio]'")


def check_sampling(params: SamplingParams) -> SamplingParams:
    params, defaults = checked_params(params), SamplingParams()
    for name in params.__struct_fields__:
        if name not in SAMPLING_SETTINGS and getattr(params, name) != getattr(defaults, name):
            raise InvalidRequestError(f"A transcription cannot honour {name}. It takes {', '.join(SAMPLING_SETTINGS)}.")
    if params.max_tokens == 0:
        raise InvalidRequestError("A transcription needs max_tokens to be at least 1.")
    return params
