"""Which adapter each of the workers' slots holds, and the jobs that wait for one.

A job that waits for its adapter is out of the queue, so it holds up no other. When all slots are busy, one of them is
closed to new jobs. Once its last job has ended, it goes to the adapter whose job is first in rank. So nobody starves.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from tercet.core.protocol.steps import NO_ADAPTER, AdapterLoaded, LoadAdapter
from tercet.core.requests.jobs import Job
from tercet.core.scheduling.waiting import WaitingQueue


@dataclass(eq=False)
class Slot:
    number: int
    digest: str | None = None
    is_loading: bool = False
    jobs: set[Job] = field(default_factory=set)


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self.messages: list[LoadAdapter] = []  # for the workers, until they are taken
        self._slots = {number: Slot(number) for number in range(1, count + 1)}
        self._idle = dict.fromkeys(self._slots.values())  # the least recently used first
        self._by_digest: dict[str, Slot] = {}
        self._closed: Slot | None = None
        self._waiting: defaultdict[str, WaitingQueue] = defaultdict(WaitingQueue)  # by digest; none is empty

    @property
    def loading_jobs(self) -> set[Job]:
        return {job for slot in self._slots.values() if slot.is_loading for job in slot.jobs}

    def acquire(self, job: Job) -> bool:
        """Whether the job can run. If not, it leaves the queue until `assign` or `loaded` returns it."""
        if job.request.adapter is None or job.adapter_slot != NO_ADAPTER:
            return True
        digest = job.request.adapter.digest
        if (slot := self._by_digest.get(digest)) is None or slot is self._closed:
            self._waiting[digest].push(job)
            return False
        self._hold(slot, job)
        return not slot.is_loading

    def release(self, job: Job) -> None:
        if job.adapter_slot != NO_ADAPTER:
            slot, job.adapter_slot = self._slots[job.adapter_slot], NO_ADAPTER
            slot.jobs.remove(job)
            self._note_if_idle(slot)
        elif job.request.adapter is not None and (waiting := self._waiting.get(job.request.adapter.digest)):
            waiting.discard(job)
            if waiting.peek() is None:
                del self._waiting[job.request.adapter.digest]

    def assign(self) -> list[Job]:
        """Give slots to the adapters that wait, in order. Returns the jobs that can run at once."""
        ready: list[Job] = []
        while self._waiting:
            if self._closed is not None and not self._idle and self._closed.digest not in self._waiting:
                return ready
            first = min(filter(None, map(WaitingQueue.peek, self._waiting.values())), key=lambda job: job.rank)
            assert first.request.adapter is not None
            adapter = first.request.adapter
            if (slot := self._by_digest.get(adapter.digest)) is None:
                if not self._idle:
                    self._closed = self._closed or min(self._slots.values(), key=lambda slot: len(slot.jobs))
                    return ready
                slot = next(iter(self._idle))
                self._set_digest(slot, adapter.digest)
                slot.is_loading = True
                self.messages.append(LoadAdapter(slot.number, adapter))
            self._closed = None if slot is self._closed else self._closed
            waiting = self._waiting.pop(adapter.digest)
            while (job := waiting.peek()) is not None:
                waiting.discard(job)
                self._hold(slot, job)
                ready += [] if slot.is_loading else [job]
        self._closed = None
        return ready

    def loaded(self, message: AdapterLoaded) -> list[Job]:
        """Returns the jobs that were waiting for this answer."""
        slot = self._slots[message.slot]
        slot.is_loading = False
        if message.error is not None:
            self._set_digest(slot, None)
        self._note_if_idle(slot)
        return list(slot.jobs)

    def _hold(self, slot: Slot, job: Job) -> None:
        job.adapter_slot = slot.number
        slot.jobs.add(job)
        self._idle.pop(slot, None)

    def _note_if_idle(self, slot: Slot) -> None:
        if not slot.jobs and not slot.is_loading:
            self._idle[slot] = None

    def _set_digest(self, slot: Slot, digest: str | None) -> None:
        if slot.digest is not None:
            del self._by_digest[slot.digest]
        slot.digest = digest
        if digest is not None:
            self._by_digest[digest] = slot
