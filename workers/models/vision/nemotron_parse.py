"""NVIDIA Nemotron Parse: a RADIO vision transformer, a neck that shortens its output, and mBART without positions."""

import msgspec
import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from tercet.core.config import Count
from tercet.workers.layers import Branch, Builder, Matrix
from tercet.workers.layers.patches import tile_matrix, tiles
from tercet.workers.models.seq2seq import bart

STANDARD_PROMPT = [2, 0, 50004, 50008, 50001]  # </s><s><predict_bbox><predict_classes><output_markdown>
# The config names a timm model, which implies the width, the layers and the heads.
VISION_SIZES = {"vit_huge_patch16_224": (1280, 32, 16), "vit_tiny_patch16_224": (192, 12, 3)}
EPS = 1e-6  # of the encoder and the neck
MERGED = 4  # patches of a row that the neck makes into one position


class Teacher(Struct):
    name: str
    use_summary: bool = True


class RadioArguments(Struct):
    model: str
    teachers: list[Teacher]
    cpe_max_size: Count = 2048
    register_multiple: Count = 8


class EncoderConfig(Struct):
    args: RadioArguments
    patch_size: Count = 16


class NemotronParseConfig(Struct):
    encoder: EncoderConfig
    image_size: tuple[Count, Count]  # height, width
    max_sequence_length: Count = 9000
    tie_word_embeddings: bool = False


class NemotronParse(bart.BartDecoder):
    def __init__(self, build: Builder) -> None:
        config = msgspec.convert(build.checkpoint.config, NemotronParseConfig)
        fixed = {"model_type": "mbart", "tie_word_embeddings": config.tie_word_embeddings}
        text = msgspec.convert(build.checkpoint.text_config | fixed, bart.BartConfig)
        super().__init__(build, text, "decoder", "lm_head", has_positions=False)
        self.radio = radio = _Radio(build, config)

        width, read = text.d_model, build.tensors.read
        kernel = read("encoder.conv1.weight", width, radio.width, 1)
        self.narrow = build.pack(Matrix(kernel[..., 0], read("encoder.conv1.bias", width)))
        self.merge = build.pack(Matrix(tile_matrix(read("encoder.conv2.weight", width, width, 1, MERGED))))
        self.summary = build.pack(
            build.matrix("encoder.sum_proj", width, len(radio.summarised) * radio.width, bias=True)
        )
        self.norms = [build.layer_norm(f"encoder.layer_norm{number}", width, EPS) for number in (1, 2, 3)]
        self.spec = self.describe(
            text.vocab_size,
            build.max_model_len(config.max_sequence_length),
            encoder="image",
            decoder_prompt=STANDARD_PROMPT,
            image_shape=(3, *config.image_size),
            image_tokens=radio.rows * (radio.columns // MERGED) + 1,
        )

    def encode_image(self, pixels: Tensor) -> Tensor:
        """`pixels` are normalised already, so the checkpoint's own conditioner is left out."""
        summary, features = self.radio(pixels)
        grid = self.norms[0](self.ops.linear(features, self.narrow)).view(self.radio.rows, self.radio.columns, -1)
        features = self.norms[1](self.ops.linear(tiles(grid, 1, MERGED), self.merge))
        return torch.cat([features, self.norms[2](self.ops.linear(summary, self.summary))])


class _Radio:
    def __init__(self, build: Builder, config: NemotronParseConfig) -> None:
        args, name, read = config.encoder.args, "encoder.model_encoder.radio_model.model", build.tensors.read
        if args.model not in VISION_SIZES:
            raise ValueError(f"Nemotron Parse is not supported with the vision model {args.model!r}.")
        width, depth, heads = VISION_SIZES[args.model]
        self.ops, self.width, self.patch = build.ops, width, config.encoder.patch_size
        self.rows, self.columns = (side // self.patch for side in config.image_size)
        self.summarised = [index for index, teacher in enumerate(args.teachers) if teacher.use_summary]

        # A class token for each teacher, and at least one register, up to a multiple.
        leading = (len(args.teachers) // args.register_multiple + 1) * args.register_multiple
        self.leading = build.keep(read(f"{name}.patch_generator.cls_token.token", leading, width), build.ops.dtype)
        embedder = build.matrix(f"{name}.patch_generator.embedder", width, 3 * self.patch**2).floats()
        self.patches = build.pack(Matrix(tile_matrix(embedder.unflatten(1, (3, self.patch, self.patch)))))
        side = args.cpe_max_size // self.patch
        grid = read(f"{name}.patch_generator.pos_embed", 1, side * side, width).mT.unflatten(2, (side, side))
        grid = F.interpolate(grid.float(), max(self.rows, self.columns), mode="bilinear")
        self.positions = build.keep(grid[0, :, : self.rows, : self.columns].flatten(1).T, build.ops.dtype)
        self.stack = build.stack([_layer(build, f"{name}.blocks.{i}", width, heads) for i in range(depth)], None)

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The summary, [1, summarised * width], and the features, [rows * columns, width]."""
        patches = tiles(pixels.permute(1, 2, 0).to(self.ops.dtype), self.patch, self.patch)
        stream = torch.cat([self.leading, self.ops.linear(patches, self.patches) + self.positions])
        states = self.stack.encode(stream, [len(stream)])
        return torch.cat([states[index] for index in self.summarised])[None], states[len(self.leading) :]


def _layer(build: Builder, name: str, width: int, heads: int) -> list[Branch]:
    attention = build.self_attention(
        build.layer_norm(f"{name}.norm1", width, EPS),
        build.matrix(f"{name}.attn.qkv", 3 * width, width, bias=True).chunks(3),
        build.matrix(f"{name}.attn.proj", width, width, bias=True),
        width // heads,
        causal=False,
    )
    feed_forward = build.feed_forward(
        build.layer_norm(f"{name}.norm2", width, EPS),
        [build.matrix(f"{name}.mlp.fc1", 4 * width, width, bias=True)],
        build.matrix(f"{name}.mlp.fc2", width, 4 * width, bias=True),
        "gelu",
    )
    return [attention, feed_forward]
