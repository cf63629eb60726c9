"""What the core asks of all its workers beside steps, and who waits for each answer."""

import itertools
from collections.abc import Callable

from tercet.core.protocol.steps import Action, CommandDone, OffloadAction, OffloadReport, Release, WorkerCommand

OnDone = Callable[[str | None], None]  # it is given the error, if there is one
OnReport = Callable[[OffloadReport], None]


class Commands:
    def __init__(self) -> None:
        self._keys = itertools.count()
        self._outbox: list[WorkerCommand | Release] = []
        self._on_done: dict[int, Callable[[CommandDone], None]] = {}  # by key

    def send(self, action: Action, on_done: OnDone) -> int:
        """Returns the command's key.

        `on_done` hears of it until that key is forgotten or released.
        """
        return self._send(action, lambda done: on_done(done.error))

    def ask(self, action: OffloadAction, on_report: OnReport) -> None:
        """For a command that cannot fail, and has one answer."""

        def finish(done: CommandDone) -> None:
            assert done.report is not None
            self.forget(done.key)
            on_report(done.report)

        self._send(action, finish)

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
            on_done(done)

    def clear(self) -> None:
        """The workers are lost, with all that they were asked."""
        self._outbox.clear()
        self._on_done.clear()

    def _send(self, action: Action, on_done: Callable[[CommandDone], None]) -> int:
        key = next(self._keys)
        self._on_done[key] = on_done
        self._outbox.append(WorkerCommand(key, action))
        return key
