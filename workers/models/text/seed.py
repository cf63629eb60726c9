"""Seed-OSS: a Llama with biases in attention, which for its output layer are a setting of their own."""

from tercet.core.config import Count
from tercet.workers.layers import Branch, Builder, Norm
from tercet.workers.models.text.llama import Llama, LlamaConfig


class SeedOssConfig(LlamaConfig, kw_only=True):
    head_dim: Count | None = 128
    attention_bias: bool = True
    attention_out_bias: bool = False


class SeedOss(Llama):
    config: SeedOssConfig
    config_class = SeedOssConfig

    def attention(self, build: Builder, norm: Norm, layer: str, index: int) -> Branch:
        bias, out_bias = self.config.attention_bias, self.config.attention_out_bias
        return self.self_attention(build, norm, f"{layer}.self_attn", bias=bias, out_bias=out_bias)
