"""What a parser has found in a reply."""

from typing import Literal, NamedTuple

PieceKind = Literal["reasoning", "content", "call", "arguments"]


class Piece(NamedTuple):
    """More of a reply. A call's text is its function's name, and its arguments follow it as JSON."""

    kind: PieceKind
    text: str


class Pieces:
    """Gathers pieces, and holds back what later text may take away."""

    def __init__(self, parallel: bool) -> None:
        self.num_calls = 0
        self._parallel = parallel
        self._found: list[tuple[PieceKind, list[str]]] = []
        self._space: list[str] = []  # it is dropped before a mark
        self._holds_brace = False  # without its last brace, no client takes a call for a valid one
        self._last_sign = ""  # of the arguments that were passed on

    @property
    def ends_in_inner_object(self) -> bool:
        """Whether the call's last argument is an object."""
        return self._holds_brace and self._last_sign == "}"

    def take(self) -> list[Piece]:
        pieces = [Piece(kind, "".join(texts)) for kind, texts in self._found]
        self._found = []
        return pieces

    def add_text(self, kind: PieceKind, text: str) -> None:
        words = text.rstrip()
        if words:
            self.keep_space(kind)
            self._add(kind, words)
        if len(words) < len(text):
            self._space.append(text[len(words) :])

    def keep_space(self, kind: PieceKind) -> None:
        self._add(kind, "".join(self._space))
        self.drop_space()

    def drop_space(self) -> None:
        self._space = []

    def open_call(self, name: str) -> None:
        self.num_calls += 1
        self._last_sign = ""
        self.drop_space()
        if self._shows_call:
            self._found.append(("call", [name]))

    def add_arguments(self, text: str) -> None:
        if not text or not self._shows_call:
            return
        if self._holds_brace:
            text = "}" + text
        self._holds_brace = text.endswith("}")
        text = text.removesuffix("}")
        self._last_sign = text.rstrip()[-1:] or self._last_sign
        self._add("arguments", text)

    def close_call(self, is_whole: bool) -> None:
        if self._holds_brace and is_whole:
            self._add("arguments", "}")
        self._holds_brace = False

    @property
    def _shows_call(self) -> bool:
        return self._parallel or self.num_calls == 1

    def _add(self, kind: PieceKind, text: str) -> None:
        if not text:
            return
        if self._found and self._found[-1][0] == kind:
            self._found[-1][1].append(text)
        else:
            self._found.append((kind, [text]))
