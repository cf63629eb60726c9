"""OpenAI's Responses API, as a chat."""

import bisect
import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.validation import ContextLengthError
from tercet.frontend.api.fields import present, read, unsupported
from tercet.frontend.api.json_text import Json, decode
from tercet.frontend.api.openai.bodies import MAX_MESSAGES, MAX_TOOLS, Label
from tercet.frontend.api.openai.items import add_item, full_name, resolved
from tercet.frontend.api.openai.service import CONTEXT_IS_FULL, OpenAI
from tercet.frontend.api.openai.store import ResponseStore
from tercet.frontend.api.replies.blocks import Block, BlockResponder, Chat, chat_tool, joined_fields
from tercet.frontend.api.responder import ShortStream, new_id, packed_reasoning
from tercet.frontend.outputs import RequestOutput

NOT_STORED = "This server stores only recent responses. Use previous_response_id, or send the whole conversation."
STATEFUL_FIELDS = ("conversation", "prompt", "background", "context_management")
STATEFUL_PATHS = ("/v1/responses/", "/v1/conversations")
UNASKED_TOOLS = ("web_search", "image_generation", "tool_search")  # OpenAI's own, which Codex adds to any request
NO_STORE = ResponseStore(0, 0)
CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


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
    """A chat's other fields go with these: model, stream, max_output_tokens and every sampling setting."""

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


class Prepared(NamedTuple):
    body: ResponsesBody
    chat: Chat
    items: list[Json]  # the whole conversation
    callees: dict[str, Callee]


def respond(api: OpenAI, given: Any, store: ResponseStore) -> "ResponsesResponder | ShortStream":
    try:
        return ResponsesResponder(api, prepare(api, given, store), given, store)
    except ContextLengthError as error:
        if not given.get("stream"):
            raise
        # Codex shortens its history only if it hears of this in the stream.
        reply = _new_reply(read(given, ResponsesBody), given, api.reply_name(given.get("model") or ""))
        failed = reply | {"status": "failed", "error": {"code": CONTEXT_IS_FULL, "message": str(error)}}
        return ShortStream([_event("created", 0, response=reply), _event("failed", 1, response=failed)])


def prepare(api: OpenAI, given: Any, store: ResponseStore = NO_STORE) -> Prepared:
    if stateful := [name for name in STATEFUL_FIELDS if present(given).get(name)]:
        raise InvalidRequestError(f"{stateful[0]} is not supported. {NOT_STORED}")
    body = read(given, ResponsesBody)
    if "message.output_text.logprobs" in body.include or given.get("top_logprobs"):
        raise InvalidRequestError("A response has no logprobs here. Ask /v1/chat/completions for them.")
    if "messages" in given:
        raise unsupported("messages")
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    earlier, items = resolved(items, body.previous_response_id, store)
    if not (earlier or items or (body.instructions and "input" in given)):
        raise InvalidRequestError("input must hold at least one message.")
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    callees = list(_callees(body.tools))
    for place, item in enumerate(earlier + items, -len(earlier)):
        where = f"input[{place}]" if place >= 0 else "An earlier response's item"
        add_item(messages, item, where)
        if item.get("type") == "additional_tools":
            added = dict(_callees(read(item, AdditionalTools, f"{where}.").tools))
            callees = [entry for entry in callees if entry[0] not in added] + list(added.items())
            if len(callees) > MAX_TOOLS:
                raise InvalidRequestError(f"With those of {where}, the request has over {MAX_TOOLS} tools.")
    fields = {
        "messages": messages,
        "tools": [_function(name, callee.tool) for name, callee in callees] or None,
        "tool_choice": _choice(body.tool_choice),
        "response_format": body.text.format,
        "reasoning_effort": body.reasoning.effort,
    }
    chat = api.prepare_dialect(joined_fields(fields, present(given), ResponsesBody), ResponsesBody)
    return Prepared(body, chat, earlier + items, dict(callees))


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
            return {"type": "function", "name": full_name(choice.get("namespace"), name)}
        case {"type": "allowed_tools", "tools": list(tools)}:
            return choice | {"tools": list(map(_choice, tools))}
    return choice


def _new_reply(body: ResponsesBody, given: Json, model: str) -> Json:
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        **dict.fromkeys(("error", "incomplete_details", "usage")),
        **{name: getattr(body, name) for name in ("instructions", "tool_choice", "metadata", "truncation")},
        "previous_response_id": body.previous_response_id,
        "tools": [tool for tool in given.get("tools") or () if not tool["type"].startswith(UNASKED_TOOLS)],
        "parallel_tool_calls": given.get("parallel_tool_calls") is not False,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "text": {"format": body.text.format or {"type": "text"}},
        "store": False,
    }


def _event(kind: str, number: int, /, **fields: Any) -> Json:
    return {"type": f"response.{kind}", "sequence_number": number, **fields}


class ResponsesResponder(BlockResponder):
    def __init__(self, api: OpenAI, prepared: Prepared, given: Json, store: ResponseStore = NO_STORE) -> None:
        body, chat, items, self._callees = prepared
        super().__init__(chat)
        self._token_bytes = api.engine.token_bytes
        self._packs_reasoning = "reasoning.encrypted_content" in body.include
        self._numbers = itertools.count()
        self._token_ids: list[int] = []
        self._item: Json = {}
        self._is_created = False
        self._store = store if body.store and store.max_bytes else None
        self._input_keys = self._store.add_input(items) if self._store else []
        self.reply = _new_reply(body, given, api.reply_name(chat.body.model))
        self.reply |= {name: getattr(chat.request.resolved, name) for name in ("temperature", "top_p")}
        self.reply |= {"max_output_tokens": chat.request.params.max_tokens, "store": self._store is not None}
        if own_id := chat.body.request_id:  # it need not be unique, and a stored response's id must be
            self.reply["id"] = new_id(f"resp_{own_id.replace('/', '_')}") if self._store else f"resp_{own_id}"

    def ping_events(self) -> list[Json]:
        """Codex's timeout counts only events, and not comments."""
        if self.reply["status"] != "in_progress":
            return []
        return list(self._begin(None)) or [self._progress("in_progress")]

    def events(self, delta: RequestOutput) -> list[Json]:
        self._token_ids += delta.outputs[0].token_ids
        return super().events(delta)

    def failure_events(self, error: Any) -> list[Json]:
        opening = list(self._begin(None))
        code = {429: "rate_limit_exceeded", 400: "invalid_prompt"}.get(error["error"]["code"], "server_error")
        self.reply |= {"status": "failed", "error": {"code": code, "message": error["error"]["message"]}}
        return [*opening, self._event("failed", response=self.reply)]

    def _begin(self, first: RequestOutput | None) -> Iterator[Json]:
        if not self._is_created:
            self._is_created = True
            yield self._progress("created")
            yield self._progress("in_progress")

    def _progress(self, kind: str) -> Json:
        return self._event(kind, response=self.reply | {"output": list(self.reply["output"])})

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
        if block.kind == "reasoning" and self._packs_reasoning:
            item["encrypted_content"] = packed_reasoning(text)
        self.reply["output"].append(item)
        if self._store:
            self._store.add_output(item)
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
        if self._store:
            self._store.add_response(self.reply, self._input_keys)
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
        return _event(kind, next(self._numbers), **fields)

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
