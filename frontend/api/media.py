"""Images that a request names by URL. Nothing is fetched or read unless the operator has allowed it."""

import contextlib
import http.client
import socket
import threading
import time
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.config import ApiConfig
from tercet.frontend.api.openai.bodies import Json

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
        data = _read_file(urlsplit(url), config) if url[0] in "fF" else _fetch(url, config)
        if len(data) > config.max_body_bytes:
            raise ValueError(f"it has over {config.max_body_bytes:,} bytes.")
    except (OSError, ValueError, RuntimeError, http.client.HTTPException) as error:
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


def _fetch(url: str, config: ApiConfig) -> bytes:
    deadline = time.monotonic() + FETCH_SECONDS
    hosts = {host.lower() for host in config.allowed_media_domains}
    for _ in range(MAX_REDIRECTS + 1):
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or parts.hostname not in hosts:
            raise ValueError(f"the host {parts.hostname!r} is not in --allowed-media-domains. Send a data URL.")
        try:
            reply, data = _get(parts, config.max_body_bytes + 1, deadline)
        finally:  # in place of whatever the cut connection raised or returned
            if time.monotonic() >= deadline:
                raise TimeoutError(f"it took over {FETCH_SECONDS:g} seconds.")
        if reply.status == 200:
            return data
        if reply.status not in (301, 302, 303, 307, 308):
            raise ValueError(f"its server answered {reply.status}.")
        url = urljoin(url, reply.getheader("Location", ""))
    raise ValueError(f"it redirects over {MAX_REDIRECTS} times.")


def _get(url: SplitResult, most: int, deadline: float) -> tuple[http.client.HTTPResponse, bytes]:
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    connection = kind(url.hostname or "", url.port or kind.default_port, timeout=deadline - time.monotonic())
    with contextlib.closing(connection):
        connection.connect()
        # A socket's own timeout starts again with every byte.
        timer = threading.Timer(deadline - time.monotonic(), _cut, [connection.sock])
        timer.start()
        try:
            target = (url.path or "/") + (f"?{url.query}" if url.query else "")
            connection.request("GET", quote(target, safe="%/?&=:@!$'()*+,;"), headers={"User-Agent": "tercet"})
            with connection.getresponse() as reply:
                return reply, reply.read(most) if reply.status == 200 else b""
        finally:
            timer.cancel()


def _cut(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
