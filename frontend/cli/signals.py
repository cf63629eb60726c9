"""Signals that end a command by raising an exception in it."""

import os
import signal
import traceback
from collections.abc import Callable
from types import FrameType

Handler = Callable[[int, FrameType | None], object]


def end_on_signal(number: int, handler: Handler, status: int) -> None:
    """Install a handler that raises. In the middle of an import, the process exits with `status` instead.

    An exception there may be swallowed by a library, or wrapped in another by a class that is being
    made. Inside `exec`, as in every dataclass, a KeyboardInterrupt makes Python kill itself at exit
    even if it was caught. The core clears up after a parent that has gone.
    """

    def handle(number: int, frame: FrameType | None) -> None:
        if _is_importing(frame):
            os._exit(status)
        handler(number, frame)

    is_in_background = number == signal.SIGINT and signal.getsignal(number) == signal.SIG_IGN  # as a shell leaves it
    if not is_in_background:
        signal.signal(number, handle)


def _is_importing(frame: FrameType | None) -> bool:
    files = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    return "<frozen importlib._bootstrap>" in files
