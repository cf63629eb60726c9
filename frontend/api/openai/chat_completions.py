"""OpenAI's chat completions, with vLLM's additions."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.chat import MAX_MESSAGES, MAX_TOOLS, ChatInput, PreparedChat, TemplateOptions, prepare_chat
from tercet.frontend.api.chat_logprobs import ChatLogprobs
from tercet.frontend.api.fields import Label, read
from tercet.frontend.api.generation_settings import CHAT_KINDS, ChatSettings, read_chat_settings
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.openai.choices import ChoicesResponder, StreamOptions, check_stream_options
from tercet.frontend.api.replies.parser import ReplyParser
from tercet.frontend.api.replies.pieces import Piece
from tercet.frontend.api.replies.tools import CallChoice, ChatTool
from tercet.frontend.api.responder import new_id
from tercet.frontend.api.served import ServedModel
from tercet.frontend.outputs import CompletionOutput, RequestOutput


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


class ChatBody(Struct, kw_only=True):
    messages: Annotated[list[Json], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Annotated[str | Json, doc("none, auto, required, one function, or allowed_tools.")] = "auto"
    stream_options: StreamOptions | None = None


KINDS = (ChatBody, *CHAT_KINDS)


def respond(model: ServedModel, given: Any) -> "ChatResponder":
    settings, options = read_chat_settings(model, given, ChatBody)
    body = read(given, ChatBody)
    check_stream_options(body.stream_options, settings.stream)
    request = settings.request(conversation_of(body, given, options), read_choice(body.tool_choice))
    chat = prepare_chat(model, request)
    # Other clients name the model "tgi" too, but only that package always sends both these fields.
    if settings.model == "tgi" and given.keys() >= {"repetition_penalty", "logit_bias"}:
        return TgiChatResponder(model, chat, settings, body.stream_options)
    return ChatResponder(model, chat, settings, body.stream_options)


def conversation_of(body: ChatBody, given: Json, options: TemplateOptions) -> ChatInput:
    """The template gets each tool as it was sent, with any keys that `Tool` lacks."""
    tools = []
    for place, tool in enumerate(body.tools):
        function = tool.function
        parameters = function.parameters or function.arguments
        is_strict = bool(function.strict or tool.strict)
        tools.append(ChatTool(function.name, parameters, is_strict, given["tools"][place]))
    return ChatInput(body.messages, tools, options)


def read_choice(choice: str | Json) -> CallChoice:
    match choice:
        case "none":
            return CallChoice("none")
        case "auto":
            return CallChoice("auto")
        case "required" | "any":  # the second is Mistral's word
            return CallChoice("required")
        case {"type": "allowed_tools", **rest}:
            return _allowed_tools(rest.get("allowed_tools", rest))
    return CallChoice("named", frozenset([_function_name(choice)]))


def _allowed_tools(allowed: Any) -> CallChoice:
    match allowed:
        case {"mode": "auto", "tools": []}:
            return CallChoice("none")
        case {"mode": ("auto" | "required") as mode, "tools": [_, *_] as tools}:
            return CallChoice(mode, frozenset(map(_function_name, tools)))
    raise InvalidRequestError("tool_choice.allowed_tools needs a mode, auto or required, and a list of tools.")


def _function_name(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)} | str(name):
            return name
    raise InvalidRequestError('tool_choice must name a function as {"type": "function", "function": {"name": ...}}.')


class ChatResponder(ChoicesResponder):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _settings: ChatSettings

    def __init__(
        self,
        model: ServedModel,
        chat: PreparedChat,
        settings: ChatSettings,
        stream_options: StreamOptions | None = None,
    ) -> None:
        gives_prompt = settings.return_token_ids or settings.prompt_logprobs is not None
        super().__init__(model, settings, stream_options, [chat.request], int(gives_prompt))
        self._begun = False
        self._logprobs = ChatLogprobs(model.engine, chat.request, settings)
        # By output:
        self._parsers: dict[int, ReplyParser] = defaultdict(lambda: ReplyParser(chat.form))
        self._num_calls: dict[int, int] = defaultdict(int)  # those that the reply shows

    def response(self, outputs: Sequence[RequestOutput]) -> Json:
        reply = super().response(outputs) | self._about_prompt(outputs[0])
        for choice in reply["choices"]:
            message = choice.pop("delta") or {"content": ""}
            for call in message.get("tool_calls", ()):
                del call["index"]
            choice["message"] = {"role": "assistant", "content": None} | message
        return reply

    def events(self, delta: RequestOutput) -> list[Json]:
        chunks = super().events(delta)
        if self._begun:
            return chunks
        self._begun = True
        opening = [self._role_chunk(index) for index in range(self._settings.n)]
        if chunks and "usage" in chunks[0]:
            for chunk in opening:
                chunk["usage"] = chunks[0]["usage"]
        opening[0] |= self._about_prompt(delta)
        return opening + chunks

    def _role_chunk(self, index: int) -> Json:
        role = {"role": "assistant", "content": ""}
        choice = {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
        return {**self._head, "choices": [choice]}

    def _fill(self, choice: Json, result: RequestOutput, output: CompletionOutput) -> None:
        parser = self._parsers[output.index]
        choice["delta"] = self._delta(output.index, parser.feed(output.text, output.finish_reason))
        if not choice["delta"] and parser.is_plain:  # clients print the content of every chunk
            choice["delta"] = {"content": ""}
        if output.finish_reason == "stop" and parser.num_calls:
            choice["finish_reason"] = "tool_calls"
        if output.logprobs is not None:
            choice["logprobs"] = {"content": self._logprobs.entries(output)}

    def _delta(self, index: int, pieces: list[Piece]) -> Json:
        delta: Json = {}
        for kind, text in pieces:
            if kind == "call":
                call = {
                    "index": self._num_calls[index],
                    "id": new_id("call"),
                    "type": "function",
                    "function": {"name": text, "arguments": ""},
                }
                delta.setdefault("tool_calls", []).append(call)
                self._num_calls[index] += 1
            elif kind == "arguments":
                continued = {"index": self._num_calls[index] - 1, "function": {"arguments": ""}}
                calls = delta.setdefault("tool_calls", [continued])
                calls[-1]["function"]["arguments"] += text
            elif kind == "content" or self._settings.include_reasoning:
                delta[kind] = delta.get(kind, "") + text
        return delta


class TgiChatResponder(ChatResponder):
    """For the package `text_generation`, which needs more in each delta and fails on `[DONE]`."""

    terminator = b""

    def events(self, delta: RequestOutput) -> list[Json]:
        chunks = super().events(delta)
        for chunk in chunks:
            for choice in chunk["choices"]:
                choice["delta"] = {"role": "assistant", "tool_calls": None} | choice["delta"]
        return chunks
