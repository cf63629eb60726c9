"""A LoRA adapter's tensors, and a checkpoint's tensors with one merged into them."""

import io
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import safetensors.torch
import torch
from msgspec import Struct
from torch import Tensor

from tercet.checkpoints.adapters import CONFIG_FILE, adapter_digest, read_adapter_config
from tercet.core.wording import describe
from tercet.workers.loader.tensors import AnyMatrix, Matrices, Tensors, as_floats, unwrapped

# Settings that change what an adapter computes, in ways that are not implemented.
UNSUPPORTED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, also change the base model
LORA_TENSOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?")
# Words that stand in a tensor's name or not, by the class that saved it and by the release of transformers.
CONTAINERS = {"base_model", "model", "transformer", "language_model", "text_model", "vision_model", "bert", "roberta"}
CONTAINERS |= {"backbone", "base_layer", "modules_to_save", "default"}
RESPELT = {
    "block_sparse_moe": "mlp",
    "model.blocks.": "model.layers.",  # Kimi K2.5's, as transformers saves them
    "vision_model.model.": "vision_tower.",  # Llama 4's, whose layers would otherwise pass for those of its text
}
TABLES = ("embed_tokens", "lm_head", "proj_out", "shared", "wte")  # a checkpoint may store one for all


class LoraConfig(Struct):
    base_model_name_or_path: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    fan_in_fan_out: bool = False

    def scale(self, layer: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        alpha = next((alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key})$", layer)), self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


class Delta(NamedTuple):
    """One layer's weight gains up @ down. All are float32."""

    layer: str  # as the adapter names it
    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank], scaled
    magnitudes: Tensor | None  # [out], the lengths to which DoRA then brings the rows
    is_embedding: bool  # whose table is [in, out]

    def check(self, outputs: int, inputs: int) -> None:
        if (shape := [len(self.up), self.down.shape[1]]) != [outputs, inputs]:
            raise ValueError(
                f"It is for another base model: its {self.layer} has the shape {shape}, not {[outputs, inputs]}."
            )

    def gains(self, weight: Tensor) -> Tensor:
        """What DoRA multiplies each output by."""
        assert self.magnitudes is not None
        return torch.div(self.magnitudes, torch.addmm(weight.float(), self.up, self.down).norm(dim=1))

    def merged(self, weight: Tensor) -> Tensor:
        weight = weight.T if self.is_embedding else weight
        self.check(*weight.shape)
        result = torch.addmm(weight.float(), self.up, self.down)
        if self.magnitudes is not None:
            result *= self.gains(weight)[:, None]
        return result.T if self.is_embedding else result


class StoredAdapter:
    """Whatever is wrong with the files raises a ValueError, whose message does not name them."""

    def __init__(self, config: Path, weights: Path) -> None:
        text, data = config.read_bytes(), weights.read_bytes()  # once, so that the digest is of just what is used
        self.digest = adapter_digest(text, data)
        self.config = _checked_config(read_adapter_config(text))
        self.deltas: dict[str, Delta] = {}  # these two are by `plain_name`
        self.replaced: dict[str, Tensor] = {}  # whole tensors, as from modules_to_save
        parts: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in _tensors_in(data, weights).items():
            if not tensor.isfinite().all():
                raise ValueError(f"Its tensor {name} holds values that are not finite.")
            if match := LORA_TENSOR.fullmatch(name):
                parts[unwrapped(match[1]).removeprefix("base_model.model.")][match[2]] = tensor.float()
            elif ".original_module." not in name:
                self.replaced[plain_name(name)] = tensor
        if not parts:
            raise ValueError(f"Its {weights.name} holds no LoRA matrices.")
        for layer, own in parts.items():
            self.deltas[plain_name(layer)] = self._delta(layer, own)

    @property
    def vocab_size(self) -> int | None:
        """That of its own embeddings, which have more rows than the base model's if it has added tokens."""
        return next((len(tensor) for name, tensor in self.replaced.items() if _is_table(name)), None)

    def _delta(self, layer: str, parts: dict[str, Tensor]) -> Delta:
        is_embedding = "embedding_A" in parts
        kind = "embedding_" if is_embedding else ""
        down, up = parts.get(f"{kind}A"), parts.get(f"{kind}B")
        if down is None or up is None or not (down.ndim == up.ndim == 2 and len(down) == up.shape[1] > 0):
            raise ValueError(f"Its {layer} has not the two matrices of a linear layer or an embedding.")
        if (magnitudes := parts.get("magnitude_vector")) is not None and magnitudes.shape != up.shape[:1]:
            raise ValueError(f"The magnitudes of its {layer} have the wrong shape.")
        try:
            return Delta(layer, down, up * self.config.scale(layer, len(down)), magnitudes, is_embedding)
        except re.error as error:
            raise ValueError(f"Its alpha_pattern has a bad regular expression: {error}.") from None


