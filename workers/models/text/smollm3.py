"""SmolLM3: a Llama in which some layers have no rotary positions."""

from typing import ClassVar

from tercet.core.config import Count
from tercet.workers.layers import Branch, Builder, Norm
from tercet.workers.models.text.llama import Llama, LlamaConfig


class SomeRopeConfig(LlamaConfig, kw_only=True):
    no_rope_layers: list[int] | None = None  # despite its name, 1 for a layer that has them
    no_rope_layer_interval: Count = 4

    def __post_init__(self) -> None:
        if self.no_rope_layers and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError(f"no_rope_layers needs an entry for each of {self.num_hidden_layers} layers")

    def has_rope(self, layer: int) -> bool:
        if self.no_rope_layers:
            return bool(self.no_rope_layers[layer])
        return (layer + 1) % self.no_rope_layer_interval != 0


class SmolLM3Config(SomeRopeConfig, kw_only=True):
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    tie_word_embeddings: bool = True

    def window(self, layer: int) -> int | None:
        if self.layer_types is None:
            is_local = self.use_sliding_window and not self.has_rope(layer)
        else:
            is_local = not self.is_full(layer, "sliding_attention", 1)
        return self.sliding_window if is_local else None


class SmolLM3(Llama):
    config: SmolLM3Config
    config_class = SmolLM3Config
    defaults: ClassVar = {"rope_theta": 2e6}

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, bias = self.config, self.config.attention_bias
        name, window = f"{layer}.self_attn", config.window(index)
        angles = 0 if config.has_rope(index) else None
        return self.self_attention(build, norm, name, bias=bias, out_bias=bias, window=window, angles=angles)
