"""The scheduler: requests and step results in, step plans and outputs out. It has no sockets and no clock.

A sequence has tokens known and tokens computed. Each step spends one budget on the difference, most urgent and
then oldest job first, so prefill, decoding, cache hits and recomputation are one path.
"""

import itertools
import math
import random
from bisect import bisect_left
from collections import deque
from collections.abc import Hashable

import msgspec

from tercet.core.cache.images import ImageCache
from tercet.core.cache.kv import Hit, KVCache
from tercet.core.config import EngineConfig
from tercet.core.protocol.capacity import image_cache_capacity
from tercet.core.protocol.errors import QueueFullError
from tercet.core.protocol.messages import Counts, Ended, EngineInfo, Error, Outputs, Request, RequestId, Started
from tercet.core.protocol.steps import (
    AdapterLoaded,
    CompileConstraint,
    ConstraintCompiled,
    DraftCosts,
    Encode,
    LoadAdapter,
    ReleaseConstraint,
    Step,
    StepResult,
)
from tercet.core.protocol.validation import resolve
from tercet.core.requests.jobs import Job, Sequence
from tercet.core.scheduling.crashes import CrashTracker, trial_step
from tercet.core.scheduling.drafts import DraftPolicy
from tercet.core.scheduling.plan import Plan
from tercet.core.scheduling.queues import Queues
from tercet.core.scheduling.results import apply_result, end_without_tokens

BYTES_PER_TOKEN = 40  # a Python int, and its place in a list


