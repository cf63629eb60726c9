"""OpenAI's Responses API without its stored state, as a chat."""

import bisect
import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.fields import present, read, unsupported
from tercet.frontend.api.json_text import Json, decode
from tercet.frontend.api.openai.bodies import MAX_MESSAGES, MAX_TOOLS, Label
from tercet.frontend.api.openai.service import OpenAI
from tercet.frontend.api.replies.blocks import Block, BlockResponder, Chat, chat_call, chat_tool, joined_fields
from tercet.frontend.api.responder import new_id
from tercet.frontend.outputs import RequestOutput

NOT_STORED = "This server stores no responses. Send the whole conversation in input, and leave store false."
STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt", "background", "store", "context_management")
STATEFUL_PATHS = ("/v1/responses/", "/v1/conversations")
CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ResponseTool(Struct):
    type: Annotated[str, doc("function, custom or namespace. web_search is taken, but not offered to the model.")]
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
    verbosity: Literal["medium"] | None = None


class ResponsesBody(Struct, kw_only=True):
    """A chat's other fields go with these: model, stream, max_output_tokens and every sampling setting."""

    input: str | Annotated[list[Json], Meta(max_length=MAX_MESSAGES)]
    instructions: str | None = None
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


def respond(api: OpenAI, given: Any) -> "ResponsesResponder":
    return ResponsesResponder(api, prepare(api, given), given)


def prepare(api: OpenAI, given: Any) -> Chat:
    if stateful := [name for name in STATEFUL_FIELDS if present(given).get(name)]:
        raise InvalidRequestError(f"{stateful[0]} is not supported. {NOT_STORED}")
    body = read(given, ResponsesBody)
    if "message.output_text.logprobs" in body.include or given.get("top_logprobs"):
        raise InvalidRequestError("A response has no logprobs here. Ask /v1/chat/completions for them.")
    if "messages" in given:
        raise unsupported("messages")
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for place, item in enumerate(items):
        _add_item(messages, item, f"input[{place}]")
    if not messages:
        raise InvalidRequestError("input must hold at least one message.")
    effort, callees = body.reasoning.effort, list(_callees(body.tools))
    fields = {
        "messages": messages,
        "tools": [_function(name, callee.tool) for name, callee in callees] or None,
        "tool_choice": _choice(body.tool_choice),
        "response_format": body.text.format,
        "reasoning_effort": None if effort == "none" else effort,
        "enable_thinking": None if effort is None else effort != "none",
    }
    return api.prepare_chat(joined_fields(fields, present(given), ResponsesBody), separate_reasoning=True)


def _callees(tools: list[ResponseTool], namespace: str | None = None) -> Iterator[tuple[str, Callee]]:
    for tool in tools:
        if tool.type in ("function", "custom") and tool.name:
            yield _full_name(namespace, tool.name), Callee(tool, namespace)
        elif tool.type == "namespace" and tool.name and namespace is None:
            yield from _callees(tool.tools, tool.name)
        elif not tool.type.startswith("web_search"):  # Codex sends it unasked
            raise InvalidRequestError(
                f"A tool of type {tool.type[:64]!r} is not supported. Tools are of type function, custom or "
                "namespace, with the name beside the type."
            )


def _full_name(namespace: Any, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _function(name: str, tool: ResponseTool) -> Json:
    """A custom tool takes free text, so the model sees a function of one string."""
    if tool.type == "function":
        return chat_tool(name, tool.description, tool.parameters, tool.strict)
    grammar = (tool.format or {}).get("definition")
    described = (tool.description or "") + (f"\nThe input follows this grammar:\n{grammar}" if grammar else "")
    return chat_tool(name, described, CUSTOM_PARAMETERS, None)


def _choice(choice: Any) -> Any:
    match choice:
        case {"type": "function" | "custom", "name": str(name)}:
            return {"type": "function", "name": _full_name(choice.get("namespace"), name)}
        case {"type": "allowed_tools", "tools": list(tools)}:
            return choice | {"tools": list(map(_choice, tools))}
    return choice


def _add_item(messages: list[Json], item: Json, where: str) -> None:
    """The reasoning, the text and the calls of one reply come as items in a row, and make one message."""

    def reply_without(*keys: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, keys)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    def add_call(call_id: str, name: str, arguments: str | Json) -> None:
        call = chat_call(call_id, _full_name(item.get("namespace"), name), arguments)
        reply_without().setdefault("tool_calls", []).append(call)

    match {"type": "message"} | present(item):
        case {"type": "message", "role": "assistant", "content": content}:
            reply_without("content")["content"] = _content(content, where)
        case {"type": "message", "role": str(role), "content": content}:
            messages.append({"role": role, "content": _content(content, where)})
        case {"type": "reasoning"}:
            if parts := _content(item.get("content") or item.get("summary") or [], where):
                text = parts if isinstance(parts, str) else "\n".join(part.get("text", "") for part in parts)
                reply_without("content", "reasoning", "tool_calls")["reasoning"] = text
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
            add_call(call_id, name, arguments)
        case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(name), "input": str(text)}:
            add_call(call_id, name, {"input": text})
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(call_id), "output": output}:
            messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(output, where)})
        case {"type": "item_reference"} | {"type": "message", "id": _} if "role" not in item:
            raise InvalidRequestError(f"{where} refers to an earlier item by its id. {NOT_STORED}")
        case other:
            raise InvalidRequestError(
                f"{where}, of type {str(other['type'])[:64]!r}, cannot be read. Items are message, reasoning, "
                "function_call, custom_tool_call and their outputs, each with its required fields."
            )


