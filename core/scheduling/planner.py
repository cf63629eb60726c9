"""Which tokens a step computes.

A sequence has tokens known and tokens computed. Each step spends one budget on the difference, most
urgent and then oldest job first, so prefill, decoding, cache hits and recomputation are one path.
"""

import math
from bisect import bisect_left
from copy import copy

from tercet.core.cache.prefixes import Hit
from tercet.core.config import EngineConfig
from tercet.core.protocol.messages import EngineInfo, Started
from tercet.core.protocol.steps import Encode
from tercet.core.requests.jobs import Job, Sequence
from tercet.core.scheduling.crashes import CrashTracker
from tercet.core.scheduling.pacing import Allowance, Pacer, is_decoding
from tercet.core.scheduling.pipeline import Pipeline
from tercet.core.scheduling.plan import Plan
from tercet.core.scheduling.queues import Queues


class Planner:
    def __init__(
        self,
        config: EngineConfig,
        info: EngineInfo,
        queues: Queues,
        pipeline: Pipeline,
        crashes: CrashTracker,
        pacer: Pacer | None,
    ) -> None:
        self._info = info
        self._queues = queues
        self._kv = queues.kv
        self._pipeline = pipeline
        self._crashes = crashes
        self._pacer = pacer
        self._allowance: Allowance | None = None  # of the plan that is being filled
        self._may_preempt = config.admission_policy != "no-evict"
        self._offloads = bool(config.kv_offloading_size)

    def fill(self, plan: Plan) -> bool:
        """Returns whether all running jobs fitted.

        If one was preempted, no other is admitted in its place.
        """
        self._crashes.review_suspect()
        if self._pacer is not None:
            self._allowance = self._pacer.allowance(self._queues.running, plan.budget)
        preemptions = self._queues.num_preemptions
        self._continue_running(plan)
        if self._queues.num_preemptions > preemptions:
            return False
        self._admit_waiting(plan)
        return True

    def _continue_running(self, plan: Plan) -> None:
        """The last job in rank makes room, so the first always advances."""
        running = self._queues.running
        share = self._pipeline.share(self._queues.num_running_sequences)
        index = 0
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

    def _admit_waiting(self, plan: Plan, more_urgent_than: float = math.inf) -> None:
        """Start waiting jobs in their order.

        They may preempt jobs of that priority or later: `plan` has none.
        """
        while plan.budget > 0 and not (self._allowance and self._allowance.is_spent):
            job = self._queues.next_waiting()
            if job is None or job.priority >= more_urgent_than:
                return
            if not self._crashes.may_start(job) or self._is_in_flight(job):
                return
            if not self._queues.acquire_needs(job):
                continue
            hit = self._kv.find(job)
            if not plan.fits_whole(self._unsplittable_tokens(job, hit)):
                return
            if not self._fits(job, hit):
                if not self._make_room(more_urgent_than):
                    return
            elif self._offloads and self._queues.fetches.begin(job, hit):
                self._queues.waiting.discard(job)
            else:
                self._admit(job, plan, hit)

    def _is_in_flight(self, job: Job) -> bool:
        return any(job in plan.jobs for plan in self._pipeline.in_flight)

    def _unsplittable_tokens(self, job: Job, hit: Hit) -> int:
        """The tokens that must be computed in one step."""
        if self._info.whole_prompts:
            return job.prompt_length
        if hit.cross:
            return 0
        return job.cross_length

    def _make_room(self, priority: float) -> bool:
        """Preempt a job of that priority or later, if there is one.

        A hit must be found anew after that, as the job's blocks may take the place of equal ones in the cache.
        """
        running = self._queues.running
        if not self._may_preempt or not running or running[-1].priority < priority:
            return False
        self._preempt_last()
        return True

    def _fits(self, job: Job, hit: Hit) -> bool:
        """Beside the jobs that run, and those whose offloaded prefixes are being fetched."""
        queues = self._queues
        fetches = queues.fetches
        promised = queues.promised_blocks + fetches.promised_blocks
        if not self._may_preempt and promised + job.worst_blocks > self._kv.pool.size:
            return False
        if job.num_seqs + fetches.kept_seqs > len(queues.free_seq_ids):
            return False
        return self._kv.blocks_to_admit(job, hit) + fetches.kept_blocks <= self._kv.pool.num_free

    def _preempt_last(self) -> None:
        self._queues.pause(self._queues.running[-1])
        self._queues.num_preemptions += 1

    def _admit(self, job: Job, plan: Plan, hit: Hit) -> None:
        self._kv.admit(job, hit)
        first = job.sequences[0]
        source = job.request.encoder_token_ids
        cached = self._kv.prefixes.cached_tokens(job, hit)
        queries = len(first.tokens) + len(source)
        plan.counts.cache_queries += queries
        plan.counts.cache_hits += cached
        if self._offloads:
            loaded = self._queues.fetches.loaded_tokens(job, hit)
            plan.counts.offload_queries += queries - cached + loaded
            plan.counts.offload_hits += loaded
        if not job.started:
            self._queues.outputs[job.client].started.append(Started(job.id, cached))
        self._queues.run(job)
        plan.jobs.add(job)
        self._schedule(job, plan)
        if job.cross_length and not hit.cross:
            image = next(iter(job.request.images), None)
            encode = Encode(job.root, source, image, job.cross_blocks, adapter_index=job.adapter_index)
            plan.add_encoder(encode, job.cross_length)

    def _only_decode(self, job: Job, plan: Plan) -> bool:
        """Add the next token of a job with one sequence, if it needs no new block and no edit.

        Otherwise return False.

        Most rows are of this kind, and `_schedule` would take several times as long over each.
        """
        sequence = job.sequences[0]
        if len(job.sequences) > 1 or sequence.reserved or sequence.seq_id is None:
            return False
        known = len(sequence.tokens)
        position = sequence.computed
        at_last_token = position == known + sequence.pending - 1
        generating = job.prompt_length <= position < job.max_positions
        block_has_room = position % self._info.block_size > 0
        if not (at_last_token and generating and block_has_room and sequence.sent == known):
            return False
        if self._kv.states:  # drafts may have left its state in the cache
            self._kv.states.own(sequence, plan.step)
        plan.jobs.add(job)
        plan.add_row(job, sequence, sequence.seq_id, 1)
        return True

    def _schedule(self, job: Job, plan: Plan) -> bool:
        """Add the job's next tokens to the plan; or add nothing and return False, if blocks are short."""
        unspent = copy(self._allowance)
        chunks = self._next_chunks(job, plan)
        growth = [(sequence, count + sequence.reserved) for sequence, count in chunks if count]
        if not growth:
            return True
        for sequence, _ in growth:
            self._kv.trim(sequence, sequence.computed)
        if self._kv.cost(growth) > self._kv.pool.num_free:
            self._allowance = unspent
            return False
        for sequence, count in chunks:
            self._add_chunk(job, sequence, count, plan)
        return True

    def _next_chunks(self, job: Job, plan: Plan) -> list[tuple[Sequence, int]]:
        """The sequences that can compute now, each with its number of tokens, which may be 0."""
        first = job.sequences[0]
        if not job.forked and first.computed == job.prompt_length - 1:
            job.forked = True
            for sibling in job.sequences[1:]:
                self._kv.fork(sibling, first)
        if not job.forked:  # the last token of the prompt is left for each fork, which needs its own logits there
            return [(first, self._chunk_length(job, first, plan, plan.budget, job.prompt_length - 1))]
        chunks = []
        budget = plan.budget
        for sequence in job.sequences:
            count = self._chunk_length(job, sequence, plan, budget, job.max_positions - sequence.reserved)
            chunks.append((sequence, count))
            budget -= count
        return chunks

    def _chunk_length(self, job: Job, sequence: Sequence, plan: Plan, budget: int, limit: int) -> int:
        """How many of its own tokens the sequence computes in this step, up to the position `limit`."""
        start = sequence.computed
        if self._info.whole_prompts:
            whole = limit - start
            return whole if plan.fits_whole(whole) else 0
        end = min(len(sequence.tokens) + sequence.pending, limit, start + budget)
        allowance = None if is_decoding(job, sequence) else self._allowance
        if allowance is not None and start < end:
            end = start + allowance.chunk_length(start, end - start)
        if self._kv.states:
            end = self._kv.states.chunk_end(job, start, end)
        if self._info.bidirectional_images:
            end = plan.whole_images_end(job, start, end)
        if allowance is not None and start < end:
            allowance.spend(start, end - start)
        return max(0, end - start)

    def _add_chunk(self, job: Job, sequence: Sequence, count: int, plan: Plan) -> None:
        if sequence.seq_id is None:
            sequence.seq_id = job.spare_seq_ids.pop()
        plan.add_sequence(job, sequence, sequence.seq_id)
        if count and job.images:
            count = plan.add_images(job, sequence.computed, count)
        if count:
            self._kv.grow(job, sequence, sequence.seq_id, count + sequence.reserved, plan.step)
            plan.add_row(job, sequence, sequence.seq_id, count)
            self._kv.publish(job, sequence)
