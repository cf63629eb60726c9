"""The routes, their guards, and the OpenAPI document that describes them."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from tercet.core.protocol.errors import EngineError, TercetError
from tercet.core.protocol.messages import Stats
from tercet.frontend.api import anthropic, tgi
from tercet.frontend.api.adapters import AdapterUpdates, LoadBody, UnloadBody
from tercet.frontend.api.fields import read
from tercet.frontend.api.json_text import Json, decode
from tercet.frontend.api.keys import KeyScope
from tercet.frontend.api.openai import bodies, responses
from tercet.frontend.api.openai import service as openai
from tercet.frontend.api.openai.completions import Completion
from tercet.frontend.api.openai.llama_cpp import LlamaCppFields
from tercet.frontend.api.openai.store import ResponseStore
from tercet.frontend.api.responder import Refusal, Responder, ShortStream
from tercet.frontend.engine.handle import Engine
from tercet.frontend.http.config import ServerConfig
from tercet.frontend.http.exchange import (
    ErrorReply,
    Exchange,
    ServerState,
    error_response,
    json_response,
    stream_response,
)
from tercet.frontend.http.gate import CALLERS_ID, PROBES
from tercet.frontend.http.metrics import Metrics
from tercet.frontend.inputs.tokenizer import TEXT_OWNER
from tercet.frontend.tasks.table import ENDPOINTS

BODY_SECONDS = 60.0  # the longest pause in a body
MIN_BODY_RATE = 4096  # bytes a second: a body gets `BODY_SECONDS`, and then must keep up with this
LIGHT_THREADS, HEAVY_THREADS = 2, 4
MAX_HELD_BODIES = 32  # in units of the largest: what is being read or waits to be prepared
LIGHT_BODY_BYTES = 1 << 16
HEAVY_MARKS = (b'"image', b'"previous_response_id":', b'"item_reference"')  # in a body that may stand for much more
PAGE = files("tercet.frontend.http") / "page"
PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # so that the files of two releases are never mixed
}


@dataclass
class Operation:
    """A GET's handler is a coroutine that takes the request. A POST's takes the decoded body, on a thread."""

    path: str
    summary: str
    handler: Callable[..., Any]
    body: tuple[type, ...] = ()  # the structs whose fields a POST takes
    reply: Any = Json
    error_reply: ErrorReply = openai.error_reply
    public: bool = False  # needs no API key
    form: Callable[[str, bytes], Any] | None = None  # reads its body, if that is a multipart form
    uses_store: bool = False  # its handler also takes the stored responses of the caller's key
    deletes: bool = False

    @property
    def method(self) -> str:
        if self.deletes:
            return "DELETE"
        return "POST" if self.body else "GET"


class Api:
    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self._engine, self._config = engine, config
        self._openai = api = openai.OpenAI(engine, config)
        self._metrics = Metrics(api.names[0], engine.num_replicas)
        updates = AdapterUpdates(api, config.allow_runtime_lora_updating)
        keys: Sequence[str | None] = config.api_key or [None]
        self._scopes = [
            KeyScope(key, ResponseStore(config.max_stored_response_bytes, config.max_body_bytes)) for key in keys
        ]
        self._held_bytes = 0
        # Long texts and images have threads of their own, so that no short prompt waits behind them.
        self._light, self._heavy = ThreadPoolExecutor(LIGHT_THREADS), ThreadPoolExecutor(HEAVY_THREADS)
        replies = ThreadPoolExecutor(HEAVY_THREADS)  # for large replies, which must not wait behind a fetch
        self._state = ServerState(engine, self._metrics, replies)

        def generate(path: str, summary: str, stream: bool | None, reply: Any) -> Operation:
            handler = functools.partial(tgi.GenerateResponder, api, stream=stream)
            return Operation(path, summary, handler, (tgi.GenerateBody,), reply, tgi.error_reply)

        def messages(path: str, summary: str, handler: Callable[[openai.OpenAI, Any], Any], body: type) -> Operation:
            return Operation(path, summary, functools.partial(handler, api), (body,), Json, anthropic.error_reply)

        completion = bodies.CompletionBody, LlamaCppFields
        chat = bodies.ChatBody, bodies.ChatInput, LlamaCppFields
        stored = "/v1/responses/{name}"
        self.operations = [
            Operation("/v1/completions", "Continue prompts", api.completion, completion, Completion),
            Operation("/v1/chat/completions", "Answer a chat", api.chat, chat, Completion),
            Operation(
                "/v1/responses",
                "Answer a chat, and store the response",
                functools.partial(responses.respond, api),
                (responses.ResponsesBody,),
                uses_store=True,
            ),
            Operation(stored, "A stored response", _stored_response, uses_store=True),
            Operation(stored, "Forget a stored response", _delete_response, uses_store=True, deletes=True),
            messages("/v1/messages", "Anthropic: answer a chat", anthropic.respond, anthropic.MessagesBody),
            messages(
                "/v1/messages/count_tokens",
                "Anthropic: count a chat's tokens",
                anthropic.count_tokens,
                anthropic.Prompt,
            ),
            *(
                Operation(path, task.summary, functools.partial(task.respond, api), (task.body,), form=task.read_form)
                for task in ENDPOINTS.values()
                for path in task.paths
            ),
            Operation("/v1/load_lora_adapter", "Serve one more adapter", updates.load, (LoadBody,), str),
            Operation("/v1/unload_lora_adapter", "Stop serving an adapter", updates.unload, (UnloadBody,), str),
            Operation("/v1/models", "List the model's names, and its adapters", self._models),
            Operation("/v1/models/{name:path}", "Describe the model", self._model),
            Operation(
                "/tokenize",
                "Turn text or a chat into ids",
                self._tokenize,
                (bodies.TokenizeBody,),
                Json | list[tgi.TextToken],
            ),
            Operation("/detokenize", "Turn ids into text", api.detokenize, (bodies.DetokenizeBody,)),
            Operation("/tokenizer_info", "The special tokens and the chat template", self._tokenizer_info),
            generate("/", "TGI: generate, whole or streamed", None, list[tgi.Generated]),
            generate("/generate", "TGI: generate", False, tgi.Generated),
            generate("/generate_stream", "TGI: stream tokens", True, None),
            Operation(
                "/chat_tokenize",
                "TGI: a chat's prompt and its tokens",
                self._chat_tokenize,
                (bodies.ChatInput,),
                tgi.ChatTokens,
                tgi.error_reply,
            ),
            Operation("/info", "TGI: the model and the limits", self._info, error_reply=tgi.error_reply),
            Operation("/stats", "The last step's statistics", self._stats, reply=Stats),
            Operation("/health", "ready, recovering or dead", self._health, public=True),
            Operation("/metrics", "Prometheus metrics", self._prometheus, reply=None, public=True),
            Operation("/openapi.json", "This document", self._openapi, public=True),
            Operation("/", "A page to try the model on", self._page, reply=None, public=True),
            Operation("/page/{name}", "The page's styles and scripts", self._page, reply=None, public=True),
        ]

    async def handle(self, operation: Operation, request: Request) -> Response:
        try:
            if operation.public:
                return _encoded(await operation.handler(request))
            scope = self._scope(request)
            if operation.body:
                result = await self._post(operation, request, scope)
            else:
                result = await _handled(operation, request, scope)
        except TercetError as error:
            return error_response(error, operation.error_reply)
        except ClientDisconnect:
            return Response(status_code=400)
        if isinstance(result, Responder):
            return Exchange(result, operation.error_reply, scope, self._state)
        return _encoded(result)

    def _scope(self, request: Request) -> KeyScope:
        """That of the caller's key."""
        if not self._config.api_key:
            return self._scopes[0]
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        for given in (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")):
            for scope in self._scopes:
                if scope.has_key(given):
                    return scope
        raise Refusal(401, "This server needs its API key, in the header Authorization: Bearer KEY or x-api-key.")

    async def _post(self, operation: Operation, request: Request, scope: KeyScope) -> Any:
        limit, loop = self._config.max_body_bytes, asyncio.get_running_loop()
        began, size, chunks = loop.time(), 0, []
        too_large = f"The body has over {limit:,} bytes, which is --max-body-bytes."
        if int(request.headers.get("content-length", 0)) > limit:  # before `Expect: 100-continue` is answered
            raise Refusal(413, too_large)
        try:
            async with asyncio.timeout(BODY_SECONDS) as patience:
                async for chunk in request.stream():
                    chunks.append(chunk)
                    size += len(chunk)
                    self._held_bytes += len(chunk)
                    if size > limit:
                        raise Refusal(413, too_large)
                    if size > LIGHT_BODY_BYTES and self._held_bytes > MAX_HELD_BODIES * limit:
                        raise Refusal(429, "The server is reading too many large bodies. Try again later.")
                    patience.reschedule(min(loop.time(), began + size / MIN_BODY_RATE) + BODY_SECONDS)
            chunks = [data := b"".join(chunks)]
            is_heavy = (
                size > LIGHT_BODY_BYTES or any(mark in data for mark in HEAVY_MARKS) or LoadBody in operation.body
            )
            pool = self._heavy if is_heavy else self._light
            parse = (
                functools.partial(operation.form, request.headers.get("content-type", "")) if operation.form else decode
            )
            request_id = request.scope.get(CALLERS_ID)
            return await loop.run_in_executor(pool, lambda: _answer(operation, parse(data), request_id, scope))
        except TimeoutError:
            raise Refusal(
                408, f"The body paused for {BODY_SECONDS:g} seconds, or came at under {MIN_BODY_RATE:,} bytes a second."
            ) from None
        finally:
            self._held_bytes -= size

    def _tokenize(self, fields: Any) -> Any:
        """vLLM and TGI both have this route, and TGI's body is the one with `inputs`."""
        if not (isinstance(fields, dict) and fields.get("inputs") is not None):
            return self._openai.tokenize(fields)
        try:
            return tgi.tokenize(self._engine, read(fields, bodies.TokenizeBody).inputs or "")
        except TercetError as error:
            return error_response(error, tgi.error_reply)

    def _chat_tokenize(self, fields: Any) -> tgi.ChatTokens:
        return tgi.chat_tokenize(self._openai, fields)

    async def _models(self, _: Request) -> Any:
        return {"object": "list", "data": self._openai.models()}

    async def _model(self, request: Request) -> Any:
        return self._openai.model(request.path_params["name"])

    async def _tokenizer_info(self, _: Request) -> Any:
        return self._openai.tokenizer_info()

    async def _info(self, _: Request) -> Any:
        info = self._engine.info
        described = tgi.describe(info, self._openai.names[0], LIGHT_THREADS + HEAVY_THREADS)
        for_page = {"chat": bool(self._openai.template), "max_body_bytes": self._config.max_body_bytes, "engine": info}
        return described | for_page

    def _stats(self, _: Request) -> Awaitable[Stats]:
        return asyncio.wrap_future(self._engine.stats())

    async def _health(self, request: Request) -> Any:
        try:
            return {"status": (await self._stats(request)).state}
        except EngineError:
            return json_response({"status": "dead"}, 503)

    async def _prometheus(self, request: Request) -> Any:
        return Response(self._metrics.render(await self._stats(request)), media_type=CONTENT_TYPE_LATEST)

    async def _page(self, request: Request) -> Any:
        name = request.path_params.get("name", "index.html")
        if name not in (file.name for file in PAGE.iterdir()):
            raise Refusal(404, "The page has no such file.")
        return Response((PAGE / name).read_bytes(), headers=PAGE_HEADERS, media_type=PAGE_TYPES[name.split(".")[-1]])

    async def _openapi(self, _: Request) -> Any:
        return self._document

    @functools.cached_property
    def _document(self) -> Json:
        kinds = list({kind: None for each in self.operations for kind in (*each.body, each.reply)})
        found, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
        schemas = dict(zip(kinds, found, strict=True))
        success = {"200": {"description": "Success"}}
        paths: dict[str, Json] = {
            path: {"get": {"summary": text, "responses": success}} for path, text in PROBES.items()
        }
        for each in self.operations:
            reply = {"content": {"application/json": {"schema": schemas[each.reply]}}} if each.reply else {}
            entry: Json = {"summary": each.summary, "responses": {"200": {"description": "Success"} | reply}}
            if each.body:
                schema = {"allOf": [schemas[kind] for kind in each.body]}
                media_type = "multipart/form-data" if each.form else "application/json"
                entry["requestBody"] = {"required": True, "content": {media_type: {"schema": schema}}}
            if "{name" in each.path:
                entry["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
            if self._config.api_key and not each.public:
                entry["security"] = [{"key": []}]
            paths.setdefault(each.path.replace(":path", ""), {})[each.method.lower()] = entry
        return {
            "openapi": "3.1.0",
            "info": {"title": "Tercet", "version": version("tercet")},
            "servers": [{"url": self._config.root_path or "/"}],
            "paths": paths,
            "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        }


def _answer(operation: Operation, fields: Any, request_id: str | None, scope: KeyScope) -> Response | Responder[Any]:
    if request_id and isinstance(fields, dict) and operation.path.endswith(("/completions", "/responses")):
        fields.setdefault("request_id", request_id)  # as in vLLM, it goes into the reply's id
    TEXT_OWNER.set(scope.cache_salt(""))  # it holds until this thread takes its next body
    result = _handled(operation, fields, scope)
    if isinstance(result, Responder):
        return result
    return _encoded(result)


def _handled(operation: Operation, given: Any, scope: KeyScope) -> Any:
    if operation.uses_store:
        return operation.handler(given, scope.responses)
    return operation.handler(given)


async def _stored_response(request: Request, store: ResponseStore) -> Any:
    if request.query_params.get("stream", "false") != "false":
        raise Refusal(400, "A stored response cannot be streamed. Leave stream out.")
    return store.reply(request.path_params["name"])


async def _delete_response(request: Request, store: ResponseStore) -> Any:
    return store.delete(request.path_params["name"])


def _encoded(result: Any) -> Response:
    if isinstance(result, ShortStream):
        return stream_response(result)
    return result if isinstance(result, Response) else json_response(result)


def build_app(engine: Engine, config: ServerConfig) -> ASGIApp:
    api = Api(engine, config)
    routes = [Route(each.path, functools.partial(api.handle, each), methods=[each.method]) for each in api.operations]
    app = Starlette(routes=routes, exception_handlers={404: _no_route, 405: _no_route})
    if not config.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        config.allowed_origins,
        ["GET", "POST", "DELETE"],
        ["*"],
        allow_credentials=config.allow_credentials,
        expose_headers=["Retry-After", "X-Request-Id"],
    )


async def _no_route(request: Request, error: Any) -> Response:
    needs_state = any(path in request.scope["path"] for path in responses.STATEFUL_PATHS)
    advice = responses.NOT_STORED if needs_state else "/openapi.json lists them."
    refusal = Refusal(error.status_code, f"There is no such {request.method} route. {advice}")
    response = error_response(refusal, openai.error_reply)
    response.headers.update(error.headers or {})
    return response
