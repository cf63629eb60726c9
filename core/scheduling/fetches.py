"""Bringing a job's offloaded prefix back into the pools, just before the job starts.

Only the workers know what their store holds, as other engines write to a folder too. So a *fetch* is
one of two commands. The first asks which of the entries that the pools lack are in the store. The
second loads those that make the hit longer. They then enter the prefix cache like any others, and
the job is admitted as usual. Whatever goes wrong on the way only makes the hit shorter.

As with any need, the job is out of the queue meanwhile and holds up no other. But the room that it
would have taken is kept for it, so those that overtake it do not delay it.
"""

import functools
from dataclasses import dataclass, field

from tercet.core.cache.kv import KVCache
from tercet.core.cache.prefixes import Hit
from tercet.core.protocol.messages import Counts
from tercet.core.protocol.steps import (
    BLOCKS,
    NULL_BLOCK,
    STATES,
    CacheEntry,
    FindOffloaded,
    LoadOffloaded,
    OffloadReport,
)
from tercet.core.requests.jobs import Job
from tercet.core.scheduling.commands import Commands
from tercet.core.scheduling.needs import Wake

MAX_LOADS = 3  # before a job starts. What it has loaded can be evicted again while it waits for its turn.


@dataclass(eq=False)
class _Search:
    """What is known of a waiting job."""

    stored: set[CacheEntry] = field(default_factory=set)  # without places
    loads: int = 0
    tokens_without: int | None = None  # those of its hit before the first load


@dataclass(eq=False)
class Fetch:
    job: Job
    entries: list[CacheEntry]
    seqs: int  # kept for the job
    blocks: int  # likewise, beside those that the fetch holds
    held: Hit = field(default_factory=lambda: Hit([], []))
    followers: list[Job] = field(default_factory=list)  # they want some of the same entries
    is_void: bool = False  # the cache has been reset since it began

    @property
    def is_load(self) -> bool:
        return self.entries[0].place != NULL_BLOCK


