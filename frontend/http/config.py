"""The server's options, declared once. Flags and the options page derive from this."""

from typing import Annotated

from msgspec import Meta, field

from tercet.core.config import doc
from tercet.frontend.api.config import ApiConfig

BACKLOG = 4096


class ServerConfig(ApiConfig, frozen=True, kw_only=True, forbid_unknown_fields=True):
    host: Annotated[str, doc("The address to listen on. 0.0.0.0 opens the server to the network.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), doc("The port to listen on. 0 takes a free one.")] = 8000
    api_key: Annotated[list[str], doc("Bearer tokens, of which callers need one. Or set TERCET_API_KEY.")] = field(
        default_factory=list
    )
    allowed_origins: Annotated[list[str], doc("Origins, or *, whose pages may call the server (CORS).")] = field(
        default_factory=list
    )
    shutdown_timeout: Annotated[
        float, Meta(ge=0, le=1e6), doc("Seconds that open requests get to finish after SIGTERM.")
    ] = 30.0
    enable_log_requests: Annotated[bool, doc("Log each request's caller, route and status, but no text.")] = False
