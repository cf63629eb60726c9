"""Images that a request names by URL. Nothing is fetched or read unless the operator has allowed it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.api.json_text import Json

FETCH_SECONDS = 10.0  # for one image, redirects included
MAX_REDIRECTS = 3


def with_images(messages: list[Json], config: ApiConfig, max_images: int) -> list[Json]:
    """The messages with bytes in place of http, https and file URLs. Whatever else is wrong is the engine's to say."""
    count = 0

    def loaded(part: Any) -> Any:
        nonlocal count
        match part:
            case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
                count += 1
                if count <= max_images and url[:6].lower().startswith(("http:", "https:", "file:")):
                    return {"type": "image_url", "image_url": {"url": _load(url, config)}}
        return part

    return [
        message | {"content": list(map(loaded, parts))}
        if isinstance(parts := message.get("content"), list)
        else message
        for message in messages
    ]


def _load(url: str, config: ApiConfig) -> bytes:
    try:
        data = _read_file(urlsplit(url), config) if url[0] in "fF" else asyncio.run(_fetch(url, config))
        if len(data) > config.max_body_bytes:
            raise ValueError(f"it has over {config.max_body_bytes:,} bytes.")
    except (OSError, ValueError, RuntimeError) as error:
        raise InvalidRequestError(f"An image URL cannot be used: {error}") from None
    return data


def _read_file(url: SplitResult, config: ApiConfig) -> bytes:
    if config.allowed_local_media_path is None:
        raise ValueError("the server reads no files without --allowed-local-media-path. Send a data URL.")
    path = Path(unquote(url.path)).resolve()
    allowed = url.netloc in ("", "localhost") and path.is_relative_to(Path(config.allowed_local_media_path).resolve())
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
