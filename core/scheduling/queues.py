"""Where each job is, waiting, running or finished, and the seq_ids and blocks that go with that."""

from bisect import insort
from collections import defaultdict
from collections.abc import Hashable

from tercet.core.cache.kv import KVCache
from tercet.core.protocol.messages import Ended, Error, Finished, Outputs, RequestId
from tercet.core.requests.jobs import Job, Sequence
from tercet.core.scheduling.adapters import AdapterSlots
from tercet.core.scheduling.constraints import Constraints
from tercet.core.scheduling.waiting import WaitingQueue


class Queues:
    def __init__(self, kv: KVCache, num_seqs: int, num_adapters: int) -> None:
        self.kv = kv
        self._num_seqs, self._num_adapters = num_seqs, num_adapters
        self.jobs: dict[Hashable, dict[RequestId, Job]] = {}  # the unfinished ones, by client
        self.waiting = WaitingQueue()
        self.constraints = Constraints(num_seqs)
        self.adapters = AdapterSlots(num_adapters)
        self.running: list[Job] = []  # by rank
        self.free_seq_ids = list(range(num_seqs - 1, -1, -1))
        self.outputs: defaultdict[Hashable, Outputs] = defaultdict(Outputs)  # by client, until they are taken
        self.num_jobs = 0
        self.num_bytes = 0
        self.num_started = 0
        self.num_preemptions = 0
        self.promised_blocks = 0  # the most that the running jobs can come to hold

    def add(self, job: Job) -> None:
        self.jobs.setdefault(job.client, {})[job.id] = job
        self.num_jobs += 1
        self.num_bytes += job.size
        self.enqueue(job)

    def enqueue(self, job: Job) -> None:
        self.waiting.push(job, first=job.must_run_alone)

    def run(self, job: Job) -> None:
        self.waiting.discard(job)
        insort(self.running, job, key=lambda other: other.rank)
        job.spare_seq_ids = [self.free_seq_ids.pop() for _ in range(job.num_seqs)]
        job.running, job.forked = True, len(job.sequences) == 1
        self.promised_blocks += job.worst_blocks
        self.num_started += not job.started
        job.started = True

    def pause(self, job: Job) -> None:
        """Preempt the job. It keeps its tokens, and computes their KV again when it next runs."""
        self._vacate(job)
        self.enqueue(job)

    def start_over(self) -> None:
        """Put every job back in the queue, for workers that hold nothing."""
        self.constraints = Constraints(self._num_seqs)
        jobs = [job for jobs in self.jobs.values() for job in jobs.values()]
        for job in jobs:
            for sequence in job.sequences:
                sequence.pending = sequence.reserved = 0
            self.pause(job)
        self.adapters = AdapterSlots(self._num_adapters)
        self.kv.forget()

    def release(self, job: Job, sequence: Sequence) -> None:
        """Take back a sequence's blocks, and leave its seq_id with the job."""
        self.kv.release(job, sequence)
        if sequence.seq_id is not None:
            job.spare_seq_ids.append(sequence.seq_id)
        sequence.seq_id, sequence.parent_seq_id, sequence.sent, sequence.candidates = None, None, 0, None

    def end(self, job: Job, sequence: Sequence, ended: Ended) -> None:
        self.outputs[job.client].ended.append(ended)
        self.release(job, sequence)
        sequence.ended = True
        job.sequences.remove(sequence)
        if job.running:
            self.free_seq_ids.append(job.spare_seq_ids.pop())
        if not job.sequences:
            self.finish(job)

    def finish(self, job: Job, error: Error | None = None) -> None:
        self._vacate(job)
        self.constraints.release(job)
        job.finished = True
        self.outputs[job.client].finished.append(Finished(job.id, error))
        del self.jobs[job.client][job.id]
        if not self.jobs[job.client]:
            del self.jobs[job.client]
        self.num_jobs -= 1
        self.num_bytes -= job.size
        self.num_started -= job.started

    def _vacate(self, job: Job) -> None:
        self.waiting.discard(job)
        self.adapters.release(job)
        if not job.running:
            return
        for sequence in job.sequences:
            self.release(job, sequence)
        self.kv.pool.release(job.cross_blocks)
        self.free_seq_ids += job.spare_seq_ids
        self.running.remove(job)
        self.promised_blocks -= job.worst_blocks
        job.running, job.spare_seq_ids, job.cross_blocks = False, [], []
