"""An image to the tiles that a model reads, by the checkpoint's own image processor."""

import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.checkpoints.adapters import source_of
from tercet.checkpoints.files import hub_options
from tercet.checkpoints.tokenizer import first_line
from tercet.core.protocol.errors import EngineError, InvalidRequestError
from tercet.core.protocol.messages import EngineInfo
from tercet.frontend.inputs.documents import DocumentPage
from tercet.frontend.inputs.images.decoding import BYTES_PER_PIXEL, DECODING_MEMORY, Picture, Pixels, open_image
from tercet.frontend.inputs.vision.families import family_of
from tercet.frontend.inputs.vision.pages import open_page

SOURCE_BYTES_PER_PIXEL = 7  # an array and a Pillow image, which stay while a resized copy is made
RESIZED_BYTES_PER_PIXEL = 84  # the copies in floats that a processor makes of an image that keeps its size
POINTS_PER_INCH = 72
MAX_PAGE_DPI = 200  # for models that take any size: enough for small print
MAX_PAGE_SIDE = 16_384


class _OwnedArray(np.ndarray[Any, Any]):
    """transformers copies an image with `astype` before it resizes it, which for a large one takes 240 MB."""

    def astype(self, *args: Any, **options: Any) -> Any:
        options["copy"] = False
        return np.asarray(self).astype(*args, **options)


@dataclass(slots=True)
class Tiles:
    """What a model reads of one picture: the whole of it, resized, and for some models parts of it too."""

    pixels: list[bytes]  # each [channels, height, width] in float32
    size: tuple[int, int]  # that height and width
    image_size: tuple[int, int]  # the upright picture's width and height
    cuts: tuple[int, int] | None = None  # the rows and columns of Idefics3's parts, which come before the whole


