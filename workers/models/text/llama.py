"""Llama, and the families that differ from it in a detail: Mistral, Ministral 3, Qwen2 and Qwen3.

The other text families derive from it, and override the methods that build what they do differently.
"""

from typing import Any, ClassVar

import msgspec
from msgspec import Struct
from torch import Tensor

from tercet.core.config import Count
from tercet.workers.layers import Branch, Builder, Matrix, Norm
from tercet.workers.layers.attention import SelfAttention
from tercet.workers.layers.modules import FeedForward, JointNorm
from tercet.workers.layers.rope import Rope
from tercet.workers.models.base import Batch
from tercet.workers.models.decoder import Decoder

QWEN = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768, "sliding_window": 4096}
MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
# Where transformers has put a text model's tensors. One that came from a multimodal checkpoint may keep those names.
PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.text_model.", "model.")
# Where a family's defaults in transformers are not Llama's.
DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": MISTRAL | {"sliding_window": 4096},
    "ministral3": MISTRAL | {"head_dim": 128, "rms_norm_eps": 1e-5},
    "qwen2": QWEN,
    "qwen3": QWEN | {"head_dim": 128},
}


class LlamaConfig(Struct, kw_only=True):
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

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    def window(self, layer: int) -> int | None:
        qwen = self.model_type.startswith("qwen")
        if self.model_type == "llama" or (qwen and not self.use_sliding_window):
            return None
        if self.layer_types and layer < len(self.layer_types):
            return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
        return None if qwen and layer < self.max_window_layers else self.sliding_window

    def is_full(self, layer: int, other: str, period: int) -> bool:
        """Whether a layer has full attention, and not the `other` kind. Without `layer_types`, one in `period` has."""
        if self.layer_types is None:
            return (layer + 1) % period == 0
        kind = self.layer_types[layer] if layer < len(self.layer_types) else None
        kind = {"attention": "full_attention", "mamba": "linear_attention"}.get(str(kind), kind)  # older names
        if kind not in ("full_attention", other):
            raise ValueError(f"The config's layer_types must give layer {layer} 'full_attention' or {other!r}.")
        return kind != other


