"""Jobs that wait, in order. Every operation is logarithmic in their number."""

import heapq

from tercet.core.requests.jobs import Job

Place = tuple[bool, int, int]  # whether it waits behind those that go first, and its rank
MIN_STALE_PLACES = 64  # fewer are not worth building the heap anew


class WaitingQueue:
    def __init__(self) -> None:
        self._heap: list[Place] = []  # may still hold the places of jobs that have left
        self._jobs: dict[Place, Job] = {}

    def push(self, job: Job, *, first: bool = False) -> None:
        place = (not first, *job.rank)
        self._jobs[place] = job
        heapq.heappush(self._heap, place)

    def peek(self) -> Job | None:
        while self._heap:
            if job := self._jobs.get(self._heap[0]):
                return job
            heapq.heappop(self._heap)
        return None

    def discard(self, job: Job) -> None:
        self._jobs.pop((False, *job.rank), None)
        self._jobs.pop((True, *job.rank), None)
        if len(self._heap) > 2 * len(self._jobs) + MIN_STALE_PLACES:
            self._heap = sorted(self._jobs)
