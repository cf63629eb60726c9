"""Pictures, as people give them, to the tiles of pixels that a model reads, and to their places in a prompt."""

from tercet.frontend.inputs.images.decoding import load_image
from tercet.frontend.inputs.images.placeholders import Placeholders
from tercet.frontend.inputs.images.processor import ImageProcessor, Tiles

__all__ = ["ImageProcessor", "Placeholders", "Tiles", "load_image"]
