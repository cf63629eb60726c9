"""The files of a LoRA adapter, as peft saves them, and the base model that they name."""

import contextlib
import hashlib
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from tercet.checkpoints.files import WEIGHT_FILES, file_names, find_file

CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def is_adapter(model: str, revision: str | None) -> bool:
    return CONFIG_FILE in file_names(model, revision, enough=(*WEIGHT_FILES, CONFIG_FILE))


def adapter_files(path: str, revision: str | None = None) -> tuple[Path, Path]:
    """The config and the weights. Those of an adapter on the hub are downloaded."""
    if (config := find_file(path, CONFIG_FILE, revision)) is None:
        raise OSError(f"{path} has no {CONFIG_FILE}, so it is not an adapter.")
    found = (find_file(path, name, revision) for name in ADAPTER_WEIGHT_FILES)
    if (weights := next(filter(None, found), None)) is None:
        raise OSError(f"{path} has no weights: found neither {' nor '.join(ADAPTER_WEIGHT_FILES)}.")
    return config, weights


def copy_adapter(path: str, store: Path, name: str | None = None) -> str:
    """Copy an adapter to a folder in `store`, which is named by its digest unless it has a `name`. Returns the digest.

    That folder is filled only once, even if several processes do this at the same time.
    """
    contents = {file.name: file.read_bytes() for file in adapter_files(path)}
    digest = adapter_digest(*contents.values())
    with tempfile.TemporaryDirectory(dir=store) as unfinished:
        for file_name, data in contents.items():
            Path(unfinished, file_name).write_bytes(data)
        with contextlib.suppress(OSError):  # it is there already
            Path(unfinished).rename(store / (name or digest))
    return digest


def adapter_digest(config: bytes, weights: bytes) -> str:
    digest = hashlib.sha256(config)
    digest.update(weights)
    return digest.hexdigest()


def read_adapter_config(text: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text.decode("utf-8-sig"), type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"Its {CONFIG_FILE} is not a JSON object: {error}.") from None


def base_model(model: str, revision: str | None) -> tuple[str, str | None]:
    """The name and the revision of an adapter's base. Any other model is its own base, as is a folder that has both."""
    names = set(file_names(model, revision, enough=(*WEIGHT_FILES, CONFIG_FILE)))
    if CONFIG_FILE not in names or ("config.json" in names and names.intersection(WEIGHT_FILES)):
        return model, revision
    path, _ = adapter_files(model, revision)
    try:
        config = read_adapter_config(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"The adapter {model} cannot be used. {error}") from None
    if not (isinstance(base := config.get("base_model_name_or_path"), str) and base):
        raise ValueError(f"The adapter {model} names no base model. Set base_model_name_or_path in its {CONFIG_FILE}.")
    # A relative path was relative to where the training ran, which is often the folder that holds the adapter.
    places = (folder / base for folder in (Path(), path.parent, path.resolve().parent.parent))
    found = next((place for place in places if place.is_file() or (place / "config.json").is_file()), None)
    return base if found is None else str(found), config.get("revision")


def source_of(file: str, model: str, revision: str | None) -> tuple[str, str | None]:
    """Where to look for a file that an adapter may bring, and otherwise leaves to its base."""
    base = base_model(model, revision)
    return (model, revision) if base[0] != model and find_file(model, file, revision) else base
