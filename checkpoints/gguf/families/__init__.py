"""The architectures that load. Each has a row here, and its config and its tensors in its family's file."""

from collections.abc import Callable
from typing import NamedTuple

from tercet.checkpoints.gguf import names
from tercet.checkpoints.gguf.families import deepseek, encoders, gemma, hybrids, llama, qwen, qwen4
from tercet.checkpoints.gguf.keys import Config, Keys
from tercet.checkpoints.gguf.names import Views


class Architecture(NamedTuple):
    config: Callable[[Keys], Config]
    layer: Callable[[Config], Views]  # the tensors that a layer may have
    outer: Callable[[Config], Views] = names.outer_views


ARCHITECTURES = {
    "bert": Architecture(encoders.bert_config, encoders.encoder_layer, encoders.encoder_outer),
    "deepseek2": Architecture(deepseek.deepseek_config, deepseek.deepseek_layer),
    "deepseek32": Architecture(deepseek.deepseek_v32_config, deepseek.indexed_layer),
    "gemma2": Architecture(gemma.gemma2_config, gemma.gemma_layer),
    "gemma3": Architecture(gemma.gemma3_config, gemma.gemma_layer),
    "gemma4": Architecture(gemma.gemma4_config, gemma.gemma4_layer),
    "glm-dsa": Architecture(deepseek.glm5_config, deepseek.indexed_layer),
    "glm4moe": Architecture(deepseek.glm4_moe_config, deepseek.glm4_moe_layer),
    "gpt-oss": Architecture(llama.gpt_oss_config, llama.gpt_oss_layer),
    "granite": Architecture(hybrids.granite_config, hybrids.granite_layer),
    "granitehybrid": Architecture(hybrids.granite_config, hybrids.granite_layer),
    "granitemoe": Architecture(hybrids.granite_moe_config, hybrids.granite_layer),
    "lfm2": Architecture(hybrids.lfm2_config, hybrids.lfm2_layer),
    "lfm2moe": Architecture(hybrids.lfm2_moe_config, hybrids.lfm2_moe_layer),
    "llama": Architecture(llama.llama_config, llama.llama_layer),
    "llama4": Architecture(llama.llama4_config, llama.llama4_layer),
    "minimax-m2": Architecture(llama.minimax_config, llama.minimax_layer),
    "mistral3": Architecture(llama.mistral3_config, llama.llama_layer),
    "mistral4": Architecture(deepseek.mistral4_config, deepseek.deepseek_layer),
    "nemotron_h": Architecture(hybrids.nemotron_config, hybrids.nemotron_layer, hybrids.nemotron_outer),
    "nemotron_h_moe": Architecture(hybrids.nemotron_config, hybrids.nemotron_layer, hybrids.nemotron_outer),
    "nomic-bert": Architecture(encoders.nomic_config, encoders.encoder_layer, encoders.encoder_outer),
    "olmo2": Architecture(llama.olmo_config, llama.olmo_layer),
    "phi3": Architecture(llama.phi3_config, llama.phi3_layer),
    "qwen2": Architecture(qwen.qwen2_config, qwen.qwen_layer),
    "qwen2vl": Architecture(qwen.qwen2_config, qwen.qwen_layer),
    "qwen3": Architecture(qwen.qwen3_config, qwen.qwen_layer),
    "qwen35": Architecture(qwen.qwen3_5_config, qwen.qwen3_5_layer),
    "qwen35moe": Architecture(qwen.qwen3_5_config, qwen.qwen3_5_layer),
    "qwen3moe": Architecture(qwen.qwen3_moe_config, qwen.qwen_layer),
    "qwen3next": Architecture(qwen.qwen3_5_config, qwen.qwen3_next_layer),
    "qwen3vl": Architecture(qwen.qwen3_config, qwen.qwen_layer),
    "qwen3vlmoe": Architecture(qwen.qwen3_moe_config, qwen.qwen_layer),
    "qwen4exp": Architecture(qwen4.qwen4_config, qwen4.qwen4_layer, qwen4.qwen4_outer),
    "seed_oss": Architecture(llama.seed_oss_config, llama.seed_oss_layer),
    "smollm3": Architecture(llama.smollm3_config, llama.llama_layer),
}
