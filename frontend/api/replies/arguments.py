"""Reading a call's arguments, in any family's notation, as JSON text. They are passed on as they arrive.

They are not checked against the function's schema: a client sees what the model wrote.
"""

import contextlib
import json
import re

import msgspec

from tercet.frontend.api.replies.reader import MAX_NAME_LENGTH, Emit, Reader, Reading
from tercet.frontend.inputs.chat.syntax import GEMMA_QUOTE, json_type_of

BRACKETS = {"(": ")", "[": "]", "{": "}"}
WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.|\Z)", re.DOTALL)
ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": "", "": "", **{char: char for char in "\\/'\""}}


def copy_json(reader: Reader, emit: Emit) -> Reading[None]:
    """Pass on the text of one JSON value."""
    yield from reader.skip_space()
    depth, in_string, escaped = 0, False, False
    while char := (yield from reader.peek()):
        if not in_string and (char in "<`" or (not depth and char in ",:]} \t\r\n")):
            return
        reader.at += 1
        emit(char)
        if in_string:
            in_string = escaped or char != '"'
            escaped = char == "\\" and not escaped
        else:
            in_string = char == '"'
            depth += (char in "{[") - (char in "]}")
        if not depth and not in_string and char in '"]}':
            return


def whole_json(reader: Reader) -> Reading[str]:
    pieces: list[str] = []
    yield from copy_json(reader, pieces.append)
    return "".join(pieces)


def json_arguments(reader: Reader, emit: Emit) -> Reading[None]:
    yield from reader.skip_space()
    if (yield from reader.peek()) == "{":
        yield from copy_json(reader, emit)
    elif text := (yield from whole_json(reader)):
        emit(unquoted_arguments(text))
    elif not reader.is_cut_here:  # "{}" would make it look complete
        # A function without parameters may get nothing. But arguments that come after a stray mark are not none.
        emit("{" if (yield from _brace_follows(reader)) else "{}")


def _brace_follows(reader: Reader) -> Reading[bool]:
    """Whether an object stands behind the one mark that is here."""
    start = reader.at
    yield from reader.take_until(">{}", MAX_NAME_LENGTH)
    yield from reader.take(">")
    follows = yield from reader.take("{")
    reader.at = start
    return follows


def unquoted_arguments(text: str) -> str:
    """Some models quote the arguments, and some leave out empty ones."""
    return "{}" if text in ("", "null", '""') else json_string(text) or text


def json_string(text: str) -> str | None:
    """The string that a piece of JSON spells, if it does."""
    try:
        return json.loads(text).encode().decode() if text.startswith('"') else None  # encoding refuses lone surrogates
    except ValueError:
        return None


def literal_as_json(reader: Reader, emit: Emit, keywords: bool = False) -> Reading[None]:
    """One value in Python's notation or Gemma's. With `keywords`, its outer round brackets hold name=value."""
    closers: list[str] = []  # in JSON, of the brackets that are open
    expected: list[str] = []  # the same, as the model must write them
    separator = ""  # held back, since a comma may turn out to be the last thing in its brackets
    while True:
        yield from reader.skip_space()
        char = yield from reader.peek()
        if char and char in ")]}" and closers:
            if char != expected.pop():
                return
            reader.at += 1
            emit(closers.pop())
            separator = ""
        elif char and char in ",:=" and closers:
            reader.at += 1
            separator = ", " if char == "," else ": "
        elif char and char in "([{":
            reader.at += 1
            is_object = char == "{" or (keywords and not closers)
            emit(separator + ("{" if is_object else "["))
            closers.append("}" if is_object else "]")
            expected.append(BRACKETS[char])
            separator = ""
        else:
            is_key = closers[-1:] == ["}"] and separator != ": "
            if not (yield from _scalar(reader, emit, separator, is_key)):
                return
            separator = ""
        if not closers:
            return


def _scalar(reader: Reader, emit: Emit, before: str, is_key: bool) -> Reading[bool]:
    if (yield from reader.take_exactly(GEMMA_QUOTE)):
        emit(before)
        yield from _gemma_string(reader, emit)
        return True
    for quote in ('"""', "'''", '"', "'"):
        if (yield from reader.take_exactly(quote)):
            emit(before)
            yield from _python_string(reader, emit, quote)
            return True
    stops = "<,()[]{}\"'" + (":=" if is_key else "")
    word = (yield from reader.take_until(stops)).strip()
    if not word or reader.is_cut_here:
        return False
    is_json = not is_key and (word.lower() in WORDS or NUMBER.fullmatch(word))
    emit(before + (WORDS.get(word.lower(), word) if is_json else quoted(word)))
    return True


def _python_string(reader: Reader, emit: Emit, quote: str) -> Reading[None]:
    start, closed = reader.at, False
    while not (closed := (yield from reader.take_exactly(quote))) and (char := (yield from reader.peek())):
        reader.at += 2 if char == "\\" and (yield from reader.has(2)) else 1
    text = ESCAPE.sub(_unescaped, reader.text[start : reader.at - len(quote) * closed])
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins JSON's pairs of escapes
    emit(quoted(text) if closed else quoted(text)[:-1])


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else ESCAPED.get(escape[1], escape[0])


def _gemma_string(reader: Reader, emit: Emit) -> Reading[None]:
    emit('"')
    closer = yield from reader.copy(lambda text: emit(quoted(text)[1:-1]), (GEMMA_QUOTE,), must_end=True)
    reader.at += len(closer)
    if closer:
        emit('"')


def typed(text: str, types: set[str] | None) -> str:
    """`text` as a value of one of the types, and else as a string."""
    for candidate in (text.strip(), from_literal(text)):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            kind = json_type_of(msgspec.json.decode(candidate))
            if types and "string" in types:
                if kind != "string" and (kind in types or (kind == "integer" and "number" in types)):
                    return candidate
            elif kind != "string" or text.lstrip().startswith('"'):
                return candidate
    return quoted(text)


def from_literal(text: str) -> str:
    """The JSON for a text that is one value in Python's notation, as some templates print them. Or else nothing."""
    reader = Reader(text.strip(), ended=True)
    pieces: list[str] = []
    next(literal_as_json(reader, pieces.append), None)
    return "".join(pieces) if reader.at == len(reader.text) else ""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
