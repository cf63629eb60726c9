"""T5, Flan-T5, mT5 and mt0: RMSNorm, unscaled scores, and a bias by relative position."""

import math

import msgspec
import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from tercet.core.config import Count
from tercet.workers.layers import Branch, Builder, Matrix, Norm, Stack
from tercet.workers.layers.linear import AdapterRoutes
from tercet.workers.models.base import Batch
from tercet.workers.models.decoder import Decoder
from tercet.workers.transfer import upload

# T5's residual stream outgrows float16. RMSNorm ignores a scale, so the stream is kept smaller by a power of two.
FLOAT16_STREAM_SCALE = 2.0**-6
MT5_DEFAULTS = {"vocab_size": 250112, "d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu"}


class T5Config(Struct):
    model_type: str
    vocab_size: Count = 32128
    d_model: Count = 512
    d_kv: Count = 64
    d_ff: Count = 2048
    num_layers: Count = 6
    num_decoder_layers: Count | None = None
    num_heads: Count = 8
    relative_attention_num_buckets: Count = 32
    relative_attention_max_distance: Count = 128
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: str = "relu"
    n_positions: Count = 512  # what it was trained on; nothing in the model depends on it
    scale_decoder_outputs: bool | None = None
    tie_word_embeddings: bool = True  # in an older config, this says the above


class T5(Decoder):
    def __init__(self, build: Builder) -> None:
        defaults = MT5_DEFAULTS if build.checkpoint.model_type == "mt5" else {}
        config = msgspec.convert(defaults | build.checkpoint.config, T5Config)
        super().__init__(build, config.d_model)
        self.scale = FLOAT16_STREAM_SCALE if build.ops.dtype == torch.float16 else 1.0

        tied = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")
        self.source_tokens, self.tokens, self.head = (
            build.table(name, config.vocab_size, config.d_model, tied) for name in tied[1:]
        )
        self.encoder = T5StackBuilder(build, config, "encoder", self.scale).stack(config.num_layers, 1.0)
        scaled = config.tie_word_embeddings if config.scale_decoder_outputs is None else config.scale_decoder_outputs
        self.stack = T5StackBuilder(build, config, "decoder", self.scale).stack(
            config.num_decoder_layers or config.num_layers,
            config.d_model**-0.5 if scaled and config.model_type == "t5" else 1.0,
        )
        length = build.config.max_model_len or config.n_positions
        self.spec = self.describe(
            config.vocab_size,
            length,
            encoder="text",
            max_encoder_len=max(length, config.n_positions),
            decoder_prompt=[build.checkpoint.decoder_start],
        )

    def embed(self, batch: Batch) -> Tensor:
        return self.tokens.embed(batch.token_ids, self.scale)

    def encode_text(self, sources: list[list[int]], adapters: AdapterRoutes | None = None) -> Tensor:
        ids = upload(np.concatenate(sources, dtype=np.int32), self.ops.device)
        return self.encoder.encode(self.source_tokens.embed(ids, self.scale), list(map(len, sources)), None, adapters)

    def encode_adapted(self, sources: list[list[int]], slots: Tensor, kv: Tensor, adapter_indexes: Tensor) -> None:
        adapters = self.adapter_routes(adapter_indexes)
        self.stack.write_cross(self.encode_text(sources, adapters), slots, kv, adapters)


class T5StackBuilder(Struct):
    """Builds the encoder or the decoder."""

    build: Builder
    config: T5Config
    name: str
    stream_scale: float

    def stack(self, count: int, output_scale: float) -> Stack:
        bias = self._relative_bias()
        layers = [self._layer(f"{self.name}.block.{index}.layer", bias) for index in range(count)]
        return self.build.stack(layers, self._norm(f"{self.name}.final_layer_norm", output_scale))

    def _layer(self, name: str, bias: Tensor) -> list[Branch]:
        build, config, causal = self.build, self.config, self.name == "decoder"
        parts = self._attention(f"{name}.0", "SelfAttention")
        branches: list[Branch] = [build.self_attention(*parts, config.d_kv, scale=1.0, causal=causal, bias=bias)]
        if causal:
            parts = self._attention(f"{name}.1", "EncDecAttention")
            branches.append(build.cross_attention(*parts, config.d_kv, scale=1.0))

        name, kind = f"{name}.{len(branches)}", config.feed_forward_proj
        inputs = ("wi_0", "wi_1") if kind.startswith("gated-") else ("wi",)
        feed_forward = build.feed_forward(
            self._norm(f"{name}.layer_norm"),
            [build.matrix(f"{name}.DenseReluDense.{part}", config.d_ff, config.d_model) for part in inputs],
            self._onto_stream(f"{name}.DenseReluDense.wo", config.d_ff),
            "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"),
        )
        return [*branches, feed_forward]

    def _attention(self, name: str, kind: str) -> tuple[Norm, list[Matrix], Matrix]:
        inner = self.config.num_heads * self.config.d_kv
        qkv = [self.build.matrix(f"{name}.{kind}.{part}", inner, self.config.d_model) for part in "qkv"]
        return self._norm(f"{name}.layer_norm"), qkv, self._onto_stream(f"{name}.{kind}.o", inner)

    def _onto_stream(self, name: str, columns: int) -> Matrix:
        return self.build.matrix(name, self.config.d_model, columns)._replace(scale=self.stream_scale)

    def _norm(self, name: str, scale: float = 1.0) -> Norm:
        eps = self.config.layer_norm_epsilon * self.stream_scale**2
        return self.build.rms_norm(name, self.config.d_model, eps, scale)

    def _relative_bias(self) -> Tensor:
        """[heads, 2 * reach + 1]."""
        config, name = self.config, f"{self.name}.block.0.layer.0.SelfAttention.relative_attention_bias"
        count, reach = config.relative_attention_num_buckets, config.relative_attention_max_distance
        table = self.build.matrix(name, count, config.num_heads).floats()
        buckets = relative_buckets(count, reach, causal=self.name == "decoder")
        return self.build.keep(table[buckets, self.build.parallel.share(config.num_heads)].T)


def relative_buckets(count: int, reach: int, *, causal: bool) -> Tensor:
    """[2 * reach + 1]. Near distances have a bucket each; far ones share them, logarithmically."""
    offsets = torch.arange(-reach, reach + 1)  # of the key from the query
    distances, ahead = offsets.abs(), offsets > 0
    if not causal:  # half of the buckets are for keys ahead, which a decoder never sees
        count //= 2
    near = count // 2
    far = near + (torch.log(distances.clamp(min=near) / near) / math.log(reach / near) * (count - near)).long()
    buckets = torch.where(distances < near, distances, far.clamp(max=count - 1))
    return buckets if causal else buckets + ahead * count
