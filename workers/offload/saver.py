"""Saving cached entries from a thread, while steps go on.

No step waits for a copy, and nothing is held back from the scheduler for one. An entry waits in its
pool for its turn. If the core withdraws it first, a step may be writing over it, so the copy is
thrown away.
"""

import logging
import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from tercet.core.protocol.steps import CacheEntry, CommandDone, OffloadReport, Place
from tercet.workers.offload.copier import Copier
from tercet.workers.offload.stores import Store
from tercet.workers.transfer import Fence

log = logging.getLogger(__name__)

SECONDS_BETWEEN_WARNINGS = 600


@dataclass(eq=False)
class _Save:
    entry: CacheEntry
    command: int  # its key
    computed: Fence  # behind the step that wrote it
    is_withdrawn: bool = False


class Saver:
    def __init__(self, store: Store, copier: Copier) -> None:
        self.copying = threading.Lock()  # held while the thread uses the device
        self.writing = threading.Lock()  # held from the last look at `is_withdrawn` until the store has the entry
        self._store = store
        self._copier = copier
        self._changed = threading.Condition()  # guards the next four
        self._waiting: OrderedDict[Place, _Save] = OrderedDict()  # in the order of their commands
        self._current: _Save | None = None
        self._unanswered: deque[int] = deque()
        self._report = OffloadReport()  # since the last answer
        self._warned_at = -math.inf
        threading.Thread(target=self._run, name="saver", daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return bool(self._unanswered)

    def save(self, command: int, entries: list[CacheEntry], computed: Fence) -> None:
        with self._changed:
            self._unanswered.append(command)
            for entry in entries:
                place = entry.pool, entry.place
                self._waiting[place] = _Save(entry, command, computed)
                self._waiting.move_to_end(place)
            self._changed.notify()

    def withdraw(self, places: Iterable[Place]) -> None:
        """Call this before anything that may write to them is started."""
        with self._changed:
            current = self._current
            for place in places:
                self._waiting.pop(place, None)
                if current is not None and place == (current.entry.pool, current.entry.place):
                    current.is_withdrawn = True

    def withdraw_all(self) -> None:
        with self._changed:
            self._waiting.clear()
            if self._current is not None:
                self._current.is_withdrawn = True

    def take_answers(self) -> list[CommandDone]:
        answers = []
        with self._changed:
            oldest = self._current or next(iter(self._waiting.values()), None)
            while self._unanswered and (oldest is None or self._unanswered[0] < oldest.command):
                answers.append(CommandDone(self._unanswered.popleft(), report=self._report))
                self._report = OffloadReport()
        return answers

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                _, save = self._waiting.popitem(last=False)
                self._current = save
            try:
                report = self._save(save)
            except Exception as error:  # such as a full disk, which must fail no request
                report = OffloadReport(failures=1)
                self._warn(error)
            with self._changed:
                self._report += report
                self._current = None

    def _save(self, save: _Save) -> OffloadReport:
        entry = save.entry
        buffer = self._copier.buffer_for(entry)
        if self._store.refresh(entry.key, buffer.nbytes):
            return OffloadReport()
        with self.copying:
            save.computed.wait()
            self._copier.copy_out(entry)
        with self.writing:
            with self._changed:
                if save.is_withdrawn:
                    return OffloadReport()
            if not self._store.write(entry.key, buffer):
                raise ValueError(f"kv_offloading_size has no room for even one entry of {buffer.nbytes:,} bytes")
        return OffloadReport(saved_bytes=buffer.nbytes)

    def _warn(self, error: Exception) -> None:
        if time.monotonic() - self._warned_at > SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log.warning("Cannot offload KV: %s. Requests go on without that.", error)
