"""A version of the weights as a checkpoint, which is read like any other, at a start or in a running worker."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from tercet.checkpoints.model_config import merged
from tercet.core.protocol.controls import WeightFile, WeightVersion
from tercet.workers.loader.checkpoint import Checkpoint, read_json
from tercet.workers.loader.tensors import ReadTensors, StoredTensors, Tensors
from tercet.workers.weights.names import NewTensor
from tercet.workers.weights.original import Original

ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
# The settings of a config that change a model's results and the shape of no tensor.
DECISIVE = re.compile(r"model_type|rope_theta|rope_type|.*_eps(ilon)?|.*_heads|hidden_act\w*|num_experts_per_tok")


class UpdatedCheckpoint(Checkpoint):
    is_updated = True

    def __init__(self, original: Original, version: WeightVersion) -> None:
        """Raises `ValueError` or `OSError` if the version does not fit the model."""
        vars(self).update(vars(original.checkpoint))
        self.original = original
        self.version = version
        self.kept = sorted(original.survey.used - self._new_tensors().keys())  # are read from the original's files
        if self.kept and not original.files:
            raise ValueError(f"{original.why_no_tensors} So an update must be complete, but this lacks {self.kept[0]}.")

    def digest(self) -> str:
        return self.version.digest

    def model_files(self) -> list[Path]:
        own = [Path(file.path) for files in self.version.updates for file in files]
        return own + self.original.files if self.kept else own

    def check_files(self) -> None:
        for files in self.version.updates:
            for file in files:
                _unchanged(file)

    def preview_tensors(self) -> None:
        """Nothing is left to download."""

    def open_tensors(self) -> Tensors:
        original = self.original
        new = self._new_tensors()
        stored = functools.cache(lambda: StoredTensors(original.files))
        tensors = {
            name: NewTensor(blank, functools.partial(lambda name: stored().raw(name), name))
            for name, blank in original.blanks.items()
        }
        tensors |= new
        readers = {name: tensor.read for name, tensor in tensors.items()}
        # Experts are packed together, so they must have one type even if an update has replaced only some.
        experts = {name: tensor for name, tensor in tensors.items() if ONE_EXPERT.search(name)}
        if len({tensor.blank.dtype for tensor in experts.values()}) > 1:
            readers |= {name: functools.partial(_as_float32, tensor) for name, tensor in experts.items()}
        return ReadTensors(readers)

    def _new_tensors(self) -> dict[str, NewTensor]:
        """Made anew for each use, so that no file stays mapped."""
        original = self.original
        tensors: dict[str, NewTensor] = {}
        for files in self.version.updates:
            paths = [_unchanged(file) for file in files]
            for path in paths:
                if path.name == "config.json":
                    _check_config(merged(read_json(path), self.options.hf_overrides), self.config)
                elif path.suffix != ".safetensors":
                    raise ValueError(f"New weights must be in safetensors files, and {path.name} is none.")
            given = original.renamer([path for path in paths if path.suffix == ".safetensors"])
            for tied in original.survey.tied:
                if first := next((given[name] for name in tied if name in given), None):
                    given = {name: first for name in tied if name in original.blanks or name in tensors} | given
            tensors |= given
        return tensors


def _as_float32(tensor: NewTensor) -> Tensor:
    return tensor.read().float()


def _unchanged(file: WeightFile) -> Path:
    path = Path(file.path)
    if not path.is_file():
        raise OSError(f"A worker cannot find {path}. Workers on other machines must see that folder under that name.")
    found = path.stat()
    if (found.st_size, found.st_mtime_ns) != (file.size, file.modified_ns):
        raise OSError(f"{path} has changed since it was given as new weights.")
    return path


def _check_config(given: dict[str, Any], own: dict[str, Any]) -> None:
    ours = dict(_decisive_settings(own))
    for key, value in _decisive_settings(given):
        if ours.get(key, value) != value:
            raise ValueError(f"The new config.json has {value!r:.100} as its {key}, and the model has {ours[key]!r}.")


def _decisive_settings(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in config.items():
        if key == "rope_parameters" and isinstance(value, dict):  # older configs have these at the top
            yield from _decisive_settings(value, prefix)
        elif isinstance(value, dict):
            yield from _decisive_settings(value, f"{prefix}{key}.")
        elif value is not None and DECISIVE.fullmatch(key):
            yield prefix + key, value
