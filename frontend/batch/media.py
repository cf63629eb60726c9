"""Rows whose files are read only when they run: the pages of documents, and recordings."""

import binascii
import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.json_text import Json
from tercet.frontend.inputs.documents import DocumentPage

AUDIO_SUFFIXES = {
    *(".wav", ".wave", ".w64", ".bwf", ".rf64", ".aif", ".aiff", ".aifc", ".caf", ".flac"),
    *(".mp3", ".mp2", ".mpa", ".mpga", ".mpeg", ".mpg", ".aac", ".adts", ".amr", ".awb"),
    *(".m4a", ".m4b", ".m4r", ".m4v", ".mp4", ".mov", ".qta", ".3gp", ".3gpp", ".3g2", ".3ga"),
    *(".ogg", ".oga", ".ogv", ".opus", ".spx", ".webm", ".weba", ".mka", ".mkv"),
    *(".wma", ".wmv", ".asf", ".avi"),
}


class AllPages(NamedTuple):
    """Stands for an image in a row, until the row has become one for each page."""

    pages: list[DocumentPage]


def documents_in(value: Any) -> list[AllPages]:
    if isinstance(value, dict):
        return documents_in(list(value.values()))
    if isinstance(value, list):
        return [found for item in value for found in documents_in(item)]
    return [value] if isinstance(value, AllPages) else []


def with_page(value: Any, page: DocumentPage) -> Any:
    """A copy of a row's fields, with this page in place of its document."""
    if isinstance(value, dict):
        return {key: with_page(item, page) for key, item in value.items()}
    if isinstance(value, list):
        return [with_page(item, page) for item in value]
    return page if isinstance(value, AllPages) else value


def is_recording(fields: Mapping[str, Any]) -> bool:
    return isinstance(fields.get("file"), Path | bytes)  # which no JSON can hold


def find_recording(fields: Json, find: Callable[[str], Path]) -> None:
    """Put the recording that a line names under `file`, as a path or as bytes."""
    names: tuple[str, ...]
    if "url" in fields:
        names = ("file", "file_url") if "/audio/" in f"/{fields['url']}" else ()  # the second is vLLM's
    else:
        names = () if "messages" in fields else ("audio",)
    if name := next((name for name in names if name in fields), None):
        if not isinstance(given := fields.pop(name), str):
            raise InvalidRequestError(f"Its {name} must be a file's path or a data URL.")
        try:
            is_data = given.startswith("data:")
            fields["file"] = binascii.a2b_base64(given.partition(",")[2] + "==") if is_data else find(given)
        except InvalidRequestError:
            raise
        except ValueError:
            raise InvalidRequestError(f"Its {name} is neither a file's path nor a data URL in base64.") from None


def file_digest(path: Path) -> str:
    try:
        status = path.stat()
        return _digest(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError:  # the row says why, when it runs
        return ""


@functools.lru_cache(maxsize=16)  # a document's pages come one after another
def _digest(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
