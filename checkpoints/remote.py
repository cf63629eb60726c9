"""A file on the hub, of which only parts are read: enough to refuse a model before it is downloaded."""

from http import HTTPStatus
from pathlib import Path

from msgspec import Struct

from tercet.checkpoints.files import cached_names, hub_file

READ_SECONDS = 60


class RemoteFile(Struct, frozen=True):
    model: str
    name: str
    commit: str | None
    size: int

    def __str__(self) -> str:
        return f"{self.model}/{self.name}"

    def read(self, offset: int, count: int) -> bytes:
        """Fewer bytes at the file's end."""
        return _read_range(self.model, self.name, self.commit, offset, count)[0]

    def download(self) -> Path:
        if (path := hub_file(self.model, self.name, self.commit)) is None:
            raise OSError(f"{self} is no longer on the hub.")
        return path


Source = Path | RemoteFile


def hub_source(model: str, name: str, commit: str | None) -> Source | None:
    """As `hub_file`, but a file that the hub gives in parts is not downloaded."""
    if name not in cached_names(model, commit):
        try:
            return RemoteFile(model, name, commit, _read_range(model, name, commit, 0, 1)[1])
        except OSError:
            pass  # the download works without ranges, or says what is wrong
    return hub_file(model, name, commit)


def downloaded(source: Source) -> Path:
    return source.download() if isinstance(source, RemoteFile) else source


def _read_range(model: str, name: str, commit: str | None, offset: int, count: int) -> tuple[bytes, int]:
    """The bytes, and the size of the whole file."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
    try:
        url = hf_hub_url(model, name, revision=commit)
        with get_session().stream("GET", url, headers=headers, timeout=READ_SECONDS, follow_redirects=True) as answer:
            if answer.status_code != HTTPStatus.PARTIAL_CONTENT:
                raise OSError(f"its answer has the status {answer.status_code}")
            return answer.read(), int(answer.headers["Content-Range"].rpartition("/")[2])
    except Exception as error:  # the hub's HTTP library, which differs between its releases, has errors of its own
        raise OSError(f"A part of {model}/{name} could not be fetched from the hub: {error}") from None
