"""Writing new weights where no trainer will change them: tensors as they come, or copies of a checkpoint's files.

Both ways may be given a `spare` folder from an earlier time, whose files they move and write over. That is several
times faster than writing new ones, as the system already has their pages.
"""

import itertools
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from tercet.checkpoints.digests import WatchedFiles
from tercet.checkpoints.files import shard_names

if TYPE_CHECKING:
    from torch import Tensor

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
HEADER_BYTES = 1 << 16  # kept free at the start of each file, with the eight bytes of the header's length
COPY_BYTES = 1 << 20
MAX_NAME_LENGTH = 1024
TYPE_NAMES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "bool": "BOOL",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
}


def copy_checkpoint(source: Path, folder: Path, spare: Path | None = None) -> None:
    """Of a checkpoint's folder, or of one safetensors file. Raises `ValueError` or `OSError`."""
    files = _weight_files(source)
    watched = WatchedFiles(files)
    for number, file in enumerate(files):
        with file.open("rb") as original, _open_new(folder / f"{number}.safetensors", spare) as copy:
            shutil.copyfileobj(original, copy, COPY_BYTES)
            copy.truncate()
    watched.check()
    if (source / "config.json").is_file():
        shutil.copyfile(source / "config.json", folder / "config.json")


def write_tensors(pairs: Iterable[tuple[str, Any]], folder: Path, spare: Path | None = None) -> None:
    """As safetensors files, beside any from earlier calls. Each tensor is written before the next is asked for.

    So a trainer may gather its tensors one at a time, into one buffer. safetensors' own writer needs them all at once.
    """
    names: set[str] = set()
    paths = (folder / f"{number}.safetensors" for number in itertools.count(len(list(folder.iterdir()))))
    shard = _Shard(_open_new(next(paths), spare))
    try:
        for pair in pairs:
            name, tensor = _checked(pair)
            if name in names:
                raise ValueError(f"The tensor {name} is given twice.")
            names.add(name)
            if not shard.add(name, tensor):
                shard.close()
                shard = _Shard(_open_new(next(paths), spare))
                shard.add(name, tensor)
    finally:
        shard.close()
    if not names:
        raise ValueError("There are no tensors in them. An iterator can be read only once.")


def _open_new(path: Path, spare: Path | None) -> BinaryIO:
    """The caller cuts off what is left of a spare file's bytes."""
    if spare is not None and (spare / path.name).is_file():
        return (spare / path.name).rename(path).open("r+b")
    return path.open("wb")


class _Shard:
    """The header comes last, into the room that was left for it. The format lets it end in spaces."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._file.seek(HEADER_BYTES)
        self._entries: list[str] = []
        self._header_bytes = 8 + len("{}")
        self._data_bytes = 0

    def add(self, name: str, tensor: "Tensor") -> bool:
        """False if the header has no room for it, or if it would not be aligned."""
        import torch

        end = self._data_bytes + tensor.nbytes
        kind = TYPE_NAMES[str(tensor.dtype).removeprefix("torch.")]
        entry = json.dumps({name: {"dtype": kind, "shape": tensor.shape, "data_offsets": [self._data_bytes, end]}})
        if self._header_bytes + len(entry) > HEADER_BYTES or self._data_bytes % tensor.itemsize:
            return False
        self._file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        self._entries.append(entry[1:-1])
        self._header_bytes += len(entry)
        self._data_bytes = end
        return True

    def close(self) -> None:
        with self._file as file:
            file.truncate()
            header = f"{{{','.join(self._entries)}}}".ljust(HEADER_BYTES - 8)
            file.seek(0)
            file.write(len(header).to_bytes(8, "little") + header.encode())


def _checked(pair: Any) -> tuple[str, "Tensor"]:
    import numpy as np
    import torch

    is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)
    if not is_pair or len(pair[0]) > MAX_NAME_LENGTH:
        raise ValueError("Give pairs of a name and a tensor, as from a model's named_parameters().")
    name, tensor = pair
    if isinstance(tensor, np.ndarray):
        tensor = torch.from_numpy(tensor.copy())
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} is a {type(tensor).__name__}, and not a tensor.")
    if hasattr(tensor, "full_tensor"):
        raise ValueError(f"{name} is spread over several processes. Give its full_tensor().")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"{name} is sparse, or is on the meta device and so has no values.")
    if str(tensor.dtype).removeprefix("torch.") not in TYPE_NAMES:
        raise ValueError(f"{name} is {tensor.dtype}. Give it in a float type with 16 bits or more.")
    return name, tensor.detach()


def _weight_files(source: Path) -> list[Path]:
    if source.suffix == ".safetensors" and source.is_file():
        return [source]
    if (source / SINGLE_FILE).is_file():
        return [source / SINGLE_FILE]
    if (source / INDEX_FILE).is_file():
        return [source / shard for shard in shard_names(source / INDEX_FILE)]
    if (source / "adapter_config.json").is_file():
        raise ValueError(f"{source} holds an adapter. Merge it into the model, or ask for it with lora_request.")
    if not source.exists():
        raise ValueError(f"There is no folder {source}.")
    raise ValueError(f"{source} has no {SINGLE_FILE} and no {INDEX_FILE}. Formats that hold pickles are not read.")


def tensor_names(file: Path) -> set[str]:
    """Raises `ValueError` if the file is no whole safetensors file."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "numpy") as opened:
            return set(opened.keys())
    except SafetensorError as error:
        raise ValueError(f"One of their files is damaged or incomplete: {error}") from None
