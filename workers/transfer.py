"""Copies between the host and the device that never make the host wait."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

# Triton compiles a kernel again for each new alignment of its pointers, so every input starts at a multiple of this.
ALIGNMENT_BYTES = 16
_NUMPY_TYPES = {torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}


def upload(array: Array, device: torch.device) -> Tensor:
    """On a CPU the result may share the array's memory."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cpu":
        return tensor
    # torch's host allocator keeps a pinned buffer from reuse until the copy that reads it has run.
    return tensor.pin_memory().to(device, non_blocking=True)


def upload_into(buffer: Tensor, array: Array) -> None:
    """Overwrite `buffer`. The array may be changed as soon as this returns."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if buffer.device.type != "cpu":
        tensor = tensor.pin_memory()
    buffer.copy_(tensor, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Start a copy to pinned memory. Read it only after a `Fence` made later has been waited for."""
    return tensor.to("cpu", non_blocking=True)


class Staging:
    """Named arrays on the host, and tensors at fixed addresses that one copy brings up to date with all of them."""

    def __init__(self, fields: dict[str, tuple[tuple[int, ...], torch.dtype]], device: torch.device) -> None:
        """`fields` gives each name's shape and type."""
        spans = {}
        size = 0
        for name, (shape, dtype) in fields.items():
            end = size + math.prod(shape) * dtype.itemsize
            spans[name] = slice(size, end)
            size = end + -end % ALIGNMENT_BYTES

        self._bytes = np.zeros(size, np.uint8)
        self._device_bytes = None
        if device.type != "cpu":
            self._device_bytes = torch.zeros(size, dtype=torch.uint8, device=device)

        self.arrays: dict[str, Array] = {}
        self.tensors: dict[str, Tensor] = {}
        for name, (shape, dtype) in fields.items():
            self.arrays[name] = self._bytes[spans[name]].view(_NUMPY_TYPES[dtype]).reshape(shape)
            if self._device_bytes is None:
                self.tensors[name] = torch.from_numpy(self.arrays[name])
            else:
                self.tensors[name] = self._device_bytes[spans[name]].view(dtype).view(shape)

    def clear(self) -> None:
        self._bytes.fill(0)

    def send(self) -> None:
        if self._device_bytes is not None:
            upload_into(self._device_bytes, self._bytes)


class Fence:
    """Marks the work that the device has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.current_stream(device).record_event()

    def passed(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
