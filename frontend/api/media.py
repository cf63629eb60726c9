"""The images and files in a chat. Nothing is fetched or read unless the operator has allowed it.

A user who sends what the model cannot read gets an error. An agent cannot take back what a tool has returned, and would
get that error on every later turn, so there a note takes its place.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import EngineInfo
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.api.json_text import Json
from tercet.frontend.inputs.chat.conversation import IMAGE_PARTS

FETCH_SECONDS = 10.0  # for one image, redirects included
MAX_REDIRECTS = 3


@dataclass(frozen=True)
class UnreadablePart:
    """In a message's content, a part of another API that a chat has no form for."""

    error: str


def with_media(messages: list[Json], config: ApiConfig, info: EngineInfo, decode_tools_images: bool) -> list[Json]:
    """The messages with bytes in place of URLs, and with notes. Whatever else is wrong is the engine's to say."""
    contents = {}  # copies of those that are lists of parts, by their messages' places
    for place, message in enumerate(messages):
        if isinstance(message.get("content"), list):
            contents[place] = list(message["content"])
    if not contents:
        return messages
    from_tools = _from_tools(messages)

    room = info.max_images
    for place in sorted(contents.keys() - from_tools):
        parts = contents[place]
        for index, part in enumerate(parts):
            if isinstance(part, UnreadablePart):
                raise InvalidRequestError(part.error)
            if _kind(part) in IMAGE_PARTS and room > 0:
                room -= 1
                parts[index] = _loaded(part, config)

    for place in sorted(contents.keys() & from_tools, reverse=True):  # the latest images get the room
        parts = contents[place]
        for index, part in reversed(list(enumerate(parts))):
            if _kind(part) in IMAGE_PARTS and room > 0:
                room -= 1
                parts[index] = _tools_image(part, config, info, decode_tools_images)
            else:
                parts[index] = _text_or_note(part, info)

    messages = list(messages)
    for place, parts in contents.items():
        messages[place] = messages[place] | {"content": parts}
    return messages


def has_tools_images(messages: list[Json]) -> bool:
    for place in _from_tools(messages):
        parts = messages[place].get("content")
        if isinstance(parts, list) and any(_kind(part) in IMAGE_PARTS for part in parts):
            return True
    return False


def _text_or_note(part: Any, info: EngineInfo) -> Any:
    """For a part of a tool's result, when there is no room for an image."""
    if _kind(part) in IMAGE_PARTS and info.max_images:
        return _note("An image", "the conversation has more images than this model takes")
    if _kind(part) in IMAGE_PARTS:
        return _note("An image", "this model cannot see images")
    if isinstance(part, UnreadablePart) or _kind(part) not in (None, "text", "refusal"):
        return _note("A file", "this model cannot read files of its kind")
    return part


def _from_tools(messages: list[Json]) -> set[int]:
    """The places of tools' results, and of users' messages right after them, where many agents put a tool's files."""
    places = set()
    for place, message in enumerate(messages):
        if message.get("role") == "tool" or (message.get("role") == "user" and place - 1 in places):
            places.add(place)
    return places


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _note(what: str, reason: str) -> Json:
    return {"type": "text", "text": f"[{what} was left out here: {reason}.]"}


def _tools_image(part: Json, config: ApiConfig, info: EngineInfo, decode: bool) -> Any:
    from tercet.frontend.inputs.images import load_image

    try:
        loaded = _loaded(part, config)
        if decode:
            load_image(_source(loaded), info.max_image_pixels, allow_paths=False)
    except InvalidRequestError:
        return _note("An image", "it could not be read")
    return loaded


def _source(part: Json) -> Any:
    image = part.get(part["type"], part.get("url"))
    return image.get("url") if isinstance(image, dict) else image


def _loaded(part: Json, config: ApiConfig) -> Json:
    url = _source(part)
    is_url = isinstance(url, str) and url[:6].lower().startswith(("http:", "https:", "file:"))
    if part["type"] == "image_url" and is_url:
        return {"type": "image_url", "image_url": {"url": _load(url, config)}}
    return part


def _load(url: str, config: ApiConfig) -> bytes:
    try:
        is_file = url[:5].lower() == "file:"
        data = _read_file(urlsplit(url), config) if is_file else asyncio.run(_fetch(url, config))
        if len(data) > config.max_body_bytes:
            raise ValueError(f"it has over {config.max_body_bytes:,} bytes.")
    except (OSError, ValueError, RuntimeError) as error:
        raise InvalidRequestError(f"An image URL cannot be used: {error}") from None
    return data


def _read_file(url: SplitResult, config: ApiConfig) -> bytes:
    if config.allowed_local_media_path is None:
        raise ValueError("the server reads no files without --allowed-local-media-path. Send a data URL.")
    path = Path(unquote(url.path)).resolve()
    folder = Path(config.allowed_local_media_path).resolve()
    allowed = url.netloc in ("", "localhost") and path.is_relative_to(folder)
    if not (allowed and path.is_file()):
        raise ValueError("it names no file under --allowed-local-media-path.")
    with path.open("rb") as file:
        return file.read(config.max_body_bytes + 1)


async def _fetch(url: str, config: ApiConfig) -> bytes:
    """Async because only a task can be given one deadline for everything: httpx's timeouts restart with every byte."""
    import httpx2

    hosts = {host.lower() for host in config.allowed_media_domains}
    headers = {"User-Agent": "tercet", "Accept-Encoding": "identity"}
    try:
        async with (
            asyncio.timeout(FETCH_SECONDS),
            httpx2.AsyncClient(headers=headers, timeout=None, trust_env=False) as client,
        ):
            request = client.build_request("GET", url)
            for _ in range(MAX_REDIRECTS + 1):  # follow_redirects would read a redirect's body, however large
                if hosts.isdisjoint([request.url.host, request.url.raw_host.decode()]):
                    raise ValueError(
                        f"the host {request.url.host!r} is not in --allowed-media-domains. Send a data URL."
                    )
                async with contextlib.aclosing(await client.send(request, stream=True)) as reply:
                    if reply.status_code == 200:
                        return await _read_up_to(reply.aiter_raw(), config.max_body_bytes)
                    if reply.next_request is None:
                        raise ValueError(f"its server answered {reply.status_code}.")
                    request = reply.next_request
    except TimeoutError:
        raise ValueError(f"it took over {FETCH_SECONDS:g} seconds.") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, OverflowError, ExceptionGroup) as error:
        raise ValueError(str(error) or "the connection failed.") from None
    raise ValueError(f"it redirects over {MAX_REDIRECTS} times.")


async def _read_up_to(chunks: AsyncIterator[bytes], limit: int) -> bytes:
    """Stops at the first chunk past the limit."""
    data = bytearray()
    async for chunk in chunks:
        data += chunk
        if len(data) > limit:
            break
    return bytes(data)
