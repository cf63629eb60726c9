import shutil
import socket
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import errors

from tests.checkpoints import tiny_checkpoint


class Hub:
    """A hub whose `files` are copied into an empty cache on request."""

    def __init__(self, cache):
        self.files, self.asked, self.error = Path(tiny_checkpoint("llama")), [], None
        self._repository = cache / "models--some--model"

    def download(self, model, name, revision, tqdm_class):
        self.asked.append(name)
        self._raise(self.error or (None if (self.files / name).exists() else errors.EntryNotFoundError))
        path = self._repository / "snapshots" / ("a" * 40) / name
        for folder in (path.parent, self._repository / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (self._repository / "refs" / (revision or "main")).write_text("a" * 40)
        return shutil.copy(self.files / name, path)

    def info(self, model, revision, timeout):
        self._raise(self.error)
        names = [str(path.relative_to(self.files)) for path in self.files.rglob("*.*")]
        return huggingface_hub.ModelInfo(id=model, siblings=[{"rfilename": name} for name in names])

    def _raise(self, error):
        if error:
            raise error.__new__(error, "no route")  # some constructors want an HTTP response


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Nothing else may use the network."""
    hub = Hub(tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download)
    monkeypatch.setattr(huggingface_hub, "model_info", hub.info)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("The network was used."))
    return hub
