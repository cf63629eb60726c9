"""Loading a tokenizer, and fitting its ids to a limit."""

import functools
import itertools
import re
import threading
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from tercet.checkpoints.tokenizer import open_tokenizer
from tercet.core.protocol.errors import EngineError, InvalidRequestError
from tercet.core.protocol.validation import prompt_too_long
from tercet.core.transport.machine import release_freed_memory
from tercet.frontend.inputs.markers import BREAK, Markers, Span

PIECE = 1 << 16  # characters; a longer text is tokenised only as far as it takes to know that it is too long
TORN_TOKENS = 1024  # so many that a word torn at an edge cannot matter
MIN_SEGMENT = 256  # characters; a shorter one takes less time to tokenise than a call to the tokenizer does
MAX_REMEMBERED = 1 << 23  # characters, in the segments whose ids are kept
MAX_BOUNDARY_TOKENS = 32
# Whose text this thread is tokenising. A quicker answer would tell one owner what another has sent.
TEXT_OWNER: ContextVar[str] = ContextVar("text_owner", default="")
# One endless word or run of spaces may make few tokens or none, but each character costs a tokenizer some 100 bytes.
# So a text is read only as far as these allow. Prose and code have about four characters for each token.
SPARE_CHARACTERS = 1 << 19
CHARACTERS_PER_TOKEN = 16
LONG_CONTEXT = 1 << 18  # tokens
CHARACTERS_PER_LATER_TOKEN = 4


def most_characters(limit: int) -> int:
    """How much of a text is read for a model that takes `limit` tokens."""
    first = min(limit, LONG_CONTEXT)
    return SPARE_CHARACTERS + CHARACTERS_PER_TOKEN * first + CHARACTERS_PER_LATER_TOKEN * (limit - first)


def unread_text(tokens: int, limit: int) -> InvalidRequestError:
    """The error for a text that `encode_up_to` left unfinished after so many tokens."""
    if tokens > limit:
        return prompt_too_long(tokens, limit, counted_all=False)
    return InvalidRequestError(
        f"The text has over {most_characters(limit):,} characters, which is the most that is read for a model that "
        f"takes {limit:,} tokens. Shorten it or set truncate_prompt_tokens."
    )


def load_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    try:
        tokenizer = open_tokenizer(name, revision, trust_remote_code)
    except ValueError as error:
        raise EngineError(str(error)) from None
    release_freed_memory()
    return tokenizer


class Encoded(NamedTuple):
    ids: Sequence[int]
    complete: bool  # whether they are those of the whole text


class SegmentCache:
    """The ids of the texts that were tokenised last. Any number of threads may use it."""

    def __init__(self) -> None:
        self._ids: OrderedDict[tuple[str, str], array[int]] = (
            OrderedDict()
        )  # by owner and text, the longest unused first
        self._size = 0
        self._lock = threading.Lock()

    def get(self, text: str) -> list[int] | None:
        key = TEXT_OWNER.get(), text
        with self._lock:
            if (ids := self._ids.get(key)) is None:
                return None
            self._ids.move_to_end(key)
        return ids.tolist()

    def put(self, text: str, ids: list[int]) -> None:
        key = TEXT_OWNER.get(), text
        with self._lock:
            if key not in self._ids:
                self._ids[key] = array("I", ids)
                self._size += len(text)
            while self._size > MAX_REMEMBERED:
                (_, oldest), _ = self._ids.popitem(last=False)
                self._size -= len(oldest)


class TextEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.has_tokenizer = tokenizer is not None
        self.head: list[int] = []  # the special tokens that it puts before a text
        self.tail: list[int] = []  # and after
        self.added_tokens: dict[str, int] = {} if tokenizer is None else tokenizer.get_added_vocab()
        self._boundary = _boundary_pattern(tokenizer)
        self._segments = SegmentCache()
        if tokenizer is not None:
            bare, framed = self.encode("a"), self.encode("a", add_special_tokens=True)
            start = framed.index(bare[0]) if bare else len(framed)
            self.head, self.tail = framed[:start], framed[start + len(bare) :]

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise InvalidRequestError("With skip_tokenizer_init the engine takes token ids, and no text.")
        return self._tokenizer

    @functools.cached_property
    def markers(self) -> Markers:
        return Markers(self.tokenizer)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        refuse_surrogates(text)
        if BREAK in text:
            ids = self.markers.encode(text)
            return self.head + ids + self.tail if add_special_tokens else ids
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def spans(self, text: str, add_special_tokens: bool) -> list[Span]:
        """Each token with its place, which only a fast tokenizer knows."""
        if BREAK in text:
            spans = self.markers.spans(text)
            head, tail = ([Span(token, 0, 0) for token in ids] for ids in (self.head, self.tail))
            return head + spans + tail if add_special_tokens else spans
        found = self.tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
        return [Span(token, *place) for token, place in zip(found["input_ids"], found["offset_mapping"], strict=True)]

    def encode_up_to(self, text: str, add_special_tokens: bool, limit: int, side: str) -> tuple[list[int], bool]:
        """The ids, and whether they are all. If not, `side` is missing.

        Then either they are well over `limit`, or the text is over `most_characters`.
        """
        refuse_surrogates(text)
        if len(text) > (most := most_characters(limit)):
            kept = text[-most:] if side == "left" else text[:most]
            return self.encode_up_to(kept, add_special_tokens, limit, side)[0], False
        if add_special_tokens or len(segments := self._split(text)) == 1:
            return self._encode_up_to(text, add_special_tokens, limit, side)
        # A chat comes again with every turn, so only its new segments are tokenised.
        encoded, count, complete = [], 0, True
        for segment in reversed(segments) if side == "left" else segments:
            if not (complete := complete and count <= limit + TORN_TOKENS):
                break
            if (ids := self._segments.get(segment)) is None:
                ids, complete = self._encode_up_to(segment, False, limit - count, side)
                if complete and len(segment) >= MIN_SEGMENT:
                    self._segments.put(segment, ids)
            encoded.append(ids)
            count += len(ids)
        return list(itertools.chain.from_iterable(reversed(encoded) if side == "left" else encoded)), complete

    def encode_many(self, texts: Iterable[str], limit: int, side: str) -> dict[str, Encoded]:
        """As `encode_up_to` without special tokens. Short texts go to the tokenizer together, which uses every core."""
        known: dict[str, Encoded] = {}
        groups: dict[int, list[str]] = defaultdict(list)
        size = 0
        for text in texts:
            if len(text) > PIECE or BREAK in text:
                ids, complete = self.encode_up_to(text, False, limit, side)
                known[text] = Encoded(array("I", ids), complete)
            else:
                groups[(size := size + len(text)) // PIECE].append(text)
        for group in groups.values():
            encoded = self.tokenizer(group, add_special_tokens=False, return_attention_mask=False, verbose=False)
            for text, ids in zip(group, encoded["input_ids"], strict=True):
                known[text] = Encoded(array("I", ids), True)
        return known

    def _split(self, text: str) -> list[str]:
        """Segments whose ids join to those of the text. Text that is added at the end changes only the last."""
        starts = [0]
        while self._boundary and (found := self._boundary.search(text, starts[-1] + MIN_SEGMENT)):
            starts.append(found.start())
        return [text[start:end] for start, end in itertools.pairwise([*starts, len(text)])]

    def _encode_up_to(self, text: str, add_special_tokens: bool, limit: int, side: str) -> tuple[list[int], bool]:
        estimate = 0  # counted in pieces, because a tokenizer takes some 500 bytes for each token that it holds
        for size in range(PIECE, len(text), PIECE):
            start = len(text) - size if side == "left" else size - PIECE
            estimate += len(self.encode(text[start : start + PIECE]))
            if estimate > limit + TORN_TOKENS:
                ids = self.encode(text[-size:] if side == "left" else text[:size], add_special_tokens)
                if (estimate := len(ids)) > limit + TORN_TOKENS:
                    return ids, False
        return self.encode(text, add_special_tokens), True

    def truncate(self, ids: list[int], length: int, side: str) -> list[int]:
        """Cut `side`, but keep the special tokens that frame a text, such as a closing EOS."""
        if len(ids) <= length:
            return ids
        head = self.head if ids[: len(self.head)] == self.head else []
        tail = self.tail if ids[len(ids) - len(self.tail) :] == self.tail else []
        if length <= len(head) + len(tail):
            head = tail = []
        body, room = ids[len(head) : len(ids) - len(tail)], length - len(head) - len(tail)
        return head + (body[len(body) - room :] if side == "left" else body[:room]) + tail


def _boundary_pattern(tokenizer: Any) -> re.Pattern[str] | None:
    """Finds the tokens that divide a chat's turns. A tokenizer cuts its text at them before it does anything else."""
    if not getattr(tokenizer, "is_fast", False) or getattr(tokenizer, "split_special_tokens", False):
        return None
    added = tokenizer.added_tokens_decoder.values()
    used = f"{tokenizer.chat_template}{tokenizer.eos_token}"
    is_plain = {token.content: not (token.normalized or token.lstrip or token.single_word) for token in added}
    candidates = [text for text in is_plain if is_plain[text] and text in used and not text[0].isspace()]

    def may_be_inside_another(text: str) -> bool:
        tails = (other[at:] for other in is_plain if text[0] in other[1:] for at in range(1, len(other)))
        return any(tail.startswith(text) or text.startswith(tail) for tail in tails)

    def may_begin_another(text: str) -> bool:
        return any(other.startswith(text) for other in is_plain if not is_plain[other])

    safe = [it for it in candidates[:MAX_BOUNDARY_TOKENS] if not (may_be_inside_another(it) or may_begin_another(it))]
    return re.compile("|".join(map(re.escape, safe))) if safe else None


def refuse_surrogates(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"The text has half of a surrogate pair at character {error.start}.") from None
