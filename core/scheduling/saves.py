"""Telling the workers what to offload: each block and state as soon as it is cached, so that a kill loses little.

The pools hold nothing back for a copy. When an entry leaves the cache, the workers hear of that
before the step that may write over it, and drop a copy that is not finished.
"""

import functools

from tercet.core.cache.kv import KVCache
from tercet.core.cache.prefixes import HASH_BYTES
from tercet.core.protocol.messages import Counts
from tercet.core.protocol.steps import CacheEntry, Offload, OffloadReport, Place
from tercet.core.scheduling.commands import Commands

MAX_UNANSWERED = 8  # commands. With a slow disk, entries gather here, where there is at most one for each place.


class Saves:
    def __init__(self, kv: KVCache, commands: Commands, counts: Counts) -> None:
        self._commands = commands
        self._counts = counts
        self._unsent: dict[Place, bytes] = {}  # the names, in the order of their use
        self._sent: set[Place] = set()
        self._withdrawn: list[Place] = []  # of those that were sent
        self._unanswered = 0
        for number, pool in enumerate(kv.pools):
            pool.on_cached = functools.partial(self._note_cached, number)
            pool.on_withdrawn = functools.partial(self._note_withdrawn, number)

    @property
    def is_busy(self) -> bool:
        return bool(self._unanswered or self._unsent)

    def take_withdrawn(self) -> list[Place]:
        """For the next message to the workers."""
        withdrawn = self._withdrawn
        self._withdrawn = []
        return withdrawn

    def send(self) -> None:
        """The command must go to the workers after all steps that are planned, and before any other."""
        if not self._unsent or self._unanswered >= MAX_UNANSWERED:
            return
        entries = [CacheEntry(pool, name, place) for (pool, place), name in self._unsent.items()]
        self._sent.update(self._unsent)
        self._unsent.clear()
        self._unanswered += 1
        self._commands.ask(Offload(entries, self.take_withdrawn()), self._note_report)

    def lose_workers(self) -> None:
        self._unanswered = 0

    def _note_cached(self, pool: int, place: int, name: bytes) -> None:
        """An entry is sent again whenever its last user lets go of it. So the store evicts in the pool's order."""
        if len(name) >= HASH_BYTES:  # not a state's ticket
            self._unsent.pop((pool, place), None)
            self._unsent[pool, place] = name

    def _note_withdrawn(self, pool: int, place: int) -> None:
        self._unsent.pop((pool, place), None)
        if (pool, place) in self._sent:
            self._sent.remove((pool, place))
            self._withdrawn.append((pool, place))

    def _note_report(self, report: OffloadReport) -> None:
        self._unanswered -= 1
        self._counts.offload_saved_bytes += report.saved_bytes
        self._counts.offload_failures += report.failures
