"""An image's file to its pixels as a viewer shows them, within limits on size and memory."""

import binascii
import contextlib
import io
import os
import threading
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from tercet.checkpoints.tokenizer import first_line
from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.inputs.images.containers import FORMATS, open_picture

MAX_ASPECT_RATIO = 4096
BYTES_PER_PIXEL = 10  # at the peak of decoding or of resizing
DECODER_BYTES_PER_PIXEL = {"WEBP": 16, "AVIF": 16}  # the formats whose decoders need more than that
STRIP_PIXELS = 1 << 20

Pixels = NDArray[np.uint8]  # [height, width, 3]

# malloc keeps freed blocks of up to 32 MiB for the thread that used them, outside any budget. Larger ones go back.
Image.core.set_block_size(64 << 20)  # type: ignore[attr-defined]


class MemoryBudget:
    """Bytes that threads share. Large amounts are granted in turn, and small ones pass them whenever they fit."""

    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._changed, self._turn = threading.Condition(), threading.Lock()

    @contextlib.contextmanager
    def reserve(self, amount: int) -> Iterator[None]:
        amount = min(amount, self._total)  # what can never fit runs alone
        with self._turn if amount > self._total // 4 else contextlib.nullcontext(), self._changed:
            self._changed.wait_for(lambda: amount <= self._free)
            self._free -= amount
        try:
            yield
        finally:
            with self._changed:
                self._free += amount
                self._changed.notify_all()


DECODING_MEMORY = MemoryBudget(1 << 30)  # an image at the default max_image_pixels leaves a quarter of it to others


class Picture:
    """An image whose header has passed the limits. Reserve `num_bytes` of DECODING_MEMORY before decoding it."""

    def __init__(self, image: Image.Image, max_pixels: int, is_callers: bool = False) -> None:
        self._is_callers = is_callers
        self._images = [image]  # `decode` takes it out, so that each form of the pixels is freed once it is copied
        self.size = width, height = image.size
        self.description = f"The image is {width:,} by {height:,} pixels"
        tags = getattr(image, "tag_v2", {})  # a TIFF's tiles are decoded whole, and may be larger than the image
        pixels = max(width * height, tags.get(Tag.TileWidth, 0) * tags.get(Tag.TileLength, 0))
        cost = DECODER_BYTES_PER_PIXEL.get(image.format or "", BYTES_PER_PIXEL)
        limit = max_pixels * BYTES_PER_PIXEL // cost
        if not width or not height or pixels > limit:
            note = f", which for {image.format} means {limit:,}" if limit < max_pixels else ""
            note += f", and its tiles have {pixels:,}" if pixels > width * height else ""
            raise InvalidRequestError(f"{self.description}; max_image_pixels is {max_pixels:,}{note}. Scale it down.")
        if max(self.size) > MAX_ASPECT_RATIO * min(self.size):
            raise InvalidRequestError(
                f"{self.description}; its aspect ratio may be at most {MAX_ASPECT_RATIO:,} to 1. Cut it into parts."
            )
        self.num_bytes = pixels * cost

    def decode(self) -> Pixels:
        """Upright, on white, in 8-bit RGB. Converting in strips avoids further copies of the whole image."""
        with named_errors():
            image = _upright(self._images.pop(), in_place=not self._is_callers)
            pixels = np.empty((image.height, image.width, 3), np.uint8)
            rows = max(1, STRIP_PIXELS // image.width)
            for top in range(0, image.height, rows):
                strip = image.crop((0, top, image.width, min(top + rows, image.height)))
                pixels[top : top + rows] = np.asarray(_on_white(strip))
            return pixels


@contextlib.contextmanager
def open_image(source: Any, max_pixels: int, allow_paths: bool) -> Iterator[Picture]:
    with contextlib.ExitStack() as files:
        with named_errors():
            if isinstance(source, Image.Image):
                picture = Picture(source, max_pixels, is_callers=True)
            else:
                picture = Picture(open_picture(files.enter_context(_file(source, allow_paths))), max_pixels)
        yield picture


def load_image(source: Any, max_pixels: int, allow_paths: bool) -> Image.Image:
    with open_image(source, max_pixels, allow_paths) as picture, DECODING_MEMORY.reserve(picture.num_bytes):
        return Image.fromarray(picture.decode())


@contextlib.contextmanager
def named_errors() -> Iterator[None]:
    try:
        yield
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError(f"The image is damaged, or is none of {', '.join(FORMATS)}.") from None
    except Exception as error:  # decoders raise every kind
        raise InvalidRequestError(f"The image cannot be read: {first_line(error)}") from None


def _file(source: Any, allow_paths: bool) -> IO[bytes]:
    if isinstance(source, str) and source[:5].lower() == "data:":
        header, _, data = source.partition(",")
        if not header.lower().endswith(";base64"):
            raise InvalidRequestError("An image's data URL must begin like data:image/png;base64,")
        source = binascii.a2b_base64(data + "==")
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
        raise InvalidRequestError("Images are not fetched from the web. Give the image itself, or a data URL.")
    if allow_paths and isinstance(source, str | os.PathLike):
        return open(os.path.expanduser(source), "rb")
    kinds = "a Pillow image, bytes, a path or a data URL" if allow_paths else "a data URL"
    raise InvalidRequestError(f"An image must be {kinds}.")


def _upright(image: Image.Image, in_place: bool) -> Image.Image:
    image.load()
    with contextlib.suppress(Exception):  # malformed EXIF or XMP, which viewers ignore too
        if not in_place:
            return ImageOps.exif_transpose(image)
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion would clip
        deep = np.asarray(image)
        grey = (deep >> 8).clip(0, 255).astype(np.uint8)
        if "transparency" in image.info:
            grey[deep == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
