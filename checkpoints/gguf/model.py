"""A GGUF file in transformers' terms: its config, its generation config and the names of its tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from gguf import GGMLQuantizationType

from tercet.checkpoints.gguf import configs, names
from tercet.checkpoints.gguf.configs import Keys, as_written
from tercet.checkpoints.gguf.file import GGUFFile
from tercet.checkpoints.gguf.names import Config, Views
from tercet.checkpoints.gguf.views import View
from tercet.checkpoints.remote import Source

# What reads an architecture's config, and what names the tensors of its layers.
ARCHITECTURES: dict[str, tuple[Callable[[Keys], Config], Callable[[Config], Views]]] = {
    "deepseek2": (configs.deepseek, names.deepseek),
    "gemma2": (configs.gemma2, names.gemma),
    "gemma3": (configs.gemma3, names.gemma),
    "gemma4": (configs.gemma4, names.gemma4),
    "glm4moe": (configs.glm4_moe, names.glm4_moe),
    "gpt-oss": (configs.gpt_oss, names.gpt_oss),
    "granite": (configs.granite, names.granite),
    "granitehybrid": (configs.granite, names.granite),
    "lfm2": (configs.lfm2, names.lfm2),
    "llama": (configs.llama, names.llama),
    "phi3": (configs.phi3, names.phi3),
    "qwen2": (configs.qwen, names.qwen),
    "qwen3": (configs.qwen, names.qwen),
    "qwen35": (configs.qwen3_5, names.qwen3_5),
    "qwen35moe": (configs.qwen3_5, names.qwen3_5),
    "qwen3moe": (configs.qwen3_moe, names.qwen),
    "qwen3next": (configs.qwen3_5, names.qwen3_next),
}
# Keys that would change the result, with the values at which they do nothing. So would any key under `rope`.
DECISIVE: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0, 1),
    "attention.scale": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_count": (0,),
    "expert_gating_func": (0, 1),  # unset, and softmax
    "expert_group_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "router_logit_softcapping": (0,),
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
}
# Keys under `general.sampling`, as a generation config names them.
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "repeat_last_n",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "mirostat": "mirostat",
}
# A file has room for one id of each kind, so llama.cpp also knows the tokens that end a turn by their text.
END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|EOT|>"}
END_TOKENS |= {"<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<|return|>", "<|call|>", "[EOT]", "[EOS]"}
DTYPES = {GGMLQuantizationType.F32: "float32", GGMLQuantizationType.F16: "float16"}
FLOAT_TYPES = {"F32", "F16", "BF16"}
# The engine holds the weights of these types exactly. Those of any other are rounded to float16.
EXACT_TYPES = FLOAT_TYPES | {"Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"}
EXACT_TYPES |= {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "MXFP4"}


class GGUFModel:
    """Refuses a file of an unknown architecture, or with a key or a tensor that would be passed over."""

    def __init__(self, shards: Sequence[Source]) -> None:
        self.file = file = GGUFFile(shards)
        self.architecture = _architecture(file)
        if (embedding := file.tensors.get("token_embd.weight")) is None:
            raise ValueError(f"{file.path} lacks the tensor token_embd.weight.")
        keys = Keys(file, self.architecture)
        self.config = ARCHITECTURES[self.architecture][0](keys) | {
            "dtype": DTYPES.get(embedding.type, "bfloat16"),
            "vocab_size": embedding.shape[0],
            "tie_word_embeddings": "output.weight" not in file.tensors,
            "pad_token_id": None,  # a family's default may lie outside this vocabulary
        }
        self.config |= configs.pooling(keys)
        self._check_keys(keys)
        self.views: dict[str, View] = {}  # by transformers' names
        self.absent: dict[str, str] = {}  # the other names that the architecture has, and what the file lacks for each
        self.mtp_views: dict[str, View] = {}  # those of its MTP head, which transformers' models lack
        self._name_tensors(keys)

    @property
    def types(self) -> set[str]:
        return {self.file.tensors[source].type.name for view in self.views.values() for source in view.sources}

    @property
    def generation_config(self) -> dict[str, Any]:
        get = self.file.get
        ends = [get(f"tokenizer.ggml.{kind}_token_id", int, None) for kind in ("eos", "eot", "eom")]
        ends += get("tokenizer.ggml.eos_token_ids", list[int], [])  # Ollama's
        tokens = get("tokenizer.ggml.tokens", list[str], [])
        known = END_TOKENS - {"<|end|>"} if "<|return|>" in tokens else END_TOKENS  # gpt-oss goes on after a message
        ends += [id_ for id_, token in enumerate(tokens) if token in known]
        sampling = {name: get(f"general.sampling.{key}", int | float, None) for key, name in SAMPLING.items()}
        return {name: as_written(value) for name, value in sampling.items() if value is not None} | {
            "eos_token_id": [id_ for id_ in dict.fromkeys(ends) if id_ is not None],
            "suppress_tokens": get("tokenizer.ggml.suppress_tokens", list[int], None),
        }

    def _check_keys(self, keys: Keys) -> None:
        for whole, value in self.file.metadata.items():
            owner, _, key = whole.partition(".")
            is_passed_over = owner == self.architecture and key not in keys.asked
            if is_passed_over and (key in DECISIVE or key.startswith("rope.")) and value not in DECISIVE.get(key, ()):
                raise keys.unsupported(f"sets {whole}")

    def _name_tensors(self, keys: Keys) -> None:
        views, layer = list(names.outer_views(self.config)), list(ARCHITECTURES[self.architecture][1](self.config))
        for index in range(keys.layers):
            views += [(f"model.layers.{index}.{name}", view.under(f"blk.{index}.")) for name, view in layer]
        left = self.file.tensors.keys() - keys.asked
        for name, view in views:
            if missing := [source for source in view.sources if source not in self.file.tensors]:
                self.absent.setdefault(name, missing[0])
            else:
                self.views[name] = view
                left -= {*view.sources}
        for name, view in names.mtp_views(self.config, layer):
            stored = view.under(f"blk.{keys.layers}.")
            if all(source in self.file.tensors for source in stored.sources):
                self.mtp_views[name] = stored
        for name in sorted(left):
            owner, number, *_ = (*name.split("."), "")
            if not (owner == "blk" and number.isdecimal() and keys.layers <= int(number) < keys.stored_layers):
                path, architecture = self.file.path, self.architecture
                raise ValueError(f"{path} has the tensor {name}, which a {architecture} model would not use.")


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
            f"These are: {', '.join(ARCHITECTURES)}. Try the model's checkpoint in transformers' format."
        )
    return str(architecture)
