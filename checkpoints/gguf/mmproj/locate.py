"""Which `mmproj` file belongs to a model.

A repository on the hub holds one model, so its projector is chosen as llama.cpp chooses it. A folder may hold many, and
another model's tower may have the right sizes and give nonsense. So there the names must agree too.
"""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from tercet.checkpoints import files
from tercet.checkpoints.gguf.locate import SHARD, hub_place, is_gguf, local_gguf, model_names, with_tag
from tercet.checkpoints.remote import Source, hub_source

log = logging.getLogger(__name__)

TYPE_TAG = re.compile(r"(?<![a-z0-9])(?:i?q|tq|b?f|fp|mxfp)(\d+)(?:_[a-z0-9]+)*(?![a-z0-9])", re.IGNORECASE)
UNNAMING_WORDS = {"mmproj", "model", "ggml", "gguf", "ud", "i1"}


def find_projector(model: str, revision: str | None) -> Source | None:
    """The one that is published with the model, or lies beside it."""
    if Path(model).expanduser().exists():
        return projector_beside(local_gguf(model)[0], explain=True)
    repository, name, commit = hub_place(model, revision)
    assert name is not None
    found = _nearest(files.cached_names(repository, commit), name)
    if found is None:
        with suppress(OSError):  # a model that is cached still runs offline
            found = _nearest(files.hub_names(repository, commit), name)
    return None if found is None else hub_source(repository, found, commit)


def named_projector(mmproj: str, model: str, revision: str | None) -> Source:
    """A path, `owner/repo:TAG`, or a tag or a file's name in the model's own repository."""
    if (path := Path(mmproj).expanduser()).is_file():
        return path
    repository, _, tag = mmproj.rpartition(":")
    if repository:
        commit = files.commit_of(repository, None)
    elif not Path(model).expanduser().exists():
        repository, _, commit = hub_place(model, revision)
    else:
        raise OSError(f"The mmproj {mmproj} is not a file. For one on the hub, write owner/repo:FILE.")
    names = _projectors(files.cached_names(repository, commit))
    if not with_tag(names, tag):
        names = _projectors(files.hub_names(repository, commit))
    if (name := with_tag(names, tag)) is None or (source := hub_source(repository, name, commit)) is None:
        raise OSError(f"{repository} has no mmproj file for {tag!r}. It has: {', '.join(names) or 'none'}.")
    return source


def projector_beside(model: Path, *, explain: bool = False) -> Path | None:
    """One with the model's name, or else one without a name in a folder that holds only this model."""
    try:
        names = [file.name for file in model.parent.iterdir()]
    except OSError:  # a folder may give its files and not their list
        return None
    projectors, own = _projectors(names), _model_words(model.name)
    suitable = [name for name in projectors if _model_words(name) == own]
    if not suitable and all(_model_words(name) == own for name in model_names(names)):
        suitable = [name for name in projectors if not _model_words(name)]
    if found := _nearest(suitable, model.name):
        return model.with_name(found)
    if projectors and explain:
        log.info("%s may be another model's, so it is not used. To use it, name it with mmproj=PATH.", projectors[0])
    return None


def _projectors(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if is_gguf(name) and "mmproj" in PurePosixPath(name).name.lower())


def _nearest(names: Iterable[str], model: str) -> str | None:
    """In the model's folder or the nearest above it, and then with the nearest number of bits."""
    folders = list(PurePosixPath(model).parents)

    def distance(name: str) -> tuple[int, int]:
        return folders.index(PurePosixPath(name).parent), abs(_bits(name) - _bits(model))

    reachable = [name for name in _projectors(names) if PurePosixPath(name).parent in folders]
    return min(reachable, key=distance, default=None)


def _bits(name: str) -> int:
    tags = TYPE_TAG.findall(PurePosixPath(name).name)
    return int(tags[-1]) if tags else 0


def _model_words(name: str) -> list[str]:
    """What a file's name says of the model, and not of the file."""
    plain = TYPE_TAG.sub("", SHARD.sub("", name)).lower()
    return [word for word in re.findall(r"[^\W_]+", plain) if word not in UNNAMING_WORDS]
