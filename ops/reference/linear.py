"""Products with one packed matrix."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from tercet.ops.interface import (
    Activation,
    JoinedWeight,
    Values,
    Weight,
)
from tercet.ops.quantization import QuantizedMatrix
from tercet.ops.reference.rowwise import RowOps, finished


class LinearOps(RowOps):
    @contextmanager
    def packing_over(self, earlier: Weight | None) -> Iterator[None]:
        """What is packed meanwhile may be written over `earlier`, which saves a copy."""
        yield

    def pack(self, weight: Tensor | QuantizedMatrix, bias: Tensor | None = None, *, gated: bool = False) -> Weight:
        """Copy a stored [out, in] matrix, of any float type and strides, to the device in this back end's layout.

        A gated matrix is the gate's rows followed by as many rows that the gate multiplies. The fast back ends keep a
        quantised matrix quantised.
        """
        if isinstance(weight, QuantizedMatrix):
            weight = weight.dequantize()
        rows, columns = weight.shape
        data = weight.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        return Weight(data, bias, columns, rows // 2 if gated else rows, gated)

    def embed(self, ids: Tensor, table: Weight, scale: float = 1.0) -> Tensor:
        """[tokens] -> [tokens, in_features]: scaled rows of a packed matrix, so tied embeddings are stored once."""
        return table.data[ids] * scale

    def linear(self, x: Tensor, weight: Weight, activation: Activation | None = None) -> Tensor:
        """[tokens, in_features] -> [tokens, out_features]. A gated weight gives activation(gate) * up."""
        if not isinstance(weight, JoinedWeight):
            return self._linear(x, weight, activation)
        if weight.gated:
            return self.multiply(self._linear(x, weight.parts[0], activation), self._linear(x, weight.parts[1], None))
        return self._side_by_side(x, weight, activation)

    def _side_by_side(self, x: Tensor, weight: JoinedWeight, activation: Activation | None) -> Tensor:
        return torch.cat([self._linear(x, part, activation) for part in weight.parts], dim=1)

    def _linear(self, x: Tensor, weight: Weight, activation: Activation | None) -> Tensor:
        """For a weight that `pack` made. This is what a back end overrides."""
        return finished(F.linear(x, weight.data, weight.bias), activation, weight.gated)

    def input_group(self, weight: Weight, tokens: int) -> int | None:
        """If this many tokens are rounded to FP8 for this weight, the inputs that share a scale: all, or FP8_BLOCK.

        Only a matrix with `fp8_inputs` may have them rounded, and only a back end that gains by it does so.
        """
        return None

    def scaled_linear(
        self, x: Values, weight: Weight, activation: Activation | None = None, reader: Weight | None = None
    ) -> Values:
        """As `linear`, but that `x` is first rounded if the weight has an `input_group`.

        A back end may leave the result's scales to the next operation. If a `reader` is named, the result goes to
        that weight alone, and may come rounded for it already.
        """
        return self.linear(self._as_multiplied(x, self.input_group(weight, len(x))), weight, activation)

    def _as_multiplied(self, x: Values, group: int | None) -> Tensor:
        plain = self.apply_scales(x)
        if group is None:
            return plain
        return self.apply_scales(self.round_inputs(plain.flatten(0, -2), group)).view(plain.shape)