class Fetches:
    def __init__(self, kv: KVCache, commands: Commands, wake: Wake, counts: Counts) -> None:
        self.kept_seqs = 0
        self.kept_blocks = 0
        self.promised_blocks = 0  # as in `Queues`
        self._kv = kv
        self._commands = commands
        self._wake = wake
        self._counts = counts
        self._searches: dict[Job, _Search] = {}
        self._under_way: set[Fetch] = set()
        self._loading: dict[CacheEntry, Fetch] = {}  # by entries without places

    @property
    def under_way(self) -> list[Fetch]:
        return list(self._under_way)

    def begin(self, job: Job, hit: Hit) -> bool:
        """For a job that could start now with this hit. Returns whether it must wait until it is woken."""
        if job.must_run_alone:  # a load may be what crashes the workers
            return False
        search = self._searches.get(job)
        if search is None:
            return self._find(job, hit)
        if search.stored and search.loads < MAX_LOADS:
            return self._load(job, hit, search)
        return False

    def loaded_tokens(self, job: Job, hit: Hit) -> int:
        """How many of the hit's tokens the job owes to its own loads."""
        search = self._searches.get(job)
        if search is None or search.tokens_without is None:
            return 0
        return max(0, self._kv.prefixes.cached_tokens(job, hit) - search.tokens_without)

    def release(self, job: Job) -> None:
        """The job starts or ends. A load of its goes on, since the workers are writing to its places."""
        self._searches.pop(job, None)

    def forget(self) -> None:
        for search in self._searches.values():
            search.stored.clear()
        for fetch in self._under_way:
            fetch.is_void = True

    def lose_workers(self) -> None:
        for fetch in self.under_way:
            self._give_back(fetch)
        self._searches.clear()

    def _find(self, job: Job, hit: Hit) -> bool:
        # Also those that are in the pools now, as they may be gone when the job is back.
        entries = list(self._kv.prefixes.beyond(job, hit))
        if not entries:
            return False
        self._searches[job] = _Search()
        fetch = self._keep_room(job, hit, entries)
        self._commands.ask(FindOffloaded(entries), functools.partial(self._on_found, fetch))
        return True

    def _on_found(self, fetch: Fetch, report: OffloadReport) -> None:
        if not fetch.is_void and (search := self._searches.get(fetch.job)):
            search.stored = set(fetch.entries) - {fetch.entries[index] for index in report.missing}
        self._finish(fetch, report)

    def _load(self, job: Job, hit: Hit, search: _Search) -> bool:
        longer, wanted = self._longest_hit(job, search.stored)
        if not wanted:
            return False
        for entry in wanted.values():
            if leader := self._loading.get(entry):
                leader.followers.append(job)
                return True

        in_pools = _with_places(longer, dict.fromkeys(wanted, NULL_BLOCK))
        if self._kv.blocks_to_admit(job, in_pools) + self.kept_blocks > self._kv.pool.num_free:
            return False
        self._retain(in_pools)  # first, or making room for the others could evict them
        places = {stand_in: self._kv.pools[entry.pool].allocate() for stand_in, entry in wanted.items()}
        held = _with_places(longer, places)

        search.loads += 1
        if search.tokens_without is None:
            search.tokens_without = self._kv.prefixes.cached_tokens(job, hit)
        fetch = self._keep_room(job, held, [entry._replace(place=places[key]) for key, entry in wanted.items()])
        fetch.held = held
        self._loading |= dict.fromkeys(wanted.values(), fetch)
        self._commands.ask(LoadOffloaded(fetch.entries), functools.partial(self._on_loaded, fetch))
        return True

    def _on_loaded(self, fetch: Fetch, report: OffloadReport) -> None:
        missing = set(report.missing)
        for index, entry in enumerate(fetch.entries):
            pool = self._kv.pools[entry.pool]
            if index not in missing and not fetch.is_void and not pool.get(entry.name):
                pool.publish(entry.place, entry.name)
        lost = {_without_place(fetch.entries[index]) for index in missing}
        for job in (fetch.job, *fetch.followers):
            if search := self._searches.get(job):
                search.stored -= lost
        self._finish(fetch, report)

    def _longest_hit(self, job: Job, stored: set[CacheEntry]) -> tuple[Hit, dict[int, CacheEntry]]:
        """The hit in the pools and the store together, and its entries that are only in the store.

        Negative numbers stand in for the places of those.
        """
        stand_ins: dict[CacheEntry, int] = {}

        def lookup(pool: int, name: bytes) -> int:
            entry = CacheEntry(pool, name)
            place = self._kv.pools[pool].get(name)
            if not place and entry in stored:
                place = stand_ins.setdefault(entry, -1 - len(stand_ins))
            return place

        states = functools.partial(lookup, STATES) if self._kv.states else None
        hit = self._kv.prefixes.find(job, functools.partial(lookup, BLOCKS), states)
        used = {*hit.cross, *hit.prefix, hit.state}
        return hit, {stand_in: entry for entry, stand_in in stand_ins.items() if stand_in in used}

    def _retain(self, hit: Hit) -> None:
        self._kv.pool.retain(hit.cross + hit.prefix)
        if self._kv.states:
            self._kv.states.pool.retain([hit.state])

    def _keep_room(self, job: Job, hit: Hit, entries: list[CacheEntry]) -> Fetch:
        """The sequence that is kept also stands for the row of state that a load may hold."""
        fetch = Fetch(job, entries, job.num_seqs, self._kv.blocks_to_admit(job, hit))
        self._under_way.add(fetch)
        self.kept_seqs += fetch.seqs
        self.kept_blocks += fetch.blocks
        self.promised_blocks += job.worst_blocks
        return fetch

    def _give_back(self, fetch: Fetch) -> None:
        self._under_way.remove(fetch)
        self.kept_seqs -= fetch.seqs
        self.kept_blocks -= fetch.blocks
        self.promised_blocks -= fetch.job.worst_blocks
        self._kv.pool.release(fetch.held.cross + fetch.held.prefix)
        if self._kv.states:
            self._kv.states.pool.release([fetch.held.state])
        if fetch.is_load:
            for entry in fetch.entries:
                del self._loading[_without_place(entry)]

    def _finish(self, fetch: Fetch, report: OffloadReport) -> None:
        self._counts.offload_loaded_bytes += report.loaded_bytes
        self._counts.offload_failures += report.failures
        self._give_back(fetch)
        for job in (fetch.job, *fetch.followers):
            if not job.finished:
                self._wake(job, None)


def _with_places(hit: Hit, places: dict[int, int]) -> Hit:
    """`places` replace the stand-ins."""
    cross = [places.get(block, block) for block in hit.cross]
    prefix = [places.get(block, block) for block in hit.prefix]
    return Hit(cross, prefix, places.get(hit.state, hit.state), hit.branch)


def _without_place(entry: CacheEntry) -> CacheEntry:
    return CacheEntry(entry.pool, entry.name)
