"""The limits of the public wire, at and past each one. `test_wire.py` has the client that does not read."""

import msgspec
import pytest
import zmq

from tercet.core.client import Client
from tercet.core.gateway import MAX_PLAIN_BYTES
from tercet.core.protocol.messages import MAX_FRAME_BYTES, MAX_IMAGES
from tests.core.test_wire import GREEDY, Raw, scripted_engine


@pytest.fixture(scope="module")
def endpoint():
    with scripted_engine() as engine, Client(engine.endpoint) as innocent:
        usual = innocent.generate([4], GREEDY).outputs
        yield engine.endpoint
        assert innocent.generate([4], GREEDY).outputs == usual


def refusal(endpoint, **fields):
    with Raw(endpoint) as raw:
        raw.send("request", id=0, **{"prompt_token_ids": [1]} | fields)
        error = raw.until_finished()[1]
    return error and error["message"]


def test_a_frame_without_its_images(endpoint):
    empty = len(msgspec.msgpack.encode({"type": "request", "id": 0, "prompt_token_ids": []})) + 4  # a longer header
    assert "maximum context length" in refusal(endpoint, prompt_token_ids=[1] * (MAX_PLAIN_BYTES - empty))
    assert "beside its images" in refusal(endpoint, prompt_token_ids=[1] * (MAX_PLAIN_BYTES - empty + 1))


def test_image_tiles(endpoint):
    assert "takes no images" in refusal(endpoint, images=[b""] * MAX_IMAGES)
    assert f"length <= {MAX_IMAGES}" in refusal(endpoint, images=[b""] * (MAX_IMAGES + 1))


@pytest.mark.parametrize(
    ("field", "item", "limit"), [("bad_token_ids", [1], 16384), ("dry_sequence_breaker_ids", 1, 12288)]
)
def test_lists_that_hold_what_a_frontend_makes_of_words(endpoint, field, item, limit):
    assert refusal(endpoint, params={field: [item] * limit, "max_tokens": 1, "seed": 0}) is None
    assert field in refusal(endpoint, params={field: [item] * (limit + 1)})


def test_a_frame_over_the_limit_costs_its_sender_the_connection(endpoint):
    with Raw(endpoint) as raw, raw.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        raw.socket.send(bytes(MAX_FRAME_BYTES + 1), copy=False)
        assert monitor.poll(20_000)
        raw.socket.disable_monitor()
