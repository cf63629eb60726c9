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
INSECURE_HOST = "tercet.test"  # it leads to loopback, but the browser trusts it as little as another machine
FLAGS += [f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "End": 35, "Home": 36, "ArrowLeft": 37, "ArrowRight": 39}
KEY_CODES |= {" ": 32, "ArrowDown": 40}


class Tab:
    def __init__(self, process):
        self.events = []
        self._process, self._ids, self._unread, self._session = process, itertools.count(), b"", {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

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

    def texts(self, selector):
        """The text of each matching element that is not hidden."""
        return self.run(f"[...{_all(selector)}].filter(e => e.checkVisibility()).map(e => e.textContent)")

    def text(self, selector):
        return (self.texts(selector) or [""])[-1]

    def until(self, selector, words):
        wait_until(lambda: words in self.text(selector))

    def box(self, selector):
        return self.run(f"{_last(selector)}.getBoundingClientRect().toJSON()")

    def in_view(self, selector):
        box, (width, height) = self.box(selector), self.run("[innerWidth, innerHeight]")
        inside = 0 <= box["left"] < box["right"] <= width and 0 <= box["top"] < box["bottom"] <= height
        return inside and (selector == "#alternatives" or self._middle(selector) is not None)

    def visit(self, url, state="ready", phone=False):
        width, height = (360, 640) if phone else (1200, 760)
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=phone)
        self.call("Emulation.setTouchEmulationEnabled", enabled=phone)
        self._phone = phone
        self.call("Page.navigate", url=url)
        wait_until(lambda: self.run("location.href").startswith(url) and self.text("#state") == state)

    def reload(self, state="ready"):
        self.run("window.isOld = true")
        self.call("Page.reload")
        wait_until(lambda: not self.run("window.isOld") and self.text("#state") == state)

    def value(self, id_):
        return self.run(f"{_last('#' + id_)}.value")

    def pasted(self):
        """What the clipboard holds, as pasting it into a field shows."""
        self.run("document.body.appendChild(document.createElement('textarea')).focus()")
        self.call("Input.dispatchKeyEvent", type="keyDown", commands=["paste"])
        return self.run("{ const field = document.body.lastChild; field.remove(); field.value }")

    def click(self, selector):
        """With a finger on a phone, and otherwise with the mouse."""
        x, y = wait_until(lambda: self._middle(selector))
        if self._phone:
            self.call("Input.dispatchTouchEvent", type="touchStart", touchPoints=[{"x": x, "y": y}])
            self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
        else:
            for kind in ("mousePressed", "mouseReleased"):
                self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def double_click(self, selector, between=lambda: None):
        """The second click lands on whatever is at that place by then."""
        x, y = wait_until(lambda: self._middle(selector))
        for number in (1, 2):
            for kind in ("mousePressed", "mouseReleased"):
                self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=number)
            between()

    def press(self, key, shift=False, control=False):
        fields = {"key": key, "windowsVirtualKeyCode": KEY_CODES[key], "modifiers": 8 * shift + 2 * control}
        self.call("Input.dispatchKeyEvent", type="keyDown", text={"Enter": "\r", " ": " "}.get(key, ""), **fields)
        self.call("Input.dispatchKeyEvent", type="keyUp", **fields)

    def fill(self, **values):
        for id_, value in values.items():
            self.run(f"{_last('#' + id_)}.focus(); document.execCommand('selectAll'); document.execCommand('delete')")
            self.call("Input.insertText", text=str(value))

    def choose(self, **values):
        for id_, value in values.items():
            menu = _last("#" + id_)
            self.run(f"{menu}.value = {json.dumps(value)}; {menu}.dispatchEvent(new Event('change'))")

    def show_colours(self):
        self.click("#colours")
        wait_until(lambda: self.texts("#legend"))

    def attach(self, *paths):
        field = self.call("Runtime.evaluate", expression=_last("#image"))["result"]["objectId"]
        self.call("DOM.setFileInputFiles", objectId=field, files=list(map(str, paths)))

    def send(self, prompt, **settings):
        self.fill(**settings, prompt=prompt)
        self.click("#send")

    def ask(self, prompt, **settings):
        before = len(self.texts(".turn"))
        self.send(prompt, **settings)
        wait_until(lambda: len(self.texts(".turn")) > before)
        return self.answer()

    def answer(self):
        self.until("#send", "Send")
        return self.run(f"{_last('.answer')}.textContent")

    def _middle(self, selector):
        """Where the element's middle is, unless something covers it or it is out of the window."""
        return self.run(f"""{{
            const found = {_last(selector)}, box = found?.getClientRects()[0];
            const point = box && [box.x + box.width / 2, box.y + box.height / 2];
            box && found.contains(document.elementFromPoint(...point)) ? point : null
        }}""")

    def _read(self):
        while b"\0" not in self._unread:
            data = self._process.stdout.read(1 << 16)
            assert data, "Chromium has ended."
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


def _all(selector):
    return f"document.querySelectorAll({json.dumps(selector)})"


def _last(selector):
    return f"[...{_all(selector)}].at(-1)"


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
