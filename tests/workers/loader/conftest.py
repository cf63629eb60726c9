import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit
from zlib import crc32

import pytest
import transformers.utils.hub
from huggingface_hub import HfApi, constants

from tests.checkpoints import tiny_checkpoint

ROUTES = {
    "info": r"/api/models/some/model(?:/revision/([^/]+))?()",
    "tree": r"/api/models/some/model/tree/([^/]+)/?(.*)",
    "file": r"/some/model/resolve/([^/]+)/(.+)",
}


class Hub(ThreadingHTTPServer):
    """Serves the folder `files` as some/model to the hub's own library, whose cache is empty at first."""

    def __init__(self, monkeypatch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.commit = Path(tiny_checkpoint("llama")), "a" * 40
        self.earlier = {}  # the folder of each older commit
        self.asked = []  # the files that were downloaded whole
        self.requests = []
        self.is_mirror = False  # which gives no error codes
        self.missing_status = 404
        self.has_ranges = True
        self.routes = set(ROUTES)
        self.error = None  # a status and an error code, for every request
        self.failing = set()  # files that it lists, but does not give
        self._monkeypatch = monkeypatch

    def push(self, files):
        self.earlier[self.commit] = self.files
        self.files, self.commit = files, "bcdef"[len(self.earlier) - 1] * 40

    def go_offline(self):
        self._monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.error:
            return self.refuse(*hub.error)
        for route in hub.routes:
            if match := re.fullmatch(ROUTES[route], path):
                self.commit = hub.commit if match[1] in (None, "main") else match[1]
                self.folder = (hub.earlier | {hub.commit: hub.files}).get(self.commit)
                return getattr(self, route)(match[2]) if self.folder else self.refuse(404, "RevisionNotFound")
        return self.refuse(404, "RepoNotFound")

    def do_HEAD(self):
        self.do_GET()

    def names(self):
        return [str(path.relative_to(self.folder)) for path in Path(self.folder).rglob("*") if path.is_file()]

    def info(self, _):
        siblings = [{"rfilename": name} for name in self.names()]
        self.answer(200, json.dumps({"id": "some/model", "sha": self.commit, "siblings": siblings}).encode())

    def tree(self, under):
        files = [{"type": "file", "path": name, "size": 1, "oid": "0" * 40} for name in self.names()]
        self.answer(200, json.dumps([file for file in files if file["path"].startswith(under)]).encode())

    def file(self, name):
        if name not in self.names() or name in self.server.failing:
            return self.refuse(self.server.missing_status, "EntryNotFound", {"X-Repo-Commit": self.commit})
        data = Path(self.folder, name).read_bytes()
        headers = {"X-Repo-Commit": self.commit, "ETag": f'"{crc32(name.encode() + data)}"'}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and self.server.has_ranges:
            first, last = int(span[1]), min(int(span[2]), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            return self.answer(206, data[first : last + 1], headers)
        if self.command == "GET":
            self.server.asked.append(name)
        return self.answer(200, data, headers)

    def refuse(self, status, code, headers=None):
        has_code = code and not self.server.is_mirror
        self.answer(status, b"", {"X-Error-Code": code} | (headers or {}) if has_code else {})

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(monkeypatch) as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", HfApi(), raising=False)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()
