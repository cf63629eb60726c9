"""The models in Ollama's store, which is only ever read.

A manifest lies at `manifests/HOST/NAMESPACE/MODEL/TAG`, or the same under `manifests-v2`. It lists
layers by their digests, and each layer is a file in `blobs`.
"""

import os
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

T = TypeVar("T")

MANIFEST_FOLDERS = ("manifests", "manifests-v2")  # where both have a name, the later holds
PUBLIC_HOSTS = ("registry.ollama.ai", "ollama.com")
DEFAULT_NAMESPACE = "library"
DEFAULT_TAG = "latest"
SYSTEM_STORE = "/usr/share/ollama/.ollama/models"  # of the service that Ollama installs on Linux
LAYER_TYPE = "application/vnd.ollama.image."
# Layers that change a model's answers, and that Tercet cannot apply.
UNSUPPORTED_LAYERS = {"adapter": "an adapter", "messages": "example messages", "tensor": "weights for MLX"}

Digest = Annotated[str, Meta(pattern=r"^sha256[:-][0-9a-fA-F]{64}$")]


class OllamaLayer(Struct, rename="camel"):
    media_type: str
    digest: Digest


class OllamaManifest(Struct):
    layers: list[OllamaLayer] | None = None
    manifests: "list[OllamaManifest] | None" = None  # of a list: one for each of Ollama's runners
    digest: Digest | None = None  # of a list's entry that stands in a blob of its own
    runner: str = ""


class OllamaModel(Struct):
    weights: Path  # a GGUF file
    projector: Path | None
    system: str | None
    parameters: dict[str, Any]


def default_store() -> Path:
    if folder := os.environ.get("OLLAMA_MODELS"):
        return Path(folder).expanduser()
    own = Path.home() / ".ollama" / "models"
    if is_store(own) or not is_store(Path(SYSTEM_STORE)):
        return own
    return Path(SYSTEM_STORE)


def is_store(folder: Path) -> bool:
    return os.path.isdir(folder / "blobs") and any(os.path.isdir(folder / name) for name in MANIFEST_FOLDERS)


def manifests_in(store: Path) -> dict[str, Path]:
    """By the names that `ollama list` shows."""
    found = {}
    for folder in MANIFEST_FOLDERS:
        for path in sorted((store / folder).glob("*/*/*/[!.]*")):
            host, namespace, model, tag = path.parts[-4:]
            parts = [host.replace("%3A", ":"), namespace, model]
            if host in PUBLIC_HOSTS:
                parts = [model] if namespace == DEFAULT_NAMESPACE else [namespace, model]
            if path.is_file():
                found[f"{'/'.join(parts)}:{tag}"] = path
    return found


def with_tag(name: str) -> str:
    """Ollama takes a name without a tag for its `latest`."""
    return name if ":" in name.rpartition("/")[2] else f"{name}:{DEFAULT_TAG}"


def without_default_tag(name: str) -> str:
    return name.removesuffix(f":{DEFAULT_TAG}")


def read_model(store: Path, manifest_path: Path) -> OllamaModel:
    """Raises `ValueError` or `OSError`."""
    blobs = {}
    for layer in _gguf_manifest(store, _decoded(manifest_path, OllamaManifest)).layers or ():
        kind = layer.media_type.removeprefix(LAYER_TYPE)
        if kind in UNSUPPORTED_LAYERS:
            raise ValueError(f"It has {UNSUPPORTED_LAYERS[kind]}, which Tercet cannot take from Ollama's store.")
        blobs[kind] = _blob(store, layer.digest)
    if "model" not in blobs:
        raise ValueError("It has no weights in the store, as a model that runs in Ollama's cloud has none.")
    if not blobs["model"].is_file():
        raise ValueError(f"Its weights, {blobs['model']}, are missing. Pull it again.")
    model = OllamaModel(blobs["model"], blobs.get("projector"), None, {})
    if "system" in blobs:
        model.system = blobs["system"].read_text(encoding="utf-8")
    if "params" in blobs:
        model.parameters = _decoded(blobs["params"], dict[str, Any])
    return model


def _gguf_manifest(store: Path, manifest: OllamaManifest) -> OllamaManifest:
    by_runner = {each.runner: each for each in manifest.manifests or ()}
    chosen = by_runner.get("llamacpp") or by_runner.get("ollama") or manifest
    if chosen.digest and not chosen.layers:
        return _decoded(_blob(store, chosen.digest), OllamaManifest)
    return chosen


def _blob(store: Path, digest: str) -> Path:
    return store.absolute() / "blobs" / digest.replace(":", "-")


def _decoded(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
