"""The jobs that wait to run, in order. Every operation is logarithmic in their number."""

import heapq

from tercet.core.requests.jobs import Job

Place = tuple[bool, int, int]


class WaitingQueue:
    def __init__(self) -> None:
        self._heap: list[Place] = []  # may still hold the places of jobs that have left
        self._jobs: dict[Place, Job] = {}

    def push(self, job: Job, *, first: bool = False) -> None:
        place = (not first, *job.rank)
        self._jobs[place] = job
        heapq.heappush(self._heap, place)

    def peek(self) -> Job | None:
        while self._heap and self._heap[0] not in self._jobs:
            heapq.heappop(self._heap)
        return self._jobs[self._heap[0]] if self._heap else None

    def discard(self, job: Job) -> None:
        for later in (False, True):
            self._jobs.pop((later, *job.rank), None)
        if len(self._heap) > 2 * len(self._jobs) + 64:
            self._heap = sorted(self._jobs)
