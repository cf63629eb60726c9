"""uvicorn, tied to its models. They end when it does, and it ends if its only model does."""

import asyncio
import contextlib
import logging
import math
import signal
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from types import FrameType
from typing import TYPE_CHECKING, cast

import uvicorn

from tercet.frontend.http.app import build_app
from tercet.frontend.http.connection import KEEP_ALIVE_SECONDS, HttpConnection
from tercet.frontend.http.gate import Gate
from tercet.frontend.http.handover import POLL_SECONDS, Handover
from tercet.frontend.http.metrics import ServerMetrics
from tercet.frontend.http.models.table import ModelTable
from tercet.frontend.http.server_config import BACKLOG, ServerConfig

if TYPE_CHECKING:
    from tercet.frontend.http.tracing import RequestTracer

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
FAREWELL_SECONDS = 1.0  # for callers to read that their requests have failed
LINGER_SECONDS = 2.0  # after a successor has the port: for callers to send a last request, whose reply sends them on


class Server(uvicorn.Server):
    """It may run before it has its models, and then answers only probes."""

    def __init__(self, models: ModelTable | None, config: ServerConfig) -> None:
        self._config = config
        self._metrics = ServerMetrics(config.metrics_prefix.removesuffix(":"))
        self._tracer = _tracer(config)
        self._gate = Gate(config, self._metrics, self._tracer)
        options = uvicorn.Config(
            self._gate,
            loop="uvloop",
            http=HttpConnection,
            ws="none",
            lifespan="off",
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            proxy_headers=False,
            server_header=False,
            log_config=None,
            log_level=config.uvicorn_log_level,
            access_log=False,
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
            ssl_ca_certs=config.ssl_ca_certs,
            ssl_cert_reqs=config.ssl_cert_reqs,
        )
        _check_tls(config)
        try:
            options.load()
        except ssl.SSLError as error:
            raise ValueError(
                f"The ssl files must be in PEM form, and the key must be the certificate's: {error}"
            ) from None
        super().__init__(options)
        self._models: ModelTable | None = None
        self._deadline = math.inf
        self._hold = Handover([], config.host)
        self._linger_until: float | None = None
        if models is not None:
            self.attach(models)

    def attach(self, models: ModelTable) -> None:
        self._models = models
        self._metrics.begin(entry.name for entry in models)
        self._gate.open(models, build_app(models, self._metrics, self._config))

    @contextlib.contextmanager
    def running(self, hold: Handover) -> Iterator[Callable[[Callable[[], None]], None]]:
        """Serve on another thread, so that this one can load the engine and be interrupted as it does.

        Gives the function that then takes over the signals, calls back, and waits for the server's end.
        """

        def wait(announce: Callable[[], None]) -> None:
            with self.capture_signals():
                announce()
                while not futures.wait([serving], timeout=TICK_SECONDS).done:
                    pass

        self._hold = hold
        with futures.ThreadPoolExecutor(1, "http") as thread:
            serving = thread.submit(self.run, hold.listeners)
            try:
                yield wait
            finally:
                self._deadline = 0
        serving.result()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """SIGTERM lets open requests finish. Ctrl-C does not."""
        patience = self._config.shutdown_timeout if sig == signal.SIGTERM else 0
        self._deadline = min(self._deadline, time.monotonic() + patience)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        while not self._hold.may_accept:
            if self._deadline < math.inf:
                sockets = []  # they are still the old server's
                break
            await asyncio.sleep(POLL_SECONDS)
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        """The port stays open while requests drain, so that probes are answered."""
        if counter % 10 == 0:  # a tick is a tenth of a second
            for connection in list(self.server_state.connections):
                cast(HttpConnection, connection).check()
        return await super().on_tick(counter) or self._has_drained() or self._failure is not None

    def _has_drained(self) -> bool:
        gate, hold, now = self._gate, self._hold, time.monotonic()
        hold.is_stopping = self._deadline < math.inf
        if hold.is_replaced and self._linger_until is None:
            log.info("A new server has taken the port. Requests that are still open here: %d.", gate.num_open)
            for listening in self.servers:
                listening.close()
            gate.send_callers_on()
            self._linger_until = now + LINGER_SECONDS
            self._deadline = min(self._deadline, self._linger_until + self._config.shutdown_timeout)
        if self._linger_until is not None:
            return now > self._deadline or (now > self._linger_until and not gate.num_open)
        if hold.is_stopping and not gate.is_closed and not hold.has_successor:
            gate.close()
            if gate.num_open and self._models is not None:
                log.info("Stopping. Requests that are still open: %d.", gate.num_open)
        return gate.is_closed and (not gate.num_open or now > self._deadline)

    @property
    def _failure(self) -> Exception | None:
        return None if self._models is None else self._models.failure

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._gate.close()
        draining = asyncio.create_task(super().shutdown(sockets))
        while not draining.done() and self._failure is None and time.monotonic() < self._deadline:
            await asyncio.wait([draining], timeout=0.05)
        failure = self._failure
        if self._models is not None:
            await asyncio.to_thread(self._models.close)  # which fails the requests that are still open
        await asyncio.wait([draining], timeout=FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining
        if self._tracer is not None:
            await asyncio.to_thread(self._tracer.close)
        if failure is not None:
            raise failure


def _tracer(config: ServerConfig) -> "RequestTracer | None":
    if not config.otlp_traces_endpoint:  # a deployment's template may leave it empty
        return None
    try:
        from tercet.frontend.http.tracing import RequestTracer

        return RequestTracer(config.otlp_traces_endpoint.strip())
    except ImportError as error:
        raise ValueError(
            f"otlp_traces_endpoint needs OpenTelemetry. Install it with `pip install 'tercet[otel]'`. ({error})"
        ) from None


def _check_tls(config: ServerConfig) -> None:
    for path in filter(None, (config.ssl_certfile, config.ssl_keyfile, config.ssl_ca_certs)):
        open(path).close()  # the library's error would not name the file
    if not config.ssl_certfile and (config.ssl_keyfile or config.ssl_ca_certs or config.ssl_cert_reqs):
        raise ValueError("The other ssl options need --ssl-certfile.")
    if config.ssl_cert_reqs and not config.ssl_ca_certs:
        raise ValueError("--ssl-cert-reqs needs --ssl-ca-certs, to check callers' certificates against.")
    if config.ssl_ca_certs and not config.ssl_cert_reqs:
        raise ValueError("--ssl-ca-certs checks nobody without --ssl-cert-reqs. Set that to 2 to demand certificates.")
