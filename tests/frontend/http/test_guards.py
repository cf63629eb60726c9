"""Keys, origins, limits and malformed bodies."""

import contextlib
import gc
import json
import random
import socket

import jsonschema
import openai
import pytest

from tercet.core.transport.contexts import collector_paused
from tercet.frontend.http import app
from tercet.frontend.http.exchange import Exchange
from tests.frontend.http.servers import ENDLESS, read_all, user
from tests.helpers import wait_until

URL = "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"enum": [1]}}}}}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
BODIES = {
    URL: {"prompt": ["a", [7]], "max_tokens": 2, "logprobs": 1, "echo": True, "logit_bias": {"7": 1}, "stop": ["a"]},
    "/v1/chat/completions": {
        "messages": [user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), CALL],
        "tools": [TOOL],
        "tool_choice": "required",
        "max_tokens": 2,
        "chat_template_kwargs": {"a": 1},
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}},
    },
    "/": {
        "inputs": "a",
        "parameters": {"max_new_tokens": 2, "details": True, "grammar": {"type": "regex", "value": "a"}},
    },
    "/tokenize": {"messages": [user("a"), CALL], "tools": [TOOL], "return_token_strs": True},
    "/detokenize": {"tokens": [7, 8]},
}
ODD = [None, True, False, 0, 1, 2, -1, 0.5, 1e-320, 1e308, 2**31, 2**63, -(2**63) - 1, 10**400, "", " ", "auto", "{"]
ODD += [
    "\0",
    "\ud800",
    "é" * 3000,
    [],
    [[]],
    [None],
    [""],
    [-1],
    [2**64],
    [{}],
    {},
    {"": None},
    {"type": []},
    {"1": 1e39},
]


def mutated(rng, value, names):
    """With one value somewhere replaced, or one known field added."""
    if isinstance(value, dict) and value and rng.random() < 0.9:
        key = rng.choice(names if rng.random() < 0.5 else list(value))
        return value | {key: mutated(rng, value.get(key), names)}
    if isinstance(value, list) and value and rng.random() < 0.8:
        at = rng.randrange(len(value))
        return [*value[:at], mutated(rng, value[at], names), *value[at + 1 :]]
    return rng.choice(ODD)


@pytest.mark.parametrize("path", BODIES)
def test_no_body_brings_a_server_error(server, path):
    schemas = server.get("/openapi.json").json()["components"]["schemas"]
    kinds = ["Parameters"] if path == "/" else ["CompletionBody", "ChatBody", "ChatSettings", "TemplateOptions"]
    names = sorted({name for kind in kinds for name in schemas[kind]["properties"]})
    rng, statuses = random.Random(path), set()
    for _ in range(250):
        data = bytearray(json.dumps(mutated(rng, BODIES[path] | {"stream": rng.random() < 0.3}, names)).encode())
        if rng.random() < 0.1:
            at = rng.randrange(len(data))
            data[at : at + rng.choice([1, 3, len(data)])] = rng.randbytes(rng.randrange(3))
        reply = server.post(path, content=bytes(data))
        assert reply.status_code == 200 or (reply.status_code in (400, 404, 422, 424) and reply.json()["error"]), data
        statuses.add(reply.status_code)
    assert 200 in statuses and len(statuses) > 1


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not JSON"),
        (b"[]", "JSON object"),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-8"),
        (b'{"prompt": "\xe9"}', "UTF-8"),
        (b'{"prompt": "a", "temperature": NaN}', "not JSON"),
        (b'{"prompt": "a", "x": ' + b"[" * 128 + b"]" * 128 + b"}", "nests over 128"),
        (b"[" * 100_000, "nests over 128"),
        (b"[" + b"[]," * 2**21, "commas and brackets"),
    ],
    ids=range(8),
)
def test_bodies_that_cannot_be_read(server, data, words):
    reply = server.post(URL, content=data)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_a_byte_order_mark_and_the_deepest_nesting_are_read(server):
    data = b'\xef\xbb\xbf{"prompt": "a",\r\n"x": ' + b"[" * 127 + b"]" * 127 + b"}"
    assert server.post(URL, content=data).status_code == 200


