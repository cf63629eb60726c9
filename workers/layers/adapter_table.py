"""The adapters that a model holds: checking one against the model, and putting it at an index.

A request carries its adapter's digest, which starts the chain of block hashes. Workers read an
adapter from a copy in a folder that the launcher owns, so it outlasts the caller's files, the
workers and the core. An adapter that is given as the model is merged by the loader instead.

Each linear layer adds the change before its activation. On a GPU that is two grouped products. The
C kernels have an operation for it, as their panels would pad a rank of 16 to twice its size.
"""

import re
from pathlib import Path

import torch

from tercet.checkpoints.adapters import CONFIG_FILE, adapter_files, copy_adapter
from tercet.checkpoints.digests import WatchedFiles
from tercet.core.config import MAX_RANK, EngineConfig
from tercet.core.protocol.messages import Adapter
from tercet.workers import progress
from tercet.workers.layers.builder import Builder
from tercet.workers.layers.linear import AdaptedLinear, Origin
from tercet.workers.loader.checkpoint import open_checkpoint
from tercet.workers.loader.formats.detect import find_scheme, open_weights
from tercet.workers.loader.lora_weights import Delta, StoredAdapter, plain_name, refusal
from tercet.workers.loader.tensors import Tensors

DEFAULT_RANK = 16
SERVE_ALONE = "Give the adapter as the model, and it is merged into the weights."
# Two copies of a layer differ by less than this share of its length. AWQ also moves scales from one layer to another.
ROUNDING, QUANTIZED_ROUNDING = 0.005, 0.9
# What a name on the hub says of a copy's publisher, and from where on it speaks only of its format.
PUBLISHER = re.compile(r".*/(meta|nvidia)?")
FORMAT = re.compile(r"[-_.:](hf|gguf|awq|gptq|bnb|unsloth|autoround|quantized|(int|bf|fp|mxfp|[qw])\d|\d+bit).*")


