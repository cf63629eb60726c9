"""The output file: one record a line, which a later run reads to learn what is left.

It only ever grows by whole lines or is replaced whole, so a kill costs at most a torn last line.
"""

import codecs
import fcntl
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec
from msgspec import Struct

from tercet.frontend.api.json_text import one_line
from tercet.frontend.batch.options import BatchError, Format
from tercet.frontend.terminal import show

VERSION = 2
RECORD_START = b'{"id":"'

Dtype = Literal["float32", "bfloat16", "float16"]


class Stamp(Struct, omit_defaults=True, gc=False):
    """What each record holds under "tercet"."""

    version: int
    fingerprint: str = ""
    line: int | None = None  # of the input; None for a file in a folder
    truncated: bool = False  # its prompt was
    cut_off: bool = False  # an output ended for length
    commit: str | None = None  # of a model on the hub
    dtype: Dtype | None = None  # what dtype="auto" came to


class Record(Struct):
    """What resuming needs of a record in either format."""

    id: str
    tercet: Stamp
    custom_id: str | None = None  # only OpenAI's format has it
    error: Any = None

    @property
    def row_id(self) -> str:
        return self.id if self.custom_id is None else self.custom_id


class Output:
    """Holds the file's lock until it is closed. A pipe, a device or standard output is only written to."""

    def __init__(self, name: str, format: Format) -> None:
        self.finished: dict[str, Stamp] = {}  # by id
        self.failed: dict[str, Stamp] = {}
        self.first_error: str | None = None  # of this run
        self._name, self._format = name, format
        self._path = Path(os.path.realpath(name))  # so that replacing it keeps a symlink
        self._draft_path = self._path.parent / f".{self._path.name}.tercet-draft"
        self._file: BinaryIO | None = None
        self.resumable = name != "-" and (os.path.isfile(name) or not os.path.exists(name))
        if self.resumable:
            self._file = self._locked(self._path)
        elif name != "-":
            self._file = open(name, "wb")  # noqa: SIM115

    @property
    def version(self) -> int:
        """That of its earliest results, by whose rules it is finished."""
        return min((stamp.version for stamp in self.finished.values()), default=VERSION)

    @property
    def dtype(self) -> Dtype | None:
        """The number type that its results name, if any does."""
        return next((stamp.dtype for stamp in self.finished.values() if stamp.dtype), None)

    def read(self) -> None:
        """Learn what earlier runs left, and mend a torn last line once the file is known to be ours."""
        if not self.resumable:
            return
        assert self._file is not None
        end, ends_in_newline = 0, True
        for line, record in self._records():
            end, ends_in_newline = end + len(line), line.endswith(b"\n")
            if record is not None:
                if record.row_id in self.finished or record.row_id in self.failed:
                    raise BatchError(f"{self._name} has two records of {record.row_id!r}. Delete one of them.")
                (self.finished if record.error is None else self.failed)[record.row_id] = record.tercet
        if end < self._file.tell():
            self._file.truncate(end)
        self._file.write(b"" if ends_in_newline else b"\n")
        self._draft_path.unlink(missing_ok=True)  # of a run that was killed in `drop`

    def drop(self, ids: set[str]) -> None:
        """Take out these error records, in one step."""
        assert self._file is not None
        draft = self._locked(self._draft_path)  # before it takes the name, so that the output is never free
        try:
            os.fchmod(draft.fileno(), stat.S_IMODE(os.fstat(self._file.fileno()).st_mode))
            draft.writelines(line for line, record in self._records() if record and record.row_id not in ids)
            draft.flush()
            os.fsync(draft.fileno())
            self._draft_path.replace(self._path)
            self._file, draft = draft, self._file
        finally:
            self._draft_path.unlink(missing_ok=True)
            draft.close()
        self.failed = {id_: stamp for id_, stamp in self.failed.items() if id_ not in ids}

    def append(self, record: dict[str, Any], stamp: Stamp) -> None:
        line = one_line(record | {"tercet": stamp}) + b"\n"
        if self._file is None and sys.stdout.isatty():
            show(line.decode())
        else:
            file = self._file or sys.stdout.buffer
            file.write(line)
            file.flush()
        if error := record.get("error"):
            self.first_error = self.first_error or error["message"]
        (self.failed if error else self.finished)[record.get("custom_id", record["id"])] = stamp

    def close(self) -> None:
        if self._file is not None:
            with self._file:
                self._file.flush()
                if self.resumable:
                    os.fsync(self._file.fileno())

    def _locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # the holder has just replaced it
                raise BlockingIOError
        except BlockingIOError:
            file.close()
            raise BatchError(f"Another run is writing {self._name}. Wait for it, or choose another output.") from None
        return file

    def _records(self) -> Iterator[tuple[bytes, Record | None]]:
        """Every line but a torn last one. A blank line has no record."""
        assert self._file is not None
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            text = line.removeprefix(codecs.BOM_UTF8).strip()
            try:
                fields = msgspec.json.decode(text) if text else None
            except (msgspec.DecodeError, ValueError, RecursionError):
                start = text.rstrip(b"\0")[: len(RECORD_START)]  # a power cut can leave zeros
                if not line.endswith(b"\n") and RECORD_START.startswith(start) and (start or number > 1):
                    return
                fields = None
            yield line, self._record(fields, number) if text else None

    def _record(self, fields: Any, number: int) -> Record:
        match fields:
            case {"tercet": {"version": int(version)}} if version > VERSION:
                raise BatchError(f"A later release of Tercet wrote {self._name}. Upgrade, or choose another output.")
        try:
            record = msgspec.convert(fields, Record)
        except msgspec.ValidationError:
            way_out = "Choose another output." if number == 1 else "Delete that line, and its row will run again."
            raise BatchError(f"Line {number} of {self._name} is not a record of tercet batch. {way_out}") from None
        format = "flat" if record.custom_id is None else "openai"
        if format != self._format:
            raise BatchError(f"{self._name} was written with --format {format}. Keep to it, or choose another output.")
        return record
