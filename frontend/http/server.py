"""The server's life: bind, answer probes while the engine starts, serve, drain."""

import contextlib
import errno
import gc
import os
import resource
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from tercet.core.config import EngineConfig
from tercet.frontend.http.models.engines import open_engine
from tercet.frontend.http.models.offers import ModelOffer
from tercet.frontend.http.models.table import ModelTable
from tercet.frontend.http.server_config import BACKLOG, ServerConfig
from tercet.frontend.terminal import say

MAX_OPEN_FILES = 1 << 16
# New objects between collections. An open request holds hundreds, so at Python's default a burst of requests would
# spend a fifth of its time in collections that find nothing.
GC_THRESHOLD = 20_000


def serve(engine_config: EngineConfig, server_config: ServerConfig, connect: Sequence[str] | None = None) -> None:
    """Return after SIGTERM or Ctrl-C, or raise `EngineError` if the engine ends. `connect` names running cores."""
    server_config.read_template()  # its faults, too, show before the model loads
    if (folder := server_config.allowed_local_media_path) is not None and not (folder and Path(folder).is_dir()):
        raise ValueError(f"allowed_local_media_path {folder!r} is not a folder.")
    if "" in server_config.api_key:
        raise ValueError("An API key cannot be empty.")
    if not server_config.api_key and os.environ.get("TERCET_API_KEY") == "":  # such as a secret that was not found
        raise ValueError("TERCET_API_KEY is set but empty. Give it a key, or unset it to serve without one.")
    if not server_config.api_key and (key := os.environ.get("TERCET_API_KEY") or os.environ.get("VLLM_API_KEY")):
        server_config = replace(server_config, api_key=[key])
    if server_config.allow_runtime_lora_updating and connect is None and not engine_config.takes_adapters:
        raise ValueError("allow_runtime_lora_updating needs enable_lora.")
    if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true"):
        server_config = replace(server_config, allow_runtime_lora_updating=True)
    from tercet.frontend.http.uvicorn_server import Server

    server = Server(None, server_config)
    with contextlib.suppress(KeyboardInterrupt), listen(server_config) as listeners, server.running(listeners) as wait:
        host, port = listeners[0].getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if not connect:
            say(f"Loading {engine_config.model}. Meanwhile {address} answers probes.")
        with open_engine(server_config, ModelOffer(engine_config, server_config, connect=connect or ())) as engine:
            server.attach(ModelTable.of_one(engine, server_config))
            gc.set_threshold(GC_THRESHOLD)
            wait(lambda: say(f"Serving at http{'s' * bool(server_config.ssl_certfile)}://{address}"))


@contextlib.contextmanager
def listen(config: ServerConfig) -> Iterator[list[socket.socket]]:
    """A socket for each of the host's addresses."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # a stream holds a file, and a usual limit is 1,024
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    with contextlib.suppress(ValueError):  # macOS has a lower limit than it says
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    with contextlib.ExitStack() as stack:
        try:
            listeners = [stack.enter_context(listener) for listener in _bind(config.host.strip("[]"), config.port)]
        except (OSError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
            raise OSError(
                f"Cannot listen on {config.host}:{config.port}: {cause}. Set another --port or --host."
            ) from None
        yield listeners


def _bind(host: str, port: int) -> Iterator[socket.socket]:
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    addresses = sorted({(family, address) for family, *_, address in found})  # IPv4 first
    bound = False
    for place, (family, (ip, _, *scope)) in enumerate(addresses, 1):
        both = host == "::" and socket.has_dualstack_ipv6()
        try:
            listener = socket.create_server((ip, port, *scope), family=family, backlog=BACKLOG, dualstack_ipv6=both)
        except OSError as error:
            # localhost stands for ::1 even on a machine without IPv6, so one usable address is enough.
            if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT) and (bound or place < len(addresses)):
                continue
            raise
        bound, port = True, listener.getsockname()[1]  # port 0 becomes the same free port on every address
        yield listener