class Scheduler:
    def __init__(self, config: EngineConfig, info: EngineInfo, draft_costs: DraftCosts | None = None) -> None:
        self._config = config
        self._info = info
        self._stages = config.pipeline_parallel_size
        self._kv = KVCache(info, caching=config.enable_prefix_caching and not info.whole_prompts)
        self._images = ImageCache(image_cache_capacity(info))
        self._drafts = None
        if config.speculation is not None and draft_costs is not None:
            self._drafts = DraftPolicy(config.speculation.num_speculative_tokens, draft_costs, self._kv)
        self._keys = itertools.count()
        self._seeds = random.Random(config.seed)
        self._needs_trial = False
        self.queues = Queues(self._kv, info.max_num_seqs, config.max_loras)
        self._crashes = CrashTracker(self.queues)
        self.in_flight: deque[Plan] = deque()

    def add(self, client: Hashable, request: Request, frame_bytes: int = 0) -> None:
        """Queue a request whose id is new, or raise a `TercetError`."""
        queues, config = self.queues, self._config
        request, params = resolve(request, self._info)
        tokens = len(request.prompt_token_ids) * (1 + (params.best_of or 1)) + len(request.encoder_token_ids)
        tokens += sum(len(sample.token_ids) for sample in request.resume.samples) if request.resume else 0
        size = frame_bytes + tokens * BYTES_PER_TOKEN
        if queues.num_jobs >= config.max_queued_requests:
            raise QueueFullError(f"The engine already holds {queues.num_jobs:,} requests. Try again later.")
        if queues.num_jobs and queues.num_bytes + size > config.max_queued_bytes:
            raise QueueFullError(f"The engine already holds {queues.num_bytes:,} bytes of requests. Try again later.")
        if params.seed is None:
            params = msgspec.structs.replace(params, seed=self._seeds.getrandbits(63))
        job = Job(next(self._keys), client, request, params, self._info, size)
        queues.add(job)
        if job.max_tokens == 0 and not job.needs_prompt_logprobs:
            queues.outputs[client].started.append(Started(job.id, 0))
            end_without_tokens(queues, job, "length")

    def abort(self, client: Hashable, request_id: RequestId, index: int | None = None) -> None:
        if (job := self.queues.jobs.get(client, {}).get(request_id)) is None:
            return
        if index is None:
            end_without_tokens(self.queues, job, "abort")
        elif not job.params.use_beam_search:
            for sequence in [sequence for sequence in job.sequences if sequence.index == index]:
                self.queues.end(job, sequence, Ended(job.id, index, "abort"))

    def fail_client(self, client: Hashable, error: Error) -> None:
        for job in list(self.queues.jobs.get(client, {}).values()):
            self.queues.finish(job, error)

    def take_outputs(self) -> dict[Hashable, Outputs]:
        outputs = dict(self.queues.outputs)
        self.queues.outputs.clear()
        return outputs

    def take_constraints(self) -> list[CompileConstraint | ReleaseConstraint]:
        """To be sent after the steps that are planned so far."""
        constraints = self.queues.constraints
        messages, constraints.messages = constraints.messages, []
        return messages

    def take_adapter_loads(self) -> list[LoadAdapter]:
        """Likewise."""
        adapters = self.queues.adapters
        messages, adapters.messages = adapters.messages, []
        return messages

    def plan(self) -> Step | None:
        """The next step, if there is work and the workers have room for it."""
        if not self._has_room():
            return None
        plan = Plan(self._info.max_num_batched_tokens, self._images)
        if self._needs_trial:
            self._needs_trial, plan.step = False, trial_step(self._info)
        elif self._continue_running(plan):
            self._admit_waiting(plan)
            if self._drafts is not None:
                self._drafts.offer(plan)
        if not plan.jobs and not plan.step.seq_ids:
            return None
        self.in_flight.append(plan)
        return plan.step

    def apply(self, result: StepResult) -> Counts:
        """Take the result of the oldest step in flight."""
        plan = self.in_flight.popleft()
        if self._drafts is not None:
            self._drafts.record(plan, result)
        apply_result(self.queues, plan, result, workers_know_samples=self._stages == 1)
        return plan.counts

    def compiled(self, message: ConstraintCompiled) -> None:
        self._end_wait(self.queues.constraints.compiled(message), message.error)

    def loaded(self, message: AdapterLoaded) -> None:
        self._end_wait(self.queues.adapters.loaded(message), message.error)

    def lose_workers(self) -> None:
        """Start over from the tokens alone."""
        self._crashes.record({job for plan in self.in_flight for job in plan.jobs} | self.queues.adapters.loading_jobs)
        self.queues.start_over()
        self.in_flight.clear()
        self._images.forget()
        self._needs_trial = True

    def _end_wait(self, jobs: list[Job], error: str | None) -> None:
        for job in jobs:
            if error is None:
                self.queues.enqueue(job)
            else:
                self.queues.finish(job, Error("invalid_request", error))

    def _has_room(self) -> bool:
        if not self.in_flight:
            return True
        if self._crashes.suspect is not None or not self.in_flight[0].jobs:  # a suspect or a trial runs alone
            return False
        if self._stages > 1:
            return len(self.in_flight) < self._stages
        if len(self.in_flight) > 1:
            return False
        # Beams need the last result. Planning ahead without them would halve their rate.
        return not any(job.params.use_beam_search for job in self.in_flight[0].jobs)

    def _continue_running(self, plan: Plan) -> bool:
        """Returns whether all fitted. The last job in rank makes room, so the first always advances."""
        queues, running = self.queues, self.queues.running
        self._crashes.review_suspect()
        # Each stage of a pipeline gets its share of the sequences.
        share = math.ceil((self._info.max_num_seqs - len(queues.free_seq_ids)) / self._stages)
        index, preemptions = 0, queues.num_preemptions
        priority = None  # of the jobs being served
        while index < len(running) and plan.budget > 0 and len(plan.rows) < share:
            job = running[index]
            if job.priority != priority:  # waiting jobs that are more urgent come first
                priority = job.priority
                self._admit_waiting(plan, more_urgent_than=priority)
                index = bisect_left(running, priority, key=lambda other: other.priority)
            elif self._only_decode(job, plan) or self._schedule(job, plan):
                index += 1
            else:
                self._preempt_last()
        return queues.num_preemptions == preemptions

    def _preempt_last(self) -> None:
        self.queues.pause(self.queues.running[-1])
        self.queues.num_preemptions += 1

    def _admit_waiting(self, plan: Plan, more_urgent_than: float = math.inf) -> None:
        """Start waiting jobs in their order. They may preempt jobs of that priority or later: `plan` has none."""
        queues = self.queues
        while plan.budget > 0:
            if (deferred := queues.constraints.take_deferred()) is not None:
                queues.enqueue(deferred)
            for ready in queues.adapters.assign():
                queues.enqueue(ready)
            job = queues.waiting.peek()
            if job is None or job.priority >= more_urgent_than:
                return
            if not self._crashes.may_start(job) or any(job in earlier.jobs for earlier in self.in_flight):
                return
            if not (queues.adapters.acquire(job) and queues.constraints.acquire(job)):
                queues.waiting.discard(job)
                continue
            hit = self._kv.find(job)
            whole = job.prompt_length if self._info.whole_prompts else 0 if hit.cross else job.cross_length
            if not plan.fits_encoder(whole):
                return
            while not self._fits(job, hit):
                may_preempt = self._config.admission_policy != "no-evict"
                if not (may_preempt and queues.running and queues.running[-1].priority >= more_urgent_than):
                    return
                self._preempt_last()
            self._admit(job, plan, hit)

    def _fits(self, job: Job, hit: Hit) -> bool:
        queues, kv = self.queues, self._kv
        if self._config.admission_policy == "no-evict" and queues.promised_blocks + job.worst_blocks > kv.pool.size:
            return False
        return job.num_seqs <= len(queues.free_seq_ids) and kv.has_room(job, hit)

    def _admit(self, job: Job, plan: Plan, hit: Hit) -> None:
        queues, kv = self.queues, self._kv
        kv.admit(job, hit)
        first, source = job.sequences[0], job.request.encoder_token_ids
        cached = first.computed + (len(source) if hit.cross else 0)
        plan.counts.cache_queries += len(first.tokens) + len(source)
        plan.counts.cache_hits += cached
        if not job.started:
            queues.outputs[job.client].started.append(Started(job.id, cached))
        queues.run(job)
        plan.jobs.add(job)
        self._schedule(job, plan)
        if job.cross_length and not hit.cross:
            image = job.request.images[0] if job.request.images else None
            encode = Encode(job.root, source, image, job.cross_blocks, adapter_slot=job.adapter_slot)
            plan.add_encoder(encode, job.cross_length)

    def _schedule(self, job: Job, plan: Plan) -> bool:
        """Add the job's next tokens to the plan; or add nothing and return False, if blocks are short."""
        kv, first = self._kv, job.sequences[0]
        if not job.forked and first.computed == job.prompt_length - 1:
            job.forked = True
            for sibling in job.sequences[1:]:
                kv.fork(sibling, first)
        sequences = job.sequences if job.forked else [first]

        work, budget = [], plan.budget
        for sequence in sequences:
            count = self._next_chunk(job, sequence, plan, budget)
            if count:
                kv.trim(sequence, sequence.computed)
            work.append((sequence, count))
            budget -= count
        if budget == plan.budget:
            return True
        if kv.cost([(sequence, count + sequence.reserved) for sequence, count in work if count]) > kv.pool.num_free:
            return False

        for sequence, count in work:
            if sequence.seq_id is None:
                sequence.seq_id = job.spare_seq_ids.pop()
            plan.add_sequence(job, sequence, sequence.seq_id)
            if count and job.images:
                count = plan.add_images(job, sequence.computed, count)
            if count:
                kv.grow(job, sequence, sequence.seq_id, count + sequence.reserved, plan.step)
                plan.add_row(job, sequence, sequence.seq_id, count)
                kv.publish(job, sequence)
        return True

    def _only_decode(self, job: Job, plan: Plan) -> bool:
        """Add the next token of a job with one sequence, if it needs no new block and no edit. Otherwise return False.

        Most rows are of this kind, and `_schedule` would take several times as long over each.
        """
        sequence = job.sequences[0]
        if len(job.sequences) > 1 or self._stages > 1 or sequence.reserved or sequence.seq_id is None:
            return False
        known, position = len(sequence.tokens), sequence.computed
        at_last_token = position == known + sequence.pending - 1
        generating = job.prompt_length <= position < job.max_positions
        block_has_room = position % self._info.block_size > 0
        if not (at_last_token and generating and block_has_room and sequence.sent == known):
            return False
        plan.jobs.add(job)
        plan.add_row(job, sequence, sequence.seq_id, 1)
        return True

    def _next_chunk(self, job: Job, sequence: Sequence, plan: Plan, budget: int) -> int:
        """How many of its own tokens the sequence computes in this step."""
        if sequence.pending and self._stages > 1:  # the first stage learns the token only from the core
            return 0
        # The last token of the prompt is left for each fork, which needs its own logits there.
        limit = job.max_positions - sequence.reserved if job.forked else job.prompt_length - 1
        start = sequence.computed
        if self._info.whole_prompts:
            return limit - start if plan.fits_encoder(limit - start) else 0
        end = min(len(sequence.tokens) + sequence.pending, limit, start + budget)
        if self._kv.states:
            end = self._kv.states.chunk_end(job, start, end)
        if self._info.bidirectional_images:
            end = plan.whole_images_end(job, start, end)
        return max(0, end - start)
