"""BART, mBART, Marian, M2M100 (NLLB) and Pegasus. Their decoder is also that of TrOCR, Donut and Nemotron Parse.

Whisper has their layers.
"""

import math
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from tercet.core.config import Count
from tercet.workers.layers import Branch, Builder, Embedding, Matrix, Norm, Stack
from tercet.workers.layers.linear import AdapterRoutes
from tercet.workers.models.base import Batch
from tercet.workers.models.decoder import Decoder
from tercet.workers.transfer import upload

POSITION_OFFSET = 2  # rows of the position table that no position uses
PRE_NORM = ("mbart", "m2m_100", "pegasus", "whisper")  # these normalise before each branch, and the others after it
SINUSOIDAL = ("marian", "m2m_100", "pegasus")  # nor do these normalise their embeddings
DEFAULTS = {"m2m_100": {"activation_function": "relu", "scale_embedding": True}}


class BartConfig(Struct):
    model_type: str
    vocab_size: Count = 50265
    d_model: Count = 1024
    max_position_embeddings: Count = 1024
    encoder_layers: Count = 12
    encoder_attention_heads: Count = 16
    encoder_ffn_dim: Count = 4096
    decoder_layers: Count = 12
    decoder_attention_heads: Count = 16
    decoder_ffn_dim: Count = 4096
    activation_function: str = "gelu"
    scale_embedding: bool = False
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 1  # M2M100's positions begin after it
    share_encoder_decoder_embeddings: bool = True  # Marian's
    # Only TrOCR has these.
    cross_attention_hidden_size: Count | None = None
    use_learned_position_embeddings: bool = True
    layernorm_embedding: bool = True


class BartStack:
    """An encoder or a decoder, from its embeddings to its last norm."""

    def __init__(
        self,
        build: Builder,
        config: BartConfig,
        name: str,
        tokens: Embedding,
        role: Literal["encoder", "decoder"],
        *,
        has_positions: bool = True,
    ) -> None:
        self.tokens = tokens
        self.scale = math.sqrt(config.d_model) if config.scale_embedding else 1.0
        self.positions = build.positions(_position_table(build, config, name)) if has_positions else None
        self.norm = None
        if config.layernorm_embedding and config.model_type not in SINUSOIDAL:
            self.norm = build.layer_norm(f"{name}.layernorm_embedding", config.d_model)
        self.stack = layer_stack(build, config, name, role)

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        stream = self.tokens.embed(ids, self.scale)
        if self.positions:
            stream = self.positions.add_to(stream, positions)
        return self.norm(stream) if self.norm else stream


class BartDecoder(Decoder):
    """A subclass adds the encoder and the spec."""

    def __init__(
        self,
        build: Builder,
        config: BartConfig,
        name: str,
        head: str,
        *,
        also_tied: Sequence[str] = (),
        bias: Tensor | None = None,
        has_positions: bool = True,
    ) -> None:
        super().__init__(build, config.d_model)
        self.tied = (f"{name}.embed_tokens", head, *also_tied) if config.tie_word_embeddings else ()
        self.head = build.table(head, config.vocab_size, config.d_model, self.tied, bias)  # first, for the bias
        tokens = build.table(f"{name}.embed_tokens", config.vocab_size, config.d_model, self.tied)
        self.decoder = BartStack(build, config, name, tokens, "decoder", has_positions=has_positions)
        self.stack = self.decoder.stack

    def embed(self, batch: Batch) -> Tensor:
        return self.decoder.embed(batch.token_ids, batch.positions)


