"""The headers of Harmony, gpt-oss's format, in which a reply is a row of messages.

A header names a channel and perhaps a recipient, in either order. Models add other words to it, and repeat parts.
"""

import re
from typing import NamedTuple

from tercet.frontend.api.replies.reader import Reader, Reading
from tercet.frontend.inputs.chat.harmony_marks import CHANNEL, CONSTRAIN, FUNCTIONS, HEADER_MARKS, MESSAGE, START

NO_RECIPIENTS = ("assistant", "user", FUNCTIONS)
MAX_HEADER_LENGTH = 512

CHANNEL_NAME = re.compile(r"(?<![\w.=-])(analysis|commentary|final)")
RECIPIENT = re.compile(r"""to=["']?([^\s<{"']+)""")
# What is taken for a header when a model has left out the mark that ends it.
SURELY_HEADER = re.compile(
    rf"""(\s*({re.escape(START)}\s*(assistant)?
            |{re.escape(CHANNEL)}\s*(analysis|commentary|final)?
            |{re.escape(CONSTRAIN)}
            |to=[\w.-]+
            |(json|code)(?=\s*\{{)))*""",
    re.VERBOSE,
)


class Header(NamedTuple):
    channel: str
    recipient: str  # empty in a message to the user
    is_closed: bool  # by its mark


def read_header(reader: Reader) -> Reading[Header]:
    start = reader.at
    is_closed = yield from _find_message(reader)
    if is_closed:
        text = reader.text[start : reader.at]
    elif reader.is_cut_here:
        text = ""
    else:
        found = SURELY_HEADER.match(reader.text, start, reader.at + 1)
        assert found is not None
        text, reader.at = found[0], found.end()
    channels = CHANNEL_NAME.findall(text)
    recipients = [name for name in RECIPIENT.findall(text) if name not in NO_RECIPIENTS]
    return Header(channels[-1] if channels else "", recipients[0] if recipients else "", is_closed)


def _find_message(reader: Reader) -> Reading[bool]:
    """Step over a header and its last mark, or else up to where no header can go on."""
    limit = reader.at + MAX_HEADER_LENGTH
    while reader.at < limit:
        yield from reader.take_until("<{\n", limit - reader.at)
        mark = yield from reader.take_any(HEADER_MARKS)
        if mark == MESSAGE:
            return True
        if not mark:
            break
    if reader.is_cut_here:
        reader.at = len(reader.text)
    return False
