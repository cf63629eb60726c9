"""Where a model's tensors come from: a checkpoint's files, a seed, or nowhere."""

import json
import pickle
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from tercet.checkpoints.remote import RemoteFile, Source
from tercet.ops.quantization import QuantizedMatrix

# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing add to the names of tensors.
WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
MAX_HEADER_BYTES = 100_000_000  # of a safetensors file, by its specification
MAPPING_BYTES = 128 << 20  # of tensors that share one mapping of their file, and whose pages leave together

AnyMatrix = Tensor | QuantizedMatrix
Matrices = Callable[[int], AnyMatrix]  # each of a stack, by its index


class Tensors(ABC):
    names: Collection[str] = ()  # those that are stored

    @abstractmethod
    def read(self, name: str, *shape: int) -> Tensor:
        """A tensor that must not be written to, on any device."""

    def find(self, name: str) -> Tensor | None:
        """A tensor that few checkpoints have, in whatever shape it is stored."""
        return None

    def matrix(self, name: str, rows: int, columns: int, transposed: bool = False) -> AnyMatrix:
        """The [rows, columns] weight of the layer `name`, in the format that it is stored in.

        `transposed` says that it is stored as [columns, rows]. The tools that quantise such a layer turn it round.
        """
        name = f"{name}.weight"
        return self.read(name, columns, rows).T if transposed else self.read(name, rows, columns)

    def stacked(self, name: str, count: int, rows: int, columns: int, transposed: bool = False) -> Matrices:
        """As `matrix`, for so many of them in one tensor."""
        stack = self.read(name, count, columns, rows).mT if transposed else self.read(name, count, rows, columns)
        return stack.__getitem__

    def tied_table(self, name: str, stored: str) -> str:
        """The layer to read for the table `name`, for which the checkpoint holds the table `stored`."""
        return stored

    def under(self, prefix: str) -> dict[str, AnyMatrix]:
        """Every tensor whose name begins with `prefix`, by the rest of its name, for transformers' code to load."""
        raise ValueError("A file of this format runs only on Tercet's native code, and this architecture has none.")


class _OpenFile:
    """Opening a safetensors file parses its header, which for thousands of experts costs more than reading one."""

    def __init__(self, path: Path) -> None:
        self.path, self.taken_bytes = path, 0
        self._file: Any = safe_open(path, "pt")

    def take(self, name: str) -> Tensor:
        tensor: Tensor = self._file.get_tensor(name)
        self.taken_bytes += tensor.nbytes
        return tensor


class StoredTensors(Tensors):
    """Tensors are views of mapped files, so only the part that is used is read."""

    def __init__(self, files: Sequence[Source]) -> None:
        places: dict[str, Path | Tensor] = {}
        for path in files:
            try:
                places |= _index(path)
            except (SafetensorError, RuntimeError, EOFError) as error:
                raise OSError(f"{path} is damaged or incomplete: {str(error).partition('.')[0]}") from None
            except pickle.UnpicklingError as error:
                if "not in the zipfile format" in str(error):  # as torch 2.16 says of any file that is no zip file
                    raise OSError(
                        f"{path} is damaged, or has the format from before PyTorch 1.6, which this torch cannot load "
                        "safely. Use a copy of the model in safetensors files."
                    ) from None
                raise OSError(f"{path} is damaged, or holds more than weights and so is not safe to load.") from None
        self._places, self._stored_names = places, {unwrapped(name): name for name in places}
        if shadowed := places.keys() - self._stored_names.values():
            name = min(shadowed)
            raise ValueError(f"The checkpoint has both {name} and {self._stored_names[unwrapped(name)]}.")
        self.names = self._stored_names.keys()
        self._open: _OpenFile | None = None

    def raw(self, name: str) -> Tensor:
        """Of whatever shape and type it has."""
        if name not in self.names:
            raise ValueError(f"The checkpoint lacks the tensor {name}.")
        name = self._stored_names[name]
        if isinstance(place := self._places[name], Tensor):
            return place
        if (file := self._open) is None or file.path != place:
            file = _OpenFile(place)
        tensor = file.take(name)
        self._open = file if file.taken_bytes < MAPPING_BYTES else None
        return tensor

    def find(self, name: str) -> Tensor | None:
        return self.raw(name) if name in self.names else None

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self.raw(name)
        if tensor.shape != shape:
            raise ValueError(f"The tensor {name} has the shape {[*tensor.shape]}, but the config implies {[*shape]}.")
        return _unquantized(name, tensor)

    def stacked(self, name: str, count: int, rows: int, columns: int, transposed: bool = False) -> Matrices:
        """Qwen3-VL's checkpoints hold the experts transposed, and transformers too goes by the shape."""
        transposed |= rows != columns and self.raw(name).shape == (count, columns, rows)
        return super().stacked(name, count, rows, columns, transposed)

    def under(self, prefix: str, names: Collection[str] | None = None) -> dict[str, AnyMatrix]:
        """Only among `names`, if they are given."""
        paths = {place for place in self._places.values() if isinstance(place, Path)}
        tensors = self._places | {name: tensor for path in paths for name, tensor in load_file(path).items()}
        return {
            name.removeprefix(prefix): _unquantized(name, cast(Tensor, tensors[self._stored_names[name]]))
            for name in (self.names if names is None else names)
            if name.startswith(prefix)
        }


