"""Real servers on loopback, as processes or as threads, and ways to talk to them."""

import contextlib
import json
import resource
import signal
import socket
import sys
import threading
from functools import partial
from pathlib import Path

import httpx
import openai

from tercet.frontend.http.models.table import ModelTable
from tercet.frontend.http.server import listen
from tercet.frontend.http.server_config import ServerConfig
from tercet.frontend.http.uvicorn_server import Server
from tests import forks
from tests.frontend.http.processors import MARK, SAY, SLOW
from tests.helpers import wait_until

ENDLESS = {"prompt": "Once", "max_tokens": 500, "ignore_eos": True, "logits_processors": [SLOW]}  # five seconds


class Caller(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, timeout=30, trust_env=False, verify=False)
        self.url = url
        self.address = ("127.0.0.1", self.base_url.port)

    def sdk(self, api_key="none"):
        plain = openai.DefaultHttpxClient(trust_env=False, verify=False)  # loading certificates takes long
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, http_client=plain)

    def ok(self, path, **body):
        reply = self.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return json.loads(reply.content, parse_constant=lambda name: 1 / 0)  # NaN and Infinity are not JSON

    def events(self, path, **body):
        reply = self.post(path, json=body | {"stream": True})
        assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream"), reply.text
        lines = [line.removeprefix("data: ") for line in reply.text.splitlines() if line]
        assert (lines[-1] == "[DONE]") == path.startswith("/v1")
        return [json.loads(line) for line in lines if line != "[DONE]"]

    def refusal(self, path, status=400, **body):
        reply = self.post(path, json=body)
        assert reply.status_code == status, reply.text
        error = reply.json()["error"]
        return error if isinstance(error, str) else error["message"]

    def open(self, path, **body):
        """A bare socket on which the request has been sent."""
        connection = socket.create_connection(self.address, timeout=30)
        connection.sendall(raw_request(path, body))
        return connection

    def stats(self):
        return self.get("/stats").json()

    def until(self, **wanted):
        return wait_until(lambda: (stats := self.stats()).items() >= wanted.items() and stats, 30)

    def idle(self):
        return self.until(running=0, waiting=0, paused=0, used_blocks=0)


def raw_request(path, body):
    data = json.dumps(body).encode()
    headers = f"Host: localhost\r\nAuthorization: Bearer key\r\nConnection: close\r\nContent-Length: {len(data)}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data


def read_all(connection):
    with connection:
        return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def saying(text):
    """The fields that make a completion be `text`."""
    return {"prompt": f"{MARK}{text}{MARK}", "logits_processors": [SAY], "max_tokens": 200}


def replying(text):
    return {"messages": [user(f"{MARK}{text}{MARK}")], "logits_processors": [SAY], "split_special_tokens": False}


def user(content):
    return {"role": "user", "content": content}


@contextlib.contextmanager
def server_process(log, *arguments):
    """`tercet serve`, begun with a usual limit of open files."""
    command = [sys.executable, "-m", "tercet", "serve", *arguments, "--port", "0"]
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (512, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with log.open("w") as file:
        process = forks.Popen(command, cwd=Path(__file__).parents[3], stdout=file, stderr=file, preexec_fn=limit)
    try:
        wait_until(lambda: " at http://" in log.read_text() or process.poll() is not None, 120)
        assert process.poll() is None, log.read_text()
        with Caller(log.read_text().partition("Serving at ")[2].split()[0].strip('"}')) as caller:
            caller.process, caller.log = process, log
            yield caller
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(20)
        finally:
            process.kill()


@contextlib.contextmanager
def server_thread(engine, **options):
    """Serves an engine, and closes it at the end."""
    config = ServerConfig(**{"port": 0} | options)
    with engine, table_server(ModelTable.of_one(engine, config), config) as caller:
        yield caller


@contextlib.contextmanager
def table_server(models, config):
    with listen(config) as listeners, Caller(f"http://127.0.0.1:{listeners[0].getsockname()[1]}") as caller:
        caller.server = server = Server(models, config)
        thread = threading.Thread(target=server.run, args=[listeners])
        thread.start()
        try:
            yield caller
        finally:
            server.handle_exit(signal.SIGINT, None)
            thread.join()
