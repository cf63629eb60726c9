"""The data that operations take, the same for every back end."""

from collections.abc import Sequence
from typing import Literal, Self

import torch
from msgspec import Struct
from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


class Weight(Struct, frozen=True):
    """A linear layer or an embedding table, as `Ops.pack` laid it out."""

    data: Tensor  # in the back end's own layout
    bias: Tensor | None
    in_features: int
    out_features: int  # of the result: half of the rows, if gated
    gated: bool

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.bias is None else self.bias.nbytes)


class JoinedWeight(Weight, frozen=True):
    """A fused projection whose parts differ in format, so that each is packed by itself. Its own `data` is empty."""

    parts: tuple[Weight, ...]  # their results stand side by side; if gated, they are the gate and what it multiplies

    @classmethod
    def of(cls, parts: Sequence[Weight], *, gated: bool = False) -> Self:
        outputs = parts[0].out_features if gated else sum(part.out_features for part in parts)
        return cls(torch.empty(0), None, parts[0].in_features, outputs, gated, tuple(parts))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


class Layout(Struct, frozen=True):
    """Where the queries of each sequence lie in a batch, and where its keys lie in the pool.

    A sequence's queries are its last positions: query `i` of `n` stands at `kv_length - n + i`.
    A sequence with a `kv_length` of 0 is padding, and its queries give zeros.
    """

    query_starts: Tensor  # [sequences + 1] int32, offsets into tokens
    kv_lengths: Tensor  # [sequences] int32
    block_tables: Tensor  # [sequences, blocks] int32; entries past a sequence's length are never followed
    max_query_length: int
