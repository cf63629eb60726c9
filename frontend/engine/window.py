"""Feeding an engine any number of requests, a few at a time."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Self

from tercet.core.protocol.errors import QueueFullError
from tercet.frontend.engine.stream import Stream
from tercet.frontend.inputs.prompts import PreparedRequest

MAX_BYTES_IN_FLIGHT = 1 << 29  # of the requests that one window holds


class Window:
    """The requests that one caller has in flight: enough to keep the engine busy, and no more than its queue takes."""

    def __init__(
        self, submit: Callable[[PreparedRequest], Stream], room: int, on_end: Callable[[Stream], object]
    ) -> None:
        self._start, self._room, self._on_end = submit, room, on_end
        self._places = itertools.count()
        self._running: dict[Stream, tuple[int, PreparedRequest, bool]] = {}  # its place, and whether it was sent alone
        self._refused: deque[tuple[int, PreparedRequest]] = deque()
        self._bytes = 0
        self._exhausted = False
        self._limit = self._room

    @property
    def finished(self) -> bool:
        return self._exhausted and not self._running

    def wants_more(self) -> bool:
        return not self._exhausted and len(self._running) < self._limit and self._bytes < MAX_BYTES_IN_FLIGHT

    def add(self, prepared: PreparedRequest | None) -> None:
        """Submit the next request. None says that there are no more."""
        if prepared is None:
            self._exhausted = True
        else:
            self._bytes += prepared.num_bytes
            self._submit(next(self._places), prepared)

    def remove(self, stream: Stream) -> int | None:
        """Take a stream that has ended, and return its place, or None if it is to be tried again."""
        place, prepared, alone = self._running.pop(stream)
        retry = isinstance(stream.error, QueueFullError) and not alone
        if retry:  # the queue is full in bytes, or shared with other callers
            self._refused.append((place, prepared))
            self._limit = max(1, len(self._running))
        else:
            self._bytes -= prepared.num_bytes
            self._limit = min(self._limit + 1, self._room)
        while self._refused and len(self._running) < self._limit:
            self._submit(*self._refused.popleft())
        return None if retry else place

    def _submit(self, place: int, prepared: PreparedRequest) -> None:
        stream = self._start(prepared)
        self._running[stream] = place, prepared, not self._running
        stream.add_done_callback(self._on_end)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for stream in self._running:
            stream.abort()
