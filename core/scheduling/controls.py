"""Pausing, sleeping and changing the weights, one control after another.

Each is a generator that yields while it waits: for requests to end, for the steps and copies that are under way, and
for the workers' answers. Whatever the core has decided is noted before the workers are told, and new workers start
from that. So when workers are lost, the control at hand simply begins again.
"""

from collections import deque
from collections.abc import Callable, Generator
from typing import NamedTuple

from tercet.core.protocol.controls import (
    Activity,
    CheckWeights,
    ControlAction,
    LoadWeights,
    Pause,
    PauseMode,
    ResetPrefixCache,
    Sleep,
    WakeUp,
    WeightVersion,
)
from tercet.core.protocol.errors import QueueFullError
from tercet.core.protocol.steps import Action, SetActivity
from tercet.core.scheduling.commands import Commands, OnDone
from tercet.core.scheduling.queues import Queues
from tercet.core.scheduling.results import end_without_tokens

MAX_OPEN_CONTROLS = 1024

Procedure = Generator[None, None, str | None]  # it returns the error, if there is one


class OpenControl(NamedTuple):
    action: ControlAction
    on_done: OnDone


class ControlQueue:
    def __init__(
        self, queues: Queues, commands: Commands, is_quiet: Callable[[], bool], forget_cached: Callable[[], None]
    ) -> None:
        """`is_quiet` says that no step and no copy of KV is under way."""
        self.activity = Activity()
        self.weights: WeightVersion | None = None  # if they are not the checkpoint's
        self.on_weights: Callable[[WeightVersion], None] = lambda _: None  # called before the workers hear of them
        self._queues = queues
        self._commands = commands
        self._is_quiet = is_quiet
        self._forget_cached = forget_cached
        self._in_turn: deque[OpenControl] = deque()
        self._resets: dict[int, OpenControl] = {}  # by their commands' keys
        self._procedure: Procedure | None = None  # of the first in turn
        self._is_halted = False  # by that procedure
        self._workers_are_new = False  # and so awake

    @property
    def allows_steps(self) -> bool:
        return not (self._is_halted or self.activity.is_stopped)

    @property
    def needs_workers(self) -> bool:
        """If not, lost workers are replaced only later, since a trainer may be using their memory."""
        return bool(self._in_turn or self._resets) or not self.activity.gave_up_memory

    def add(self, action: ControlAction, on_done: OnDone) -> None:
        if len(self._in_turn) + len(self._resets) >= MAX_OPEN_CONTROLS:
            raise QueueFullError(f"The workers have yet to answer {MAX_OPEN_CONTROLS:,} controls. Try again later.")
        if isinstance(action, ResetPrefixCache) and not action.reset_running_requests:
            self._reset_at_once(OpenControl(action, on_done))
        else:
            self._in_turn.append(OpenControl(action, on_done))

    def take_weights(self, weights: WeightVersion) -> None:
        """The workers have them, or will before their next step."""
        self.weights = weights
        self._queues.weight_version = weights.name
        self.on_weights(weights)

    def advance(self) -> None:
        """Not before new workers have been sent their trial step."""
        while self._in_turn:
            if self._procedure is None:
                self._procedure = self._perform(self._in_turn[0].action)
            try:
                next(self._procedure)
                return
            except StopIteration as end:
                self._procedure = None
                self._is_halted = False
                self._queues.release_held_jobs()
                self._in_turn.popleft().on_done(end.value)
        if self._workers_are_new:  # only now, as a control may have woken the engine
            self._workers_are_new = False
            if self.activity.gave_up_memory:
                key = self._commands.send(SetActivity(self.activity), lambda _: self._commands.forget(key))

    def lose_workers(self) -> None:
        self._procedure = None
        resets = self._resets
        self._resets = {}
        for reset in resets.values():
            self._reset_at_once(reset)
        self._workers_are_new = True

    def _reset_at_once(self, reset: OpenControl) -> None:
        """It disturbs no request, so it waits for nothing."""
        assert isinstance(reset.action, ResetPrefixCache)
        self._forget_cached()

        def finish(error: str | None) -> None:
            self._commands.forget(key)
            del self._resets[key]
            reset.on_done(error)

        key = self._commands.send(reset.action, finish)
        self._resets[key] = reset

    def _perform(self, action: ControlAction) -> Procedure:
        error = None
        match action:
            case CheckWeights():
                return (yield from self._ask(action))
            case LoadWeights():
                return (yield from self._load_weights(action))
            case ResetPrefixCache():
                yield from self._halt("keep")
                self._drop_kv()
                return (yield from self._ask(action))
            case Pause(mode, clear_cache):
                yield from self._halt(mode)
                if clear_cache:
                    self._drop_kv()
                    error = yield from self._ask(ResetPrefixCache(reset_external=False))
            case Sleep(level, mode):
                yield from self._halt(mode)
                self.activity = self.activity.after(action)
                if level:
                    self._drop_kv()
                    error = yield from self._ask(SetActivity(self.activity))
            case WakeUp() if self.activity.gave_up_memory:
                yield from self._halt("keep")
                if error := (yield from self._ask(SetActivity(self.activity.after(action)))):
                    return error
        self.activity = self.activity.after(action)
        return error

    def _load_weights(self, action: LoadWeights) -> Procedure:
        if action.weights != self.weights:
            if error := (yield from self._ask(CheckWeights(action.weights))):
                return error
            yield from self._halt(action.mode)
            self._drop_kv()
            self.take_weights(action.weights)
        return (yield from self._ask(action))

    def _halt(self, mode: PauseMode) -> Generator[None, None, None]:
        queues = self._queues
        if mode == "abort":
            for job in [job for jobs in queues.jobs.values() for job in jobs.values()]:
                end_without_tokens(queues, job, "abort")
        elif mode == "wait" and self.allows_steps:  # requests that stand still would never end
            queues.hold_new_jobs()
            while queues.num_started:
                yield
        self._is_halted = True
        while not self._is_quiet():
            yield

    def _drop_kv(self) -> None:
        """The running jobs will compute theirs again."""
        for job in list(self._queues.running):
            self._queues.pause(job)
        self._forget_cached()

    def _ask(self, action: Action) -> Procedure:
        answers: list[str | None] = []
        key = self._commands.send(action, answers.append)
        while not answers:
            yield
        self._commands.forget(key)
        return answers[0]