class ImageProcessor:
    def __init__(self, info: EngineInfo, name: str, trust_remote_code: bool) -> None:
        assert info.image_shape is not None
        self.size = info.image_shape[2], info.image_shape[1]  # width, height
        self._info = info
        self._family = family_of(info.model_type)
        self._processor = None
        known: Any = ()
        if self._family.pixels is None:
            try:
                self._processor = self._load(name, trust_remote_code)
            except Exception as error:  # its loaders raise every kind
                raise EngineError(f"The image processor of {name} cannot be loaded: {first_line(error)}") from None
            known = self._processor.valid_kwargs.__annotations__
        if unknown := [key for key in info.mm_processor_kwargs if key not in known]:
            raise EngineError(f"This model's image processor has no argument {unknown[0]!r} (mm_processor_kwargs).")
        self._options = info.mm_processor_kwargs | {"input_data_format": "channels_last", "do_convert_rgb": False}
        if "return_row_col_info" in known:
            self._options["return_row_col_info"] = True
        if self._family.cell_option:  # so that an image's sides are rounded to whole tokens
            self._options[self._family.cell_option] = self.size[0]

    def __call__(self, source: Any, allow_paths: bool) -> Tiles:
        if isinstance(source, DocumentPage):
            opened = open_page(source, self._page_scale, self._info.max_image_pixels)
        else:
            opened = open_image(source, self._info.max_image_pixels, allow_paths)
        with opened as picture, DECODING_MEMORY.reserve(self._peak_bytes(picture)):
            return self._tiles(picture.decode())

    def _load(self, name: str, trust_remote_code: bool) -> Any:
        import transformers

        info = self._info
        if settings := info.image_processor:  # a GGUF file's, which has no file for them
            return getattr(transformers, f"{settings['image_processor_type']}Pil").from_dict(settings)
        revision = info.revision if name == info.model else None
        name, revision = source_of("preprocessor_config.json", os.path.expanduser(name), revision)
        hub = hub_options(name, revision)
        if kind := self._family.processor_type:
            return getattr(transformers, f"{kind}Pil").from_pretrained(name, **hub)
        auto = transformers.AutoImageProcessor
        return auto.from_pretrained(name, trust_remote_code=trust_remote_code, backend="pil", **hub)

    def _page_scale(self, width: float, height: float) -> float:
        """The pixels for each point at which a PDF's page needs no enlarging, and little or no shrinking."""
        info, area, ratios = self._info, width * height, (self.size[0] / width, self.size[1] / height)
        size = info.mm_processor_kwargs.get("size") or getattr(self._processor, "size", None) or {}
        if self._processor is None or getattr(self._processor, "do_thumbnail", False):  # these pad it to their canvas
            scale = min(ratios)
        elif info.max_image_tokens and not self._family.limits_sides:  # for Qwen, longest_edge is an area
            most = min(info.max_image_tokens * math.prod(self.size), size.get("longest_edge") or math.inf)
            scale = min(MAX_PAGE_DPI / POINTS_PER_INCH, math.sqrt(most / area))
        elif edge := size.get("longest_edge"):
            scale = edge / max(width, height)
        else:
            scale = max(ratios)
        return float(min(scale, 0.99 * math.sqrt(info.max_image_pixels / area), MAX_PAGE_SIDE / max(width, height)))

    def _peak_bytes(self, picture: Picture) -> int:
        if most_cells := self._info.max_image_tokens:
            resized = min(math.prod(picture.size), most_cells * math.prod(self.size))
            return picture.num_bytes + RESIZED_BYTES_PER_PIXEL * resized
        if not getattr(self._processor, "do_thumbnail", False):
            return picture.num_bytes
        # Donut scales the short side to its page before it shrinks the long one.
        short, long = sorted(picture.size)
        stretched = min(self.size) ** 2 * long // short
        peak = BYTES_PER_PIXEL * stretched + SOURCE_BYTES_PER_PIXEL * short * long
        if peak > BYTES_PER_PIXEL * self._info.max_image_pixels:
            raise InvalidRequestError(f"{picture.description}, which is too narrow for this model. Cut it into parts.")
        return max(peak, picture.num_bytes)

    def _tiles(self, image: Pixels) -> Tiles:
        height, width, _ = image.shape
        if self._family.pixels is not None:
            canvas = self._family.pixels(image, self.size)
            return Tiles([canvas.tobytes()], self.size[::-1], (width, height))
        assert self._processor is not None
        try:
            result = self._processor([image.view(_OwnedArray)], **self._options)
        except (ValueError, TypeError, ArithmeticError) as error:
            raise InvalidRequestError(
                f"The image, {width:,} by {height:,}, cannot be resized: {first_line(error)}"
            ) from None
        tiles = np.asarray(result["pixel_values"], "<f4")
        if "image_grid_thw" in result:
            tiles = self._from_patches(tiles, *result["image_grid_thw"][0][1:])
        elif "image_position_ids" in result:
            tiles = _from_padded_patches(tiles[0], result["image_position_ids"][0])
        pixels = [tile.tobytes() for tile in tiles.reshape(-1, *tiles.shape[-3:])]
        cuts = (result["rows"][0][0], result["cols"][0][0]) if "rows" in result else None
        return Tiles(pixels, (tiles.shape[-2], tiles.shape[-1]), (width, height), cuts)

    def _from_patches(self, patches: NDArray[np.float32], rows: int, columns: int) -> NDArray[np.float32]:
        """Qwen's processors list the patches cell by cell, and repeat each as the frames of a video."""
        assert self._processor is not None
        size, merged = self._processor.patch_size, self._processor.merge_size
        frames = patches.reshape(rows // merged, columns // merged, merged, merged, 3, -1, size, size)
        return frames[..., 0, :, :].transpose(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * size, columns * size)


def _from_padded_patches(patches: NDArray[np.float32], places: NDArray[np.int64]) -> NDArray[np.float32]:
    """Gemma 4's processor lists the patches row by row, each with its column and its row, and then pads the list."""
    columns, rows = places.max(axis=0) + 1
    size = math.isqrt(patches.shape[1] // 3)
    squares = patches[: rows * columns].reshape(rows, columns, size, size, 3)
    return squares.transpose(4, 0, 2, 1, 3).reshape(3, rows * size, columns * size)