class Adapters:
    def __init__(self, build: Builder, whole: Builder, base_files: WatchedFiles) -> None:
        """`whole` has built every stage of a pipeline, so that all stages refuse the same adapters."""
        self._layers, self._tensors, self._checkpoint = build.adapted, build.tensors, build.checkpoint
        self._reading_base: dict[int, Adapter] = {}  # by index
        self._config = build.config
        self._shapes = {plain_name(origin.name): origin.shape for origin in _origins(whole.adapted)}
        self._base_files = base_files
        self._store: Path | None = None
        self._named_copies: dict[str, Path] = {}  # by digest
        self._accepted: set[str] = set()  # digests; a check may read the files of a base model, which may change
        self.named: list[Adapter] = []
        self.allocated_bytes = 0  # all that the layers have taken, so it changes whenever their tensors do

    def start(self, store: Path | None) -> None:
        """Check the `lora_modules`, and make room before the KV pool takes the rest of the memory.

        Their files are copied to `store`, so that later workers find them as they were.
        """
        config = self._config
        self._store = store
        if config.max_lora_rank or not config.lora_modules:
            self.allocated_bytes += sum(layer.make_room(config.max_lora_rank or DEFAULT_RANK) for layer in self._layers)
        for index, (name, path) in enumerate(config.named_adapters.items()):
            try:
                stored = self._read_named(path, f"named-{index}")
                self._make_room(stored)
            except (ValueError, OSError) as error:
                raise ValueError(f"{refusal(repr(name))} {error}") from None
            self.named.append(Adapter(name, path, stored.digest))

    def load(self, index: int, adapter: Adapter) -> str | None:
        """Returns what is wrong, if the adapter cannot be used."""
        self._reading_base.pop(index, None)
        try:
            stored = self._read(adapter)
            reads_base = any(delta.magnitudes is not None for delta in stored.deltas.values())  # as DoRA does
            if reads_base:
                self._base_files.check()
            self._make_room(stored)
            for layer in self._layers:
                layer.fill(index, _deltas_for(layer, stored), self._tensors)
                progress.tick()
            if reads_base:
                self._base_files.check()
                self._reading_base[index] = adapter
        except (ValueError, OSError) as error:
            return f"{refusal(repr(adapter.name))} {error}"
        except (MemoryError, torch.OutOfMemoryError):
            return f"{refusal(repr(adapter.name))} There is no memory left for it. Set max_lora_rank at the start."
        return None

    def follow_base(self, tensors: Tensors, files: WatchedFiles) -> None:
        """The model's weights have changed, and DoRA's gains depend on them. `files` are those of the `tensors`."""
        self._tensors = tensors
        self._base_files = files
        for index, adapter in list(self._reading_base.items()):
            if error := self.load(index, adapter):
                raise ValueError(error)

    def _read_named(self, path: str, copy_name: str) -> StoredAdapter:
        if self._store is None:
            return StoredAdapter(*adapter_files(path))
        copy = self._store / copy_name
        if not (copy / CONFIG_FILE).is_file():
            copy_adapter(path, self._store, copy_name)
        stored = StoredAdapter(*adapter_files(str(copy)))
        self._named_copies[stored.digest] = copy
        return stored

    def _read(self, adapter: Adapter) -> StoredAdapter:
        path = adapter.path
        if self._store is not None:
            copy = self._named_copies.get(adapter.digest, self._store / adapter.digest)
            if (copy / CONFIG_FILE).is_file():
                path = str(copy)
        stored = StoredAdapter(*adapter_files(path))
        if stored.digest != adapter.digest:
            raise ValueError("Its files have changed since it was asked for. Load it again.")
        return stored

    def _make_room(self, stored: StoredAdapter) -> None:
        if stored.digest not in self._accepted:
            self._check(stored)
            self._accepted.add(stored.digest)
        for layer in self._layers:
            deltas = [delta for delta in _deltas_for(layer, stored) if delta is not None]
            rank = max((len(delta.down) for delta in deltas), default=0)
            self.allocated_bytes += layer.make_room(rank, has_gains=any(d.magnitudes is not None for d in deltas))

    def _check(self, stored: StoredAdapter) -> None:
        most = self._config.max_lora_rank or MAX_RANK
        for name, delta in stored.deltas.items():
            if name in self._shapes:
                delta.check(*self._shapes[name])
            elif delta.up.any() or delta.magnitudes is not None:  # such as a vision tower's, which text never trained
                raise ValueError(self._why_not_beside_others(name, delta))
            if len(delta.down) > most:
                raise ValueError(f"Its rank is {len(delta.down):,}, and max_lora_rank allows {most:,}.")
        if stored.replaced:
            raise ValueError(
                f"It replaces {min(stored.replaced)}, as with modules_to_save or trained biases, so it cannot run "
                f"beside other adapters. {SERVE_ALONE}"
            )
        if (base := stored.config.base_model_name_or_path) and self._is_another_model(base):
            raise ValueError(
                f"It is for another base model, {base[:256]}. To use it all the same, remove base_model_name_or_path "
                f"from its {CONFIG_FILE}."
            )

    def _why_not_beside_others(self, name: str, delta: Delta) -> str:
        if name == "lm_head" or f"{name}.weight" in map(plain_name, self._tensors.names):
            return f"It changes {delta.layer}, which requests with different adapters must share. {SERVE_ALONE}"
        return f"It is for another base model: this one has no layer {delta.layer}."

    def _is_another_model(self, base: str) -> bool:
        """Models of one shape are told apart by a layer's weights if both are here, and else by their names."""
        ours = self._checkpoint.options.model
        if self._config.load_format == "dummy" or base == ours:
            return False
        if not Path(base, "config.json").is_file():
            are_on_hub = all(
                re.fullmatch(r"\w[\w.-]*/[\w.:-]+", name) and not Path(name).exists() for name in (base, ours)
            )
            return are_on_hub and _without_format(base) != _without_format(ours)
        try:
            other, origin = open_checkpoint(EngineConfig(model=base)), _origins(self._layers)[0]
            theirs = origin.whole_layer(open_weights(other, find_scheme(other))[0])
        except (ValueError, OSError):  # nothing can be learnt from it
            return False
        rounding = QUANTIZED_ROUNDING if other.is_quantized or self._checkpoint.is_quantized else ROUNDING
        return bool((origin.whole_layer(self._tensors) - theirs).norm() > rounding * theirs.norm())


def _origins(layers: list[AdaptedLinear]) -> list[Origin]:
    return [part.origin for layer in layers for part in layer.parts if part.origin is not None]


def _deltas_for(layer: AdaptedLinear, stored: StoredAdapter) -> list[Delta | None]:
    return [None if part.origin is None else stored.deltas.get(plain_name(part.origin.name)) for part in layer.parts]


def _without_format(name: str) -> str:
    return re.sub(r"[\W_]", "", FORMAT.sub("", PUBLISHER.sub("", name.lower())))
