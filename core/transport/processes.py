"""How one of the engine's processes starts another, and how a child ends with its parent."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any


def spawn(module: str, *arguments: str, env: dict[str, str] | None = None, **options: Any) -> subprocess.Popen[bytes]:
    """Start `python -m module`. Its standard input is a lifeline: a pipe that closes when this process ends."""
    # The child imports what this process can, logits processors included.
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    environment = os.environ | {"PYTHONPATH": path} | (env or {})
    command = [sys.executable, "-P", "-m", module, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, **options)


def when_parent_ends(action: Callable[[], object]) -> None:
    def watch() -> None:
        while os.read(0, 4096):
            pass
        action()

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def configure_logging() -> None:
    logging.basicConfig(format="tercet: %(message)s")
    logging.getLogger("tercet").setLevel(os.environ.get("TERCET_LOG_LEVEL", "WARNING").upper())
