"""What `tercet verify` prints: a table of cases, and a verdict."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tercet.frontend.outputs import RequestOutput


class Comparison(NamedTuple):
    """A case of a model that generates."""

    name: str
    text: str
    expected: RequestOutput
    actual: RequestOutput


def report(subject: str, columns: Sequence[str], rows: list[Sequence[str]], notes: Sequence[str], rule: str) -> bool:
    """Return whether all cases agree. A row's last cell is its result."""
    table = Table(*columns, "Result")
    for row in rows:
        table.add_row(*map(Text, row))
    failures = sum(row[-1].startswith("DIFFERENT") for row in rows)
    outcome = f"DISAGREES with transformers in {failures}" if failures else f"agrees with transformers in {len(rows)}"
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    console.print(*notes, f"{subject} {outcome} of {len(rows)} cases ({rule}).", sep="\n", soft_wrap=True)
    return not failures


def shortened(text: str) -> str:
    line = " ".join("".join(character if character.isprintable() else " " for character in text).split())
    return line if len(line) <= 40 else line[:39] + "…"
