"""A checkpoint's files, in a folder or on the hub. It does without transformers, whose import takes seconds."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from tercet.checkpoints.adapters import adapter_files, base_model, is_adapter
from tercet.checkpoints.digests import content_digest
from tercet.checkpoints.files import WEIGHT_FILES, HubUnreachableError, file_names, find_file, hub_file, shard_names
from tercet.checkpoints.gguf.locate import find_gguf
from tercet.checkpoints.model_config import merged
from tercet.checkpoints.pooling_recipe import Normalize, Recipe, only_listed, read_recipe
from tercet.checkpoints.remote import RemoteFile, Source, hub_source
from tercet.checkpoints.tokenizer import open_tokenizer
from tercet.core.config import EngineConfig
from tercet.workers.loader.lora_weights import StoredAdapter, refusal
from tercet.workers.loader.tensors import StoredTensors, Tensors

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
LAYER_FILES = ("model.safetensors", "pytorch_model.bin")  # one of them is in the folder of each of a recipe's layers
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
ORIGIN_KEYS = ("_name_or_path", "transformers_version")  # these say who saved a config, and nothing of the model


class Checkpoint:
    image_processor: dict[str, Any] | None = None  # its settings, where no file has them

    is_updated = False  # a trainer has replaced tensors of it

    def __init__(self, options: EngineConfig, folder: Path, commit: str | None, config: dict[str, Any]) -> None:
        self.options = options
        self.folder = folder
        self.commit = commit  # on the hub, so that all files are of one revision
        self.config = merged(config, options.hf_overrides)
        self.adapter: StoredAdapter | None = None  # to be merged in; `options` then name its base model

    @property
    def model_type(self) -> str:
        return str(self.config["model_type"])

    @property
    def text_config(self) -> dict[str, Any]:
        """The part of `config` that describes the decoder."""
        return self.config.get("text_config") or self.config.get("decoder") or self.config

    @property
    def dtype(self) -> torch.dtype:
        """The type that the config says the weights are stored in."""
        names = (config.get(key) for config in (self.config, self.text_config) for key in ("dtype", "torch_dtype"))
        return DTYPES.get(str(next(filter(None, names), "")), torch.float32)

    @property
    def prefers_float16(self) -> bool:
        return self.dtype == torch.float16

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """As in transformers, config.json's settings count only where there is no generation_config.json."""
        dummy = self.options.load_format == "dummy"
        try:
            path = self.file("generation_config.json", download=not dummy)
        except HubUnreachableError:  # so that a cached model without one loads offline
            if "generation_config.json" in file_names(self.options.model, self.commit):
                raise
            path = None
        return read_json(path) if path else _legacy_generation_config(self.config, self.text_config)

    @cached_property
    def recipe(self) -> Recipe | None:
        """How the model embeds or classifies. None for one that generates."""
        options, file = self.options, self.file
        finder = only_listed(file, options.model, self.commit, self.config) if self.commit else file
        return read_recipe(self.config, finder, options.convert, self._vocabulary)

    def _vocabulary(self) -> dict[str, int]:
        options = self.options
        name, revision = (options.tokenizer, None) if options.tokenizer else (options.model, options.revision)
        return dict(open_tokenizer(name, revision, options.trust_remote_code).get_vocab())

    @property
    def needs_logits(self) -> bool:
        return self.recipe is None or self.recipe.head == "logits"

    @property
    def decoder_start(self) -> int:
        for key in ("decoder_start_token_id", "bos_token_id"):
            for config in (self.generation_config, self.config, self.text_config):
                if isinstance(token := config.get(key), int):
                    return token
        raise ValueError(f"{self.options.model} has no decoder_start_token_id. Give one in hf_overrides.")

    def file(self, name: str, *, download: bool = True) -> Path | None:
        """None if the checkpoint has no such file."""
        if (path := self.folder / name).is_file():
            return path
        return hub_file(self.options.model, name, self.commit) if self.commit and download else None

    @property
    def has_image_processor(self) -> bool:
        return self.image_processor is not None or any(map(self.file, PROCESSOR_FILES))

    @property
    def quantization_config(self) -> Any:
        keys, configs = ("quantization_config", "quantization"), (self.config, self.text_config)
        return next(filter(None, (config.get(key) for key in keys for config in configs)), None)

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization_config)

    @property
    def rounds_to_fp8(self) -> bool:
        """For a quantised checkpoint, quantization="fp8" only names its format."""
        return self.options.quantization == "fp8" and not self.is_quantized

    def digest(self) -> str:
        """Equal for copies of one checkpoint that are loaded alike, wherever they lie."""
        options = self.options
        parts = {
            "config": {key: value for key, value in self.config.items() if key not in ORIGIN_KEYS},
            "files": [content_digest(file) for file in self.model_files()],
            "seed": options.seed if options.load_format == "dummy" else None,
            "adapter": self.adapter and self.adapter.digest,
            "int8": options.quantization == "int8",
            "fp8": self.rounds_to_fp8,
            "recipe": msgspec.to_builtins(self.recipe),
        }
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    def model_files(self) -> list[Path]:
        """Those that the model's numbers come from. Downloads them, if they are not here yet."""
        if self.options.load_format == "dummy":
            return []
        files = self.weight_files()
        for layer in self.recipe.layers if self.recipe else ():
            if not isinstance(layer, Normalize):
                stored = (self.file(f"{layer.path}/{name}") for name in LAYER_FILES)
                files = [*files, *itertools.islice(filter(None, stored), 1)]
        return files

    def open_tensors(self) -> Tensors:
        """Downloads the weights, if they are not here yet."""
        return StoredTensors(self.weight_files())

    def preview_tensors(self) -> Tensors | None:
        """Blanks with the names, shapes and types of safetensors that are still on the hub. None for any others."""
        model, (single, index) = self.options.model, WEIGHT_FILES[:2]
        if not self.commit or self.file(single, download=False):
            return None
        listed = file_names(model, self.commit, enough=WEIGHT_FILES)
        names = [single] if single in listed else []
        if not names and index in listed and (path := self.file(index)):
            names = shard_names(path)
        sources = [hub_source(model, name, self.commit) for name in names]
        if None in sources or not any(isinstance(source, RemoteFile) for source in sources):
            return None
        return StoredTensors(list(filter(None, sources)))

    def weight_files(self) -> list[Path]:
        found = (self.file(name, download=download) for download in (False, True) for name in WEIGHT_FILES)
        if (path := next(filter(None, found), None)) is None:
            raise OSError(f"{self.options.model} has no weights: found none of {', '.join(WEIGHT_FILES)}.")
        if path.suffix != ".json":
            return [path]
        shards = {name: self.file(name) for name in shard_names(path)}
        if missing := [name for name, shard in shards.items() if shard is None]:
            raise OSError(f"{self.options.model} lacks {missing[0]}, which {path.name} lists.")
        return list(filter(None, shards.values()))


