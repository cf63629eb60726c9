"""Timing completions at any server that speaks OpenAI's API."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any, Self

import httpx2
import msgspec

from tercet.core.protocol.errors import EngineError, InvalidRequestError
from tercet.frontend.bench.workloads import Timing

TIMEOUT_SECONDS = 900.0  # of silence


class RemoteServer:
    """Any number of threads may share it."""

    def __init__(self, url: str, api_key: str | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise InvalidRequestError(f"{url!r} is not a URL like http://127.0.0.1:8000.")
        if api_key and not api_key.isascii():
            raise InvalidRequestError("The API key must be ASCII.")
        self.base = url.rstrip("/").removesuffix("/v1")
        # Nothing may stand between a request and the server: no proxy, no wait for a connection, no compression.
        headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        transport = httpx2.HTTPTransport(limits=limits)  # a client with its own transport takes no proxy
        self._client = httpx2.Client(headers=headers, timeout=TIMEOUT_SECONDS, transport=transport)

    def first_model(self) -> str:
        with self._reply("GET", "/v1/models") as reply:
            return str(msgspec.json.decode(reply.read())["data"][0]["id"])

    def complete(self, model: str, beams: int, prompt: list[int], max_tokens: int) -> Timing:
        body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        if beams > 1:  # not every server streams beams, or takes their width from best_of
            body |= {"use_beam_search": True, "n": beams}
        else:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        start = time.perf_counter()
        with self._reply("POST", "/v1/completions", body) as reply:
            events = (event.data for event in httpx2.EventSource(reply) if event.data not in ("", "[DONE]"))
            timing = _timed([reply.read()] if beams > 1 else events, start)
        return timing._replace(tokens=min(timing.tokens, max_tokens))  # usage counts every beam

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    @contextlib.contextmanager
    def _reply(self, method: str, path: str, body: Any = None) -> Iterator[httpx2.Response]:
        url = self.base + path
        try:
            with self._client.stream(method, url, json=body) as reply:
                if not reply.is_success:
                    said = next(reply.iter_text(500), "").strip()
                    raise EngineError(f"{url} answered {reply.status_code}: {said}")
                yield reply
        except (httpx2.SSEError, ValueError, LookupError, TypeError, AttributeError, msgspec.DecodeError) as error:
            raise EngineError(f"{url} does not answer as OpenAI's API does: {error}") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OverflowError) as error:
            raise EngineError(f"Cannot reach {self.base}: {error}") from None


def _timed(chunks: Iterable[str | bytes], start: float) -> Timing:
    arrivals = []
    usage: dict[str, Any] = {}
    for chunk in map(msgspec.json.decode, chunks):
        if "error" in chunk:
            raise EngineError(f"The server failed a request: {str(chunk['error'])[:500]}")
        if chunk.get("choices"):
            arrivals.append(time.perf_counter() - start)
        usage = chunk.get("usage") or usage
    if not arrivals or "completion_tokens" not in usage:
        raise ValueError("a reply has no choices, or no usage")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Timing(arrivals, int(usage["completion_tokens"]), int(cached))
