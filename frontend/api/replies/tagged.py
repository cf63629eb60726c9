"""Reading arguments that each stand between tags, as JSON text.

Such values are not escaped, so a value may hold the tags, and a model may leave one out. A tag therefore counts only
if what follows it fits. Where a text could mean two calls, the arguments are left without their last brace, so that
no client runs a guess.
"""

import re

from msgspec import Struct

from tercet.frontend.api.replies.arguments import quoted, typed
from tercet.frontend.api.replies.reader import Emit, Reader, Reading, texts_of
from tercet.frontend.api.replies.schemas import Schema
from tercet.frontend.inputs.chat.syntax import Pattern, Slot

AFTER_TAG_NAME = re.compile(r'(=|>| \w+=")$')


class Tags(Struct, frozen=True):
    """An argument's pattern, taken apart."""

    head: Pattern  # all that stands before the value
    opener: str  # the beginning of the tag that `closer` closes
    closer: str
    on_own_lines: bool

    @classmethod
    def of(cls, pattern: Pattern) -> "Tags":
        at = pattern.index(Slot.VALUE)
        last_tag = [text for text in texts_of(pattern[:at]) if text.startswith("<")][-1]
        opener = AFTER_TAG_NAME.sub("", last_tag)
        return cls(pattern[:at], opener, texts_of(pattern[at:])[0], pattern[at - 1] == "\n")

    @property
    def head_start(self) -> str:
        return texts_of(self.head)[0]


class Evidence(Struct):
    """What tells whether a call was read as it was meant."""

    declared: set[str]  # the keys in the function's schema
    given: set[str] = set()
    hidden: set[str] = set()  # keys whose heads were read as a part of some value
    may_lack_head: bool = False  # a value holds a closer that looks like the end of an argument
    is_ambiguous: bool = False

    @property
    def is_clear(self) -> bool:
        missing = self.declared - self.given
        if self.may_lack_head and (missing or not self.declared):
            return False
        return not self.is_ambiguous and not self.hidden & missing


class Value:
    """One value on its way out. Line ends are held back, since the last ones may belong to the tags."""

    def __init__(self, emit: Emit, opener_at: int, on_own_lines: bool) -> None:
        self.opener_at = opener_at
        self.on_own_lines = on_own_lines
        self.is_empty = True
        self.depth = 0  # of the tags that it has opened
        self.has_stray_closer = False
        self._emit = emit
        self._line_ends = 0

    @property
    def is_at_margin(self) -> bool:
        """Whether a tag here stands where those around this value do."""
        return not self.on_own_lines or self._line_ends > 0 or self.is_empty

    def add(self, text: str) -> None:
        words = text.rstrip("\n")
        if words:
            self._emit("\n" * self._line_ends + words)
            self._line_ends = 0
            self.is_empty = False
        self._line_ends += len(text) - len(words)

    def end(self, tags_line_ends: int) -> None:
        self._emit("\n" * (self._line_ends - tags_line_ends))


