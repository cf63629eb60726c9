"""Changes to this process that last for one `with` block."""

import contextlib
import gc
import os
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Set variables meanwhile, for the children that are started."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For large imports.

    They make little garbage, and looking for it takes an eighth of their time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def every(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """Meanwhile, repeat an action on another thread."""

    def repeat() -> None:
        while not ended.wait(seconds):
            action()

    ended = threading.Event()
    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
