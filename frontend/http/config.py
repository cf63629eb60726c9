"""The server's options, declared once. Flags and the options page derive from this."""

from typing import Annotated

from msgspec import Meta, field

from tercet.core.config import doc
from tercet.frontend.api.config import ApiConfig

BACKLOG = 4096


class ServerConfig(ApiConfig, frozen=True, kw_only=True, forbid_unknown_fields=True):
    host: Annotated[
        str, doc("The address to listen on. 0.0.0.0 opens the server to the network, and :: does so for IPv6 too.")
    ] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), doc("The port to listen on. With 0, a free port is chosen.")] = 8000
    api_key: Annotated[
        list[str], doc("Callers must send one of these keys as a bearer token. You can also set TERCET_API_KEY.")
    ] = field(default_factory=list)
    allowed_origins: Annotated[
        list[str], doc("The sites whose pages may call the server from a browser (CORS), or * for all.")
    ] = field(default_factory=list)
    shutdown_timeout: Annotated[
        float, Meta(ge=0, le=1e6), doc("How many seconds open requests get to finish after SIGTERM.")
    ] = 30.0
    enable_log_requests: Annotated[
        bool, doc("Log each request's caller, route and status. Prompts and outputs are never logged.")
    ] = False
