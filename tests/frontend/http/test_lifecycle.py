import json
import re
import shutil
import signal
import socket
import ssl
import subprocess
import threading

import httpx
import pytest

import tercet
from tercet.core.config import EngineConfig
from tercet.frontend.http.models.table import ModelTable
from tercet.frontend.http.server import serve, take_port
from tercet.frontend.http.server_config import ServerConfig
from tercet.frontend.http.uvicorn_server import Server
from tests.checkpoints import tiny_checkpoint
from tests.frontend.http.processors import SLOW
from tests.frontend.http.servers import ENDLESS, Caller, read_all, server_process, server_thread
from tests.frontend.scripted import scripted_engine
from tests.helpers import cores, wait_until, workers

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
    with pytest.raises(ValueError, match="PEM"):
        serve(model, ServerConfig(port=0, ssl_certfile=__file__))
    with pytest.raises(ValueError, match="need --ssl-certfile"):
        serve(model, ServerConfig(port=0, ssl_keyfile=__file__))


def test_probes_answer_while_the_model_loads_and_other_requests_wait():
    config, (engine, _) = ServerConfig(port=0), scripted_engine()
    server = Server(None, config)
    with (
        take_port(config) as hold,
        server.running(hold),
        Caller(f"http://127.0.0.1:{hold.listeners[0].getsockname()[1]}") as caller,
    ):
        waiting = caller.open("/detokenize", tokens=[])
        assert (caller.get("/live").status_code, caller.get("/version").json()) == (
            200,
            {"version": tercet.__version__},
        )
        for reply in (caller.get("/ready"), caller.post("/ping")):
            assert (reply.status_code, reply.json()) == (503, {"status": "loading"})
        server.attach(ModelTable.of_one(engine, config))
        assert read_all(waiting).startswith(b"HTTP/1.1 200") and caller.get("/ready").status_code == 200
    assert not any(thread.name.startswith("http") for thread in threading.enumerate())


def test_a_request_keeps_its_id_or_gets_one(server):
    reply = server.post(URL, json={"prompt": "secret", "max_tokens": 2}, headers={"X-Request-Id": "ticket-7"})
    assert (reply.headers["x-request-id"], reply.json()["id"]) == ("ticket-7", "cmpl-ticket-7")
    wait_until(lambda: '/v1/completions HTTP/1.1" 200 request_id=ticket-7 prompt_tokens=' in server.log.read_text())
    made = server.get("/a%0Ab?secret", headers={"X-Request-Id": "two words"}).headers["x-request-id"]
    wait_until(lambda: f'"GET /a%0Ab HTTP/1.1" 404 request_id={made}' in server.log.read_text())
    assert made.isalnum() and "secret" not in server.log.read_text()


def test_a_root_path_may_be_left_on_or_taken_off():
    with server_thread(scripted_engine()[0], root_path="/llm/") as caller:
        for path in ("/llm/v1/models", "/v1/models", "/llm/ready", "/ready", "/llm/", "/llm/page/main.js"):
            assert caller.get(path).status_code == 200, path
        assert caller.get("/llmv1/models").status_code == 404
        assert caller.get("/info/").headers["location"] == f"{caller.url}/llm/info"
        assert caller.get("/openapi.json").json()["servers"] == [{"url": "/llm/"}]


def test_https_with_a_client_certificate(tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "cert.pem")
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    files = {"ssl_keyfile": key, "ssl_certfile": certificate, "ssl_ca_certs": certificate}
    with server_thread(scripted_engine()[0], **files, ssl_cert_reqs=2) as caller:
        url, context = (
            caller.url.replace("http", "https") + "/v1/models",
            ssl.create_default_context(cafile=certificate),
        )
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            httpx.get(url, verify=context, trust_env=False)
        context.load_cert_chain(certificate, key)
        assert httpx.get(url, verify=context, trust_env=False).status_code == 200


