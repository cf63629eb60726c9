"""What a row of the table of routes is, and what its handler gets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from starlette.requests import Request

from tercet.frontend.api.json_text import Json
from tercet.frontend.api.keys import KeyScope
from tercet.frontend.api.openai import errors
from tercet.frontend.api.served import ServedModel, ServedModels
from tercet.frontend.http.exchange import ErrorReply
from tercet.frontend.http.metrics import Metrics
from tercet.frontend.http.server_config import ServerConfig

LIGHT_THREADS = 2  # that read and prepare bodies
HEAVY_THREADS = 4  # the same for long texts and images, so that no short prompt waits behind them


@dataclass(frozen=True)
class Site:
    """What all the routes of one server share."""

    config: ServerConfig
    models: ServedModels
    metrics: Metrics
    openapi: Callable[[], Json]


@dataclass(slots=True)
class HttpCall:
    """One request, as its handler sees it."""

    site: Site
    request: Request
    key: KeyScope  # the caller's; on a public route, one that holds nothing
    model: ServedModel  # the one that the body names, or else the default
    fields: Any = None  # the decoded body, which nothing has checked yet


@dataclass(frozen=True)
class Route:
    """A POST's handler runs on a thread. Any other runs on the event loop, and may be a coroutine.

    A handler returns a `Responder` to run a task, or else a `Response` or whatever JSON can hold.
    """

    method: Literal["GET", "POST", "DELETE"]
    path: str
    summary: str
    handler: Callable[[HttpCall], Any]
    body: tuple[type, ...] = ()  # the structs whose fields it takes, for /openapi.json
    reply: Any = Json  # the same for its reply; None if that is not JSON
    error_reply: ErrorReply = errors.error_reply  # its dialect's form of an error
    public: bool = False  # needs no API key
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
