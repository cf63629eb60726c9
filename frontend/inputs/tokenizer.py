"""Loading a tokenizer, and fitting its ids to a limit."""

from typing import Any

from tercet.checkpoints.tokenizer import first_line as first_line
from tercet.checkpoints.tokenizer import open_tokenizer
from tercet.core.protocol.errors import EngineError, InvalidRequestError

PIECE = 1 << 16  # characters; a longer text is tokenised only as far as it takes to know that it is too long
TORN_TOKENS = 1024  # so many that a word torn at an edge cannot matter


def load_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    try:
        return open_tokenizer(name, revision, trust_remote_code)
    except ValueError as error:
        raise EngineError(str(error)) from None


class TextEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.has_tokenizer = tokenizer is not None
        self.head: list[int] = []  # the special tokens that it puts before a text
        self.tail: list[int] = []  # and after
        if tokenizer is not None:
            bare, framed = self.encode("a"), self.encode("a", add_special_tokens=True)
            start = framed.index(bare[0]) if bare else len(framed)
            self.head, self.tail = framed[:start], framed[start + len(bare) :]

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise InvalidRequestError("With skip_tokenizer_init the engine takes token ids, and no text.")
        return self._tokenizer

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        _refuse_surrogates(text)
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return ids

    def encode_up_to(self, text: str, add_special_tokens: bool, limit: int, side: str) -> tuple[list[int], bool]:
        """The ids, and whether they are all. If not, `side` is missing and they are well over `limit`."""
        _refuse_surrogates(text)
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


def _refuse_surrogates(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"The text has half of a surrogate pair at character {error.start}.") from None
