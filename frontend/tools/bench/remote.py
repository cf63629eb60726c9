"""Timing completions at any server that speaks OpenAI's API.

This uses aiohttp because a reader's own time is measured too: httpx takes several times as long for each token.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec

from tercet.core.protocol.errors import EngineError, InvalidRequestError
from tercet.frontend.tools.bench.workloads import Requests, Timing, Workload

TIMEOUT = aiohttp.ClientTimeout(sock_connect=900, sock_read=900)  # seconds of silence


class RemoteServer:
    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        """Without a `model`, the first that the server lists is used."""
        if not url.startswith(("http://", "https://")):
            raise InvalidRequestError(f"{url!r} is not a URL like http://127.0.0.1:8000.")
        self.base = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
        self.model = model or asyncio.run(self._first_model())

    def run(self, workload: Workload, requests: Requests) -> list[Timing]:
        timings: list[Timing] = []
        unsent = iter(requests)

        async def client(session: aiohttp.ClientSession) -> None:
            for prompt, max_tokens in unsent:
                timings.append(await self._complete(session, prompt, max_tokens, workload.beams))

        async def clients() -> None:
            async with self._session() as session, asyncio.TaskGroup() as tasks:
                for _ in range(min(workload.max_concurrency, len(requests))):
                    tasks.create_task(client(session))

        try:
            asyncio.run(clients())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return timings

    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=self._headers, timeout=TIMEOUT)

    async def _first_model(self) -> str:
        async with self._session() as session, self._reply(session, "GET", "/v1/models") as reply:
            return str(msgspec.json.decode(await reply.read())["data"][0]["id"])

    async def _complete(self, session: aiohttp.ClientSession, prompt: list[int], max_tokens: int, beams: int) -> Timing:
        body = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        if beams > 1:  # not every server streams beams, or takes their width from best_of
            body |= {"use_beam_search": True, "n": beams}
        else:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        start, arrivals, usage = time.perf_counter(), [], dict[str, Any]()
        async with self._reply(session, "POST", "/v1/completions", body) as reply:
            async for chunk in _chunks(reply, streamed=beams == 1):
                if "error" in chunk:
                    raise EngineError(f"The server failed a request: {str(chunk['error'])[:500]}")
                if chunk.get("choices"):
                    arrivals.append(time.perf_counter() - start)
                usage = chunk.get("usage") or usage
            if not arrivals or "completion_tokens" not in usage:
                raise ValueError("a reply has no choices, or no usage")
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            tokens = min(int(usage["completion_tokens"]), max_tokens)  # usage counts every beam
            return Timing(arrivals, tokens, int(cached))

    @contextlib.asynccontextmanager
    async def _reply(
        self, session: aiohttp.ClientSession, method: str, path: str, body: Any = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.base + path
        try:
            async with session.request(method, url, json=body) as reply:
                if not reply.ok:
                    said = (await reply.content.read(500)).decode(errors="replace").strip()
                    raise EngineError(f"{url} answered {reply.status}: {said}")
                yield reply
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise EngineError(f"Cannot reach {self.base}: {' '.join(str(error).split())}") from None
        except (ValueError, LookupError, TypeError, AttributeError, msgspec.DecodeError) as error:
            raise EngineError(f"{url} does not answer as OpenAI's API does: {error}") from None


async def _chunks(reply: aiohttp.ClientResponse, streamed: bool) -> AsyncIterator[dict[str, Any]]:
    if not streamed:
        yield msgspec.json.decode(await reply.read())
    async for line in reply.content:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            yield msgspec.json.decode(data)
