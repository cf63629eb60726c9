"""A worker's life: load the model, report ready, then run steps until it is ended."""

import gc

from tercet.checkpoints.files import keep_commits
from tercet.core.protocol import steps
from tercet.core.protocol.provenance import Provenance
from tercet.workers.process.drafts import measure_costs
from tercet.workers.process.link import Link
from tercet.workers.process.startup import loaded_parts, start_runner
from tercet.workers.step.runner import PendingStep

COMPILING_POLL_MS = 2


class Worker:
    def __init__(self, link: Link, rank: int) -> None:
        self._link = link
        self._running: PendingStep | None = None  # the step that the device is working on
        while not isinstance(load := link.receive(), steps.Load):
            pass
        keep_commits(load.commits)
        self._runner, info = start_runner(load.config, rank, load.rendezvous, load.adapter_store)
        provenance = Provenance(load.commits, loaded_parts(self._runner, info))
        budget = info.max_num_batched_tokens
        costs = measure_costs(self._runner, info.max_model_len, budget) if self._runner.proposer else None
        gc.freeze()  # or each full collection would walk all of torch and transformers, in the middle of a step
        link.loading = False
        link.send(steps.Ready(info, costs, provenance))

    def run(self) -> None:
        constraints = self._runner.sampler.constraints if self._runner.sampler else None
        while True:
            if self._running is not None and self._running.fence.passed():
                self._report_step()
            timeout_ms = None
            if constraints is not None:
                for report in constraints.take_reports():
                    self._link.send(report)
                timeout_ms = COMPILING_POLL_MS if constraints.is_compiling else None
            match self._link.receive(0 if self._running else timeout_ms):
                case steps.Step() as step:
                    if step.max_drafts:  # where its rows begin, and their drafts, depend on the last step's tokens
                        self._report_step()
                    # Otherwise a GPU gets this step's forward pass before the host waits for those tokens.
                    forward = self._runner.forward(step)
                    self._report_step()
                    self._running = self._runner.sample(forward)
                case steps.LoadAdapter() as load:
                    self._report_step()
                    self._link.send(self._runner.load_adapter(load))
                case steps.CompileConstraint(key, constraint) if constraints is not None:
                    constraints.hold(key, constraint)
                case steps.ReleaseConstraint(key) if constraints is not None:
                    constraints.release(key)

    def _report_step(self) -> None:
        if self._running is not None:
            self._link.send(self._running.finish())
            self._running = None
