"""Reading the input, as often as needed: a JSON Lines file, or a folder of texts, images, documents and recordings."""

import contextlib
import hashlib
import io
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.json_text import MAX_DEPTH, too_deep
from tercet.frontend.batch.media import AUDIO_SUFFIXES, AllPages, documents_in, find_recording, with_page
from tercet.frontend.batch.options import BatchConfig, BatchError
from tercet.frontend.inputs.documents import pages_if_document

MAX_ROW_BYTES = 1 << 26  # of a line, in characters, and of a file that is a row or that a row names
MAX_ID_LENGTH = 4096
IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
GENERATION_ROUTES = ("chat/completions", "completions", "responses")
SYSTEM_FILES = {"desktop.ini", "thumbs.db", "__macosx"}
SINGLE_SUFFIXES = {".pdf", ".tif", ".tiff", *AUDIO_SUFFIXES}  # as the input, such a file is like a folder of one


class Row(Struct):
    """One request. Images that it named by path are in `fields` as bytes."""

    id: str | None  # None if a line is too broken to tell
    line: int | None  # None for a file in a folder
    fields: dict[str, Any] = {}  # those of a plain line, or an OpenAI line's url and body
    fault: str | None = None  # why it cannot run
    metadata: Any = None  # the user's own, copied to the record
    page: int | None = None  # of a document, from 1
    is_text: bool = False  # its prompt is what a user would say, as in a table or a folder

    @property
    def place(self) -> str:
        if not self.line:
            return f"The file {self.id}"
        return f"Line {self.line}, page {self.page}" if self.page else f"Line {self.line}"


