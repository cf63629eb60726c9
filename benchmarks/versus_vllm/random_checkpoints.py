"""Random weights in the shapes and formats of real models, as files that both engines load."""

import json

import torch
import transformers
from huggingface_hub import save_torch_state_dict

from tests.gpu.shapes import LLAMA_8B, QWEN3_06B, QWEN3_5_9B, QWEN3_30B_A3B

GROUP = 128  # of AWQ's scales, and the side of a block of FP8
FP8_MAX = 448
COMMON = {
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FP8_VALUES = {"type": "float", "num_bits": 8, "symmetric": True}
FP8_BY_ROWS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": FP8_VALUES | {"strategy": "channel", "dynamic": False},
            "input_activations": FP8_VALUES | {"strategy": "token", "dynamic": True},
        }
    },
}
FP8_IN_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [GROUP] * 2}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}

LLAMA = LLAMA_8B | {"architectures": ["LlamaForCausalLM"]}
# The larger models keep 16 of their layers, so that two engines fit on one card.
MODELS = {
    "8b": LLAMA,
    "8b-fp8": LLAMA | {"quantization_config": FP8_BY_ROWS},
    "8b-fp8-block": LLAMA | {"quantization_config": FP8_IN_BLOCKS},
    "8b-awq": LLAMA | {"quantization_config": AWQ},
    "0.6b": QWEN3_06B | {"architectures": ["Qwen3ForCausalLM"]},
    "experts": QWEN3_30B_A3B
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_hidden_layers": 16,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
    },
    # Qwen3.5's layers, written as Qwen3-Next. That needs a layer with experts, so the last has a few small ones.
    "hybrid": QWEN3_5_9B
    | {
        "model_type": "qwen3_next",
        "architectures": ["Qwen3NextForCausalLM"],
        "vocab_size": QWEN3_06B["vocab_size"],
        "num_hidden_layers": 16,
        "linear_conv_kernel_dim": 4,
        "partial_rotary_factor": 0.25,
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "decoder_sparse_step": 1,
    },
}
SMALL_SIZES = {
    "vocab_size": 512,
    "num_hidden_layers": 4,
    **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], GROUP),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 1),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 1),
    "num_experts": 8,
}


def config_of(name, *, small):
    config = MODELS[name] | COMMON
    if small:
        config |= {key: size for key, size in SMALL_SIZES.items() if key in config}
    if name == "hybrid":
        layers = config["num_hidden_layers"]
        config["layer_types"] = (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4)
        config["mlp_only_layers"] = list(range(layers - 1))
    return config


def write_checkpoint(config, folder, device):
    """Does nothing if the folder already holds it."""
    config_file = folder / "config.json"
    if config_file.exists() and json.loads(config_file.read_text()) == config:
        return
    folder.mkdir(parents=True, exist_ok=True)
    config_file.unlink(missing_ok=True)
    torch.manual_seed(0)
    tensors = {}
    for name, shape in _float_shapes(config):
        for stored_name, tensor in _stored(config, name, torch.randn(shape, device=device)).items():
            tensors[stored_name] = tensor.cpu()
    save_torch_state_dict(tensors, folder, max_shard_size="2GB")
    config_file.write_text(json.dumps(config))  # last, as the sign that the folder is whole
    torch.cuda.empty_cache()


def _float_shapes(config):
    """transformers stacks a layer's experts, and published checkpoints hold them one by one."""
    unquantized = {key: value for key, value in config.items() if key != "quantization_config"}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**unquantized))
    for name, tensor in model.state_dict().items():
        module, _, parameter = name.rpartition(".")
        if not module.endswith(".experts"):
            yield name, tensor.shape
            continue
        parts = ["gate_proj", "up_proj"] if parameter == "gate_up_proj" else [parameter]
        experts, rows, columns = tensor.shape
        for expert in range(experts):
            for part in parts:
                yield f"{module}.{expert}.{part}.weight", (rows // len(parts), columns)


def _stored(config, name, noise):
    """The tensors that stand for one parameter, at a scale that keeps the activations in range."""
    if noise.ndim == 1:
        adds_one_itself = config["model_type"] == "qwen3_next" and "linear_attn.norm" not in name
        center = 0 if adds_one_itself else 1
        return {name: (center + 0.1 * noise).bfloat16()}
    if "embed_tokens" in name:  # large, so that a token's own identity picks its experts and they are evenly used
        return {name: noise.bfloat16()}
    if "lm_head" in name:
        return {name: (0.02 * noise).bfloat16()}

    deviation = 0.3 * noise.shape[-1] ** -0.5
    quantization = config.get("quantization_config")
    module = name.removesuffix(".weight")
    if quantization is None or not module.endswith("_proj"):
        return {name: (deviation * noise).bfloat16()}
    rows, columns = noise.shape
    if quantization == AWQ:
        spread = 6.5  # the standard deviation of a random code minus a random zero point
        return {
            f"{module}.qweight": _random_words((columns, rows // 8), noise.device),
            f"{module}.qzeros": _random_words((columns // GROUP, rows // 8), noise.device),
            f"{module}.scales": torch.full((columns // GROUP, rows), deviation / spread).half(),
        }
    spread = 100
    codes = (spread * noise).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    if quantization == FP8_IN_BLOCKS:
        scales = torch.full((rows // GROUP, columns // GROUP), deviation / spread)
        return {name: codes, f"{module}.weight_scale_inv": scales}
    return {name: codes, f"{module}.weight_scale": torch.full((rows, 1), deviation / spread)}


def _random_words(shape, device):
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device=device)
