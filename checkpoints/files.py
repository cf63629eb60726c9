"""A model's files, in a folder or on the hub. The commit that the hub's cache holds is kept to, however old."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import msgspec

from tercet.core.transport.contexts import environment
from tercet.core.wording import describe

# A checkpoint that has one of these is in transformers' format, whatever lies beside them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
COMMIT = re.compile(r"[0-9a-f]{40}")
LISTING_SECONDS = 10

_kept_commits: dict[str, str] | None = None

_listings: dict[tuple[Path, str | None], list[str]] = {}  # by repository and commit, whose files never change


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]  # each tensor's file


class HubUnreachableError(OSError):
    status: int | None = None  # of the hub's answer, if there was one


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


def shard_names(index: Path) -> list[str]:
    """Those that an index of weights lists."""
    try:
        places = msgspec.json.decode(index.read_bytes(), type=_ShardIndex).weight_map
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{index} is damaged or incomplete: {describe(error)}") from None
    return sorted(set(places.values()))


def commit_of(model: str, revision: str | None) -> str | None:
    """What to give as the revision in every call of the hub's library or of transformers.

    Given a branch, they move the cache's reference to its newest commit, and leave the cached weights behind.
    The revision comes back as it is for a local model, and where neither the cache nor the hub knows the commit.
    """
    if Path(model).expanduser().exists() or COMMIT.fullmatch(revision or ""):
        return revision
    if _kept_commits is None:
        return _look_up_commit(model, revision)
    key = f"{model}@{revision or 'main'}"
    commit = _kept_commits.get(key) or _look_up_commit(model, revision)
    if commit and COMMIT.fullmatch(commit):
        _kept_commits[key] = commit
    return commit


def keep_commits(commits: dict[str, str]) -> None:
    """From now on, this process keeps to these commits, by "name@revision", and adds the others that it uses.

    A worker thus finds the files that the one before it found, even if another program has updated the cache.
    """
    global _kept_commits
    _kept_commits = commits


def _look_up_commit(model: str, revision: str | None) -> str | None:
    if commit := _cached_commit(model, revision):
        return commit
    try:
        commit = newest_commit(model, revision)
    except OSError:  # whoever needs a file will learn the cause
        return revision
    return _cached_commit(model, revision) or commit  # another process may have been first


def newest_commit(model: str, revision: str | None) -> str:
    """Asks the hub. A cache without a reference for this revision gets one, so that it can answer offline."""
    commit = str(_model_info(model, revision).sha)
    if not COMMIT.fullmatch(commit):
        raise HubUnreachableError(f"The hub names no commit for {model}.")
    reference = _reference(model, revision)
    with suppress(OSError):  # the cache may be read-only, or have the reference already
        reference.parent.mkdir(parents=True, exist_ok=True)
        with reference.open("x") as file:
            file.write(commit)
    return commit


def hub_file(model: str, name: str, revision: str | None) -> Path | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    from tercet.checkpoints.progress import DownloadProgress

    commit = commit_of(model, revision)
    try:
        with _explained(model, commit, name):
            if cached := try_to_load_from_cache(model, name, revision=commit):  # it also remembers what is absent
                return Path(cached) if isinstance(cached, str) else None
            return Path(hf_hub_download(model, name, revision=commit, tqdm_class=DownloadProgress))
    except HubUnreachableError as error:
        if error.status is None or not _mirror_lacks(model, name, commit, error.status):
            raise
    return None


def _mirror_lacks(model: str, name: str, commit: str | None, status: int) -> bool:
    """A mirror's answer for a missing file has no error code, and so looks like a failure."""
    try:
        return name not in hub_names(model, commit)
    except HubUnreachableError:  # not every mirror lists files
        return status == HTTPStatus.NOT_FOUND and bool(cached_names(model, commit))


def hub_names(model: str, revision: str | None) -> list[str]:
    commit = commit_of(model, revision)
    if (names := _listings.get((_repository(model), commit))) is None:
        info = _model_info(model, commit)
        names = _listings[_repository(model), info.sha] = [file.rfilename for file in info.siblings or ()]
    return names


def cached_names(model: str, revision: str | None) -> list[str]:
    """The names of the model's files that have been downloaded."""
    snapshot = _repository(model) / "snapshots" / (_cached_commit(model, revision) or revision or "main")
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def cached_commits(model: str) -> list[str]:
    """Those of which some file has been downloaded, the latest download first."""
    snapshots = _repository(model).glob("snapshots/*")
    return [path.name for path in sorted(snapshots, key=os.path.getmtime, reverse=True)]


def hub_options(model: str, revision: str | None) -> dict[str, Any]:
    """For transformers' `from_pretrained`, which fails over a commit that the hub has lost, even if it is cached."""
    commit, cache_only = commit_of(model, revision), False
    if not Path(model).expanduser().exists() and cached_names(model, commit):
        try:
            hub_names(model, commit)
        except HubUnreachableError as error:
            cache_only = error.status is None  # a mirror that lists no files may still give them
        except OSError:
            cache_only = True
    return {"revision": commit, "local_files_only": cache_only}


def _repository(model: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *model.split("/")]))


def _reference(model: str, revision: str | None) -> Path:
    return _repository(model) / "refs" / (revision or "main")


def _cached_commit(model: str, revision: str | None) -> str | None:
    reference = _reference(model, revision)
    return reference.read_text().strip() if reference.is_file() else None


def _model_info(model: str, revision: str | None) -> Any:
    from huggingface_hub import HfApi

    with _explained(model, revision, "list of files"):
        return HfApi().model_info(model, revision=revision, timeout=LISTING_SECONDS)
    raise HubUnreachableError(f"The hub has no list of the files of {model}.")


@contextmanager
def _explained(model: str, revision: str | None, wanted: str) -> Iterator[None]:
    """Turns the hub's errors into plain words, and passes over the one for a file that does not exist."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise OSError(f"{model} is gated. Accept its terms on the hub, then log in or set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        message = f"{model} has no revision {revision!r}."
        if cached_names(model, revision):
            message += f" The cache holds only a part of it. To fetch the newest, run: hf download {model}"
        raise OSError(message) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise OSError(f"{model} is neither a folder nor a model on the hub. If it is private, set HF_TOKEN.") from None
    except Exception as error:  # the hub's HTTP library, which differs between its releases, has errors of its own
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return
        cause = error.__cause__ or error
        reason = str(cause).strip().partition("\n")[0]
        failure = HubUnreachableError(
            f"{model} is not a folder, and its {wanted} could not be fetched from the hub: {reason}"
        )
        answers = (it.response for it in (error, cause) if isinstance(it, errors.HfHubHTTPError))
        failure.status = next((answer.status_code for answer in answers), None)
        raise failure from None
