"""The input items of a Responses request, as a chat's messages."""

from typing import Any

import msgspec

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.fields import present
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.media import UnreadablePart
from tercet.frontend.api.openai.store import ADVICE, ResponseStore
from tercet.frontend.api.replies.tools import chat_call
from tercet.frontend.api.responder import Refusal, unpacked_reasoning


def full_name(namespace: Any, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def resolved(
    items: list[Json], previous_response_id: str | None, store: ResponseStore
) -> tuple[list[Json], list[Json]]:
    """The items of the responses before this one; and its own, with stored items in place of references."""
    size = 0

    def decoded(data: bytes) -> Json:
        nonlocal size
        size += len(data)
        if size > store.max_request_bytes:
            limit = f"{store.max_request_bytes:,} bytes, which is --max-body-bytes"
            raise Refusal(413, f"The stored items that this request names have over {limit}. Shorten it. {ADVICE}")
        return msgspec.json.decode(data, type=Json)

    def own(item: Json) -> Json:
        match present(item):
            case {"type": "item_reference", "id": str(item_id)}:
                return decoded(store.output(item_id))
            case {"id": str(item_id), **rest} if not rest:  # a reference may leave out its type
                return decoded(store.output(item_id))
        return item

    earlier = store.conversation(previous_response_id) if previous_response_id else []
    return list(map(decoded, earlier)), list(map(own, items))


def add_item(messages: list[Json], item: Json, where: str) -> None:
    """The reasoning, the text and the calls of one reply come as items in a row, and make one message."""

    def reply_without(*keys: str) -> Json:
        """The assistant's message that is being gathered, or a new one if that has these keys."""
        is_open = bool(messages) and messages[-1]["role"] == "assistant"
        if not is_open or any(map(messages[-1].get, keys)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    def add_call(call_id: str, name: str, arguments: str | Json) -> None:
        call = chat_call(call_id, full_name(item.get("namespace"), name), arguments)
        reply_without().setdefault("tool_calls", []).append(call)

    match {"type": "message"} | present(item):
        case {"type": "message", "role": "assistant", "content": content}:
            reply_without("content")["content"] = _content(content, where)
        case {"type": "message", "role": str(role), "content": content}:
            messages.append({"role": role, "content": _content(content, where)})
        case {"type": "reasoning"}:
            if text := _reasoning(item, where):
                reply_without("content", "reasoning", "tool_calls")["reasoning"] = text
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
            add_call(call_id, name, arguments)
        case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(name), "input": str(text)}:
            add_call(call_id, name, {"input": text})
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(call_id), "output": output}:
            messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(output, where)})
        case {"type": "agent_message", "content": content}:  # from one of Codex's agents to another
            messages.append({"role": "user", "content": _content(content, where)})
        case {"type": "additional_tools"}:  # they join the request's own
            pass
        case other:
            raise InvalidRequestError(
                f"{where}, of type {str(other['type'])[:64]!r}, cannot be read. Items are message, reasoning, "
                "function_call, custom_tool_call, their outputs, item_reference and additional_tools, each with its "
                "required fields."
            )


def _reasoning(item: Json, where: str) -> str:
    if not item.get("content") and (text := unpacked_reasoning(item.get("encrypted_content"))):
        return text
    parts = _content(item.get("content") or item.get("summary") or [], where)
    if isinstance(parts, str):
        return parts
    return "\n".join(part.get("text", "") for part in parts if isinstance(part, dict))


def _content(content: Any, where: str) -> str | list[Json | UnreadablePart]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        content = [content]
    return [_part(each, where) for each in content]


def _part(given: Any, where: str) -> Json | UnreadablePart:
    match given:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "encrypted_content", "encrypted_content": str(text)}:  # a call's argument, so plain text here
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": url} if url:
            return {"type": "image_url", "image_url": {"url": url}}
    return UnreadablePart(f"{where} may hold only text, and images by their image_url. No files are stored.")
