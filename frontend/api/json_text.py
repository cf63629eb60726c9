"""Reading and writing JSON that comes from users."""

import codecs
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from tercet.core.protocol.errors import InvalidRequestError

Json = dict[str, Any]

MAX_DEPTH = 128
MAX_JSON_MARKS = 1 << 21  # commas and opening brackets, which bound the objects that decoding makes
PIECE_ITEMS = 256
UNICODE_LINE_ENDS = re.compile("\x85|\u2028|\u2029".encode())


def decode(data: bytes, what: str = "The body") -> Any:
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_JSON_MARKS:
        raise InvalidRequestError(f"{what} has over {MAX_JSON_MARKS:,} commas and brackets. Send it in parts.")
    try:
        body = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
        if too_deep(body):
            raise RecursionError
        return body
    except RecursionError:
        raise InvalidRequestError(f"{what} nests over {MAX_DEPTH} levels.") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise InvalidRequestError(f"{what} is not JSON in UTF-8: {error}") from None


def too_deep(value: Any) -> bool:
    """Whether decoded JSON nests over `MAX_DEPTH` levels."""
    level = [[value]]
    for _ in range(MAX_DEPTH + 1):
        inside = (node.values() if isinstance(node, dict) else node for node in level)
        level = [item for items in inside for item in items if type(item) in (dict, list)]
        if not level:
            return False
    return True


def one_line(value: Any) -> bytes:
    """JSON that is one line also to `str.splitlines`, which knows more line ends than JSON does."""
    data = msgspec.json.encode(value)
    if data.isascii():
        return data
    return UNICODE_LINE_ENDS.sub(lambda end: b"\\u%04x" % ord(end[0].decode()), data)


def in_pieces(value: Any) -> Iterator[bytes]:
    """`one_line`, a little at a time, because no other thread runs during a call to the encoder."""
    if _has_lists(value):
        before = b"{"
        for key, item in value.items():
            yield before + one_line(key) + b":"
            yield from in_pieces(item)
            before = b","
        yield b"}"
    elif isinstance(value, list) and value:
        yield from _list_in_pieces(value)
    else:
        yield one_line(value)


def _list_in_pieces(items: list[Any]) -> Iterator[bytes]:
    before = b"["
    if _has_lists(items[0]):  # such as a reply's choices, of which each may be large
        for item in items:
            yield before
            yield from in_pieces(item)
            before = b","
    else:
        for start in range(0, len(items), PIECE_ITEMS):
            yield before + one_line(items[start : start + PIECE_ITEMS])[1:-1]
            before = b","
    yield b"]"


def _has_lists(value: Any) -> bool:
    """Whether it is an object with a list at any depth."""
    if not isinstance(value, dict):
        return False
    return any(isinstance(item, list) or _has_lists(item) for item in value.values())
