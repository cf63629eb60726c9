"""Dividing a chat reply, as it arrives, into reasoning, content and tool calls."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from tercet.frontend.api.json_text import Json
from tercet.frontend.api.replies import arguments
from tercet.frontend.api.replies.reader import Reader, Reading
from tercet.frontend.api.replies.schemas import Schema
from tercet.frontend.inputs.chat.syntax import THINK, CallSyntax, Pattern, ReasoningSyntax, Slot, Spelling

PieceKind = Literal["reasoning", "content", "call", "arguments"]


class Piece(NamedTuple):
    """More of a reply. A call's text is its function's name, and its arguments follow it as JSON."""

    kind: PieceKind
    text: str


class ReplyForm(Struct, frozen=True):
    """What a reply may hold."""

    reasoning: ReasoningSyntax | None = None
    reasoning_is_open: bool = False  # the prompt has already written the first tag
    reasoning_is_content: bool = False  # it stays in the content, tags and all, but holds no calls
    calls: CallSyntax | None = None
    functions: Mapping[str, Json] = {}  # the schema of each one's parameters
    parallel: bool = True


class ReplyParser:
    def __init__(self, form: ReplyForm) -> None:
        self.num_calls = 0
        self._form = form
        self._spellings = form.calls.spellings if form.calls else ()
        self._triggers = tuple(spelling.trigger for spelling in self._spellings if spelling.trigger)
        self._reader = Reader()
        self._pieces: list[tuple[PieceKind, list[str]]] = []
        self._space = ""  # held back, since it is dropped before a mark
        self._reading = self._reply()

    def feed(self, text: str, finish_reason: str | None) -> list[Piece]:
        """What `text` adds to the reply."""
        reader = self._reader
        reader.text += text
        reader.ended, reader.was_cut = finish_reason is not None, finish_reason not in (None, "stop")
        self._pieces = []
        next(self._reading, None)
        return [Piece(kind, "".join(texts)) for kind, texts in self._pieces]

    def _reply(self) -> Reading[None]:
        reader, reasoning = self._reader, self._form.reasoning
        framing: tuple[str, ...] = ()
        if reasoning is not None:
            if (yield from reader.take(reasoning.start)) or self._form.reasoning_is_open:
                yield from self._reasoning(reasoning)
            if reasoning is not THINK:  # whose tags are ordinary text after a reply's beginning
                framing = tuple(filter(None, (reasoning.start, reasoning.answer_start, *reasoning.framing)))
        yield from self._calls(trigger="")
        while True:
            closers = self._closers() if self.num_calls else ()
            mark = yield from self._copy("content", (*self._triggers, *framing, *closers))
            if not mark:
                return
            if mark in self._triggers and (yield from self._calls(mark)):
                continue
            if mark in self._triggers and reader.is_cut_here:  # before the function's name was known
                return
            reader.at += len(mark)
            if reasoning is not None and mark == reasoning.start:
                yield from self._reasoning(reasoning)
            elif mark in self._triggers:  # not a call after all
                self._add_text("content", mark)
            elif mark in closers:
                yield from reader.skip_space()

    def _reasoning(self, syntax: ReasoningSyntax) -> Reading[None]:
        reader, is_content = self._reader, self._form.reasoning_is_content
        kind: PieceKind = "content" if is_content else "reasoning"
        if is_content:
            self._add_text(kind, reader.text[: reader.at])
        else:
            yield from reader.skip_space()
        while (mark := (yield from self._copy(kind, (syntax.end, *self._triggers)))) in self._triggers:
            # A model may muse about a call, and it may make one without ending its reasoning. Only the end tells.
            searched = 0
            while reader.text.find(syntax.end, max(0, searched - len(syntax.end))) < 0 and not reader.ended:
                searched = len(reader.text)
                yield
            if syntax.end not in reader.text and not reader.was_cut and (yield from self._calls(mark)):
                return
            reader.at += len(mark)
            self._add_text(kind, mark)
        reader.at += len(mark)
        if is_content:
            self._add_text(kind, mark)
        else:
            self._space = ""
            yield from reader.skip_space()

    def _calls(self, trigger: str) -> Reading[bool]:
        """Read the calls that begin here, or stay put."""
        reader = self._reader
        start, before = reader.at, self.num_calls
        for spelling in self._spellings:
            if spelling.trigger == trigger and (yield from reader.match(spelling.opening)):
                while (yield from self._call(spelling)):
                    yield from reader.skip(spelling.separator or ())
                    yield from reader.take("," if not trigger else "")
                    start = reader.at
                reader.at = start
                if self.num_calls > before:
                    if reader.is_cut_here:  # in the opening of another call
                        reader.at = len(reader.text)
                    yield from reader.skip(spelling.closing)
                    yield from reader.skip_space()
                    return True
        return False

    def _call(self, spelling: Spelling) -> Reading[bool]:
        reader, syntax = self._reader, self._form.calls
        assert syntax is not None
        head, body, tail = _divided(spelling.call)
        slots: dict[Slot, str] = {}
        if not (yield from reader.match(head, slots)):
            return False
        if body is Slot.OBJECT:
            if not (yield from self._object(spelling)):
                return False
            start = reader.at
            while tail and (yield from self._object(spelling)):  # some put several calls between one pair of tags
                start = reader.at
            reader.at = start
        elif not self._is_function(name := slots[Slot.NAME], spelling) or not (yield from self._has_arguments()):
            return False
        else:
            self._open_call(name)
            if syntax.arguments == "json":
                yield from arguments.json_arguments(reader, self._add_arguments)
            elif isinstance(syntax.arguments, str):
                yield from arguments.literal_as_json(reader, self._add_arguments, keywords=True)
            else:
                schema = Schema.of(self._form.functions.get(name))
                yield from arguments.tagged_arguments(reader, self._add_arguments, syntax.arguments, schema)
        yield from reader.skip(tail)
        return True

    def _has_arguments(self) -> Reading[bool]:
        """Whether arguments follow, or the call's end. That tells a function's name from a word in a sentence."""
        reader, syntax = self._reader, self._form.calls
        assert syntax is not None
        yield from reader.skip_space()
        char = yield from reader.peek()
        if isinstance(syntax.arguments, str) and syntax.arguments != "json":
            return char == ("(" if syntax.arguments == "python" else "{")
        return char in ("", "<", "{", '"', "[", "`")

    def _object(self, spelling: Spelling) -> Reading[bool]:
        """Read {"name": ..., "arguments": ...}. The arguments stream if the name is known by then."""
        reader = self._reader
        if not (yield from reader.take("{")):
            return False
        fields: dict[str, str] = {}
        opened = False

        def open_call() -> bool:
            name = arguments.json_string(fields.get("name", ""))
            if is_call := name is not None and self._is_function(name, spelling):
                self._open_call(name or "")
            return is_call

        while (key := arguments.json_string((yield from arguments.whole_json(reader)))) and (
            yield from reader.take(":")
        ):
            key = "arguments" if key == "parameters" else key
            if key == "arguments" and not opened and (opened := open_call()):
                yield from arguments.json_arguments(reader, self._add_arguments)
            else:
                fields[key] = yield from arguments.whole_json(reader)
            if not (yield from reader.take(",")):
                break
        if (yield from reader.take("}")) and not opened and (opened := open_call()):
            self._add_arguments(arguments.unquoted_arguments(fields.get("arguments", "")))
        return opened

    def _is_function(self, name: str, spelling: Spelling) -> bool:
        """Without a trigger, only a known name tells a call from an answer that looks like one."""
        return bool(name) and (bool(spelling.trigger) or name in self._form.functions)

    def _closers(self) -> tuple[str, ...]:
        """The tags that end calls. One that a malformed call has left behind is not content."""
        parts = (part for spelling in self._spellings for part in (*_divided(spelling.call)[2], *spelling.closing))
        return tuple(part for part in parts if isinstance(part, str) and part.startswith("<"))

    def _copy(self, kind: PieceKind, marks: tuple[str, ...]) -> Reading[str]:
        """Add text up to one of `marks`. The space before it is held back, or else added at the reply's end."""
        emit = self._add_text if marks else self._add
        if not marks:
            self._add(kind, self._space)
            self._space = ""
        mark = yield from self._reader.copy(lambda text: emit(kind, text), marks)
        if not mark:
            self._add(kind, self._space)
            self._space = ""
        return mark

    def _add_text(self, kind: PieceKind, text: str) -> None:
        if words := text.rstrip():
            self._add(kind, self._space + words)
            self._space = ""
        self._space += text[len(words) :]

    def _open_call(self, name: str) -> None:
        self.num_calls += 1
        self._space = ""
        if self._form.parallel or self.num_calls == 1:
            self._pieces.append(("call", [name]))

    def _add_arguments(self, text: str) -> None:
        if self._form.parallel or self.num_calls == 1:
            self._add("arguments", text)

    def _add(self, kind: PieceKind, text: str) -> None:
        if text and self._pieces and self._pieces[-1][0] == kind:
            self._pieces[-1][1].append(text)
        elif text:
            self._pieces.append((kind, [text]))


def _divided(call: Pattern) -> tuple[Pattern, Slot, Pattern]:
    """A call's pattern before its arguments, their slot, and the pattern after them."""
    body = Slot.OBJECT if Slot.OBJECT in call else Slot.ARGUMENTS
    return call[: call.index(body)], body, call[call.index(body) + 1 :]