class Llama(Decoder):
    config: LlamaConfig
    config_class: ClassVar[type[LlamaConfig]] = LlamaConfig
    defaults: ClassVar[dict[str, Any]] = {}  # for settings that `Rope` reads
    rotates_whole_heads = True  # whatever partial_rotary_factor says
    prefixes: ClassVar[tuple[str, ...]] = PREFIXES
    embedding_name = "embed_tokens"
    final_norm_name = "norm"
    norm_offset = 0.0  # what a norm's stored weights lack
    embedding_scale = 1.0

    def __init__(self, build: Builder, settings: dict[str, Any] | None = None) -> None:
        """`settings` are for a model that is part of a larger checkpoint. Without them, any towers are left out."""
        settings = settings or build.checkpoint.text_config
        settings = self.defaults | DEFAULTS.get(settings.get("model_type", ""), {}) | settings
        self.config = config = msgspec.convert(settings, self.config_class)
        super().__init__(build, config.hidden_size)
        self.prefix, parallel = next(filter(None, map(build.prefix, self.prefixes)), ""), build.parallel
        head = "language_model.lm_head" if self.prefix == "language_model.model." else "lm_head"
        max_model_len = self.set_positions(build, settings)

        embedding = f"{self.prefix}{self.embedding_name}"
        tied = (embedding, head) if config.tie_word_embeddings else ()
        final_norm = None
        if parallel.is_first_stage:
            self.tokens = build.table(embedding, config.vocab_size, config.hidden_size, tied)
        if parallel.is_last_stage and build.checkpoint.needs_logits:
            self.head = build.table(head, config.vocab_size, config.hidden_size, tied)
        if parallel.is_last_stage:
            final_norm = self.final_norm(build)
        indices = parallel.layers(config.num_hidden_layers)
        self.first_layer = indices.start
        layers = build.prefix(f"{self.prefix}blocks.") or f"{self.prefix}layers."  # transformers renames Kimi K2.5's
        self.stack = build.stack([self.layer(build, f"{layers}{i}", i) for i in indices], final_norm)
        self.spec = self.describe(config.vocab_size, max_model_len)

    def embed(self, batch: Batch) -> Tensor:
        return self.tokens.embed(batch.token_ids, self.embedding_scale)

    def set_positions(self, build: Builder, settings: dict[str, Any]) -> int:
        """Make the tables of rotary positions, and return the longest sequence."""
        self.rope = rope = Rope.of(settings, self.config.max_position_embeddings)
        length = build.max_model_len(rope.stretched(self.config.max_position_embeddings))
        if not build.config.max_model_len:
            length = self.default_length(length)
        rotated = int(self.config.head_size * (1 if self.rotates_whole_heads else rope.partial_rotary_factor))
        self.angles = rope.table(1 if build.dry_run else length, rotated, build.ops.device)
        if self.config.model_type == "ministral3":
            self.more_tables = [rope.query_scales(length, build.ops.device)]
        return length

    def default_length(self, longest: int) -> int:
        """The longest sequence where max_model_len is unset."""
        if self.rope.rope_type == "longrope":  # its short factors are the better ones
            return min(longest, self.rope.original_max_position_embeddings)
        return longest

    def final_norm(self, build: Builder) -> Norm | None:
        return self.norm(build, f"{self.prefix}{self.final_norm_name}")

    def layer(self, build: Builder, name: str, index: int) -> list[Branch]:
        return [
            self.attention(build, self.norm(build, f"{name}.input_layernorm"), name, index),
            self.feed_forward(build, self.norm(build, f"{name}.post_attention_layernorm"), name, index),
        ]

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        kind, name = self.config.model_type, f"{layer}.self_attn"
        bias = self.config.attention_bias and kind.startswith(("llama", "qwen3"))
        branch = self.self_attention(
            build, norm, name, bias=bias or kind == "qwen2", out_bias=bias, window=self.config.window(index)
        )
        branch.qk_norms = self.qk_norms(build, name) if kind.startswith("qwen3") else None
        branch.query_scales = 1 if kind == "ministral3" else None
        return branch

    def feed_forward(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        return self.mlp(build, norm, f"{layer}.mlp", self.config.intermediate_size)

    # The parts that those are made of.

    def norm(self, build: Builder, name: str, width: int | None = None) -> Norm:
        return build.rms_norm(name, width or self.hidden_size, self.config.rms_norm_eps, offset=self.norm_offset)

    def qk_norms(self, build: Builder, name: str, size: int | None = None) -> tuple[Norm, Norm]:
        q, k = (self.norm(build, f"{name}.{part}_norm", size or self.config.head_size) for part in "qk")
        return q, k

    def joint_qk_norms(self, build: Builder, name: str) -> tuple[Norm, Norm]:
        """Each is over all heads together."""
        config, size = self.config, self.config.head_size

        def joint(part: str, heads: int) -> Norm:
            weight = build.tensors.read(f"{name}.{part}_norm.weight", heads * size)
            own = build.keep(weight[build.parallel.share(heads, size)])
            return JointNorm(build.ops, own, None, config.rms_norm_eps, build.parallel)

        return joint("q", config.num_attention_heads), joint("k", config.kv_heads)

    def projection(self, build: Builder, name: str, heads: int, *, bias: bool = False) -> Matrix:
        return build.matrix(name, heads * self.config.head_size, self.hidden_size, bias=bias)

    def self_attention(
        self,
        build: Builder,
        norm: Norm | None,
        name: str,
        *,
        bias: bool,
        out_bias: bool,
        out: str = "o_proj",
        **more: Any,
    ) -> SelfAttention:
        config = self.config
        heads = {"q": config.num_attention_heads, "k": config.kv_heads, "v": config.kv_heads}
        qkv = [self.projection(build, f"{name}.{part}_proj", count, bias=bias) for part, count in heads.items()]
        output = build.matrix(f"{name}.{out}", self.hidden_size, len(qkv[0].weight), bias=out_bias)
        return build.self_attention(norm, qkv, output, config.head_size, **more)

    def mlp(
        self,
        build: Builder,
        norm: Norm | None,
        name: str,
        inner: int,
        parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> FeedForward:
        hidden, bias = self.hidden_size, self.config.mlp_bias
        into = [build.matrix(f"{name}.{part}", inner, hidden, bias=bias) for part in parts[:2]]
        down = build.matrix(f"{name}.{parts[2]}", hidden, inner, bias=bias)
        return build.feed_forward(norm, into, down, self.config.hidden_act)
