"""What every operation rests on: the device, the number types, and capturing."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class BaseOps:
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype | None = None) -> None:
        self.device = device
        self.dtype = dtype
        self.model_dtype = dtype  # the one that was asked for, which a back end's activations may exceed
        self.kv_dtype = kv_dtype or dtype

    def graph_sizes(self, max_rows: int) -> Sequence[int]:
        """The ascending row counts worth a `capture`. A decoding step is padded to the next of them."""
        return ()

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a cheaper way to repeat `forward`, which only a GPU may run here.

        `forward` uses only these operations and views, on inputs whose contents change in place between calls.
        Where anything else would be lost on replay, it raises `ValueError`.
        A result holds until the next call of anything captured.
        """
        return forward
