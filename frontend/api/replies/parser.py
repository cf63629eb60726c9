"""Dividing a chat reply, as it arrives, into reasoning, content and tool calls.

The parser is a generator that yields whenever it needs more text, so how the text was cut cannot change the result.
"""

import json
import uuid
from collections.abc import Callable, Collection, Generator
from typing import Any, Literal, TypeVar

from msgspec import Struct

from tercet.frontend.inputs.chat import CALL, END_CALL

T = TypeVar("T")
Reading = Generator[None, None, T]
Delta = dict[str, Any]
CallForm = Literal["hermes", "llama3_json"]

THINK, END_THINK = "<think>", "</think>"
PYTHON_TAG = "<|python_tag|>"
TAGS = (THINK, END_THINK, CALL, END_CALL, PYTHON_TAG)


class ReplyForm(Struct, frozen=True):
    """What a reply may hold."""

    reasoning: Literal["off", "tagged", "open"] = "off"  # open: the prompt has already written the first tag
    calls: CallForm | Literal["none", "arguments"] = "none"  # arguments: those of names[0], bare
    names: Collection[str] = ()
    parallel: bool = True


class ReplyParser:
    def __init__(self, form: ReplyForm) -> None:
        self.num_calls = 0
        self._form = form
        self._text, self._at, self._ended = "", 0, False
        self._delta: Delta = {}
        self._reader = self._reply()

    def feed(self, text: str, last: bool) -> Delta:
        """What `text` adds to the message, as an OpenAI delta."""
        self._text += text
        self._ended = last
        self._delta = {}
        next(self._reader, None)
        return self._delta

    def _reply(self) -> Reading[None]:
        form = self._form
        if form.reasoning != "off" and ((yield from self._take(THINK)) or form.reasoning == "open"):
            yield from self._skip_space()
            yield from self._copy("reasoning", until=END_THINK)
            yield from self._skip_space()
        if form.calls == "arguments":
            self._open_call(next(iter(form.names)))
            yield from self._value(self._add_arguments)
            return
        if form.calls == "llama3_json":
            yield from self._bare_calls()
        while tag := (yield from self._copy("content", until=CALL if form.calls == "hermes" else None)):
            if (yield from self._call()):
                closed = yield from self._take(END_CALL)
                yield from self._skip_space()
                if not closed and self._ended and END_CALL.startswith(self._text[self._at :]):  # cut off in the tag
                    return
            else:  # not a call after all, so it is handed on as text
                self._at = 0
                self._add("content", tag)

    def _bare_calls(self) -> Reading[None]:
        """JSON objects at the start of the reply, alone or in an array."""
        yield from self._take(PYTHON_TAG)
        start = self._at
        yield from self._take("[")
        while (yield from self._call()):
            for separator in ",;]":
                yield from self._take(separator)
            yield from self._skip_space()
            start = self._at
        self._at = start

    def _call(self) -> Reading[bool]:
        """Read {"name": ..., "arguments": ...}. The arguments stream if the name is known by then."""
        if not (yield from self._take("{")):
            return False
        fields: dict[str, str] = {}
        opened = False
        while (key := _string((yield from self._whole_value()))) and (yield from self._take(":")):
            key = "arguments" if key == "parameters" else key
            if key == "arguments" and not opened and (name := self._name(fields)):
                opened = True
                self._open_call(name)
                yield from self._arguments()
            else:
                fields[key] = yield from self._whole_value()
            if not (yield from self._take(",")):
                break
        if (yield from self._take("}")) and not opened and (name := self._name(fields)):
            opened = True
            self._open_call(name)
            self._add_arguments(_arguments_text(fields.get("arguments", "")))
        return opened

    def _arguments(self) -> Reading[None]:
        yield from self._skip_space()
        if self._text.startswith("{", self._at):
            yield from self._value(self._add_arguments)
        elif (yield from self._has(1)):  # or else the reply was cut here, and "{}" would make the call look complete
            self._add_arguments(_arguments_text((yield from self._whole_value())))

    def _name(self, fields: dict[str, str]) -> str | None:
        """Without a tag, only a known name tells a call from an answer in JSON."""
        name = _string(fields.get("name", ""))
        return name if self._form.calls == "hermes" or name in self._form.names else None

    def _whole_value(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self._value(pieces.append)
        return "".join(pieces)

    def _value(self, emit: Callable[[str], None]) -> Reading[None]:
        """Pass on the text of one JSON value. It is not checked: a client sees what the model wrote."""
        yield from self._skip_space()
        depth, quoted, escaped = 0, False, False
        while (yield from self._has(1)):
            char = self._text[self._at]
            if not quoted and (char == "<" or (not depth and char in ",:]} \t\r\n")):
                return
            self._at += 1
            emit(char)
            if quoted:
                quoted, escaped = escaped or char != '"', char == "\\" and not escaped
            else:
                quoted = char == '"'
                depth += (char in "{[") - (char in "]}")
            if not depth and not quoted and char in '"]}':
                return

    def _copy(self, field: str, until: str | None) -> Reading[str]:
        """Add text to a field up to a tag. Return the tag with the space before it, or nothing at the end."""
        while True:
            text, self._at = self._text[self._at :], 0
            if until and (found := text.find(until)) >= 0:
                self._add(field, before := text[:found].rstrip())
                self._text = text[found + len(until) :]
                return text[len(before) : found] + until
            safe = len(text)
            if until and not self._ended:
                tag = text.rfind("<")
                safe = len(text[: tag if until.startswith(text[tag:]) and tag >= 0 else safe].rstrip())
            self._add(field, text[:safe])
            self._text = text[safe:]
            if self._ended:
                return ""
            yield

    def _take(self, word: str) -> Reading[bool]:
        """Step over space and `word`, or stay put."""
        start = self._at
        yield from self._skip_space()
        for size, char in enumerate(word, 1):
            if not (yield from self._has(size)) or self._text[self._at + size - 1] != char:
                self._at = start
                return False
        self._at += len(word)
        return True

    def _skip_space(self) -> Reading[None]:
        while (yield from self._has(1)) and self._text[self._at].isspace():
            self._at += 1

    def _has(self, size: int) -> Reading[bool]:
        while len(self._text) < self._at + size and not self._ended:
            yield
        return len(self._text) >= self._at + size

    def _add(self, field: str, text: str) -> None:
        if text:
            self._delta[field] = self._delta.get(field, "") + text

    def _open_call(self, name: str) -> None:
        self.num_calls += 1
        if self._form.parallel or self.num_calls == 1:
            call = {"index": self.num_calls - 1, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            self._delta.setdefault("tool_calls", []).append(call | {"function": {"name": name, "arguments": ""}})

    def _add_arguments(self, text: str) -> None:
        if self._form.parallel or self.num_calls == 1:
            calls = self._delta.setdefault("tool_calls", [{"index": self.num_calls - 1, "function": {"arguments": ""}}])
            calls[-1]["function"]["arguments"] += text


def _string(text: str) -> str | None:
    """The string that a piece of JSON spells, if it does."""
    try:
        return json.loads(text).encode().decode() if text.startswith('"') else None  # encoding refuses lone surrogates
    except ValueError:
        return None


def _arguments_text(text: str) -> str:
    """Some models quote the arguments, and some leave out empty ones."""
    return "{}" if text in ("", "null", '""') else _string(text) or text
