"""How a tensor of transformers' is made of those in a GGUF file."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from tercet.checkpoints.gguf.file import GGUFTensor

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Order = Callable[[Indices], Indices]  # from the stored indices, 0 and up, to those that are wanted, in their order


class View(Struct, frozen=True):
    """The rows of the `sources` stand one below another, and in a stack of matrices they do so in each."""

    sources: tuple[str, ...]
    rows: Order | None = None
    columns: Order | None = None
    # These two are for floats. A matrix that is multiplied is read without them.
    finish: Callable[[Floats], Any] | None = None
    join: Callable[..., Floats] | None = None  # in place of the joining by rows
    constant: NDArray[Any] | None = None  # for a tensor that the file keeps in a key, and that has no sources

    def under(self, prefix: str) -> "View":
        return replace(self, sources=tuple(prefix + source for source in self.sources))

    def floats(self, tensors: Mapping[str, GGUFTensor]) -> Floats:
        if self.constant is not None:
            return self.constant
        parts = [tensors[source].floats() for source in self.sources]
        axis = -1 if parts[0].ndim == 1 or self.sources[0].endswith(".bias") else -2
        values = self.join(*parts) if self.join else np.concatenate(parts, axis)
        for order, along in ((self.rows, axis), (self.columns, -1)):
            if order:
                values = values.take(order(np.arange(values.shape[along])), along)
        return np.asarray(self.finish(values) if self.finish else values, order="C")


def transposed(*shape: int) -> Order:
    """Sees the indices as an array of `shape`, and swaps the two sides before its last."""
    return lambda indices: indices.reshape(shape).swapaxes(-3, -2).ravel()


def within(part: slice, order: Order) -> Order:
    return lambda indices: order(indices[part])
