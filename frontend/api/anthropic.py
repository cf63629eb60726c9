"""Anthropic's Messages API, as a chat."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError, TercetError
from tercet.core.protocol.params import Natural
from tercet.core.protocol.validation import ContextLengthError
from tercet.frontend.api.chat import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatInput,
    PreparedChat,
    TemplateOptions,
    prepare_chat,
    prompt_ids,
)
from tercet.frontend.api.fields import Label, read, unsupported
from tercet.frontend.api.generation_settings import CHAT_KINDS, only_one, read_chat_settings, read_prompt_options
from tercet.frontend.api.json_text import Json, one_line
from tercet.frontend.api.media import UnreadablePart
from tercet.frontend.api.replies.blocks import Block, BlockResponder
from tercet.frontend.api.replies.tools import CallChoice, ChatTool, arguments_object, chat_call, chat_tool
from tercet.frontend.api.responder import new_id, packed_reasoning, status_of, unpacked_reasoning
from tercet.frontend.api.served import ServedModel
from tercet.frontend.inputs.settings import stop_list
from tercet.frontend.outputs import RequestOutput

# Claude Code begins its system text with such a block. It differs between requests, so no prefix
# would be reused.
BILLING_HEADER = "x-anthropic-billing-header"
SERVER_FEATURES = ("container", "mcp_servers")
ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    424: "api_error",
    429: "rate_limit_error",
    503: "api_error",
}


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class ClientTool(Struct):
    name: Label
    type: Annotated[str | None, doc("Only custom. The server runs no tools of its own.")] = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] = []
    strict: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: Natural | None = None
    display: Annotated[
        Label | None, doc("summarized shows the reasoning. With any other value, only the block's signature holds it.")
    ] = None


class OutputConfig(Struct):
    effort: Label | None = None
    format: Json | None = None


class CountBody(Struct, kw_only=True):
    model: str = ""
    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[Json] = ""
    tools: Annotated[list[ClientTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: Thinking = msgspec.field(default_factory=Thinking)
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: Annotated[Json | None, doc("The older name of output_config.format.")] = None


class MessagesBody(CountBody, kw_only=True):
    max_tokens: Annotated[Natural, doc("The output also ends where the context does.")]


class NoThreads(InvalidRequestError):
    """The SDK's tool runner asks for stored state unbidden. Told this, it sends whole conversations instead."""


KINDS = (MessagesBody, *CHAT_KINDS)


def error_reply(error: TercetError) -> tuple[int, Json]:
    status = status_of(error)
    details: Json = {"type": ERROR_TYPES.get(status, "invalid_request_error"), "message": str(error)}
    if isinstance(error, ContextLengthError):
        # Claude Code reads from this how much of its history must go.
        counts = f"{error.tokens} tokens > {error.limit} maximum"
        details["message"] = f"prompt is too long: {counts}. {error}"
    elif isinstance(error, NoThreads):
        details["details"] = {"error_code": "thread_unsupported_request"}
    return status, {"type": "error", "error": details}


def respond(model: ServedModel, given: Any) -> "MessagesResponder":
    body = read(given, MessagesBody)
    _refuse_server_features(given)
    if given.get("compaction") is not None:  # it asks for a summary, and changes no count of tokens
        raise unsupported("compaction")
    settings, options = read_chat_settings(model, given, MessagesBody)
    budget = body.thinking.budget_tokens
    settings.thinking_token_budget = only_one("thinking_token_budget", settings.thinking_token_budget, budget)
    if answer_format := body.output_config.format or body.output_format:
        strict_format = answer_format | {"strict": True}
        settings.response_format = only_one("response_format", settings.response_format, strict_format)
    if body.tool_choice.disable_parallel_tool_use:
        settings.parallel_tool_calls = False
    request = settings.agent_request(_conversation(model, body, options), _call_choice(body.tool_choice))
    return MessagesResponder(model, prepare_chat(model, request), body)


