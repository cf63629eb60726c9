"""What the workers must hold before a job can run: its adapter, and its compiled constraint.

Each kind of need is a `Resource`. Jobs that need the same thing share one `Holding` of it, which
one command asks the workers for. A job that waits for a holding, or for room for one, is out of the
queue, so it holds up no other.
"""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from tercet.core.protocol.steps import NO_ADAPTER, Action, CompileConstraint, LoadAdapter
from tercet.core.requests.jobs import Job
from tercet.core.scheduling.commands import Commands
from tercet.core.scheduling.waiting import WaitingQueue

MAX_COMPILING = 8
MAX_HELD_AHEAD = 32  # constraints, beside one for each sequence that can run; the worker has a process for each

Wake = Callable[[Job, str | None], None]  # ends a job's wait, with the error if its need cannot be met


@dataclass(eq=False)
class Holding:
    digest: Hashable  # equal for jobs that need the same thing
    action: Action
    key: int = 0  # of its command
    is_ready: bool = False
    jobs: set[Job] = field(default_factory=set)


class Resource(ABC):
    """One kind of need.

    A subclass says what a job needs, when there is room for it, and how long it is kept.
    """

    kept_while_paused: bool  # whether a preempted job keeps its holding
    can_crash_workers: bool  # whether a crash counts against the jobs whose holding was not ready yet

    def __init__(self, commands: Commands, wake: Wake) -> None:
        self._commands = commands
        self._wake = wake
        self._shared: dict[Hashable, Holding] = {}  # by digest, without those that have failed
        self._by_job: dict[Job, Holding] = {}
        self._unanswered: set[Holding] = set()
        self._draining: Holding | None = None  # it takes no new jobs, so that its room comes free
        self._waiting = WaitingQueue()  # the jobs that wait for room
        self._waiting_for: defaultdict[Hashable, set[Job]] = defaultdict(set)  # the same, by digest

    @abstractmethod
    def _digest(self, job: Job) -> Hashable | None:
        """None if the job needs nothing of this kind."""

    @abstractmethod
    def _take_room(self, job: Job) -> Action | None:
        """What the workers must do for the job, or None if there is no room for that now."""

    @abstractmethod
    def _on_unused(self, holding: Holding) -> None:
        """No job has this holding any more."""

    @property
    def unanswered_jobs(self) -> set[Job]:
        return {job for holding in self._unanswered for job in holding.jobs}

    def acquire(self, job: Job) -> bool:
        """Whether the job has what it needs. If not, it leaves the queue until it is woken."""
        digest = self._digest(job)
        if digest is None:
            return True
        holding = self._shared.get(digest)
        if holding is None or job not in holding.jobs:
            self.release(job)  # a holding that has failed since
            if holding is None or holding is self._draining:
                self._waiting.push(job)
                self._waiting_for[digest].add(job)
                return False
            self._join(holding, job)
        return holding.is_ready

    def release(self, job: Job) -> None:
        digest = self._digest(job)
        if digest is None:
            return
        if job in self._waiting_for.get(digest, ()):
            self._waiting.discard(job)
            self._waiting_for[digest].remove(job)
            if not self._waiting_for[digest]:
                del self._waiting_for[digest]
        if holding := self._by_job.pop(job, None):
            holding.jobs.remove(job)
            if not holding.jobs:
                self._on_unused(holding)

    def grant(self) -> None:
        """Give room to the jobs that wait for it, in their order.

        Those that need the same thing come along.
        """
        while (first := self._waiting.peek()) is not None:
            digest = self._digest(first)
            holding = self._shared.get(digest) or self._ask_workers(first, digest)
            if holding is None:
                return
            if holding is self._draining:
                self._draining = None
            for job in self._waiting_for.pop(digest):
                self._waiting.discard(job)
                self._join(holding, job)
                if holding.is_ready:
                    self._wake(job, None)
        self._draining = None

    def _join(self, holding: Holding, job: Job) -> None:
        holding.jobs.add(job)
        self._by_job[job] = holding

    def _ask_workers(self, job: Job, digest: Hashable) -> Holding | None:
        action = self._take_room(job)
        if action is None:
            return None
        holding = Holding(digest, action)
        holding.key = self._commands.send(action, functools.partial(self._on_done, holding))
        self._shared[digest] = holding
        self._unanswered.add(holding)
        return holding

    def _on_done(self, holding: Holding, error: str | None) -> None:
        if error is not None:
            self._stop_sharing(holding)
        if holding not in self._unanswered:  # it was ready, and has now been lost
            return
        self._unanswered.remove(holding)
        holding.is_ready = error is None
        if not holding.jobs:
            self._on_unused(holding)
        for job in sorted(holding.jobs, key=lambda job: job.rank):
            self._wake(job, error)

    def _stop_sharing(self, holding: Holding) -> None:
        if self._shared.get(holding.digest) is holding:
            del self._shared[holding.digest]
        if self._draining is holding:
            self._draining = None


