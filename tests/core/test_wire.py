"""A real core process with a scripted worker, spoken to in raw frames and through `Client`."""

import asyncio
import contextlib
import os
import random
import signal
import socket as sockets
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import pytest
import zmq

from tercet import Client, EngineError, GenerationError, InvalidRequestError, SamplingParams
from tercet.core.client.core_process import CoreProcess
from tercet.core.config import EngineConfig
from tercet.core.protocol import messages as wire
from tercet.core.protocol.params import TokenParams
from tercet.core.transport.sockets import create_keys
from tests.core.scripted import FAILING_SEED, RemoteWorker, make_info
from tests.helpers import free_port, wait_until

INFO = make_info(max_model_len=400, num_kv_blocks=2000)
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
LONG = {"max_tokens": 390, "ignore_eos": True, "seed": 0}


class Engine(msgspec.Struct):
    process: CoreProcess
    worker: RemoteWorker
    endpoint: str
    worker_endpoint: str


@contextlib.contextmanager
def scripted_engine(**options):
    endpoint, workers = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
    config = EngineConfig(model="scripted", zmq=endpoint, worker_endpoint=workers, num_remote_workers=1, **options)
    engine = Engine(CoreProcess(config), RemoteWorker(workers, INFO, config.zmq_keys), endpoint, workers)
    try:
        engine.process.wait_ready()
        yield engine
    finally:
        engine.process.close()
        engine.worker.stop()


@pytest.fixture(scope="module")
def engine():
    with scripted_engine() as engine:
        yield engine


@pytest.fixture
def client(engine):
    with Client(engine.endpoint) as client:
        yield client
        engine.worker.may_step.set()
        wait_until(lambda: (stats := client.stats()).used_blocks + stats.waiting + stats.running_sequences == 0)
        assert len(client.generate([1], GREEDY).outputs[0].token_ids) == 8


class Raw:
    def __init__(self, endpoint, **options):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        for name, value in {"linger": 0, "rcvtimeo": 20_000, **options}.items():
            setattr(self.socket, name, value)
        self.socket.connect(endpoint)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, kind, **fields):
        self.socket.send(msgspec.msgpack.encode({"type": kind, **fields}))

    def receive(self):
        while (message := msgspec.msgpack.decode(self.socket.recv())) == {"type": "outputs"}:
            pass
        return message

    def until_finished(self):
        tokens = []
        while "finished" not in (message := self.receive()):
            tokens += message.get("token_ids", [])
        return tokens + message.get("token_ids", []), message["finished"][0][1]


def test_the_handshake_checks_the_version(engine):
    with Raw(engine.endpoint) as raw:
        raw.send("hello", version=99)
        assert "version 1, not 99" in raw.receive()["message"]
        raw.send("hello", version=1)
        info = raw.receive()["info"]
        assert (info["vocab_size"], info["encoder"], info["max_images"]) == (INFO.vocab_size, None, 0)
        assert info.keys().isdisjoint(["pooling", "speech", "adapters", "kv_windows", "num_states", "max_image_tokens"])


def test_a_control_is_answered_once_the_workers_have_done_it(engine, client):
    prompt = [1, 2, 3] * 4
    assert [client.generate(prompt, GREEDY).num_cached_tokens for _ in range(2)][1] > 0
    client.reset_prefix_cache()
    assert client.generate(prompt, GREEDY).num_cached_tokens == 0
    with Raw(engine.endpoint) as raw:
        raw.send("control", id="a", action={"type": "reset_prefix_cache"})
        assert raw.receive() == {"type": "controldone", "id": "a"}
        raw.send("control", id="b", action={"type": "other"})
        assert (refusal := raw.receive())["id"] == "b" and "other" in refusal["error"]["message"]


def test_a_public_socket_cannot_stop_the_engine_or_change_its_weights_unless_it_is_allowed(engine):
    weights = {"name": "1", "digest": "d", "updates": [[{"path": "new.safetensors", "size": 1, "modified_ns": 1}]]}
    actions = [{"type": kind} for kind in ("pause", "resume", "sleep", "wake_up")]
    actions += [{"type": kind, "weights": weights} for kind in ("check_weights", "load_weights")]
    actions += [{"type": "reset_prefix_cache", "reset_running_requests": True}]
    with Raw(engine.endpoint) as refused, scripted_engine(zmq_controls=True) as trusting:
        with Raw(trusting.endpoint) as allowed:
            for action in actions:
                refused.send("control", id=0, action=action), allowed.send("control", id=0, action=action)
                assert "zmq_controls" in refused.receive()["error"]["message"]
                assert allowed.receive() == {"type": "controldone", "id": 0}
        with Client(trusting.endpoint) as client:
            assert client.generate([1], GREEDY).weight_version == client.info.weight_version == "1"


