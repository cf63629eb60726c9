"""The simulation with a store beside the worker, whose copies run at times of their own."""

import random
import time

from tercet.core.protocol import steps
from tercet.core.protocol.controls import ResetPrefixCache
from tests.core.simulation import Simulation


class ScriptedOffloader:
    """Its copies are late, so a place that the core fails to withdraw or to hold gives a wrong entry."""

    def __init__(self, worker, store, rng, loss=0.0):
        self.worker, self.store, self.rng, self.loss = worker, store, rng, loss
        self.saves = {}  # by place
        self.promised = {}  # by place: the entry and its contents, which may not change until it is withdrawn
        self.tasks = []  # (key, action)

    @property
    def is_busy(self):
        return bool(self.tasks)

    def before_step(self, step):
        self._withdraw(step.withdrawn)

    def obey(self, key, action):
        match action:
            case steps.Offload(entries, withdrawn):
                self._withdraw(withdrawn)
                for entry in entries:
                    place = entry.pool, entry.place
                    self._withdraw([place])
                    self.saves[place] = entry
                    self.promised[place] = entry, self._read(entry)
            case steps.LoadOffloaded(entries):
                self._withdraw((entry.pool, entry.place) for entry in entries)
                for entry in entries:
                    self._write(entry, "not loaded yet")
            case ResetPrefixCache():
                self.saves.clear()
                self.store.clear()
        self.tasks.append((key, action))

    def take_answers(self):
        if not self.tasks:
            return []
        key, action = self.tasks.pop(self.rng.randrange(len(self.tasks)))
        report = steps.OffloadReport()
        if isinstance(action, steps.Offload):
            for place in [(entry.pool, entry.place) for entry in action.entries]:
                if entry := self.saves.pop(place, None):
                    self.store[entry.key] = self._read(entry)
        elif not isinstance(action, ResetPrefixCache):
            for index, entry in enumerate(action.entries):
                if entry.key not in self.store or self.rng.random() < self.loss:
                    report.missing.append(index)
                elif isinstance(action, steps.LoadOffloaded):
                    assert self._read(entry) == "not loaded yet", "a step has used a place that was being loaded"
                    self._write(entry, self.store[entry.key])
                    report.loaded_bytes += 1
        return [steps.CommandDone(key, report=report)]

    def _withdraw(self, places):
        for place in places:
            self.saves.pop(place, None)
            if place in self.promised:
                entry, contents = self.promised.pop(place)
                assert self._read(entry) == contents, "a late copy would have saved another prefix"

    def _read(self, entry):
        if entry.pool == steps.STATES:
            return self.worker.states[entry.place]
        slots = [self.worker.kv.get((entry.place, offset)) for offset in range(self.worker.info.block_size)]
        return slots[0] if slots == ["not loaded yet"] * len(slots) else slots

    def _write(self, entry, contents):
        if entry.pool == steps.STATES:
            self.worker.states[entry.place] = contents
            return
        for offset in range(self.worker.info.block_size):
            self.worker.kv[entry.place, offset] = contents if isinstance(contents, str) else contents[offset]


class OffloadSimulation(Simulation):
    def __init__(self, info=None, worker=None, store=None, seed=0, loss=0.0, start_offloader=None, **options):
        """`start_offloader` takes the place of the scripted one. It is called again after a crash."""
        super().__init__(info, worker, kv_offloading_size=1, **options)
        self.store = {} if store is None else store
        rng = random.Random(seed)
        self._start = start_offloader or (lambda: ScriptedOffloader(self.worker, self.store, rng, loss))
        self.offloader = self._start()
        self.offload_counts = self.scheduler.queues.offload_counts

    @property
    def is_idle(self):
        return super().is_idle and not self.scheduler.saves.is_busy and not self.offloader.is_busy

    def complete(self):
        if self.sent and isinstance(self.sent[0], steps.WorkerCommand):
            command = self.sent[0]
            if isinstance(command.action, steps.OffloadAction | ResetPrefixCache):
                if isinstance(command.action, ResetPrefixCache) and self.info.image_shape:
                    self.worker.forget_images()
                self.offloader.obey(self.sent.popleft().key, command.action)
                return
        super().complete()

    def run_step(self, step):
        self.offloader.before_step(step)
        return super().run_step(step)

    def copy(self):
        if not isinstance(self.offloader, ScriptedOffloader) and self.offloader.is_busy and not self.sent:
            time.sleep(0.002)  # its threads are at work
        for answer in self.offloader.take_answers():
            self.scheduler.commands.answer(answer)
        self.listen()

    def advance(self, times=1):
        for _ in range(times):
            super().advance()
            self.copy()

    def crash(self):
        super().crash()
        self.offloader = self._start()
