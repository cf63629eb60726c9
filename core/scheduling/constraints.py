"""Which constraints the sampling worker holds compiled, and the jobs that wait for one.

Jobs with the same constraint share it. A job that waits for its constraint is out of the queue, so it holds up no
other. The worker is told to let go of a constraint when its last job ends, which also stops a compilation.
"""

import itertools
from dataclasses import dataclass, field

from tercet.core.protocol.steps import CompileConstraint, ConstraintCompiled, ReleaseConstraint
from tercet.core.requests.jobs import Job
from tercet.core.scheduling.waiting import WaitingQueue

MAX_COMPILING = 8
MAX_HELD_AHEAD = 32  # beside one for each sequence that can run; the worker has a process for each


@dataclass(eq=False)
class HeldConstraint:
    key: int
    digest: bytes
    jobs: set[Job] = field(default_factory=set)


class Constraints:
    def __init__(self, max_num_seqs: int) -> None:
        self.messages: list[CompileConstraint | ReleaseConstraint] = []  # for the worker, until they are taken
        self._max_held = max_num_seqs + MAX_HELD_AHEAD
        self._keys = itertools.count()
        self._held: dict[int, HeldConstraint] = {}  # by key
        self._by_job: dict[Job, HeldConstraint] = {}
        self._by_digest: dict[bytes, HeldConstraint] = {}  # without those whose process was lost
        self._compiling: set[int] = set()
        self._deferred = WaitingQueue()  # the jobs whose constraint there was no room to compile

    def acquire(self, job: Job) -> bool:
        """Whether the job can run. If not, it leaves the queue until `compiled` or `take_deferred` returns it."""
        if job.constraint_digest is None:
            return True
        held = self._by_digest.get(job.constraint_digest)
        if held is None or self._by_job.get(job) is not held:
            self.release(job)
            if held is None and not self._has_room():
                self._deferred.push(job)
                return False
            held = self._by_job[job] = held or self._compile(job)
            held.jobs.add(job)
        return held.key not in self._compiling

    def release(self, job: Job) -> None:
        self._deferred.discard(job)
        if (held := self._by_job.pop(job, None)) is None:
            return
        held.jobs.remove(job)
        if not held.jobs:
            self._stop_sharing(held)
            self._compiling.discard(held.key)
            del self._held[held.key]
            self.messages.append(ReleaseConstraint(held.key))

    def take_deferred(self) -> Job | None:
        """The most urgent job that found no room to compile, if there is room now."""
        if (job := self._deferred.peek()) is None or not self._has_room():
            return None
        self._deferred.discard(job)
        return job

    def compiled(self, message: ConstraintCompiled) -> list[Job]:
        """Returns the jobs that were waiting for this answer."""
        if (held := self._held.get(message.key)) is None:
            return []
        if message.error is not None:
            self._stop_sharing(held)
        if held.key not in self._compiling:
            return []
        self._compiling.remove(held.key)
        return list(held.jobs)

    def _has_room(self) -> bool:
        return len(self._compiling) < MAX_COMPILING and len(self._held) < self._max_held

    def _compile(self, job: Job) -> HeldConstraint:
        assert job.constraint_digest is not None and job.params.structured_outputs is not None
        held = HeldConstraint(next(self._keys), job.constraint_digest)
        self._held[held.key] = self._by_digest[held.digest] = held
        self._compiling.add(held.key)
        self.messages.append(CompileConstraint(held.key, job.params.structured_outputs))
        return held

    def _stop_sharing(self, held: HeldConstraint) -> None:
        if self._by_digest.get(held.digest) is held:
            del self._by_digest[held.digest]
