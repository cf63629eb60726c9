"""The limit on the memory of a constraint's process.

Linux refuses an allocation past RLIMIT_DATA. macOS does not enforce that limit, so there the process watches its own
resident memory: from a thread while it compiles, and before each answer.
"""

import contextlib
import os
import resource
import sys
from pathlib import Path

import psutil

from tercet.core.transport.contexts import every

WATCH_SECONDS = 0.02


class MemoryLimit:
    """It counts from now, as what the process has already is shared with the fork server."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._is_enforced = sys.platform == "linux"
        self._shared_bytes = self._total_bytes()
        if self._is_enforced:
            with contextlib.suppress(ValueError):  # a lower limit is in force already
                resource.setrlimit(resource.RLIMIT_DATA, (self._shared_bytes + limit_bytes,) * 2)

    def check(self) -> int:
        """The bytes in use. Past the limit, the process ends."""
        used = self._total_bytes() - self._shared_bytes
        if used > self._limit_bytes:
            os._exit(1)
        return used

    def watched(self) -> contextlib.AbstractContextManager[None]:
        if self._is_enforced:
            return contextlib.nullcontext()
        return every(WATCH_SECONDS, self.check)

    def _total_bytes(self) -> int:
        if not self._is_enforced:
            return int(psutil.Process().memory_info().rss)
        pages = int(Path("/proc/self/statm").read_bytes().split()[5])  # those that RLIMIT_DATA counts
        return pages * resource.getpagesize()
