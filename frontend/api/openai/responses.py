"""A request of OpenAI's Responses API, as a chat."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.chat import MAX_MESSAGES, MAX_TOOLS, ChatInput, PreparedChat, prepare_chat
from tercet.frontend.api.fields import Label, present, read
from tercet.frontend.api.generation_settings import CHAT_KINDS, ChatSettings, only_one, read_chat_settings
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.openai.chat_completions import read_choice
from tercet.frontend.api.openai.items import add_item, full_name, resolved
from tercet.frontend.api.openai.store import NO_STORE, ResponseStore
from tercet.frontend.api.replies.tools import ChatTool, chat_tool
from tercet.frontend.api.served import ServedModel

NOT_STORED = "This server stores only recent responses. Use previous_response_id, or send the whole conversation."
STATEFUL_FIELDS = ("conversation", "prompt", "background", "context_management")
STATEFUL_PATHS = ("/v1/responses/", "/v1/conversations")
UNASKED_TOOLS = ("web_search", "image_generation", "tool_search")  # Codex adds them to any request
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


class ResponseTool(Struct):
    type: Annotated[str, doc("function, custom or namespace. Those that clients add unasked are passed over.")]
    name: Label | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: Annotated[list["ResponseTool"], Meta(max_length=MAX_TOOLS)] = []


class ReasoningOptions(Struct):
    effort: Label | None = None


class TextOptions(Struct):
    format: Json | None = None


class ResponsesBody(Struct, kw_only=True):
    input: str | Annotated[list[Json], Meta(max_length=MAX_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: Annotated[str | None, doc("A stored response, whose conversation goes before input.")] = None
    store: Annotated[bool, doc("Keep the response in memory for a while, so that later requests can name it.")] = True
    tools: Annotated[list[ResponseTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: str | Json = "auto"
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    truncation: Literal["disabled"] = "disabled"
    include: list[str] = []
    metadata: Json = {}
    max_tool_calls: Annotated[int | None, doc("It limits built-in tools, of which none run here.")] = None
    stream_options: Json = {}


class Callee(Struct):
    """What a function in the prompt stands for."""

    tool: ResponseTool
    namespace: str | None


class AdditionalTools(Struct):
    tools: Annotated[list[ResponseTool], Meta(max_length=MAX_TOOLS)]


class PreparedResponse(NamedTuple):
    body: ResponsesBody
    settings: ChatSettings
    chat: PreparedChat
    items: list[Json]  # the whole conversation
    callees: dict[str, Callee]


KINDS = (ResponsesBody, *CHAT_KINDS)


def prepare(model: ServedModel, given: Any, store: ResponseStore = NO_STORE) -> PreparedResponse:
    fields = present(given)
    for name in STATEFUL_FIELDS:
        if fields.get(name):
            raise InvalidRequestError(f"{name} is not supported. {NOT_STORED}")
    body = read(fields, ResponsesBody)
    if "message.output_text.logprobs" in body.include or fields.get("top_logprobs"):
        raise InvalidRequestError("A response has no logprobs here. Ask /v1/chat/completions for them.")
    settings, options = read_chat_settings(model, fields, ResponsesBody)
    settings.response_format = only_one("response_format", settings.response_format, body.text.format)
    options.reasoning_effort = only_one("reasoning_effort", options.reasoning_effort, body.reasoning.effort)

    items = body.input
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    earlier, items = resolved(items, body.previous_response_id, store)
    if not (earlier or items or (body.instructions and "input" in given)):
        raise InvalidRequestError("input must hold at least one message.")
    messages, callees = _messages_and_callees(body, earlier, items)
    tools = [_function(name, callee.tool) for name, callee in callees]
    choice = read_choice(_with_full_names(body.tool_choice))
    request = settings.agent_request(ChatInput(messages, tools, options), choice)
    chat = prepare_chat(model, request)
    return PreparedResponse(body, settings, chat, earlier + items, dict(callees))


def _messages_and_callees(
    body: ResponsesBody,
    earlier: list[Json],
    items: list[Json],
) -> tuple[list[Json], list[tuple[str, Callee]]]:
    messages: list[Json] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    callees = list(_callees(body.tools))
    for place, item in enumerate(earlier + items, -len(earlier)):
        where = f"input[{place}]" if place >= 0 else "An earlier response's item"
        add_item(messages, item, where)
        if item.get("type") == "additional_tools":
            added = dict(_callees(read(item, AdditionalTools, f"{where}.").tools))
            callees = [(name, callee) for name, callee in callees if name not in added]
            callees += added.items()
            if len(callees) > MAX_TOOLS:
                raise InvalidRequestError(f"With those of {where}, the request has over {MAX_TOOLS} tools.")
    return messages, callees


def _callees(tools: list[ResponseTool], namespace: str | None = None) -> Iterator[tuple[str, Callee]]:
    for tool in tools:
        if tool.type in ("function", "custom") and tool.name:
            yield full_name(namespace, tool.name), Callee(tool, namespace)
        elif tool.type == "namespace" and tool.name and namespace is None:
            yield from _callees(tool.tools, tool.name)
        elif not tool.type.startswith(UNASKED_TOOLS):
            raise InvalidRequestError(
                f"A tool of type {tool.type[:64]!r} is not supported. Tools are of type function, custom or "
                "namespace, with the name beside the type."
            )


def _function(name: str, tool: ResponseTool) -> ChatTool:
    """A custom tool takes free text, so the model sees a function of one string."""
    if tool.type == "function":
        return chat_tool(name, tool.description, tool.parameters, tool.strict)
    description = tool.description or ""
    if grammar := (tool.format or {}).get("definition"):
        description += f"\nThe input follows this grammar:\n{grammar}"
    return chat_tool(name, description, CUSTOM_PARAMETERS, strict=False)


def _with_full_names(choice: Any) -> Any:
    match choice:
        case {"type": "function" | "custom", "name": str(name)}:
            return {"type": "function", "name": full_name(choice.get("namespace"), name)}
        case {"type": "allowed_tools", "tools": list(tools)}:
            return choice | {"tools": list(map(_with_full_names, tools))}
    return choice
