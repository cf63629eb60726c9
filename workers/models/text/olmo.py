"""OLMo 2 and 3: a norm after each branch and none before it, and norms over all queries and all keys."""

from typing import Any, ClassVar

from tercet.workers.layers import Branch, Builder
from tercet.workers.layers.rope import Rope
from tercet.workers.models.text.llama import Llama


class Olmo2(Llama):
    defaults: ClassVar[dict[str, Any]] = {"rms_norm_eps": 1e-5}

    def layer(self, build: Builder, name: str, index: int) -> list[Branch]:
        mixer, bias = f"{name}.self_attn", self.config.attention_bias
        norms = self.joint_qk_norms(build, mixer)
        attention = self.self_attention(
            build, None, mixer, bias=bias, out_bias=bias, qk_norms=norms, **self.extras(index)
        )
        attention.out_norm = self.norm(build, f"{name}.post_attention_layernorm")
        feed_forward = self.mlp(build, None, f"{name}.mlp", self.config.intermediate_size)
        feed_forward.out_norm = self.norm(build, f"{name}.post_feedforward_layernorm")
        return [attention, feed_forward]

    def extras(self, index: int) -> dict[str, Any]:
        """The fields of `SelfAttention` in which the generations differ."""
        return {}


class Olmo3(Olmo2):
    """Three layers in four have a window. Their rotary positions, in the second table, are not stretched."""

    defaults: ClassVar[dict[str, Any]] = Olmo2.defaults | {"rope_theta": 500_000.0, "sliding_window": 4096}

    def set_positions(self, build: Builder, settings: dict[str, Any]) -> int:
        given = settings.get("rope_parameters") or {}
        length = super().set_positions(build, settings | {"rope_parameters": given.get("full_attention", given)})
        local = {"rope_theta": self.rope.rope_theta, "rope_parameters": given.get("sliding_attention")}
        rope = Rope.of(local, self.config.max_position_embeddings)
        self.more_tables = [rope.table(1 if build.dry_run else length, self.config.head_size, build.ops.device)]
        return length

    def extras(self, index: int) -> dict[str, Any]:
        if self.config.is_full(index, "sliding_attention", 4):
            return {}
        return {"window": self.config.sliding_window, "angles": 1}
