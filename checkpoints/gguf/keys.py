"""An architecture's keys in a file's metadata."""

import math
from typing import Any

from tercet.checkpoints.gguf.file import GGUFFile
from tercet.core.config import Count

Config = dict[str, Any]
# A model is planned from its keys before its tensors can contradict them, and the plan takes memory too.
MAX_SIZE = 1 << 20
MAX_CONTEXT = 1 << 24
CONTEXT_KEYS = ("context_length", "sliding_window", "temperature_length")  # the ends of those that count tokens
MAX_CONFIG_FLOATS = 4096  # of a tensor that becomes a part of the config, with a value for each pair in a head


class Keys:
    """An architecture's own keys. It remembers what was asked for, so that what was not can be refused."""

    def __init__(self, file: GGUFFile, architecture: str) -> None:
        self.file, self.architecture = file, architecture
        self.asked: set[str] = {"rope.scaling.finetuned"}  # which only informs, but for Granite
        self.stored_layers: int = self("block_count")
        # Layers that predict further tokens come last, and are not used.
        self.layers: int = self.stored_layers - self("nextn_predict_layers", int, 0)
        last = f"blk.{self.layers - 1}."
        if not 0 < self.layers <= len(file.tensors) or not any(name.startswith(last) for name in file.tensors):
            raise ValueError(f"{file.path} lacks the tensor {last}*, so it has fewer layers than it says.")

    def __call__(self, key: str, kind: Any = Count, default: Any = ...) -> Any:
        self.asked.add(key)
        whole = f"{self.architecture}.{key}"
        value = self.file.get(whole, kind, default)
        most = MAX_CONTEXT if key.endswith(CONTEXT_KEYS) else MAX_SIZE
        for item in value if isinstance(value, list) else [value]:
            is_out_of_range = isinstance(item, int) and not 0 <= item <= most
            if is_out_of_range or (isinstance(item, float) and not math.isfinite(item)):
                raise ValueError(f"The key {whole} of {self.file.path} is wrong: no model has {item:,} there.")
        return as_written(value)

    def by_layer(self, key: str, kind: Any = int) -> list[Any]:
        """A key may have one value for all layers."""
        value = self(key, kind | list[kind])
        if isinstance(value, list) and len(value) < self.layers:
            raise ValueError(f"The key {self.architecture}.{key} of {self.file.path} lacks a value for some layers.")
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, tensor: str) -> bool:
        """Whether any layer has it."""
        return any(f"blk.{layer}.{tensor}" in self.file.tensors for layer in range(self.layers))

    def floats(self, tensor: str) -> list[float] | None:
        self.asked.add(tensor)
        if (stored := self.file.tensors.get(tensor)) is None:
            return None
        if math.prod(stored.shape) > MAX_CONFIG_FLOATS:
            raise ValueError(f"The tensor {tensor} of {self.file.path} is too large: its shape is {[*stored.shape]}.")
        values: list[float] = stored.floats().ravel().tolist()
        return values

    def unsupported(self, feature: str) -> ValueError:
        return ValueError(f"{self.file.path} {feature}, which is not supported.")


def as_written(value: Any) -> Any:
    """The file keeps 0.6 in float32, which reads back as 0.6000000238."""
    return float(f"{value:.7g}") if isinstance(value, float) else value
