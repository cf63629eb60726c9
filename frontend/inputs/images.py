"""Pictures, as people give them, to the tiles of pixels that a model reads."""

import binascii
import io
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tercet.core.protocol.errors import EngineError, InvalidRequestError
from tercet.core.protocol.messages import EngineInfo
from tercet.frontend.inputs import nemotron_parse
from tercet.frontend.inputs.tokenizer import first_line

# Pillow would also run Ghostscript on EPS, and has decoders for rare formats that few have audited.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def load_image(source: Any, max_pixels: int, allow_paths: bool) -> Image.Image:
    """The picture as a viewer shows it: upright, on white, in 8-bit RGB."""
    try:
        if isinstance(source, Image.Image):
            return _as_seen(source, max_pixels)
        with Image.open(_file(source, allow_paths), formats=FORMATS) as image:
            return _as_seen(image, max_pixels)
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError(f"The image is damaged, or is none of {', '.join(FORMATS)}.") from None
    except Exception as error:  # decoders raise every kind
        raise InvalidRequestError(f"The image cannot be read: {first_line(error)}") from None


def _file(source: Any, allow_paths: bool) -> io.BytesIO | str:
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
        return os.path.expanduser(source)
    kinds = "a Pillow image, bytes, a path or a data URL" if allow_paths else "a data URL"
    raise InvalidRequestError(f"An image must be {kinds}.")


def _as_seen(image: Image.Image, max_pixels: int) -> Image.Image:
    width, height = image.size
    if not 0 < width * height <= max_pixels:  # known from the header, before anything is decoded
        raise InvalidRequestError(f"The image is {width:,} by {height:,} pixels; max_image_pixels is {max_pixels:,}.")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion would clip
        deep = np.asarray(image)
        grey = (deep >> 8).clip(0, 255).astype(np.uint8)
        if "transparency" in image.info:
            grey[deep == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@dataclass(slots=True)
class Tiles:
    pixels: list[bytes]  # each `image_shape` in float32
    rows: int = 0  # of a picture that was cut up; then its last tile is the whole of it, shrunk
    columns: int = 0

    def placeholder(self, tile: str) -> str:
        """What stands for the picture in an Idefics3 prompt, given what stands for one tile."""
        edge = "<fake_token_around_image>"
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(self.columns)) + "\n"
            for row in range(self.rows)
        ]
        return "".join(lines) + "\n" * bool(lines) + f"{edge}<global-img>{tile}{edge}"


class ImageProcessor:
    def __init__(self, info: EngineInfo, name: str, trust_remote_code: bool) -> None:
        assert info.image_shape is not None
        self.size = info.image_shape[2], info.image_shape[1]  # width, height
        self._info = info
        self._processor = None
        known: Any = ()
        if info.model_type != nemotron_parse.MODEL_TYPE:
            from transformers import AutoImageProcessor

            revision = info.revision if name == info.model else None
            try:
                self._processor = AutoImageProcessor.from_pretrained(
                    name, revision=revision, trust_remote_code=trust_remote_code, backend="pil"
                )
            except Exception as error:  # its loaders raise every kind
                raise EngineError(f"The image processor of {name} cannot be loaded: {first_line(error)}") from None
            known = self._processor.valid_kwargs.__annotations__
        if unknown := [key for key in info.mm_processor_kwargs if key not in known]:
            raise EngineError(f"This model's image processor has no argument {unknown[0]!r} (mm_processor_kwargs).")

    def __call__(self, image: Image.Image) -> Tiles:
        if self._processor is None:
            return Tiles([nemotron_parse.pixels(image, self.size).tobytes()])
        # Donut scales the short side to its page before it shrinks the long one.
        stretched = min(self.size) ** 2 * max(image.size) / min(image.size)
        if getattr(self._processor, "do_thumbnail", False) and stretched > self._info.max_image_pixels:
            raise InvalidRequestError(f"The image, {image.width:,} by {image.height:,}, is too narrow for this model.")
        options = self._info.mm_processor_kwargs | ({} if self._info.encoder else {"return_row_col_info": True})
        try:
            result = self._processor([image], **options)
        except (ValueError, TypeError, ArithmeticError) as error:
            raise InvalidRequestError(
                f"The image, {image.width:,} by {image.height:,}, cannot be resized: {first_line(error)}"
            ) from None
        tiles = np.asarray(result["pixel_values"], "<f4")
        pixels = [tile.tobytes() for tile in tiles.reshape(-1, *tiles.shape[-3:])]
        return Tiles(pixels) if self._info.encoder else Tiles(pixels, result["rows"][0][0], result["cols"][0][0])
