"""MiniMax M2: Mixtral's layers, with a sigmoid router and norms over all queries and all keys."""

from typing import Any, ClassVar, Literal

from tercet.core.config import Count
from tercet.ops import Router
from tercet.workers.layers import Branch, Builder, Norm
from tercet.workers.models.text.mixtral import Mixtral, MixtralConfig


class MiniMaxM2Config(MixtralConfig, kw_only=True):
    head_dim: Count | None = 128
    num_local_experts: Count = 256
    num_experts_per_tok: Count = 8
    rotary_dim: Count | None = None  # in place of partial_rotary_factor
    # MiniMax's own code reads this, and transformers' takes it for granted.
    scoring_func: Literal["sigmoid"] = "sigmoid"


class MiniMaxM2(Mixtral):
    config: MiniMaxM2Config
    config_class = MiniMaxM2Config
    defaults: ClassVar = {"rope_theta": 5e6, "num_key_value_heads": 8, "max_position_embeddings": 196608}
    rotates_whole_heads = False

    def set_positions(self, build: Builder, settings: dict[str, Any]) -> int:
        if self.config.rotary_dim:
            settings = {"partial_rotary_factor": self.config.rotary_dim / self.config.head_size} | settings
        return super().set_positions(build, settings)

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        name = f"{layer}.self_attn"
        norms = self.joint_qk_norms(build, name)
        return self.self_attention(build, norm, name, bias=False, out_bias=False, qk_norms=norms)

    def router(self, build: Builder, name: str) -> Router:
        bias = build.tensors.read(f"{name}.e_score_correction_bias", self.config.num_local_experts)
        return Router(count=self.config.num_experts_per_tok, sigmoid=True, bias=build.keep(bias))
