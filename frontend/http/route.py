"""What a row of the table of routes is, and what its handler gets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from starlette.requests import Request

from tercet.frontend.api.json_text import Json
from tercet.frontend.api.keys import KeyScope
from tercet.frontend.api.openai import errors
from tercet.frontend.api.served import ANY_MODEL, ServedModel
from tercet.frontend.http.exchange import ErrorReply
from tercet.frontend.http.logs import MODEL_NAME
from tercet.frontend.http.metrics import ServerMetrics
from tercet.frontend.http.models.entry import Lease, ModelEntry
from tercet.frontend.http.models.table import ModelTable
from tercet.frontend.http.server_config import ServerConfig

LIGHT_THREADS = 2  # that read and prepare bodies
HEAVY_THREADS = 4  # the same for long texts and images, so that no short prompt waits behind them


@dataclass(frozen=True)
class Site:
    """What all the routes of one server share."""

    config: ServerConfig
    models: ModelTable
    metrics: ServerMetrics
    openapi: Callable[[], Json]


class ModelNotLoaded(Exception):
    """Ends a handler, which is called again once its lease is granted. So no thread waits for a model."""


@dataclass(slots=True)
class HttpCall:
    """One request, as its handler sees it."""

    site: Site
    route: "Route"
    request: Request
    key: KeyScope  # the caller's; on a public route, one that holds nothing
    fields: Any = None  # the decoded body, which nothing has checked yet
    lease: Lease | None = None  # it is released when the reply has ended

    @property
    def model_name(self) -> Any:
        """As the body or else the query gives it, unchecked."""
        in_body = self.fields.get("model") if isinstance(self.fields, dict) else None
        if in_body is not None and in_body not in ANY_MODEL:
            return in_body
        return self.request.query_params.get("model", in_body)

    @property
    def entry(self) -> ModelEntry:
        """The model that the request means, loaded or not."""
        return self.site.models.choose(self.model_name, self.route.task)

    @property
    def model(self) -> ServedModel:
        """The same, loaded. A handler must change nothing before it has read this."""
        if self.lease is None:
            return self.hold(self.entry)
        return self.hold(self.lease.entry)

    def hold(self, entry: ModelEntry, keep_alive: float | None = None) -> ServedModel:
        """As `model`, for a handler that chooses by itself. A call holds one model."""
        if self.lease is None:
            self.lease = self.site.models.lease(entry, keep_alive)
            self.request.scope[MODEL_NAME] = entry.name
        if not self.lease.granted.done():
            raise ModelNotLoaded
        return self.lease.granted.result()


@dataclass(frozen=True)
class Route:
    """A POST's handler runs on a thread, unless it is a coroutine. Any other runs on the event loop.

    A handler returns a `Responder` to run a task, or else a `Response` or whatever JSON can hold.
    """

    method: Literal["GET", "POST", "DELETE"]
    path: str
    summary: str
    handler: Callable[[HttpCall], Any]
    body: tuple[type, ...] = ()  # the structs whose fields it takes, for /openapi.json
    reply: Any = Json  # the same for its reply; None if that is not JSON
    error_reply: ErrorReply = errors.error_reply  # its dialect's form of an error
    task: str = "generate"  # a request that names no model gets the one that can do this
    public: bool = False  # needs no API key
    is_for_trainers: bool = False  # it needs enable_training_routes, and its body may be empty
    read_form: Callable[[str, bytes], Any] | None = None  # for a multipart body
    is_heavy: bool = False  # even a small body may take long
    takes_request_id: bool = False  # X-Request-Id stands for the field request_id, as in vLLM


def post(
    path: str,
    summary: str,
    respond: Callable[[ServedModel, Any], Any],
    body: tuple[type, ...],
    **options: Any,
) -> Route:
    """The usual route, which needs only the model and the body."""
    return Route("POST", path, summary, lambda call: respond(call.model, call.fields), body, **options)
