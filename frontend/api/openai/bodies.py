"""The bodies of OpenAI's and vLLM's requests, and how any body is read."""

import codecs
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Int64
from tercet.core.protocol.params import Natural, SamplingParams
from tercet.frontend.api.json_text import MAX_DEPTH, too_deep

MAX_JSON_MARKS = 1 << 21  # commas and opening brackets, which bound the objects that decoding makes
MAX_PROMPTS = 2048
MAX_REQUEST_SEQUENCES = 4096  # prompts times samples or beams
MAX_SETTINGS_BYTES = 1 << 24  # prompts times the size of their settings, which each gets a copy of
WORD_BYTES = 256  # what a setting's word that must be tokenised counts as
MAX_TOKENIZED_BYTES = 1 << 22
MAX_DETOKENIZED = 1 << 20
MAX_MESSAGES = 16_384
MAX_TOOLS = 512

B = TypeVar("B", bound=Struct)
G = TypeVar("G", bound="GenerationBody")
Json = dict[str, Any]
Label = Annotated[str, Meta(min_length=1, max_length=256)]


def decode(data: bytes) -> Any:
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_JSON_MARKS:
        raise InvalidRequestError(f"The body has over {MAX_JSON_MARKS:,} commas and brackets. Send it in parts.")
    try:
        if too_deep(body := msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))):
            raise RecursionError
        return body
    except RecursionError:
        raise InvalidRequestError(f"The body nests over {MAX_DEPTH} levels.") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise InvalidRequestError(f"The body is not JSON in UTF-8: {error}") from None


def read(body: Any, kind: type[B], path: str = "") -> B:
    """Check a decoded body. A null is an absent field, and unknown fields are ignored."""
    if not isinstance(body, dict):
        raise InvalidRequestError("The body must be a JSON object.")
    fields = {name: value for name, value in body.items() if value is not None}
    for name, harmless in getattr(kind, "unsupported", {}).items():
        if fields.get(name) not in (None, "", [], {}, harmless):
            raise InvalidRequestError(f"{path}{name} is not supported. Leave it out.")
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except (msgspec.ValidationError, OverflowError) as error:
        raise InvalidRequestError(f"Bad request: {error}".replace("$.", path)) from None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: Json


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class GenerationBody(SamplingParams, kw_only=True, forbid_unknown_fields=False):
    # Fields of OpenAI, vLLM and Aphrodite that would change the reply, and a value of each that would not.
    unsupported: ClassVar[Mapping[str, Any]] = {
        "modalities": ["text"],
        "function_call": "none",
        "store": False,
        "skew": 0,
        **dict.fromkeys(["suffix", "functions", "audio", "web_search_options", "prompt_embeds", "structural_tag"]),
        **dict.fromkeys(["mm_processor_kwargs", "kv_transfer_params", "vllm_xargs", "logprob_token_ids"]),
        **dict.fromkeys(["thinking_token_budget", "sampler_priority"]),
    }

    model: Annotated[str, doc("One of the served names, if given.")] = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    return_token_ids: Annotated[bool, doc("Add the prompt's and the outputs' ids to the reply.")] = False
    return_tokens_as_token_ids: Annotated[bool, doc("Write tokens in logprobs as token_id:N.")] = False
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024), doc("Only equal salts share cached KV.")] = ""
    priority: Annotated[Int64, doc("Lower runs earlier.")] = 0
    request_id: Annotated[Label | None, doc("Goes into the reply's id.")] = None

    def params(self, **changes: Any) -> SamplingParams:
        fields = {name: getattr(self, name) for name in SamplingParams.__struct_fields__}
        fields.update(changes, structured_outputs=self._constraint())
        return SamplingParams(**fields)

    def _constraint(self) -> Json | None:
        """`structured_outputs`, whichever way it was spelled."""
        given = [(kind, value) for kind, value in (self.structured_outputs or {}).items() if value not in (None, False)]
        for kind in ("json", "regex", "choice", "grammar", "whitespace_pattern"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                given.append((kind, value))
        match self.response_format:
            case ResponseFormat("json_object"):
                given.append(("json_object", True))
            case ResponseFormat("json_schema", None):
                raise InvalidRequestError("A response_format of type json_schema needs json_schema.schema.")
            case ResponseFormat("json_schema", NamedSchema(schema)):
                given.append(("json", schema))
        if len(dict(given)) < len(given):
            raise InvalidRequestError("Give only one of response_format, structured_outputs and the guided fields.")
        return dict(given) or None


class CompletionBody(GenerationBody, kw_only=True):
    prompt: Annotated[str | list[int | str | list[int]], doc("Text, token ids, or a list of either.")]
    echo: Annotated[bool, doc("Put the prompt, and its logprobs, before the output.")] = False
    add_special_tokens: bool = True


class Function(Struct):
    name: Label
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class ChatInput(Struct, kw_only=True):
    """What goes into the chat template."""

    messages: Annotated[list[Json], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    documents: list[dict[str, str]] | None = None
    chat_template: Annotated[str | None, doc("Needs --trust-request-chat-template.")] = None
    chat_template_kwargs: Json = {}
    reasoning_effort: Annotated[Label | None, doc("Passed to the chat template.")] = None
    add_generation_prompt: Annotated[bool | None, doc("On unless continue_final_message is.")] = None
    continue_final_message: bool = False
    add_special_tokens: bool = False


class ChatBody(GenerationBody, kw_only=True):
    unsupported: ClassVar[Mapping[str, Any]] = {**GenerationBody.unsupported, "echo": False}

    max_completion_tokens: Annotated[Natural | None, doc("The newer name of max_tokens.")] = None
    logprobs: Annotated[bool, doc("Report each token's logprob.")] = False
    top_logprobs: Annotated[Natural, doc("Report this many best tokens too.")] = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class TokenizeBody(Struct, kw_only=True):
    model: str = ""
    prompt: Annotated[str | None, doc("Text. Or give messages, with the options of a chat.")] = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Struct, kw_only=True):
    model: str = ""
    tokens: Annotated[list[int], Meta(max_length=MAX_DETOKENIZED)]