def test_blocking_async_and_streamed_calls_agree(client):
    whole = client.generate([1, 2], GREEDY).outputs[0]
    assert (len(whole.token_ids), whole.finish_reason) == (8, "length")
    assert [token for part in client.stream([1, 2], GREEDY) for token in part.token_ids] == whole.token_ids

    async def both():
        parts = [token async for part in client.astream([1, 2], GREEDY) for token in part.token_ids]
        return parts, (await client.agenerate([1, 2], GREEDY)).outputs[0], (await client.astats()).running

    assert asyncio.run(both()) == (whole.token_ids, whole, 0)


def test_the_client_ranks_best_of_and_refuses_text_settings(client):
    every = client.generate([1], SamplingParams(n=4, seed=1, max_tokens=5)).outputs
    best = client.generate([1], SamplingParams(best_of=4, seed=1, max_tokens=5)).outputs
    assert [output.token_ids for output in best] == [max(every, key=lambda output: sum(output.logprobs)).token_ids]
    with pytest.raises(InvalidRequestError, match="stop needs a tokenizer"):
        client.generate([1], SamplingParams(stop="x"))
    with pytest.raises(GenerationError, match="scripted failure"):
        client.generate([1], SamplingParams(seed=FAILING_SEED, ignore_eos=True))


def test_every_step_is_reported_to_a_subscriber(client):
    steps = []
    cancel = client.subscribe(steps.append)
    client.generate([5, 6, 7], GREEDY)
    cancel()
    last = client.stats()
    assert [stats.iteration for stats in steps] == list(range(last.iteration - 7, last.iteration + 1))
    assert [(stats.step.prompt_tokens, stats.step.generated_tokens) for stats in steps] == [(3, 1)] + [(0, 1)] * 7
    assert (steps[0].running, steps[0].used_blocks + steps[0].free_blocks) == (1, INFO.num_kv_blocks)
    assert steps[0].used_blocks > 0 and (steps[0].weight_bytes, steps[0].kv_bytes) == (1, 2)


def test_ids_belong_to_their_client(engine, client):
    engine.worker.may_step.clear()
    with Raw(engine.endpoint) as first, Raw(engine.endpoint) as second:
        for raw, prompt in ((first, [1]), (second, [2]), (second, [3])):
            raw.send("request", id=1, prompt_token_ids=prompt, params=GREEDY.for_core())
        while (message := second.receive())["type"] != "error":
            pass
        assert "in use" in message["message"]
        first.send("abort", id=1)
        assert first.until_finished() == ([], None)
        engine.worker.may_step.set()
        assert second.until_finished() == (client.generate([2], GREEDY).outputs[0].token_ids, None)


def test_a_client_that_vanishes_has_its_requests_cancelled(engine, client):
    engine.worker.may_step.clear()
    with Raw(engine.endpoint) as raw:
        for key in range(12):
            raw.send("request", id=key, prompt_token_ids=[1], params=LONG)
        wait_until(lambda: (stats := client.stats()).running + stats.waiting == 12)
    wait_until(lambda: (stats := client.stats()).running + stats.waiting + stats.used_blocks == 0)


def test_requests_may_pile_up_while_the_model_loads_and_their_client_may_leave():
    endpoint, workers = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
    config = EngineConfig(model="scripted", zmq=endpoint, worker_endpoint=workers, num_remote_workers=1)
    with contextlib.closing(CoreProcess(config)) as process:
        with Raw(endpoint, immediate=1) as raw:  # so that sending waits for the connection
            for key in range(200):
                raw.send("request", id=key, prompt_token_ids=[1], params={"max_tokens": 1})
            time.sleep(0.2)
        time.sleep(2.5 * wire.HEARTBEAT_MS / 1000)  # one heartbeat finds it gone, and another follows
        worker = RemoteWorker(workers, INFO)
        process.wait_ready()
        with Client(endpoint) as client:
            assert len(client.generate([1], GREEDY).outputs[0].token_ids) == 8
        worker.stop()


