"""Which GGUF files a model's name stands for."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from tercet.checkpoints import files
from tercet.checkpoints.files import WEIGHT_FILES
from tercet.checkpoints.remote import Source, hub_source

Shard = TypeVar("Shard", bound=Source)

PREFERRED_TAGS = ("Q4_K_M", "Q8_0")  # as in llama.cpp
# What is published beside a model: image projectors, importance matrices, heads that draft tokens, and vocabularies.
COMPANION = re.compile(
    r"mmproj|(^|[._-])imatrix[^-]*$|^(imatrix|mtp|eagle3|dflash|dspark|ggml-vocab)-|\.vision\.gguf$", re.IGNORECASE
)
SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def find_gguf(model: str, revision: str | None) -> Sequence[Source]:
    """The shards in order, which may still be on the hub. Empty if `model` is not in GGUF."""
    if Path(model).expanduser().exists():
        if revision:
            kind = "folder" if Path(model).expanduser().is_dir() else "file"
            raise ValueError(f"revision applies to a model on the hub, but {model} is a {kind}.")
        return local_gguf(model)
    repository, name, commit = hub_place(model, revision)
    if name is None:
        return []
    return _complete({shard: hub_source(repository, shard, commit) for shard in _shards(name)}, repository)


def hub_place(model: str, revision: str | None) -> tuple[str, str | None, str | None]:
    """The repository, the name of the first shard if the model is in GGUF, and the commit."""
    repository, _, tag = model.partition(":")
    if tag:
        return repository, *_tagged_on_hub(repository, tag, revision)
    if is_gguf(repository):
        raise OSError(f"{model} does not exist. For a file on the hub, write owner/repo:FILE or owner/repo:Q4_K_M.")
    return repository, *_default_on_hub(repository, revision)


def local_gguf(model: str) -> list[Path]:
    """As `find_gguf`, for a file or a folder. A file may have any name, as those in Ollama's store do."""
    path = Path(model).expanduser()
    if path.is_dir():
        names = [file.name for file in path.iterdir()]
        if not (models := model_names(names)) or _has_other_weights(names):
            return []
        if len(models) > 1:
            raise ValueError(f"{model} holds several GGUF models. Give the path of one: {', '.join(models)}.")
        path /= models[0]
    elif not path.is_file():
        return []
    shards = map(path.with_name, _shards(path.name))
    return _complete({shard.name: shard if shard.is_file() else None for shard in shards}, str(path.parent))


def _default_on_hub(repository: str, revision: str | None) -> tuple[str | None, str | None]:
    """The name of the first shard, if the repository is one of GGUF files, and its commit."""
    commit = files.commit_of(repository, revision)
    names = files.file_names(repository, commit, enough=WEIGHT_FILES)
    models = [] if _has_other_weights(names) else model_names(names)
    preferred = (with_tag(models, tag) for tag in PREFERRED_TAGS)
    return next(filter(None, [*preferred, *models]), None), commit


def tagged_in_cache(repository: str, tag: str, revision: str | None) -> tuple[str, str | None] | None:
    """The name of a downloaded file that has the tag, and its commit."""
    commits = [revision] if revision else [None, *files.cached_commits(repository)]
    for commit in commits:
        if name := with_tag(model_names(files.cached_names(repository, commit)), tag):
            return name, files.commit_of(repository, commit)
    return None


def _tagged_on_hub(repository: str, tag: str, revision: str | None) -> tuple[str, str | None]:
    """Quantisations are added to a repository one by one, and each is whole by itself. So any commit's will do."""
    if cached := tagged_in_cache(repository, tag, revision):
        return cached
    commit = files.newest_commit(repository, revision) if revision is None else files.commit_of(repository, revision)
    models = model_names(files.hub_names(repository, commit))
    if name := with_tag(models, tag):
        return name, commit
    raise ValueError(f"{repository} has no GGUF file for {tag!r}. It has: {', '.join(models) or 'none'}.")


def _has_other_weights(names: Collection[str]) -> bool:
    return any(name in names for name in WEIGHT_FILES)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def model_names(names: Collection[str]) -> list[str]:
    """The first shard of each model, without its companions."""
    models = (name for name in names if is_gguf(name) and not COMPANION.search(name.rpartition("/")[2]))
    return sorted({_shards(name)[0] for name in models})


def with_tag(models: list[str], tag: str) -> str | None:
    """The tag is a whole part of the name, so F16 is not BF16 and Q4_K is not Q4_K_M."""
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}([.-]|$)", re.IGNORECASE)
    return min(filter(pattern.search, models), key=len, default=None)


def _shards(name: str) -> list[str]:
    count = int(match[2]) if (match := SHARD.search(name)) else 0
    return [SHARD.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)] or [name]


def _complete(shards: Mapping[str, Shard | None], place: str) -> list[Shard]:
    if missing := [name for name, path in shards.items() if path is None]:
        raise OSError(f"{place} lacks {missing[0]}, one of the model's {len(shards)} GGUF shards.")
    return list(filter(None, shards.values()))
