"""Dividing a chat reply, as it arrives, into reasoning, content and tool calls."""

from collections.abc import Mapping

from msgspec import Struct

from tercet.frontend.api.json_text import Json
from tercet.frontend.api.replies import harmony
from tercet.frontend.api.replies.calls import CallReader
from tercet.frontend.api.replies.pieces import Piece, PieceKind, Pieces
from tercet.frontend.api.replies.reader import Reader, Reading
from tercet.frontend.inputs.chat import harmony_marks
from tercet.frontend.inputs.chat.syntax import THINK, CallSyntax, ReasoningSyntax


class ReplyForm(Struct, frozen=True):
    """What a reply may hold."""

    reasoning: ReasoningSyntax | None = None
    reasoning_is_open: bool = False  # the prompt has already written the first tag
    reasoning_is_content: bool = False  # it stays in the content, tags and all, but holds no calls
    calls: CallSyntax | None = None
    functions: Mapping[str, Json] = {}  # the schema of each one's parameters
    parallel: bool = True
    is_constrained: bool = False  # by a grammar of calls, so what that does not check is no call


class ReplyParser:
    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        self._reader = Reader()
        self._pieces = Pieces(form.parallel)
        self._calls = CallReader(self._reader, self._pieces, form.calls or CallSyntax(()), form.functions)
        self.is_plain = False  # all the rest of the reply is content
        if any(syntax and syntax.has_headers for syntax in (form.calls, form.reasoning)):
            self._reading = self._messages()
        else:
            self._reading = self._reply()

    @property
    def num_calls(self) -> int:
        return self._pieces.num_calls

    def feed(self, text: str, finish_reason: str | None) -> list[Piece]:
        """What `text` adds to the reply."""
        if self.is_plain:
            return [Piece("content", text)] if text else []
        self._reader.extend(text)
        self._reader.ended = finish_reason is not None
        self._reader.was_cut = finish_reason not in (None, "stop")
        next(self._reading, None)
        return self._pieces.take()

    def _reply(self) -> Reading[None]:
        reader, reasoning = self._reader, self._form.reasoning
        framing: tuple[str, ...] = ()
        if reasoning is not None:
            if (yield from reader.take(reasoning.start)) or self._form.reasoning_is_open:
                yield from self._reasoning(reasoning, opening=reader.text[: reader.at])
            if reasoning is not THINK:  # whose tags are ordinary text after a reply's beginning
                framing = tuple(filter(None, (reasoning.start, reasoning.answer_start, *reasoning.framing)))
        yield from self._calls.read(trigger="")
        if not framing and not self._calls.triggers:
            self._pieces.add_text("content", reader.text[reader.at :])
            self._pieces.keep_space("content")
            self.is_plain = True
            return
        while mark := (yield from self._text("content", framing)):
            reader.at += len(mark)
            if reasoning is not None and mark == reasoning.start:
                yield from self._reasoning(reasoning, opening=mark)

    def _reasoning(self, syntax: ReasoningSyntax, opening: str) -> Reading[None]:
        reader, pieces = self._reader, self._pieces
        is_content = self._form.reasoning_is_content
        kind: PieceKind = "content" if is_content else "reasoning"
        if is_content:
            pieces.add_text(kind, opening)
        else:
            yield from reader.skip_space()
        mark = yield from self._copy(kind, (syntax.end, *self._calls.triggers))
        if mark in self._calls.triggers:
            # A model may muse about a call, and it may make one without ending its reasoning. Only the end tells.
            if (yield from reader.next_mark((syntax.end,))) or reader.was_cut:
                mark = yield from self._copy(kind, (syntax.end,))
            else:
                yield from self._text(kind, (), until_call=True)
                return
        reader.at += len(mark)
        if is_content:
            pieces.add_text(kind, mark)
        else:
            pieces.drop_space()
            yield from reader.skip_space()

    def _messages(self) -> Reading[None]:
        """A reply in Harmony."""
        reader = self._reader
        kind: PieceKind = "reasoning" if self._form.reasoning_is_open else "content"
        marks = (*harmony_marks.HEADER_MARKS, *harmony_marks.END_MARKS, harmony_marks.TO_FUNCTION)
        if (yield from reader.ahead(reader.take_any(("to=",)))):
            yield from reader.skip_space()
            kind = yield from self._header(kind, "to=")
        while mark := (yield from self._text(kind, marks)):
            if mark in harmony_marks.END_MARKS:
                reader.at += len(mark)
                self._pieces.drop_space()
                if kind == "reasoning":
                    yield from reader.skip_space()
                kind = "content"
            else:
                kind = yield from self._header(kind, mark)

    def _header(self, kind: PieceKind, mark: str) -> Reading[PieceKind]:
        """Read a header, and a call if it announces one. Returns the kind of the text that follows."""
        reader, form = self._reader, self._form
        start = reader.at
        header = yield from harmony.read_header(reader)
        if reader.is_cut_here:
            return kind
        if mark.startswith("to=") and not header.is_closed:  # words in a sentence
            reader.at = start + len(mark)
            self._pieces.add_text(kind, mark)
            return kind
        self._pieces.drop_space()
        name = header.recipient.removeprefix(harmony_marks.FUNCTIONS)
        is_function = name != header.recipient or (name in form.functions and not form.is_constrained)
        if name and is_function and form.calls:
            while (yield from reader.take(harmony_marks.MESSAGE)):
                pass
            if header.is_closed or (yield from reader.ahead(reader.take("{"))):
                yield from self._calls.read_json_call(name)
            return "content"
        if header.channel == "analysis":
            yield from reader.skip_space()
            return "reasoning"
        return "content"

    def _text(self, kind: PieceKind, marks: tuple[str, ...], until_call: bool = False) -> Reading[str]:
        """Read text and the calls in it, and stop before one of `marks`. Returns that mark, or nothing at the end."""
        reader, calls = self._reader, self._calls
        while True:
            closers = calls.closers if self.num_calls else ()  # which a malformed call has left behind
            mark = yield from self._copy(kind, (*calls.triggers, *marks, *closers))
            if mark in calls.triggers:
                was_tried = reader.at < calls.tried_until
                if (yield from calls.read(mark)):
                    if until_call:
                        return ""
                    continue
                if reader.is_cut_here:  # before the function's name was known
                    return ""
                # Text that has twice proved to be no call is not read again, or nested triggers would cost n².
                end = max(reader.at + len(mark), calls.tried_until if was_tried else 0)
                self._pieces.add_text(kind, reader.text[reader.at : end])
                reader.at = end
            elif mark in closers and mark not in marks:
                reader.at += len(mark)
                yield from reader.skip_space()
            else:
                return mark

    def _copy(self, kind: PieceKind, marks: tuple[str, ...]) -> Reading[str]:
        """Add text up to one of `marks`. The space before it is held back, or else added at the reply's end."""
        mark = yield from self._reader.copy(lambda text: self._pieces.add_text(kind, text), marks)
        if not mark:
            self._pieces.keep_space(kind)
        return mark
