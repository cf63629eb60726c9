"""An image to the tiles that a model reads, by the checkpoint's own image processor."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tercet.core.protocol.errors import EngineError, InvalidRequestError
from tercet.core.protocol.messages import EngineInfo
from tercet.frontend.inputs import nemotron_parse
from tercet.frontend.inputs.images.decoding import BYTES_PER_PIXEL, DECODING_MEMORY, Picture, Pixels, open_image
from tercet.frontend.inputs.tokenizer import first_line

SOURCE_BYTES_PER_PIXEL = 7  # an array and a Pillow image, which stay while a resized copy is made


class _OwnedArray(np.ndarray[Any, Any]):
    """transformers copies an image with `astype` before it resizes it, which for a large one takes 240 MB."""

    def astype(self, *args: Any, **options: Any) -> Any:
        options["copy"] = False
        return np.asarray(self).astype(*args, **options)


@dataclass(slots=True)
class Tiles:
    pixels: list[bytes]  # each `image_shape` in float32
    image_size: tuple[int, int]  # the upright picture's width and height
    rows: int = 0  # of a picture that was cut up; then its last tile is the whole of it, shrunk
    columns: int = 0

    def placeholder(self, tile: str) -> str:
        """What stands for the picture in an Idefics3 prompt, given what stands for one tile."""
        edge = "<fake_token_around_image>"
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(self.columns)) + "\n"
            for row in range(self.rows)
        ]
        grid = "".join(lines) + "\n" if lines else ""
        return f"{grid}{edge}<global-img>{tile}{edge}"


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

    def __call__(self, source: Any, allow_paths: bool) -> Tiles:
        with (
            open_image(source, self._info.max_image_pixels, allow_paths) as picture,
            DECODING_MEMORY.reserve(self._peak_bytes(picture)),
        ):
            return self._tiles(picture.decode())

    def _peak_bytes(self, picture: Picture) -> int:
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
        if self._processor is None:
            return Tiles([nemotron_parse.pixels(image, self.size).tobytes()], (width, height))
        options = self._info.mm_processor_kwargs | {"input_data_format": "channels_last", "do_convert_rgb": False}
        if not self._info.encoder:
            options["return_row_col_info"] = True
        try:
            result = self._processor([image.view(_OwnedArray)], **options)
        except (ValueError, TypeError, ArithmeticError) as error:
            raise InvalidRequestError(
                f"The image, {width:,} by {height:,}, cannot be resized: {first_line(error)}"
            ) from None
        tiles = np.asarray(result["pixel_values"], "<f4")
        pixels = [tile.tobytes() for tile in tiles.reshape(-1, *tiles.shape[-3:])]
        grid = () if self._info.encoder else (result["rows"][0][0], result["cols"][0][0])
        return Tiles(pixels, (width, height), *grid)
