"""`tercet core`: start a core, wait, and drain it."""

import contextlib
import time

from tercet.core.client.client import Client
from tercet.core.client.core_process import CoreProcess
from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import EngineError
from tercet.frontend.terminal import describe, loading, say


def run_core(config: EngineConfig, shutdown_timeout: float) -> None:
    """Return after SIGTERM, which `main` turns into `SystemExit`, or Ctrl-C. Raise `EngineError` if the core dies."""
    with contextlib.suppress(KeyboardInterrupt, SystemExit), contextlib.closing(CoreProcess(config)) as process:
        with loading():
            process.wait_ready()
        with Client(process.endpoint) as client:  # kept open, since a cleaner may later remove the socket's file
            try:
                say(f"{describe(client.info)}\nListening at {config.zmq}")
                raise EngineError(process.wait())
            except SystemExit:
                _drain(client, time.monotonic() + shutdown_timeout)


def _drain(client: Client, deadline: float) -> None:
    while time.monotonic() < deadline and (stats := client.stats()).running + stats.waiting + stats.paused:
        time.sleep(0.05)
