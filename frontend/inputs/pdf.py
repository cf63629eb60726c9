"""PDF files, through PDFium: keeping one open from page to page, and drawing a page with all its text."""

import atexit
import contextlib
import ctypes
import functools
import io
import os
import threading
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from tercet.core.protocol.errors import InvalidRequestError

PDF_START = b"%PDF-"
PDFIUM = threading.Lock()  # it may not be called from two threads, even for different files
MAX_OPEN_FILES = 4
MAX_READ_BYTES = 1 << 26  # PDFium keeps what it has read of a file, pictures too, until the file is closed
BLANK_CATEGORIES = ("Zs", "Zl", "Zp", "Cc", "Cf", "Cs", "Cn")  # of Unicode: spaces, controls and non-characters


class _CountingReader(io.BufferedReader):
    num_bytes = 0

    def readinto(self, buffer: Any) -> int:
        self.num_bytes += (count := super().readinto(buffer))
        return count


class _OpenPdf:
    def __init__(self, file: Any) -> None:
        import pypdfium2

        _close_at_exit()
        self.reader = _CountingReader(file)
        try:
            self.document = pypdfium2.PdfDocument(self.reader, autoclose=True)
            self.document.init_forms()  # or what was typed into a form would be missing
        except BaseException:
            self.reader.close()
            raise
        self.reader.num_bytes = 0  # a damaged file is read whole as it opens


# Opening a file and finding its last page cost more the more pages it has. The one that was used last comes last.
_open_pdfs: dict[object, _OpenPdf] = {}


def count_pages(file: IO[bytes]) -> int:
    import pypdfium2

    with _named_errors(), PDFIUM, pypdfium2.PdfDocument(file) as document:
        return len(document)


def draw_page(source: Path | bytes, file: IO[bytes], number: int, scale_for: Callable[[float, float], float]) -> Any:
    """The pixels, [height, width, 3]. `file` has the source as it is now, and stays the caller's."""
    with _named_errors(), PDFIUM:
        key = _version(source, file)
        pdf = _open_pdfs.pop(key, None) or _OpenPdf(_copy(source, file))
        try:
            with contextlib.closing(pdf.document[number - 1]) as page:
                _check_fonts(page)
                scale = scale_for(*page.get_size()) * (1 - 1e-9)  # its size is rounded up
                with contextlib.closing(page.render(scale, rev_byteorder=True)) as bitmap:
                    return bitmap.to_numpy().copy()
        finally:
            if number >= len(pdf.document) or pdf.reader.num_bytes > MAX_READ_BYTES:
                pdf.document.close()
            else:
                _open_pdfs[key] = pdf
            if len(_open_pdfs) > MAX_OPEN_FILES:
                _open_pdfs.pop(next(iter(_open_pdfs))).document.close()


@functools.cache
def _close_at_exit() -> None:
    """pypdfium2 complains of files that are open at exit. This is registered after its hook, so it runs first."""

    def close() -> None:
        with PDFIUM:
            while _open_pdfs:
                _open_pdfs.popitem()[1].document.close()

    atexit.register(close)


def _version(source: Path | bytes, file: IO[bytes]) -> object:
    if isinstance(source, bytes):
        return source
    status = os.fstat(file.fileno())
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _copy(source: Path | bytes, file: IO[bytes]) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else io.FileIO(os.dup(file.fileno()))


def _check_fonts(page: Any) -> None:
    """PDFium leaves out, without a word, each character that neither the file nor the machine has a font for."""
    from pypdfium2 import raw

    checked = set()
    with contextlib.closing(page.get_textpage()) as text:
        for place in range(text.count_chars()):
            run = raw.FPDFText_GetTextObject(text, place)  # none for a space that PDFium has put in
            if not run or raw.FPDFFont_GetIsEmbedded(font := raw.FPDFTextObj_GetFont(run)):
                continue
            if raw.FPDFTextObj_GetTextRenderMode(run) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:  # as over a scan
                continue
            code = raw.FPDFText_GetUnicode(text, place)
            if (key := (ctypes.addressof(font.contents), code)) in checked:
                continue
            checked.add(key)
            if code > 0x10FFFF or unicodedata.category(chr(code)) in BLANK_CATEGORIES:
                continue
            if not raw.FPDFFont_GetGlyphPath(font, code, 1):
                name = ctypes.create_string_buffer(128)
                raw.FPDFFont_GetBaseFontName(font, name, len(name))
                raise InvalidRequestError(
                    f"The page's text cannot be drawn: its font {name.value.decode(errors='replace')!r} is not in the "
                    f"PDF, and this machine has no other for {chr(code)!r}. Install that font, or Debian's "
                    "fonts-noto-cjk for Chinese, Japanese and Korean, or save the PDF with its fonts embedded."
                )


@contextlib.contextmanager
def _named_errors() -> Iterator[None]:
    import pypdfium2

    try:
        yield
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise InvalidRequestError("The PDF is encrypted. Save a copy without its password.") from None
        raise InvalidRequestError(f"The file is a damaged PDF, or neither a PDF nor a TIFF: {error}") from None