class MergedTensors(Tensors):
    """The layers that the adapter changes become float32, whatever their format was."""

    def __init__(self, base: Tensors, adapter: StoredAdapter, title: str) -> None:
        self._base, self._adapter, self._title = base, adapter, title
        self._stand_ins: dict[str, str] = {}
        self.names = base.names
        self._changed = {*adapter.replaced, *(f"{name}.weight" for name in adapter.deltas)}
        if unknown := [name for name in self._changed - set(map(plain_name, base.names)) if not _is_table(name)]:
            raise ValueError(f"{title} It changes {min(unknown)}, which its base model does not have.")

    def read(self, name: str, *shape: int) -> Tensor:
        if (tensor := self._adapter.replaced.get(plain_name(name))) is None:
            return self._base.read(name, *shape)
        if tensor.shape != shape:
            raise ValueError(f"{self._title} Its {name} has the shape {[*tensor.shape]}, not {[*shape]}.")
        return tensor

    def find(self, name: str) -> Tensor | None:
        return self._base.find(name)

    def matrix(self, name: str, rows: int, columns: int, transposed: bool = False) -> AnyMatrix:
        if self._replaces(f"{name}.weight"):
            return self._merged(name, super().matrix(name, rows, columns, transposed))
        return self._merged(name, self._base.matrix(self._stand_ins.get(name, name), rows, columns, transposed))

    def stacked(self, name: str, count: int, rows: int, columns: int, transposed: bool = False) -> Matrices:
        return (super().stacked if self._replaces(name) else self._base.stacked)(name, count, rows, columns, transposed)

    def tied_table(self, name: str, stored: str) -> str:
        """An adapter unties the tables that it changes."""
        if self._changed.isdisjoint(plain_name(f"{table}.weight") for table in (name, stored)):
            return stored
        self._stand_ins[name] = stored
        return name

    def under(self, prefix: str) -> dict[str, AnyMatrix]:
        tensors = self._base.under(prefix)
        if any(map(_is_table, self._changed)) and not prefix and "lm_head.weight" not in tensors:
            raise ValueError(f"{self._title} It changes tied embeddings, which takes a family with native code.")
        for short, tensor in tensors.items():
            name = prefix + short
            tensor = self._adapter.replaced.get(plain_name(name), tensor)
            layer = name.removesuffix(".weight")
            if layer != name and (delta := self._adapter.deltas.get(plain_name(layer))):
                is_transposed = self._adapter.config.fan_in_fan_out and not (_is_table(name) or delta.is_embedding)
                if is_transposed and isinstance(tensor, Tensor):
                    tensor = as_floats(self._merged(layer, tensor.t())).t()
                else:
                    tensor = self._merged(layer, tensor)
            tensors[short] = tensor
        return tensors

    def _replaces(self, name: str) -> bool:
        return plain_name(name) in self._adapter.replaced

    def _merged(self, name: str, weight: AnyMatrix) -> AnyMatrix:
        if (delta := self._adapter.deltas.get(plain_name(name))) is None:
            return weight
        try:
            return delta.merged(as_floats(weight))
        except ValueError as error:
            raise ValueError(f"{self._title} {error}") from None


def plain_name(name: str) -> str:
    """The same for a tensor or a layer, however a checkpoint or an adapter spells it."""
    name = unwrapped(name)
    for stored, plain in RESPELT.items():
        name = name.replace(stored, plain)
    return ".".join(word for word in name.split(".") if word not in CONTAINERS)


def _is_table(weight: str) -> bool:
    return weight.removesuffix(".weight").rpartition(".")[2] in TABLES


def refusal(name: str) -> str:
    """How every message about an adapter begins."""
    return f"The adapter {name} cannot be used."


def _checked_config(config: dict[str, Any]) -> LoraConfig:
    if (kind := str(config.get("peft_type", "LORA"))).upper() != "LORA":
        raise ValueError(f"Its peft_type is {kind[:100]}, and only LORA is supported.")
    if unsupported := [name for name in UNSUPPORTED if config.get(name)]:
        raise ValueError(f"Its {unsupported[0]} is not supported.")
    if (start := config.get("init_lora_weights", True)) not in PLAIN_STARTS:
        raise ValueError(
            f"Its init_lora_weights, {start!s:.100}, changes the base model too. Have peft save it as a plain LoRA, "
            "with path_initial_model_for_weight_conversion."
        )
    try:
        return msgspec.convert(config, LoraConfig)
    except msgspec.ValidationError as error:
        raise ValueError(f"Its {CONFIG_FILE} is wrong: {describe(error)}.") from None


def _tensors_in(data: bytes, path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load(data)
        stored = torch.load(io.BytesIO(data), "cpu", weights_only=True)
        return {str(name): value.detach() for name, value in stored.items()}
    except Exception:  # a damaged pickle raises every kind
        raise ValueError(f"Its {path.name} is damaged or incomplete, or holds more than weights.") from None
