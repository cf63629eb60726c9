"""The fields that every route for text generation takes beside its own, whatever its dialect."""

from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Int64
from tercet.core.protocol.params import Natural, RequestOutputKind, SamplingParams
from tercet.frontend.api import llama_cpp
from tercet.frontend.api.chat import ChatInput, ChatRequest, TemplateOptions
from tercet.frontend.api.fields import Label, convert, honoured, unsupported
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.replies.formats import from_format, from_schema
from tercet.frontend.api.replies.tools import CallChoice
from tercet.frontend.api.served import ServedModel
from tercet.frontend.engine.handle import Engine

# What stands for `structured_outputs` at OpenAI, in older vLLM, and in llama.cpp, SGLang and Ollama.
CONSTRAINT_FIELDS = (
    *("response_format", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("json_schema", "grammar", "regex", "ebnf", "format"),
)

T = TypeVar("T")
Salt = Annotated[str, Meta(min_length=1, max_length=1024)]


class GenerationSettings(SamplingParams, kw_only=True, forbid_unknown_fields=False):
    model: Annotated[str, doc("A name that the model or an adapter is served under. It may be left out.")] = ""
    stream: bool = False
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
    cache_salt: Annotated[Salt, doc("Requests share cached prefixes only if their salts are equal.")] = ""
    priority: Annotated[Int64, doc("A request with a lower number runs earlier.")] = 0
    request_id: Annotated[Label | None, doc("Your own name for the request, which goes into the reply's id.")] = None

    def params(self) -> SamplingParams:
        if self.output_kind is not RequestOutputKind.CUMULATIVE:
            raise unsupported("output_kind")
        fields = {name: getattr(self, name) for name in SamplingParams.__struct_fields__}
        params = SamplingParams(**fields)
        params.structured_outputs = self._constraint()
        if not self.do_sample:
            params.temperature = 0
        return params

    def check_single_output(self) -> None:
        """Refuse what has no place in a reply of one text."""
        without_place = {
            "n": self.n > 1,
            "return_token_ids": self.return_token_ids,
            "prompt_logprobs": self.prompt_logprobs is not None,
        }
        for name, is_asked in without_place.items():
            if is_asked:
                raise unsupported(name)

    def token_text(self, engine: Engine, token_id: int) -> str:
        """How logprobs spell a token."""
        if engine.vocabulary is None or self.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return engine.vocabulary.text_of(token_id)

    def _constraint(self) -> Json | None:
        """`structured_outputs`, whichever way it was spelled."""
        own = self.structured_outputs or {}
        given = {"structured_outputs": {key: own[key] for key in own if own[key] not in (None, False)}}
        for name in (*CONSTRAINT_FIELDS, "guided_whitespace_pattern"):
            value = getattr(self, name)
            if value is not None:
                given[name] = _as_constraint(name, value)
        joined: Json = {}
        for constraint in given.values():
            if constraint.keys() & joined.keys():
                names = " and ".join(name for name in given if given[name])
                raise InvalidRequestError(f"Give only one of {names}.")
            joined |= constraint
        return joined or None


class ChatSettings(GenerationSettings, kw_only=True):
    max_completion_tokens: Annotated[Natural | None, doc("The newer name of max_tokens.")] = None
    logprobs: Annotated[bool, doc("Report each token's logprob.")] = False
    top_logprobs: Annotated[Natural, doc("Report this many best tokens too.")] = 0
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    separate_reasoning: Annotated[bool, doc("If false, reasoning stays in an unconstrained content.")] = True

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.")
        params = super().params()
        params.logprobs = self.top_logprobs if self.logprobs else None
        if self.max_completion_tokens is not None:
            params.max_tokens = self.max_completion_tokens
        return params

    def request(self, conversation: ChatInput, call_choice: CallChoice) -> ChatRequest:
        return ChatRequest(
            conversation=conversation,
            params=self.params(),
            model_name=self.model,
            priority=self.priority,
            cache_salt=self.cache_salt,
            call_choice=call_choice,
            parallel_calls=self.parallel_tool_calls,
            stream=self.stream,
            include_reasoning=self.include_reasoning,
            separate_reasoning=self.separate_reasoning,
        )

    def single_request(self, conversation: ChatInput, call_choice: CallChoice) -> ChatRequest:
        """For the dialects of agents and applications, whose reply is one message."""
        self.check_single_output()
        request = self.request(conversation, call_choice)
        request.stop_at_context = True  # they ask for longer replies than a small context holds
        request.assumes_think_tags = True  # and expect no tags in a reply's text
        return request

    def agent_request(self, conversation: ChatInput, call_choice: CallChoice) -> ChatRequest:
        """The same for a reply that is a list of blocks, which have no logprobs."""
        if self.logprobs:
            raise unsupported("logprobs")
        return self.single_request(conversation, call_choice)


CHAT_KINDS = (ChatSettings, TemplateOptions, llama_cpp.LlamaCppFields)


def generation_fields(model: ServedModel, given: Any, *kinds: type[Struct]) -> Json:
    """A body in Tercet's own names and values. `kinds` are the structs that its fields belong to."""
    fields = honoured(llama_cpp.with_own_values(given, model.engine), *kinds)
    return llama_cpp.translated(fields, model.engine, is_chat=ChatSettings in kinds)


def read_chat_settings(model: ServedModel, given: Any, *own: type[Struct]) -> tuple[ChatSettings, TemplateOptions]:
    """What a chat's body holds beside the fields of its dialect's `own` struct."""
    fields = generation_fields(model, given, *own, *CHAT_KINDS)
    return convert(fields, ChatSettings), convert(fields, TemplateOptions)


def read_prompt_options(model: ServedModel, given: Any, *own: type[Struct]) -> TemplateOptions:
    """As `read_chat_settings`, for a route that only makes the prompt and generates nothing."""
    fields = generation_fields(model, given, *own, *CHAT_KINDS)
    refuse_truncation(fields)
    return convert(fields, TemplateOptions)


def refuse_truncation(fields: Json) -> None:
    """It is the one setting of a generation that changes the prompt's tokens."""
    if fields.get("truncate_prompt_tokens"):
        raise unsupported("truncate_prompt_tokens")


def only_one(name: str, common: T | None, own: T | None) -> T | None:
    """The value of a common field, where a dialect's `own` field may stand for it."""
    if own is None:
        return common
    if common is not None and common != own:
        raise unsupported(name)
    return own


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
        case "regex", _:
            return {"regex": value}
    return {"grammar": value}
