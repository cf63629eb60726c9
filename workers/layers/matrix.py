"""A stored linear layer, which is cut and joined before it is packed."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tercet.ops.quantization import QuantizedMatrix, join_rows
from tercet.workers.layers.linear import Origin
from tercet.workers.loader.tensors import AnyMatrix, as_floats


class Matrix(NamedTuple):
    """A linear layer as it is stored. These are views of the file, so only what is packed is read."""

    weight: AnyMatrix  # [out, in]
    bias: Tensor | None = None
    scale: float = 1.0  # multiplies the weight when it is packed
    origin: Origin | None = None  # where adapters may change it
    name: str = ""  # of the stored layer

    def rows(self, part: slice) -> "Matrix":
        weight = self.weight[part] if isinstance(self.weight, Tensor) else self.weight.rows(part)
        return self._with_rows(weight, part)

    def take(self, index: Tensor) -> "Matrix":
        """The rows at `index`, in its order."""
        weight = self.weight
        if isinstance(weight, QuantizedMatrix):
            weight = weight.take(index)
        else:  # a blank matrix stays one that takes no memory
            weight = weight[index] if any(weight.stride()) else weight[:1].expand(len(index), -1)
        return self._with_rows(weight, index)

    def _with_rows(self, weight: AnyMatrix, rows: slice | Tensor) -> "Matrix":
        origin = None if self.origin is None else self.origin._replace(rows=self.origin.rows[rows])
        return Matrix(weight, None if self.bias is None else self.bias[rows], self.scale, origin, self.name)

    def columns(self, part: slice) -> "Matrix":
        return self._replace(
            weight=self.weight[:, part] if isinstance(self.weight, Tensor) else self.weight.columns(part),
            origin=None if self.origin is None else self.origin._replace(columns=part),
        )

    def floats(self) -> Tensor:
        """The weight, for a use that is no matrix product."""
        return as_floats(self.weight)

    def scaled(self) -> AnyMatrix:
        if self.scale == 1:
            return self.weight
        return self.weight * self.scale if isinstance(self.weight, Tensor) else self.weight.scaled(self.scale)

    def split(self, *sizes: int) -> list["Matrix"]:
        return [self.rows(slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]

    def chunks(self, count: int) -> list["Matrix"]:
        return self.split(*[len(self.weight) // count] * count)


def narrowed(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype` if that loses nothing, since decoding waits for the bytes that it reads."""
    narrow = weight.to(dtype)
    return narrow if torch.equal(narrow.to(weight.dtype), weight) else weight


def joined(parts: Sequence[Matrix], device: torch.device) -> AnyMatrix | None:
    """One matrix with the rows of all, or None if they differ in format. Floats are joined on the `device`."""
    weights = [part.scaled() for part in parts]
    if len(weights) == 1:
        return weights[0]
    floats = [weight for weight in weights if isinstance(weight, Tensor)]
    quantized = [weight for weight in weights if isinstance(weight, QuantizedMatrix)]
    if not quantized:
        return torch.cat([weight.to(device) for weight in floats])
    return join_rows(quantized) if not floats and all(map(quantized[0].can_join, quantized[1:])) else None


def joined_bias(parts: Sequence[Matrix]) -> Tensor | None:
    """Zeros stand for the bias of a part that has none."""
    if (some := next((part.bias for part in parts if part.bias is not None), None)) is None:
        return None
    return torch.cat([some.new_zeros(len(part.weight)) if part.bias is None else part.bias for part in parts])


def same_format(one: AnyMatrix, other: AnyMatrix) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.dtype == other.dtype
    return isinstance(one, QuantizedMatrix) and isinstance(other, QuantizedMatrix) and one.can_join(other)


def equal_floats(one: Matrix, other: Matrix) -> bool:
    return isinstance(one.weight, Tensor) and isinstance(other.weight, Tensor) and torch.equal(one.weight, other.weight)
