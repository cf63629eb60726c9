"""Llama, and the families that differ from it in a detail: Mistral, Qwen2 and Qwen3."""

from typing import Any

import msgspec
from msgspec import Struct
from torch import Tensor

from tercet.core.config import Count
from tercet.workers.layers import Branch, Builder
from tercet.workers.layers.rope import Rope
from tercet.workers.models.base import Batch
from tercet.workers.models.decoder import Decoder

QWEN = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768, "sliding_window": 4096}
# Where a family's defaults in transformers are not Llama's.
DEFAULTS: dict[str, dict[str, int]] = {
    "mistral": {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": QWEN,
    "qwen3": QWEN | {"head_dim": 128},
}


class LlamaConfig(Struct):
    model_type: str = "llama"
    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Count = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    use_sliding_window: bool = False  # this and the next are Qwen's
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def window(self, layer: int) -> int | None:
        qwen = self.model_type in ("qwen2", "qwen3")
        if self.model_type == "llama" or (qwen and not self.use_sliding_window):
            return None
        if self.layer_types and layer < len(self.layer_types):
            return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
        return None if qwen and layer < self.max_window_layers else self.sliding_window


class Llama(Decoder):
    def __init__(self, build: Builder, settings: dict[str, Any] | None = None, prefix: str = "model.") -> None:
        """`settings` and `prefix` are for a Llama that is part of a larger checkpoint."""
        settings = settings or build.checkpoint.config
        config = msgspec.convert(DEFAULTS.get(settings.get("model_type", ""), {}) | settings, LlamaConfig)
        super().__init__(build, config.hidden_size)
        prefix, parallel = build.prefix(prefix), build.parallel

        rope = Rope.of(settings, config.max_position_embeddings)
        max_model_len = build.max_model_len(rope.stretched(config.max_position_embeddings))
        self.angles = rope.table(max_model_len, config.head_size, build.ops.device)

        tied = (f"{prefix}embed_tokens", "lm_head") if config.tie_word_embeddings else ()
        final_norm = None
        if parallel.is_first_stage:
            self.tokens = build.table(f"{prefix}embed_tokens", config.vocab_size, config.hidden_size, tied)
        if parallel.is_last_stage:
            self.head = build.table("lm_head", config.vocab_size, config.hidden_size, tied)
            final_norm = build.rms_norm(f"{prefix}norm", config.hidden_size, config.rms_norm_eps)
        layers = [
            [
                _attention(build, config, f"{prefix}layers.{index}", config.window(index)),
                _feed_forward(build, config, f"{prefix}layers.{index}"),
            ]
            for index in parallel.layers(config.num_hidden_layers)
        ]
        self.stack = build.stack(layers, final_norm)
        self.spec = self.describe(config.vocab_size, max_model_len)

    def embed(self, batch: Batch) -> Tensor:
        return self.tokens.embed(batch.token_ids)


def _attention(build: Builder, config: LlamaConfig, layer: str, window: int | None) -> Branch:
    hidden, size, eps, name = config.hidden_size, config.head_size, config.rms_norm_eps, f"{layer}.self_attn"
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads or config.num_attention_heads
    bias = config.attention_bias and config.model_type not in ("mistral", "qwen2")
    qkv = [
        build.matrix(f"{name}.{part}_proj", count * size, hidden, bias=bias or config.model_type == "qwen2")
        for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
    ]
    qk_norms = None
    if config.model_type == "qwen3":
        qk_norms = build.rms_norm(f"{name}.q_norm", size, eps), build.rms_norm(f"{name}.k_norm", size, eps)
    norm = build.rms_norm(f"{layer}.input_layernorm", hidden, eps)
    out = build.matrix(f"{name}.o_proj", hidden, heads * size, bias=bias)
    return build.self_attention(norm, qkv, out, size, window=window, qk_norms=qk_norms)


def _feed_forward(build: Builder, config: LlamaConfig, layer: str) -> Branch:
    hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
    return build.feed_forward(
        build.rms_norm(f"{layer}.post_attention_layernorm", hidden, config.rms_norm_eps),
        [build.matrix(f"{layer}.mlp.{part}_proj", inner, hidden, bias=bias) for part in ("gate", "up")],
        build.matrix(f"{layer}.mlp.down_proj", hidden, inner, bias=bias),
        config.hidden_act,
    )