class CompiledConstraints(Resource):
    """The workers let go of a constraint when its last job ends, which also stops a compilation."""

    kept_while_paused = True
    can_crash_workers = False  # it is compiled in a process of its own

    def __init__(self, commands: Commands, wake: Wake, max_num_seqs: int) -> None:
        super().__init__(commands, wake)
        self._room = max_num_seqs + MAX_HELD_AHEAD

    def _digest(self, job: Job) -> bytes | None:
        return job.constraint_digest

    def _take_room(self, job: Job) -> CompileConstraint | None:
        if self._room == 0 or len(self._unanswered) >= MAX_COMPILING:
            return None
        assert job.params.structured_outputs is not None
        self._room -= 1
        return CompileConstraint(job.params.structured_outputs)

    def _on_unused(self, holding: Holding) -> None:
        self._stop_sharing(holding)
        self._unanswered.discard(holding)
        self._commands.release(holding.key)
        self._room += 1


class LoadedAdapters(Resource):
    """The workers hold so many adapters, each under an index.

    One that no job uses stays until its index is needed.

    When all are busy, one of them takes no new jobs. Once its last job has ended, its index goes to
    the adapter whose job is first in rank. So nobody starves.
    """

    kept_while_paused = False
    can_crash_workers = True

    def __init__(self, commands: Commands, wake: Wake, count: int) -> None:
        super().__init__(commands, wake)
        self._empty_indexes = list(range(count, NO_ADAPTER, -1))
        self._idle: dict[Holding, None] = {}  # the least recently used first

    @property
    def num_free(self) -> int:
        return len(self._empty_indexes) + len(self._idle)

    def _digest(self, job: Job) -> str | None:
        adapter = job.request.adapter
        return None if adapter is None else adapter.digest

    def _take_room(self, job: Job) -> LoadAdapter | None:
        if not self._empty_indexes and self._idle:
            self._evict(next(iter(self._idle)))
        if self._empty_indexes:
            assert job.request.adapter is not None
            return LoadAdapter(self._empty_indexes.pop(), job.request.adapter)
        if self._draining is None:
            self._draining = min(self._shared.values(), key=lambda holding: len(holding.jobs))
        return None

    def _join(self, holding: Holding, job: Job) -> None:
        super()._join(holding, job)
        self._idle.pop(holding, None)
        job.adapter_index = _index_of(holding)

    def _on_unused(self, holding: Holding) -> None:
        if holding.is_ready:
            self._idle[holding] = None
        elif holding not in self._unanswered:  # it has failed
            self._evict(holding)

    def _evict(self, holding: Holding) -> None:
        self._idle.pop(holding, None)
        self._stop_sharing(holding)
        self._commands.forget(holding.key)
        self._empty_indexes.append(_index_of(holding))


def _index_of(holding: Holding) -> int:
    assert isinstance(holding.action, LoadAdapter)
    return holding.action.index
