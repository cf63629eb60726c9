"""A GGUF file in transformers' terms: its config, its generation config and the names of its tensors."""

from collections.abc import Iterator
from typing import Any

from gguf import GGMLQuantizationType

from tercet.checkpoints.gguf.file import GGUFFile, GGUFTensor
from tercet.core.config import Count

ARCHITECTURES = ("llama", "qwen2", "qwen3")  # Mistral's files say llama
SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
# Keys under `rope.scaling`, as `rope_parameters` names them.
ROPE_SCALING = {
    "type": ("rope_type", str),
    "factor": ("factor", float),
    "original_context_length": ("original_max_position_embeddings", Count),
    "yarn_attn_factor": ("attention_factor", float),
    "yarn_beta_fast": ("beta_fast", float),
    "yarn_beta_slow": ("beta_slow", float),
    "yarn_truncate": ("truncate", bool),
}
OTHER_ROPE_KEYS = ("dimension_count", "freq_base", "scale_linear", "scaling.finetuned")
# Keys that would change the result and that nothing here applies, with the values at which they do nothing.
UNSUPPORTED = {"attention.scale": 0, "attention.causal": True, "rope.scaling.attn_factor": 1}
# Keys under `general.sampling`, as a generation config names them.
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# A file has room for one id of each kind, so llama.cpp also knows the tokens that end a turn by their text.
END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|EOT|>"}
DTYPES = {GGMLQuantizationType.F32: "float32", GGMLQuantizationType.F16: "float16"}
FLOAT_TYPES = {"F32", "F16", "BF16"}
# The engine holds the weights of these types exactly. Those of any other are rounded to float16.
EXACT_TYPES = FLOAT_TYPES | {"Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q3_K", "Q4_K", "Q5_K", "Q6_K"}
EXACT_TYPES |= {"IQ4_NL", "IQ4_XS", "MXFP4"}


