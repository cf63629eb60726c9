"""A tokenizer's markers, which are its control tokens as text spells them, and reading one as plain text.

A marker that is meant as text has `BREAK` inside it. It passes through a chat template in that form, matches no added
token, and loses the break before the tokenizer's model reads it.
"""

import bisect
import functools
import itertools
import re
import secrets
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

# No caller's text has it. It is ASCII without letters, so that JSON, repr and changes of case leave it as it is.
BREAK = f"~{secrets.randbelow(10**12):012}"
# Qwen's <tool_call> and DeepSeek's <｜User｜> are not flagged as special. Added words and spaces are no markers.
TAG = re.compile(r"[<\[｜◁].*[^\W\d].*[>\]｜▷]")
# Gemma has tokens for these, as part of its vocabulary for web pages.
HTML_TAG = re.compile(
    r"</?(a|b|blockquote|body|br|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|ol|p|pre|s|span|strong|sub|sup"
    r"|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)
FOLDED = ("A", "\uff1c", "\x01", "\u200b")  # some normalizers change or drop these


class Span(NamedTuple):
    token_id: int
    start: int
    stop: int


def unbroken(text: str) -> str:
    return text.replace(BREAK, "")


def broken(text: str) -> str:
    """With a break after the first character that is no white space, where a template's trimming leaves it."""
    cut = len(text) - len(text.lstrip()) + 1
    return text[:cut] + BREAK + text[cut:]


class Markers:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.added_tokens_decoder
        named, template = set(tokenizer.all_special_tokens), str(tokenizer.chat_template)
        self._by_id: dict[int, str] = {}
        self.markup: set[str] = set()  # tags of HTML to which the template gives a meaning, as SmolLM3's <code>
        for token_id, token in self._added.items():
            text = token.content.strip()
            if token.special or token.content in named:
                is_marker = len(text) > 1
            elif HTML_TAG.fullmatch(text):
                is_marker = text in template
                if is_marker:
                    self.markup.add(text)
            else:
                is_marker = bool(TAG.fullmatch(text))
            if is_marker:
                self._by_id[token_id] = text
        self.texts = sorted(set(self._by_id.values()))
        self._longest = max(map(len, self.texts), default=0)
        # One pattern for each first character, since a search for one character is the fastest by far.
        self._openings = {
            first: _opening_pattern(first, texts) for first, texts in itertools.groupby(self.texts, lambda it: it[0])
        }
        self._fold = self._folding_normalizer()

    def as_text(self, text: str) -> str:
        """`text` with a break in each marker, and in the start of one that whatever follows the text might finish."""
        if self._fold and self._count(self._fold(text)) > self._count(text):
            text = broken(text)
        for first, opening in self._openings.items():
            if first in text:
                cut = self._unfinished_marker(text, first)
                if cut is not None:
                    text = text[:cut] + BREAK + text[cut:]
                text = opening.sub(first.replace("\\", r"\\") + BREAK, text)
        return text

    def break_every_opening(self, text: str) -> str:
        for first in self._openings.keys() - set(BREAK):
            text = text.replace(first, first + BREAK)
        return text

    def settled(self, prompt: str) -> str:
        """A whole prompt, without its breaks if none of them proved to lie in a marker."""
        if BREAK not in prompt or self._fold:
            return prompt
        plain = unbroken(prompt)
        return plain if self._count(plain) == self._count(prompt) else prompt

    def encode(self, text: str) -> list[int]:
        """The ids of a text that has breaks, without the special tokens that frame a text."""
        if self._tokenizer.is_fast:
            return [span.token_id for span in self._spans_with_breaks(text)]
        # A tokenizer that is written in Python can only be given the pieces between the breaks. Each but the first
        # goes behind a line break, or SentencePiece would begin it with a space.
        encode = functools.partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        first, *others = text.split(BREAK)
        ids: list[int] = encode(first)
        anchor = encode("\n")
        for piece in others:
            anchored = encode("\n" + piece)
            ids += anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else encode(piece)
        return ids

    def spans(self, text: str) -> list[Span]:
        """As `encode`, with each token's place in the text without its breaks."""
        ends = [found.end() for found in re.finditer(BREAK, text)]

        def place(offset: int) -> int:
            return offset - len(BREAK) * bisect.bisect_right(ends, offset)

        return [Span(token_id, place(start), place(stop)) for token_id, start, stop in self._spans_with_breaks(text)]

    def _spans_with_breaks(self, text: str) -> list[Span]:
        reader, own_ids = self._reader
        (encoding,) = reader.encode_batch([text], add_special_tokens=False)  # unlike encode, it releases the GIL
        spans = []
        for reader_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            token_id = own_ids.get(reader_id, reader_id)
            marker = self._by_id.get(token_id)
            if marker is None or marker in text[start:stop] or self._is_unknown_text(token_id, text[start:stop]):
                spans.append(Span(token_id, start, stop))
            else:  # a Unigram model has the markers among its own pieces, so it is given one character at a time
                pieces = [piece.id for character in marker for piece in reader.model.tokenize(character)]
                spans += [Span(piece, stop if place else start, stop) for place, piece in enumerate(pieces)]
        return spans

    def _is_unknown_text(self, token_id: int, text: str) -> bool:
        return token_id == self._tokenizer.unk_token_id and self._by_id[token_id] not in unbroken(text)

    @functools.cached_property
    def _reader(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that drops breaks once it has found the markers, and the true id of each of its added tokens."""
        from tokenizers import AddedToken, Tokenizer, normalizers

        backend = self._tokenizer.backend_tokenizer
        reader = Tokenizer(backend.model)  # which is shared, and not copied
        steps = [normalizers.Replace(BREAK, ""), backend.normalizer]
        reader.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        if backend.pre_tokenizer is not None:
            reader.pre_tokenizer = backend.pre_tokenizer
        reader.add_tokens(
            [
                AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    special=token.special,
                    normalized=token.normalized and token_id not in self._by_id,
                )
                for token_id, token in self._added.items()
            ]
        )
        reader.encode_special_tokens = self._tokenizer.split_special_tokens
        added = reader.get_added_tokens_decoder()
        own_ids = {token.content: token_id for token_id, token in self._added.items()}
        return reader, {reader_id: own_ids[token.content] for reader_id, token in added.items()}

    def _count(self, text: str) -> int:
        return sum(len(opening.findall(text)) for opening in self._openings.values())

    def _unfinished_marker(self, text: str, first: str) -> int | None:
        """The place after `first`, where that begins a marker which the text's end cuts short."""
        end = len(text.rstrip())
        start = max(0, end - self._longest)
        while (start := text.find(first, start, end)) >= 0:
            tail = text[start:end]
            following = bisect.bisect_right(self.texts, tail)
            if following < len(self.texts) and self.texts[following].startswith(tail):
                return start + 1
            start += 1
        return None

    def _folding_normalizer(self) -> Callable[[str], str] | None:
        """The normalizer, if it runs before markers are found and could make one of other characters."""
        if not self._tokenizer.is_fast or not any(self._added[token_id].normalized for token_id in self._by_id):
            return None
        normalizer = self._tokenizer.backend_tokenizer.normalizer
        if normalizer is None or all(it in normalizer.normalize_str(it) for it in FOLDED):
            return None
        fold: Callable[[str], str] = normalizer.normalize_str
        return fold


def _opening_pattern(first: str, markers: Iterable[str]) -> re.Pattern[str]:
    """Matches a marker's first character. Thousands of reserved tokens differ only in a number, and become one."""
    rests = {re.sub(r"[0-9]+", "[0-9]+", re.escape(marker[1:])) for marker in markers}
    return re.compile(f"{re.escape(first)}(?={'|'.join(sorted(rests))})")
