"""OpenAI's chat messages to the text and images of a prompt."""

import contextlib
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.inputs.tokenizer import first_line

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
CALL, END_CALL = "<tool_call>", "</tool_call>"
INSTRUCTIONS = (
    "You may call these functions:\n{tools}\n"
    f'To call one, write {CALL}{{{{"name": NAME, "arguments": ARGUMENTS}}}}{END_CALL}'
)


def user_message(text: str, images: Sequence[object]) -> dict[str, Any]:
    parts = [{"type": "image_url", "image_url": {"url": image}} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if images else text}


def check_messages(messages: Messages, template: str) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidRequestError("messages must be a list of at least one message.")
    for place, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InvalidRequestError(f"messages[{place}] must be an object with a role.")
        for key in message.keys() & UNSUPPORTED_MESSAGE_KEYS:
            if message[key] and not re.search(rf"""\.{key}\b|(\[|get\()['"]{key}['"]""", template):
                raise InvalidRequestError(f"messages[{place}].{key} is not supported. {UNSUPPORTED_MESSAGE_KEYS[key]}")


def with_calls_as_text(messages: Messages) -> Messages:
    """For a chat template that does not write tool calls: the calls, written into their messages' content."""
    return [
        _framed(message, "", "\n".join(map(_call_text, calls)))
        if isinstance(calls := message.get("tool_calls"), list | tuple)
        else message
        for message in messages
    ]


def with_tools_as_text(messages: Messages, tools: Sequence[Any]) -> Messages:
    """For a chat template that knows nothing of tools: the tools and the results of calls, written out."""
    written = [
        _framed({**message, "role": "user"}, "The function returned:", "") if message["role"] == "tool" else message
        for message in messages
    ]
    if tools:
        if written[0]["role"] not in ("system", "developer"):
            written.insert(0, {"role": "system"})
        written[0] = _framed(written[0], "", INSTRUCTIONS.format(tools="\n".join(map(_tool_text, tools))))
    return written


def _framed(message: Mapping[str, Any], before: str, after: str) -> Mapping[str, Any]:
    return {**message, "content": [part for part in (before, *_parts(message), after) if part]}


def _tool_text(tool: Any) -> str:
    match tool:
        case {"function": {"name": str()} as function}:
            return msgspec.json.encode(function).decode()
    raise InvalidRequestError('Each tool must be like {"type": "function", "function": {"name": ...}}.')


def _call_text(call: Any) -> str:
    match call:
        case {"function": {"name": str(name), "arguments": arguments}}:
            text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
            return f'{CALL}{{"name": {msgspec.json.encode(name).decode()}, "arguments": {text or "{}"}}}{END_CALL}'
    raise InvalidRequestError("Each of a message's tool_calls needs function.name and function.arguments.")


def _parts(message: Mapping[str, Any]) -> Sequence[Any]:
    content = message.get("content")
    if content is None:
        content = message.get("refusal") or ""
    return content if isinstance(content, list | tuple) else [content]


def read_messages(messages: Messages, image_token: str | None) -> tuple[list[dict[str, Any]], list[Any]]:
    """The messages as templates want them, and their images. Only a model with an `image_token` gets lists of parts."""
    images: list[Any] = []
    conversation = []
    for place, message in enumerate(messages):
        parts = [_read_part(part, images, place) for part in _parts(message)]
        turn = dict(message)
        if image_token is None:
            turn["content"] = "\n".join(text for text in parts if text is not None)
        else:
            # A word joiner shows as nothing, and keeps a typed image token from being read as a picture's place.
            typed = image_token[0] + "\u2060" + image_token[1:]
            turn["content"] = [
                {"type": "image"} if text is None else {"type": "text", "text": text.replace(image_token, typed)}
                for text in parts
            ]
        if isinstance(calls := turn.get("tool_calls"), list | tuple):
            turn["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        conversation.append(turn)
    return conversation, images


def _read_part(part: Any, images: list[Any], place: int) -> str | None:
    """A part's text, or None for an image, which joins `images`."""
    match part:
        case str(text) | {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": kind} if kind in IMAGE_PARTS and (image := part.get(kind, part.get("url"))) is not None:
            details = image if isinstance(image, Mapping) else {"url": image}
            if keys := UNSUPPORTED_IMAGE_KEYS & {*part, *details}:
                raise InvalidRequestError(f"An image's {min(keys)} is not supported. Resize the image itself.")
            images.append(details.get("url"))
            return None
        case {"type": str(kind)} if kind not in ("text", "refusal", *IMAGE_PARTS):
            raise InvalidRequestError(
                f"The content of messages[{place}] has a part of type {kind[:64]!r}. Only text and image_url are read."
            )
    raise InvalidRequestError(f"The content of messages[{place}] must be text, or a list of text and image_url parts.")


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's clients send a call's arguments as JSON text, and templates want the object."""
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            with contextlib.suppress(ValueError, RecursionError):
                return {**call, "function": {**function, "arguments": json.loads(arguments or "{}")}}
    return call


def render(tokenizer: Any, conversation: list[dict[str, Any]], variables: Mapping[str, Any], **options: Any) -> str:
    if options["add_generation_prompt"] and options["continue_final_message"]:
        raise InvalidRequestError("Only one of continue_final_message and add_generation_prompt may be true.")
    if taken := variables.keys() & inspect.signature(tokenizer.apply_chat_template).parameters.keys():
        raise InvalidRequestError(f"chat_template_kwargs may not set {min(taken)}.")

    def apply(turns: list[dict[str, Any]]) -> str:
        return str(tokenizer.apply_chat_template(turns, tokenize=False, **options, **variables))

    left_out = _left_out(conversation, apply)
    if any(conversation[place]["role"] == "developer" for place in left_out):  # OpenAI's newer name for system
        conversation = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in conversation]
        left_out = _left_out(conversation, apply)
    if left_out:
        raise InvalidRequestError(
            f"The chat template leaves out messages[{left_out[0]}], which has the role "
            f"{conversation[left_out[0]]['role'][:64]!r}. Put its text in a user message."
        )
    try:
        return apply(conversation)
    except Exception as error:  # a template is a program, and may raise anything
        raise InvalidRequestError(f"The chat template refused the messages: {first_line(error)}") from None


def _left_out(conversation: list[dict[str, Any]], apply: Callable[[list[dict[str, Any]]], str]) -> list[int]:
    """The messages that the template skips, as many do with a role that they do not know. A trial run shows them."""
    doubtful = [
        place
        for place, turn in enumerate(conversation)
        if turn["role"] not in ("user", "assistant") and turn["content"]
    ]
    if not doubtful:
        return []
    trial = []
    for place, turn in enumerate(conversation):
        mark = f"message-{place}-mark"
        trial.append(turn | {"content": mark if isinstance(turn["content"], str) else [{"type": "text", "text": mark}]})
    try:
        written = set(map(int, re.findall(r"message-(\d+)-mark", apply(trial), re.IGNORECASE)))
    except Exception:  # the real run will say why, if it fails too
        return []
    return [place for place in doubtful if place not in written]
