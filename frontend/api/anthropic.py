"""Anthropic's Messages API, as a chat."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError, TercetError
from tercet.core.protocol.params import Natural
from tercet.core.protocol.validation import ContextLengthError
from tercet.frontend.api.fields import present, read, unsupported
from tercet.frontend.api.json_text import Json, decode, one_line
from tercet.frontend.api.media import Unreadable
from tercet.frontend.api.openai.bodies import MAX_MESSAGES, MAX_TOOLS, Label
from tercet.frontend.api.openai.service import OpenAI
from tercet.frontend.api.replies.blocks import Block, BlockResponder, Chat, chat_call, chat_tool, joined_fields
from tercet.frontend.api.responder import new_id, packed_reasoning, status_of, unpacked_reasoning
from tercet.frontend.outputs import RequestOutput

# Claude Code begins its system text with such a block. It differs between requests, so no prefix would be reused.
BILLING_HEADER = "x-anthropic-billing-header"
ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}
ERROR_TYPES |= {408: "timeout_error", 424: "api_error", 503: "api_error"}


class Message(Struct):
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


class Prompt(Struct, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[Json] = ""
    tools: Annotated[list[ClientTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: Thinking = msgspec.field(default_factory=Thinking)
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: Annotated[Json | None, doc("The older name of output_config.format.")] = None


class MessagesBody(Prompt, kw_only=True):
    """A chat's other fields go with these: model, stream, stop_sequences and every sampling setting."""

    max_tokens: Annotated[Natural, doc("The output also ends where the context does.")]


class NoThreads(InvalidRequestError):
    """The SDK's tool runner asks for stored state unbidden. Told this, it sends whole conversations instead."""


def error_reply(error: TercetError) -> tuple[int, Json]:
    kind = ERROR_TYPES.get(status := status_of(error), "invalid_request_error")
    details = {"details": {"error_code": "thread_unsupported_request"}} if isinstance(error, NoThreads) else {}
    message = str(error)
    if isinstance(error, ContextLengthError):  # Claude Code reads from this how much of its history must go
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum. {message}"
    return status, {"type": "error", "error": {"type": kind, "message": message, **details}}


def respond(api: OpenAI, given: Any) -> "MessagesResponder":
    body = read(given, MessagesBody)
    fields = _chat_fields(api, body, present(given)) | {"max_tokens": body.max_tokens}
    chat = api.prepare_dialect(fields, MessagesBody)
    return MessagesResponder(api.reply_name(chat.body.model), chat, body)


def count_tokens(api: OpenAI, given: Any) -> Json:
    fields = _chat_fields(api, read(given, Prompt), present(given))
    api.model(str(fields.get("model", "")))  # refuses another's name
    return {"input_tokens": len(api.chat_ids(fields))}


def _chat_fields(api: OpenAI, body: Prompt, given: Json) -> Json:
    if "thread" in given:
        raise NoThreads("thread is not supported: this server stores no messages. Send the whole conversation.")
    if needs_server := [name for name in ("container", "mcp_servers") if given.get(name)]:
        raise unsupported(needs_server[0])
    messages = [*_turns("system", body.system, "system")]
    for place, message in enumerate(body.messages):
        messages += _turns(message.role, message.content, f"messages[{place}]")
    choice, thinking, last = body.tool_choice, body.thinking, messages[-1] if messages else {}
    answer_format = body.output_config.format or body.output_format
    named = {"type": "function", "function": {"name": choice.name}}
    fields = {
        "messages": messages,
        "tools": list(map(_tool, _offered_tools(body))) or None,
        "tool_choice": named if choice.type == "tool" else choice.type,
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "response_format": answer_format and answer_format | {"strict": True},
        "reasoning_effort": body.output_config.effort,
        "enable_thinking": thinking.type != "disabled" if api.template else None,
        "thinking_token_budget": thinking.budget_tokens,
        "continue_final_message": (last.get("role") == "assistant" and not last.get("tool_calls")) or None,
    }
    return joined_fields(fields, given, MessagesBody)


def _offered_tools(body: Prompt) -> list[ClientTool]:
    """The request's tools, after the changes that its messages make."""
    known = {tool.name: tool for tool in body.tools}
    removed = set()
    for block in (block for message in body.messages for block in _blocks(message.content)):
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


def _tool(tool: ClientTool) -> Json:
    if tool.type not in (None, "custom"):
        raise InvalidRequestError(f"The tool type {str(tool.type)[:64]!r} is not supported. Give it an input_schema.")
    examples = (f"An example of its input: {one_line(example).decode()}" for example in tool.input_examples)
    description = "\n".join(filter(None, (tool.description, *examples))) or None
    return chat_tool(tool.name, description, tool.input_schema, tool.strict)


