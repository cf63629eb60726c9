"""Reads the headers of GGUF files. The `gguf` package's reader takes many seconds over a large vocabulary."""

import math
import mmap
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, dequantize
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from tercet.checkpoints.gguf.layouts import standardize
from tercet.checkpoints.remote import RemoteFile, Source, downloaded
from tercet.core.config import Count

VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
# The `struct` code of each type of value that has a fixed size.
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
# A damaged count would have gigabytes of weights read as a part of the header. No model comes near these limits.
MAX_HEADER_BYTES = 1 << 26
MAX_ENTRIES = 1 << 17  # keys, and tensors
MAX_LISTED_VALUES = 1 << 22  # in all lists together
MAX_NAME_BYTES = 256
MAX_SIDES = 8
# So much of a file on the hub is fetched, and then more, until its header is whole. Large vocabularies take 16 MB.
REMOTE_HEADER_BYTES = (1 << 16, 1 << 23, 1 << 24, MAX_HEADER_BYTES)


class GGUFTensor(Struct, frozen=True):
    path: Source
    offset: int  # in the file
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's

    @property
    def nbytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // weights * size

    def map(self) -> NDArray[np.uint8]:
        """[..., bytes in a row]. The mapping is the array's own, so its pages leave with it."""
        if isinstance(self.path, RemoteFile):  # a config may need a few small tensors
            data = np.frombuffer(self.path.read(self.offset, self.nbytes), np.uint8)
        else:
            data = np.asarray(np.memmap(self.path, np.uint8, "c", self.offset, self.nbytes))
        return data.reshape(*self.shape[:-1], -1)

    def rows(self, first: int, count: int) -> "GGUFTensor":
        offset = self.offset + first * self.nbytes // self.shape[0]
        return replace(self, offset=offset, shape=(count, *self.shape[1:]))

    def floats(self) -> NDArray[np.float32]:
        """By the `gguf` package."""
        try:
            return dequantize(self.map(), self.type)
        except NotImplementedError:
            raise ValueError(f"{self.path} has weights of the type {self.type.name}, which is not supported.") from None


class GGUFFile:
    """The metadata and the tensors of a model's shards. A file that cannot be read to its end is refused here."""

    def __init__(self, shards: Sequence[Source]) -> None:
        self.path, self._shards = shards[0], shards
        headers = [_read_header(path) for path in shards]
        self.metadata = headers[0][0]
        self.tensors = {name: tensor for _, tensors in headers for name, tensor in tensors.items()}
        for number, (path, (metadata, _)) in enumerate(zip(shards, headers, strict=True)):
            place = _value_of(path, metadata, "split.no", int, 0)
            count = _value_of(path, metadata, "split.count", int, 0) or 1
            if (place, count) != (number, len(shards)):
                raise ValueError(
                    f"{path} was written as shard {place + 1} of {count}, but its name makes it shard {number + 1} of "
                    f"{len(shards)}. Keep all the shards in one folder, under names that end like -00001-of-00003.gguf."
                )
        stored = sum(len(tensors) for _, tensors in headers)
        if not len(self.tensors) == stored == self.get("split.tensors.count", int, stored):
            raise ValueError(f"The shards of {self.path} do not belong together: their tensors do not add up.")
        standardize(self)

    def attach(self, other: "GGUFFile") -> None:
        """Its tensors are this one's from now on, and it is downloaded with the shards."""
        self.tensors |= other.tensors
        self._shards = [*self._shards, *other._shards]

    def download(self) -> list[Path]:
        """The shards on disk, from which the tensors are read from now on."""
        paths = {shard: downloaded(shard) for shard in self._shards}
        for name, tensor in self.tensors.items():
            self.tensors[name] = replace(tensor, path=paths[tensor.path])
        self._shards = shards = list(paths.values())
        return shards

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        """The value of a key, which must be of the type `kind`, and must be there unless it has a default."""
        return _value_of(self.path, self.metadata, key, kind, default)


def _value_of(path: Source, metadata: dict[str, Any], key: str, kind: Any, default: Any) -> Any:
    if key not in metadata:
        if default is ...:
            raise ValueError(f"{path} lacks the key {key[:MAX_NAME_BYTES]}.")
        return default
    try:
        return msgspec.convert(metadata[key], kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"The key {key} of {path} is wrong: {error}.") from None


class _HeaderError(Exception):
    """Says why a header cannot be read."""


class _UnfinishedHeaderError(_HeaderError):
    def __init__(self, num_bytes: int) -> None:
        super().__init__(f"it goes on past {num_bytes:,} bytes")


