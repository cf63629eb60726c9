"""Popular checkpoints in small: each has its maker's config.json, with smaller sizes, and random weights.

A config keeps the form in which it was published, which is often not the one that transformers saves today.
"""

import copy
import json
import math
import shutil
from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import (
    CHAT_TEMPLATE,
    CONTEXT,
    DECODER,
    LATENT,
    TOWER,
    _root,
    randomize,
    tiny_tokenizer,
)

LOCAL, FULL = "sliding_attention", "full_attention"
YARN = {"factor": 16.0, "original_max_position_embeddings": 32, "beta_fast": 32.0, "beta_slow": 1.0}
UNGROUPED = {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "n_shared_experts": 1, "norm_topk_prob": True}
UNGROUPED |= {"num_experts_per_tok": 3, "moe_intermediate_size": 64}
LATENT_AND_EXPERTS = DECODER | LATENT | UNGROUPED | {"num_key_value_heads": 4, "q_lora_rank": 32}
GRANITE = DECODER | {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 12.0,
    "logits_scaling": 8.0,
    "residual_multiplier": 0.22,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "rope_theta": 1e7,
    "tie_word_embeddings": True,
}
NEMOTRON = DECODER | {
    "model_type": "nemotron_h",
    "head_dim": 32,
    "conv_kernel": 4,
    "expand": 2,  # which nothing reads
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "n_groups": 4,
    "ssm_state_size": 16,
    "mamba_hidden_act": "silu",
    "mlp_hidden_act": "relu2",
    "layer_norm_epsilon": 1e-5,
    "sliding_window": None,
    "time_step_limit": [0.0, math.inf],
    "use_conv_bias": True,
}
NEMOTRON_3 = NEMOTRON | UNGROUPED | {"moe_shared_expert_intermediate_size": 128, "routed_scaling_factor": 2.5}
NEMOTRON_3 |= {"num_hidden_layers": 4, "rope_theta": 10000, "partial_rotary_factor": 1.0}
LLAMA4 = DECODER | {
    "model_type": "llama4_text",
    "num_hidden_layers": 4,
    "head_dim": 32,
    "intermediate_size": 64,
    "intermediate_size_mlp": 128,
    "num_local_experts": 4,
    "num_experts_per_tok": 1,
    "attention_chunk_size": 24,
    "floor_scale": 8,
    "no_rope_layers": [],
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
LLAMA4_TOWER = TOWER | {
    "image_size": 28,
    "vision_output_dim": 32,
    "projector_input_dim": 32,
    "projector_output_dim": 32,
}
SCOUT_ROPE = {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}

CONFIGS = {
    "Gemma-4-12B": {
        "model_type": "gemma4_unified",
        "text_config": DECODER | {
            "model_type": "gemma4_unified_text",
            "attention_k_eq_v": True,
            "enable_moe_block": False,
            "final_logit_softcapping": 30.0,
            "global_head_dim": 32,
            "head_dim": 16,
            "hidden_size_per_layer_input": 0,
            "layer_types": [LOCAL, FULL],
            "moe_intermediate_size": None,
            "num_experts": None,
            "num_global_key_value_heads": 1,
            "rope_parameters": {
                FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
                LOCAL: {"rope_theta": 1e4, "rope_type": "default"},
            },
            "sliding_window": 24,
            "top_k_experts": None,
            "use_bidirectional_attention": "vision",
        },
    },
    "GLM-4.7-Flash": LATENT_AND_EXPERTS | {
        "model_type": "glm4_moe_lite",
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 1,
        "partial_rotary_factor": 1.0,
        "rms_norm_eps": 1e-5,
        "rope_scaling": None,
        "rope_theta": 1000000,
        "routed_scaling_factor": 1.8,
        "topk_method": "noaux_tc",
    },
    "Kimi-K2.5": {
        "model_type": "kimi_k25",
        "tie_word_embeddings": False,
        "projection_hidden_size": 32,
        "vision_config": TOWER | {"pos_emb_height": 2, "pos_emb_width": 2},
        "text_config": LATENT_AND_EXPERTS | {
            "model_type": "kimi_k2",
            "first_k_dense_replace": 1,
            "moe_layer_freq": 1,
            "rms_norm_eps": 1e-5,
            "rope_scaling": YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
            "rope_theta": 50000.0,
            "routed_scaling_factor": 2.827,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        },
    },
    "Mistral-Small-4": {
        "model_type": "mistral3",
        "tie_word_embeddings": False,
        "vision_config": TOWER | {"model_type": "pixtral", "image_size": 64, "patch_size": 4, "head_dim": 16},
        "image_token_index": 383,
        "text_config": LATENT_AND_EXPERTS | {
            "model_type": "mistral4",
            "first_k_dense_replace": 0,
            "head_dim": 24,
            "rope_interleave": True,
            "rope_parameters": YARN | {
                "rope_type": "yarn",
                "type": "yarn",
                "rope_theta": 10000.0,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
            "routed_scaling_factor": 1.0,
            "sliding_window": None,
        },
    },
    "Granite-3.3": GRANITE | {"model_type": "granite"},
    "Granite-3.1-MoE": GRANITE | {"model_type": "granitemoe", "num_local_experts": 8, "num_experts_per_tok": 3},
    "SmolLM3": DECODER | {
        "model_type": "smollm3",
        "layer_types": [FULL, FULL],
        "max_window_layers": 28,
        "no_rope_layer_interval": 4,
        "no_rope_layers": [1, 0],
        "rope_scaling": None,
        "rope_theta": 5e6,
        "sliding_window": None,
        "use_sliding_window": False,
    },
    "Seed-OSS": DECODER | {
        "model_type": "seed_oss",
        "attention_bias": True,
        "attention_out_bias": False,
        "head_dim": 32,
        "rope_scaling": {"rope_type": "default"},
        "rope_theta": 1e7,
    },
    "OLMo-2": DECODER | {"model_type": "olmo2", "rms_norm_eps": 1e-6, "rope_scaling": None, "rope_theta": 500000},
    "OLMo-3": DECODER | {
        "model_type": "olmo3",
        "layer_types": [LOCAL, FULL],
        "rms_norm_eps": 1e-6,
        "rope_scaling": YARN | {"rope_type": "yarn", "attention_factor": 1.2079441541679836},
        "rope_theta": 500000,
        "sliding_window": 24,
    },
    "LFM2-8B-A1B": DECODER | {
        "model_type": "lfm2_moe",
        "conv_L_cache": 3,
        "conv_bias": False,
        "layer_types": ["conv", FULL, "conv"],
        "moe_intermediate_size": 64,
        "norm_eps": 1e-5,
        "norm_topk_prob": True,
        "num_dense_layers": 1,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "num_hidden_layers": 3,
        "rope_theta": 1e6,
        "routed_scaling_factor": 1.0,
        "use_expert_bias": True,
    },
    "MiniMax-M2": DECODER | {
        "model_type": "minimax_m2",
        "attn_type_list": [1, 1],
        "head_dim": 32,
        "intermediate_size": 64,
        "num_experts_per_tok": 3,
        "num_local_experts": 8,
        "qk_norm_type": "per_layer",
        "rope_theta": 5000000,
        "rotary_dim": 16,
        "scoring_func": "sigmoid",
        "use_qk_norm": True,
        "use_routing_bias": True,
    },
    "Nemotron-Nano-2": NEMOTRON | {"hybrid_override_pattern": "M-*-", "num_hidden_layers": 4},
    "Nemotron-3-Nano": NEMOTRON_3 | {"hybrid_override_pattern": "M*EE"},
    "Nemotron-3-Super": NEMOTRON_3 | {"layers_block_type": ["mamba", "moe", "attention", "moe"], "moe_latent_size": 32},
    "Llama-4-Scout": {
        "model_type": "llama4",
        "vision_config": LLAMA4_TOWER,
        "text_config": LLAMA4 | {"rope_scaling": SCOUT_ROPE | {"original_max_position_embeddings": CONTEXT // 4}},
    },
    "Llama-4-Maverick": {
        "model_type": "llama4",
        "vision_config": LLAMA4_TOWER,
        "text_config": LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False, "rope_scaling": None},
    },
}  # fmt: skip


def auto_class(config):
    return transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM


@cache
def published_checkpoint(name):
    """The folder. Copy it before changing it. With "-saved" after its name, it is as transformers saves it."""
    folder, given = _root() / name, CONFIGS[name]
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**copy.deepcopy(given))
        model = randomize(auto_class(given).from_config(config))
        for place, buffer in model.named_buffers():
            if place.endswith("expert_bias"):
                buffer.normal_(0, 0.2)
    model.save_pretrained(folder)
    tiny_tokenizer(chat_template=CHAT_TEMPLATE).save_pretrained(folder)
    shutil.copytree(folder, f"{folder}-saved")
    (folder / "config.json").write_text(json.dumps(given))
    if name == "Kimi-K2.5":
        tensors = load_file(folder / "model.safetensors")
        tensors = {place.replace("model.blocks.", "model.layers."): x.clone() for place, x in tensors.items()}
        save_file(tensors, folder / "model.safetensors")
    return str(folder)
