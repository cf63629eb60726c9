"""Callbacks for statistics, on a thread of their own, so that they may use the engine without blocking its replies."""

import logging
import queue
import threading
from collections.abc import Callable

from tercet.core.protocol.messages import Stats

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 0.1


class Subscribers:
    def __init__(self) -> None:
        self.callbacks: list[Callable[[Stats], object]] = []  # replaced, never changed in place
        self._inbox = queue.SimpleQueue[tuple[Stats, threading.Event] | None]()
        self._latest: threading.Event | None = None  # set once the callbacks have had the latest statistics

    def publish(self, stats: Stats) -> None:
        """Wait a moment for the callbacks, so that quick ones see a step before its callers get its tokens."""
        if self._latest is None:
            threading.Thread(target=self._run, name="tercet-subscribers", daemon=True).start()
        caught_up = self._latest is None or self._latest.is_set()
        self._latest = threading.Event()
        self._inbox.put((stats, self._latest))
        if caught_up:
            self._latest.wait(PATIENCE_SECONDS)

    def close(self) -> None:
        self.callbacks = []
        self._inbox.put(None)

    def _run(self) -> None:
        for stats, delivered in iter(self._inbox.get, None):
            for callback in self.callbacks:
                try:
                    callback(stats)
                except Exception:
                    log.exception("A statistics subscriber failed.")
            delivered.set()
