"""Finding the request that crashes the workers, so that it alone fails.

A request that was part of several crashes without gaining a token becomes the suspect, and runs alone. If the workers
crash again, it is the cause. If it gains a token, it is cleared.
"""

from tercet.core.requests.jobs import Job
from tercet.core.scheduling.queues import Queues
from tercet.core.scheduling.results import fail


class CrashTracker:
    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self.suspect: Job | None = None

    def record(self, involved: set[Job]) -> bool:
        """Count a crash against the jobs that the workers had in hand. Returns whether it failed one as the cause."""
        suspect, self.suspect = self.suspect, None
        for job in involved:
            job.num_crashes += 1
        if suspect is None or suspect.finished or suspect not in involved:
            return False
        fail(self._queues, suspect, "This request crashed the worker, also when it ran alone.")
        return True

    def review_suspect(self) -> None:
        """Clear the suspect if it has ended or gained a token."""
        suspect = self.suspect
        if suspect is not None and (suspect.finished or suspect.num_crashes == 0):
            self.suspect = None
            if suspect.running:
                self._queues.pause(suspect)  # so that the next suspect is alone too

    def may_start(self, job: Job) -> bool:
        """Whether the first job in the queue may start now. It may become the suspect here."""
        if self.suspect is None and job.must_run_alone:
            self.suspect = job
        return self.suspect is None or self.suspect is job
