"""A file's first sound track, with each frame at its time. A file from which sound is missing is refused."""

import os
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.tasks.speech.lengths import mp3_seconds, stated_bytes, stated_seconds

CLOCKED_FORMATS = ("matroska", "mov", "ogg", "mpeg", "asf")  # whose packets have times of their own
BARE_FORMATS = ("mp3", "aac")  # which are packets and nothing else, except for tags
TAGS = (b"ID3", b"APETAGEX", b"LYRICSBEGIN")
MAX_MISSING_SECONDS = 0.25  # less is a codec's padding or a torn packet
MIN_PAUSE_SECONDS = 0.1  # less is a clock's jitter
MIN_RESTART_SECONDS = 1.0  # a clock that goes back so far belongs to a second file that was appended
MAX_FRAMING_BYTES = 512  # that a container puts between two packets of a lone track
HEAD_BYTES, TAIL_BYTES = 1 << 16, 1 << 12
MAX_MP3_FRAME_BYTES = 1441
WAY_OUT = "Copy it again, or keep what is left with `ffmpeg -i FILE rest.flac`."


class Silence(NamedTuple):
    """A time for which the file has no packets, as when a microphone was muted."""

    seconds: float


class Track:
    def __init__(self, container: Any, file: IO[bytes]) -> None:
        self._container, self._file, self._stream = container, file, container.streams.audio[0]
        self._format = container.format.name.partition(",")[0]
        self._has_clock = self._format in CLOCKED_FORMATS
        # Other tracks lie between a track's packets, and so do the tables of an MP4 file.
        self._is_dense = len(container.streams) == 1 and self._format != "mov"
        self._origin = (container.start_time or 0) / 1e6  # the clock's time at the start
        self._seconds = 0.0  # so far, with pauses
        self._lost_seconds = 0.0
        self._first_byte: int | None = None
        self._next_byte = 0  # after the last packet that gave sound
        self._packet_bytes = 0  # of all the packets that did
        self._last_place, self._follows_gap = 0, False

    def frames(self) -> Iterator[Any]:
        """PyAV's frames, and a `Silence` wherever the clock runs ahead of them."""
        import av

        failure = None
        for packet in self._packets():
            try:
                frames = packet.decode()
            except av.FFmpegError as error:  # a torn packet, or a tag between two files
                failure = error
                if self._has_clock:
                    self._lose(float((packet.duration or 0) * self._stream.time_base))
                continue
            self._check_place(packet)
            for frame in frames:
                if self._has_clock and (pause := self._pause_before(frame)):
                    if self._follows_gap:
                        self._lose(pause)
                    self._seconds += pause
                    yield Silence(pause)
                yield frame
                self._seconds += frame.samples / frame.sample_rate
        if failure and not self._seconds:
            raise failure
        self._check_length()

    def _packets(self) -> Iterator[Any]:
        """The track's. FFmpeg may not know when pictures begin that it has not decoded, so their packets must tell."""
        for packet in self._container.demux(self._stream, *self._container.streams.video):
            if packet.stream.index == self._stream.index:
                yield packet
            elif self._first_byte is None and packet.pts is not None and packet.pts >= 0:
                self._origin = min(self._origin, float(packet.pts * packet.stream.time_base))

    def _pause_before(self, frame: Any) -> float:
        if frame.time is None:
            return 0
        ahead: float = frame.time - self._origin - self._seconds
        if ahead < -MIN_RESTART_SECONDS:
            self._origin += ahead
        return ahead if ahead > MIN_PAUSE_SECONDS else 0

    def _check_place(self, packet: Any) -> None:
        """Looks for bytes that gave no sound, between this packet and the last that did."""
        place: int = packet.pos or 0
        if self._first_byte is None:
            self._first_byte = self._next_byte = place
        skipped = max(0, place - self._next_byte)
        is_gap = skipped > MAX_FRAMING_BYTES
        if is_gap and self._format in BARE_FORMATS:
            self._check_gap(self._next_byte, skipped)
        if place != self._last_place:  # the packets of an Ogg page share its place
            self._last_place, self._follows_gap = place, is_gap and self._is_dense
        self._next_byte += skipped + packet.size
        self._packet_bytes += packet.size

    def _check_gap(self, place: int, size: int) -> None:
        """Files that were joined have tags between them. Anything else took the place of sound."""
        gap = self._read(place, min(size, HEAD_BYTES))
        if not any(tag in gap for tag in TAGS):
            self._lose(size * self._seconds / self._packet_bytes)

    def _lose(self, seconds: float) -> None:
        self._lost_seconds += seconds
        if self._lost_seconds > MAX_MISSING_SECONDS:
            place = f"{self._seconds:,.1f} seconds"
            raise InvalidRequestError(f"The recording is damaged: it has a hole at {place}. {WAY_OUT}")

    def _check_length(self) -> None:
        stated = self._stated_seconds()
        if stated - self._seconds > MAX_MISSING_SECONDS:
            raise InvalidRequestError(
                f"The recording is cut short or damaged: by its header it lasts about {stated:,.1f} seconds, "
                f"and only {self._seconds:,.1f} are there. {WAY_OUT}"
            )

    def _stated_seconds(self) -> float:
        if self._format == "mp3":
            end = self._first_byte or 0
            start = max(0, end - MAX_MP3_FRAME_BYTES)
            return mp3_seconds(self._read(start, end - start), self._stream.codec_context.rate or 1)
        head, size = self._read(0, HEAD_BYTES), self._file.seek(0, os.SEEK_END)
        whole_size = stated_bytes(self._format, head)
        if size < whole_size:
            start = min(self._first_byte or 0, size - 1)
            return self._seconds * (whole_size - start) / (size - start)
        # A download that broke off may have its full size, with zeros in place of the rest.
        if self._format == "matroska" and whole_size and not any(self._read(max(0, size - TAIL_BYTES), TAIL_BYTES)):
            return float((self._container.duration or 0) / 1e6)
        return stated_seconds(self._format, head, self._stream)

    def _read(self, place: int, size: int) -> bytes:
        """FFmpeg reads the same file, and goes on from where it was."""
        before = self._file.tell()
        self._file.seek(place)
        data = self._file.read(size)
        self._file.seek(before)
        return data
