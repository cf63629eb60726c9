"""TrOCR, Donut and their like: any vision model of transformers, and a decoder of BART's kind."""

from typing import Any

import msgspec
import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel

from tercet.workers.layers import Builder
from tercet.workers.layers.transformers_modules import load_module, torch_threads
from tercet.workers.models.seq2seq import bart

HEADS = {"trocr": "decoder.output_projection", "bart": "decoder.lm_head", "mbart": "decoder.lm_head"}


class VisionEncoderDecoderConfig(msgspec.Struct):
    encoder: dict[str, Any]
    decoder: dict[str, Any]


class VisionEncoderDecoder(bart.BartDecoder):
    def __init__(self, build: Builder) -> None:
        config = msgspec.convert(build.checkpoint.config, VisionEncoderDecoderConfig)
        kind, tower = config.decoder.get("model_type"), config.encoder.get("model_type")
        if kind not in HEADS:
            raise ValueError(
                f"The decoder {kind!r} is not supported after a vision model. These are: {', '.join(HEADS)}."
            )
        if tower not in CONFIG_MAPPING:
            raise ValueError(f"The vision model {tower!r} is not one of transformers'.")
        defaults = {"max_position_embeddings": 512} if kind == "trocr" else {}
        text = msgspec.convert(defaults | config.decoder, bart.BartConfig)
        super().__init__(build, text, "decoder.model.decoder", HEADS[kind])

        vision = AutoConfig.for_model(**config.encoder)
        size = vision.image_size
        shape = (vision.num_channels, *((size, size) if isinstance(size, int) else size))
        with torch.device("meta"):
            skeleton = AutoModel.from_config(vision).eval()
            _, tokens, width = skeleton(torch.empty(1, *shape, dtype=skeleton.dtype)).last_hidden_state.shape
        self.tower = load_module(build, skeleton, "encoder.")
        self.projection = None
        if width != text.d_model and text.cross_attention_hidden_size is None:
            self.projection = build.pack(build.matrix("enc_to_dec_proj", text.d_model, width, bias=True))
        self.spec = self.describe(
            text.vocab_size,
            build.max_model_len(text.max_position_embeddings),
            encoder="image",
            decoder_prompt=[build.checkpoint.decoder_start],
            prompts_need_start="donut" not in vision.model_type,  # Donut's prompt begins with its task's token
            image_shape=shape,
            image_tokens=tokens,
        )

    def encode_image(self, pixels: Tensor) -> Tensor:
        with torch_threads(self.ops):
            states: Tensor = self.tower(pixels[None].to(self.ops.dtype)).last_hidden_state[0].contiguous()
        return self.ops.linear(states, self.projection) if self.projection else states
