"""A simulation whose worker always has the next step before the last has finished, as one with a GPU does."""

import contextlib
from collections import Counter, deque
from types import SimpleNamespace
from unittest.mock import patch

import msgspec

from tercet.core.protocol.steps import Step, StepResult
from tercet.workers.process.worker import Worker
from tercet.workers.transfer import Fence
from tests.core.simulation import Simulation


class Overlapping(Simulation):
    """The worker process's own code begins each step.

    `tally` counts the steps with drafts that came while another was running: all of them ("steps"), the times that the
    host waited for the device before it had launched their forward pass ("waits"), and those "shifted" on the device.
    """

    def __init__(self, info, worker, watch=lambda step: contextlib.nullcontext(), **options):
        super().__init__(info, worker, **options)
        self.tally = Counter()
        self._watch = watch
        self._results = deque()
        self._process = Worker.__new__(Worker)
        link = SimpleNamespace(send=self._results.append)
        vars(self._process).update(_runner=worker.runner, _link=link, _offloader=None, _running=None)

    def run_step(self, step):
        if self._process._running is None:
            self._begin(step)
        if self.sent and isinstance(self.sent[0], bytes):
            self._begin(msgspec.msgpack.decode(self.sent[0], type=Step))
        else:
            self._process._report_step()
        return msgspec.msgpack.decode(msgspec.msgpack.encode(self._results.popleft()), type=StepResult)

    def crash(self):
        self._process._running = None
        super().crash()

    def _begin(self, step):
        runner = self.worker.runner
        forward = runner.forward
        is_counted = bool(step.max_drafts) and self._process._running is not None

        def counted_forward(*arguments):
            pending = forward(*arguments)
            if is_counted:
                self.tally.update(steps=1, waits=wait.call_count, shifted=pending._is_shifted)
            return pending

        with patch.object(Fence, "wait") as wait, patch.object(runner, "forward", counted_forward), self._watch(step):
            self._process._begin_step(step)
