"""Where each job is, waiting, running or finished, and the seq_ids, blocks and holdings that go with that."""

from bisect import insort
from collections import defaultdict
from collections.abc import Hashable

from tercet.core.cache.kv import KVCache
from tercet.core.protocol.controls import FIRST_VERSION
from tercet.core.protocol.messages import Counts, Ended, Error, Finished, Outputs, RequestId, Versioned
from tercet.core.requests.acceptance import can_draft
from tercet.core.requests.jobs import Job, Sequence
from tercet.core.scheduling.commands import Commands
from tercet.core.scheduling.fetches import Fetches
from tercet.core.scheduling.needs import CompiledConstraints, LoadedAdapters, Resource
from tercet.core.scheduling.waiting import WaitingQueue


class Queues:
    def __init__(
        self, kv: KVCache, commands: Commands, num_seqs: int, num_adapters: int, *, keeps_answers: bool
    ) -> None:
        self.kv = kv
        self._commands = commands
        self._num_seqs = num_seqs
        self._num_adapters = num_adapters
        self.jobs: dict[Hashable, dict[RequestId, Job]] = {}  # the unfinished ones, by client
        self.waiting = WaitingQueue()
        self._held: set[Job] | None = None  # those that may not start, while a control waits for the others to end
        self.weight_version = FIRST_VERSION
        self.running: list[Job] = []  # by rank
        self.resources = self._new_resources()
        self.offload_counts = Counts()  # since the start, of what happens between steps
        self.fetches = Fetches(kv, commands, self._wake, self.offload_counts)
        self.free_seq_ids = list(reversed(range(num_seqs)))
        self.outputs: defaultdict[Hashable, Outputs] = defaultdict(Outputs)  # by client, until they are taken
        self._keeps_answers = keeps_answers
        self.answers: list[tuple[bytes, list[int]]] = []  # as in `Step`, until the next one takes them
        self.num_jobs = 0
        self.num_bytes = 0
        self.num_started = 0
        self.num_preemptions = 0
        self.promised_blocks = 0  # the most that the running jobs can come to hold

    @property
    def num_running_sequences(self) -> int:
        return self._num_seqs - len(self.free_seq_ids)

    def find(self, client: Hashable, request_id: RequestId) -> Job | None:
        return self.jobs.get(client, {}).get(request_id)

    def add(self, job: Job) -> None:
        self.jobs.setdefault(job.client, {})[job.id] = job
        self.num_jobs += 1
        self.num_bytes += job.size
        self._enqueue(job)

    def next_waiting(self) -> Job | None:
        """The first job in the queue, after those whose wait is over have come back to it."""
        for resource in self.resources:
            resource.grant()
        while (job := self.waiting.peek()) is not None:
            if self._held is None or job.started or job.must_run_alone:
                break
            self.waiting.discard(job)
            self._release_needs(job)
            self._held.add(job)
        return job

    def hold_new_jobs(self) -> None:
        """Only those that have started go on."""
        if self._held is None:
            self._held = set()

    def release_held_jobs(self) -> None:
        held = self._held or ()
        self._held = None
        for job in held:
            self._enqueue(job)

    def acquire_needs(self, job: Job) -> bool:
        """Whether the workers hold all that the job needs.

        If not, it leaves the queue until they do.
        """
        for resource in self.resources:
            if not resource.acquire(job):
                self.waiting.discard(job)
                return False
        return True

    def run(self, job: Job) -> None:
        self.waiting.discard(job)
        self.fetches.release(job)
        insort(self.running, job, key=lambda other: other.rank)
        job.spare_seq_ids = [self.free_seq_ids.pop() for _ in range(job.num_seqs)]
        job.running = True
        job.forked = len(job.sequences) == 1
        self.promised_blocks += job.worst_blocks
        if job.weight_version != self.weight_version:
            job.weight_version = self.weight_version
            job.spans_versions = job.started
            self.outputs[job.client].versions.append(Versioned(job.id, job.weight_version))
        if not job.started:
            job.started = True
            self.num_started += 1

    def pause(self, job: Job) -> None:
        """Preempt the job. It keeps its tokens, and computes their KV again when it next runs."""
        self._vacate(job)
        self._release_needs(job)
        self._enqueue(job)

    def start_over(self) -> None:
        """Put every job back in the queue, for workers that hold nothing."""
        self.resources = self._new_resources()
        self.fetches.lose_workers()
        for jobs in self.jobs.values():
            for job in jobs.values():
                for sequence in job.sequences:
                    sequence.pending = 0
                    sequence.reserved = 0
                self.pause(job)
        self.kv.forget()

    def release(self, job: Job, sequence: Sequence) -> None:
        """Take back a sequence's blocks, and leave its seq_id with the job."""
        self.kv.release(job, sequence)
        if sequence.seq_id is not None:
            job.spare_seq_ids.append(sequence.seq_id)
        sequence.seq_id = None
        sequence.parent_seq_id = None
        sequence.sent = 0
        sequence.candidates = None

    def end(self, job: Job, sequence: Sequence, ended: Ended) -> None:
        self.outputs[job.client].ended.append(ended)
        self._keep_answer(job, sequence)
        self.release(job, sequence)
        sequence.ended = True
        job.sequences.remove(sequence)
        if job.running:
            self.free_seq_ids.append(job.spare_seq_ids.pop())
        if not job.sequences:
            self.finish(job)

    def finish(self, job: Job, error: Error | None = None) -> None:
        for sequence in job.sequences:  # a stop string, too, ends them by an abort
            self._keep_answer(job, sequence)
        self._vacate(job)
        for resource in self.resources:
            resource.release(job)
        self.fetches.release(job)
        job.finished = True
        self.outputs[job.client].finished.append(Finished(job.id, error))
        del self.jobs[job.client][job.id]
        if not self.jobs[job.client]:
            del self.jobs[job.client]
        self.num_jobs -= 1
        self.num_bytes -= job.size
        if job.started:
            self.num_started -= 1

    def _keep_answer(self, job: Job, sequence: Sequence) -> None:
        """Only that of a running job, so that no more pile up than there are seq_ids."""
        if job.spans_versions:
            return
        if self._keeps_answers and job.running and can_draft(job.params) and len(sequence.tokens) > job.prompt_length:
            self.answers.append((job.salt, sequence.tokens[job.prompt_length :]))

    def _release_needs(self, job: Job) -> None:
        """Those that a job does not keep while it stands still."""
        for resource in self.resources:
            if not resource.kept_while_paused:
                resource.release(job)

    def _new_resources(self) -> list[Resource]:
        """In the order in which a job acquires them."""
        return [
            LoadedAdapters(self._commands, self._wake, self._num_adapters),
            CompiledConstraints(self._commands, self._wake, self._num_seqs),
        ]

    def _wake(self, job: Job, error: str | None) -> None:
        if error is None:
            self._enqueue(job)
        else:
            self.finish(job, Error("invalid_request", error))

    def _enqueue(self, job: Job) -> None:
        self.waiting.push(job, first=job.must_run_alone)

    def _vacate(self, job: Job) -> None:
        self.waiting.discard(job)
        if self._held:
            self._held.discard(job)
        if not job.running:
            return
        for sequence in job.sequences:
            self.release(job, sequence)
        self.kv.pool.release(job.cross_blocks)
        self.free_seq_ids += job.spare_seq_ids
        self.running.remove(job)
        self.promised_blocks -= job.worst_blocks
        job.running = False
        job.spare_seq_ids = []
        job.cross_blocks = []
