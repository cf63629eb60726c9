"""The server's life: bind, answer probes while the engine starts, serve, drain."""

import contextlib
import errno
import functools
import gc
import os
import resource
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import EngineError
from tercet.frontend.http import handover
from tercet.frontend.http.handover import Handover
from tercet.frontend.http.models.engines import open_engine
from tercet.frontend.http.models.offers import ModelOffer
from tercet.frontend.http.models.table import ModelTable
from tercet.frontend.http.server_config import BACKLOG, ServerConfig
from tercet.frontend.terminal import say

MAX_OPEN_FILES = 1 << 16
# New objects between collections. An open request holds hundreds, so at Python's default a burst of requests would
# spend a fifth of its time in collections that find nothing.
GC_THRESHOLD = 20_000
DEFAULT_MAX_LOADED = 4  # as in llama.cpp

# Takes the checked options, and a sentence that says what callers meet until it has opened.
OpenTable = Callable[[ServerConfig, str], contextlib.AbstractContextManager[ModelTable]]


def serve(engine_config: EngineConfig, server_config: ServerConfig, connect: Sequence[str] | None = None) -> None:
    """Return after SIGTERM or Ctrl-C, or raise `EngineError` if the engine ends. `connect` names running cores."""
    offer = ModelOffer(engine_config, server_config, connect=connect or ())

    @contextlib.contextmanager
    def open_table(config: ServerConfig, meanwhile: str) -> Iterator[ModelTable]:
        if not connect:
            say(f"Loading {engine_config.model}. {meanwhile}")
        with open_engine(config, offer) as engine:
            yield ModelTable.of_one(engine, config)

    _run(_checked(server_config, [offer]), open_table)


def serve_several(offers: Sequence[ModelOffer], server_config: ServerConfig, max_loaded: int | None) -> None:
    """As `serve`, for models that load on demand. It goes on whatever becomes of them."""
    config = _checked(server_config, offers)
    if max_loaded is None:
        max_loaded = max(DEFAULT_MAX_LOADED, sum(offer.load_on_startup for offer in offers))
    models = ModelTable(offers, functools.partial(open_engine, config), max_loaded)

    @contextlib.contextmanager
    def open_table(_: ServerConfig, meanwhile: str) -> Iterator[ModelTable]:
        with contextlib.closing(models):
            models.start()
            if all(entry.error for entry in models):
                raise EngineError("None of the models can be loaded.")
            for entry in models:
                if entry.traits.tasks:
                    say(f"Offering {entry.name}, to {' and '.join(entry.traits.tasks)}.")
            yield models

    _run(config, open_table)


def _checked(config: ServerConfig, offers: Sequence[ModelOffer]) -> ServerConfig:
    """With what the environment adds. Its faults show before any model loads."""
    for offer in offers:
        offer.api.read_template()
        folder = offer.api.allowed_local_media_path
        if folder is not None and not (folder and Path(folder).is_dir()):
            raise ValueError(f"allowed_local_media_path {folder!r} is not a folder.")
    if "" in config.api_key:
        raise ValueError("An API key cannot be empty.")
    if not config.api_key and os.environ.get("TERCET_API_KEY") == "":  # such as a secret that was not found
        raise ValueError("TERCET_API_KEY is set but empty. Give it a key, or unset it to serve without one.")
    if not config.api_key and (key := os.environ.get("TERCET_API_KEY") or os.environ.get("VLLM_API_KEY")):
        config = replace(config, api_key=[key])
    if config.allow_runtime_lora_updating and not any(each.connect or each.engine.takes_adapters for each in offers):
        raise ValueError("allow_runtime_lora_updating needs enable_lora.")
    if _is_set("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
        config = replace(config, allow_runtime_lora_updating=True)
    if _is_set("VLLM_SERVER_DEV_MODE"):
        config = replace(config, enable_training_routes=True)
    if config.weight_transfer_config is not None and not config.enable_training_routes:
        raise ValueError("weight_transfer_config needs enable_training_routes.")
    has_processed = any(each.connect or each.engine.logprobs_mode == "processed_logprobs" for each in offers)
    if config.return_sampling_mask and not has_processed:
        raise ValueError("return_sampling_mask needs the logprobs_mode processed_logprobs.")
    if config.take_over and not handover.IS_SUPPORTED:
        raise ValueError("take_over works only on Linux.")
    if config.take_over and not config.port:
        raise ValueError("take_over needs the old server's port, and not 0.")
    return config


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true")


def _run(config: ServerConfig, open_table: OpenTable) -> None:
    from tercet.frontend.http.uvicorn_server import Server

    server = Server(None, config)
    with contextlib.suppress(KeyboardInterrupt), take_port(config) as hold, server.running(hold) as wait:
        host, port = hold.listeners[0].getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        meanwhile = f"Meanwhile {address} answers probes."
        if config.take_over and not hold.may_accept:
            meanwhile = f"Meanwhile the old server goes on at {address}."
        with open_table(config, meanwhile) as models:
            server.attach(models)
            while models.is_starting and not hold.may_accept:
                time.sleep(handover.POLL_SECONDS)
            if not hold.may_accept and (failed := [entry.name for entry in models if entry.error]):
                raise EngineError(f"{failed[0]} cannot be loaded, so the old server keeps the port.")
            hold.is_ready = True
            gc.set_threshold(GC_THRESHOLD)
            scheme = "https" if config.ssl_certfile else "http"
            wait(lambda: say(f"Serving at {scheme}://{address}"))


@contextlib.contextmanager
def take_port(config: ServerConfig) -> Iterator[Handover]:
    """A free port, or that of a server that is stopping or is to be replaced."""
    host = config.host.strip("[]")
    with contextlib.ExitStack() as stack:
        try:
            hold: Handover | None = Handover(stack.enter_context(listen(config)), host)
        except OSError:
            hold = Handover.from_old_server(host, config.port, config.take_over)
        if hold is None:  # the old server may have exited just now
            hold = Handover(stack.enter_context(listen(config)), host)
        yield stack.enter_context(hold.kept())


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
            advice = "Set another --port or --host."
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                advice += " --take-over replaces a Tercet server that the same user runs with the same --host."
            raise OSError(f"Cannot listen on {config.host}:{config.port}: {cause}. {advice}") from None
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
