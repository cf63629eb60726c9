"""A place in a text that is still arriving.

Whatever reads it is a generator that yields when it needs more, so how the text was cut cannot change the result.
"""

import functools
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from tercet.frontend.inputs.chat.syntax import Maybe, Pattern, Slot

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

MAX_NAME_LENGTH = 256
QUOTES = "\"'`"
SPACE = re.compile(r"\s*")


class Reader:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text = text
        self.at = 0
        self.ended = ended
        self.was_cut = False  # by a limit, and not ended by the model
        self.ran_out = False  # something has looked past the end

    @property
    def is_cut_here(self) -> bool:
        return self.was_cut and self.ran_out

    def extend(self, more: str) -> None:
        # CPython grows a string in place only while one local name holds it.
        text, self.text = self.text, ""
        text += more
        self.text = text

    def wait_for_end(self) -> Reading[None]:
        while not self.ended:
            yield

    def has(self, size: int) -> Reading[bool]:
        while len(self.text) < self.at + size and not self.ended:
            yield
        is_there = len(self.text) >= self.at + size
        self.ran_out |= not is_there
        return is_there

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        yield from self.has(1)
        return self.text[self.at : self.at + 1]

    def ahead(self, reading: Reading[T]) -> Reading[T]:
        """What `reading` finds, without moving."""
        start = self.at
        found = yield from reading
        self.at = start
        return found

    def skip_space(self) -> Reading[None]:
        while (yield from self.peek()).isspace():
            self.at = _end_of_space(self.text, self.at)

    def is_over(self) -> Reading[bool]:
        """Step over space, and say whether that was all."""
        yield from self.skip_space()
        return not (yield from self.peek())

    def take_exactly(self, word: str) -> Reading[bool]:
        while not self.text.startswith(word, self.at):
            begun = self.text[self.at : self.at + len(word)]
            if not word.startswith(begun) or not (yield from self.has(len(begun) + 1)):
                return False
        self.at += len(word)
        return True

    def take(self, word: str) -> Reading[bool]:
        """Step over space and `word`, or stay put."""
        return bool((yield from self.take_any([word.lstrip()])))

    def take_any(self, words: Iterable[str]) -> Reading[str]:
        """Step over space and the first of `words` that is there, or stay put."""
        start = self.at
        yield from self.skip_space()
        for word in words:
            if (yield from self.take_exactly(word)):
                return word
        self.at = start
        return ""

    def take_until(self, stops: str, limit: int | None = None) -> Reading[str]:
        """The text before the first of the characters `stops`, but no more than `limit` of it."""
        start = self.at
        while self.at - start != limit and (char := (yield from self.peek())) and char not in stops:
            self.at += 1
        return self.text[start : self.at]

    def match(self, pattern: Pattern) -> Reading[dict[Slot, str] | None]:
        """Step over a pattern and return its slots, each of which is one word. Or else stay put."""
        start = self.at
        slots: dict[Slot, str] = {}
        for place, part in enumerate(pattern):
            if isinstance(part, Maybe):
                yield from self.take_any(text.lstrip() for text in part.texts)
            elif isinstance(part, Slot):
                slots[part] = yield from self._word(part, pattern[place + 1 :])
                if not slots[part]:
                    break
            elif part.strip() and not (yield from self.take(part)):
                break
        else:
            return slots
        self.at = start
        return None

    def skip(self, pattern: Pattern) -> Reading[None]:
        """Step over as much of a closing pattern as is there. Models leave parts of it out, or are cut off in one."""
        for text in texts_of(pattern):
            if not (yield from self.take(text)) and self.ran_out:
                begun = _end_of_space(self.text, self.at)
                if text.startswith(self.text[begun : begun + len(text)].rstrip()):
                    self.at = len(self.text)

    def copy(self, emit: Emit, marks: tuple[str, ...], must_end: bool = False) -> Reading[str]:
        """Pass on text up to the first of `marks`, and stop before it. Returns that mark, or nothing at the end.

        If a text `must_end` in a mark and is cut off, what looks like the beginning of one is left out.
        """
        while True:
            may_go_on = not self.ended or (must_end and self.was_cut)
            end, mark = _next_mark(self.text, self.at, marks, may_go_on)
            emit(self.text[self.at : end])
            self.at = end
            if mark:
                self.ran_out = False
                return mark
            if self.ended:
                self.at = len(self.text)
                self.ran_out = True
                return ""
            yield

    def next_mark(self, marks: tuple[str, ...]) -> Reading[str]:
        """The first of `marks` in all the text to come, or nothing."""
        ran_out = self.ran_out
        mark = yield from self.ahead(self.copy(len, marks))
        self.ran_out = ran_out
        return mark

    def _word(self, slot: Slot, rest: Pattern) -> Reading[str]:
        following = next(iter(texts_of(rest)), "").strip()
        stops = following[:1] + "<\n"
        if slot is not Slot.KEY:
            stops += " \t\r[]{}()"
        yield from self.skip_space()
        word = yield from self.take_until(stops, MAX_NAME_LENGTH + 1)
        if len(word) > MAX_NAME_LENGTH or not (yield from self.peek()):
            return ""
        word = word.strip()
        if len(word) > 2 and word[0] == word[-1] and word[0] in QUOTES:
            return word[1:-1]
        return word if word == word.strip(QUOTES) else ""


def texts_of(pattern: Pattern) -> list[str]:
    """What a pattern spells out, other than space."""
    texts: list[str] = []
    for part in pattern:
        if isinstance(part, Maybe):
            texts += part.texts
        elif isinstance(part, str) and part.strip():
            texts.append(part)
    return texts


def _end_of_space(text: str, start: int) -> int:
    space = SPACE.match(text, start)
    assert space is not None
    return space.end()


def _next_mark(text: str, start: int, marks: tuple[str, ...], may_go_on: bool) -> tuple[int, str]:
    """The place of the first mark, and that mark. Without one, the place up to which none can begin."""
    whole, partial, longest = _finders(marks)
    found = whole.search(text, start)
    begun = partial.search(text, max(start, len(text) - longest)) if may_go_on else None
    # A mark that is still arriving may begin before the one that was found, or be a longer one.
    if begun and (not found or begun.start() <= found.start()):
        return begun.start(), ""
    if found:
        return found.start(), found[0]
    return len(text), ""


@functools.cache
def _finders(marks: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Regexes for the longest mark at a place and for a mark's beginning at a text's end, and the greatest length."""

    def either(texts: Iterable[str]) -> str:
        return "|".join(map(re.escape, texts)) or "(?!)"

    whole = either(sorted(marks, key=len, reverse=True))
    beginnings = either({mark[:size] for mark in marks for size in range(1, len(mark))})
    return re.compile(whole), re.compile(rf"(?:{beginnings})\Z"), max(map(len, marks), default=0)