class GGUFModel:
    """Refuses a file unless it is a model of a known architecture, with just the tensors that its metadata implies."""

    def __init__(self, file: GGUFFile) -> None:
        self.file = file
        self.architecture = _architecture(file)
        self._check_keys()
        self.config = self._read_config()
        self.tensors = self._name_tensors()  # by transformers' names
        if (divisors := file.tensors.get("rope_freqs.weight")) is not None:  # how Llama 3's scaling is stored
            self.config["rope_frequency_divisors"] = divisors.floats().tolist()

    @property
    def types(self) -> set[str]:
        return {tensor.type.name for tensor in self.tensors.values()}

    @property
    def generation_config(self) -> dict[str, Any]:
        get = self.file.get
        ends = [get(f"tokenizer.ggml.{kind}_token_id", int, None) for kind in ("eos", "eot", "eom")]
        ends += [id_ for id_, token in enumerate(get("tokenizer.ggml.tokens", list[str], [])) if token in END_TOKENS]
        sampling = {name: get(f"general.sampling.{key}", int | float, None) for key, name in SAMPLING.items()}
        return {name: _as_written(value) for name, value in sampling.items() if value is not None} | {
            "eos_token_id": [id_ for id_ in dict.fromkeys(ends) if id_ is not None],
            "suppress_tokens": get("tokenizer.ggml.suppress_tokens", list[int], None),
        }

    def interleaved_head_size(self, name: str) -> int | None:
        """The size of a head, if this tensor's rows are ordered for a rotation of neighbours instead of halves."""
        is_rotated = ".q_proj." in name or ".k_proj." in name
        return self.config["head_dim"] if is_rotated and self.architecture == "llama" else None

    def _get(self, key: str, kind: Any, default: Any = ...) -> Any:
        return self.file.get(f"{self.architecture}.{key}", kind, default)

    def _check_keys(self) -> None:
        rope_keys = {f"rope.{key}" for key in (*OTHER_ROPE_KEYS, *(f"scaling.{key}" for key in ROPE_SCALING))}
        for whole, value in self.file.metadata.items():
            owner, _, key = whole.partition(".")
            is_unknown = key in UNSUPPORTED or (key.startswith("rope.") and key not in rope_keys)
            if owner == self.architecture and is_unknown and value != UNSUPPORTED.get(key):
                raise ValueError(f"{self.file.path} sets {whole}, which is not supported.")

    def _read_config(self) -> dict[str, Any]:
        file, tensors = self.file, self.file.tensors
        if experts := self._get("expert_count", int, 0):
            raise ValueError(f"{file.path} is a mixture of {experts} experts, which is not supported in GGUF.")
        if "token_embd.weight" not in tensors:
            raise ValueError(f"{file.path} lacks the tensor token_embd.weight.")
        config = {name: self._get(key, Count) for name, key in SIZES.items()}
        heads = config["num_attention_heads"]
        head_size = self._get("attention.key_length", Count, config["hidden_size"] // heads)
        if self._get("rope.dimension_count", int, head_size) != head_size:
            raise ValueError(f"{file.path} rotates only a part of each head, which is not supported.")
        config |= {
            "model_type": self.architecture,
            "dtype": DTYPES.get(tensors["token_embd.weight"].type, "bfloat16"),
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "num_key_value_heads": self._get("attention.head_count_kv", Count, heads),
            "head_dim": head_size,
            "rms_norm_eps": _as_written(self._get("attention.layer_norm_rms_epsilon", float)),
            "rope_parameters": self._read_rope(),
            "tie_word_embeddings": "output.weight" not in tensors,
            "attention_bias": self.architecture != "qwen2" and "blk.0.attn_q.bias" in tensors,
            "mlp_bias": self.architecture == "llama" and "blk.0.ffn_up.bias" in tensors,
        }
        if self.architecture == "llama" and (window := self._get("attention.sliding_window", int, 0)):
            config |= {"model_type": "mistral", "sliding_window": window, "attention_bias": False, "mlp_bias": False}
        return config

    def _read_rope(self) -> dict[str, Any]:
        given = {name: self._get(f"rope.scaling.{key}", kind, None) for key, (name, kind) in ROPE_SCALING.items()}
        scaling = {name: _as_written(value) for name, value in given.items() if value is not None}
        scaling["factor"] = scaling.get("factor") or self._get("rope.scale_linear", float, 0.0) or 1.0
        kind = scaling.setdefault("rope_type", "linear")  # as llama.cpp reads a factor without a type
        if kind == "none" or (kind == "linear" and scaling["factor"] == 1):
            scaling = {"rope_type": "default"}
        return scaling | {"rope_theta": self._get("rope.freq_base", float, 10_000.0)}

    def _name_tensors(self) -> dict[str, GGUFTensor]:
        path, left = self.file.path, dict(self.file.tensors)
        if "rope_freqs.weight" in left and left["rope_freqs.weight"].shape == (self.config["head_dim"] // 2,):
            del left["rope_freqs.weight"]
        named = {}
        for stored, name, shape in _expected_tensors(self.config):
            if (tensor := left.pop(stored, None)) is None:
                raise ValueError(f"{path} lacks the tensor {stored}.")
            if tensor.shape != shape:
                found, implied = list(tensor.shape), list(shape)
                raise ValueError(f"The tensor {stored} of {path} has the shape {found}, but its keys imply {implied}.")
            named[name] = tensor
        if left:
            raise ValueError(f"{path} has the tensor {min(left)}, which a {self.architecture} model would not use.")
        return named


def _architecture(file: GGUFFile) -> str:
    kind, architecture = file.get("general.type", str, "model"), file.get("general.architecture", str, None)
    if kind == "adapter":
        raise ValueError(f"{file.path} is an adapter, not a model. Merge it into its model with llama-export-lora.")
    if kind != "model" or architecture == "clip":
        what = "an image projector (mmproj)" if architecture == "clip" else f"of the type {kind!r}"
        raise ValueError(f"{file.path} is {what}, not a language model. Give the model's own GGUF file.")
    if architecture not in ARCHITECTURES:
        raise ValueError(
            f"{file.path} has the architecture {architecture!r}, which is not supported in GGUF. "
            "Llama, Mistral, Qwen2 and Qwen3 are. Try the model's checkpoint in transformers' format."
        )
    return str(architecture)


def _expected_tensors(config: dict[str, Any]) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each tensor's name in the file, its name in transformers, and its shape."""
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    qkv_bias = config["attention_bias"] or config["model_type"] == "qwen2"
    layer: list[tuple[str, str, tuple[int, ...], bool]] = [  # the last is whether it has a bias
        ("attn_norm", "input_layernorm", (hidden,), False),
        ("attn_q", "self_attn.q_proj", (queries, hidden), qkv_bias),
        ("attn_k", "self_attn.k_proj", (keys, hidden), qkv_bias),
        ("attn_v", "self_attn.v_proj", (keys, hidden), qkv_bias),
        ("attn_output", "self_attn.o_proj", (hidden, queries), config["attention_bias"]),
        ("ffn_norm", "post_attention_layernorm", (hidden,), False),
        ("ffn_gate", "mlp.gate_proj", (inner, hidden), config["mlp_bias"]),
        ("ffn_up", "mlp.up_proj", (inner, hidden), config["mlp_bias"]),
        ("ffn_down", "mlp.down_proj", (hidden, inner), config["mlp_bias"]),
    ]
    if config["model_type"] == "qwen3":
        layer += [(f"attn_{part}_norm", f"self_attn.{part}_norm", (head,), False) for part in "qk"]

    yield "token_embd.weight", "model.embed_tokens.weight", (config["vocab_size"], hidden)
    yield "output_norm.weight", "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "output.weight", "lm_head.weight", (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        for stored, name, shape, has_bias in layer:
            yield f"blk.{index}.{stored}.weight", f"model.layers.{index}.{name}.weight", shape
            if has_bias:
                yield f"blk.{index}.{stored}.bias", f"model.layers.{index}.{name}.bias", shape[:1]


def _as_written(value: Any) -> Any:
    """The file keeps 0.6 in float32, which reads back as 0.6000000238."""
    return float(f"{value:.7g}") if isinstance(value, float) else value
