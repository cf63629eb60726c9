"""A worker's life: load the model, report ready, then run steps and commands until it is ended."""

import contextlib
import gc
import time

from tercet.checkpoints.files import keep_commits
from tercet.core.protocol import steps
from tercet.core.protocol.controls import CheckWeights, LoadWeights, ResetPrefixCache
from tercet.core.protocol.provenance import Provenance
from tercet.core.transport.machine import release_freed_memory
from tercet.workers.offload import start_offloader
from tercet.workers.offload.setup import identity
from tercet.workers.process.description import loaded_parts
from tercet.workers.process.draft_costs import measure_costs
from tercet.workers.process.link import Link
from tercet.workers.process.startup import start_runner
from tercet.workers.step.runner import PendingStep
from tercet.workers.weights.keeper import WeightKeeper

BACKGROUND_POLL_MS = 2  # while a constraint compiles, or KV is copied
IDLE_MS = 2000  # without a message, after which the memory that steps have freed goes back to the system


class Worker:
    def __init__(self, link: Link, rank: int) -> None:
        self._link = link
        self._rank = rank
        self._running: PendingStep | None = None  # the step that the device is working on
        self._step_seconds = 0.0  # that the host has spent on it
        load = self._wait_for_load()
        keep_commits(load.commits)
        self._runner, info = start_runner(load.config, rank, load.rendezvous, load.adapter_store, load.weights)
        self._keeper = WeightKeeper(self._runner)
        sampler = self._runner.sampler
        self._constraints = None if sampler is None else sampler.constraints
        ready = steps.Ready(
            info, provenance=Provenance(load.commits, loaded_parts(self._runner, info), dtype=info.dtype)
        )
        ready.times_steps = self._runner.ops.device.type == "cpu"
        if self._runner.proposer is not None:
            ready.draft_costs = measure_costs(self._runner, info.max_model_len, info.max_num_batched_tokens)
        self._offloader = start_offloader(self._runner, info, rank)
        gc.freeze()  # or each full collection would walk all of torch and transformers, in the middle of a step
        link.loading = False
        self._ready = ready
        self._weight_bytes = self._runner.model.weight_bytes
        link.send(ready)
        release_freed_memory()

    def run(self) -> None:
        while True:
            if self._running is not None and self._running.fence.passed():
                self._report_step()
            self._report_constraints()
            self._report_copies()
            match self._next_message():
                case steps.Step() as step:
                    self._begin_step(step)
                case steps.WorkerCommand(key, action):
                    self._obey(key, action)
                case steps.Release(key) if self._constraints is not None:
                    self._constraints.release(key)

    def _next_message(self) -> steps.ToWorker | None:
        if (timeout_ms := self._timeout_ms()) is not None:
            return self._link.receive(timeout_ms)
        if not self._link.has_message(IDLE_MS):
            release_freed_memory()
        return self._link.receive()

    def _wait_for_load(self) -> steps.Load:
        while True:
            message = self._link.receive()
            if isinstance(message, steps.Load):
                return message

    def _timeout_ms(self) -> int | None:
        """How long to wait for a message before looking at what is under way."""
        if self._running is not None:
            return 0
        if self._constraints is not None and self._constraints.is_compiling:
            return BACKGROUND_POLL_MS
        if self._offloader is not None and self._offloader.is_busy:
            return BACKGROUND_POLL_MS
        return None

    def _begin_step(self, step: steps.Step) -> None:
        if self._offloader is not None:
            self._offloader.before_step(step)
        if self._runner.must_wait(step, self._running):
            self._report_step()
        # Otherwise a GPU gets this step's forward pass before the host waits for those tokens.
        began = time.perf_counter()
        forward = self._runner.forward(step, self._running)
        self._report_step()
        self._running = self._runner.sample(forward)
        self._step_seconds = time.perf_counter() - began

    def _obey(self, key: int, action: steps.Action) -> None:
        error = None
        match action:
            case steps.CompileConstraint(constraint) if self._constraints is not None:
                self._constraints.hold(key, constraint)
                return  # `_report_constraints` answers
            case steps.LoadAdapter():
                self._report_step()
                with self._offloader.paused() if self._offloader else contextlib.nullcontext():
                    error = self._runner.load_adapter(action)
            case ResetPrefixCache():
                self._runner.forget_cached()
                if self._offloader is not None and action.reset_external:
                    self._offloader.obey(key, action)
                    return  # `_report_copies` answers
            case CheckWeights(weights):
                self._report_step()
                error = self._keeper.check(weights)
            case LoadWeights(weights):
                self._report_step()
                self._runner.forget_cached()
                self._keeper.load(weights)
                if self._offloader is not None:
                    self._offloader.store.switch(identity(self._runner, self._rank))
            case steps.SetActivity(activity):
                self._report_step()
                self._runner.forget_cached()
                error = self._keeper.set_activity(activity)
            case steps.Offload() | steps.FindOffloaded() | steps.LoadOffloaded() if self._offloader is not None:
                self._offloader.obey(key, action)
                return
        self._report_size()
        self._link.send(steps.CommandDone(key, error))

    def _report_size(self) -> None:
        """New weights may be of another type than the old."""
        if growth := self._runner.model.weight_bytes - self._weight_bytes:
            self._weight_bytes += growth
            self._ready.info.weight_bytes += growth
            self._link.send(self._ready)

    def _report_step(self) -> None:
        if self._running is not None:
            result = self._running.finish()
            result.seconds = self._step_seconds
            self._link.send(result)
            self._running = None

    def _report_copies(self) -> None:
        if self._offloader is not None and self._offloader.is_busy:
            for answer in self._offloader.take_answers():
                self._link.send(answer)

    def _report_constraints(self) -> None:
        if self._constraints is not None:
            for report in self._constraints.take_reports():
                self._link.send(report)
