"""HTTP itself: how clients frame a request, and sockets that hold on without being of use."""

import contextlib
import http.client
import json
import socket

import pytest

from tercet.frontend.http import connection
from tercet.frontend.http.server import listen
from tercet.frontend.http.server_config import ServerConfig
from tests.frontend.http.servers import ENDLESS, raw_request, read_all
from tests.helpers import wait_until

BODY = json.dumps({"tokens": [70, 71]}).encode()
SIZED = b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)
POST = b"POST /detokenize HTTP/1.1\r\nHost: localhost\r\n"
PROBE = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"


def sent(server, data):
    sock = socket.create_connection(server.address, timeout=30)
    sock.sendall(data)
    return sock


def kept_alive(completion):
    return raw_request("/v1/completions", completion).replace(b"Connection: close\r\n", b"")


def reply_on(sock):
    reply = http.client.HTTPResponse(sock)
    reply.begin()
    return reply.status, reply.read()


def is_closed(sock):
    with contextlib.suppress(ConnectionError):
        read_all(sock)  # which times out if the server holds on
    return sock.fileno() == -1


@pytest.mark.parametrize("offer", [b"", H2C, b"Connection: upgrade\r\nUpgrade: websocket\r\n"])
@pytest.mark.parametrize("rest", [SIZED, CHUNKED])
def test_an_offer_of_another_protocol_is_ignored(server, offer, rest):
    expected, request = (200, server.post("/detokenize", content=BODY).content), POST + offer + rest
    with sent(server, b"") as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for cut in (0, 20, request.index(b"\r\n\r\n") + 4, len(request) - 3):
            sock.sendall(request[:cut])
            server.get("/v1/models")  # by now the first part has been read
            sock.sendall(request[cut:])
            assert reply_on(sock) == expected


def test_expect_head_and_a_trailing_slash(server):
    with sent(server, POST + H2C + b"Expect: 100-continue\r\n" + SIZED.removesuffix(BODY)) as sock:
        assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(BODY)
        assert reply_on(sock)[0] == 200
    with sent(server, POST + b"Expect: 100-continue\r\nContent-Length: 999999999\r\n\r\n") as sock:
        assert sock.recv(12) == b"HTTP/1.1 413"
    for path in ("/health", "/v1/models", "/metrics", "/"):
        assert (server.head(path).status_code, server.head(path).content) == (200, b"")
    assert server.post("/v1/completions/", json={"prompt": "a"}, follow_redirects=True).status_code == 200


NO_REQUESTS = {
    "TLS": (b"\x16\x03\x01", b"Invalid method"),
    "no host": (b"GET /health HTTP/1.1\r\n\r\n", b"Host header"),
    "two hosts": (POST + b"Host: other\r\n" + SIZED, b"Host header"),
    "bad length": (POST + b"Content-Length: many\r\n\r\n", b"Content-Length"),
    "tunnel": (b"CONNECT x:1 HTTP/1.1\r\nHost: x:1\r\n\r\n", b"not a proxy"),
    "endless head": (b"GET / HTTP/1.1\r\nX: ".ljust(2**16, b"a"), b"headers have over"),
}


@pytest.mark.parametrize("name", NO_REQUESTS)
def test_what_is_no_request_is_refused_with_its_cause(server, name):
    data, cause = NO_REQUESTS[name]
    with sent(server, data) as sock:
        status, body = reply_on(sock)
    assert status == 400 and cause in body


def test_a_probe_in_http_1_0_needs_no_host(server):
    assert read_all(sent(server, b"GET /health HTTP/1.0\r\n\r\n")).startswith(b"HTTP/1.1 200")


def test_endless_trailers_and_pipelines_are_refused(server):
    with contextlib.suppress(ConnectionError), sent(server, POST + CHUNKED[:-2]) as trailers:
        trailers.sendall(b"X: y\r\n" * 30_000)
        assert b"headers have over" in trailers.recv(1000)
    more, last = PROBE + b"\r\n", PROBE + b"Connection: close\r\n\r\n"
    assert read_all(sent(server, more * 99 + last)).count(b"200 OK") == 100
    with contextlib.suppress(ConnectionError):
        assert read_all(sent(server, more * 199 + last)) == b""


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("at_once", "later"), [(PROBE + b"\r\n", b""), (b"", PROBE + b"\r\n")], ids=["at once", "later"]
)
def test_a_caller_that_leaves_with_requests_in_its_pipeline_ends_the_one_that_runs(server, stream, at_once, later):
    generated = server.idle()["total"]["generated_tokens"]
    with sent(server, kept_alive(ENDLESS | {"stream": stream}) + at_once) as sock:
        server.until(running=1)
        sock.sendall(later)
    assert server.idle()["total"]["generated_tokens"] - generated < ENDLESS["max_tokens"]


def test_callers_that_send_or_read_nothing_are_dropped(server, server_with, monkeypatch):
    for name in ("HEAD_SECONDS", "KEEP_ALIVE_SECONDS", "UNREAD_SECONDS"):
        monkeypatch.setattr(connection, name, 0.5)
    with server_with() as caller, socket.socket() as deaf:
        slow = caller.open("/v1/completions", **ENDLESS | {"max_tokens": 250})  # its answer outlasts every limit
        refused = sent(caller, b"POST /absent HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n")
        assert reply_on(refused)[0] == 404
        refused.sendall(b"more")
        silent = [refused, sent(caller, b""), sent(caller, b"\r\n"), sent(caller, b"GET /health HTTP/1.1\r\nHo")]
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.connect(caller.address)
        large = {"prompt": [7] * 500, "max_tokens": 0, "echo": True, "logprobs": 20, "n": 64}
        deaf.sendall(raw_request("/v1/completions", large))
        assert all(map(is_closed, silent))
        assert b'"completion_tokens":250' in read_all(slow)
        wait_until(lambda: not caller.server.server_state.connections, 20)


def test_stalled_sockets_make_way_when_descriptors_run_out(server, server_with, monkeypatch):
    monkeypatch.setattr(connection, "max_connections", lambda: 4)
    with server_with() as caller, contextlib.ExitStack() as stack:
        busy = [stack.enter_context(sent(caller, kept_alive(ENDLESS) + POST + SIZED[:-1]))]  # half a request follows
        server.until(running=1)
        for data in [b"", b"GET /", POST + SIZED[:-1]] * 10:
            stack.enter_context(sent(caller, data))
        assert caller.get("/health").status_code == 200 and server.stats()["running"] == 1
        while len(busy) < 4:
            busy.append(stack.enter_context(caller.open("/v1/completions", **ENDLESS)))
            server.until(running=len(busy))
        assert read_all(sent(caller, b"")).startswith(b"HTTP/1.1 503")
    server.idle()


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.parametrize(
    ("host", "addresses"),
    [("localhost", ["127.0.0.1"]), ("", ["127.0.0.1", "::1"]), ("::", ["127.0.0.1", "::1"]), ("[::1]", ["::1"])],
)
def test_a_host_is_reached_at_its_addresses_and_the_port_is_free_again_at_once(host, addresses):
    if ":" in host and not has_ipv6():
        pytest.skip("This machine has no IPv6.")
    with listen(ServerConfig(host=host, port=0)) as listeners:
        port = listeners[0].getsockname()[1]
        with socket.create_connection((addresses[0], port)):
            listeners[0].accept()[0].close()  # which leaves the port in TIME_WAIT
    with listen(ServerConfig(host=host, port=port)):
        for address in addresses if has_ipv6() else addresses[:1]:
            with socket.create_connection((address, port)) as sock:
                assert sock.getpeername()[:2] == (address, port)