def _content(content: Any, where: str) -> str | list[Json]:
    def part(given: Any) -> Json:
        match given:
            case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
                return {"type": "text", "text": text}
            case {"type": "refusal", "refusal": str(text)}:
                return {"type": "text", "text": text}
            case {"type": "input_image", "image_url": url} if url:
                return {"type": "image_url", "image_url": {"url": url}}
        raise InvalidRequestError(f"{where} may hold only text, and images by their image_url. No files are stored.")

    return content if isinstance(content, str) else list(map(part, content if isinstance(content, list) else [content]))


class ResponsesResponder(BlockResponder):
    def __init__(self, api: OpenAI, chat: Chat, given: Json) -> None:
        super().__init__(chat)
        body = read({**given, "input": ""}, ResponsesBody)
        self._token_bytes = api.engine.token_bytes
        self._callees = dict(_callees(body.tools))
        self._numbers = itertools.count()
        self._token_ids: list[int] = []
        self._item: Json = {}
        self.reply = {
            "id": f"resp_{chat.body.request_id}" if chat.body.request_id else new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": api.reply_name(chat.body.model),
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **{name: getattr(body, name) for name in ("instructions", "tool_choice", "metadata", "truncation")},
            **{name: getattr(chat.request.resolved, name) for name in ("temperature", "top_p")},
            "tools": [tool for tool in given.get("tools") or () if not tool["type"].startswith("web_search")],
            "parallel_tool_calls": chat.body.parallel_tool_calls,
            "max_output_tokens": chat.request.params.max_tokens,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "text": {"format": body.text.format or {"type": "text"}},
            "store": False,
        }

    def events(self, place: int, delta: RequestOutput) -> list[Json]:
        self._token_ids += delta.outputs[0].token_ids
        return super().events(place, delta)

    def failure_events(self, error: Any) -> list[Json]:
        opening = [] if self._begun else list(self._begin(None))
        code = {429: "rate_limit_exceeded", 400: "invalid_prompt"}.get(error["error"]["code"], "server_error")
        self.reply |= {"status": "failed", "error": {"code": code, "message": error["error"]["message"]}}
        return [*opening, self._event("failed", response=self.reply)]

    def _begin(self, first: RequestOutput | None) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self.reply | {"output": []})

    def _open(self, block: Block) -> Iterator[Json]:
        if block.kind == "content":
            self._item = {"id": new_id("msg"), "type": "message", "role": "assistant", "content": []}
        elif block.kind == "reasoning":
            self._item = {"id": new_id("rs"), "type": "reasoning", "summary": [], "content": []}
        else:
            self._item = {"id": new_id("fc"), "call_id": new_id("call"), **_call_fields(block.name, self._callees)}
        yield self._event("output_item.added", output_index=block.index, item=self._item | {"status": "in_progress"})
        if block.kind != "call":
            yield self._of_item("content_part.added", block, part=_part(block, ""))

    def _extend(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind == "content":
            yield self._of_item("output_text.delta", block, delta=text, logprobs=[])
        elif block.kind == "reasoning":
            yield self._of_item("reasoning_text.delta", block, delta=text)
        elif "arguments" in self._item:
            yield self._of_item("function_call_arguments.delta", block, delta=text)

    def _close(self, block: Block, is_cut: bool) -> Iterator[Json]:
        item, text = self._item | {"status": "incomplete" if is_cut else "completed"}, block.text
        if block.kind != "call":
            part = _part(block, text)
            item["content"] = [part]
            logprobs: Json = {"logprobs": []} if block.kind == "content" else {}
            yield self._of_item(f"{part['type']}.done", block, text=text, **logprobs)
            yield self._of_item("content_part.done", block, part=part)
        elif "arguments" in item:
            item["arguments"] = text
            yield self._of_item("function_call_arguments.done", block, name=item["name"], arguments=text)
        else:
            item["input"] = _custom_input(text)
            yield self._of_item("custom_tool_call_input.delta", block, delta=item["input"])
            yield self._of_item("custom_tool_call_input.done", block, input=item["input"])
        self.reply["output"].append(item)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _end(self, last: RequestOutput) -> Iterator[Json]:
        prompt, generated = last.num_prompt_tokens, last.num_generated_tokens
        self.reply["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": last.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": self._count_reasoning_tokens()},
            "total_tokens": prompt + generated,
        }
        if last.outputs[0].finish_reason == "stop":
            self.reply |= {"status": "completed", "completed_at": int(time.time())}
        else:
            self.reply |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        yield self._event(self.reply["status"], response=self.reply)

    def _count_reasoning_tokens(self) -> int:
        """Those up to the end of the reasoning, with its tags."""
        if (reasoning := self._chat.form.reasoning) is None:
            return 0
        text = b"".join(pieces := list(map(self._token_bytes, self._token_ids)))
        if not (self._chat.form.reasoning_is_open or text.lstrip().startswith(reasoning.start.encode())):
            return 0
        thought, end, _ = text.partition(reasoning.end.encode())
        return bisect.bisect_left([0, *itertools.accumulate(map(len, pieces))], len(thought + end))

    def _event(self, kind: str, /, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _of_item(self, kind: str, block: Block, /, **fields: Any) -> Json:
        place = {} if block.kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=self._item["id"], output_index=block.index, **place, **fields)


def _call_fields(name: str, callees: Mapping[str, Callee]) -> Json:
    callee = callees.get(name) or Callee(ResponseTool("function", name), None)  # a model may invent a function
    fields = {"name": callee.tool.name} | ({"namespace": callee.namespace} if callee.namespace else {})
    if callee.tool.type == "custom":
        return fields | {"type": "custom_tool_call", "input": ""}
    return fields | {"type": "function_call", "arguments": ""}


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    with contextlib.suppress(InvalidRequestError):
        match decode(arguments.encode()):
            case {"input": str(text)}:
                return text
    return arguments
