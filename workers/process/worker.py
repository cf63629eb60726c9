"""A worker's life: load the model, report ready, then run steps until it is ended."""

import gc
from concurrent.futures import Future

from tercet.core.protocol import steps
from tercet.workers.process.link import Link
from tercet.workers.process.startup import start_runner
from tercet.workers.step.runner import PendingStep


class Worker:
    def __init__(self, link: Link, rank: int) -> None:
        self._link = link
        self._running: PendingStep | None = None  # the step that the device is working on
        self._compiling: dict[int, Future[None]] = {}
        while not isinstance(load := link.receive(), steps.Load):
            pass
        self._runner, info = start_runner(load.config, rank, load.rendezvous)
        gc.freeze()  # or each full collection would walk all of torch and transformers, in the middle of a step
        link.loading = False
        link.send(steps.Ready(info))

    def run(self) -> None:
        while True:
            if self._running is not None and self._running.fence.passed():
                self._report_step()
            self._report_grammars()
            match self._link.receive(0 if self._running else 2 if self._compiling else None):
                case steps.Step() as step:
                    # A GPU gets this step's forward pass before the host waits for the last step's tokens.
                    forward = self._runner.forward(step)
                    self._report_step()
                    self._running = self._runner.sample(forward)
                case steps.CompileConstraint(key, params):
                    assert self._runner.sampler is not None
                    self._compiling[key] = self._runner.sampler.prepare(params)

    def _report_step(self) -> None:
        if self._running is not None:
            self._link.send(self._running.finish())
            self._running = None

    def _report_grammars(self) -> None:
        for key in [key for key, future in self._compiling.items() if future.done()]:
            error = self._compiling.pop(key).exception()
            self._link.send(steps.ConstraintCompiled(key, None if error is None else str(error)))