def count_tokens(model: ServedModel, given: Any) -> Json:
    body = read(given, CountBody)
    _refuse_server_features(given)
    model.check_name(body.model)
    options = read_prompt_options(model, given, CountBody)
    return {"input_tokens": len(prompt_ids(model, _conversation(model, body, options)))}


def _refuse_server_features(given: Json) -> None:
    if given.get("thread") is not None:
        raise NoThreads("thread is not supported: this server stores no messages. Send the whole conversation.")
    for name in SERVER_FEATURES:
        if given.get(name):
            raise unsupported(name)


def _conversation(model: ServedModel, body: CountBody, options: TemplateOptions) -> ChatInput:
    messages = list(_turns("system", body.system, "system"))
    for place, message in enumerate(body.messages):
        messages += _turns(message.role, message.content, f"messages[{place}]")
    options.reasoning_effort = only_one("reasoning_effort", options.reasoning_effort, body.output_config.effort)
    if model.template:
        thinks = body.thinking.type != "disabled"
        options.enable_thinking = only_one("enable_thinking", options.enable_thinking, thinks)
    if messages and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:
        options.continue_final_message = only_one("continue_final_message", options.continue_final_message, True)
    return ChatInput(messages, list(map(_tool, _offered_tools(body))), options)


def _call_choice(choice: ToolChoice) -> CallChoice:
    if choice.type == "tool":
        return CallChoice("named", frozenset([choice.name]))
    if choice.type == "any":
        return CallChoice("required")
    return CallChoice(choice.type)


def _offered_tools(body: CountBody) -> list[ClientTool]:
    """The request's tools, after the changes that its messages make."""
    known = {tool.name: tool for tool in body.tools}
    removed = set()
    blocks = [block for message in body.messages for block in _blocks(message.content)]
    for block in blocks:
        match block:
            case {"type": "tool_addition", "tool": {"definition": definition}}:
                tool = read(definition, ClientTool, "tool_addition.tool.definition.")
                known[tool.name] = tool
                removed.discard(tool.name)
            case {"type": "tool_addition", "tool": {"name": str(name)}}:
                removed.discard(name)
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                removed.add(name)
    return [tool for name, tool in known.items() if name not in removed]


def _tool(tool: ClientTool) -> ChatTool:
    if tool.type not in (None, "custom"):
        raise InvalidRequestError(f"The tool type {str(tool.type)[:64]!r} is not supported. Give it an input_schema.")
    lines = [tool.description] if tool.description else []
    for example in tool.input_examples:
        lines.append(f"An example of its input: {one_line(example).decode()}")
    return chat_tool(tool.name, "\n".join(lines) or None, tool.input_schema, tool.strict)


def _turns(role: str, content: str | list[Json], where: str) -> Iterator[Json]:
    """The chat's messages for one of Anthropic's: its results of calls first, and then the rest."""
    parts: list[Json | UnreadablePart] = []
    calls, thoughts = [], []
    for block in _blocks(content):
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                result = [_part(each, where) for each in _blocks(block.get("content") or "")]
                if block.get("is_error"):
                    result.insert(0, {"type": "text", "text": "Error:"})
                yield {"role": "tool", "tool_call_id": call_id, "content": result or ""}
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                calls.append(chat_call(call_id, name, arguments))
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text or unpacked_reasoning(block.get("signature")))
            case {"type": "tool_addition" | "tool_removal"}:  # they have changed the list of tools
                pass
            case {"type": "redacted_thinking"}:  # only Anthropic can read it
                pass
            case {"type": "text", "text": str(text)} if role == "system" and text.startswith(BILLING_HEADER):
                if rest := text.partition("\n")[2].strip():
                    parts.append({"type": "text", "text": rest})
            case _:
                parts.append(_part(block, where))
    # An empty turn of the user's stays, or the reply before it would be continued.
    if parts or calls or thoughts or (role == "user" and not content):
        yield {
            "role": role,
            "content": parts or "",
            "tool_calls": calls or None,
            "reasoning": "\n".join(filter(None, thoughts)) or None,
        }


