"""What the towers' files share: their keys, which are all under `clip`, and the usual layer."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta

from tercet.checkpoints.gguf.file import GGUFFile
from tercet.checkpoints.gguf.keys import Config, as_written
from tercet.checkpoints.gguf.names import Views
from tercet.core.config import Count

Colours = Annotated[list[float], Meta(min_length=3, max_length=3)]


class Clip:
    def __init__(self, file: GGUFFile, model: GGUFFile) -> None:
        self.file, self._model = file, model

    def __call__(self, key: str, kind: Any = Count, default: Any = ...) -> Any:
        return as_written(self.file.get(f"clip.vision.{key}", kind, default))

    def of_model(self, key: str, kind: Any, default: Any) -> Any:
        """A key of the language model's architecture."""
        return self._model.get(f"{self._model.metadata['general.architecture']}.{key}", kind, default)

    def has(self, tensor: str) -> bool:
        return tensor in self.file.tensors

    def shape(self, tensor: str, sides: int) -> tuple[int, ...]:
        if not self.has(tensor):
            raise ValueError(f"{self.file.path} lacks the tensor {tensor}.")
        if len(shape := self.file.tensors[tensor].shape) != sides:
            raise ValueError(f"The tensor {tensor} of {self.file.path} has the shape {[*shape]}, not {sides} sides.")
        return shape

    def uses(self, activation: str) -> bool:
        return bool(self.file.get(f"clip.use_{activation}", bool, False))

    def unsupported(self, feature: str) -> ValueError:
        return ValueError(f"{self.file.path} {feature}, which is not supported.")

    @property
    def num_layers(self) -> int:
        count: int = self("block_count")
        for index in range(count):
            self.shape(f"v.blk.{index}.ln1.weight", 1)
        return count

    def layers(self) -> Iterator[tuple[int, str]]:
        """Each one's index, and what its tensors' names begin with."""
        return ((index, f"v.blk.{index}.") for index in range(self.num_layers))

    @property
    def up_and_down(self) -> tuple[str, str]:
        """Older converters exchanged these two names, and llama.cpp too tells by the shape."""
        rows, columns = self.shape("v.blk.0.ffn_down.weight", 2)
        if rows != columns == self("embedding_length"):
            return "ffn_down", "ffn_up"
        return "ffn_up", "ffn_down"

    @property
    def sizes(self) -> Config:
        """Under the names that most of transformers' towers have for them."""
        return {
            "hidden_size": self("embedding_length"),
            # Some files have the text model's width under feed_forward_length.
            "intermediate_size": self.shape(f"v.blk.0.{self.up_and_down[0]}.weight", 2)[0],
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self("attention.head_count"),
            "patch_size": self("patch_size"),
        }

    @property
    def colours(self) -> Config:
        """How an image processor normalises them."""
        return {key: [*map(as_written, self(key, Colours))] for key in ("image_mean", "image_std")}


def each_layer(clip: Clip, name: str, layer: Views) -> Views:
    """The views of one layer, for all of them."""
    views = list(layer)
    for index, stored in clip.layers():
        for part, view in views:
            yield f"{name}.{index}.{part}", view.under(stored)