def test_ctrl_c_while_sending_leaves_the_client_usable(client, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "write", interrupted)
        client.generate([1], GREEDY)
    assert asyncio.run(asyncio.wait_for(client.agenerate([1], GREEDY), 10)).outputs


def test_leaving_a_stream_aborts_its_request(client):
    before = client.stats().total.generated_tokens
    for _ in range(10):
        stream = client.stream([1], SamplingParams(n=3, **LONG))
        next(stream)
        stream.close()
    wait_until(lambda: client.stats().running == 0)
    assert client.stats().total.generated_tokens - before < 10 * 390


def test_a_client_that_falls_behind_loses_nothing(engine, client):
    engine.worker.may_step.clear()
    with Raw(engine.endpoint, rcvhwm=1, sndhwm=0) as slow:
        names = [f"{number:0900}" for number in range(30_000)]  # more than the sockets hold; each error repeats one
        for name in names:
            slow.send(name)
        slow.send("request", id=0, prompt_token_ids=[1], params=LONG)
        wait_until(lambda: client.stats().running == 1, seconds=60)
        for name in names:
            assert name in slow.receive()["message"]


def test_a_client_that_does_not_read_is_cut_off_with_a_reason_and_stalls_nobody(engine, client):
    engine.worker.may_step.clear()
    with Raw(engine.endpoint, rcvhwm=1, sndhwm=0) as slow:
        slow.send("request", id=0, prompt_token_ids=[1], params=LONG)
        wait_until(lambda: client.stats().running == 1)
        for _ in range(90_000):  # each is answered by a kilobyte
            slow.send("x" * 1000)
        wait_until(lambda: client.stats().running == 0, seconds=60)
        engine.worker.may_step.set()
        assert len(client.generate([1], GREEDY).outputs[0].token_ids) == 8
        assert "waiting for this client" in slow.until_finished()[1]["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt_token_ids": []}, "empty"),
        ({"prompt_token_ids": [-1]}, "id -1"),
        ({"prompt_token_ids": "text"}, "prompt_token_ids"),
        ({"params": {"stop": ["x"]}}, "unknown field `stop`"),
        ({"params": {"top_k": 0.5}}, "top_k"),
        ({"params": {"logits_processors": [b"a pickle"]}}, "Python logits processors"),
        ({"params": {"logits_processors": ["os:system"]}}, "started with"),
        ({"images": [b""]}, "no images"),
        ({"params": {"structured_outputs": {"regex": "x" * (17 << 20)}}}, "beside its images"),
        ({"params": {"structured_outputs": {"json": {"enum": [[]] * (3 << 20)}}}}, "have over 2,097,152 bytes"),
        ({"params": {"allowed_token_ids": [1] * 13}}, "longer than the vocabulary"),
    ],
)
def test_a_bad_request_gets_its_final_message(engine, client, fields, cause):
    with Raw(engine.endpoint) as raw:
        raw.send("request", **{"id": "a", "prompt_token_ids": [1]} | fields)
        _, error = raw.until_finished()
    assert error["code"] == "invalid_request" and cause in error["message"]


