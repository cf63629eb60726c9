"""Showing how far a download or a load has come: a bar on a terminal, and elsewhere a line now and then."""

import contextlib
import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from huggingface_hub import constants
from tqdm import tqdm

from tercet.core.transport.contexts import every

log = logging.getLogger(__name__)

QUIET_SECONDS = 2.0  # what ends sooner leaves no line
LINE_SECONDS = 10.0
BAR_SECONDS = 0.2


class ByteProgress(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # no thread of tqdm's own
    _lock = threading.RLock()  # tqdm's is a semaphore, which Python 3.14 reports as leaked when a worker is stopped

    def __init__(self, **options: Any) -> None:
        self._is_bar = sys.stderr.isatty() and os.environ.get("TERCET_LOG_FORMAT") != "json"
        self._is_bar &= not constants.HF_HUB_DISABLE_PROGRESS_BARS
        self._line_due = QUIET_SECONDS
        options |= {"unit": "B", "unit_scale": True, "leave": False, "miniters": 0, "mininterval": BAR_SECONDS}
        super().__init__(**options, delay=BAR_SECONDS, file=sys.stderr if self._is_bar else io.StringIO())

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if self._is_bar:
            return super().display(msg, pos)
        if msg is None and (seconds := self.format_dict["elapsed"]) >= self._line_due:
            self._line_due = seconds + LINE_SECONDS
            total = f" of {self.total / 1e6:,.0f}" if self.total else ""
            log.info("%s: %s%s MB after %.0f s.", self.desc, f"{self.n / 1e6:,.0f}", total, seconds)
        return False


class DownloadProgress(ByteProgress):
    """What the hub's library is given in place of its own bar."""

    def __init__(self, desc: str = "", **options: Any) -> None:
        super().__init__(**options | {"desc": f"Downloading {desc.rpartition('/')[2]}"})


@contextlib.contextmanager
def watched(phase: str, total: int, done: Callable[[], int], shown: bool) -> Iterator[None]:
    """For work that does not report: `done` is asked how many bytes it has dealt with."""
    with (
        ByteProgress(desc=phase, total=total, disable=not shown) as progress,
        every(BAR_SECONDS, lambda: progress.update(min(done(), total) - progress.n)),
    ):
        yield
