"""How the recordings of one engine share its KV pool and the machine's CPUs."""

import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from tercet.core.protocol.capacity import most_blocks, pool_size
from tercet.frontend.engine.handle import Engine

CPUS_PER_READER = 4


class Turns:
    """A window takes several requests in a row, so only as many begin as the KV pool can keep."""

    def __init__(self, engine: Engine) -> None:
        info = engine.info
        blocks = most_blocks(1, info.max_model_len, 1, info.image_tokens, info)
        windows = min(info.max_num_seqs, pool_size(info) // blocks)
        self.count = max(1, windows) * engine.num_replicas
        self.threads = ThreadPoolExecutor(self.count, "tercet-speech")
        # Hours of sound take seconds to read. Here they wait for each other, and leave the model its CPUs.
        num_readers = max(1, (os.cpu_count() or 1) // CPUS_PER_READER)
        self.readers = ThreadPoolExecutor(num_readers, "tercet-audio")
        self._lock = threading.RLock()  # the collector may close a task on a thread that has the lock
        self._waiting: dict[Future[None], None] = {}  # oldest first
        self._given: set[Future[None]] = set()

    @contextlib.contextmanager
    def take(self) -> Iterator[Future[None]]:
        """Join the queue. The future is done when the turn begins, and the turn ends with the block."""
        turn: Future[None] = Future()
        try:
            with self._lock:
                self._waiting[turn] = None
                self._give_turns()
            yield turn
        finally:
            with self._lock:
                self._waiting.pop(turn, None)
                self._given.discard(turn)
                self._give_turns()

    def _give_turns(self) -> None:
        while self._waiting and len(self._given) < self.count:
            turn = next(iter(self._waiting))
            del self._waiting[turn]
            if turn.set_running_or_notify_cancel():
                self._given.add(turn)
                turn.set_result(None)
