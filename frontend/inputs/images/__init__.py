"""Pictures, as people give them, to upright pixels."""

from tercet.frontend.inputs.images.decoding import load_image

__all__ = ["load_image"]
