"""What every operation rests on: the device, the number types, and capturing."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from tercet.ops.host import Host


class BaseOps:
    name = "reference"
    host: Host | None = None  # if experts may lie in host memory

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

    def real_tokens(self, count: int) -> AbstractContextManager[None]:
        """Meanwhile only a step's first `count` tokens need right results. The others' are finite."""
        return nullcontext() if self.host is None else self.host.only(count)

    def run_on_host(self, task: Callable[[], None]) -> None:
        """Wait for the device, and call `task`. Inside a `capture` on a GPU, each replay does so at this point."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        task()
