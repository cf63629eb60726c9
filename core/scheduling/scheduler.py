"""The scheduler: requests and the workers' answers in, steps, commands and outputs out.

It has no sockets and no clock. `planner.py` decides what a step holds, and `results.py` applies
what it brings.
"""

import itertools
from collections.abc import Hashable

from tercet.core.cache.embeddings import ImageCache
from tercet.core.cache.kv import KVCache
from tercet.core.config import EngineConfig
from tercet.core.protocol.capacity import image_cache_capacity
from tercet.core.protocol.errors import QueueFullError
from tercet.core.protocol.messages import (
    Counts,
    Ended,
    EngineInfo,
    Error,
    Outputs,
    Request,
    RequestId,
    Started,
)
from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.seeds import SeedSource
from tercet.core.protocol.steps import DraftCosts, Step, StepResult
from tercet.core.protocol.validation import resolve
from tercet.core.requests.jobs import Job
from tercet.core.scheduling.commands import Commands
from tercet.core.scheduling.controls import ControlQueue
from tercet.core.scheduling.crashes import CrashTracker, trial_step
from tercet.core.scheduling.draft_policy import DraftPolicy
from tercet.core.scheduling.pacing import Pacer
from tercet.core.scheduling.pipeline import Pipeline
from tercet.core.scheduling.plan import Plan
from tercet.core.scheduling.planner import Planner
from tercet.core.scheduling.queues import Queues
from tercet.core.scheduling.results import apply_result, end_without_tokens
from tercet.core.scheduling.saves import Saves

BYTES_PER_TOKEN = 40  # a Python int, and its place in a list


