"""The real scheduler and a real worker in this process, stepped by hand."""

import time
from unittest.mock import patch

from tercet.core.config import EngineConfig
from tercet.core.protocol.steps import Load, WorkerCommand
from tercet.workers.process.worker import Worker
from tests.core.simulation import Simulation, request

OPTIONS = {"device": "cpu", "skip_tokenizer_init": True, "num_kv_blocks": 64, "max_model_len": 128, "max_num_seqs": 4}
PROMPT = list(range(6, 56))


class ListLink:
    def __init__(self, load):
        self.load, self.sent = load, []
        self.send = self.sent.append

    def receive(self):
        return self.load


class Engine(Simulation):
    def __init__(self, model, weights=None, **options):
        self.config = EngineConfig(model=str(model), **OPTIONS | options)
        ready = self._start(weights)
        super().__init__(ready.info, self, **options)
        self.versions = {}  # by request: each with the number of its first sample's tokens before it
        self._keys = iter(range(1000, 2000))

    def _start(self, weights):
        self._link = ListLink(Load(self.config, "", weights=weights))
        with patch("gc.freeze"), patch("tercet.workers.process.worker.measure_costs"):
            self.process = Worker(self._link, 0)
        self.runner = self.process._runner
        return self._link.sent.pop()

    def restarted(self):
        self._start(self.scheduler.controls.weights)
        return self

    def run_step(self, step):
        return self.runner.sample(self.runner.forward(step)).finish()

    def complete(self):
        if self.sent and isinstance(command := self.sent[0], WorkerCommand):
            self.sent.popleft()
            self.process._obey(command.key, command.action)
            while not self._link.sent:
                time.sleep(0.001)
                self.process._report_copies()
            self.scheduler.commands.answer(self._link.sent.pop())
            self._link.sent.clear()
        else:
            super().complete()

    def listen(self):
        for outputs in self.scheduler.queues.outputs.values():
            for each in outputs.versions:
                count = len(self.heard[each.id].tokens.get(0, ()))
                self.versions.setdefault(each.id, []).append((count, each.weight_version))
        super().listen()

    def control(self, action):
        """Returns the error, if there is one."""
        answers = []
        self.scheduler.controls.add(action, answers.append)
        for _ in range(200):
            self.advance()
            if answers:
                return answers[0]
        raise AssertionError("the control was not answered")

    def ask(self, prompt=PROMPT, max_tokens=8, adapter=None):
        asked = request(next(self._keys), prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True)
        asked.adapter = adapter
        self.add(asked)
        return asked.id

    def tokens(self, key):
        """With their logprobs."""
        heard = self.run()[key]
        assert heard.error is None
        return heard.tokens[0]

    def answer(self, *arguments, **options):
        return self.tokens(self.ask(*arguments, **options))
