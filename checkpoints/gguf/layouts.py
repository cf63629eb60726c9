"""Brings what Ollama's converter and `--fuse-qkv` wrote into llama.cpp's usual layout."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tercet.checkpoints.gguf.file import GGUFFile

# Ollama keeps the towers for images and sound, their projector and the MTP layers in the model's own file.
UNUSED_PARTS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
OLLAMA_TENSORS = {".ssm_dt": ".ssm_dt.bias", ".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale"}
OLLAMA_KEYS = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}
OLLAMA_MARKS = ("gemma3.rope.global.freq_base", "gemma3.mm.tokens_per_image", "tokenizer.ggml.add_padding_token")
IMAGE_KEYS = ("rope.mrope_interleaved", "rope.mrope_section")  # without images they change nothing
GATED_QUERIES = ("qwen35", "qwen35moe", "qwen3next")  # whose queries' matrix also holds a gate
FUSED_QKV = ("phi3", "nomic-bert")  # in their original checkpoints too
GEMMA3_LONG_CONTEXT = 131_072


def standardize(file: "GGUFFile") -> None:
    architecture = file.get("general.architecture", str, "")
    if architecture == "clip":  # an mmproj file
        return
    _undo_ollamas_layout(file, architecture)
    if architecture not in FUSED_QKV:
        for name in [name for name in file.tensors if name.endswith(".attn_qkv.weight")]:
            _split_qkv(file, name.removesuffix(".attn_qkv.weight"), architecture in GATED_QUERIES)


def _split_qkv(file: "GGUFFile", layer: str, has_gate: bool) -> None:
    """The queries' rows come first, then as many of keys as of values."""
    output, fused = file.tensors.get(f"{layer}.attn_output.weight"), file.tensors[f"{layer}.attn_qkv.weight"]
    if output is None or f"{layer}.attn_q.weight" in file.tensors:  # a delta net has a tensor of this name too
        return
    queries = output.shape[-1] * (2 if has_gate else 1)
    keys, odd = divmod(fused.shape[0] - queries, 2)
    for kind in ("weight", "bias"):
        name = f"{layer}.attn_qkv.{kind}"
        if (tensor := file.tensors.pop(name, None)) is None:
            continue
        if keys <= 0 or odd or tensor.shape[0] != fused.shape[0]:
            raise ValueError(f"The tensor {name} of {file.path} does not divide into queries, keys and values.")
        for part, first, count in (("q", 0, queries), ("k", queries, keys), ("v", queries + keys, keys)):
            file.tensors[f"{layer}.attn_{part}.{kind}"] = tensor.rows(first, count)


def _undo_ollamas_layout(file: "GGUFFile", architecture: str) -> None:
    keys = file.metadata
    unused = [name for name in file.tensors if name.startswith(UNUSED_PARTS)]
    for name in unused:
        del file.tensors[name]
    for ending, usual in OLLAMA_TENSORS.items():
        for name in [name for name in file.tensors if name.endswith(ending)]:
            file.tensors[name.removesuffix(ending) + usual] = file.tensors.pop(name)
    if architecture == "gemma3" and (unused or keys.keys() & OLLAMA_MARKS):
        _complete_gemma3(file)
    if architecture == "gemma4" and keys.get("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in keys:
        keys["tokenizer.ggml.model"] = "gemma4"
    if architecture.startswith("gemma"):
        keys.setdefault("tokenizer.ggml.add_space_prefix", False)
    if architecture in GATED_QUERIES:
        _simplify_qwen(file, architecture)


def _complete_gemma3(file: "GGUFFile") -> None:
    """Ollama's own code knows these values, so its files leave them out."""
    keys = file.metadata
    for nested, usual in OLLAMA_KEYS.items():
        if f"gemma3.{nested}" in keys:
            keys.setdefault(f"gemma3.{usual}", keys.pop(f"gemma3.{nested}"))
    implied: dict[str, Any] = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    if file.get("gemma3.context_length", int, 0) >= GEMMA3_LONG_CONTEXT:  # every size but the smallest
        implied |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    for key, value in implied.items():
        keys.setdefault(f"gemma3.{key}", value)
    if embedding := file.tensors.get("token_embd.weight"):  # the token for images has no row in it
        for key in keys.keys() & {f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")}:
            keys[key] = file.get(key, list)[: embedding.shape[0]]


def _simplify_qwen(file: "GGUFFile", architecture: str) -> None:
    keys = file.metadata
    for key in IMAGE_KEYS:
        keys.pop(f"{architecture}.{key}", None)
    key = f"{architecture}.attention.head_count_kv"
    if isinstance(counts := file.get(key, int | list[int], None), list):  # the recurrent layers have none
        keys[key] = max(counts, default=0)
        keys.setdefault(f"{architecture}.attention.recurrent_layers", [count == 0 for count in counts])
