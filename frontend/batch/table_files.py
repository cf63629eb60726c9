"""Reading a table a row at a time, from CSV as spreadsheets save it, from Parquet, or from JSON Lines."""

import codecs
import contextlib
import csv
import io
import itertools
import re
import statistics
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO, NamedTuple, Protocol

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.json_text import decode
from tercet.frontend.batch.options import BatchError
from tercet.frontend.batch.rows import MAX_ROW_BYTES

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 50
SAMPLE_ROWS = 1000  # that are read to tell the delimiter
PARQUET_ROWS = 256  # that are decoded at once
KEY = re.compile(r"[^\s\d\"]*\d[^\s\"]*")  # a first cell that looks like an id or a date, and not like prose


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


class CsvRecord(NamedTuple):
    line: int  # on which it begins
    cells: list[str]
    source: list[str]  # its lines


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
        is_padded = any(cell.startswith(" ") for cell in self._form.header[1:])  # as people type: a, "b"
        self._dialect: dict[str, Any] = {"strict": True, "skipinitialspace": is_padded}
        if self._form.delimiter == "\t" and self._has_quotes_as_text():
            self._dialect["quoting"] = csv.QUOTE_NONE

    def rows(self, wanted: Collection[str]) -> Iterator[TableRow]:
        form, previous = self._form, self._form.header
        for record in self._records(form.delimiter, **self._dialect):
            line, cells, _ = record
            is_header = len(cells) > 1 and [cell.lstrip("\ufeff").strip() for cell in cells] == self.columns
            if line <= form.header_line or is_header:  # files that were joined have a header each
                continue
            self._refuse_joined_rows(record)
            self._refuse_broken_row(record, previous)
            self._refuse_prose_as_row(record, previous)
            previous = cells
            fault = None
            if _width(cells) > len(self.columns):
                fault = (
                    f"It has {_width(cells)} cells, and the header has {len(self.columns)}. "
                    f"Put quotes around a cell that holds {form.delimiter!r}."
                )
            yield TableRow(line, dict(zip(self.columns, cells, strict=False)), fault)

    def _has_quotes_as_text(self) -> bool:
        """Most programs do not quote a TSV file's cells as spreadsheets do. True if only their reading works."""
        with contextlib.suppress(BatchError):
            for _ in self._records("\t", **self._dialect):
                pass
            return False
        for line, cells, _ in self._records("\t", quoting=csv.QUOTE_NONE):
            if line == self._form.header_line and cells != self._form.header:
                return False
            is_quoted = any(cell.startswith('"') and cell.endswith('"') and '""' in cell for cell in cells)
            if line > self._form.header_line and (is_quoted or len(cells) != len(self.columns)):
                return False
        return True

    def _refuse_joined_rows(self, record: CsvRecord) -> None:
        """A quote that begins a cell as text is closed by any later one, such as that of 55", with all rows between."""
        if len(record.source) == 1:
            return
        delimiter = self._form.delimiter
        rows = [line.split(delimiter) for line in record.source if line.strip()]
        num_whole = sum(len(row) == len(self.columns) for row in rows)
        if num_whole < 2 or not all(len(row) > 1 and row[0].strip() for row in rows):
            return
        if delimiter == "\t" or all(KEY.fullmatch(row[0]) for row in rows):  # prose has commas, but no tabs
            raise BatchError(
                f"{self._name} has a quote on line {record.line:,} that ends on line "
                f"{record.line + len(record.source) - 1:,}, and those lines look like rows of their own. If they are, "
                'put quotes around that cell and double the quote inside it, as "". If they are one row, '
                "save the table as Parquet or JSON Lines."
            )

    def _refuse_broken_row(self, record: CsvRecord, previous: list[str]) -> None:
        """A row may leave out its last cells. But if it is a piece of another, that one is wrong too, so all stops."""
        cells, width = record.cells, _width(self.columns)
        if len(cells) >= width:
            return
        if len(cells) == 1:
            is_piece = True
        elif KEY.fullmatch(previous[0].strip()):
            is_piece = not KEY.fullmatch(cells[0].strip())
        else:
            is_piece = len(previous) + len(cells) - 1 == len(self.columns)
        if is_piece:
            raise BatchError(
                f"{self._name} has only {len(cells)} of its {width} cells on line {record.line:,}, which may be "
                "a piece of the row before or after it. Put quotes around a cell that holds a line break. If the line "
                f"is a row, give it a {self._form.delimiter!r} for each missing cell. If it is a note, delete it."
            )

    def _refuse_prose_as_row(self, record: CsvRecord, previous: list[str]) -> None:
        """The rest of a cell may have commas enough for a row. Then words stand for its id, and a space follows."""
        cells = record.cells
        if previous is self._form.header or min(len(previous), len(cells)) < 2:
            return
        lacks_key = KEY.fullmatch(previous[0].strip()) and cells[0].strip() and not KEY.fullmatch(cells[0].strip())
        if lacks_key and cells[1].startswith(" ") and not previous[1].startswith(" ") and self._form.delimiter in ",;":
            raise BatchError(
                f"{self._name} has prose on line {record.line:,}, which may be a piece of the row before it. Put "
                "quotes around a cell that holds a line break. If the line is a row, delete the space after its "
                f"first {self._form.delimiter!r}."
            )

    def _form_with(self, delimiter: str, expected: Collection[str]) -> CsvForm:
        """A title is narrower than the header below it, or an empty row stands between the two.

        A row may have more cells than its header too: by a stray delimiter, or under pandas' nameless first column.
        """
        sample = [(line, cells) for line, cells, _ in itertools.islice(self._records(delimiter), SAMPLE_ROWS)]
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

    def _records(self, delimiter: str, **dialect: Any) -> Iterator[CsvRecord]:
        """Each record that is not empty."""
        self._text.seek(0)
        lines, behind = itertools.tee(self._text)
        reader, line = csv.reader(lines, delimiter=delimiter, **dialect), 1
        try:
            for cells in reader:
                source = list(itertools.islice(behind, reader.line_num + 1 - line))
                if _width(cells) and not (line == 1 and cells[0].startswith("sep=")):  # Excel's hint
                    yield CsvRecord(line, cells, source)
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
    int96_unit = "us"  # Spark's times would wrap around as nanoseconds, from the year 2262

    def __init__(self, file: BinaryIO, name: str) -> None:
        try:
            import pyarrow.parquet
        except ImportError:
            raise BatchError("Parquet needs pyarrow. Install it with `pip install 'tercet[parquet]'`.") from None
        self._name, self._errors = name, (pyarrow.ArrowException, OSError, ValueError, OverflowError)
        try:
            # With a buffer, a large group of rows is read a page at a time.
            self._file = pyarrow.parquet.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit=self.int96_unit
            )
        except self._errors as error:
            raise BatchError(f"{name} is damaged: {error}") from None
        self.columns: list[str] = self._file.schema_arrow.names

    def rows(self, wanted: Collection[str]) -> Iterator[TableRow]:
        from tercet.frontend.batch.parquet_cells import UnreadableCell, cells_of

        numbers = itertools.count(1)
        with self._named_errors():
            for batch in self._file.iter_batches(PARQUET_ROWS, columns=list(wanted), use_threads=False):
                for values in zip(*map(cells_of, batch.columns, batch.schema), strict=True):
                    cells, fault = {}, None
                    for name, cell in zip(batch.schema.names, values, strict=True):
                        if isinstance(cell, UnreadableCell):
                            fault = f"Its cell under {name!r} cannot be read: {cell.reason}."
                        else:
                            cells[name] = cell
                    yield TableRow(next(numbers), cells, fault)

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            raise BatchError(f"{self._name} cannot be read: {error}") from None
