"""Where a model's tensors come from: a checkpoint's files, a seed, or nowhere."""

import pickle
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from tercet.ops.quantization import QuantizedMatrix


class Tensors(ABC):
    names: Collection[str] = ()  # those that are stored
    blank = False

    @abstractmethod
    def read(self, name: str, *shape: int) -> Tensor:
        """A tensor that must not be written to, on any device."""

    def matrix(self, name: str, rows: int, columns: int) -> Tensor | QuantizedMatrix:
        """The [rows, columns] weight of the layer `name`, in the format that it is stored in."""
        return self.read(f"{name}.weight", rows, columns)


class StoredTensors(Tensors):
    """Tensors are views of mapped files, so only the part that is used is read."""

    def __init__(self, files: list[Path]) -> None:
        self._places: dict[str, Path | Tensor] = {}
        for path in files:
            try:
                self._places |= _index(path)
            except (SafetensorError, RuntimeError, EOFError) as error:
                raise OSError(f"{path} is damaged or incomplete: {str(error).partition('.')[0]}") from None
            except pickle.UnpicklingError:
                raise OSError(f"{path} is damaged, or holds more than weights and so is not safe to load.") from None
        self.names = self._places.keys()

    def read(self, name: str, *shape: int) -> Tensor:
        if (tensor := self._places.get(name)) is None:
            raise ValueError(f"The checkpoint lacks the tensor {name}.")
        if isinstance(tensor, Path):
            with safe_open(tensor, "pt") as file:  # a mapping of its own, so that its pages leave with the tensor
                tensor = cast(Tensor, file.get_tensor(name))
        if tensor.shape != shape:
            raise ValueError(f"The tensor {name} has the shape {[*tensor.shape]}, but the config implies {[*shape]}.")
        return _unquantized(name, tensor)

    def under(self, prefix: str) -> dict[str, Tensor]:
        """Every tensor whose name begins with `prefix`, by the rest of its name."""
        files = {
            path: load_file(path) for path in {place for place in self._places.values() if isinstance(place, Path)}
        }
        return {
            name.removeprefix(prefix): _unquantized(name, files[place][name] if isinstance(place, Path) else place)
            for name, place in self._places.items()
            if name.startswith(prefix)
        }


class RandomTensors(Tensors):
    """Each tensor is a function of the seed and its name, so workers that share a model agree."""

    def __init__(self, dtype: torch.dtype, device: torch.device, seed: int) -> None:
        self._dtype = dtype
        self._generator = torch.Generator(device)
        self._seed = seed

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._generator.device)
        if len(shape) == 1:
            return tensor.fill_(name.endswith("weight"))
        self._generator.manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        return tensor.uniform_(-0.03, 0.03, generator=self._generator)


class BlankTensors(Tensors):
    """Zeros that take no memory."""

    blank = True

    def __init__(self, dtype: torch.dtype) -> None:
        self._zero = torch.zeros((), dtype=dtype)

    def read(self, name: str, *shape: int) -> Tensor:
        return self._zero.expand(shape)


def _unquantized(name: str, tensor: Tensor) -> Tensor:
    if name.endswith("weight") and (not tensor.is_floating_point() or tensor.itemsize < 2):
        raise ValueError(f"The tensor {name} is {tensor.dtype}: quantised checkpoints are not supported.")
    return tensor


def _index(path: Path) -> dict[str, Path | Tensor]:
    if path.suffix != ".safetensors":  # only torch's newer format, a zip file, can be mapped
        return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    with safe_open(path, "pt") as file:
        return dict.fromkeys(file.keys(), path)
