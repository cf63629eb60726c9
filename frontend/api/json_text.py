"""Reading and writing JSON that comes from users."""

import re
from typing import Any

import msgspec

MAX_DEPTH = 128
UNICODE_LINE_ENDS = re.compile("\x85|\u2028|\u2029".encode())


def too_deep(value: Any) -> bool:
    """Whether decoded JSON nests over `MAX_DEPTH` levels."""
    level = [[value]]
    for _ in range(MAX_DEPTH + 1):
        inside = (node.values() if isinstance(node, dict) else node for node in level)
        if not (level := [item for items in inside for item in items if type(item) in (dict, list)]):
            return False
    return True


def one_line(value: Any) -> bytes:
    """JSON that is one line also to `str.splitlines`, which splits at characters that JSON leaves bare."""
    data = msgspec.json.encode(value)
    return data if data.isascii() else UNICODE_LINE_ENDS.sub(lambda end: b"\\u%04x" % ord(end[0].decode()), data)
