"""A model's files, in a folder or on the hub. What the hub's cache holds is used as it is, however old."""

import hashlib
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from tercet.core.transport.processes import environment

# A checkpoint that has one of these is in transformers' format, whatever lies beside them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
LISTING_SECONDS = 10
SAMPLE_BYTES = 4096


class HubUnreachableError(OSError):
    pass


@contextmanager
def hub_cache(folder: str | None) -> Iterator[None]:
    """Keep downloads in this folder meanwhile: in this process, and for good in the children that it starts."""
    if folder is None:
        yield
        return
    from huggingface_hub import constants

    before = constants.HF_HUB_CACHE
    constants.HF_HUB_CACHE = os.path.abspath(os.path.expanduser(folder))
    try:
        with environment(HF_HUB_CACHE=constants.HF_HUB_CACHE):
            yield
    finally:
        constants.HF_HUB_CACHE = before


def find_file(model: str, name: str, revision: str | None) -> Path | None:
    """None if the model has no such file."""
    if not (folder := Path(model).expanduser()).is_dir():
        return hub_file(model, name, revision)
    return folder / name if (folder / name).is_file() else None


def file_names(model: str, revision: str | None, enough: Collection[str] = ()) -> list[str]:
    """The names of the model's files. The cache answers for the hub if it holds one of `enough`, or if it must."""
    if (folder := Path(model).expanduser()).is_dir():
        return [file.name for file in folder.iterdir()]
    cached = cached_names(model, revision)
    try:
        return cached if set(cached) & set(enough) else hub_names(model, revision)
    except OSError:  # whoever needs a file that is not cached will learn the cause
        return cached


def hub_file(model: str, name: str, revision: str | None) -> Path | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    from tercet.checkpoints.progress import DownloadProgress

    with _explained(model, revision, name):
        if cached := try_to_load_from_cache(model, name, revision=revision):  # it also remembers what is absent
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(model, name, revision=revision, tqdm_class=DownloadProgress))
    return None


def hub_names(model: str, revision: str | None) -> list[str]:
    from huggingface_hub import model_info

    with _explained(model, revision, "list of files"):
        return [file.rfilename for file in model_info(model, revision=revision, timeout=LISTING_SECONDS).siblings or ()]
    return []


def cached_names(model: str, revision: str | None) -> list[str]:
    """The names of the model's files that have been downloaded."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *model.split("/")]))
    reference = repository / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision or "main"
    snapshot = repository / "snapshots" / commit
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


@contextmanager
def _explained(model: str, revision: str | None, wanted: str) -> Iterator[None]:
    """Turns the hub's errors into plain words, and passes over the one for a file that does not exist."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise OSError(f"{model} is gated. Accept its terms on the hub, then log in or set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise OSError(f"{model} has no revision {revision!r}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise OSError(f"{model} is neither a folder nor a model on the hub. If it is private, set HF_TOKEN.") from None
    except Exception as error:  # the hub's HTTP library, which differs between its releases, has errors of its own
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        message = f"{model} is not a folder, and its {wanted} could not be fetched from the hub: {cause}"
        raise HubUnreachableError(message) from None


def sampled_digest(file: Path, samples: int) -> str:
    """Of a file's size, and of so many evenly spaced pieces of it. Batches' fingerprints depend on its exact value."""
    size = file.stat().st_size
    digest = hashlib.sha256(b"%d" % size)
    with file.open("rb") as source:
        for offset in range(0, size, max(SAMPLE_BYTES, size // samples)):
            source.seek(offset)
            digest.update(source.read(SAMPLE_BYTES))
    return digest.hexdigest()
