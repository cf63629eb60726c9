"""Requests at and around each limit of the HTTP server, beside a stream that must not notice them."""

import contextlib
import functools
import json
import random
import socket

import pytest

from tests.frontend.http.processors import SLOW
from tests.frontend.http.servers import user

URL = "/v1/completions"
INNOCENT = {"prompt": "Once", "max_tokens": 20, "ignore_eos": True, "seed": 1, "return_token_ids": True}
SHORT = {"prompt": [7], "max_tokens": 1}
AT_ONCE = {"logit_bias": {"2": 100}, "max_tokens": 511}  # it may run long, but its first token ends it
REPEATED = {"echo": True, "logprobs": 6, "n": 64, "max_tokens": 0, "stream": True}


def raw(path, data, head_size=0):
    headers = f"Host: localhost\r\nConnection: close\r\nContent-Length: {len(data)}"
    head = f"POST {path} HTTP/1.1\r\n{headers}\r\nX: ".encode()
    return head.ljust(head_size - 4, b"x") + b"\r\n\r\n" + data


def post(path, **body):
    return raw(path, json.dumps(body, separators=(",", ":")).encode())


def beside_a_prompt(value):
    """A body with one bracket and one comma of its own."""
    return raw(URL, b'{"prompt": "a", "x": %b}' % value)


def with_tools(names):
    return post("/tokenize", messages=[user("a")], tools=[{"function": {"name": name}} for name in names])


# The limit, a request of a given size, and the words of its refusal.
LIMITS = {
    "body": (2**25, lambda size: raw(URL, b'{"prompt": "a"}'.ljust(size)), "max-body-bytes"),
    "head": (2**16, lambda size: raw(URL, b'{"prompt": "a"}', size), "headers have over"),
    "nesting": (128, lambda size: beside_a_prompt(b"[" * (size - 1) + b"]" * (size - 1)), "nests over"),
    "commas": (2**21, lambda size: beside_a_prompt(b"[0%b]" % (b",0" * (size - 3))), "commas and brackets"),
    "fields": (1024, lambda size: post(URL, **SHORT, **dict.fromkeys(map(str, range(size - 2)), 1)), "1,024 fields"),
    "prompts": (2048, lambda size: post(URL, prompt=[[7]] * size, max_tokens=0), "2,048 prompts"),
    "sequences": (4096 // 64, lambda size: post(URL, prompt=[[7]] * size, n=64, max_tokens=1), "at most 4,096"),
    "settings": (255, lambda size: post(URL, prompt=[[7]] * size, stop=["a" * 1024] * 64, max_tokens=1), "255 prompts"),
    "messages": (16_384, lambda size: post("/tokenize", messages=[user("")] * size), "messages"),
    "tools": (512, lambda size: with_tools(map(str, range(size))), "tools"),
    "tool name": (256, lambda size: with_tools(["f" * size]), "name"),
    "request_id": (256, lambda size: post(URL, **SHORT, request_id="é" * size), "request_id"),
    "cache_salt": (1024, lambda size: post(URL, **SHORT, cache_salt="é" * size), "cache_salt"),
    "tokenize": (2**22, lambda size: post("/tokenize", prompt="a", x="x" * (size - 21)), "4,194,304 bytes"),
    "TGI tokenize": (2**20, lambda size: post("/tokenize", inputs=("<unk>" * size)[:size]), "1,048,576 bytes"),
    "detokenize": (2**20, lambda size: post("/detokenize", tokens=[70] * size), "tokens"),
    "reply logprobs": (128, lambda size: post(URL, prompt=[[7]] * size, logprobs=15, **AT_ONCE), "1,048,576"),
    "reply size": (32, lambda size: post(URL, prompt=[[7] * 511] * size, **REPEATED), "8,388,608"),
}


def exchange(server, request):
    """The reply, or its first megabyte."""
    with socket.create_connection(server.address, timeout=60) as sock:
        with contextlib.suppress(ConnectionError):  # a refusal does not wait for the rest of the request
            sock.sendall(request)
        reply = b""
        with contextlib.suppress(ConnectionError):
            while len(reply) < 2**20 and (piece := sock.recv(1 << 16)):
                reply += piece
        return reply


@functools.cache
def usual_tokens(server):
    return server.ok(URL, **INNOCENT)["choices"][0]["token_ids"]


def beside_a_stream(server, work):
    expected, restarts = usual_tokens(server), server.stats()["worker_restarts"]
    with server.stream("POST", URL, json=INNOCENT | {"stream": True, "logits_processors": [SLOW]}) as stream:
        result = work()
        events = [json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {")]
    assert [token for event in events for token in event["choices"][0]["token_ids"]] == expected
    assert server.stats()["worker_restarts"] == restarts
    return result


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_holds_exactly_and_harms_nobody(server, name):
    limit, request, words = LIMITS[name]
    rng = random.Random(name)
    for size in (rng.randint(limit // 16 + 2, limit // 5), limit, limit + 1, rng.randint(limit + 2, limit * 5 // 4)):
        reply = beside_a_stream(server, functools.partial(exchange, server, request(size)))
        if size > limit:
            assert reply[9:12] in (b"400", b"413") and words.encode() in reply, reply[:500]
        else:  # that many prompts can fill this server's short queue
            assert reply[9:12] == b"200" or (name == "prompts" and reply[9:12] == b"429"), reply[:500]
    server.idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_is_the_same_as_its_small_parts(server, stream):
    body = {"prompt": list(range(100, 280)), "echo": True, "logprobs": 20, "prompt_logprobs": 20, "max_tokens": 0}
    (small,) = server.ok(URL, **body)["choices"]

    def large():
        many = body | {"prompt": [body["prompt"]] * 2, "n": 4}
        replies = server.events(URL, **many) if stream else [server.ok(URL, **many)]
        return sorted((choice for reply in replies for choice in reply["choices"]), key=lambda choice: choice["index"])

    assert beside_a_stream(server, large) == [small | {"index": index} for index in range(8)]
