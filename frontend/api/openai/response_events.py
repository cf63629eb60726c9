"""The reply of OpenAI's Responses API, and the events that build it."""

import bisect
import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.validation import ContextLengthError
from tercet.frontend.api.fields import read
from tercet.frontend.api.json_text import Json, decode
from tercet.frontend.api.openai.errors import CONTEXT_IS_FULL
from tercet.frontend.api.openai.responses import (
    UNASKED_TOOLS,
    Callee,
    PreparedResponse,
    ResponsesBody,
    ResponseTool,
    prepare,
)
from tercet.frontend.api.openai.store import NO_STORE, ResponseStore
from tercet.frontend.api.replies.blocks import Block, BlockResponder
from tercet.frontend.api.responder import ShortStream, new_id, packed_reasoning
from tercet.frontend.api.served import ServedModel
from tercet.frontend.outputs import RequestOutput

FAILURE_CODES = {429: "rate_limit_exceeded", 400: "invalid_prompt"}


def respond(model: ServedModel, given: Any, store: ResponseStore = NO_STORE) -> "ResponsesResponder | ShortStream":
    try:
        return ResponsesResponder(model, prepare(model, given, store), given, store)
    except ContextLengthError as error:
        if not given.get("stream"):
            raise
        # Codex shortens its history only if it hears of this in the stream.
        reply = _new_reply(model, read(given, ResponsesBody), given)
        failed = reply | {"status": "failed", "error": {"code": CONTEXT_IS_FULL, "message": str(error)}}
        return ShortStream([_event("created", 0, response=reply), _event("failed", 1, response=failed)])


def _new_reply(model: ServedModel, body: ResponsesBody, given: Json) -> Json:
    tools = given.get("tools") or ()
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model.reply_name(given.get("model") or ""),
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "instructions": body.instructions,
        "tool_choice": body.tool_choice,
        "metadata": body.metadata,
        "truncation": body.truncation,
        "previous_response_id": body.previous_response_id,
        "tools": [tool for tool in tools if not tool["type"].startswith(UNASKED_TOOLS)],
        "parallel_tool_calls": given.get("parallel_tool_calls") is not False,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "text": {"format": body.text.format or {"type": "text"}},
        "store": False,
    }


def _event(kind: str, number: int, /, **fields: Any) -> Json:
    return {"type": f"response.{kind}", "sequence_number": number, **fields}


class ResponsesResponder(BlockResponder):
    def __init__(
        self,
        model: ServedModel,
        prepared: PreparedResponse,
        given: Json,
        store: ResponseStore = NO_STORE,
    ) -> None:
        super().__init__(prepared.chat)
        body = prepared.body
        self._callees = prepared.callees
        self._token_bytes = model.engine.token_bytes
        self._packs_reasoning = "reasoning.encrypted_content" in body.include
        self._numbers = itertools.count()
        self._token_ids: list[int] = []
        self._item: Json = {}
        self._is_created = False

        self._store: ResponseStore | None = None
        if body.store and store.max_bytes:
            self._store = store
            self._input_keys = store.add_input(prepared.items)

        request = prepared.chat.request
        self.reply = _new_reply(model, body, given) | {
            "temperature": request.resolved.temperature,
            "top_p": request.resolved.top_p,
            "max_output_tokens": request.params.max_tokens,
            "store": self._store is not None,
        }
        own_id = prepared.settings.request_id
        if own_id and self._store:  # it need not be unique, and a stored response's id must be
            self.reply["id"] = new_id(f"resp_{own_id.replace('/', '_')}")
        elif own_id:
            self.reply["id"] = f"resp_{own_id}"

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
        code = FAILURE_CODES.get(error["error"]["code"], "server_error")
        self.reply["status"] = "failed"
        self.reply["error"] = {"code": code, "message": error["error"]["message"]}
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
            self._item = {"id": new_id("fc"), "call_id": new_id("call")}
            self._item |= _call_fields(block.name, self._callees)
        item = self._item | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=block.index, item=item)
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
        item = self._item | {"status": "incomplete" if is_cut else "completed"}
        text = block.text
        if block.kind != "call":
            part = _part(block, text)
            item["content"] = [part]
            if block.kind == "content":
                yield self._of_item("output_text.done", block, text=text, logprobs=[])
            else:
                yield self._of_item("reasoning_text.done", block, text=text)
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
        prompt = last.num_prompt_tokens
        generated = last.num_generated_tokens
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
        form = self._chat.form
        if form.reasoning is None:
            return 0
        pieces = list(map(self._token_bytes, self._token_ids))
        text = b"".join(pieces)
        if not (form.reasoning_is_open or text.lstrip().startswith(form.reasoning.start.encode())):
            return 0
        thought, end, _ = text.partition(form.reasoning.end.encode())
        token_starts = [0, *itertools.accumulate(map(len, pieces))]
        return bisect.bisect_left(token_starts, len(thought + end))

    def _event(self, kind: str, /, **fields: Any) -> Json:
        return _event(kind, next(self._numbers), **fields)

    def _of_item(self, kind: str, block: Block, /, **fields: Any) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item["id"], output_index=block.index, **fields)


def _call_fields(name: str, callees: Mapping[str, Callee]) -> Json:
    callee = callees.get(name)
    if callee is None:  # a model may invent a function
        callee = Callee(ResponseTool("function", name), None)
    fields = {"name": callee.tool.name}
    if callee.namespace:
        fields["namespace"] = callee.namespace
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