class Bart(BartDecoder):
    def __init__(self, build: Builder) -> None:
        config = msgspec.convert(DEFAULTS.get(build.checkpoint.model_type, {}) | build.checkpoint.config, BartConfig)
        if not config.share_encoder_decoder_embeddings:
            raise ValueError("A Marian model with separate vocabularies for its source and target is not supported.")
        prefix, bias = build.prefix("model."), None
        if "final_logits_bias" in build.tensors.names:
            bias = build.tensors.read("final_logits_bias", 1, config.vocab_size)[0]
        source = f"{prefix}encoder.embed_tokens"
        super().__init__(build, config, f"{prefix}decoder", "lm_head", also_tied=[f"{prefix}shared", source], bias=bias)
        tokens = build.table(source, config.vocab_size, config.d_model, self.tied)
        self.encoder = BartStack(build, config, f"{prefix}encoder", tokens, "encoder")
        self.spec = self.describe(
            config.vocab_size,
            build.max_model_len(config.max_position_embeddings),
            encoder="text",
            max_encoder_len=config.max_position_embeddings,
            decoder_prompt=[build.checkpoint.decoder_start],
        )

    def encode_text(self, sources: list[list[int]], adapters: AdapterRoutes | None = None) -> Tensor:
        lengths = list(map(len, sources))
        ids, positions = (
            upload(np.concatenate(parts, dtype=np.int32), self.ops.device)
            for parts in (sources, [np.arange(length) for length in lengths])
        )
        return self.encoder.stack.encode(self.encoder.embed(ids, positions), lengths, None, adapters)

    def encode_adapted(self, sources: list[list[int]], slots: Tensor, kv: Tensor, adapter_indexes: Tensor) -> None:
        adapters = self.adapter_routes(adapter_indexes)
        self.stack.write_cross(self.encode_text(sources, adapters), slots, kv, adapters)


def layer_stack(build: Builder, config: BartConfig, name: str, role: Literal["encoder", "decoder"]) -> Stack:
    count = getattr(config, f"{role}_layers")
    layers = [_layer(build, config, f"{name}.layers.{index}", role) for index in range(count)]
    final_norm = build.layer_norm(f"{name}.layer_norm", config.d_model) if config.model_type in PRE_NORM else None
    return build.stack(layers, final_norm, post_norm=final_norm is None)


def _position_table(build: Builder, config: BartConfig, name: str) -> Tensor:
    count, half, kind = config.max_position_embeddings, config.d_model // 2, config.model_type
    if config.use_learned_position_embeddings and kind not in SINUSOIDAL:
        offset = 0 if kind == "whisper" else POSITION_OFFSET
        return build.matrix(f"{name}.embed_positions", offset + count, config.d_model).floats()[offset:]
    if kind in ("marian", "pegasus"):
        if f"{name}.embed_positions.weight" in build.tensors.names:
            return build.matrix(f"{name}.embed_positions", count, config.d_model).floats()
        angles = torch.arange(count)[:, None] / 1e4 ** (torch.arange(half, dtype=torch.float64) / half)
    else:
        first = (config.pad_token_id or 0) + 1 if kind == "m2m_100" else POSITION_OFFSET
        angles = torch.arange(first, first + count)[:, None] * (torch.arange(half) * (math.log(1e4) / (1 - half))).exp()
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def _layer(build: Builder, config: BartConfig, name: str, role: str) -> list[Branch]:
    hidden, inner = config.d_model, getattr(config, f"{role}_ffn_dim")
    size = hidden // getattr(config, f"{role}_attention_heads")

    def attention(kind: str, source_width: int) -> tuple[Norm, list[Matrix], Matrix]:
        widths = {"q": hidden, "k": source_width, "v": source_width, "out": hidden}
        unbiased = "k" if config.model_type == "whisper" else None
        *qkv, out = (
            build.matrix(f"{name}.{kind}.{part}_proj", hidden, widths[part], bias=part != unbiased) for part in widths
        )
        return build.layer_norm(f"{name}.{kind}_layer_norm", hidden), qkv, out

    branches: list[Branch] = [build.self_attention(*attention("self_attn", hidden), size, causal=role == "decoder")]
    if role == "decoder":
        width = config.cross_attention_hidden_size or hidden
        branches.append(build.cross_attention(*attention("encoder_attn", width), size))
    feed_forward = build.feed_forward(
        build.layer_norm(f"{name}.final_layer_norm", hidden),
        [build.matrix(f"{name}.fc1", inner, hidden, bias=True)],
        build.matrix(f"{name}.fc2", hidden, inner, bias=True),
        config.activation_function,
    )
    return [*branches, feed_forward]
