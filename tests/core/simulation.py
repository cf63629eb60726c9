"""The scheduler and a scripted worker, stepped by hand, with the books checked after every move."""

from collections import Counter, defaultdict, deque

import msgspec

from tercet.core.config import EngineConfig
from tercet.core.protocol.messages import Request
from tercet.core.protocol.params import TokenParams
from tercet.core.protocol.steps import (
    CommandDone,
    CompileConstraint,
    DraftCosts,
    LoadAdapter,
    PassCosts,
    Release,
    Step,
    WorkerCommand,
)
from tercet.core.scheduling.scheduler import Scheduler
from tests.core.scripted import ScriptedWorker, make_info

FREE_DRAFTS = DraftCosts(PassCosts([1, 1000], [1, 1], 0))


def request(request_id, prompt, priority=0, cache_salt="", source=(), images=(), sizes=(), **params):
    params = TokenParams(**params)
    return Request(request_id, list(prompt), params, list(source), list(images), priority, cache_salt, list(sizes))


class Heard(msgspec.Struct):
    tokens: dict = {}  # by index: (token, logprob)
    endings: dict = {}
    scores: list = []
    error: object = None
    finished: bool = False
    vector: bytes | None = None
    sampler_states: dict = {}
    details: list = []  # of all its sequences


class Simulation:
    def __init__(self, info=None, worker=None, costs=FREE_DRAFTS, **options):
        self.info = info or make_info()
        self.scheduler = Scheduler(EngineConfig(model="scripted", **options), self.info, costs)
        self.worker = worker or ScriptedWorker(self.info)
        self.sent = deque()
        self.steps = []
        self.compiling, self.compiled = {}, {}  # the constraints that the worker holds, by key
        self.counts = Counter()
        self.heard = defaultdict(Heard)
        self.cached = {}
        self.finish_order = []
        self.most_blocks = 0

    def add(self, *requests):
        for each in requests:
            self.scheduler.add("client", each)
        self.listen()

    def plan(self):
        self._take_commands()
        while (step := self.scheduler.plan()) is not None:
            self.sent.append(msgspec.msgpack.encode(step))
            self.steps.append(step)
            largest = self.info.max_image_tokens or self.info.image_tokens
            whole_image = largest - 1 if self.info.bidirectional_images and step.splices else 0
            budget = self.info.max_num_batched_tokens + whole_image
            is_one_whole_prompt = self.info.whole_prompts and len(step.counts) == 1
            assert sum(step.counts) + sum(step.max_drafts.values()) <= budget or is_one_whole_prompt
            for join in step.joins:
                assert (join.params and join.params.structured_outputs) in (None, *self.compiled.values())
        self._take_commands()
        self.listen()

    def _take_commands(self):
        for message in self.scheduler.commands.take():
            match message:
                case WorkerCommand(key, CompileConstraint(constraint)):
                    self.compiling[key] = constraint
                case Release(key):
                    assert self.compiling.pop(key, None) or self.compiled.pop(key)
                case _:
                    self.sent.append(message)

    def answer_constraints(self, error=None):
        for key in list(self.compiling):
            self.compiled[key] = self.compiling.pop(key)
            self.worker.hold(key, self.compiled[key])
            self.scheduler.commands.answer(CommandDone(key, error))

    def complete(self):
        if self.sent and isinstance(self.sent[0], WorkerCommand):
            command = self.sent.popleft()
            is_load = isinstance(command.action, LoadAdapter)
            error = self.worker.load_adapter(command.action) if is_load else self.worker.forget_images()
            self.scheduler.commands.answer(CommandDone(command.key, error))
            self.listen()
        elif self.sent:
            result = self.run_step(msgspec.msgpack.decode(self.sent.popleft(), type=Step))
            self.counts.update(msgspec.structs.asdict(self.scheduler.apply(result)))
            self.listen()

    def run_step(self, step):
        return self.worker.run(step)

    @property
    def is_idle(self):
        return not self.scheduler.queues.jobs and not self.sent

    def crash(self):
        self.sent.clear()
        self.worker = self.worker.restarted()
        self.compiling, self.compiled = {}, {}
        self.scheduler.lose_workers()
        self.listen()

    def advance(self, times=1):
        for _ in range(times):
            self.plan()
            self.answer_constraints()
            self.complete()

    def run(self, *requests):
        self.add(*requests)
        for _ in range(5000):
            if self.is_idle:
                self.plan()
                assert not self.compiling and not self.compiled
                return self.heard
            self.advance()
        raise AssertionError("the requests did not end")

    def listen(self):
        for outputs in self.scheduler.take_outputs().values():
            for started in outputs.started:
                assert started.id not in self.cached
                self.cached[started.id] = started.num_cached_tokens
            for scored in outputs.prompt_logprobs:
                self._open(scored.id).scores += scored.entries
            for key, index, *token in zip(
                outputs.ids, outputs.indexes, outputs.token_ids, outputs.logprobs, strict=True
            ):
                assert index not in self._open(key).endings and key in self.cached
                self.heard[key].tokens.setdefault(index, []).append(tuple(token))
            for entry, details in outputs.details.items():
                self.heard[outputs.ids[entry]].details.append(details)
            for entry, state in outputs.sampler_states.items():
                self.heard[outputs.ids[entry]].sampler_states[outputs.indexes[entry]] = state
            for vector in outputs.vectors:
                assert self._open(vector.id).vector is None
                self.heard[vector.id].vector = vector.values
            for ended in outputs.ended:
                assert ended.index not in self._open(ended.id).endings
                self.heard[ended.id].endings[ended.index] = ended.finish_reason, ended.stop_token_id, ended.score
            for finished in outputs.finished:
                self._open(finished.id).error = finished.error
                self.heard[finished.id].finished = True
                self.finish_order.append(finished.id)
        self._check_books()

    def _open(self, key):
        assert not self.heard[key].finished, "something came after the final message"
        return self.heard[key]

    def _check_books(self):
        queues = self.scheduler.queues
        pool, jobs = queues.kv.pool, [job for jobs in queues.jobs.values() for job in jobs.values()]
        sequences = [sequence for job in jobs for sequence in job.sequences]
        held = Counter(block for owner in sequences for block in owner.blocks if block)
        held.update(block for job in jobs for block in job.cross_blocks)
        loads = [fetch.held for fetch in queues.fetches.under_way]
        held.update(block for load in loads for block in load.cross + load.prefix if block)
        assert held == {block: count for block, count in enumerate(pool.references) if count}
        assert pool.num_free == pool.size - len(held)
        if states := queues.kv.states:
            rows = Counter(owner.state for owner in [*sequences, *loads] if owner.state)
            assert rows == {row: count for row, count in enumerate(states.pool.references) if count}
            assert states.pool.num_free == states.pool.size - len(rows)
        for job in queues.running:
            blocks = {*job.cross_blocks, *(block for owner in job.sequences for block in owner.blocks if block)}
            assert len(blocks) <= job.worst_blocks
        self.most_blocks = max(self.most_blocks, len(held))
        seq_ids = [sequence.seq_id for sequence in sequences if sequence.seq_id is not None]
        seq_ids += [seq_id for job in jobs for seq_id in job.spare_seq_ids]
        assert sorted(seq_ids + queues.free_seq_ids) == list(range(self.info.max_num_seqs))
        assert (queues.num_jobs, queues.num_bytes) == (len(jobs), sum(job.size for job in jobs))
        assert queues.num_started == sum(job.started for job in jobs)
