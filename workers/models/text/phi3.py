"""Phi-3, Phi-3.5 and Phi-4: a Llama whose projections are stored fused."""

from typing import Any, ClassVar

from tercet.workers.layers import Branch, Builder, Norm
from tercet.workers.models.text.llama import Llama


class Phi3(Llama):
    defaults: ClassVar = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    }
    rotates_whole_heads = False

    def set_positions(self, build: Builder, settings: dict[str, Any]) -> int:
        if (scaling := settings.get("rope_scaling") or {}).get("type") in ("su", "yarn"):  # longrope's first names
            settings = settings | {"rope_scaling": scaling | {"rope_type": "longrope"}}
        return super().set_positions(build, settings)

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, size = self.config, self.config.head_size
        queries, keys = config.num_attention_heads * size, config.kv_heads * size
        qkv = build.matrix(f"{layer}.self_attn.qkv_proj", queries + 2 * keys, self.hidden_size)
        out = build.matrix(f"{layer}.self_attn.o_proj", self.hidden_size, queries)
        return build.self_attention(norm, qkv.split(queries, keys, keys), out, size, window=config.sliding_window)

    def feed_forward(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        inner = self.config.intermediate_size
        into = build.matrix(f"{layer}.mlp.gate_up_proj", 2 * inner, self.hidden_size)
        down = build.matrix(f"{layer}.mlp.down_proj", self.hidden_size, inner)
        return build.feed_forward(norm, into.chunks(2), down, self.config.hidden_act)
