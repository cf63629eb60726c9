"""The length that a recording's header states. FFmpeg's own figure may be a guess from the file's size.

A file that was written to a pipe states none: its writer could not go back, and left a placeholder.
"""

from typing import Any

MATROSKA_SEGMENT = bytes.fromhex("18538067")
ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
MP3_PADDING_FRAMES = 4  # that an encoder adds and a decoder drops


def stated_bytes(format_name: str, head: bytes) -> int:
    """The size of the whole file, from its first bytes. 0 if it is not stated."""
    if format_name in ("wav", "avi") and head.startswith(b"RIFF"):
        return _riff_bytes(head)
    if format_name == "w64":
        size = _number(head, 16, 8)
        return size if size < 1 << 62 else 0
    if format_name == "matroska" and (place := _after(head, MATROSKA_SEGMENT)):
        width = 9 - _number(head, place, 1).bit_length()  # a size's leading zeros tell how many bytes it has
        unknown = (1 << 7 * width) - 1
        size = _number(head, place, width, "big") & unknown
        return 0 if size == unknown else place + width + size
    if format_name == "asf" and (place := _after(head, ASF_FILE_PROPERTIES)):
        is_broadcast = _number(head, place + 72, 4) & 1
        return 0 if is_broadcast else _number(head, place + 24, 8)
    if format_name == "caf" and (place := _after(head, b"data\0\0\0")):  # an unknown size is -1
        return place + 5 + _number(head, place, 5, "big")
    return 0


def stated_seconds(format_name: str, head: bytes, stream: Any) -> float:
    """The length of the sound track, which is 0 if it is not stated."""
    seconds = float((stream.duration or 0) * stream.time_base)
    if format_name == "flac":
        has_checksum = any((stream.codec_context.extradata or b"")[18:34])
        num_bytes = (stream.duration or 0) * stream.codec_context.layout.nb_channels * 2
        # An encoder in a pipe passes on the placeholder of the WAV file that it is fed.
        return 0 if not has_checksum and _is_placeholder(num_bytes) else seconds
    if format_name in ("mov", "aiff") or head.startswith((b"RF64", b"BW64")):
        is_piped = format_name == "aiff" and _is_placeholder(_number(head, 4, 4, "big"))
        return 0 if is_piped else seconds
    return 0


def mp3_seconds(first_frame: bytes, rate: int) -> float:
    """From the frame before the sound, in which an encoder may count the others. 0 if it does not."""
    num_frames = 0
    if place := _after(first_frame, b"Xing\0\0\0") or _after(first_frame, b"Info\0\0\0"):
        if _number(first_frame, place, 1) & 1:
            num_frames = _number(first_frame, place + 1, 4, "big")
    elif place := _after(first_frame, b"VBRI\0\1"):
        num_frames = _number(first_frame, place + 8, 4, "big")
    samples_per_frame = 1152 if rate >= 32_000 else 576
    return max(0, num_frames - MP3_PADDING_FRAMES) * samples_per_frame / rate


def _riff_bytes(head: bytes) -> int:
    """The whole file has a size, and so has the chunk of samples. Careless writers get one of them wrong."""
    whole = _number(head, 4, 4)
    if _is_placeholder(whole):
        return 0
    place = 12
    while place + 8 <= len(head):
        name, size = head[place : place + 4], _number(head, place + 4, 4)
        if name == b"data":
            return min(8 + whole, place + 8 + size)
        place += 8 + size + size % 2
    return 8 + whole


def _is_placeholder(size: int) -> bool:
    """SoX, arecord and GStreamer write sizes near 2 GiB, and FFmpeg one near 4."""
    return 0x7EFF_0000 <= size <= 0x8001_0000 or size >= 0xFFFF_0000


def _after(data: bytes, mark: bytes) -> int:
    """The place that follows the mark, or 0."""
    place = data.find(mark)
    return 0 if place < 0 else place + len(mark)


def _number(data: bytes, place: int, width: int, order: Any = "little") -> int:
    return int.from_bytes(data[place : place + width], order)
