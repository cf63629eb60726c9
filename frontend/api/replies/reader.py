"""A place in a text that is still arriving.

Whatever reads it is a generator that yields when it needs more, so how the text was cut cannot change the result.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from tercet.frontend.inputs.chat.syntax import Maybe, Pattern, Slot

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

MAX_NAME_LENGTH = 256


class Reader:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text, self.at, self.ended = text, 0, ended
        self.was_cut = False  # by a limit, and not ended by the model
        self.ran_out = False  # something has looked past the end

    @property
    def is_cut_here(self) -> bool:
        return self.was_cut and self.ran_out

    def has(self, size: int) -> Reading[bool]:
        while len(self.text) < self.at + size and not self.ended:
            yield
        self.ran_out |= len(self.text) < self.at + size
        return len(self.text) >= self.at + size

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        yield from self.has(1)
        return self.text[self.at : self.at + 1]

    def skip_space(self) -> Reading[None]:
        while (yield from self.peek()).isspace():
            self.at += 1

    def take_exactly(self, word: str) -> Reading[bool]:
        for size, char in enumerate(word, 1):
            if not (yield from self.has(size)) or self.text[self.at + size - 1] != char:
                return False
        self.at += len(word)
        return True

    def take(self, word: str) -> Reading[bool]:
        """Step over space and `word`, or stay put."""
        start = self.at
        yield from self.skip_space()
        if not (taken := (yield from self.take_exactly(word.lstrip()))):
            self.at = start
        return taken

    def take_while(self, accepts: Callable[[str], bool]) -> Reading[str]:
        start = self.at
        while (char := (yield from self.peek())) and accepts(char):
            self.at += 1
        return self.text[start : self.at]

    def match(self, pattern: Pattern, slots: dict[Slot, str] | None = None) -> Reading[bool]:
        """Step over a pattern and fill in its slots, each of which is one word, or stay put."""
        start = self.at
        for place, part in enumerate(pattern):
            if isinstance(part, Maybe):
                for text in part.texts:
                    if (yield from self.take(text)):
                        break
            elif isinstance(part, Slot):
                following = next((it.strip() for it in pattern[place + 1 :] if isinstance(it, str) and it.strip()), "")
                if not (word := (yield from self._word(following[:1], may_have_space=part is Slot.KEY))):
                    break
                if slots is not None:
                    slots[part] = word
            elif part.strip() and not (yield from self.take(part)):
                break
        else:
            return True
        self.at = start
        return False

    def skip(self, pattern: Pattern) -> Reading[None]:
        """Step over as much of a closing pattern as is there. Models leave parts of it out, or are cut off in one."""
        for part in pattern:
            for text in part.texts if isinstance(part, Maybe) else (part,):
                if isinstance(text, str) and text.strip() and not (yield from self.take(text)):
                    rest = self.text[self.at :].strip()
                    if self.ended and self.ran_out and text.startswith(rest):
                        self.at = len(self.text)

    def copy(self, emit: Emit, marks: tuple[str, ...], must_end: bool = False) -> Reading[str]:
        """Pass on text up to the first of `marks`, and stop before it. Returns that mark, or nothing at the end.

        The text that has been read is forgotten, so no earlier place can be returned to. If a text `must_end` in a
        mark and is cut off, what looks like the beginning of one is left out.
        """
        whole, partial = _finders(marks)
        while True:
            text, self.at = self.text[self.at :], 0
            found = whole.search(text)
            end = found.start() if found else len(text)
            # A mark that is still arriving may begin before the one that was found, or be a longer one.
            if (not self.ended or (must_end and self.was_cut and not found)) and (
                begun := partial.search(text, max(0, len(text) - max(map(len, marks), default=0)))
            ):
                found, end = (None, begun.start()) if begun.start() <= end else (found, end)
            emit(text[:end])
            self.text = "" if self.ended and not found else text[end:]
            if found or self.ended:
                self.ran_out = not found
                return found[0] if found else ""
            yield

    def _word(self, stop: str, may_have_space: bool) -> Reading[str]:
        yield from self.skip_space()
        start, stops = self.at, stop + "<\n" + ("" if may_have_space else ' \t\r"[]{}()')
        word = yield from self.take_while(lambda char: char not in stops and self.at - start <= MAX_NAME_LENGTH)
        return word.strip() if (yield from self.peek()) and len(word) <= MAX_NAME_LENGTH else ""


@functools.cache
def _finders(marks: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Regexes for the longest mark at a place, and for the beginning of a mark at the end of a text."""
    whole = sorted(marks, key=len, reverse=True)
    beginnings = {mark[:size] for mark in marks for size in range(1, len(mark))}
    either = ["|".join(map(re.escape, texts)) or "(?!)" for texts in (whole, beginnings)]
    return re.compile(either[0]), re.compile(rf"(?:{either[1]})\Z")
