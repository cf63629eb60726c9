"""A checkpoint's files, in a folder or on the hub. It does without transformers, whose import takes seconds."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors

from tercet.core.config import EngineConfig
from tercet.workers.loader.tensors import StoredTensors, Tensors

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class Checkpoint:
    def __init__(self, options: EngineConfig, folder: Path, commit: str | None) -> None:
        self.options = options
        self.folder = folder
        self.commit = commit  # on the hub, so that all files are of one revision
        self.config = _merged(_read_json(folder / "config.json"), options.hf_overrides)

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

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """As in transformers, config.json's settings count only where there is no generation_config.json."""
        dummy = self.options.load_format == "dummy"
        path = self.file("generation_config.json", download=not dummy)
        return _read_json(path) if path else _legacy_generation_config(self.config, self.text_config)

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
        return _from_hub(self.options.model, name, self.commit) if self.commit and download else None

    @property
    def is_quantized(self) -> bool:
        keys = ("quantization_config", "quantization")
        return any(config.get(key) for config in (self.config, self.text_config) for key in keys)

    def open_tensors(self) -> Tensors:
        """Downloads the weights, if they are not here yet."""
        return StoredTensors(self.weight_files())

    def weight_files(self) -> list[Path]:
        found = (self.file(name, download=download) for download in (False, True) for name in WEIGHT_FILES)
        if (path := next(filter(None, found), None)) is None:
            raise OSError(f"{self.options.model} has no weights: found none of {', '.join(WEIGHT_FILES)}.")
        if path.suffix != ".json":
            return [path]
        shards = {name: self.file(name) for name in sorted(set(_read_json(path).get("weight_map", {}).values()))}
        if missing := [name for name, shard in shards.items() if shard is None]:
            raise OSError(f"{self.options.model} lacks {missing[0]}, which {path.name} lists.")
        return list(filter(None, shards.values()))


def open_checkpoint(config: EngineConfig) -> Checkpoint:
    """Read the config. What the hub's cache holds is used as it is, without asking the hub for anything newer."""
    folder = Path(config.model).expanduser()
    if folder.is_dir():
        if config.revision:
            raise ValueError(f"revision applies to a model on the hub, but {config.model} is a folder.")
        path = folder / "config.json" if (folder / "config.json").is_file() else None
    elif folder.is_file():
        raise OSError(f"{config.model} is a file. Give a folder that holds config.json and the weights.")
    else:
        path = _from_hub(config.model, "config.json", config.revision)
    if path is None:
        raise OSError(f"{config.model} has no config.json, so it is not a checkpoint in transformers' format.")
    checkpoint = Checkpoint(config, path.parent, None if folder.is_dir() else path.parent.name)
    if "model_type" not in checkpoint.config:
        raise ValueError(f"The config.json of {config.model} names no model_type.")
    return checkpoint


def _from_hub(model: str, name: str, revision: str | None) -> Path | None:
    """None if the model has no such file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        if cached := try_to_load_from_cache(model, name, revision=revision):  # it also remembers what is absent
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(model, name, revision=revision))
    except errors.GatedRepoError:
        raise OSError(f"{model} is gated. Accept its terms on the hub, then log in or set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise OSError(f"{model} has no revision {revision!r}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise OSError(f"{model} is neither a folder nor a model on the hub. If it is private, set HF_TOKEN.") from None
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        unreachable = isinstance(error, errors.LocalEntryNotFoundError)
        if unreachable and name == "generation_config.json":  # so that a cached model without one loads offline
            return None
        if isinstance(error, errors.EntryNotFoundError) and not unreachable:
            return None
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise OSError(f"{model} is not a folder, and its {name} could not be fetched from the hub: {cause}") from None


def _legacy_generation_config(config: dict[str, Any], text_config: dict[str, Any]) -> dict[str, Any]:
    """The settings in an old config.json, less two of the library's own defaults, which it wrote into every one."""
    given = {key: value for part in (text_config, config) for key, value in part.items() if value is not None}
    return {key: value for key, value in given.items() if (key, value) not in [("max_length", 20), ("top_k", 50)]}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None


def _merged(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Objects are merged, so that one value of a nested config can be replaced."""
    return config | {
        key: _merged(config[key], value) if isinstance(value, dict) and isinstance(config.get(key), dict) else value
        for key, value in overrides.items()
    }
