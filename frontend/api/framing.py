"""How a stream's events are written: as server-sent events, or as JSON lines."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from tercet.frontend.api.json_text import in_pieces, one_line


class Framing(NamedTuple):
    media_type: bytes
    opening: bytes
    closing: bytes
    names_events: bool = False  # each event has a line that repeats its type

    def write(self, events: Iterable[Any]) -> bytes:
        return b"".join([b"%b%b%b" % (self._opening(event), one_line(event), self.closing) for event in events])

    def write_large(self, event: Any) -> bytes:
        """The same for one event, while other threads get their turns."""
        return b"".join([self._opening(event), *in_pieces(event), self.closing])

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"content-type", self.media_type), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]

    def _opening(self, event: Any) -> bytes:
        if self.names_events:
            return b"event: %b\n%b" % (event["type"].encode(), self.opening)
        return self.opening


EVENTS = Framing(b"text/event-stream", b"data: ", b"\n\n")
NAMED_EVENTS = EVENTS._replace(names_events=True)
JSON_LINES = Framing(b"application/x-ndjson", b"", b"\n")
