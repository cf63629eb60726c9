"""The server's life: bind, start the engine, serve, drain."""

import contextlib
import gc
import os
import resource
import socket
from pathlib import Path

from msgspec.structs import replace

from tercet.core.config import EngineConfig
from tercet.frontend.engine.handle import Engine
from tercet.frontend.http.config import BACKLOG, ServerConfig
from tercet.frontend.terminal import describe, say, start_engine

MAX_OPEN_FILES = 1 << 16


def serve(engine_config: EngineConfig, server_config: ServerConfig, connect: str | None = None) -> None:
    """Return after SIGTERM or Ctrl-C, or raise `EngineError` if the core dies. `connect` names a running core."""
    server_config.read_template()  # its faults, too, show before the model loads
    if (folder := server_config.allowed_local_media_path) is not None and not (folder and Path(folder).is_dir()):
        raise ValueError(f"allowed_local_media_path {folder!r} is not a folder.")
    if "" in server_config.api_key:
        raise ValueError("An API key cannot be empty.")
    if not server_config.api_key and (key := os.environ.get("TERCET_API_KEY") or os.environ.get("VLLM_API_KEY")):
        server_config = replace(server_config, api_key=[key])
    with contextlib.suppress(KeyboardInterrupt), listen(server_config) as listener:
        if connect is None:
            engine = start_engine(engine_config)
        else:
            keys, tokenizer, trusted = engine_config.zmq_keys, engine_config.tokenizer, engine_config.trust_remote_code
            engine = Engine.connect(connect, keys=keys, tokenizer=tokenizer, trust_remote_code=trusted)
            say(describe(engine.info))
        with engine:
            from tercet.frontend.http.uvicorn_server import Server

            server = Server(engine, server_config)
            gc.freeze()  # or a large body would set off full collections, each through all of transformers
            host, port = listener.getsockname()[:2]
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            say(f"Serving at http://{address}")
            server.run([listener])


def listen(config: ServerConfig) -> socket.socket:
    """Callers that come while the model loads wait in the backlog."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # a stream holds a file, and a usual limit is 1,024
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    with contextlib.suppress(ValueError):  # macOS has a lower limit than it says
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        return socket.create_server((config.host, config.port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise OSError(f"Cannot listen on {config.host}:{config.port}: {cause}. Set another --port or --host.") from None