class GGUFCheckpoint(Checkpoint):
    is_quantized = True
    prefers_float16 = False  # its types say how it was converted, and nothing of the range that it was trained in

    def __init__(self, options: EngineConfig, shards: Sequence[Source]) -> None:
        from tercet.checkpoints.gguf.model import GGUFModel
        from tercet.checkpoints.gguf.vocabulary import check_vocabulary

        self._model = GGUFModel(shards)
        self._tensors: Tensors | None = None
        if not (options.tokenizer or options.skip_tokenizer_init):
            check_vocabulary(self._model.file)
        if (kind := options.hf_overrides.get("model_type")) not in (None, self._model.config["model_type"], "mistral"):
            raise ValueError(f"hf_overrides cannot give a GGUF file the model_type {kind!r}.")
        if options.limit_mm_per_prompt.get("image") != 0 and options.convert != "embed":
            self._model.take_pictures(options.model, options.revision, options.mmproj)
        elif options.mmproj:
            raise ValueError("mmproj is for pictures, which limit_mm_per_prompt or convert turns off. Leave it out.")
        super().__init__(options, Path(options.model), None, {})
        self.config, self.image_processor = self._model.overridden(options.hf_overrides), self._model.image_processor
        self.generation_config = self._model.generation_config
        self.mtp_names = self._model.mtp_views.keys()

    def file(self, name: str, *, download: bool = True) -> None:
        """What lies beside a GGUF file is no part of it."""

    def weight_files(self) -> list[Path]:
        if self._tensors is None:
            from tercet.workers.loader.formats.gguf import GGUFTensors

            self._tensors = GGUFTensors(self._model)  # which may refuse a type, so it comes before the download
        return self._model.file.download()

    def open_tensors(self) -> Tensors:
        self.weight_files()
        assert self._tensors is not None
        return self._tensors


def open_checkpoint(config: EngineConfig) -> Checkpoint:
    """Read the config. Of a model on the hub nothing else is downloaded yet."""
    if not is_adapter(config.model, config.revision):
        return _open_model(config)
    base, revision = base_model(config.model, config.revision)
    try:
        adapter = StoredAdapter(*adapter_files(config.model, config.revision))
        if base != config.model and is_adapter(base, revision):
            raise ValueError(f"Its base model, {base}, is an adapter too.")
    except ValueError as error:
        raise ValueError(f"{refusal(config.model)} {error}") from None
    try:
        checkpoint = _open_model(replace(config, model=base, revision=revision))
    except OSError as error:
        raise OSError(f"The base model of the adapter {config.model} cannot be found. {error}") from None
    checkpoint.adapter = adapter
    if adapter.vocab_size is not None:
        checkpoint.text_config["vocab_size"] = adapter.vocab_size
    return checkpoint


def _open_model(config: EngineConfig) -> Checkpoint:
    if shards := find_gguf(config.model, config.revision):
        return GGUFCheckpoint(config, shards)
    if config.mmproj:
        raise ValueError(f"mmproj is for a model in GGUF, which {config.model} is not. Leave it out.")
    if (path := find_file(config.model, "config.json", config.revision)) is None:
        raise OSError(f"{config.model} has no config.json and no GGUF file, so it is not a checkpoint.")
    checkpoint = checkpoint_beside(path, config)
    if "model_type" not in checkpoint.config:
        raise ValueError(f"The config.json of {config.model} names no model_type.")
    return checkpoint


def checkpoint_beside(config_file: Path, options: EngineConfig) -> Checkpoint:
    folder = config_file.parent
    commit = None if Path(options.model).expanduser().is_dir() else folder.name  # the hub's cache names it so
    return Checkpoint(options, folder, commit, read_json(config_file))


def _legacy_generation_config(config: dict[str, Any], text_config: dict[str, Any]) -> dict[str, Any]:
    """The settings in an old config.json, less two of the library's own defaults, which it wrote into every one."""
    given = {key: value for part in (text_config, config) for key, value in part.items() if value is not None}
    return {key: value for key, value in given.items() if (key, value) not in [("max_length", 20), ("top_k", 50)]}


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None
