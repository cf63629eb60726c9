"""Copies between the host and the device that never make the host wait."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]


def upload(array: Array, device: torch.device) -> Tensor:
    """On a CPU the result may share the array's memory."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cpu":
        return tensor
    # torch's host allocator keeps a pinned buffer from reuse until the copy that reads it has run.
    return tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Start a copy to pinned memory. Read it only after a `Fence` made later has been waited for."""
    return tensor.to("cpu", non_blocking=True)


class Fence:
    """Marks the work that the device has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def passed(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
