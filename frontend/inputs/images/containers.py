"""Finding the one picture in an image file, among its metadata, thumbnails, pages and frames."""

import contextlib
import io
import itertools
import re
from typing import IO, Any

from PIL import Image, PngImagePlugin, TiffImagePlugin, TiffTags, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.inputs.pdf import PDF_START

# Pillow would also run Ghostscript on EPS, and has decoders for rare formats that few have audited.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
ANIMATED = "The image is an animation, and only still pictures are read. Give the frames that matter as images."
PAGE_BY_PAGE = "`tercet batch`, `tercet generate` and LLM.read_pages read such a file page by page."

PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
PNG_ORIENTATION_KEYWORDS = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")
JPEG_SEGMENT = re.compile(rb"\xff+([\xc0-\xcf\xdb-\xfe])(..)", re.DOTALL)  # its kind and length; not the scan's start
JPEG_COLOUR_SEGMENT = re.compile(rb"JFIF\0.{9}|Adobe.{7}", re.DOTALL)  # these tell RGB from YCbCr
JPEG_XMP = b"http://ns.adobe.com/xap/1.0/\0"
AVIF_EXIF_ITEM = re.compile(rb"(infe.{8}(?:..)?)Exif", re.DOTALL)
TIFF_REDUCED_OR_MASK = 0b101  # in NewSubfileType
MAX_TIFF_DIRECTORIES = 64  # for each page
THUMBNAIL_SIDE = 256

Info = dict[Any, Any]  # as in Image.info


class BareTiff(TiffImagePlugin.TiffImageFile):
    """Pillow reads a TIFF's metadata as it opens and decodes it, so whatever could fail there is taken out."""

    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        try:
            super().__init__(file)
        except SyntaxError as error:  # as Image.open has it
            raise UnidentifiedImageError from error

    def getexif(self) -> Image.Exif:
        if not isinstance(self.info.get("xmp", b""), bytes):
            self.info["xmp"] = b""
        exif = super().getexif()
        for pointer in TiffTags.TAGS_V2_GROUPS.keys() & exif.keys():
            del exif[pointer]
        return exif


def open_picture(file: IO[bytes]) -> Image.Image:
    """The picture, not yet decoded. Pillow fails on bad metadata while it opens a file, so that is taken out first."""
    if not file.seekable():
        file = io.BytesIO(file.read())
    start, info = file.read(8), Info()
    file.seek(0)
    if start.startswith(PDF_START):
        raise InvalidRequestError(f"The file is a PDF, and not one image. {PAGE_BY_PAGE}")
    if start.startswith(tuple(TiffImagePlugin.PREFIXES)):
        first, *others = tiff_pages(file, 1)
        if others:
            raise InvalidRequestError(f"The TIFF file has several pages. {PAGE_BY_PAGE}")
        return open_tiff_page(file, first)
    if start == b"\x89PNG\r\n\x1a\n":
        file, info = _bare_png(file.read())
    elif start.startswith(b"\xff\xd8\xff"):
        file, info = _bare_jpeg(file.read())
    elif start.endswith(b"ftyp"):  # AVIF keeps its orientation outside EXIF, and readers skip unknown items
        file = io.BytesIO(AVIF_EXIF_ITEM.sub(rb"\1skip", file.read(), count=1))
    image = Image.open(file, formats=FORMATS)
    image.info |= info
    if getattr(image, "is_animated", False):
        raise InvalidRequestError(ANIMATED)
    return image


def _bare_png(data: bytes) -> tuple[io.BytesIO, Info]:
    """The file with only the chunks that make pixels, and whatever the others say about the orientation."""
    bare, position, about_orientation = bytearray(data[:8]), 8, {}
    while position < len(data):
        length, kind = int.from_bytes(data[position : position + 4]), data[position + 4 : position + 8]
        body, end = position + 8, position + 12 + length
        keyword = data[body : body + min(length, 80)].partition(b"\0")[0]
        if kind in PNG_PIXEL_CHUNKS:
            bare += data[position:end]
        elif kind == b"acTL" and int.from_bytes(data[body : body + 4]) > 1:  # the number of frames
            raise InvalidRequestError(ANIMATED)
        elif kind == b"eXIf" or keyword in PNG_ORIENTATION_KEYWORDS:
            about_orientation[kind if kind == b"eXIf" else keyword] = kind, body, length
        position = len(data) if kind == b"IEND" else end
    reader = PngImagePlugin.PngStream(source := io.BytesIO(data))
    for kind, body, length in about_orientation.values():
        with contextlib.suppress(Exception):
            source.seek(body)
            reader.call(kind, body, length)
    return io.BytesIO(bare), reader.im_info


def _bare_jpeg(data: bytes) -> tuple[io.BytesIO, Info]:
    """The same for a JPEG. That drops the index of a camera's previews and depth maps (MPO), leaving the main image."""
    bare, position, info = bytearray(data[:2]), 2, Info()
    while segment := JPEG_SEGMENT.match(data, position):
        position = segment.start(2) + max(2, int.from_bytes(segment[2]))
        body = data[segment.end() : position]
        if segment[1] < b"\xe0" or JPEG_COLOUR_SEGMENT.match(body):  # the kinds from E0 on hold metadata
            bare += segment[0] + body
        elif body.startswith(b"Exif\0\0"):
            info.setdefault("exif", body)
        elif body.startswith(JPEG_XMP):
            info["xmp"] = body.removeprefix(JPEG_XMP)
    return io.BytesIO(bare + data[position:]), info


def tiff_pages(file: IO[bytes], most: int) -> list[int]:
    """Which of the file's directories are pages, up to one over `most`. Others are thumbnails, levels or masks."""
    image = BareTiff(file)
    pages, sizes = list[int](), set[tuple[int, int]]()
    keeps_subimages = Tag.SubIFDs in image.tag_v2
    for number in itertools.count():
        try:
            image.seek(number)
        except EOFError:
            break
        except Exception:  # Pillow has read the tags, even if it cannot decode what they describe
            pass
        tags = image.tag_v2
        if Tag.ImageWidth not in tags or Tag.ImageLength not in tags:
            break
        size = tags[Tag.ImageWidth], tags[Tag.ImageLength]
        marked = tags.get(Tag.NewSubfileType, 0) & TIFF_REDUCED_OR_MASK or tags.get(Tag.SubfileType) == 2
        if not marked and not any(_is_reduced(size, page, Tag.TileWidth in tags) for page in sizes):
            pages.append(number)
            sizes.add(size)
        if len(pages) > most:
            break
        if number == min(MAX_TIFF_DIRECTORIES * max(1, len(pages)), MAX_TIFF_DIRECTORIES + 3 * most):
            raise InvalidRequestError("The TIFF file has several pages, or too many thumbnails and masks.")
    if not pages and keeps_subimages:
        raise InvalidRequestError("Only this file's thumbnail can be read, as in a camera's raw file. Export a JPEG.")
    return pages or [0]


def _is_reduced(size: tuple[int, int], page: tuple[int, int], tiled: bool) -> bool:
    """Whether an unmarked image is a level of the page's pyramid, which is stored in tiles, or its thumbnail."""
    scale = max(size) / max(page)
    same_shape = all(abs(side - scale * full) <= 1 for side, full in zip(size, page, strict=True))
    return same_shape and scale < 1 and (tiled or max(size) <= THUMBNAIL_SIDE <= max(page) / 2)


def open_tiff_page(file: IO[bytes], number: int) -> Image.Image:
    image = BareTiff(file)
    image.seek(number)
    return image
