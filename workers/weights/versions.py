"""A version of the weights as a checkpoint, which is read like any other, at a start or in a running worker."""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from tercet.checkpoints.config import merged
from tercet.checkpoints.digests import WatchedFiles
from tercet.checkpoints.pooling import Normalize
from tercet.core.config import EngineConfig
from tercet.core.protocol.controls import WeightFile, WeightVersion
from tercet.ops import Ops
from tercet.workers.layers import Builder, Embedding
from tercet.workers.loader.checkpoint import Checkpoint, read_json
from tercet.workers.loader.formats.detect import has_old_config
from tercet.workers.loader.tensors import AnyMatrix, BlankTensors, StoredTensors, Tensors
from tercet.workers.models.load import family_of
from tercet.workers.parallel import Parallel
from tercet.workers.weights.names import NewTensor, Renamer, blanks_of
from tercet.workers.weights.objects import objects_in

ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
# The settings of a config that change a model's results and the shape of no tensor.
DECISIVE = re.compile(r"model_type|rope_theta|rope_type|.*_eps(ilon)?|.*_heads|hidden_act\w*|num_experts_per_tok")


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


class UpdatedCheckpoint(Checkpoint):
    is_updated = True

    def __init__(self, original: "Original", version: WeightVersion) -> None:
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


class Survey(NamedTuple):
    """What a dry run of the whole model shows, so that all workers accept the same updates."""

    blanks: dict[str, Tensor]  # what an update may hold, on the meta device
    used: set[str]
    tied: set[tuple[str, ...]]


class Original:
    """The checkpoint that the engine started with. Its names are noted now, as a trainer may later remove its files."""

    def __init__(
        self, checkpoint: Checkpoint, ops: Ops, config: EngineConfig, watched: WatchedFiles | None = None
    ) -> None:
        self.checkpoint = checkpoint
        self._ops = ops
        self._config = config
        self._refusal = _why_not_updatable(checkpoint)
        self.why_no_tensors = "The engine has started with load_format='dummy'."
        self.files: list[Path] = []
        with self._noting_faults():
            self.files = [] if self._refusal else checkpoint.model_files()
        self.watched = watched or WatchedFiles(self.files)
        if all(file.suffix == ".safetensors" for file in self.files):  # others may have to be read whole
            _ = self._stored

    @cached_property
    def _stored(self) -> dict[str, Tensor]:
        with self._noting_faults():
            return blanks_of(self.files)
        return {}

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        """A worker may restart while a trainer writes over the files. A whole update does without them."""
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            self.why_no_tensors = f"The checkpoint that the engine started with cannot be read: {error}."
            self.files = []

    @property
    def blanks(self) -> dict[str, Tensor]:
        return self._stored or {name: self.survey.blanks[name] for name in sorted(self.survey.used)}

    @cached_property
    def renamer(self) -> Renamer:
        return Renamer(self.checkpoint, self.survey.blanks)

    @cached_property
    def survey(self) -> Survey:
        if self._refusal:
            raise ValueError(self._refusal)
        used: dict[str, Tensor] = {}

        def read(name: str) -> Tensor:
            used[name] = blank = self._stored[name]
            return torch.zeros((), dtype=blank.dtype).expand(blank.shape)

        tensors: Tensors = _NotingBlanks(self.checkpoint.dtype, used)
        if self._stored:
            tensors = ReadTensors({name: functools.partial(read, name) for name in self._stored})
        build = _SurveyingBuilder(self.checkpoint, tensors, self._ops, self._config)
        model = family_of(self.checkpoint)[0](build)
        modules = list(objects_in(model, torch.nn.Module))
        if modules and not self._stored:
            raise ValueError(
                f"{self.why_no_tensors} Then a model with parts on transformers' code takes no new weights."
            )
        if (whole := getattr(model, "model", None)) in modules:  # it runs on transformers' code
            build.tied |= {(source, copy) for copy, source in whole.all_tied_weights_keys.items()}

        blanks = used | self._stored
        for tied in build.tied:
            if present := [name for name in tied if name in blanks]:
                blanks = dict.fromkeys(tied, blanks[present[0]]) | blanks
        return Survey(blanks, set(used), build.tied)


class _SurveyingBuilder(Builder):
    def __init__(self, checkpoint: Checkpoint, tensors: Tensors, ops: Ops, config: EngineConfig) -> None:
        super().__init__(checkpoint, tensors, ops, config, Parallel(), dry_run=True)
        self.tied: set[tuple[str, ...]] = set()

    def table(self, name: str, rows: int, width: int, tied: Sequence[str] = (), *more: Any, **named: Any) -> Embedding:
        if tied:
            self.tied.add(tuple(f"{table}.weight" for table in dict.fromkeys([*tied, name])))
        return super().table(name, rows, width, tied, *more, **named)


class _NotingBlanks(BlankTensors):
    def __init__(self, dtype: torch.dtype, used: dict[str, Tensor]) -> None:
        super().__init__(dtype)
        self._used = used

    def read(self, name: str, *shape: int) -> Tensor:
        self._used[name] = torch.empty(shape, device="meta")
        return super().read(name, *shape)


def _why_not_updatable(checkpoint: Checkpoint) -> str | None:
    if checkpoint.is_quantized or has_old_config(checkpoint):
        return "A quantised checkpoint takes no new weights. Start from the float model, with quantization if you wish."
    if checkpoint.adapter is not None:
        return "An engine whose model is an adapter takes no new weights. Start it with the base model."
    if checkpoint.recipe and any(not isinstance(layer, Normalize) for layer in checkpoint.recipe.layers):
        return "A model whose modules.json lists layers with weights of their own takes no new weights."
    return None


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