class _Cursor:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self.data, self.position = data, 0
        self._end = min(len(data), MAX_HEADER_BYTES)
        self._values_left = MAX_LISTED_VALUES

    def take(self, num_bytes: int) -> bytes:
        start = self.position
        self.position += num_bytes
        if self.position > self._end:
            raise _UnfinishedHeaderError(self._end)
        return self.data[start : self.position]

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        return layout.unpack(self.take(layout.size))

    def count(self, what: str, most: int, width: int = 8) -> int:
        count = int.from_bytes(self.take(width), "little")
        if count > most:
            raise _HeaderError(f"at byte {self.position - width:,} it counts {count:,} {what}")
        return count

    def name(self) -> str:
        return self._text("bytes in a name", MAX_NAME_BYTES)

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        (kind,) = self.numbers("I")
        count = self.count("values in a list", self._values_left)
        self._values_left -= count
        return self._values(kind, count)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind in SCALARS:
            return list(self.numbers(SCALARS[kind], count))
        if kind != GGUFValueType.STRING:  # llama.cpp too takes no list of lists
            raise _HeaderError(f"at byte {self.position:,} it has a value of the type {kind}")
        return [self._text("bytes in a text", MAX_HEADER_BYTES) for _ in range(count)]

    def _text(self, what: str, most: int) -> str:
        return self.take(self.count(what, most)).decode(errors="replace")


Header = tuple[dict[str, Any], dict[str, GGUFTensor]]


def _read_header(path: Source) -> Header:
    try:
        if isinstance(path, RemoteFile):
            (metadata, tensors), size = _fetch_header(path), path.size
        else:
            (metadata, tensors), size = _map_header(path), path.stat().st_size
    except _HeaderError as error:
        raise OSError(f"{path} is damaged or incomplete: its header cannot be read, as {error}.") from None
    if (end := max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)) > size:
        raise OSError(f"{path} is incomplete: it has {size:,} bytes, and its tensors need {end:,}. Download it again.")
    return metadata, tensors


def _map_header(path: Path) -> Header:
    with path.open("rb") as file:
        _check_start(path, file.read(32))
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(path, _Cursor(data))


def _fetch_header(file: RemoteFile) -> Header:
    data = b""
    for size in REMOTE_HEADER_BYTES:
        data += file.read(len(data), size - len(data))
        _check_start(file, data[:32])
        try:
            return _parse(file, _Cursor(data))
        except _UnfinishedHeaderError:
            if len(data) == file.size:
                break
    raise _UnfinishedHeaderError(len(data))


def _check_start(path: Source, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise OSError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself.")
    if not start.startswith(b"GGUF"):
        advice = "Give a GGUF file, or a folder that holds config.json and the weights."
        raise OSError(f"{path} is a file, but not a GGUF file: it begins with {start[:4]!r}. {advice}")
    if int.from_bytes(start[4:8], "big") in VERSIONS:
        raise ValueError(f"{path} is a GGUF file for big-endian machines, which is not supported.")
    if (version := int.from_bytes(start[4:8], "little")) not in VERSIONS:
        raise ValueError(f"{path} has GGUF version {version}. Versions 2 and 3 are supported.")


def _parse(path: Source, cursor: _Cursor) -> Header:
    cursor.position = 8  # past the magic and the version
    tensor_count = cursor.count("tensors", MAX_ENTRIES)
    key_count = cursor.count("keys", MAX_ENTRIES)
    metadata = {}
    for _ in range(key_count):
        key = cursor.name()
        metadata[key] = cursor.value()
    entries: list[tuple[Any, ...]] = []
    for _ in range(tensor_count):
        name = cursor.name()
        shape = cursor.numbers("Q", cursor.count("sides of a tensor", MAX_SIDES, width=4))[::-1]
        entries.append((name, shape, *cursor.numbers("I"), *cursor.numbers("Q")))
    alignment = _value_of(path, metadata, "general.alignment", Count, DEFAULT_ALIGNMENT)
    start = cursor.position + -cursor.position % alignment

    tensors: dict[str, GGUFTensor] = {}
    end = start
    for name, shape, kind, offset in sorted(entries, key=lambda entry: entry[-1]):
        if kind not in GGML_QUANT_SIZES:
            raise ValueError(f"The tensor {name} of {path} has the type {kind}, which the gguf package does not know.")
        tensor = GGUFTensor(path, start + offset, GGMLQuantizationType(kind), shape)
        is_whole_blocks = shape and shape[-1] % GGML_QUANT_SIZES[kind][0] == 0
        if name in tensors or tensor.offset < end or not is_whole_blocks or 0 in shape:
            raise OSError(f"{path} is damaged: the entry of its tensor {name} is wrong.")
        tensors[name], end = tensor, tensor.offset + tensor.nbytes
    return metadata, tensors