def _turns(role: str, content: str | list[Json], where: str) -> Iterator[Json]:
    """The chat's messages for one of Anthropic's: its results of calls first, and then the rest."""
    parts: list[Json | Unreadable] = []
    calls, thoughts = [], []
    for block in _blocks(content):
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                result = [_part(each, where) for each in _blocks(block.get("content") or "")]
                failed = [{"type": "text", "text": "Error:"}] if block.get("is_error") else []
                yield {"role": "tool", "tool_call_id": call_id, "content": [*failed, *result] or ""}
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
    if parts or calls or thoughts or (role == "user" and not content):  # or the reply before it would be continued
        yield {
            "role": role,
            "content": parts or "",
            "tool_calls": calls or None,
            "reasoning": "\n".join(filter(None, thoughts)) or None,
        }


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def _part(block: Any, where: str) -> Json | Unreadable:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "tool_reference", "tool_name": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "document", "citations": {"enabled": True}}:
            return Unreadable(f"{where} has a document that asks for citations, which are not supported.")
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
    return Unreadable(
        f"{where} has a block of type {kind!r} that cannot be read. Blocks are text, image (base64 or url), document "
        "(plain text), thinking, tool_use and tool_result, each with its required fields."
    )


class MessagesResponder(BlockResponder):
    def __init__(self, model: str, chat: Chat, body: MessagesBody) -> None:
        super().__init__(chat)
        self._max_tokens = body.max_tokens
        self._shows_reasoning = body.thinking.display in (None, "summarized")
        self.reply = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model, "content": []}
        self.reply |= {"stop_reason": None, "stop_sequence": None}

    def ping_events(self) -> list[Json]:
        return [{"type": "ping"}]

    def _begin(self, first: RequestOutput) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.reply | {"content": [], "usage": _usage(first, 0)}}

    def _open(self, block: Block) -> Iterator[Json]:
        empty: Json = {"type": "tool_use", "id": new_id("toolu"), "name": block.name, "input": {}}
        if block.kind == "content":
            empty = {"type": "text", "text": ""}
        elif block.kind == "reasoning":
            empty = {"type": "thinking", "thinking": "", "signature": ""}
        self.reply["content"].append(dict(empty))
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _extend(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind == "call":  # its input is sent whole, since clients fail on a piece that is not JSON
            yield {"type": "ping"}
        elif block.kind == "content":
            yield _delta(block, {"type": "text_delta", "text": text})
        else:
            yield _delta(block, {"type": "thinking_delta", "thinking": text if self._shows_reasoning else ""})

    def _close(self, block: Block, is_cut: bool) -> Iterator[Json]:
        whole = self.reply["content"][-1]
        if block.kind == "call":
            whole["input"] = _input(block.text)
            text = msgspec.json.encode(whole["input"]).decode()
            yield _delta(block, {"type": "input_json_delta", "partial_json": text})
        elif block.kind == "content":
            whole["text"] = block.text
        else:
            whole["thinking"] = block.text if self._shows_reasoning else ""
            whole["signature"] = packed_reasoning(block.text)
            yield _delta(block, {"type": "signature_delta", "signature": whole["signature"]})
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, last: RequestOutput) -> Iterator[Json]:
        output, generated = last.outputs[0], last.num_generated_tokens
        reason, sequence = "tool_use" if self._parser.num_calls else "end_turn", None
        if output.finish_reason != "stop":
            reason = "max_tokens" if generated >= self._max_tokens else "model_context_window_exceeded"
        elif isinstance(output.stop_reason, str):
            reason, sequence = "stop_sequence", output.stop_reason
        ending = {"stop_reason": reason, "stop_sequence": sequence}
        self.reply |= ending | {"usage": _usage(last, generated)}
        yield {"type": "message_delta", "delta": ending, "usage": self.reply["usage"]}
        yield {"type": "message_stop"}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _input(arguments: str) -> Json:
    """An input must be an object. Arguments that are cut off or broken must not pass for complete ones."""
    with contextlib.suppress(InvalidRequestError):
        if isinstance(value := decode(arguments.encode()), dict):
            return value
    return {"INVALID_JSON": arguments}


def _usage(result: RequestOutput, generated: int) -> Json:
    """The three counts of input add up to the prompt's length."""
    return {
        "input_tokens": result.num_prompt_tokens - result.num_cached_tokens,
        "cache_read_input_tokens": result.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }
