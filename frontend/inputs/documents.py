"""The pages of a PDF or a TIFF file. A page is drawn only when a request needs its pixels."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.inputs.pdf import PDF_START, count_pages

MAX_PAGES = 10_000
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass(frozen=True, slots=True)
class DocumentPage:
    """One page of a file. It may stand wherever an image may."""

    document: Path | bytes = field(repr=False)
    number: int  # from 1
    directory: int | None = field(default=None, repr=False)  # its place in a TIFF file, among thumbnails and masks


def document_pages(document: str | os.PathLike[str] | bytes) -> list[DocumentPage]:
    """The pages of a PDF or a TIFF file, which is given by its path or its bytes. None of them is drawn yet."""
    source = document if isinstance(document, bytes) else Path(document).expanduser().absolute()
    with open_file(source) as file:
        start = file.read(len(PDF_START))
        if start.startswith(TIFF_STARTS):
            from tercet.frontend.inputs.images.containers import tiff_pages
            from tercet.frontend.inputs.images.decoding import named_errors

            with named_errors():
                directories: list[int | None] = list(tiff_pages(file, MAX_PAGES))
        else:
            directories = [None] * min(count_pages(file), MAX_PAGES + 1)
    if len(directories) > MAX_PAGES:
        raise InvalidRequestError(f"The file has over {MAX_PAGES:,} pages. Cut it into parts.")
    return [DocumentPage(source, number, directory) for number, directory in enumerate(directories, 1)]


def pages_if_document(path: Path) -> list[DocumentPage] | None:
    """None for any other file. A TIFF of one page is a picture like any other."""
    with open_file(path) as file:
        start = file.read(len(PDF_START))
    if start == PDF_START or path.suffix.lower() == ".pdf":
        return document_pages(path)
    pages = document_pages(path) if start.startswith(TIFF_STARTS) else []
    return pages if len(pages) > 1 else None


def open_file(source: Path | bytes) -> IO[bytes]:
    try:
        return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {str(source)[-200:]!r}: {error.strerror}.") from None
