"""Reading and checking OpenAI's chat messages."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from tercet.core.protocol.errors import InvalidRequestError

Messages = Sequence[Mapping[str, Any]]
IMAGE_PARTS = ("image_url", "image", "image_pil")
# Keys that other servers act on. Here a message's would vanish in a template that does not read it.
UNSUPPORTED_MESSAGE_KEYS = {
    **dict.fromkeys(["images", "image", "image_url"], "Give images as image_url parts of the content."),
    **dict.fromkeys(["audio", "videos", "attachments", "files"], "Only text and images are read."),
    **dict.fromkeys(["prefix", "partial"], "Set continue_final_message instead."),
    "function_call": "Give it in tool_calls.",
    "tools": "Give tools beside the messages.",
}
UNSUPPORTED_IMAGE_KEYS = {"min_pixels", "max_pixels", "resized_width", "resized_height", "max_dynamic_patch"}
# Each is what some client sends and some template reads.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class ImagePart(Struct):
    source: Any


class ToolCall(Struct):
    name: str
    arguments: Any  # an object, unless the model wrote something else
    arguments_text: str  # as the caller sent them, if it sent text
    given: Mapping[str, Any]  # the whole call, with its id and type if it has them


class Turn(Struct):
    """One message."""

    role: str
    parts: list[str | ImagePart]
    calls: list[ToolCall] = []
    fields: dict[str, Any] = {}  # all its others, such as name and tool_call_id

    @property
    def has_content(self) -> bool:
        return any(isinstance(part, ImagePart) or part.strip() for part in self.parts)


def user_message(text: str, images: Sequence[object]) -> dict[str, Any]:
    parts = [{"type": "image_url", "image_url": {"url": image}} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if images else text}


def read_turns(messages: Messages, template: str) -> list[Turn]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidRequestError("messages must be a list of at least one message.")
    return _with_results_in_order([_read_turn(message, place, template) for place, message in enumerate(messages)])


def _read_turn(message: Any, place: int, template: str) -> Turn:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequestError(f"messages[{place}] must be an object with a role.")
    for key in message.keys() & UNSUPPORTED_MESSAGE_KEYS:
        if message[key] and not re.search(rf"""\.{key}\b|(\[|get\()['"]{key}['"]""", template):
            raise InvalidRequestError(f"messages[{place}].{key} is not supported. {UNSUPPORTED_MESSAGE_KEYS[key]}")
    fields = dict(message)
    role, content, calls = fields.pop("role"), fields.pop("content", None), fields.pop("tool_calls", None) or ()
    if content is None:
        content = fields.get("refusal") or ""
    if not isinstance(calls, list | tuple):
        raise InvalidRequestError(f"messages[{place}].tool_calls must be a list.")
    if not isinstance(fields.get("tool_call_id"), str | int | None):
        raise InvalidRequestError(f"messages[{place}].tool_call_id must be a string.")
    if reasoning := next(filter(None, map(fields.get, REASONING_KEYS)), None):
        fields |= dict.fromkeys(REASONING_KEYS, reasoning)
    parts = [_read_part(part, place) for part in (content if isinstance(content, list | tuple) else [content])]
    return Turn(role, parts, [_read_call(call, place) for call in calls], fields)


def _read_part(part: Any, place: int) -> str | ImagePart:
    match part:
        case str(text) | {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": kind} if kind in IMAGE_PARTS and (image := part.get(kind, part.get("url"))) is not None:
            details = image if isinstance(image, Mapping) else {"url": image}
            if keys := UNSUPPORTED_IMAGE_KEYS & {*part, *details}:
                raise InvalidRequestError(f"An image's {min(keys)} is not supported. Resize the image itself.")
            return ImagePart(details.get("url"))
        case {"type": str(kind)} if kind not in ("text", "refusal", *IMAGE_PARTS):
            raise InvalidRequestError(
                f"The content of messages[{place}] has a part of type {kind[:64]!r}. Only text and image_url are read."
            )
    raise InvalidRequestError(f"The content of messages[{place}] must be text, or a list of text and image_url parts.")


def _read_call(call: Any, place: int) -> ToolCall:
    match call:
        case {"function": {"name": str(name)} as function} if isinstance(call.get("id"), str | int | None):
            pass
        case {"name": str(name)} if isinstance(call.get("id"), str | int | None):  # as some templates take it
            function, call = call, {key: call[key] for key in ("id", "type") if key in call}
        case _:
            raise InvalidRequestError(f"Each of messages[{place}].tool_calls needs function.name, and a string as id.")
    arguments = function.get("arguments") or {}
    if not isinstance(text := arguments, str):
        return ToolCall(name, arguments, json.dumps(arguments, ensure_ascii=False, default=str), call)
    with contextlib.suppress(ValueError, RecursionError):
        arguments = json.loads(text)
    return ToolCall(name, arguments, text, call)


def _with_results_in_order(turns: list[Turn]) -> list[Turn]:
    """Tools finish in any order. Most templates write no ids, so only its place tells which call a result is for."""
    for start, turn in enumerate(turns, 1):
        if len(turn.calls) > 1:
            end = next((place for place in range(start, len(turns)) if turns[place].role != "tool"), len(turns))
            places = {call.given.get("id"): place for place, call in enumerate(turn.calls)}
            results = turns[start:end]
            are_distinct = len(places) == len(turn.calls)
            if are_distinct and all(result.fields.get("tool_call_id") in places for result in results):
                turns[start:end] = sorted(results, key=lambda result: places[result.fields.get("tool_call_id")])
    return turns
