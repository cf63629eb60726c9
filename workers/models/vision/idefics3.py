"""Idefics3 and SmolVLM: a Llama whose prompt holds the embeddings of image tiles, from a SigLIP tower."""

import msgspec
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from tercet.core.config import Count
from tercet.workers.layers import Branch, Builder, Matrix
from tercet.workers.layers.patches import tile_matrix, tiles
from tercet.workers.models.text.llama import Llama

TEXT_MODELS = ("llama", "mistral", "qwen2", "qwen3")


class VisionConfig(Struct):
    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    image_size: Count = 224
    patch_size: Count = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6


class Idefics3Config(Struct):
    vision_config: VisionConfig
    image_token_id: int = 128257
    scale_factor: Count = 2  # a square of this many patches a side becomes one token
    tie_word_embeddings: bool = False


class Idefics3(Llama):
    def __init__(self, build: Builder) -> None:
        config = msgspec.convert(build.checkpoint.config, Idefics3Config)
        text = build.checkpoint.text_config | {"tie_word_embeddings": config.tie_word_embeddings}
        if text.get("model_type", "llama") not in TEXT_MODELS:
            raise ValueError(f"Idefics3 is not supported with the text model {text['model_type']!r}.")
        super().__init__(build, text, "model.text_model.")
        vision = config.vision_config
        self.tower = _Tower(build, config, self.hidden_size) if build.parallel.is_first_stage else None
        self.spec = replace(
            self.spec,
            image_shape=(3, vision.image_size, vision.image_size),
            image_tokens=(vision.image_size // vision.patch_size // config.scale_factor) ** 2,
            image_token_id=config.image_token_id,
        )

    def encode_image(self, pixels: Tensor) -> Tensor:
        """Later stages embed nothing, so for them an embedding has no width."""
        return self.tower(pixels) if self.tower else pixels.new_empty(self.spec.image_tokens, 0)


class _Tower:
    def __init__(self, build: Builder, config: Idefics3Config, text_width: int) -> None:
        vision, name, read = config.vision_config, "model.vision_model", build.tensors.read
        hidden, side = vision.hidden_size, vision.image_size // vision.patch_size
        self.ops, self.patch, self.side, self.merged = build.ops, vision.patch_size, side, config.scale_factor

        kernel = read(f"{name}.embeddings.patch_embedding.weight", hidden, 3, self.patch, self.patch)
        self.patches = build.pack(Matrix(tile_matrix(kernel), read(f"{name}.embeddings.patch_embedding.bias", hidden)))
        # transformers finds a patch's place by comparing fractions, and their rounding moves some by one.
        places = torch.bucketize(torch.arange(side) * (1 / side), torch.arange(1 / side, 1, 1 / side), right=True)
        table = build.matrix(f"{name}.embeddings.position_embedding", side * side, hidden).floats()
        self.positions = build.keep(table[(places[:, None] * side + places).flatten()], build.ops.dtype)
        layers = [_layer(build, vision, f"{name}.encoder.layers.{index}") for index in range(vision.num_hidden_layers)]
        self.stack = build.stack(layers, build.layer_norm(f"{name}.post_layernorm", hidden, vision.layer_norm_eps))
        projection = build.matrix("model.connector.modality_projection.proj", text_width, hidden * self.merged**2)
        self.projection = build.pack(projection)

    def __call__(self, pixels: Tensor) -> Tensor:
        patches = tiles(pixels.permute(1, 2, 0).to(self.ops.dtype), self.patch, self.patch)
        states = self.stack.encode(self.ops.linear(patches, self.patches) + self.positions, [len(patches)])
        return self.ops.linear(tiles(states.view(self.side, self.side, -1), self.merged, self.merged), self.projection)


def _layer(build: Builder, config: VisionConfig, name: str) -> list[Branch]:
    hidden, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
    *qkv, out = (build.matrix(f"{name}.self_attn.{part}_proj", hidden, hidden, bias=True) for part in [*"qkv", "out"])
    attention = build.self_attention(
        build.layer_norm(f"{name}.layer_norm1", hidden, eps),
        qkv,
        out,
        hidden // config.num_attention_heads,
        causal=False,
    )
    feed_forward = build.feed_forward(
        build.layer_norm(f"{name}.layer_norm2", hidden, eps),
        [build.matrix(f"{name}.mlp.fc1", inner, hidden, bias=True)],
        build.matrix(f"{name}.mlp.fc2", hidden, inner, bias=True),
        config.hidden_act,
    )
    return [attention, feed_forward]
