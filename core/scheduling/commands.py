"""What the core asks of all its workers beside steps, and who waits for each answer."""

import itertools
from collections.abc import Callable

from tercet.core.protocol.steps import Action, CommandDone, Release, WorkerCommand

OnDone = Callable[[str | None], None]  # it is given the error, if there is one


class Commands:
    def __init__(self) -> None:
        self._keys = itertools.count()
        self._outbox: list[WorkerCommand | Release] = []
        self._on_done: dict[int, OnDone] = {}  # by key

    def send(self, action: Action, on_done: OnDone) -> int:
        """Returns the command's key.

        `on_done` hears of it until that key is forgotten or released.
        """
        key = next(self._keys)
        self._on_done[key] = on_done
        self._outbox.append(WorkerCommand(key, action))
        return key

    def forget(self, key: int) -> None:
        del self._on_done[key]

    def release(self, key: int) -> None:
        """As `forget`, for a command whose result the workers still hold."""
        self.forget(key)
        self._outbox.append(Release(key))

    def take(self) -> list[WorkerCommand | Release]:
        messages = self._outbox
        self._outbox = []
        return messages

    def answer(self, done: CommandDone) -> None:
        if on_done := self._on_done.get(done.key):
            on_done(done.error)

    def clear(self) -> None:
        """The workers are lost, with all that they were asked."""
        self._outbox.clear()
        self._on_done.clear()
