"""Mixtral: a Mistral with experts."""

from typing import ClassVar

from tercet.core.config import Count
from tercet.ops import Router
from tercet.workers.layers import Branch, Builder, Norm
from tercet.workers.layers.builder import activation_named
from tercet.workers.layers.experts import routed_experts, stored_experts
from tercet.workers.models.text.llama import MISTRAL, Llama, LlamaConfig


class MixtralConfig(LlamaConfig, kw_only=True):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2


class Mixtral(Llama):
    config: MixtralConfig
    config_class = MixtralConfig
    defaults: ClassVar = MISTRAL | {"rope_theta": 1e6, "rms_norm_eps": 1e-5}

    def feed_forward(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        config, count = self.config, self.config.num_local_experts
        name = f"{layer}.mlp" if f"{layer}.mlp.gate.weight" in build.tensors.names else f"{layer}.block_sparse_moe"
        shape = (count, config.intermediate_size, self.hidden_size)
        stored = stored_experts(build, name, shape, parts=("w1", "w3", "w2"))
        scores = build.matrix(f"{name}.gate", count, self.hidden_size)
        return routed_experts(
            build, norm, scores, self.router(build, name), stored, activation_named(config.hidden_act)
        )

    def router(self, build: Builder, name: str) -> Router:
        return Router(count=self.config.num_experts_per_tok)
