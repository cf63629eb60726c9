"""Makes the files in families/ from tiny random models with llama.cpp's converter, and records transformers' logits.

python -m tests.gguf_files.make_families PATH/TO/llama.cpp [FAMILY...]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import LATENT, tiny_checkpoint
from tests.gguf_files import FAMILIES

PROMPT = [*range(10, 370, 9)]  # longer than the windows
SMALL = {"hidden_size": 32, "intermediate_size": 32, "tie_word_embeddings": True}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
HEADS = {"head_dim": 16}
GROUPED = EXPERTS | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5}
DELTA_NET = HEADS | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SHARED_EXPERT = DELTA_NET | EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 32}
GEMMA = HEADS | {"query_pre_attn_scalar": 16}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.1, 1.5], "long_factor": [2.0, 9.0]}
LINEAR = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0}}
SHARPENED = YARN | {"factor": 32.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.1}
SHARPENED |= {"mscale": 1.0, "mscale_all_dim": 1.0}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.7, "logits_scaling": 1.5}
NEMOTRON = HEADS | {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "moe_shared_expert_intermediate_size": 64}
NEMOTRON |= {"mamba_num_heads": 2, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 16}
SETTINGS = {
    "deepseek_v3": GROUPED | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "deepseek_v32": GROUPED | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "gemma2": GEMMA,
    "gemma3": GEMMA | {"num_hidden_layers": 6, "layer_types": None, "rope_parameters": LINEAR},
    "gemma4": {},
    "gemma4_moe": {"moe_intermediate_size": 32, "num_experts": 4},
    "glm4_moe": GROUPED | HEADS,
    "glm5": GROUPED | {"num_hidden_layers": 3, "index_topk_pattern": "FFS"},
    "gpt_oss_mxfp4": HEADS | {"num_local_experts": 6},
    "granite": {"mamba_n_heads": 2, "num_local_experts": 3, "shared_intermediate_size": 32},
    "lfm2": {"block_ff_dim": 48},
    "mixtral": {"tie_word_embeddings": False},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64},
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": SHARED_EXPERT,
    "qwen3_moe": EXPERTS | HEADS | {"num_experts": 3},
    "qwen3_next": SHARED_EXPERT,
    "qwen4_exp": SHARED_EXPERT | {"ple_layer_ids": [1], "indexer_n_heads": 12},
    # These are named by their model types.
    "granitemoe": GRANITE | {"num_local_experts": 3},
    "lfm2_moe": EXPERTS | {"num_experts": 3, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    "llama4_text": {"head_dim": 8, "intermediate_size_mlp": 64, "num_local_experts": 2, "interleave_moe_layer_step": 2},
    "minimax_m2": HEADS | {"num_local_experts": 3, "num_experts_per_tok": 2, "rotary_dim": 8},
    "mistral4": EXPERTS | LATENT | {"n_routed_experts": 3, "num_key_value_heads": 4, "rope_parameters": SHARPENED},
    "nemotron_h": EXPERTS | NEMOTRON | {"n_routed_experts": 3, "moe_latent_size": 32, "tie_word_embeddings": False},
    "olmo3": {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"], "rope_scaling": YARN},
    "seed_oss": HEADS,
    "smollm3": {"num_hidden_layers": 4},
}


@torch.no_grad()
def make(family, folder):
    """The file has no vocabulary."""
    import gguf
    from conversion import get_model_class

    from tercet.testing import Reference

    # transformers has this class, but lists it only among the models for images.
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING._extra_content
    classes[transformers.Mistral4Config] = transformers.Mistral4ForCausalLM
    shutil.copytree(tiny_checkpoint(family, **SMALL | SETTINGS[family]), folder)
    round_weights(folder)
    config = json.loads((folder / "config.json").read_text())
    if family == "granite":  # the converter knows only the names that IBM's own configs use
        config["layer_types"] = ["mamba", "attention"]
    if family == "qwen4_exp":  # likewise
        config["layer_types"] = SETTINGS[family]["layer_types"]
    if family == "mistral4":
        converter = get_model_class("Mistral3ForConditionalGeneration").Mistral4Model
    else:
        converter = get_model_class(config["architectures"][0])
    converter.set_vocab, converter.no_mtp = lambda self: self.gguf_writer.add_tokenizer_model("none"), True
    converter(folder, gguf.LlamaFileType.MOSTLY_BF16, FAMILIES / f"{family}.gguf", hparams=config).write()
    return Reference(str(folder)).model(torch.tensor([PROMPT])).logits[0, -1].numpy()


def round_weights(folder):
    """To bfloat16, so that a file of that type holds them exactly."""
    tensors = load_file(folder / "model.safetensors")
    rounded = {name: t.bfloat16().float() if t.is_floating_point() else t.clone() for name, t in tensors.items()}
    save_file(rounded, folder / "model.safetensors")


def use_converter(source):
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]  # the converter needs its own
    sys.path[:0] = [f"{source}/gguf-py", source]


if __name__ == "__main__":
    use_converter(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        logits = dict(np.load(FAMILIES / "logits.npz"))
        logits |= {family: make(family, Path(scratch, family)) for family in sys.argv[2:] or SETTINGS}
        np.savez(FAMILIES / "logits.npz", **logits)
