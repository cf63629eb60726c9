"""Feeding an engine any number of requests, a few at a time."""

import itertools
from collections.abc import Callable
from typing import Self

from tercet.frontend.engine.stream import Stream
from tercet.frontend.inputs.prompts import PreparedRequest

MAX_BYTES_IN_FLIGHT = 1 << 29  # of the requests that one window holds


class Window:
    """The requests that one caller has in flight: enough to keep the engine busy, in a bounded amount of memory."""

    def __init__(
        self, submit: Callable[[PreparedRequest], Stream], room: int, on_end: Callable[[Stream], object]
    ) -> None:
        self._submit, self._room, self._on_end = submit, room, on_end
        self._places = itertools.count()
        self._running: dict[Stream, tuple[int, int]] = {}  # its place, and its bytes
        self._bytes = 0
        self._exhausted = False

    @property
    def finished(self) -> bool:
        return self._exhausted and not self._running

    def wants_more(self) -> bool:
        return not self._exhausted and len(self._running) < self._room and self._bytes < MAX_BYTES_IN_FLIGHT

    def add(self, prepared: PreparedRequest | None) -> None:
        """Submit the next request. None says that there are no more."""
        if prepared is None:
            self._exhausted = True
            return
        stream = self._submit(prepared)
        self._running[stream] = next(self._places), prepared.num_bytes
        self._bytes += prepared.num_bytes
        stream.add_done_callback(self._on_end)

    def remove(self, stream: Stream) -> int:
        """Take a stream that has ended, and return its place."""
        place, size = self._running.pop(stream)
        self._bytes -= size
        return place

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for stream in self._running:
            stream.abort()
