"""Idefics3 and SmolVLM: a picture is cut into tiles of one size, and a square of a tile's patches becomes one token."""

from typing import Any

import torch
from torch import Tensor

from tercet.workers.layers import Builder
from tercet.workers.layers.patches import tiles
from tercet.workers.models.vision.vision_language import VisionLanguageModel


class Idefics3(VisionLanguageModel):
    def describe_images(self, build: Builder) -> dict[str, Any]:
        vision = self.config.vision_config
        self._side = vision.image_size // vision.patch_size
        shape = (vision.num_channels, vision.image_size, vision.image_size)
        return {"image_shape": shape, "image_tokens": (self._side // self.config.scale_factor) ** 2}

    def load_tower(self, build: Builder) -> None:
        self.tower = self.vision_model(build, "vision_model")
        width = self.config.vision_config.hidden_size * self.config.scale_factor**2
        projection = build.matrix("model.connector.modality_projection.proj", self.text.hidden_size, width)
        self._projection = build.pack(projection)

    def embed_image(self, pixels: Tensor) -> Tensor:
        side, merged = self._side, self.config.scale_factor
        every_patch = pixels.new_ones(1, side, side, dtype=torch.bool)
        patches = self.tower(pixels[None], every_patch).last_hidden_state
        return self.ops.linear(tiles(patches.view(side, side, -1), merged, merged), self._projection)