def _blocks(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    if not content:
        return []
    return [{"type": "text", "text": content}]


def _part(block: Any, where: str) -> Json | UnreadablePart:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "tool_reference", "tool_name": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "document", "citations": {"enabled": True}}:
            return UnreadablePart(f"{where} has a document that asks for citations, which are not supported.")
        case {"type": "search_result", "title": str(title), "source": str(source), "content": list(passages)}:
            texts = (str(passage.get("text", "")) for passage in passages if isinstance(passage, dict))
            return {"type": "text", "text": "\n\n".join([title, source, *texts])}
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            about = (str(block[name]) for name in ("title", "context") if block.get(name))
            return {"type": "text", "text": "\n\n".join([*about, text])}
        case {"type": "image", "source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image_url", "image_url": {"url": url}}
    kind = str(block.get("type"))[:64] if isinstance(block, dict) else None
    return UnreadablePart(
        f"{where} has a block of type {kind!r} that cannot be read. Blocks are text, image (base64 or url), document "
        "(plain text), thinking, tool_use and tool_result, each with its required fields."
    )


class MessagesResponder(BlockResponder):
    def __init__(self, model: ServedModel, chat: PreparedChat, body: MessagesBody) -> None:
        super().__init__(chat)
        self._stop_sequences = stop_list(chat.asked.params)  # one of the model's own only ends its turn
        self._max_tokens = body.max_tokens
        self._shows_reasoning = body.thinking.display in (None, "summarized")
        self.reply = {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": model.reply_name(body.model),
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def ping_events(self) -> list[Json]:
        return [{"type": "ping"}]

    def _begin(self, first: RequestOutput) -> Iterator[Json]:
        message = self.reply | {"content": [], "usage": _usage(first, generated=0)}
        yield {"type": "message_start", "message": message}

    def _open(self, block: Block) -> Iterator[Json]:
        empty: Json
        if block.kind == "call":
            empty = {"type": "tool_use", "id": new_id("toolu"), "name": block.name, "input": {}}
        elif block.kind == "content":
            empty = {"type": "text", "text": ""}
        else:
            empty = {"type": "thinking", "thinking": "", "signature": ""}
        self.reply["content"].append(dict(empty))
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _extend(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind == "call":  # its input is sent whole: clients fail on a piece of JSON
            yield {"type": "ping"}
        elif block.kind == "content":
            yield _delta(block, {"type": "text_delta", "text": text})
        else:
            yield _delta(block, {"type": "thinking_delta", "thinking": self._shown(text)})

    def _close(self, block: Block, is_cut: bool) -> Iterator[Json]:
        whole = self.reply["content"][-1]
        if block.kind == "call":
            whole["input"] = arguments_object(block.text)
            text = msgspec.json.encode(whole["input"]).decode()
            yield _delta(block, {"type": "input_json_delta", "partial_json": text})
        elif block.kind == "content":
            whole["text"] = block.text
        else:
            whole["thinking"] = self._shown(block.text)
            whole["signature"] = packed_reasoning(block.text)
            yield _delta(block, {"type": "signature_delta", "signature": whole["signature"]})
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, last: RequestOutput) -> Iterator[Json]:
        ending = self._ending(last)
        self.reply |= ending
        self.reply["usage"] = _usage(last, last.num_generated_tokens)
        yield {"type": "message_delta", "delta": ending, "usage": self.reply["usage"]}
        yield {"type": "message_stop"}

    def _ending(self, last: RequestOutput) -> Json:
        output = last.outputs[0]
        if output.finish_reason == "stop" and output.stop_reason in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        if output.finish_reason == "stop":
            reason = "tool_use" if self._parser.num_calls else "end_turn"
        elif last.num_generated_tokens >= self._max_tokens:
            reason = "max_tokens"
        else:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _shown(self, reasoning: str) -> str:
        return reasoning if self._shows_reasoning else ""


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _usage(result: RequestOutput, generated: int) -> Json:
    """The three counts of input add up to the prompt's length."""
    return {
        "input_tokens": result.num_prompt_tokens - result.num_cached_tokens,
        "cache_read_input_tokens": result.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }
