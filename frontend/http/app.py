"""From a request to its route's handler: the API key, the body and its limits, and the model."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

from starlette import routing
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tercet.core.protocol.errors import TercetError
from tercet.frontend.api.fields import present
from tercet.frontend.api.json_text import decode
from tercet.frontend.api.keys import KeyScope
from tercet.frontend.api.openai import errors, responses
from tercet.frontend.api.openai.store import NO_STORE, ResponseStore
from tercet.frontend.api.responder import Refusal, Responder, ShortStream
from tercet.frontend.api.served import ServedModel
from tercet.frontend.http.exchange import Exchange, ServerState, error_response, json_response, stream_response
from tercet.frontend.http.gate import CALLERS_ID
from tercet.frontend.http.logs import CALLER_LEFT
from tercet.frontend.http.metrics import ServerMetrics
from tercet.frontend.http.models.entry import Lease
from tercet.frontend.http.models.table import ModelTable
from tercet.frontend.http.openapi import openapi_document
from tercet.frontend.http.route import HEAVY_THREADS, LIGHT_THREADS, HttpCall, ModelNotLoaded, Route, Site
from tercet.frontend.http.route_table import ROUTES
from tercet.frontend.http.server_config import ServerConfig
from tercet.frontend.inputs.tokenizer import TEXT_OWNER

BODY_SECONDS = 60.0  # the longest pause in a body
MIN_BODY_RATE = 4096  # bytes a second: a body gets `BODY_SECONDS`, and then must keep up with this
MAX_HELD_BODIES = 32  # in units of the largest: what is being read or waits to be prepared
LIGHT_BODY_BYTES = 1 << 16
# A small body with one of these may stand for much more.
HEAVY_MARKS = (b'"image', b'"previous_response_id":', b'"item_reference"')
NO_KEY = KeyScope(None, NO_STORE)


def build_app(models: ModelTable, metrics: ServerMetrics, config: ServerConfig) -> ASGIApp:
    dispatcher = Dispatcher(models, metrics, config)
    routes = []
    for route in ROUTES:
        endpoint = functools.partial(dispatcher.handle, route)
        routes.append(routing.Route(route.path, endpoint, methods=[route.method]))
    app = Starlette(routes=routes, exception_handlers={404: _no_route, 405: _no_route})
    if not config.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=config.allowed_origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        allow_credentials=config.allow_credentials,
        expose_headers=["Retry-After", "X-Request-Id"],
    )


class Dispatcher:
    def __init__(self, models: ModelTable, metrics: ServerMetrics, config: ServerConfig) -> None:
        self._config = config
        self._site = Site(config, models, metrics, functools.cache(lambda: openapi_document(config)))
        self._keys = [KeyScope(key, _new_store(config)) for key in config.api_key]
        self._keyless = KeyScope(None, _new_store(config))
        self._held_bytes = 0
        self._light = ThreadPoolExecutor(LIGHT_THREADS)
        self._heavy = ThreadPoolExecutor(HEAVY_THREADS)
        self._reply_threads = ThreadPoolExecutor(HEAVY_THREADS)  # a large reply must not wait for a fetch
        self._states: WeakKeyDictionary[ServedModel, ServerState] = WeakKeyDictionary()

    async def handle(self, route: Route, request: Request) -> Response:
        call = HttpCall(self._site, route, request, NO_KEY)
        try:
            response = await self._handle(call)
        except BaseException:
            if call.lease is not None:
                call.lease.release()
            raise
        if call.lease is None:
            return response
        return LeasedResponse(response, call.lease)

    async def _handle(self, call: HttpCall) -> Response:
        route = call.route
        try:
            if not route.public:
                call.key = self._callers_key(call.request)
            if route.is_for_trainers and not self._config.enable_training_routes:
                raise Refusal(404, "This route is for trainers, and is served only with --enable-training-routes.")
            if route.method == "POST":
                return await self._post(route, call)
            return await _with_model_loaded(call, functools.partial(self._answer_on_loop, route, call))
        except TercetError as error:
            return error_response(error, route.error_reply)
        except ClientDisconnect:
            return Response(status_code=400 if call.lease is None else CALLER_LEFT)

    async def _answer_on_loop(self, route: Route, call: HttpCall) -> Response:
        result = route.handler(call)
        if inspect.isawaitable(result):
            result = await result
        return self._response(route, call, result)

    def _callers_key(self, request: Request) -> KeyScope:
        if not self._keys:
            return self._keyless
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        bearer = token if scheme.lower() == "bearer" else ""
        for given in (bearer, request.headers.get("x-api-key", "")):
            for key in self._keys:
                if key.has_key(given):
                    return key
        raise Refusal(401, "This server needs its API key, in the header Authorization: Bearer KEY or x-api-key.")

    async def _post(self, route: Route, call: HttpCall) -> Response:
        chunks: list[bytes] = []  # they count as held until the body has been prepared
        try:
            await self._read_body(call.request, chunks)
            data = b"".join(chunks)
            chunks = [data]  # so that a waiting body is not in memory twice
            threads = self._threads_for(route, data)
            loop = asyncio.get_running_loop()

            async def answer() -> Response:
                if not inspect.iscoroutinefunction(route.handler):
                    return await loop.run_in_executor(threads, self._answer, route, call, data)
                await loop.run_in_executor(threads, self._read_fields, route, call, data)
                return await self._answer_on_loop(route, call)

            return await _with_model_loaded(call, answer)
        finally:
            self._held_bytes -= sum(map(len, chunks))

    async def _read_body(self, request: Request, chunks: list[bytes]) -> None:
        limit = self._config.max_body_bytes
        if int(request.headers.get("content-length", 0)) > limit:
            raise _too_large(limit)  # before `Expect: 100-continue` is answered
        loop = asyncio.get_running_loop()
        began = loop.time()
        size = 0
        try:
            async with asyncio.timeout(BODY_SECONDS) as patience:
                async for chunk in request.stream():
                    chunks.append(chunk)
                    size += len(chunk)
                    self._held_bytes += len(chunk)
                    if size > limit:
                        raise _too_large(limit)
                    if size > LIGHT_BODY_BYTES and self._held_bytes > MAX_HELD_BODIES * limit:
                        raise Refusal(429, "The server is reading too many large bodies. Try again later.")
                    earned_until = began + size / MIN_BODY_RATE
                    patience.reschedule(min(loop.time(), earned_until) + BODY_SECONDS)
        except TimeoutError:
            raise Refusal(
                408,
                f"The body paused for {BODY_SECONDS:g} seconds, or came at under {MIN_BODY_RATE:,} bytes a second.",
            ) from None

    def _threads_for(self, route: Route, data: bytes) -> Executor:
        if route.is_heavy or len(data) > LIGHT_BODY_BYTES:
            return self._heavy
        for mark in HEAVY_MARKS:
            if mark in data:
                return self._heavy
        return self._light

    def _answer(self, route: Route, call: HttpCall, data: bytes) -> Response:
        """On a thread, since decoding, tokenising and reading images take time."""
        self._read_fields(route, call, data)
        TEXT_OWNER.set(call.key.cache_salt(""))  # it holds until this thread takes its next body
        return self._response(route, call, route.handler(call))

    def _read_fields(self, route: Route, call: HttpCall, data: bytes) -> None:
        if route.read_form:
            call.fields = route.read_form(call.request.headers.get("content-type", ""), data)
        elif route.is_for_trainers:
            call.fields = present(decode(data or b"{}"))
        else:
            call.fields = decode(data)
        if isinstance(call.fields, dict):
            if self._site.models.only is None and (name := call.model_name):
                call.fields["model"] = name  # the query's may be an adapter's, which handlers look for here
            if route.takes_request_id and CALLERS_ID in call.request.scope:
                call.fields.setdefault("request_id", call.request.scope[CALLERS_ID])

    def _response(self, route: Route, call: HttpCall, result: Any) -> Response:
        if isinstance(result, Responder):
            return Exchange(result, route.error_reply, call.key, self._state_of(call.model))
        if isinstance(result, ShortStream):
            return stream_response(result)
        if isinstance(result, Response):
            return result
        return json_response(result)

    def _state_of(self, model: ServedModel) -> ServerState:
        state = self._states.get(model)
        if state is None:
            new = ServerState(model.engine, self._site.metrics.of(model), self._reply_threads)
            state = self._states.setdefault(model, new)
        return state


class LeasedResponse(Response):
    """Keeps the model loaded until the reply has ended, in whatever way."""

    def __init__(self, response: Response, lease: Lease) -> None:
        self._response = response
        self._lease = lease

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._response(scope, receive, send)
        finally:
            self._lease.release()


async def _with_model_loaded(call: HttpCall, answer: Callable[[], Awaitable[Response]]) -> Response:
    with contextlib.suppress(ModelNotLoaded):
        return await answer()
    assert call.lease is not None
    call.fields = None  # a decoded body may be many times the size that is counted as held
    granted: asyncio.Future[Any] = asyncio.wrap_future(call.lease.granted)
    gone: asyncio.Future[Any] = asyncio.ensure_future(_disconnection(call.request))
    try:
        await asyncio.wait([granted, gone], return_when=asyncio.FIRST_COMPLETED)
        if not granted.done():
            raise ClientDisconnect
        granted.result()
    finally:
        gone.cancel()
        granted.cancel()
    return await answer()


async def _disconnection(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _new_store(config: ServerConfig) -> ResponseStore:
    return ResponseStore(config.max_stored_response_bytes, config.max_body_bytes)


def _too_large(limit: int) -> Refusal:
    return Refusal(413, f"The body has over {limit:,} bytes, which is --max-body-bytes.")


async def _no_route(request: Request, error: Any) -> Response:
    advice = "/openapi.json lists them."
    if any(path in request.scope["path"] for path in responses.STATEFUL_PATHS):
        advice = responses.NOT_STORED
    refusal = Refusal(error.status_code, f"There is no such {request.method} route. {advice}")
    response = error_response(refusal, errors.error_reply)
    response.headers.update(error.headers or {})
    return response
