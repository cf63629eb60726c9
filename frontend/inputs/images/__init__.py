"""Pictures, as people give them, to the tiles of pixels that a model reads."""

from tercet.frontend.inputs.images.decoding import load_image
from tercet.frontend.inputs.images.processor import ImageProcessor, Tiles

__all__ = ["ImageProcessor", "Tiles", "load_image"]