class ReadTensors(StoredTensors):
    """Each tensor comes from a function of its own."""

    def __init__(self, readers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._readers = readers
        self.names = readers.keys()

    def raw(self, name: str) -> Tensor:
        if name not in self._readers:
            raise ValueError(f"The checkpoint lacks the tensor {name}.")
        return self._readers[name]()

    def under(self, prefix: str, names: Collection[str] | None = None) -> dict[str, AnyMatrix]:
        chosen = self.names if names is None else names
        return {name.removeprefix(prefix): self.raw(name) for name in chosen if name.startswith(prefix)}


class RandomTensors(Tensors):
    """Each tensor is a function of the seed and its name, so workers that share a model agree."""

    def __init__(self, dtype: torch.dtype, device: torch.device, seed: int) -> None:
        self._dtype = dtype
        self._generator = torch.Generator(device)
        self._seed = seed

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._generator.device)
        if len(shape) == 1:
            return tensor.fill_(name.endswith(("weight", "scale", "scalar")))
        self._generator.manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        return tensor.uniform_(-0.03, 0.03, generator=self._generator)


class BlankTensors(Tensors):
    """Zeros that take no memory."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._zero = torch.zeros((), dtype=dtype)

    def read(self, name: str, *shape: int) -> Tensor:
        return self._zero.expand(shape)


def as_floats(matrix: AnyMatrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize()


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def _unquantized(name: str, tensor: Tensor) -> Tensor:
    if name.endswith(("weight", "_proj")) and (not tensor.is_floating_point() or tensor.itemsize < 2):
        raise ValueError(f"The tensor {name} is {tensor.dtype}, but it has no scales that the config accounts for.")
    return tensor


def _blanks(file: RemoteFile) -> dict[str, Path | Tensor]:
    """By the header of a safetensors file: its length in eight bytes, and then JSON."""
    length = int.from_bytes(file.read(0, 8), "little")
    try:
        entries = json.loads(file.read(8, min(length, MAX_HEADER_BYTES)))
        entries.pop("__metadata__", None)
        return {
            name: torch.zeros((), dtype=FLOAT_TYPES.get(entry["dtype"], torch.uint8)).expand(entry["shape"])
            for name, entry in entries.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise OSError(f"{file} is damaged: its header cannot be read.") from None


def _index(path: Source) -> dict[str, Path | Tensor]:
    if isinstance(path, RemoteFile):
        return _blanks(path)
    if path.suffix != ".safetensors":  # only torch's newer format, a zip file, can be mapped
        return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    with safe_open(path, "pt") as file:
        return dict.fromkeys(file.keys(), path)
