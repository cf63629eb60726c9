"""These bytes are the protocol's version 1. A change that fails here breaks clients."""

from pathlib import Path

import msgspec
import pytest

from tercet.core.protocol import messages as m
from tercet.core.protocol.params import TokenParams
from tests.core.scripted import make_info

DETAILS = m.TokenLogprobs(-0.5, 2, [4], [-0.25])
TO_CORE = [
    m.Hello(1),
    m.Request(7, [1, 2], TokenParams(max_tokens=3, logit_bias={5: -1.0})),
    m.Request("a", [], None, [3], [b"\x00\x00\x80\x3f"], -1, "salt"),
    m.Abort(7),
    m.Abort("a", 1),
    m.GetStats(),
    m.Subscribe(),
    m.Subscribe(False),
]
TO_CLIENT = [
    m.Welcome(1, make_info()),
    m.Error("engine_failed", "why"),
    m.Outputs(),
    m.Outputs(
        [m.Started(7, 16)],
        [m.PromptLogprobs(7, [DETAILS])],
        [7],
        [0],
        [9],
        [-0.5],
        {0: DETAILS},
        [m.Ended(7, 0, "stop", 9)],
        [m.Finished(7), m.Finished("a", m.Error("queue_full", "why"))],
    ),
    m.Stats(
        reply=True,
        state="ready",
        iteration=1,
        timestamp=2.0,
        step_seconds=0.5,
        running=3,
        waiting=4,
        paused=5,
        running_sequences=6,
        used_blocks=7,
        free_blocks=8,
        weight_bytes=9,
        kv_bytes=10,
        worker_restarts=11,
        step=m.Counts(),
        total=m.Counts(1, 2, 3, 4, 5, 6, 7, 8),
    ),
]
GOLDEN = (Path(__file__).parent / "protocol-1.hex").read_text().split()


@pytest.mark.parametrize(
    ("message", "golden"), [*zip(TO_CORE + TO_CLIENT, GOLDEN, strict=True)], ids=range(len(GOLDEN))
)
def test_messages_keep_their_bytes(message, golden):
    assert msgspec.msgpack.encode(message).hex() == golden
    union = m.ClientMessage if message in TO_CORE else m.CoreMessage
    assert msgspec.msgpack.decode(bytes.fromhex(golden), type=union) == message
