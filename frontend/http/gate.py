"""What every request passes first. It answers probes with or without an engine, and gives each request its id."""

import asyncio
import re
import time
import uuid
from importlib.metadata import version
from typing import TYPE_CHECKING

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tercet.core.protocol.errors import EngineError, TercetError
from tercet.frontend.api.responder import status_of
from tercet.frontend.compat.rules import UNLOGGED_PATHS
from tercet.frontend.http.exchange import SEND_BODY, error_response, json_response
from tercet.frontend.http.logs import CALLER_LEFT, LATE_ERROR, MODEL_NAME, STATS_SECONDS, STREAMS, log_request
from tercet.frontend.http.metrics import ServerMetrics
from tercet.frontend.http.models.table import ModelTable
from tercet.frontend.http.origins import OriginGuard
from tercet.frontend.http.route_table import error_reply_at
from tercet.frontend.http.server_config import ServerConfig

if TYPE_CHECKING:
    from tercet.frontend.http.tracing import RequestTracer

PROBES = {
    "/live": "200 for as long as the server runs",
    "/ready": "200, or 503 while the server loads, recovers or stops",
    "/ping": "The same as /ready, also by POST",
    "/version": "Tercet's version",
}
OPEN_WHILE_DRAINING = ("/metrics", "/stats")
CALLERS_ID = "tercet.request_id"  # in a request's scope, if it came with one
USABLE_ID = re.compile(rb"[!-~]{1,128}")
LOADING_SECONDS = 0.05  # between looks at whether the engine has come


class Gate:
    def __init__(self, config: ServerConfig, metrics: ServerMetrics, tracer: "RequestTracer | None") -> None:
        self.num_open = 0
        self.is_closed = False
        self._is_replaced = False
        self._metrics = metrics
        self._tracer = tracer
        self._config, self._version = config, version("tercet")
        self._root = f"/{config.root_path.strip('/')}".rstrip("/")
        self._guard = OriginGuard(config)
        self._behind: tuple[ModelTable, ASGIApp] | None = None

    def open(self, models: ModelTable, app: ASGIApp) -> None:
        """It may be called from any thread."""
        self._behind = models, app

    def close(self) -> None:
        """Take no more requests."""
        self.is_closed = True

    def send_callers_on(self) -> None:
        """Another server has the port. Requests on the connections that remain are answered, and end those."""
        self.is_closed = False
        self._is_replaced = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, route = time.monotonic(), self._route(scope)
        given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        if USABLE_ID.fullmatch(given):
            scope[CALLERS_ID] = given.decode()
        request_id, status = scope.get(CALLERS_ID) or uuid.uuid4().hex, CALLER_LEFT
        scope[STREAMS], scope[SEND_BODY] = [], send

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if "status" in message:
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if self._is_replaced:
                    message["headers"].append((b"connection", b"close"))
            await send(message)

        if refusal := self._guard.refusal(scope):
            await _refused(scope["method"], route, refusal)(scope, receive, send_with_id)
            self._metrics.count_reply("", status)
            if self._tracer is not None:
                self._tracer.record(scope, route, request_id, status, began)
            return
        if route in PROBES and scope["method"] in ("GET", "HEAD", "POST"):
            await (await self._probe(route))(scope, receive, send_with_id)
            return
        self.num_open += 1
        try:
            while self._behind is None and not self.is_closed:
                await asyncio.sleep(LOADING_SECONDS)
            await self._app(scope["method"], route)(scope, receive, send_with_id)
        except Exception as error:
            if status == 200:
                scope[LATE_ERROR] = error
            raise
        finally:
            self.num_open -= 1
            if route not in UNLOGGED_PATHS:
                self._metrics.count_reply(scope.get(MODEL_NAME, ""), _outcome(scope, status))
                if self._config.enable_log_requests:
                    log_request(scope, request_id, status, began)
                if self._tracer is not None:
                    self._tracer.record(scope, route, request_id, status, began)

    def _app(self, method: str, route: str) -> ASGIApp:
        if self._behind is None or (self.is_closed and route not in OPEN_WHILE_DRAINING):
            return _refused(method, route, EngineError("The server is stopping."))
        return self._behind[1]

    def _route(self, scope: Scope) -> str:
        """The path below the root path. Some proxies take the root path off, and some leave it on."""
        path: str = scope["path"]
        if not self._root:
            return path
        if f"{path}/".startswith(f"{self._root}/"):
            path = path.removeprefix(self._root)
        scope["root_path"], scope["path"] = self._root, self._root + path
        return path

    async def _probe(self, route: str) -> Response:
        if route == "/version":
            return json_response({"version": self._version})
        if route == "/live":
            return json_response({"status": "alive"})
        state = await self._state()
        return json_response({"status": state}, 200 if state == "ready" else 503)

    async def _state(self) -> str:
        if self.is_closed or self._behind is None:
            return "draining" if self.is_closed else "loading"
        models, _ = self._behind
        if models.only is None:  # one model's failure must not take the others out of service
            return "loading" if models.is_starting else "ready"
        engine = models.only.engine
        if engine.has_ready_replica:  # one is enough to serve
            return "ready"
        try:
            stats = asyncio.wrap_future(engine.stats())
            return (await asyncio.wait_for(stats, STATS_SECONDS)).state
        except (EngineError, TimeoutError) as error:
            return "dead" if isinstance(error, EngineError) else "unresponsive"


def _outcome(scope: Scope, status: int) -> int:
    """A stream that fails after its status was sent counts with the status of its error."""
    error = scope.get(LATE_ERROR)
    if error is None:
        return status
    if isinstance(error, TercetError):
        return status_of(error)
    return 500


def _refused(method: str, route: str, error: TercetError) -> Response:
    response = error_response(error, error_reply_at(method, route))
    response.headers["Connection"] = "close"
    return response