class TaggedArguments:
    """Reads the arguments of one reply's calls."""

    def __init__(
        self, reader: Reader, pattern: Pattern, call_starts: tuple[str, ...], call_ends: tuple[str, ...]
    ) -> None:
        self._reader = reader
        self._tags = tags = Tags.of(pattern)
        self._call_starts = call_starts
        self._call_ends = call_ends
        self._marks = (tags.closer, tags.opener, tags.head_start, *call_ends)
        self._closer_of: dict[int, int] | None = None  # by the place of its opener
        self._searched = range(0)  # the places from which `_next_mark` is the next
        self._next_mark = ""

    def begin_here(self) -> Reading[bool]:
        reader = self._reader
        if (yield from reader.ahead(reader.match(self._tags.head))):
            return True
        return bool((yield from reader.ahead(reader.take_any(self._call_ends)))) or reader.ran_out

    def read(self, emit: Emit, schema: Schema) -> Reading[bool]:
        """Returns whether the arguments are surely those that the model meant."""
        reader = self._reader
        evidence = Evidence(schema.member_names())
        while slots := (yield from reader.match(self._tags.head)):
            key = slots[Slot.KEY]
            emit(f"{', ' if evidence.given else '{'}{quoted(key)}: ")
            evidence.is_ambiguous |= key in evidence.given
            evidence.given.add(key)
            if not (yield from self._argument(emit, _types(slots, schema), evidence)):
                return False
        if reader.is_cut_here:
            return False
        emit("}" if evidence.given else "{}")
        return evidence.is_clear

    def _argument(self, emit: Emit, types: set[str] | None, evidence: Evidence) -> Reading[bool]:
        """Pass on a value, a string as it arrives. Returns whether it ended."""
        reader, tags = self._reader, self._tags
        opener_at = reader.text.rfind(tags.opener, 0, reader.at)
        evidence.is_ambiguous |= yield from reader.ahead(reader.take_exactly(texts_of(tags.head)[-1]))  # it is doubled
        on_own_lines = tags.on_own_lines and (yield from reader.take_exactly("\n"))
        if types == {"string"}:
            emit('"')
            value = Value(lambda text: emit(quoted(text)[1:-1]), opener_at, on_own_lines)
            if has_ended := (yield from self._value(value, evidence)):
                emit('"')
        else:
            parts: list[str] = []
            if has_ended := (yield from self._value(Value(parts.append, opener_at, on_own_lines), evidence)):
                emit(typed("".join(parts), types))
        return has_ended

    def _value(self, value: Value, evidence: Evidence) -> Reading[bool]:
        reader, tags = self._reader, self._tags
        nested_until: int | None = None  # no mark before this place ends the value
        while mark := (yield from reader.copy(value.add, self._marks, must_end=True)):
            if nested_until is None and mark != tags.closer:
                nested_until = yield from self._matching_closer(value)
            if nested_until is not None and reader.at < nested_until:
                if slots := (yield from reader.ahead(reader.match(tags.head))):
                    evidence.hidden.add(slots[Slot.KEY])
            elif mark == tags.closer:
                if (yield from self._take_closer(value, evidence)):
                    value.end(int(tags.on_own_lines))
                    return True
            elif (yield from self._ends_unclosed(mark, value, evidence)):
                evidence.is_ambiguous |= value.has_stray_closer
                value.end(1 + tags.on_own_lines)
                return True
            if reader.is_cut_here:
                reader.at = len(reader.text)
                break
            value.add(mark)
            reader.at += len(mark)
        return False

    def _take_closer(self, value: Value, evidence: Evidence) -> Reading[bool]:
        """Step over the closer that stands here if it ends the value. Or else note what it may have meant."""
        reader = self._reader
        start = reader.at
        reader.at += len(self._tags.closer)
        if (yield from self._fits(may_end_reply=not value.has_stray_closer)):
            return True
        if value.depth:
            value.depth -= 1
        else:
            value.has_stray_closer = True
            if value.is_at_margin and (yield from reader.peek()) != " ":
                evidence.may_lack_head = True
                ends = (self._tags.closer, *self._call_ends)
                evidence.is_ambiguous |= bool((yield from reader.take_any(ends)))
        reader.at = start
        return False

    def _ends_unclosed(self, mark: str, value: Value, evidence: Evidence) -> Reading[bool]:
        """Whether the next argument or the call's end stands here, though the value was not closed."""
        reader = self._reader
        if mark in self._call_ends:
            return (yield from reader.ahead(self._call_ends_here()))
        if slots := (yield from reader.ahead(reader.match(self._tags.head))):
            key = slots[Slot.KEY]
            if key in evidence.given:
                evidence.is_ambiguous |= value.is_empty or value.has_stray_closer
            elif not value.is_at_margin:
                evidence.hidden.add(key)
            elif key in evidence.declared or not evidence.declared:
                return True
            else:
                evidence.is_ambiguous = True
        value.depth += mark.startswith(self._tags.opener)
        return False

    def _fits(self, may_end_reply: bool) -> Reading[bool]:
        """Whether what stands here can follow an argument."""
        reader = self._reader
        if (yield from reader.ahead(reader.match(self._tags.head))):
            return True
        if (yield from reader.ahead(self._call_ends_here())):
            return True
        return may_end_reply and not reader.was_cut and (yield from reader.ahead(reader.is_over()))

    def _call_ends_here(self) -> Reading[bool]:
        """A call ends at one of its last tags, if no more of an argument comes before the next call."""
        reader, tags = self._reader, self._tags
        if (yield from reader.take_any(self._call_starts)):
            return True
        if not (yield from reader.take_any(self._call_ends)):
            return False
        if reader.at not in self._searched:  # or a row of last tags would be searched again from each
            start = reader.at
            self._next_mark = yield from reader.copy(len, (tags.closer, tags.head_start, *self._call_starts))
            self._searched = range(start, reader.at)
            reader.ran_out = False
        return self._next_mark not in (tags.closer, tags.head_start)

    def _matching_closer(self, value: Value) -> Reading[int]:
        """Where the value ends if its inner tags come in pairs, or else 0. Only the reply's end tells."""
        reader = self._reader
        yield from reader.wait_for_end()
        if self._closer_of is None:
            self._closer_of = _pairs(reader.text, self._tags)
        place = self._closer_of.get(value.opener_at)
        if place is None:
            reader.ran_out |= reader.was_cut
            return 0
        start, reader.at = reader.at, place + len(self._tags.closer)
        fits = yield from self._fits(may_end_reply=True)
        reader.at = start
        return place if fits else 0


def _pairs(text: str, tags: Tags) -> dict[int, int]:
    """The place of each opener's closer."""
    pairs, unclosed = {}, []
    for tag in re.finditer(rf"{re.escape(tags.opener)}(?![\w-])|{re.escape(tags.closer)}", text):
        if tag[0] != tags.closer:
            unclosed.append(tag.start())
        elif unclosed:
            pairs[unclosed.pop()] = tag.start()
    return pairs


def _types(slots: dict[Slot, str], schema: Schema) -> set[str] | None:
    """Only a tag or the function's schema tells a string from other values."""
    said = slots.get(Slot.IS_STRING) or slots.get(Slot.TYPE)
    if said is None:
        return schema.member(slots[Slot.KEY]).types()
    return {"string"} if said in ("true", "string") else None
