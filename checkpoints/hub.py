"""Files on the Hugging Face hub. What its cache holds is used as it is, without asking for anything newer."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LISTING_SECONDS = 10


class HubUnreachableError(OSError):
    pass


def hub_file(model: str, name: str, revision: str | None) -> Path | None:
    """None if the model has no such file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _explained(model, revision, name):
        if cached := try_to_load_from_cache(model, name, revision=revision):  # it also remembers what is absent
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(model, name, revision=revision))
    return None


def hub_names(model: str, revision: str | None) -> list[str]:
    """The names of all the model's files."""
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
