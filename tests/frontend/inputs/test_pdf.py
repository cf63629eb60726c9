"""Drawing a PDF's pages: their fonts, and how often the file is opened."""

import pypdfium2
import pytest

from tercet import InvalidRequestError, document_pages
from tercet.frontend.inputs import pdf
from tercet.frontend.inputs.vision.pages import open_page

HELVETICA = b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>"
# No machine has a font of this name, and PDFium's own have only Latin letters.
ABSENT = b"<</Type/Font/Subtype/Type1/BaseFont/Nowhere/Encoding<</Differences[66/uni4E2D]>>>>"
DRAWN = (  # a Type 3 font, whose one glyph is object 4
    b"<</Type/Font/Subtype/Type3/FontBBox[0 0 1 1]/FontMatrix[1 0 0 1 0 0]/CharProcs<</A 4 0 R>>"
    b"/Encoding<</Differences[65/A]>>/FirstChar 65/LastChar 65/Widths[1]>>"
)


def written(font, *texts):
    """A page for each text, which is given as PDF's operators."""

    def stream(content):
        return b"<</Length %d>>stream\n%b\nendstream" % (len(content), content)

    kids = b" ".join(b"%d 0 R" % (5 + 2 * place) for place in range(len(texts)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"<</Type/Pages/Kids[%b]/Count %d>>" % (kids, len(texts))]
    objects += [font, stream(b"1 0 d0 0 0 1 1 re f")]
    for text in texts:
        page = b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 90 30]/Resources<</Font<</F 3 0 R>>>>/Contents %d 0 R>>"
        objects += [page % (len(objects) + 2), stream(b"BT /F 20 Tf 5 5 Td %b ET" % text)]
    body = b"".join(b"%d 0 obj%b endobj\n" % each for each in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer<</Root 1 0 R>>"


def ink(page):
    with open_page(page, lambda *_: 1, 10**6) as picture:
        return int((picture.decode() < 128).sum())


@pytest.fixture
def opened(monkeypatch):
    """The documents that were opened to be drawn."""
    documents, init_forms = [], pypdfium2.PdfDocument.init_forms
    monkeypatch.setattr(pypdfium2.PdfDocument, "init_forms", lambda self: documents.append(self) or init_forms(self))
    return documents


def test_text_without_a_font_fails_its_page_and_no_other():
    before, bad, unseen, after = document_pages(written(ABSENT, b"(A) Tj", b"(AB) Tj", b"3 Tr (B) Tj", b"(A C) Tj"))
    assert ink(before)
    with pytest.raises(InvalidRequestError, match=r"font 'Nowhere' is not in the PDF.*'中'"):
        ink(bad)
    assert not ink(unseen) and ink(after)


@pytest.mark.parametrize(("font", "text"), [(HELVETICA, b"(\xe9\x80\xa0\xad\x95\t) Tj"), (DRAWN, b"(A) Tj")])
def test_fonts_that_need_no_file_are_drawn(font, text):
    assert ink(*document_pages(written(font, text)))


def test_a_file_is_opened_once_for_all_its_pages_and_closed_after_the_last(tmp_path, opened):
    data = written(HELVETICA, *[b"(A) Tj"] * 30)
    (path := tmp_path / "a.pdf").write_bytes(data)
    for pair in zip(document_pages(path), document_pages(data), strict=True):
        assert all(map(ink, pair))
    assert [document.raw for document in opened] == [None, None]


def test_what_is_kept_open_is_bounded_and_never_stale(tmp_path, opened, monkeypatch):
    path = tmp_path / "a.pdf"
    inks = []
    for length in range(1, 7):
        path.write_bytes(written(HELVETICA, b"(%b) Tj" % (b"l" * length), b""))
        inks.append(ink(document_pages(path)[0]))
    assert inks == sorted(set(inks)) and sum(bool(document.raw) for document in opened) == pdf.MAX_OPEN_FILES
    monkeypatch.setattr(pdf, "MAX_READ_BYTES", 1000)
    ink(document_pages(written(HELVETICA, b" " * 5000, b""))[0])
    assert not opened[-1].raw
