"""A table as a batch's input: each row's cells fill in the prompt."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from tercet.frontend.batch import version_1
from tercet.frontend.batch.options import BatchConfig, BatchError
from tercet.frontend.batch.rows import MAX_ID_LENGTH, Input, Row, rereadable
from tercet.frontend.batch.table_files import ParquetTable, Table, TableRow, open_table

TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".parquet", ".pq"}
TEXT_SUFFIXES = {"", ".jsonl", ".ndjson", ".json", ".txt"}  # a table too, if there is a prompt
BRACES = re.compile(r"\{\{([^{}]+)\}\}|\{([^{}]+)\}")
# Other text in braces, such as JSON, is a column only if the table has it. With Python's formats, a name is no column.
NAME = re.compile(r" *\w[\w .\-/]*(![rsa]|:\S+)?")
MAX_LISTED_COLUMNS = 50
NO_COLUMN_HINT = "If those are a title, put an empty row under it. If the braces are meant as text, double them."


def open_input(config: BatchConfig) -> "Input | TableInput":
    name, suffix = config.input_file, Path(config.input_file).suffix.lower()
    if config.prompt is not None:
        is_table = suffix in TABLE_SUFFIXES | TEXT_SUFFIXES
    else:
        is_table = suffix in TABLE_SUFFIXES and not _holds_requests(name)
    if is_table and not os.path.isdir(name):
        return TableInput(config)
    if config.id_column is not None or config.keep_columns:
        raise BatchError("--id-column and --keep-columns are for a table, which needs --prompt.")
    return Input(config)


def _holds_requests(name: str) -> bool:
    """JSON Lines may have any name."""
    if not os.path.isfile(name):
        return True
    with open(name, "rb") as file:
        return file.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")


class TableInput:
    def __init__(self, config: BatchConfig) -> None:
        name, self._prompt = config.input_file, config.prompt or ""
        self.name = "Standard input" if name == "-" else name
        self._file = rereadable(name)
        self._table: Table
        self._cell_text = _text
        try:
            self._choose_columns(config)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[Row]:
        rows = self._table.rows(dict.fromkeys([*self._used, *self._kept, *filter(None, [self._id_column])]))
        return (self._row(number, row) for number, row in enumerate(rows, 1))

    def close(self) -> None:
        self._file.close()

    def read_as_version_1(self) -> None:
        self._cell_text = version_1.cell_text
        if isinstance(self._table, ParquetTable):
            self._table = version_1.PlainParquetTable(self._file, self.name)

    def _choose_columns(self, config: BatchConfig) -> None:
        in_braces = list(dict.fromkeys(name for _, name in BRACES.findall(self._prompt) if name))
        named = [*filter(None, [config.id_column]), *(name for name in config.keep_columns if name != "*")]
        self._table = open_table(self._file, self.name, [*in_braces, *named])
        columns = list(filter(None, self._table.columns))
        # A name is the column that is spelled so, or else the only one that differs from it in case or in space.
        folded = Counter(map(str.casefold, columns))
        by_folded = {column.casefold(): column for column in columns if folded[column.casefold()] == 1}

        def column_of(name: str) -> str:
            return name if name in columns else by_folded.get(name.strip().casefold(), name)

        self._places = {
            name: column_of(name) for name in in_braces if column_of(name) in columns or NAME.fullmatch(name)
        }
        self._used = list(dict.fromkeys(self._places.values()))
        listed = ", ".join(f"{name!r:.80}" for name in columns[:MAX_LISTED_COLUMNS])
        if len(columns) > MAX_LISTED_COLUMNS:
            listed += " and more"
        listed = f"Its columns are {listed}."
        if missing := [name for name in (*self._used, *map(column_of, named)) if name not in columns]:
            close = difflib.get_close_matches(missing[0], columns, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else NO_COLUMN_HINT
            raise BatchError(f"{self.name} has no column {' or '.join(map(repr, missing))}. {listed} {hint}")
        if not self._used:
            raise BatchError(f"{self.name} is a table, so it needs a --prompt with a column's name in braces. {listed}")

        ids = (column for column in map(column_of, ("id", "custom_id")) if column in columns)
        self._id_column = next(ids, None) if config.id_column is None else column_of(config.id_column)
        others = [name for name in columns if name not in self._used and name != self._id_column]
        self._kept = [name for each in config.keep_columns for name in (others if each == "*" else [column_of(each)])]
        if twice := [name for name in (*self._used, *self._kept, self._id_column) if columns.count(name or "") > 1]:
            raise BatchError(f"{self.name} has two columns named {twice[0]!r}. Rename one.")

    def _row(self, number: int, given: TableRow) -> Row:
        row = Row(str(number), given.line, fault=given.fault, is_text=True)
        row.metadata = {name: _as_json(given.cells.get(name)) for name in self._kept} or None
        texts = {name: self._text_under(name, given, row) for name in self._used}
        if self._id_column:
            row.id = self._text_under(self._id_column, given, row).strip()

        def filled(braces: re.Match[str]) -> str:
            if braces[1]:  # doubled braces keep a name from being filled in
                return f"{{{braces[1]}}}"
            return texts[self._places[braces[2]]] if braces[2] in self._places else braces[0]

        row.fields = {"prompt": BRACES.sub(filled, self._prompt)}  # one pass, so no cell is read as a template
        if not 0 < len(row.id or "") <= MAX_ID_LENGTH:
            row.id, row.fault = None, row.fault or f"Its id must have 1 to {MAX_ID_LENGTH:,} characters."
        elif not any(map(str.strip, texts.values())):
            row.fault = row.fault or f"It has nothing under {' or '.join(map(repr, texts))}."
        return row

    def _text_under(self, column: str, given: TableRow, row: Row) -> str:
        try:
            return self._cell_text(given.cells.get(column))
        except UnicodeError:
            row.fault = row.fault or f"Its cell under {column!r} holds bytes that are not UTF-8 text."
            return ""


def _as_json(cell: Any) -> Any:
    return msgspec.to_builtins(cell, enc_hook=str)


def _decoded(cell: Any) -> Any:
    """With its bytes as text. JSON would have them in base64, and a picture's bytes are no prompt."""
    if isinstance(cell, dict):
        return {name: _decoded(item) for name, item in cell.items()}
    if isinstance(cell, list):
        return [_decoded(item) for item in cell]
    if isinstance(cell, bytes):
        if b"\0" in cell:
            raise UnicodeError
        return cell.decode()
    return cell


def _text(cell: Any) -> str:
    """The same for a value in any format. A data frame writes whole numbers as 12.0 if their column has a gap."""
    cell = _decoded(cell)
    if isinstance(cell, str):
        return cell.replace("\r\n", "\n")
    if cell is None or cell != cell:  # NaN
        return ""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    if isinstance(cell, bool | list | dict):
        return msgspec.json.format(msgspec.json.encode(_as_json(cell)), indent=0).decode()
    if isinstance(cell, Decimal):
        return f"{cell:f}"  # and not 0E-8
    return str(cell)
