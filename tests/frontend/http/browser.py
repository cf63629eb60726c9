"""Headless Chromium, driven through its DevTools pipe."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess

from tests.helpers import wait_until

FLAGS = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run"]
FLAGS += ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--window-size=1200,820"]


class Tab:
    def __init__(self, process):
        self.events = []
        self._process, self._ids, self._unread, self._session = process, itertools.count(), b"", {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._read()).get("id") != request["id"]:
            self.events.append(message)
        assert "result" in message, message
        return message["result"]

    def run(self, script):
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def text(self, id_):
        return self.run(f"document.getElementById('{id_}')?.textContent")

    def visit(self, url, state="ready"):
        self.call("Page.navigate", url=url)
        wait_until(lambda: self.run("location.origin") == url and state in (self.text("state") or ""))

    def fill(self, **values):
        for id_, value in values.items():
            self.run(f"document.getElementById('{id_}').value = {json.dumps(value)}")

    def generate(self, **values):
        self.fill(**values)
        self.run("document.getElementById('send').click()")
        wait_until(lambda: self.text("send") == "Generate")
        return self.text("output")

    def _read(self):
        while b"\0" not in self._unread:
            data = self._process.stdout.read(1 << 16)
            assert data, "Chromium has ended."
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


@contextlib.contextmanager
def chromium(folder):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "The page's tests need Chromium: apt-get install chromium"
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >&2', "sh", program, *FLAGS, "--remote-debugging-pipe"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "bufsize": 0}
    with subprocess.Popen([*command, f"--user-data-dir={folder}"], start_new_session=True, **pipes) as process:
        try:
            yield Tab(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
