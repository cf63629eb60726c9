"""Loading a tokenizer, and fitting its ids to a limit."""

from typing import Any

from tercet.checkpoints.tokenizer import first_line as first_line
from tercet.checkpoints.tokenizer import open_tokenizer
from tercet.core.protocol.errors import EngineError, InvalidRequestError

FIRST_WINDOW = 1 << 18  # characters; a longer text is tokenised only as far as it takes to know that it is too long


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
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"The text has half of a surrogate pair at character {error.start}.") from None
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return ids

    def encode_up_to(self, text: str, add_special_tokens: bool, limit: int, side: str) -> tuple[list[int], bool]:
        """The ids, and whether they are all. If not, `side` is missing and they are well over `limit`."""
        window = FIRST_WINDOW
        while window < len(text):
            ids = self.encode(text[-window:] if side == "left" else text[:window], add_special_tokens)
            if len(ids) > limit + 1024:  # so many that the torn word at the edge cannot matter
                return ids, False
            window *= 4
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
