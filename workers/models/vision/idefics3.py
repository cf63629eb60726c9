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
        self._positions = patch_positions(self._side).to(build.ops.device)
        width = self.config.vision_config.hidden_size * self.config.scale_factor**2
        projection = build.matrix("model.connector.modality_projection.proj", self.text.hidden_size, width)
        self._projection = build.pack(projection)

    def embed_image(self, pixels: Tensor) -> Tensor:
        """A tile is never padded, so this leaves out the tower's mask, for which transformers may wait for a GPU."""
        side, merged, embeddings = self._side, self.config.scale_factor, self.tower.embeddings
        patches = embeddings.patch_embedding(pixels[None]).flatten(2).mT
        patches = patches + embeddings.position_embedding(self._positions)
        patches = self.tower.post_layernorm(self.tower.encoder(patches).last_hidden_state)
        return self.ops.linear(tiles(patches.view(side, side, -1), merged, merged), self._projection)


def patch_positions(side: int) -> Tensor:
    """Each patch's row in the table of positions. For some sides, transformers' rounding gives two patches one row."""
    fractions = torch.arange(side) * (1 / torch.tensor(side))
    places = torch.bucketize(fractions, torch.arange(1 / side, 1, 1 / side), right=True)
    return (places[:, None] * side + places).flatten()
