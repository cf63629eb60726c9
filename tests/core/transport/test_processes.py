import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import EngineError
from tercet.core.transport.processes import private_folder
from tercet.core.transport.router import RouterSocket


@pytest.mark.parametrize("intruder", [None, "open folder", "link", "other user"])
def test_a_removed_folder_is_made_anew_unless_its_name_was_taken(tmp_path, monkeypatch, intruder):
    earlier = tmp_path / "sockets"
    if intruder == "link":
        earlier.symlink_to(tempfile.mkdtemp(dir=tmp_path))
    elif intruder == "open folder":
        earlier.mkdir()
        earlier.chmod(0o755)
    elif intruder == "other user":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    folder = Path(private_folder(str(earlier)))
    assert (folder == earlier, folder.lstat().st_mode & 0o777) == (intruder is None, 0o700)
    shutil.rmtree(folder)


def test_an_endpoint_that_is_too_long_is_named():
    with pytest.raises(EngineError, match=r"Cannot listen on ipc://x+: .*too long"):
        RouterSocket("ipc://" + "x" * 200, EngineConfig(model="m"))
