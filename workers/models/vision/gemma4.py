"""Gemma 4's pictures, of any shape. The 12B size has no tower: each cell of pixels is projected straight to a token."""

from typing import Any

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor

from tercet.workers.layers import Builder, Norm
from tercet.workers.layers.patches import tiles
from tercet.workers.models.base import Batch
from tercet.workers.models.vision.vision_language import VisionLanguageModel, stored_prefix

MAX_IMAGE_TOKENS = 1120  # the highest max_soft_tokens that the image processor takes


class Gemma4VL(VisionLanguageModel):
    """In the larger sizes an image's tokens attend to each other in both directions, in the layers with a window."""

    def describe_images(self, build: Builder) -> dict[str, Any]:
        vision = self.config.vision_config
        cell = vision.patch_size * vision.pooling_kernel_size
        return {
            "image_shape": (3, cell, cell),
            "image_tokens": 1,
            "max_image_tokens": min(MAX_IMAGE_TOKENS, self._longest_side()),
            "bidirectional_images": self.config.text_config.use_bidirectional_attention == "vision",
        }

    def load_tower(self, build: Builder) -> None:
        self.tower = self.vision_model(build, "vision_tower")
        self._load_projection(build, self.config.vision_config.hidden_size)

    def embed_image(self, pixels: Tensor) -> Tensor:
        """An image is never padded, so this leaves out the tower's masks, for which it would wait for a GPU."""
        vision, tower = self.config.vision_config, self.tower
        rows, columns = (side // vision.patch_size for side in pixels.shape[1:])
        places = _places(rows, columns, pixels.device)[None]
        padding = torch.zeros(1, rows * columns, dtype=torch.bool, device=pixels.device)
        states = tower.patch_embedder(_patches(pixels, vision.patch_size)[None], places, padding)
        states = tower.encoder(states, None, places).last_hidden_state[0].float()  # its values may overflow float16
        pooled = F.avg_pool2d(states.T.reshape(-1, rows, columns), vision.pooling_kernel_size).flatten(1).T
        pooled = pooled * vision.hidden_size**0.5
        if vision.standardize:
            pooled = (pooled - tower.std_bias.float()) * tower.std_scale.float()
        return self._project(pooled)

    def forward(self, batch: Batch, kv: Tensor) -> Tensor:
        if batch.images is not None:
            # The embeddings that each layer has of its own are those of the padding token.
            token_ids = batch.token_ids.index_fill(0, batch.images[0], self.config.text_config.pad_token_id or 0)
            layer_kv = list(batch.layer_kv)
            for attention in self.text.stack.caching:
                if not attention.window:
                    own = layer_kv[attention.layer]
                    layer_kv[attention.layer] = own._replace(layout=replace(own.layout, key_ends=None))
            batch = replace(batch, token_ids=token_ids, layer_kv=layer_kv)
        return self.text.forward(batch, kv)

    def _longest_side(self) -> int:
        """In tokens, for which there are positions."""
        vision = self.config.vision_config
        return int(vision.position_embedding_size // vision.pooling_kernel_size)

    def _load_projection(self, build: Builder, width: int) -> None:
        name = stored_prefix(build, "model.embed_vision.multimodal_embedder.", "model.embed_vision.", "embed_vision.")
        self._projection = build.pack(build.matrix(f"{name}embedding_projection", self.text.hidden_size, width))

    def _project(self, states: Tensor) -> Tensor:
        normed = F.rms_norm(states.float(), states.shape[1:], eps=self.config.vision_config.rms_norm_eps)
        return self.ops.linear(normed.to(self.ops.dtype).contiguous(), self._projection)


class Gemma4UnifiedVL(Gemma4VL):
    def load_tower(self, build: Builder) -> None:
        vision = self.config.vision_config
        name = stored_prefix(build, "model.vision_embedder.", "vision_embedder.", "model.embed_vision.")
        values, width = 3 * vision.model_patch_size**2, vision.mm_embed_dim
        self._pixel_norm: Norm = build.layer_norm(f"{name}patch_ln1", values)
        self._dense = build.pack(build.matrix(f"{name}patch_dense", width, values, bias=True))
        self._patch_norm, self._last_norm = (build.layer_norm(name + it, width) for it in ("patch_ln2", "pos_norm"))
        table = build.tensors.read(f"{name}pos_embedding", vision.mm_posemb_size, 2, width)
        self._positions = build.keep(table, self.ops.dtype)  # by place, and then for columns and for rows
        self._load_projection(build, width)

    def embed_image(self, pixels: Tensor) -> Tensor:
        cell = self.config.vision_config.model_patch_size
        rows, columns = (side // cell for side in pixels.shape[1:])
        states = self._patch_norm(self.ops.linear(self._pixel_norm(_patches(pixels, cell)), self._dense))
        positions = self._positions[None, :columns, 0] + self._positions[:rows, None, 1]
        return self._project(self._last_norm(states + positions.flatten(0, 1)))

    def _longest_side(self) -> int:
        return int(self.config.vision_config.mm_posemb_size)


def _patches(pixels: Tensor, size: int) -> Tensor:
    """[channels, height, width] -> [patches, size * size * channels], row by row."""
    return tiles(pixels.permute(1, 2, 0), size, size)


def _places(rows: int, columns: int, device: torch.device) -> Tensor:
    """[patches, 2]: each one's column and row."""
    index = torch.arange(rows * columns, device=device)
    return torch.stack([index % columns, index // columns], dim=1)
