"""LLaVA, and those built like it, Mistral 3 and Gemma 3: a vision tower, and a small projector into the text model."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tercet.workers.layers import Builder, Matrix
from tercet.workers.layers.builder import ACTIVATIONS
from tercet.workers.models.vision.vision_language import VisionLanguageModel, stored_prefix

TOWERS = {"clip_vision_model": 1, "siglip_vision_model": 0}  # of LLaVA, with the class tokens before the patches


class Llava(VisionLanguageModel):
    def describe_images(self, build: Builder) -> dict[str, Any]:
        vision = self.config.vision_config
        if vision.model_type not in TOWERS:
            raise ValueError(f"LLaVA is not supported with {vision.model_type!r}. It is with: {', '.join(TOWERS)}.")
        self._skipped = int(self.config.vision_feature_select_strategy == "default")
        tokens = (vision.image_size // vision.patch_size) ** 2 + TOWERS[vision.model_type] - self._skipped
        return {"image_shape": (vision.num_channels, vision.image_size, vision.image_size), "image_tokens": tokens}

    def load_tower(self, build: Builder) -> None:
        config, name, hidden = self.config, _projector(build), self.text.hidden_size
        if (activation := ACTIVATIONS.get(config.projector_hidden_act)) is None:
            raise ValueError(f"The projector's activation {config.projector_hidden_act!r} is not supported.")
        self._activation, layers = activation, config.vision_feature_layer
        self._feature_layers = [layers] if isinstance(layers, int) else layers
        self.tower = self.vision_model(build, "vision_tower")
        width, bias = config.vision_config.hidden_size * len(self._feature_layers), config.multimodal_projector_bias
        self._into = build.pack(build.matrix(f"{name}linear_1", hidden, width, bias=bias))
        self._out = build.pack(build.matrix(f"{name}linear_2", hidden, hidden, bias=bias))

    def embed_image(self, pixels: Tensor) -> Tensor:
        return self._project(self._features(pixels)[self._skipped :])

    def _features(self, pixels: Tensor) -> Tensor:
        states = self.tower(pixels[None], output_hidden_states=True).hidden_states
        return torch.cat([states[layer][0] for layer in self._feature_layers], dim=1)

    def _project(self, features: Tensor) -> Tensor:
        return self.ops.linear(self.ops.linear(features, self._into, self._activation), self._out)


class Mistral3(Llava):
    """Its tower, Pixtral's, takes images of any size. A square of patches becomes one token."""

    def describe_images(self, build: Builder) -> dict[str, Any]:
        vision = self.config.vision_config
        cell = vision.patch_size * self.config.spatial_merge_size
        most = math.ceil(vision.image_size / cell) ** 2
        return {"image_shape": (vision.num_channels, cell, cell), "image_tokens": 1, "max_image_tokens": most}

    def load_tower(self, build: Builder) -> None:
        super().load_tower(build)
        config, name, width = self.config, _projector(build), self.config.vision_config.hidden_size
        self._norm = build.rms_norm(f"{name}norm", width, config.text_config.rms_norm_eps)
        merger = build.matrix(f"{name}patch_merger.merging_layer", width, width * config.spatial_merge_size**2)
        self._merger = build.pack(merger)

    def embed_image(self, pixels: Tensor) -> Tensor:
        merged, features = self.config.spatial_merge_size, self._norm(self._features(pixels))
        columns = pixels.shape[2] // self.config.vision_config.patch_size // merged
        cells = features.view(-1, merged, columns, merged, features.shape[1]).permute(0, 2, 4, 1, 3)
        return self._project(self.ops.linear(cells.flatten(2).flatten(0, 1).contiguous(), self._merger))


class Gemma3VL(VisionLanguageModel):
    """An image's tokens attend to each other in both directions."""

    def describe_images(self, build: Builder) -> dict[str, Any]:
        vision = self.config.vision_config
        shape = (vision.num_channels, vision.image_size, vision.image_size)
        return {"image_shape": shape, "image_tokens": self.config.mm_tokens_per_image, "bidirectional_images": True}

    def load_tower(self, build: Builder) -> None:
        vision, name = self.config.vision_config, _projector(build)
        self.tower = self.vision_model(build, "vision_tower")
        self._norm = build.rms_norm(f"{name}mm_soft_emb_norm", vision.hidden_size, vision.layer_norm_eps, offset=1)
        projection = build.tensors.read(f"{name}mm_input_projection_weight", vision.hidden_size, self.text.hidden_size)
        self._projection = build.pack(Matrix(projection.T))

    def embed_image(self, pixels: Tensor) -> Tensor:
        patches = self.tower(pixels[None]).last_hidden_state[0]
        side = math.isqrt(len(patches))
        pooled = F.avg_pool2d(patches.T.reshape(-1, side, side), side // math.isqrt(self.spec.image_tokens))
        return self.ops.linear(self._norm(pooled.flatten(1).T.contiguous()), self._projection)


def _projector(build: Builder) -> str:
    return stored_prefix(build, "multi_modal_projector.", "model.multi_modal_projector.")
