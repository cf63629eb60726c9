"""Keeping web pages from driving a server that has no key.

A browser sends any page's simple POST without asking, and a page can point its own name at this machine.
"""

import functools
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from tercet.frontend.api.responder import Refusal
from tercet.frontend.http.server_config import ServerConfig

EVERY_ADDRESS = ("", "0.0.0.0", "::")


class OriginGuard:
    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._own_name = config.host.strip("[]").lower()
        self._allowed_names = {_name_in(host) for host in config.allowed_hosts}

    def refusal(self, scope: Scope) -> Refusal | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and not self._answers_to(_name_in(host), scope["server"][0]):
            return Refusal(403, f"The server does not answer to the name {host[:100]!r}. Add it to --allowed-hosts.")
        if origin is not None and not self._serves(origin, headers):
            return Refusal(403, f"Pages from {origin[:100]!r} may not call the server. Add it to --allowed-origins.")
        return None

    def _answers_to(self, name: str, local_address: str) -> bool:
        if _is_loopback(name) or name == self._own_name or {name, "*"} & self._allowed_names:
            return True
        if self._allowed_names:
            return False
        is_on_loopback = self._own_name not in EVERY_ADDRESS and _is_loopback(local_address)
        return bool(self._config.api_key) or not is_on_loopback

    def _serves(self, origin: str, headers: Headers) -> bool:
        if self._config.api_key or {origin, "*"} & {*self._config.allowed_origins}:
            return True
        # Only the browser can set this header, and it holds behind a proxy that changes the host.
        if site := headers.get("sec-fetch-site"):
            return site == "same-origin"
        return origin.partition("://")[2].lower() == headers.get("host", "/").lower()


@functools.lru_cache(64)  # every request brings one of a few names, and parsing it is slow
def _name_in(host: str) -> str:
    """A host without its port."""
    try:
        return (urlsplit(f"//{host}").hostname or host).removesuffix(".")
    except ValueError:
        return host


@functools.lru_cache(64)
def _is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
