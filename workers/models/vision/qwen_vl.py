"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: images of any size, whose tokens have rotary positions on three axes."""

from typing import Any, ClassVar

import torch
from msgspec.structs import replace
from torch import Tensor
from transformers import vision_utils

from tercet.workers.layers import Builder
from tercet.workers.models.base import Batch
from tercet.workers.models.vision.vision_language import VisionLanguageModel
from tercet.workers.transfer import upload

MAX_IMAGE_TOKENS = 16_384  # as these models' image processors are published


class QwenVL(VisionLanguageModel):
    default_sections: tuple[int, int, int]  # the pairs of a head that turn with time, height and width
    interleaved: bool  # the axes take turns, and do not lie in runs

    def describe_images(self, build: Builder) -> dict[str, Any]:
        vision, text = self.config.vision_config, self.config.text_config
        depth = len(getattr(vision, "deepstack_visual_indexes", ()))
        if depth > -(-text.num_hidden_layers // build.parallel.stages):
            raise ValueError(f"Images enter this model's first {depth} layers. Lower pipeline_parallel_size.")
        assert self.text.angles is not None
        sections = text.rope_parameters.get("mrope_section", self.default_sections)
        self._axes = self._axis_of_each_pair(sections, self.text.angles.shape[1] // 2).repeat(2).to(self.ops.device)
        cell = vision.patch_size * vision.spatial_merge_size
        shape = (vision.in_channels, cell, cell)
        return {"image_shape": shape, "image_tokens": 1, "max_image_tokens": MAX_IMAGE_TOKENS, "has_mrope": True}

    def load_tower(self, build: Builder) -> None:
        self.tower = self.vision_model(build, "visual")

    def embed_image(self, pixels: Tensor) -> Tensor:
        """What deepstack adds to later layers stands beside the embeddings."""
        vision, (channels, height, width) = self.config.vision_config, pixels.shape
        size, merged = vision.patch_size, vision.spatial_merge_size
        cells = pixels.view(channels, -1, merged, size, width // size // merged, merged, size)
        patches = cells.permute(1, 4, 2, 5, 0, 3, 6).reshape(-1, channels, 1, size, size)
        frames = patches.expand(-1, -1, vision.temporal_patch_size, -1, -1).flatten(1)  # an image is a still video
        grid = torch.tensor([[1, height // size, width // size]])
        output = self.tower(frames, grid_thw=grid, **self._indexes(grid))
        return torch.cat([output.pooler_output, *(getattr(output, "deepstack_features", None) or ())], dim=1)

    def forward(self, batch: Batch, kv: Tensor) -> Tensor:
        if batch.images is not None:
            assert batch.image_positions is not None and self.text.angles is not None
            places, states = batch.images
            embeddings, *deepstack = states.split(self.text.hidden_size, dim=1)
            angles = self.text.angles.gather(0, batch.image_positions.index_select(1, self._axes))
            batch = replace(batch, images=(places, embeddings), deepstack=deepstack, image_angles=angles)
        return self.text.forward(batch, kv)

    def _axis_of_each_pair(self, sections: list[int], pairs: int) -> Tensor:
        if self.interleaved:
            return torch.tensor([pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)])
        if sum(sections) != pairs:
            raise ValueError(f"The config's mrope_section is {sections}, but a head has {pairs} pairs to rotate.")
        return torch.arange(3).repeat_interleave(torch.tensor(sections))

    def _indexes(self, grid: Tensor) -> dict[str, Tensor]:
        """Worked out on the host and uploaded, as the tower would wait for the device to do so there."""
        vision, tower = self.config.vision_config, self.tower
        merged = vision.spatial_merge_size
        indexes, lengths = {"position_ids": vision_utils.get_vision_position_ids(grid, merged)}, {}
        if hasattr(tower, "window_size"):
            indexes["window_index"], lengths["cu_window_seqlens"] = vision_utils.get_vision_window_index(
                grid, merged, tower.window_size, vision.patch_size
            )
        if hasattr(tower, "pos_embed"):
            indexes["interp_indices"], indexes["interp_weights"] = (
                vision_utils.get_vision_interpolation_indices_and_weights(
                    grid, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merged
                )
            )
        return {name: upload(tensor.numpy(), self.ops.device) for name, tensor in indexes.items()} | lengths


class Qwen2_5VL(QwenVL):
    text_settings: ClassVar = {"model_type": "qwen2"}
    default_sections, interleaved = (16, 24, 24), False

    def load_tower(self, build: Builder) -> None:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel as Tower

        self.tower = self.vision_model(build, "visual", Tower._from_config)  # transformers 5.17's AutoModel lacks it


class Qwen3VL(QwenVL):
    text_settings: ClassVar = {"model_type": "qwen3"}
    default_sections, interleaved = (24, 20, 20), True


class Qwen3VLMoe(Qwen3VL):
    text_settings: ClassVar = {"model_type": "qwen3_moe", "norm_topk_prob": True}


class Qwen3_5VL(QwenVL):
    default_sections, interleaved = (11, 11, 10), True
