"""GGUF files for the tests: those that llama.cpp's tools wrote (see make.py), and any tiny checkpoint in float32."""

import json
from pathlib import Path

import gguf
import transformers
from safetensors.numpy import load_file

from tests.checkpoints import tiny_checkpoint

HERE = Path(__file__).parent
FAMILIES = HERE / "families"
LLAMA = HERE / "llama-Q4_K_M.gguf"
QWEN2 = HERE / "qwen2-Q4_0-00001-of-00002.gguf"
QWEN3 = HERE / "qwen3-mixed.gguf"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def vocabulary_keys(tokenizer, pre):
    """The keys that hold a byte-level BPE tokenizer of transformers'."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = {id_: 3 if token.special else 4 for id_, token in tokenizer.added_tokens_decoder.items()}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [kinds.get(id_, 1) for id_ in range(len(tokens))],
        "tokenizer.ggml.merges": list(map(" ".join, merges)),
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.ggml.add_bos_token": tokenizer.encode("") != [],
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def convert(path, family="llama", keys=None, tensors=None, **settings):
    """Writes a tiny checkpoint to `path`, and returns its folder. In `keys` and `tensors`, None leaves one out."""
    folder = Path(tiny_checkpoint(family, **settings))
    config = json.loads((folder / "config.json").read_text())
    architecture = "llama" if family == "mistral" else family
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    own = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "block_count": config["num_hidden_layers"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head_size,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config.get("sliding_window"),
        "rope.freq_base": config["rope_parameters"]["rope_theta"],
    }
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": own[key] for key in own}
    metadata |= vocabulary_keys(transformers.PreTrainedTokenizerFast.from_pretrained(folder), "gpt-2")
    names, weights = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], own["block_count"]), {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):  # it rotates neighbours, not halves
            weight = weight.reshape(-1, 2, head_size // 2, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)
        weights[names.get_name(name, try_suffixes=(".weight", ".bias"))] = weight
    write(path, metadata | (keys or {}), weights | (tensors or {}))
    return folder


def write(path, keys, tensors):
    """A tensor is an array, or the bytes of its blocks and their type."""
    writer = gguf.GGUFWriter(path, keys.get("general.architecture", "llama"))
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            is_wide = isinstance(value, list) and any(isinstance(item, int) and item >= 2**31 for item in value)
            item_type = gguf.GGUFValueType.UINT64 if is_wide else None
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), item_type)
    for name, tensor in tensors.items():
        if tensor is not None:
            array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)