class Input:
    def __init__(self, config: BatchConfig) -> None:
        self._config = config
        self._file: io.TextIOWrapper | None = None
        name = config.input_file
        self.name = "Standard input" if name == "-" else name
        self._single = [Path(name)] if os.path.isfile(name) and Path(name).suffix.lower() in SINGLE_SUFFIXES else []
        if name != "-" and (self._single or os.path.isdir(name)):
            self._folder = Path(name).parent if self._single else Path(name)
            return
        if config.prompt is not None or config.raw:
            raise BatchError("--prompt and --raw are for a folder or a table, such as a .csv or .jsonl file.")
        self._folder = Path(name).parent if os.path.isfile(name) else Path()  # where the paths of images start
        # Bytes that are not UTF-8 fail only their own line. Lines end at LF, CRLF or CR, never at U+2028.
        self._file = io.TextIOWrapper(rereadable(name), "utf-8", "surrogateescape")

    def __iter__(self) -> Iterator[Row]:
        return itertools.chain.from_iterable(map(_for_each_page, self._whole_rows()))

    def _whole_rows(self) -> Iterator[Row]:
        if self._file is None:
            return map(self._file_row, self._single or self._files(self._folder))
        self._check_form()
        return itertools.starmap(self._line_row, self._lines())

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _lines(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank. One that is too long is cut to just over the limit."""
        assert self._file is not None
        self._file.seek(0)
        for number in itertools.count(1):
            if not (line := self._file.readline(MAX_ROW_BYTES + 1)):
                return
            if len(line) > MAX_ROW_BYTES and not line.endswith("\n"):
                while (rest := self._file.readline(1 << 20)) and not rest.endswith("\n"):
                    pass
                yield number, line
            elif line := line.lstrip("\ufeff").strip():  # files that were joined have a byte-order mark each
                yield number, line

    def _check_form(self) -> None:
        """Refuse a file that is not JSON Lines at all, of which every line would fail."""
        first, second, *_ = [line for _, line in itertools.islice(self._lines(), 2)] + ["", ""]
        if first.startswith(("\udcff\udcfe", "\udcfe\udcff")) or "\0" in first[:2]:
            raise BatchError(f"{self.name} is UTF-16. Save it as UTF-8.")
        if first.startswith("[") and (not second or first.count("[") > first.count("]") or first.endswith(",")):
            raise BatchError(f"{self.name} is a JSON array. Put one object on each line, as `jq -c '.[]'` does.")
        if first.startswith("{") and second.startswith('"'):
            raise BatchError(f"{self.name} is pretty-printed JSON. Put each object on one line, as `jq -c .` does.")
        if first and not any(line.startswith("{") for _, line in self._lines()):
            raise BatchError(f'{self.name} is not JSON Lines: no line is an object like {{"prompt": "Hello"}}.')

    def _line_row(self, number: int, line: str) -> Row:
        row = Row(None, number)
        try:
            fields = _tidied(_decoded(line))
            row.id, row.metadata = _take_id(fields, number), fields.pop("metadata", None)
            row.fields = _openai_fields(fields) if fields.keys() & {"url", "body"} else fields
            self._read_images(row.fields)
        except InvalidRequestError as error:
            row.fault = str(error)
            row.fields = {"prompt": hashlib.sha256(line.encode(errors="surrogateescape")).hexdigest()}
        return row

    def _read_images(self, fields: dict[str, Any]) -> None:
        def read(image: Any) -> Any:
            if not isinstance(image, str) or image.startswith(("data:", "http://", "https://")):
                return image
            return _read_image(self._path(image), image)

        if (images := fields.get("image")) is not None:
            fields["image"] = [read(image) for image in (images if isinstance(images, list) else [images])]
        for holder, key in _image_places(fields):
            holder[key] = read(holder[key])
        find_recording(fields, lambda name: _existing(self._path(name), name))

    def _path(self, name: str) -> Path:
        return self._folder / (unquote(name[7:]) if name.startswith("file://") else name)

    def _files(self, folder: Path) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if path.name.startswith(".") or path.name.lower() in SYSTEM_FILES:
                continue
            if not path.is_dir():
                if os.path.realpath(path) != os.path.realpath(self._config.output_file):
                    yield path
            elif not any(path.samefile(above) for above in path.parents):  # a link can lead back up
                yield from self._files(path)

    def _file_row(self, path: Path) -> Row:
        name = os.fsencode(path.relative_to(self._folder)).decode(errors="backslashreplace")
        row = Row(name, None, is_text=True)
        try:
            row.fields = _file_fields(path, name, self._config.prompt)
        except UnicodeError:
            row.fault = "It is neither UTF-8 text, nor named as an image, a PDF or a recording is."
        except InvalidRequestError as error:
            row.fault = str(error)
        return row


def _file_fields(path: Path, name: str, template: str | None) -> dict[str, Any]:
    if path.suffix.lower() in AUDIO_SUFFIXES:
        return {"file": _existing(path, name)}
    if path.suffix.lower() in (*IMAGE_SUFFIXES, ".pdf"):
        return {"prompt": (template or "").replace("{text}", ""), "image": [_read_image(path, name)]}
    content = _read(path, name)
    if template is not None and "{text}" not in template:
        raise InvalidRequestError("It is not an image, and --prompt has no {text} to put its text in.")
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read().strip()
    if "\0" in text:
        raise UnicodeError
    if not text:
        raise InvalidRequestError("It is empty.")
    return {"prompt": (template or "{text}").replace("{text}", text)}


def route_of(url: Any, routes: Iterable[str] = GENERATION_ROUTES) -> str | None:
    """Only the path's end counts: Azure leaves out the /v1, or puts a deployment in its place."""
    path = "/" + str(url).partition("?")[0].strip("/")
    return next((route for route in routes if path.endswith(f"/{route}")), None)


def _image_places(fields: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """The objects and keys at which a chat's messages have images. What is malformed is left for the validator."""
    messages = fields.get("messages", fields.get("input"))
    for message in messages if isinstance(messages, list) else ():
        match message:
            case {"content": list(parts)} | {"output": list(parts)}:
                for part in parts:
                    match part:
                        case {"image_url": {"url": _} as holder}:
                            yield holder, "url"
                        case {"image_url": _}:
                            yield part, "image_url"


def rereadable(name: str) -> BinaryIO:
    if name != "-" and os.path.isfile(name):
        return open(name, "rb")
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as source:
        shutil.copyfileobj(source, copy)
    return copy


def _for_each_page(row: Row) -> Iterator[Row]:
    documents = documents_in(row.fields)
    if len(documents) > 1:
        row.fields, row.fault = {}, "It names several documents. Give each a line of its own."
    if len(documents) != 1:
        yield row
        return
    for page in documents[0].pages:
        yield replace(row, id=f"{row.id}#page={page.number}", fields=with_page(row.fields, page), page=page.number)


def _existing(path: Path, name: str) -> Path:
    if not os.path.isfile(path):
        raise InvalidRequestError(f"There is no file {name[:200]!r}.")
    return path


def _read_image(path: Path, name: str) -> bytes | AllPages:
    return AllPages(pages) if (pages := pages_if_document(_existing(path, name))) else _read(path, name)


def _read(path: Path, name: str) -> bytes:
    try:
        if (size := _existing(path, name).stat().st_size) > MAX_ROW_BYTES:
            raise InvalidRequestError(f"{name} has {size:,} bytes, and the limit is {MAX_ROW_BYTES:,}.")
        return path.read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {name[:200]!r}: {error.strerror}.") from None


def _decoded(line: str) -> dict[str, Any]:
    if len(line) > MAX_ROW_BYTES:
        raise InvalidRequestError(f"It has over {MAX_ROW_BYTES:,} characters.")
    try:
        if too_deep(fields := msgspec.json.decode(line)):
            raise RecursionError
    except UnicodeError:
        raise InvalidRequestError("It is not UTF-8. Save the file as UTF-8.") from None
    except msgspec.DecodeError as error:
        cause, _, offset = str(error).removeprefix("JSON is malformed: ").rstrip(")").partition(" (byte ")
        near = line.encode()[max(0, int(offset or len(line)) - 20) :][:40].decode(errors="ignore")
        raise InvalidRequestError(f"It is not JSON: {cause}, near {near!r}.") from None
    except RecursionError:
        raise InvalidRequestError(f"It nests over {MAX_DEPTH} levels.") from None
    if not isinstance(fields, dict):
        kind = "array" if isinstance(fields, list) else "value"
        raise InvalidRequestError(f'It is a JSON {kind}, not an object like {{"prompt": "Hello"}}.')
    return fields


def _take_id(fields: dict[str, Any], number: int) -> str:
    given = [fields.pop(name) for name in ("custom_id", "id") if name in fields]
    if not given:
        return str(number)
    if type(given[0]) not in (str, int) or not 0 < len(str(given[0])) <= MAX_ID_LENGTH:
        raise InvalidRequestError(f"Its id must be a whole number, or a string of 1 to {MAX_ID_LENGTH:,} characters.")
    return str(given[0])


def _openai_fields(line: dict[str, Any]) -> dict[str, Any]:
    if str(method := line.pop("method", "POST")).upper() != "POST":
        raise InvalidRequestError(f"Its method is {str(method)[:100]!r}, not 'POST'.")
    url, body = line.pop("url", None), line.pop("body", None)
    if url is None and isinstance(body, dict):  # Mistral's and Together's lines leave it to the job
        url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        url = "/v1/embeddings" if "input" in body and not body.keys() & {"messages", "prompt"} else url
    if not isinstance(url, str) or not isinstance(body, dict):
        raise InvalidRequestError("An OpenAI batch line needs a url and a body, which is an object.")
    if line:
        raise InvalidRequestError(
            f"{next(iter(line))[:100]!r} stands beside its body. Move it there, or under 'metadata'."
        )
    return _tidied(body) | {"url": url}


def _tidied(fields: dict[str, Any]) -> dict[str, Any]:
    """A data frame writes a missing value as null, and the other whole numbers of its column as 12.0."""
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
        for name, value in fields.items()
        if value is not None
    }
