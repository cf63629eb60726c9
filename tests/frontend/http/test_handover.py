"""Two servers of scripted engines, on one port."""

import contextlib
import signal
import socket
import threading

import httpx
import pytest

from tercet.frontend.http import handover, uvicorn_server
from tercet.frontend.http.models.table import ModelTable
from tercet.frontend.http.server import take_port
from tercet.frontend.http.server_config import ServerConfig
from tercet.frontend.http.uvicorn_server import Server
from tests.frontend.http.servers import Caller, read_all
from tests.frontend.scripted import scripted_engine
from tests.helpers import wait_until

URL = "/v1/completions"


class Started:
    """A server that has its port, and whose model is still loading."""

    def __init__(self, stack, name, **options):
        self.config = ServerConfig(**{"port": 0, "served_model_name": [name]} | options)
        self.server = Server(None, self.config)
        self.hold = stack.enter_context(take_port(self.config))
        self.port = self.hold.listeners[0].getsockname()[1]
        stack.enter_context(self.server.running(self.hold))
        self.caller = stack.enter_context(Caller(f"http://127.0.0.1:{self.port}"))

    def load(self):
        self.engine, self.core = scripted_engine()
        self.server.attach(ModelTable.of_one(self.engine, self.config))
        self.hold.is_ready = True
        return self

    def open_request(self):
        connection = self.caller.open(URL, prompt="a")
        wait_until(lambda: self.core.requests)
        return connection

    def end_request(self):
        self.core.emit([7]), self.core.end(), self.core.finish()

    def who_answers(self):
        """On a new connection."""
        return self.caller.get("/v1/models", headers={"Connection": "close"}).json()["data"][0]["id"]


@pytest.fixture
def stack(monkeypatch):
    monkeypatch.setattr(uvicorn_server, "LINGER_SECONDS", 0.3)
    with contextlib.ExitStack() as opened:
        yield opened


def test_a_successor_takes_the_port_once_ready_and_no_request_is_refused(stack):
    old = Started(stack, "old").load()
    slow, answers, ended = old.open_request(), [], threading.Event()

    def keep_asking(headers):
        with Caller(old.caller.url) as caller:
            while not ended.wait(0.005):
                try:
                    answers.append(caller.get("/v1/models", headers=headers).json()["data"][0]["id"])
                except (httpx.HTTPError, KeyError) as error:
                    answers.append(repr(error))

    askers = [threading.Thread(target=keep_asking, args=[each]) for each in ({}, {"Connection": "close"})]
    stack.callback(ended.set)
    for thread in askers:
        thread.start()
    with contextlib.ExitStack() as failing:  # one that never gets ready changes nothing
        Started(failing, "broken", port=old.port, take_over=True)
    wait_until(lambda: not old.hold.has_successor)
    new = Started(stack, "new", port=old.port, take_over=True)
    assert [new.who_answers() for _ in range(5)] == ["old"] * 5
    new.load()
    wait_until(lambda: answers[-10:] == ["new"] * 10)
    assert old.engine.error is None
    old.end_request()
    assert read_all(slow).startswith(b"HTTP/1.1 200")
    wait_until(lambda: old.engine.error)  # it has exited by itself

    Started(stack, "third", port=old.port, take_over=True).load()
    wait_until(lambda: answers[-10:] == ["third"] * 10)
    ended.set()
    for thread in askers:
        thread.join()
    assert set(answers) == {"old", "new", "third"}


def test_without_the_flag_only_a_server_that_is_stopping_gives_up_its_port(stack, monkeypatch):
    old = Started(stack, "old").load()
    with pytest.raises(OSError, match=r"in use.* --take-over replaces"):
        Started(stack, "unrelated", port=old.port)
    with pytest.raises(OSError, match="in use"):
        Started(stack, "other name", host="localhost", port=old.port, take_over=True)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="in use"):
        patch.setattr(handover, "_is_same_user", lambda _: False)
        Started(stack, "other user", port=old.port, take_over=True)

    slow = old.open_request()
    old.server.handle_exit(signal.SIGTERM, None)
    wait_until(lambda: old.hold.is_stopping)
    new = Started(stack, "new", port=old.port)
    wait_until(lambda: new.caller.get("/ready", headers={"Connection": "close"}).json() == {"status": "loading"})
    new.load()
    # The old one may still take a connection for a moment, and refuses it as it drains.
    wait_until(lambda: '"id":"new"' in new.caller.get("/v1/models", headers={"Connection": "close"}).text)
    old.end_request()
    assert read_all(slow).startswith(b"HTTP/1.1 200")


def test_a_server_that_starts_as_another_exits_can_be_replaced_too(stack):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with socket.create_server(handover._door_name("127.0.0.1", port), family=socket.AF_UNIX):
        first = Started(stack, "first", port=port).load()
        assert first.who_answers() == "first"
    successor = wait_until(lambda: handover.Handover.from_old_server("127.0.0.1", port, even_if_serving=True))
    with successor.kept():
        assert successor.listeners[0].getsockname()[1] == port
