"""The checkpoint that the engine started with, and which of its tensors an update may replace."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from tercet.checkpoints.digests import WatchedFiles
from tercet.checkpoints.pooling_recipe import Normalize
from tercet.core.config import EngineConfig
from tercet.ops import Ops
from tercet.workers.layers import Builder, Embedding
from tercet.workers.loader.checkpoint import Checkpoint
from tercet.workers.loader.formats.detect import has_old_config
from tercet.workers.loader.tensors import BlankTensors, ReadTensors, Tensors
from tercet.workers.models.load import family_of
from tercet.workers.parallel import Parallel
from tercet.workers.weights.names import Renamer, blanks_of
from tercet.workers.weights.objects import objects_in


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
