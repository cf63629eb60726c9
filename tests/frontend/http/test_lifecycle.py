import signal
import socket

import psutil
import pytest

from tercet.core.config import EngineConfig
from tercet.frontend.http.config import ServerConfig
from tercet.frontend.http.server import serve
from tests.checkpoints import tiny_checkpoint
from tests.frontend.http.processors import SLOW
from tests.frontend.http.servers import ENDLESS, read_all, server_process
from tests.helpers import wait_until

URL = "/v1/completions"
IDS = ENDLESS | {"prompt": [7]}


def test_faults_in_the_options_show_before_a_model_loads(tmp_path):
    model = EngineConfig(model=str(tmp_path / "absent"))
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(OSError, match=r"in use\. Set another --port"):
        serve(model, ServerConfig(port=busy.getsockname()[1]))
    with pytest.raises(FileNotFoundError, match=r"chat\.jinja"):
        serve(model, ServerConfig(port=0, chat_template=str(tmp_path / "chat.jinja")))
    with pytest.raises(ValueError, match="not a folder"):
        serve(model, ServerConfig(port=0, allowed_local_media_path=""))
    with pytest.raises(ValueError, match="cannot be empty"):
        serve(model, ServerConfig(port=0, api_key=[""]))


def test_sigterm_lets_requests_finish_until_the_time_is_up(server, tmp_path, monkeypatch):
    monkeypatch.setenv("TERCET_API_KEY", "key")
    options = ["--connect", server.endpoint, "--shutdown-timeout", "2"]
    with server_process(tmp_path / "log", *options) as caller:
        assert caller.get("/stats").status_code == 401
        short, long = caller.open(URL, **IDS | {"max_tokens": 20}), caller.open(URL, **IDS, stream=True)
        server.until(running=2)
        caller.process.terminate()
        assert b'"completion_tokens":20' in read_all(short)
        assert b"The engine is closed." in read_all(long)
        assert caller.process.wait(10) == 0
    assert "Traceback" not in caller.log.read_text()
    server.idle()


def test_ctrl_c_waits_for_nobody(server, server_with):
    with server_with() as caller, socket.create_connection(caller.address) as stalled:
        stalled.sendall(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n")
        waiting = caller.open(URL, **IDS)
        server.until(running=1)
        caller.server.handle_exit(signal.SIGINT, None)
        assert read_all(waiting).startswith(b"HTTP/1.1 503") and read_all(stalled) == b""


def test_a_dead_worker_is_survived_and_a_dead_core_is_not(tmp_path):
    options = ["--skip-tokenizer-init", "--logits-processors", SLOW]
    with server_process(tmp_path / "log", tiny_checkpoint("llama"), *options) as caller:
        (core,) = psutil.Process(caller.process.pid).children()
        reply = caller.open(URL, **IDS | {"max_tokens": 50, "logprobs": 0})
        caller.until(running=1)
        core.children()[0].kill()
        wait_until(lambda: caller.get("/health").json() == {"status": "recovering"})
        assert b'"completion_tokens":50' in read_all(reply)
        assert caller.get("/health").json() == {"status": "ready"}

        whole, streamed = caller.open(URL, **IDS), caller.open(URL, **IDS, stream=True)
        caller.until(running=2)
        assert streamed.recv(12) == b"HTTP/1.1 200"
        core.suspend()  # so that the next question is still open when it dies
        health = socket.create_connection(caller.address, timeout=30)
        health.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        caller.get("/v1/models")
        core.kill()
        assert read_all(whole).startswith(b"HTTP/1.1 503") and b'{"error":' in read_all(streamed)
        assert read_all(health).endswith(b'{"status":"dead"}')
        assert caller.process.wait(10) != 0
    assert "core has died" in caller.log.read_text() and "Traceback" not in caller.log.read_text()
