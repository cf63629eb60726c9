"""Reading a table a row at a time, from CSV as spreadsheets save it, from Parquet, or from JSON Lines."""

import codecs
import csv
import io
import itertools
import statistics
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO, NamedTuple, Protocol

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.json_text import decode
from tercet.frontend.batch.config import BatchError
from tercet.frontend.batch.rows import MAX_ROW_BYTES

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 50
SAMPLE_ROWS = 1000  # that are read to tell the delimiter
PARQUET_ROWS = 256  # that are decoded at once


class TableRow(NamedTuple):
    line: int
    cells: dict[str, Any]
    fault: str | None = None


class Table(Protocol):
    columns: list[str]

    def rows(self, wanted: Collection[str]) -> Iterator[TableRow]:
        """The rows that are not empty, each with at least the wanted cells that it has."""


def open_table(file: BinaryIO, name: str, expected: Collection[str]) -> Table:
    """The file's first bytes tell its format. `expected` are names by which the header may be known."""
    file.seek(0)
    start = file.read(4096)
    if start.startswith(b"PAR1"):
        return ParquetTable(file, name)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise BatchError(f"{name} is a workbook or an archive. Save the table as CSV in UTF-8, or unpack it.")
    first = start.removeprefix(codecs.BOM_UTF8).lstrip()
    if first.startswith(b"[") and first[1:].lstrip().startswith(b"{"):
        raise BatchError(f"{name} is a JSON array. Put one object on each line, as `jq -c '.[]'` does.")
    if first.startswith(b"{"):
        return JsonTable(file, name)
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # Excel's "Unicode text"
    return CsvTable(io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig"), name, expected)


class CsvForm(NamedTuple):
    """One way to read a CSV file. Of two, the greater is the likelier."""

    num_expected: int  # names in its header
    width: int
    num_fitting: int  # rows of the sample that are no wider than the header
    preference: int
    delimiter: str
    header_line: int
    header: list[str]


class CsvTable:
    def __init__(self, text: io.TextIOWrapper, name: str, expected: Collection[str]) -> None:
        csv.field_size_limit(max(MAX_ROW_BYTES, csv.field_size_limit()))
        self._text, self._name = text, name
        self._form = max(self._form_with(delimiter, expected) for delimiter in DELIMITERS)
        self.columns = [cell.strip() for cell in self._form.header]

    def rows(self, wanted: Collection[str]) -> Iterator[TableRow]:
        form = self._form
        is_padded = any(cell.startswith(" ") for cell in form.header[1:])  # as people type: a, "b"
        for line, cells in self._records(form.delimiter, strict=True, skipinitialspace=is_padded):
            is_header = len(cells) > 1 and [cell.lstrip("\ufeff").strip() for cell in cells] == self.columns
            if line <= form.header_line or is_header:  # files that were joined have a header each
                continue
            fault = None
            if _width(cells) > len(self.columns):
                fault = (
                    f"It has {_width(cells)} cells, and the header has {len(self.columns)}. "
                    f"Put quotes around a cell that holds {form.delimiter!r}."
                )
            yield TableRow(line, dict(zip(self.columns, cells, strict=False)), fault)

    def _form_with(self, delimiter: str, expected: Collection[str]) -> CsvForm:
        """A title is narrower than the header below it, or an empty row stands between the two.

        A row may have more cells than its header too: by a stray delimiter, or under pandas' nameless first column.
        """
        sample = list(itertools.islice(self._records(delimiter), SAMPLE_ROWS))
        if not sample:
            raise BatchError(f"{self._name} has no rows.")
        candidates, widest, next_line = [], 0, 0
        usual_width = statistics.median_high(len(cells) for _, cells in sample)
        names = {name.strip().casefold() for name in expected}
        for line, cells in sample[:MAX_TITLE_ROWS]:
            filled = [cell.strip().casefold() for cell in cells if cell.strip()]
            if len(filled) > widest or (len(filled) == widest and line > next_line):
                candidates.append((len(names.intersection(filled)), min(_width(cells), usual_width), -line, cells))
            widest, next_line = max(widest, len(filled)), line + 1 + "".join(cells).count("\n")
        num_expected, width, negated_line, header = max(candidates)
        num_fitting = sum(_width(cells) <= len(header) for _, cells in sample)
        return CsvForm(num_expected, width, num_fitting, -DELIMITERS.index(delimiter), delimiter, -negated_line, header)

    def _records(self, delimiter: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
        """Each record that is not empty, with the line on which it begins."""
        self._text.seek(0)
        reader, line = csv.reader(self._text, delimiter=delimiter, **dialect), 1
        try:
            for cells in reader:
                if _width(cells) and not (line == 1 and cells[0].startswith("sep=")):  # Excel's hint
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if dialect:  # otherwise this is only a trial of the delimiter
                raise BatchError(
                    f"{self._name} cannot be read from line {line:,} on: {error}. A cell that begins with a quote "
                    'must end with one, and each quote inside it must be doubled, as "".'
                ) from None
        except UnicodeError:
            raise BatchError(f'{self._name} is not UTF-8. Save it as "CSV UTF-8".') from None


def _width(cells: list[str]) -> int:
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


class JsonTable:
    """Its columns are all the keys that any line has."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._text = io.TextIOWrapper(file, "utf-8", "surrogateescape")
        self.columns = list({key: None for row in self.rows(()) for key in row.cells})
        if not self.columns:
            raise BatchError(f"{name} is not JSON Lines. Put each object on one line, as `jq -c .` does.")

    def rows(self, wanted: Collection[str]) -> Iterator[TableRow]:
        self._text.seek(0)
        for number, line in enumerate(self._text, 1):
            if line := line.lstrip("\ufeff").strip():
                try:
                    if not isinstance(cells := decode(line.encode(errors="surrogateescape"), "It"), dict):
                        raise InvalidRequestError("It is no object.")
                    yield TableRow(number, cells)
                except InvalidRequestError as error:
                    yield TableRow(number, {}, str(error))


class ParquetTable:
    def __init__(self, file: BinaryIO, name: str) -> None:
        try:
            import pyarrow.parquet
        except ImportError:
            raise BatchError("Parquet needs pyarrow. Install it with `pip install 'tercet[parquet]'`.") from None
        self._name, self._errors = name, (pyarrow.ArrowException, OSError, ValueError)
        try:
            # With a buffer, a large group of rows is read a page at a time.
            self._file = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        except self._errors as error:
            raise BatchError(f"{name} is damaged: {error}") from None
        self.columns: list[str] = self._file.schema_arrow.names

    def rows(self, wanted: Collection[str]) -> Iterator[TableRow]:
        batches = self._file.iter_batches(PARQUET_ROWS, columns=list(wanted), use_threads=False)
        try:
            yield from itertools.starmap(TableRow, enumerate((row for it in batches for row in it.to_pylist()), 1))
        except self._errors as error:
            raise BatchError(f"{self._name} cannot be read: {error}") from None
