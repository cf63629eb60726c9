"""A GGUF file in transformers' terms: its config, its generation config and the names of its tensors."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import GGMLQuantizationType

from tercet.checkpoints.gguf import configs, names
from tercet.checkpoints.gguf.families import ARCHITECTURES, encoders
from tercet.checkpoints.gguf.file import GGUFFile
from tercet.checkpoints.gguf.keys import Config, Keys, as_written
from tercet.checkpoints.gguf.mmproj import Projector, may_have_tower
from tercet.checkpoints.gguf.mmproj.locate import find_projector, named_projector
from tercet.checkpoints.gguf.views import View
from tercet.checkpoints.model_config import merged
from tercet.checkpoints.remote import Source

log = logging.getLogger(__name__)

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
        _check_width(keys, embedding.shape[-1])
        self.config: Config = ARCHITECTURES[self.architecture].config(keys) | {
            "dtype": DTYPES.get(embedding.type, "bfloat16"),
            "vocab_size": embedding.shape[0],
            "tie_word_embeddings": "output.weight" not in file.tensors,
        }
        self.config.setdefault("pad_token_id", None)  # a family's default may lie outside this vocabulary
        self.config |= configs.pooling(keys)
        self._check_keys(keys)
        self.views: dict[str, View] = {}  # by transformers' names
        self.absent: dict[str, str] = {}  # the other names that the architecture has, and what the file lacks for each
        self.mtp_views: dict[str, View] = {}  # those of its MTP head, which transformers' models lack
        self._name_tensors(keys)
        self.image_processor: Config | None = None  # its settings, once the model takes pictures

    def take_pictures(self, name: str, revision: str | None, mmproj: str | None) -> None:
        """Join the `mmproj` file to the model of this name. Without one, join the model's own, if it has a good one."""
        generates = "gguf_pooling" not in self.config
        if mmproj and not generates:
            raise ValueError(f"{self.file.path} embeds or reranks, and so takes no pictures. Leave mmproj out.")
        if mmproj:
            self._join(Projector(named_projector(mmproj, name, revision), self.file, self.config))
        elif generates and may_have_tower(self.architecture) and (source := find_projector(name, revision)):
            try:
                self._join(Projector(source, self.file, self.config))
            except (ValueError, OSError) as error:
                log.warning("%s So the model takes only text.", error)

    def overridden(self, overrides: Mapping[str, Any]) -> Config:
        """The config. A setting of the text model is overridden under one name, with pictures and without."""
        if self.image_processor is None:
            return merged(self.config, overrides)
        outer = self.config.keys() - {"model_type"}
        config = merged(self.config, {"text_config": {key: overrides[key] for key in overrides.keys() - outer}})
        return merged(config, {key: overrides[key] for key in overrides.keys() & outer})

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

    def _join(self, projector: Projector) -> None:
        log.info("Pictures are read with %s.", projector.file.path)
        self.file.attach(projector.file)
        self.config, self.image_processor = projector.config, projector.processor
        self.views = _moved(self.views, projector.text_prefix) | projector.views
        self.absent = _moved(self.absent, projector.text_prefix)

    def _check_keys(self, keys: Keys) -> None:
        if "prism.hadamard.version" in self.file.metadata:  # the inputs would have to be rotated too
            raise keys.unsupported("has a Hadamard rotation in its weights")
        for whole, value in self.file.metadata.items():
            owner, _, key = whole.partition(".")
            is_passed_over = owner == self.architecture and key not in keys.asked
            if is_passed_over and (key in DECISIVE or key.startswith("rope.")) and value not in DECISIVE.get(key, ()):
                raise keys.unsupported(f"sets {whole}")

    def _name_tensors(self, keys: Keys) -> None:
        architecture = ARCHITECTURES[self.architecture]
        views, layer = list(architecture.outer(self.config)), list(architecture.layer(self.config))
        layers = encoders.LAYERS.get(self.config["model_type"], "model.layers")
        for index in range(keys.layers):
            views += [(f"{layers}.{index}.{name}", view.under(f"blk.{index}.")) for name, view in layer]
        left = self.file.tensors.keys() - keys.asked
        for name, view in views:
            if missing := [source for source in view.sources if source not in self.file.tensors]:
                self.absent.setdefault(name, missing[0])
            else:
                self.views[name] = view
                left -= {*view.sources}
        for name, view in names.mtp_views(self.config, layer, keys.layers):
            stored = view.under(f"blk.{keys.layers}.")
            if all(source in self.file.tensors for source in stored.sources):
                self.mtp_views[name] = stored
        for name in sorted(left):
            owner, number, *_ = (*name.split("."), "")
            if not (owner == "blk" and number.isdecimal() and keys.layers <= int(number) < keys.stored_layers):
                raise ValueError(
                    f"{self.file.path} has the tensor {name}, which a {self.architecture} model would not use."
                )


def _check_width(keys: Keys, width: int) -> None:
    """Most other sizes follow from these two."""
    hidden, heads = keys("embedding_length"), keys("attention.head_count")
    if hidden != width or heads > width:
        raise ValueError(
            f"The tensor token_embd.weight of {keys.file.path} has {width:,} values for a token, which does not suit "
            f"its embedding_length of {hidden:,} and its head_count of {heads:,}."
        )


def _moved(named: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Under the names that a text model's tensors have within a larger one."""
    return {re.sub(r"^model\.", prefix, name): value for name, value in named.items()}


def _architecture(file: GGUFFile) -> str:
    kind, architecture = file.get("general.type", str, "model"), file.get("general.architecture", str, None)
    if kind == "adapter":
        raise ValueError(f"{file.path} is an adapter, not a model. Merge it into its model with llama-export-lora.")
    if kind != "model" or architecture == "clip":
        what = "an image projector (mmproj)" if architecture == "clip" else f"of the type {kind!r:.80}"
        raise ValueError(f"{file.path} is {what}, not a language model. Give the model's own GGUF file.")
    if architecture not in ARCHITECTURES:
        raise ValueError(
            f"{file.path} has the architecture {architecture!r:.80}, which is not supported in GGUF. "
            f"These are: {', '.join(ARCHITECTURES)}. Try the model's checkpoint in transformers' format."
        )
    return str(architecture)
