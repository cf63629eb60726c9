"""Reading a call's arguments, in any family's notation, as JSON text.

They are passed on as they arrive, and are not checked against the function's schema: a client sees
what the model wrote.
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
EXACT_WORD = re.compile(rf"true|false|null|True|False|None|{NUMBER.pattern}")  # in JSON or in Python
# A value without quotes that runs on into the next key, because the comma between them is missing.
RUNS_INTO_KEY = re.compile(rf"(^({EXACT_WORD.pattern})|\s)[A-Za-z_]\w*[=:]")
ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.|\Z)", re.DOTALL)
# What follows a backslash, and what the two stand for.
ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": "", "": ""}
ESCAPED |= {char: char for char in "\\/'\""}


def copy_json(reader: Reader, emit: Emit) -> Reading[None]:
    """Pass on the text of one JSON value."""
    yield from reader.skip_space()
    depth = 0
    in_string = False
    escaped = False
    while char := (yield from reader.peek()):
        if not in_string:
            begins_mark = char in "<`"
            ends_scalar = not depth and char in ",:]} \t\r\n"
            if begins_mark or ends_scalar:
                return
        reader.at += 1
        emit(char)
        if in_string:
            in_string = escaped or char != '"'
            escaped = char == "\\" and not escaped
        elif char == '"':
            in_string = True
        elif char in "{[":
            depth += 1
        elif char in "]}":
            depth -= 1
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
        if (yield from _brace_follows(reader)):
            emit("{")  # arguments that come after a stray mark are not none
        else:
            emit("{}")  # a function without parameters may get nothing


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
    if text in ("", "null", '""'):
        return "{}"
    return json_string(text) or text


def json_string(text: str) -> str | None:
    """The string that a piece of JSON spells, if it does."""
    if not text.startswith('"'):
        return None
    try:
        string: str = json.loads(text)
        return string.encode().decode()  # encoding refuses lone surrogates
    except ValueError:
        return None


def literal_as_json(reader: Reader, emit: Emit, keywords: bool = False, bare_strings: bool = True) -> Reading[None]:
    """One value in Python's or Gemma's notation.

    With `keywords`, its brackets hold name=value. With `bare_strings`, a string may lack its quotes.
    """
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
            opener = "{" if is_object else "["
            emit(separator + opener)
            closers.append(BRACKETS[opener])
            expected.append(BRACKETS[char])
            separator = ""
        else:
            is_key = closers[-1:] == ["}"] and separator != ": "
            if not (yield from _scalar(reader, emit, separator, is_key, bare_strings)):
                return
            separator = ""
        if not closers:
            return


def _scalar(reader: Reader, emit: Emit, before: str, is_key: bool, bare_strings: bool) -> Reading[bool]:
    if (yield from reader.take_exactly(GEMMA_QUOTE)):
        emit(before)
        yield from _gemma_string(reader, emit)
        return True
    for quote in ('"""', "'''", '"', "'"):
        if (yield from reader.take_exactly(quote)):
            emit(before)
            yield from _python_string(reader, emit, quote)
            return True
    stops = "<,()[]{}\"'"
    if is_key:
        stops += ":="
    word = (yield from reader.take_until(stops)).strip()
    if not word or reader.is_cut_here:
        return False
    if is_key:
        emit(before + quoted(word))
        return True
    if RUNS_INTO_KEY.search(word) or not (bare_strings or EXACT_WORD.fullmatch(word)):
        return False
    emit(before + _word_as_json(word))
    return True


def _word_as_json(word: str) -> str:
    if word.lower() in WORDS:
        return WORDS[word.lower()]
    if NUMBER.fullmatch(word):
        return word
    return quoted(word)


def _python_string(reader: Reader, emit: Emit, quote: str) -> Reading[None]:
    start = reader.at
    while True:
        end = reader.at
        is_closed = yield from reader.take_exactly(quote)
        if is_closed:
            break
        char = yield from reader.peek()
        if not char:
            break
        if char == "\\" and (yield from reader.has(2)):
            reader.at += 1
        reader.at += 1
    text = ESCAPE.sub(_unescaped, reader.text[start:end])
    # This joins JSON's pairs of escapes.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if is_closed:
        emit(quoted(text))
    else:
        emit(quoted(text).removesuffix('"'))


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    if len(code) > 1:
        return chr(int(code[1:], 16))
    return ESCAPED.get(code, escape[0])


def _gemma_string(reader: Reader, emit: Emit) -> Reading[None]:
    emit('"')
    closer = yield from reader.copy(lambda text: emit(quoted(text)[1:-1]), (GEMMA_QUOTE,), must_end=True)
    reader.at += len(closer)
    if closer:
        emit('"')


def typed(text: str, types: set[str] | None) -> str:
    """`text` as a value of one of the types, and else as a string."""
    may_be_string = not types or "string" in types  # then none and [draft] are text, and no null or list
    for candidate in (text.strip(), from_literal(text, bare_strings=not may_be_string)):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            kind = json_type_of(msgspec.json.decode(candidate))
            if _is_meant(kind, text, types):
                return candidate
    return quoted(text)


def _is_meant(kind: str, text: str, types: set[str] | None) -> bool:
    """Whether a text that can be read as JSON of this kind is meant so, and not as a bare string."""
    if not types or "string" not in types:
        return kind != "string" or text.lstrip().startswith('"')
    if kind == "string":
        return False
    return kind in types or (kind == "integer" and "number" in types)


def from_literal(text: str, bare_strings: bool) -> str:
    """The JSON for one value in Python's notation, as some templates print them. Or else nothing."""
    reader = Reader(text.strip(), ended=True)
    pieces: list[str] = []
    next(literal_as_json(reader, pieces.append, bare_strings=bare_strings), None)
    return "".join(pieces) if reader.at == len(reader.text) else ""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
