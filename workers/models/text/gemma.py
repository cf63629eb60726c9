"""Gemma 2 and 3: a norm on both sides of each branch, windows in most layers, and soft caps."""

from typing import Any, ClassVar

from torch import Tensor

from tercet.core.config import Count
from tercet.workers.layers import Branch, Builder, Norm
from tercet.workers.layers.rope import Rope
from tercet.workers.models.text.llama import Llama, LlamaConfig


class GemmaConfig(LlamaConfig, kw_only=True):
    """Gemma 3's own files leave out every size that equals its default."""

    vocab_size: Count = 262208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: float = 256
    sliding_window: int | None = 4096
    sliding_window_pattern: Count = 6
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | str | None = None

    def __post_init__(self) -> None:
        self.hidden_act = self.hidden_activation
        if self.use_bidirectional_attention in (True, "all"):
            raise ValueError("use_bidirectional_attention makes an encoder, which is not supported")

    def is_local(self, layer: int) -> bool:
        return not self.is_full(layer, "sliding_attention", self.sliding_window_pattern)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.is_local(layer) else None


class Gemma2(Llama):
    config: GemmaConfig
    config_class = GemmaConfig
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "sliding_window_pattern": 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    norm_offset = 1.0

    def __init__(self, build: Builder, settings: dict[str, Any] | None = None) -> None:
        super().__init__(build, settings)
        self.embedding_scale = self.hidden_size**0.5

    def logits(self, states: Tensor) -> Tensor:
        logits, cap, ops = super().logits(states), self.config.final_logit_softcapping, self.ops
        return ops.multiply(ops.activate(ops.multiply(logits, 1 / cap), "tanh"), cap) if cap else logits

    def layer(self, build: Builder, name: str, index: int) -> list[Branch]:
        attention = self.attention(build, self.norm(build, f"{name}.input_layernorm"), name, index)
        attention.out_norm = self.norm(build, f"{name}.post_attention_layernorm")
        feed_forward = self.feed_forward(build, self.norm(build, f"{name}.pre_feedforward_layernorm"), name, index)
        feed_forward.out_norm = self.norm(build, f"{name}.post_feedforward_layernorm")
        return [attention, feed_forward]

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, name, bias = self.config, f"{layer}.self_attn", self.config.attention_bias
        more = {"scale": config.query_pre_attn_scalar**-0.5, "window": config.window(index)}
        return self.self_attention(
            build, norm, name, bias=bias, out_bias=bias, **more | self.extras(build, name, index)
        )

    def extras(self, build: Builder, name: str, index: int) -> dict[str, Any]:
        """The fields of `SelfAttention` in which the generations differ."""
        return {"cap": self.config.attn_logit_softcapping}


class Gemma3(Gemma2):
    """The layers with a window have rotary positions of their own, in the second table."""

    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 131072}

    def set_positions(self, build: Builder, settings: dict[str, Any]) -> int:
        by_kind, context = settings.get("rope_parameters") or {}, self.config.max_position_embeddings
        older = {"rope_theta": settings.get("rope_theta", 1e6), "rope_scaling": settings.get("rope_scaling")}
        local = {"rope_theta": settings.get("rope_local_base_freq")}
        kinds = {"full_attention": older, "sliding_attention": local}
        ropes = [Rope.of(given | {"rope_parameters": by_kind.get(kind)}, context) for kind, given in kinds.items()]
        length = build.max_model_len(context)
        self.angles, *self.more_tables = (
            rope.table(1 if build.dry_run else length, size, build.ops.device)
            for rope, size in zip(ropes, self.head_sizes(), strict=True)
        )
        return length

    def head_sizes(self) -> tuple[int, int]:
        """Of the layers without a window, and with one."""
        return self.config.head_size, self.config.head_size

    def extras(self, build: Builder, name: str, index: int) -> dict[str, Any]:
        return {"qk_norms": self.qk_norms(build, name), "angles": int(self.config.is_local(index))}