def test_malformed_and_extreme_frames_harm_nobody(engine, client):
    rng = random.Random(0)
    extremes = [None, True, -1, 0, 1, 2, 3, 2**31, 2**63, 2**64 - 1, -(2**63), 1e-300, 0.5, 1e308, float("nan"), ""]
    extremes += ["é", b"\xff", [], [0], [[]], [[1]], [2**40], {}, {1: 1}, {"json": {1: b""}}, {"choice": [0]}]
    expected = client.generate([4], GREEDY).outputs
    with Raw(engine.endpoint, rcvhwm=0) as raw:
        for key in range(2000):
            params = {
                name: rng.choice(extremes) for name in rng.sample(TokenParams.__struct_fields__, rng.randint(1, 2))
            }
            fields = {"prompt_token_ids": [1, 2], "params": {"max_tokens": 3} | params}
            if rng.random() < 0.3:
                fields[rng.choice(wire.Request.__struct_fields__[1:])] = rng.choice(extremes)
            raw.send("request", id=key, **fields)
        finished = []
        while len(finished) < 2000:
            finished += raw.receive().get("finished", [])
        assert sorted(key for key, _ in finished) == list(range(2000))
        assert 100 < sum(error is None for _, error in finished) < 1900

        good = msgspec.msgpack.encode(wire.Request(1, [1], TokenParams(max_tokens=1, structured_outputs={"json": {}})))
        junk = [b"", b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", good[:-1] + b"\x91" * 100_000, good + b"!"]
        junk += [rng.randbytes(rng.randrange(1, 40)) for _ in range(300)] + [good[:end] for end in range(len(good))]
        for frame in junk:
            raw.socket.send(frame)
            assert (answer := raw.receive())["type"] == "error" or answer["finished"][0][1]
        raw.socket.send_multipart([b"", good])
        assert "one frame" in raw.receive()["message"]
    assert client.generate([4], GREEDY).outputs == expected


def test_the_example_written_from_the_protocol_page(engine):
    example = Path(__file__).parents[2] / "examples" / "zmq_client.py"
    done = subprocess.run(
        [sys.executable, example, engine.endpoint, "1", "2"], capture_output=True, text=True, timeout=60
    )
    with Client(engine.endpoint) as client:
        expected = client.generate([1, 2], SamplingParams(temperature=0, max_tokens=16)).outputs[0]
    assert done.stdout.split() == [*map(str, expected.token_ids), expected.finish_reason]


def test_the_client_needs_only_pyzmq_and_msgspec():
    code = "from tercet import Client, SamplingParams; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "zmq" in loaded and not {"numpy", "torch", "transformers"} & set(loaded)


def test_keys_admit_only_their_holders(tmp_path):
    ours, theirs = str(tmp_path / "ours"), str(tmp_path / "theirs")
    create_keys(ours), create_keys(theirs)
    Path(theirs, "server.key").write_bytes(Path(ours, "server.key").read_bytes())
    with scripted_engine(zmq_keys=ours) as engine:
        for keys in (None, theirs):
            with pytest.raises(EngineError, match="No core answered"):
                Client(engine.endpoint, keys=keys, timeout=0.5)
        with Client(engine.endpoint, keys=ours) as client:
            assert len(client.generate([1], GREEDY).outputs[0].token_ids) == 8


def test_an_open_or_busy_endpoint_is_refused(tmp_path):
    with sockets.create_server(("127.0.0.1", 0)) as port, sockets.socket(sockets.AF_UNIX) as path:
        path.bind(str(tmp_path / "s"))
        path.listen()
        for endpoint, cause in [
            ("tcp://*:0", "zmq_keys"),
            (f"tcp://127.0.0.1:{port.getsockname()[1]}", "already in use"),
            (f"ipc://{tmp_path}/s", "already in use"),
            ("5555", "tcp://HOST:PORT"),
        ]:
            with pytest.raises(EngineError, match=cause):
                CoreProcess(EngineConfig(model="none", zmq=endpoint)).wait_ready()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_callers_hear_within_five_seconds_that_the_core_is_lost(how):
    with scripted_engine() as engine, Client(engine.endpoint) as client:
        stream = client.stream([1], SamplingParams(**LONG))
        next(stream)
        engine.worker.may_step.clear()
        os.kill(engine.process.pid, how)
        start = time.monotonic()
        with pytest.raises(EngineError, match="died"):
            list(stream)
        assert time.monotonic() - start < 5
        with pytest.raises(EngineError):
            client.generate([1], GREEDY)
        os.kill(engine.process.pid, signal.SIGKILL)


def test_a_lost_remote_worker_may_rejoin_but_not_too_late():
    with scripted_engine(worker_join_timeout=3.0) as engine, Client(engine.endpoint) as client:
        params = SamplingParams(**LONG)
        expected = client.generate([1], params).outputs[0].token_ids
        stream = client.stream([1], params)
        tokens = list(next(stream).token_ids)
        engine.worker.stop()
        wait_until(lambda: client.stats().state == "recovering")
        engine.worker = RemoteWorker(engine.worker_endpoint, INFO)
        assert tokens + [token for part in stream for token in part.token_ids] == expected

        engine.worker.stop()
        with pytest.raises(EngineError, match=r"rank \[0\] have not joined in 3 s"):
            client.generate([1], params)