def test_large_stalled_and_too_many_bodies_are_refused(server_with, monkeypatch):
    monkeypatch.setattr(app, "BODY_SECONDS", 1)
    monkeypatch.setattr(app, "MAX_HELD_BODIES", 1)
    with server_with(max_body_bytes=200_000) as caller:

        def begin(length, sent):
            connection = socket.create_connection(caller.address, timeout=30)
            connection.sendall(
                b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (length, b" " * sent)
            )
            return connection

        assert caller.post(URL, content=iter([b" " * 1000] * 201)).status_code == 413  # with no length
        with begin(10**12, 1) as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 413")
        with begin(200_000, 150_000) as one, begin(200_000, 150_000) as other:
            assert {one.recv(12), other.recv(12)} == {b"HTTP/1.1 408", b"HTTP/1.1 429"}
        with begin(1000, 1) as dripping:  # it never pauses for long, but would take for ever
            dripping.settimeout(0.2)
            for _ in range(100):
                with contextlib.suppress(TimeoutError):
                    status = dripping.recv(12)
                    break
                dripping.sendall(b" ")
            assert status == b"HTTP/1.1 408"
        assert caller.post(URL, content=b'{"prompt": "a"}'.ljust(200_000)).status_code == 200


def test_a_huge_prompt_is_refused_while_health_answers(server):
    with server.open(URL, prompt="word " * 6_000_000) as connection:
        assert server.get("/health").json() == {"status": "ready"}
        assert b"this model takes 512" in read_all(connection)


@pytest.fixture
def patient_server(server_with, monkeypatch):
    """A stream's status waits for its refusal, however slow the machine is."""
    monkeypatch.setattr("tercet.frontend.http.exchange.STATUS_SECONDS", 30)
    with server_with() as caller:
        yield caller


def test_a_full_queue_is_a_429_that_leaves_nothing_behind(patient_server):
    server = patient_server
    for stream in (False, True):
        reply = server.post(URL, json=ENDLESS | {"prompt": [[7]] * 1101, "stream": stream})
        assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")
        server.idle()


def test_a_refused_request_is_freed_without_the_garbage_collector(patient_server):
    caller = patient_server
    with collector_paused():
        gc.collect()
        for stream in (False, True):
            assert caller.post(URL, json=ENDLESS | {"prompt": [[7]] * 1101, "stream": stream}).status_code == 429
            caller.idle()
        wait_until(lambda: not any(type(each) is Exchange for each in gc.get_objects()), 10)


PUBLIC_PATHS = ("/", "/page/{name}", "/health", "/live", "/ready", "/ping", "/version", "/metrics", "/openapi.json")


def test_api_keys(server_with):
    with server_with(api_key=["one", "two"]) as caller:
        assert caller.sdk("two").chat.completions.create(model="", messages=[user("Hi")], max_tokens=1).choices
        with pytest.raises(openai.AuthenticationError):
            caller.sdk("on").models.list()
        assert caller.get("/stats", headers={"Authorization": "Bearer é".encode()}).status_code == 401
        paths = caller.get("/openapi.json").json()["paths"]
        public = {(m, path) for path in paths for m in paths[path] if caller.request(m, path).status_code != 401}
        assert public == {("get", path) for path in PUBLIC_PATHS}


def test_other_origins_only_when_allowed(server, server_with):
    def allowed(caller, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        return caller.options(URL, headers={"Origin": origin} | asked).headers.get("Access-Control-Allow-Origin")

    assert allowed(server, "http://app.example") is None
    with server_with(allowed_origins=["http://app.example"], api_key=["key"]) as caller:
        assert allowed(caller, "http://app.example") == "http://app.example"
        assert allowed(caller, "http://other.example") is None


def test_logs_hold_routes_and_no_text(server):
    server.ok(URL, prompt="a secret")
    server.refusal("/generate", 422, inputs="a secret", parameters="a secret")
    wait_until(lambda: '"POST /generate HTTP/1.1" 422' in server.log.read_text())
    assert "secret" not in server.log.read_text()


def test_unknown_routes_and_methods(server):
    assert "openapi.json" in server.refusal("/v1/moderations", 404)
    assert (server.get(URL).status_code, server.get(URL).headers["Allow"]) == (405, "POST")


def test_the_openapi_document_describes_real_bodies_and_replies(server):
    document = server.get("/openapi.json").json()

    def check(value, part):
        jsonschema.validate(
            value, part["content"]["application/json"]["schema"] | {"components": document["components"]}
        )

    for path in (URL, "/v1/chat/completions", "/", "/detokenize"):
        operation = document["paths"][path]["post"]
        check(BODIES[path], operation["requestBody"])
        check(server.ok(path, **BODIES[path]), operation["responses"]["200"])
    check(server.stats(), document["paths"]["/stats"]["get"]["responses"]["200"])
    with pytest.raises(jsonschema.ValidationError, match="maximum"):
        check({"prompt": "a", "xtc_probability": 2}, document["paths"][URL]["post"]["requestBody"])
