"""OpenAI's chat messages to the text and images of a prompt."""

import contextlib
import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.tokenizer import first_line

Messages = Sequence[Mapping[str, Any]]
IMAGE_PARTS = ("image_url", "image", "image_pil")


def user_message(text: str, images: Sequence[object]) -> dict[str, Any]:
    parts = [{"type": "image_url", "image_url": {"url": image}} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if images else text}


def read_messages(messages: Messages, image_token: str | None) -> tuple[list[dict[str, Any]], list[Any]]:
    """The messages as templates want them, and their images. Only a model with an `image_token` gets lists of parts."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidRequestError("messages must be a list of at least one message.")
    images: list[Any] = []
    conversation = []
    for place, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InvalidRequestError(f"messages[{place}] must be an object with a role.")
        content = "" if message.get("content") is None else message["content"]
        given = content if isinstance(content, list | tuple) else [content]
        parts = [_read_part(part, images, place) for part in given]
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
        if isinstance(calls := turn.get("tool_calls"), list):
            turn["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        conversation.append(turn)
    return conversation, images


def _read_part(part: Any, images: list[Any], place: int) -> str | None:
    """A part's text, or None for an image, which joins `images`."""
    match part:
        case str(text) | {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": kind} if kind in IMAGE_PARTS and (image := part.get(kind, part.get("url"))) is not None:
            images.append(image.get("url") if isinstance(image, Mapping) else image)
            return None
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
        raise InvalidRequestError("With continue_final_message, set add_generation_prompt to false.")
    if taken := variables.keys() & inspect.signature(tokenizer.apply_chat_template).parameters.keys():
        raise InvalidRequestError(f"chat_template_kwargs may not set {min(taken)}.")
    try:
        return str(tokenizer.apply_chat_template(conversation, tokenize=False, **options, **variables))
    except Exception as error:  # a template is a program, and may raise anything
        raise InvalidRequestError(f"The chat template refused the messages: {first_line(error)}") from None