class Scheduler:
    def __init__(
        self, config: EngineConfig, info: EngineInfo, draft_costs: DraftCosts | None = None, times_steps: bool = False
    ) -> None:
        self._config = config
        self._info = info
        self._kv = KVCache(info, caching=config.enable_prefix_caching and not info.whole_prompts)
        self._images = ImageCache(image_cache_capacity(info))
        self._pipeline = Pipeline(config.pipeline_parallel_size)
        self.in_flight = self._pipeline.in_flight
        self.commands = Commands()
        keeps_answers = config.speculation is not None and config.speculation.keeps_answers
        self.queues = Queues(self._kv, self.commands, info.max_num_seqs, config.max_loras, keeps_answers=keeps_answers)
        self._crashes = CrashTracker(self.queues)
        self._pacer: Pacer | None = None
        # An encoder-decoder's long prompt goes to its encoder, which cannot be split.
        splits_prompts = not (info.encoder or info.whole_prompts)
        if times_steps and splits_prompts and config.max_num_batched_tokens is None:
            self._pacer = Pacer(config.pipeline_parallel_size)
        self._planner = Planner(config, info, self.queues, self._pipeline, self._crashes, self._pacer)
        self._drafts: DraftPolicy | None = None
        if draft_costs is not None and draft_costs.head_length:
            self._drafts = DraftPolicy(draft_costs.head_length, draft_costs, self._kv)
        elif draft_costs is not None and config.speculation is not None:
            self._drafts = DraftPolicy(config.speculation.num_speculative_tokens, draft_costs, self._kv)
        self.saves: Saves | None = None
        if config.kv_offloading_size:
            self.saves = Saves(self._kv, self.commands, self.queues.offload_counts)
        self._keys = itertools.count()
        self._seeds = SeedSource(config.seed)
        self.controls = ControlQueue(self.queues, self.commands, self._is_quiet, self._forget_cached)
        self._needs_trial = False

    def add(self, client: Hashable, request: Request, frame_bytes: int = 0) -> None:
        """Queue a request whose id is new, or raise a `TercetError`."""
        request, params = resolve(request, self._info)
        size = frame_bytes + _held_tokens(request, params) * BYTES_PER_TOKEN
        self._check_room(size)
        params = self._seeds.seeded(params)
        job = Job(next(self._keys), client, request, params, self._info, size, self._pipeline.runs_ahead(params))
        self.queues.add(job)
        if job.max_tokens == 0 and not job.needs_prompt_logprobs:
            self.queues.outputs[client].started.append(Started(job.id, 0))
            end_without_tokens(self.queues, job, "length")

    def abort(self, client: Hashable, request_id: RequestId, index: int | None = None) -> None:
        job = self.queues.find(client, request_id)
        if job is None:
            return
        if index is None:
            end_without_tokens(self.queues, job, "abort")
        elif not job.params.use_beam_search:
            for sequence in list(job.sequences):
                if sequence.index == index:
                    self.queues.end(job, sequence, Ended(job.id, index, "abort"))

    def fail_client(self, client: Hashable, error: Error) -> None:
        for job in list(self.queues.jobs.get(client, {}).values()):
            self.queues.finish(job, error)

    def take_outputs(self) -> dict[Hashable, Outputs]:
        outputs = dict(self.queues.outputs)
        self.queues.outputs.clear()
        return outputs

    def plan(self) -> Step | None:
        """The next step, if there is work and the workers have room for it.

        Call it until it returns None. The commands that there are before these calls go to the
        workers before the steps, and the others after them.
        """
        if not self._needs_trial:
            self.controls.advance()
        step = self._next_step()
        if self.saves is not None:
            if step is None:
                self.saves.send()
            else:
                step.withdrawn = self.saves.take_withdrawn()
        return step

    def apply(self, result: StepResult) -> Counts:
        """Take the result of the oldest step in flight."""
        plan = self.in_flight.popleft()
        if self._drafts is not None:
            self._drafts.record(plan, result)
        if self._pacer is not None:
            self._pacer.record(plan, result.seconds)
        apply_result(self.queues, plan, result)
        return plan.counts

    def lose_workers(self) -> None:
        """Start over from the tokens alone."""
        self._crashes.record(self._jobs_at_the_workers())
        self.queues.start_over()
        self.commands.clear()
        if self.saves is not None:
            self.saves.lose_workers()
        self.in_flight.clear()
        self._images.forget()
        self._needs_trial = True
        self.controls.lose_workers()

    def _is_quiet(self) -> bool:
        is_saving = self.saves is not None and self.saves.is_busy
        return not (self.in_flight or is_saving or self.queues.fetches.under_way)

    def _forget_cached(self) -> None:
        self._kv.forget()
        self.queues.fetches.forget()
        self.queues.answers.clear()
        self._images.forget()

    def _next_step(self) -> Step | None:
        if self._one_step_runs_alone() or not self._pipeline.has_room():
            return None
        plan = Plan(self._info.max_num_batched_tokens, self._images)
        if self._needs_trial:
            self._needs_trial = False
            plan.step = trial_step(self._info)
        elif self.controls.allows_steps:
            all_fitted = self._planner.fill(plan)
            if all_fitted and self._drafts is not None:
                self._drafts.offer(plan)
        if not plan.jobs and not plan.step.seq_ids:
            return None
        plan.step.answers, self.queues.answers = self.queues.answers, []
        self.in_flight.append(plan)
        return plan.step

    def _check_room(self, size: int) -> None:
        queues = self.queues
        if queues.num_jobs >= self._config.max_queued_requests:
            raise QueueFullError(f"The engine already holds {queues.num_jobs:,} requests. Try again later.")
        if queues.num_jobs and queues.num_bytes + size > self._config.max_queued_bytes:
            raise QueueFullError(f"The engine already holds {queues.num_bytes:,} bytes of requests. Try again later.")

    def _one_step_runs_alone(self) -> bool:
        """A suspect's step does, and so does the trial step, which has no jobs."""
        if not self.in_flight:
            return False
        return self._crashes.suspect is not None or not self.in_flight[0].jobs

    def _jobs_at_the_workers(self) -> set[Job]:
        jobs = {job for plan in self.in_flight for job in plan.jobs}
        jobs |= {fetch.job for fetch in self.queues.fetches.under_way if fetch.is_load}
        for resource in self.queues.resources:
            if resource.can_crash_workers:
                jobs |= resource.unanswered_jobs
        return jobs


def _held_tokens(request: Request, params: TokenParams) -> int:
    """The request has the prompt, and each of its sequences has a copy."""
    copies = 1 + (params.best_of or 1)
    tokens = copies * len(request.prompt_token_ids) + len(request.encoder_token_ids)
    if request.resume is not None:
        tokens += sum(len(sample.token_ids) for sample in request.resume.samples)
    return tokens
