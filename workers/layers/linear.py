"""Linear layers, and what adapters add to them. Each token of a step may take another adapter, by its index."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tercet.ops import Activation, LowRank, Ops, Routes, Values, Weight
from tercet.ops.interface import RANK_UNIT
from tercet.workers.loader.lora_weights import Delta
from tercet.workers.loader.tensors import Tensors, as_floats
from tercet.workers.transfer import upload

UNWEIGHTED = torch.empty(0)


class AdapterRoutes(NamedTuple):
    """Each token's adapter, which is routed to as an expert is. Index 0 changes nothing."""

    routes: Routes
    num_adapters: int

    @classmethod
    def of(cls, ops: Ops, indexes: Tensor, num_adapters: int) -> Self:
        return cls(ops.given_routes(indexes[:, None], UNWEIGHTED, num_adapters), num_adapters)

    @property
    def indexes(self) -> Tensor:
        return self.routes.experts[:, 0]

    def take(self, ops: Ops, rows: Tensor) -> Self:
        return self.of(ops, self.indexes.index_select(0, rows), self.num_adapters)


class Origin(NamedTuple):
    """Which values of a stored layer a matrix holds."""

    name: str
    shape: tuple[int, int]  # of the whole layer
    transposed: bool  # as it is stored
    rows: Tensor  # indices
    columns: slice = slice(None)

    def whole_layer(self, tensors: Tensors) -> Tensor:
        return as_floats(tensors.matrix(self.name, *self.shape, self.transposed)).float().cpu()


class Part(NamedTuple):
    """Neighbouring outputs of a layer, which come from one stored layer."""

    origin: Origin | None
    outputs: int
    bias: Tensor | None
    scale: float


@dataclass
class Linear:
    ops: Ops
    weight: Weight

    @property
    def reader(self) -> Weight | None:
        """The weight that this layer's inputs may be rounded for, if they go nowhere else."""
        return self.weight

    def __call__(self, x: Values, adapters: AdapterRoutes | None, activation: Activation | None = None) -> Tensor:
        return self.ops.apply_scales(self.scaled(x, adapters, activation))

    def scaled(
        self,
        x: Values,
        adapters: AdapterRoutes | None,
        activation: Activation | None = None,
        reader: Weight | None = None,
    ) -> Values:
        """For a result that goes to an operation that takes `Values`. See `Ops.scaled_linear`."""
        return self.ops.scaled_linear(x, self.weight, activation, reader)


@dataclass
class AdaptedLinear(Linear):
    """The activation is not fused with the product, as the adapters' changes come between the two."""

    parts: list[Part]
    gated: bool
    num_adapters: int
    low_rank: LowRank | None = None
    # DoRA's, each [adapters, outputs]. The result is multiplied by a gain, and a shift then restores the bias.
    gains_and_shifts: tuple[Tensor, Tensor] | None = None

    @property
    def reader(self) -> None:
        """Adapters take the inputs as they are."""

    def scaled(
        self,
        x: Values,
        adapters: AdapterRoutes | None,
        activation: Activation | None = None,
        reader: Weight | None = None,
    ) -> Values:
        ops = self.ops
        x = ops.apply_scales(x)
        y = ops.apply_scales(ops.scaled_linear(x, self.weight))
        if adapters is not None and self.low_rank is not None:
            ops.add_low_rank(y, x, self.low_rank, adapters.routes)
            if self.gains_and_shifts is not None:
                gains, shifts = (ops.take(table, adapters.indexes) for table in self.gains_and_shifts)
                y = ops.add(ops.multiply(y, gains), shifts)
        if activation is None:
            return y
        gate, up = y.chunk(2, dim=1) if self.gated else (y, None)
        return ops.activate(gate, activation, up)

    def make_room(self, rank: int, *, has_gains: bool = False) -> int:
        """Returns the bytes that it takes anew. If there are any, whatever captured this layer is out of date."""
        ops, old, size = self.ops, self.low_rank, 0
        if rank > (0 if old is None else old.rank):
            outputs = tuple(part.outputs for part in self.parts)
            new = ops.allocate_low_rank(self.num_adapters, rank + -rank % RANK_UNIT, self.weight.in_features, outputs)
            if old is not None:
                for larger, smaller in (new.down, old.down), (new.up, old.up), (new.ranks, old.ranks):
                    larger[tuple(map(slice, smaller.shape))].copy_(smaller)
            self.low_rank, size = new, new.nbytes
        if has_gains and self.gains_and_shifts is None:
            gains = torch.ones(self.num_adapters, self.weight.out_features, dtype=ops.dtype, device=ops.device)
            self.gains_and_shifts = gains, torch.zeros_like(gains)
            size += 2 * gains.nbytes
        return size

    def fill(self, adapter: int, deltas: list[Delta | None], base: Tensors) -> None:
        """Give an adapter the change to each part, or none. There must be room for them."""
        if self.low_rank is None:
            return
        all_gains, all_shifts = [], []
        for index, (part, delta) in enumerate(zip(self.parts, deltas, strict=True)):
            down, up = torch.empty(0, self.weight.in_features), torch.empty(part.outputs, 0)
            gains = torch.ones(part.outputs)
            if delta is not None and (origin := part.origin) is not None:
                down, up = delta.down[:, origin.columns], delta.up[origin.rows] * part.scale
                if delta.magnitudes is not None:
                    gains = delta.gains(origin.whole_layer(base))[origin.rows]
            self.ops.set_low_rank(self.low_rank, adapter, index, self._on_device(down), self._on_device(up))
            all_gains.append(gains)
            all_shifts.append((1 - gains) * (0 if part.bias is None else part.bias))
        for table, rows in zip(self.gains_and_shifts or (), (all_gains, all_shifts), strict=False):
            table[adapter].copy_(self._on_device(torch.cat(rows)))

    def _on_device(self, tensor: Tensor) -> Tensor:
        return upload(tensor.numpy(), self.ops.device)
