"""uvicorn, tied to an engine: each ends when the other does."""

import asyncio
import logging
import math
import signal
import socket
import time
from types import FrameType
from typing import cast

import uvicorn

from tercet.frontend.engine.handle import Engine
from tercet.frontend.http.app import build_app
from tercet.frontend.http.config import BACKLOG, ServerConfig
from tercet.frontend.http.connection import KEEP_ALIVE_SECONDS, HttpConnection

FAREWELL_SECONDS = 1.0  # for callers to read that their requests have failed


class Server(uvicorn.Server):
    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        if config.enable_log_requests:
            access = logging.getLogger("uvicorn.access")
            access.setLevel(logging.INFO)
            if not access.hasHandlers():
                access.addHandler(logging.StreamHandler())
        options = uvicorn.Config(
            build_app(engine, config),
            loop="uvloop",
            http=HttpConnection,
            ws="none",
            lifespan="off",
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            proxy_headers=False,
            server_header=False,
            log_config=None,
            access_log=config.enable_log_requests,
        )
        super().__init__(options)
        self._engine, self._drain_seconds = engine, config.shutdown_timeout
        self._deadline = math.inf

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """SIGTERM lets open requests finish. Ctrl-C does not."""
        self._deadline = min(self._deadline, time.monotonic() + self._drain_seconds * (sig == signal.SIGTERM))
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # a tick is a tenth of a second
            for connection in list(self.server_state.connections):
                cast(HttpConnection, connection).check()
        return await super().on_tick(counter) or self._engine.error is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        while not draining.done() and self._engine.error is None and time.monotonic() < self._deadline:
            await asyncio.wait([draining], timeout=0.05)
        failure = self._engine.error
        await asyncio.to_thread(self._engine.close)  # which fails the requests that are still open
        await asyncio.wait([draining], timeout=FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining
        if failure is not None:
            raise failure
