"""Token ids to text, one token at a time, and stop strings in that text."""

import bisect
import codecs
import re
from collections.abc import Sequence, Set
from typing import Any

# Byte-level BPE writes printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(0x100)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + place): byte for place, byte in enumerate(_UNPRINTABLE)}


class Vocabulary(dict[int, str | bytes]):
    """What each token adds to a text: a string, or bytes if it holds part of a character. Filled as ids are met."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        added_special = {token_id for token_id, token in added.items() if token.special}
        self.special_ids = frozenset(tokenizer.all_special_ids) | added_special
        # Decoders drop the space before a text's first word, so tokens are decoded behind another.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self._decode(self._anchor))

    def __missing__(self, token_id: int) -> str | bytes:
        text = self._decode([*self._anchor, token_id])[self._anchor_length :]
        piece: str | bytes = text
        if "\ufffd" in text:
            name = self._tokenizer.convert_ids_to_tokens(token_id)
            if re.fullmatch("<0x[0-9A-F]{2}>", name):
                piece = bytes.fromhex(name[3:5])
            elif set(name) <= _BYTE_OF.keys():
                piece = bytes(_BYTE_OF[character] for character in name)
        self[token_id] = piece
        return piece

    def opening(self, token_id: int) -> str | bytes:
        """What the token gives at the very start of a text."""
        piece = self[token_id]
        return self._decode([token_id]) if isinstance(piece, str) else piece

    def bytes_of(self, token_id: int) -> bytes:
        piece = self[token_id]
        return piece.encode() if isinstance(piece, str) else piece

    def text_of(self, token_id: int) -> str:
        piece = self[token_id]
        return piece if isinstance(piece, str) else piece.decode(errors="replace")

    def _decode(self, ids: list[int]) -> str:
        try:
            return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        except (IndexError, KeyError):  # a row that pads the output layer, to a tokenizer written in Python
            return ""


class Detokenizer:
    """The text that follows a prompt. Bytes are held back until they make a character."""

    __slots__ = ("_opening", "_partial", "_skipped", "_vocabulary")

    def __init__(
        self, vocabulary: Vocabulary, prompt: Sequence[int], skip_special_tokens: bool, kept: Set[int] = frozenset()
    ) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        if kept:
            self._skipped = self._skipped.difference(kept)
        self._opening = vocabulary.special_ids.issuperset(prompt)
        # A prompt of ids may end inside a character.
        tail = b"".join(map(vocabulary.bytes_of, prompt[-3:]))
        _, used = codecs.utf_8_decode(tail, "replace", False)
        self._partial = tail[used:]

    def add(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        piece = self._vocabulary[token_id]
        if self._opening:
            piece = self._vocabulary.opening(token_id)
            self._opening = False
        if isinstance(piece, str):
            if not self._partial:
                return piece
            piece = piece.encode()
        data = self._partial + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def skipped_text(self, token_id: int) -> str:
        """The text of a special token that `add` leaves out. Empty for any other token."""
        if token_id not in self._skipped:
            return ""
        return self._vocabulary.text_of(token_id).strip(" ")

    def flush(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")


class StopStrings:
    """Passes text on, up to the first stop string, and holds back only an end that could still become one.

    A special token that is left out of the text still counts for the stop strings that name it whole. It is searched
    as one mark: a lone surrogate, which no text holds. So "end" does not match inside "<|im_end|>".
    """

    __slots__ = ("_given", "_held", "_include", "_initials", "_marked", "_marks", "_stops", "match")

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._given = self._marked = self._stops = sorted(stops)
        self._marks: dict[str, str] = {}  # by a special token's text
        self._initials = {stop[0] for stop in stops}
        self._include = include
        self._held = ""
        self.match: str | None = None

    def add(self, new: str, armed: bool) -> str:
        """The text that may now be shown. A stop string that ends in `new` counts only if `armed`."""
        if not self._held and self._initials.isdisjoint(new):
            return self._unmarked(new)
        text = self._held + new
        if armed and (found := self._first_stop(text)):
            end, start = found
            self.match = self._given_as(text[start:end])
            self._held = ""
            shown = self._unmarked(text[:start])
            return shown + self.match if self._include else shown
        keep = 0
        while keep < len(text) and not self._may_begin(text, keep):
            keep += 1
        self._held = text[keep:]
        return self._unmarked(text[:keep])

    def add_skipped(self, special: str, armed: bool) -> str:
        """As `add`, for the text of a special token that is not shown."""
        if special not in self._marks:
            if not any(special in stop for stop in self._given):
                return ""
            mark = self._marks[special] = chr(0xD800 + len(self._marks))
            self._marked = [stop.replace(special, mark) for stop in self._marked]
            self._stops = sorted({*self._given, *self._marked})
            self._initials = {stop[0] for stop in self._stops}
        return self.add(self._marks[special], armed)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return self._unmarked(held)

    def _first_stop(self, text: str) -> tuple[int, int] | None:
        """Its end and start. The first to end counts, so the split into tokens does not matter."""
        found = []
        for stop in self._stops:
            earliest = max(0, len(self._held) - len(stop) + 1)  # it must end in the new text
            start = text.find(stop, earliest)
            if start >= 0:
                found.append((start + len(stop), start))
        return min(found, default=None)

    def _given_as(self, found: str) -> str:
        if found in self._marked:
            return self._given[self._marked.index(found)]
        return found

    def _unmarked(self, text: str) -> str:
        if self._marks:
            for mark in self._marks.values():
                text = text.replace(mark, "")
        return text

    def _may_begin(self, text: str, start: int) -> bool:
        if text[start] not in self._initials:
            return False
        suffix = text[start:]
        after = bisect.bisect_right(self._stops, suffix)
        return after < len(self._stops) and self._stops[after].startswith(suffix)
