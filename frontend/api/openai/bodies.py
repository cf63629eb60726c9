"""The bodies of OpenAI's and vLLM's requests."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Int64
from tercet.core.protocol.params import Natural, SamplingParams
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.replies.formats import from_format, from_schema

MAX_REQUEST_SEQUENCES = 4096  # prompts times samples or beams
MAX_SETTINGS_BYTES = 1 << 24  # prompts times the size of their settings, which each gets a copy of
WORD_BYTES = 256  # what a setting's word that must be tokenised counts as
MAX_TOKENIZED_BYTES = 1 << 22
MAX_DETOKENIZED = 1 << 20
MAX_MESSAGES = 16_384
MAX_TOOLS = 512

# The fields that stand for `structured_outputs`: OpenAI's, vLLM's older ones, llama.cpp's, SGLang's and Ollama's.
CONSTRAINT_FIELDS = (
    *("response_format", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("json_schema", "grammar", "regex", "ebnf", "format"),
)

G = TypeVar("G", bound="GenerationBody")
Label = Annotated[str, Meta(min_length=1, max_length=256)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(SamplingParams, kw_only=True, forbid_unknown_fields=False):
    model: Annotated[str, doc("A name that the model or an adapter is served under. It may be left out.")] = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    do_sample: Annotated[bool, doc("If false, decoding is greedy.")] = True
    response_format: Annotated[Json | None, doc("A constraint, in OpenAI's or TGI's form.")] = None
    json_schema: Annotated[str | Json | None, doc("A JSON Schema that the output must match.")] = None
    format: Annotated[str | Json | None, doc('A JSON Schema, or "json" for any object.')] = None
    grammar: Annotated[str | Json | None, doc("A grammar in GBNF or Lark, or a constraint in TGI's form.")] = None
    ebnf: str | None = None
    regex: str | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    return_token_ids: Annotated[bool, doc("Add the prompt's and the outputs' ids to the reply.")] = False
    return_tokens_as_token_ids: Annotated[bool, doc("Write tokens in logprobs as token_id:N.")] = False
    cache_salt: Annotated[
        str, Meta(min_length=1, max_length=1024), doc("Requests share cached prefixes only if their salts are equal.")
    ] = ""
    priority: Annotated[Int64, doc("A request with a lower number runs earlier.")] = 0
    request_id: Annotated[Label | None, doc("Your own name for the request, which goes into the reply's id.")] = None

    def params(self, **changes: Any) -> SamplingParams:
        fields = {name: getattr(self, name) for name in SamplingParams.__struct_fields__}
        fields.update(changes, structured_outputs=self._constraint())
        if not self.do_sample:
            fields["temperature"] = 0
        return SamplingParams(**fields)

    def _constraint(self) -> Json | None:
        """`structured_outputs`, whichever way it was spelled."""
        own = {key: value for key, value in (self.structured_outputs or {}).items() if value not in (None, False)}
        given = {"structured_outputs": own}
        for name in (*CONSTRAINT_FIELDS, "guided_whitespace_pattern"):
            if (value := getattr(self, name)) is not None:
                given[name] = _as_constraint(name, value)
        joined = {key: value for constraint in given.values() for key, value in constraint.items()}
        if len(joined) < sum(map(len, given.values())):
            raise InvalidRequestError(f"Give only one of {' and '.join(name for name in given if given[name])}.")
        return joined or None


def _as_constraint(name: str, value: Any) -> Json:
    match name, value:
        case _ if name.startswith("guided_"):
            return {name.removeprefix("guided_"): value}
        case _, "":
            return {}
        case "response_format" | "grammar", dict():
            return from_format(value, name)
        case "format", "json":
            return {"json_object": True}
        case "json_schema" | "format", _:
            return from_schema(value, name)
    return {"regex" if name == "regex" else "grammar": value}


class CompletionBody(GenerationBody, kw_only=True):
    prompt: Annotated[str | list[int | str | list[int]], doc("Text, token ids, or a list of either.")]
    echo: Annotated[bool, doc("Put the prompt, and its logprobs, before the output.")] = False
    add_special_tokens: bool = True


class Function(Struct):
    name: Label
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    arguments: Annotated[Json | None, doc("TGI's name for parameters.")] = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"
    strict: Annotated[bool | None, doc("The same as function.strict.")] = None


class ChatInput(Struct, kw_only=True):
    """What goes into the chat template."""

    messages: Annotated[list[Json], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    documents: list[dict[str, str]] | None = None
    chat_template: Annotated[str | None, doc("Needs --trust-request-chat-template.")] = None
    chat_template_kwargs: Json = {}
    reasoning_effort: Annotated[Label | None, doc('"none" turns thinking off, and any other turns it on.')] = None
    enable_thinking: Annotated[bool | None, doc("Passed to the chat template.")] = None
    add_generation_prompt: Annotated[bool | None, doc("On unless continue_final_message is.")] = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    split_special_tokens: Annotated[bool, doc("A control token that the chat's own text spells stays text.")] = True


class ChatBody(GenerationBody, kw_only=True):
    max_completion_tokens: Annotated[Natural | None, doc("The newer name of max_tokens.")] = None
    logprobs: Annotated[bool, doc("Report each token's logprob.")] = False
    top_logprobs: Annotated[Natural, doc("Report this many best tokens too.")] = 0
    tool_choice: Annotated[str | Json, doc("none, auto, required, one function, or allowed_tools.")] = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    separate_reasoning: Annotated[bool, doc("If false, reasoning stays in an unconstrained content.")] = True


class TokenizeBody(Struct, kw_only=True):
    model: str = ""
    prompt: Annotated[str | None, doc("Text. Or give messages, with the options of a chat.")] = None
    inputs: Annotated[str | None, doc("Text, in place of prompt, for a reply in TGI's form.")] = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Struct, kw_only=True):
    model: str = ""
    tokens: Annotated[list[int], Meta(max_length=MAX_DETOKENIZED)]
