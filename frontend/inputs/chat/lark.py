"""Writing grammars in llguidance's dialect of Lark, for texts that hold a model's own tags."""

import json
import re
from collections.abc import Iterable, Mapping

ANYTHING = "/(?s:.*)/"


class LarkWriter:
    """Methods return expressions, and keep the definitions that those need."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._names: dict[tuple[str, str], str] = {}
        self._definitions: dict[str, str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for name, body in self._definitions.items())])

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", body)

    def define(self, name: str, body: str) -> None:
        """A rule under a name of the caller's, which lets it refer to itself."""
        self._definitions[name] = body

    def literal(self, text: str) -> str:
        return " ".join(self._pieces(text))

    def until(self, body: str, mark: str) -> str:
        """A text that matches the terminal `body`, and then `mark`, which `body` must not allow."""
        first, *rest = self._pieces(mark)
        if first.startswith('"'):  # the lexer never goes back, so it would take the mark's beginning for more text
            return " ".join([self.terminal(f"({body}) {first}"), *rest])
        return " ".join([self.terminal(body), first, *rest])

    def _pieces(self, text: str) -> list[str]:
        """An added token matches no text, so it goes by its id."""
        tags = sorted((tag for tag in self._added_tokens if tag in text and tag.strip()), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, tags))})", text) if tags else [text]
        return [f"<[{self._added_tokens[it]}]>" if it in tags else quoted(it) for it in pieces if it]

    def _define(self, kind: str, body: str) -> str:
        name = self._names.setdefault((kind, body), f"{kind}_{len(self._names)}")
        self._definitions[name] = body
        return name


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def without(*marks: str) -> str:
    """A terminal for any text that holds none of the marks."""
    return f"~({ANYTHING} {either(map(quoted, marks))} {ANYTHING}) & {ANYTHING}" if marks else ANYTHING
