"""Finding entries in the store and loading them into the pools, from threads, while steps go on."""

import logging
import queue
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from tercet.core.protocol.steps import CacheEntry, CommandDone, OffloadReport
from tercet.workers.offload.copier import Copier
from tercet.workers.offload.stores import Store
from tercet.workers.transfer import Fence

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 5.0  # with a store that answers nothing. Then the requests that wait for it are computed.


@dataclass(eq=False)
class _Task:
    command: int  # its key
    entries: list[CacheEntry]
    succeeded: set[int] = field(default_factory=set)  # indexes in `entries`
    threads: list[Future[None]] = field(default_factory=list)
    report: OffloadReport = field(default_factory=OffloadReport)
    is_abandoned: bool = False  # its places may be another's by now

    def answer(self) -> CommandDone:
        missing = [index for index in range(len(self.entries)) if index not in self.succeeded]
        return CommandDone(self.command, report=self.report + OffloadReport(missing))


class Fetcher:
    def __init__(self, store: Store, copiers: list[Copier]) -> None:
        self.copying = [threading.Lock() for _ in copiers]  # each is held while its copier uses the device
        self._store = store
        self._sizes = copiers[0].sizes
        self._idle_copiers: queue.SimpleQueue[tuple[Copier, threading.Lock]] = queue.SimpleQueue()
        for pair in zip(copiers, self.copying, strict=True):
            self._idle_copiers.put(pair)
        self._finding = ThreadPoolExecutor(1, "finder")  # apart, so that a miss never waits for another's load
        self._loading = ThreadPoolExecutor(len(copiers), "loader")
        self._counting = threading.Lock()
        self._tasks: list[_Task] = []
        self._abandoned: list[Future[None]] = []
        self._moved_at = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def decline(self, command: int, entries: list[CacheEntry]) -> None:
        """Answer that all are missing."""
        self._begin(command, entries)

    def find(self, command: int, entries: list[CacheEntry]) -> None:
        task = self._begin(command, entries)
        if not self._is_hung():
            task.threads = [self._finding.submit(self._find, task)]

    def load(self, command: int, entries: list[CacheEntry], vacated: Fence) -> None:
        """`vacated` is behind the steps that may still use their places."""
        task = self._begin(command, entries)
        if self._is_hung():
            return
        lanes = len(self.copying)
        for first in range(lanes):
            indexes = range(first, len(entries), lanes)
            task.threads.append(self._loading.submit(self._load, task, indexes, vacated))

    def take_answers(self) -> list[CommandDone]:
        answers = []
        is_overdue = time.monotonic() - self._moved_at > PATIENCE_SECONDS
        for task in list(self._tasks):
            if not all(thread.done() for thread in task.threads):
                if not is_overdue:
                    continue
                self._abandon(task)
            for thread in task.threads:
                if thread.done() and (error := thread.exception()):
                    log.warning("Cannot load offloaded KV: %s. It is computed again.", error)
                    self._count(task, OffloadReport(failures=1))
            self._tasks.remove(task)
            answers.append(task.answer())
        return answers

    def _begin(self, command: int, entries: list[CacheEntry]) -> _Task:
        if not self._tasks:
            self._moved_at = time.monotonic()
        task = _Task(command, entries)
        self._tasks.append(task)
        return task

    def _is_hung(self) -> bool:
        self._abandoned = [thread for thread in self._abandoned if not thread.done()]
        return bool(self._abandoned)

    def _abandon(self, task: _Task) -> None:
        if not self._is_hung():
            log.warning("The offloaded KV has not answered for %g s. Prompts are computed meanwhile.", PATIENCE_SECONDS)
        task.is_abandoned = True
        for lock in self.copying:  # a copy that has begun ends, and no other begins
            with lock:
                pass
        self._abandoned += task.threads
        self._count(task, OffloadReport(failures=1))

    def _count(self, task: _Task, report: OffloadReport) -> None:
        with self._counting:
            task.report += report

    def _find(self, task: _Task) -> None:
        for index, entry in enumerate(task.entries):
            if task.is_abandoned:
                return
            if self._store.has(entry.key, self._sizes[entry.pool]):
                task.succeeded.add(index)
            self._moved_at = time.monotonic()

    def _load(self, task: _Task, indexes: range, vacated: Fence) -> None:
        """It goes on after a bad entry, so that one request rids the store of them all."""
        copier, copying = self._idle_copiers.get()
        try:
            for index in indexes:
                if task.is_abandoned:
                    return
                entry = task.entries[index]
                buffer = copier.buffer_for(entry)
                if self._store.read(entry.key, buffer):
                    with copying:
                        vacated.wait()
                        if task.is_abandoned:
                            return
                        copier.copy_in(entry)
                    task.succeeded.add(index)
                    self._count(task, OffloadReport(loaded_bytes=buffer.nbytes))
                else:
                    self._count(task, OffloadReport(failures=1))
                self._moved_at = time.monotonic()
        finally:
            self._idle_copiers.put((copier, copying))