def test_sigterm_lets_requests_finish_until_the_time_is_up(server, tmp_path, monkeypatch):
    monkeypatch.setenv("TERCET_API_KEY", "key")
    options = ["--connect", server.endpoint, "--shutdown-timeout", "2", "--enable-log-requests"]
    options += ["--log-format", "json", "--log-stats-interval", "0.2", "--swap-space", "4"]
    with server_process(tmp_path / "log", *options) as caller:
        assert caller.get("/stats").status_code == 401
        short, long = caller.open(URL, **IDS | {"max_tokens": 20}), caller.open(URL, **IDS, stream=True)
        server.until(running=2)
        caller.process.terminate()
        wait_until(lambda: caller.get("/ready").json() == {"status": "draining"})
        assert [caller.get(path).status_code for path in ("/live", "/ready", "/v1/models")] == [200, 503, 503]
        assert "tercet:num_requests_running" in caller.get("/metrics").text
        assert b'"completion_tokens":20' in read_all(short)
        assert b"The engine is closed." in read_all(long)
        assert caller.process.wait(10) == 0
    lines = list(map(json.loads, caller.log.read_text().splitlines()))
    assert [line["level"] for line in lines] == ["WARNING"] + ["INFO"] * (len(lines) - 1)
    assert "--swap-space" in lines[0]["message"] and all(line["time"].endswith("+00:00") for line in lines)
    (finished,) = (line for line in lines if line.get("output_tokens") == 20)
    assert (finished["status"], finished["prompt_tokens"]) == (200, 1)
    assert 0 < finished["first_token_seconds"] < finished["seconds"]
    assert any(
        line.get("running") and line["output_tokens_per_second"] and line["kv_cache_percent"] >= 0 for line in lines
    )
    server.idle()


def test_ctrl_c_waits_for_nobody(server, server_with):
    with server_with() as caller, socket.create_connection(caller.address) as stalled:
        stalled.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
        waiting = caller.open(URL, **IDS)
        server.until(running=1)
        caller.server.handle_exit(signal.SIGINT, None)
        assert read_all(waiting).startswith(b"HTTP/1.1 503") and read_all(stalled) == b""


def test_a_dead_worker_and_a_dead_core_are_survived_until_the_model_is_gone(tmp_path):
    options = ["--skip-tokenizer-init", "--logits-processors", SLOW]
    model = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "model")
    with server_process(tmp_path / "log", model, *options, "--max-worker-restarts", "1") as caller:
        (core,) = cores(caller.process.pid)
        reply = caller.open(URL, **IDS | {"max_tokens": 50, "logprobs": 0})
        caller.until(running=1)
        workers(core)[0].kill()
        wait_until(lambda: caller.get("/health").json() == {"status": "recovering"})
        assert [caller.get(path).status_code for path in ("/live", "/ready", "/ping")] == [200, 503, 503]
        assert b'"completion_tokens":50' in read_all(reply)
        assert caller.get("/health").json() == {"status": "ready"}

        reply = caller.open(URL, **IDS | {"max_tokens": 50, "logprobs": 0})
        caller.until(running=1)
        core.suspend()
        assert caller.get("/ready").json() == {"status": "unresponsive"}
        core.kill()
        assert b'"completion_tokens":50' in read_all(reply)
        (replica,) = caller.get("/stats").json()["replicas"]
        assert (replica["state"], replica["losses"], replica["worker_restarts"]) == ("ready", 1, 1)
        assert re.search(r'replica_losses_total{engine="0",.*} 1.0', caller.get("/metrics").text)

        whole, streamed = caller.open(URL, **IDS), caller.open(URL, **IDS, stream=True)
        caller.until(running=2)
        assert streamed.recv(12) == b"HTTP/1.1 200"
        (model / "config.json").unlink()
        cores(caller.process.pid)[0].kill()
        assert read_all(whole).startswith(b"HTTP/1.1 503") and b'{"error":' in read_all(streamed)
        assert caller.process.wait(10) != 0
    assert (
        "restarts in a row of its core failed" in caller.log.read_text() and "Traceback" not in caller.log.read_text()
    )


def test_a_guard_that_would_guard_nothing_is_refused(no_model, monkeypatch):
    files = ["--ssl-certfile", __file__, "--ssl-ca-certs", __file__]
    assert "--ssl-cert-reqs" in no_model.refusal("serve", "m", "--port", 0, *files, status=2)
    monkeypatch.setenv("TERCET_API_KEY", "")
    assert "TERCET_API_KEY is set but empty" in no_model.refusal("serve", "m", "--port", 0, status=2)
