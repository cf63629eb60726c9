"""What a model's small files tell of it, so that it can be listed and chosen before it has ever been loaded."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tercet.checkpoints.adapters import base_model
from tercet.checkpoints.files import cached_names, find_file
from tercet.checkpoints.gguf.locate import find_gguf
from tercet.checkpoints.model_config import merged
from tercet.checkpoints.pooling_recipe import Recipe, only_listed, read_recipe
from tercet.checkpoints.tokenizer import open_tokenizer
from tercet.core.config import EngineConfig
from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.pooling import tasks_of
from tercet.frontend.api.json_text import Json, decode

SPEECH_TYPES = ("whisper",)
WEIGHT_SUFFIXES = (".safetensors", ".bin")  # a loader takes the first kind that it finds


@dataclass(frozen=True)
class ModelTraits:
    tasks: tuple[str, ...] = ()  # as `tasks_of` names them; empty if the files could not be read
    model_type: str = ""
    file_bytes: int = 0  # of the weights that are on this machine
    modified: float = 0.0  # when the newest of those files was written, in seconds since 1970
    context_length: int = 0  # 0 if it is not known
    takes_images: bool = False


def read_traits(options: EngineConfig) -> ModelTraits:
    """It may ask the hub for a config, but never for weights. Raises `OSError` or `ValueError`."""
    model, revision = base_model(options.model, options.revision)
    wants_images = options.limit_mm_per_prompt.get("image") != 0 and options.convert != "embed"
    if shards := find_gguf(model, revision):
        from tercet.checkpoints.gguf.model import GGUFModel

        gguf = GGUFModel(shards)
        if wants_images:
            gguf.take_pictures(model, revision, options.mmproj)
        config = gguf.overridden(options.hf_overrides)
        weights = [shard for shard in shards if isinstance(shard, Path)]
        find: Any = _no_file
    else:
        find = partial(find_file, model, revision=revision)
        path = find("config.json")
        if path is None:
            raise OSError(f"{model} has no config.json and no GGUF file, so it is not a checkpoint.")
        stored = decode(path.read_bytes(), str(path))
        if not isinstance(stored, dict):
            raise ValueError(f"{path} must hold an object.")
        config = merged(stored, options.hf_overrides)
        weights = _weight_files(path.parent)
        if cached_names(model, revision):
            find = only_listed(find, model, revision, stored)

    def vocabulary() -> dict[str, int]:
        if options.tokenizer:
            return dict(open_tokenizer(options.tokenizer, None, options.trust_remote_code).get_vocab())
        return dict(open_tokenizer(model, revision, options.trust_remote_code).get_vocab())

    recipe = read_recipe(config, find, options.convert, vocabulary)
    files = [file.stat() for file in weights]
    return ModelTraits(
        tasks=_tasks(config, recipe),
        model_type=str(config.get("model_type", "")),
        context_length=options.max_model_len or _context_length(config, recipe),
        takes_images=wants_images and "vision_config" in config,
        file_bytes=sum(file.st_size for file in files),
        modified=max((file.st_mtime for file in files), default=0.0),
    )


def with_engine_info(traits: ModelTraits, info: EngineInfo) -> ModelTraits:
    """A model that has been loaded knows best."""
    return replace(
        traits,
        tasks=tuple(tasks_of(info)),
        model_type=info.model_type,
        context_length=info.max_model_len,
        takes_images=info.max_images > 0 and not info.speech,
    )


def _context_length(config: Json, recipe: Recipe | None) -> int:
    length = (config.get("text_config") or config).get("max_position_embeddings")
    if not isinstance(length, int):
        return 0
    if recipe is not None and recipe.max_length:
        return min(length, recipe.max_length)
    return length


def _no_file(name: str) -> None:
    return None


def _weight_files(folder: Path) -> list[Path]:
    for suffix in WEIGHT_SUFFIXES:
        if files := [file for file in folder.glob(f"*{suffix}") if file.is_file()]:
            return files
    return []


def _tasks(config: Json, recipe: Recipe | None) -> tuple[str, ...]:
    if config.get("model_type") in SPEECH_TYPES:
        return ("transcribe",)
    if recipe is None:
        return ("generate",)
    if recipe.info.task == "embed" or _has_one_label(config, recipe):
        return (recipe.info.task, "score")
    return (recipe.info.task,)


def _has_one_label(config: Json, recipe: Recipe) -> bool:
    if recipe.head == "logits":
        return len(recipe.label_token_ids) <= 1
    if recipe.head == "pooling":  # a cross-encoder whose last layer gives the score
        return True
    labels = recipe.num_labels or len(config.get("id2label") or ()) or config.get("num_labels", 2)
    return recipe.contrasts or labels == 1
