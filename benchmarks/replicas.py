"""What one frontend carries, and how well it routes, measured with cores that do no work.

    python benchmarks/replicas.py [python] [http] [hits]

One process plays all the cores, over the public protocol on loopback. Each step gives every open request a word from
SmolLM2's vocabulary. A core remembers the prefixes that it has seen, as a real one's cache would.
"""

import asyncio
import contextlib
import itertools
import multiprocessing
import random
import socket
import subprocess
import sys
import time
from collections import OrderedDict
from unittest import mock

import msgspec
import psutil
import zmq
from overhead import MODEL, VOCABULARY, cpu_seconds, post

from tercet import LLM, AsyncLLM, SamplingParams
from tercet.core.protocol import messages as wire
from tercet.core.protocol.params import TokenParams
from tercet.frontend.engine.routing import Router
from tercet.frontend.engine.statistics import NOTHING

SIZES = (2, 8, 32)
SEQUENCES = 256  # in all, over the replicas
BLOCK, BLOCKS = 16, 4096
INFO = wire.EngineInfo(
    **dict.fromkeys(("model_type", "model_digest", "device", "dtype", "ops_backend"), "scripted"),
    **wire.TEXT_DECODER,
    logits_processors=[],
    model=MODEL,
    tokenizer=MODEL,
    revision=None,
    vocab_size=VOCABULARY,
    defaults=TokenParams(),
    max_model_len=8192,
    max_logprobs=20,
    max_num_seqs=256,
    max_num_batched_tokens=8192,
    max_queued_requests=16_384,
    block_size=BLOCK,
    num_kv_blocks=BLOCKS,
    weight_bytes=0,
    kv_bytes=0,
)
WORDS = random.Random(0).choices(range(300, 20_000), k=1 << 16)


class ScriptedCore:
    def __init__(self, context):
        self.socket = context.socket(zmq.ROUTER)
        self.socket.sndhwm = self.socket.rcvhwm = 0
        self.endpoint = f"tcp://127.0.0.1:{self.socket.bind_to_random_port('tcp://127.0.0.1')}"
        self.client, self.open, self.started, self.cache = None, {}, [], OrderedDict()

    def send(self, message):
        self.socket.send_multipart([self.client, msgspec.msgpack.encode(message)])

    def receive(self):
        self.client, frame = self.socket.recv_multipart()
        match message := msgspec.msgpack.decode(frame, type=wire.ClientMessage):
            case wire.Hello():
                self.send(wire.Welcome(wire.VERSION, INFO))
            case wire.GetStats():
                self.send(msgspec.structs.replace(NOTHING, state="ready"))
            case wire.Request():
                self.started.append(wire.Started(message.id, self.remember(message.prompt_token_ids)))
                self.open[message.id] = (
                    message.prompt_token_ids,
                    len(message.prompt_token_ids) + message.params.max_tokens,
                )

    def remember(self, tokens):
        """Returns how many of the tokens were cached. As in a real core, a prefix outlives its continuations."""
        blocks = (tuple(tokens[end - BLOCK : end]) for end in range(BLOCK, len(tokens), BLOCK))
        names = list(itertools.accumulate(blocks, lambda before, block: hash((before, block)), initial=0))[1:]
        cached = sum(1 for _ in itertools.takewhile(self.cache.__contains__, names))
        for name in reversed(names):
            self.cache[name] = None
            self.cache.move_to_end(name)
        while len(self.cache) > BLOCKS:
            self.cache.popitem(last=False)
        return cached * BLOCK

    def step(self):
        ids, first = list(self.open), random.randrange(len(WORDS) - len(self.open))
        words = WORDS[first : first + len(ids)]
        outputs = wire.Outputs(self.started, [], ids, [0] * len(ids), words, [-1.0] * len(ids))
        for id_, word in zip(ids, words, strict=True):
            tokens, length = self.open[id_]
            tokens.append(word)
            if len(tokens) == length:
                self.remember(self.open.pop(id_)[0])
                outputs.ended.append(wire.Ended(id_, 0, "length"))
                outputs.finished.append(wire.Finished(id_))
        self.started = []
        self.send(outputs)


def play_cores(count, step_seconds, parent):
    context, poller, next_step = zmq.Context(), zmq.Poller(), 0.0
    cores = {core.socket: core for core in (ScriptedCore(context) for _ in range(count))}
    for core in cores.values():
        poller.register(core.socket, zmq.POLLIN)
    parent.send([core.endpoint for core in cores.values()])
    while True:
        busy = any(core.open for core in cores.values())
        while ready := poller.poll(max(0, 1000 * (next_step - time.monotonic())) if busy else None):
            for socket_, _ in ready:
                cores[socket_].receive()
            busy = True
        next_step = time.monotonic() + step_seconds
        for core in cores.values():
            if core.open:
                core.step()


@contextlib.contextmanager
def scripted_cores(count, step_seconds):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=play_cores, args=(count, step_seconds, theirs))
    process.start()
    try:
        yield ours.recv()
    finally:
        process.kill()


def python(count):
    """Whole outputs with their text, from cores that step every 25 ms with 32 requests each."""
    params = SamplingParams(max_tokens=200)
    with scripted_cores(count, 0.025) as endpoints, LLM.connect(endpoints) as llm:
        prompts = [WORDS[start : start + 128] for start in range(32 * count)]
        llm.generate(prompts, SamplingParams(max_tokens=20))
        began, used = time.monotonic(), time.process_time()
        tokens = sum(result.num_generated_tokens for result in llm.generate(prompts, params))
        seconds, used = time.monotonic() - began, time.process_time() - used
    return f"{tokens / used:,.0f} tokens for each second of CPU time, at {tokens / seconds:,.0f} tokens/s"


async def read_streams(port, max_tokens):
    requests = ({"prompt": WORDS[start : start + 128], "max_tokens": max_tokens} for start in range(SEQUENCES))
    replies = await asyncio.gather(*(post(port, "/v1/completions", request) for request in requests))
    assert all(b"data: [DONE]" in reply for reply in replies)
    return sum(reply.count(b"data: {") for reply in replies)


def http(count, max_tokens=200):
    """Streams from cores that step every 25 ms. An event holds several tokens only if the server falls behind."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with scripted_cores(count, 0.025) as endpoints:
        command = [sys.executable, "-m", "tercet", "serve", "--port", str(port), "--disable-log-stats", "--connect"]
        with psutil.Popen([*command, *endpoints], stderr=subprocess.PIPE, text=True) as server:
            try:
                assert any("Serving at" in line for line in server.stderr), "the server did not start"
                asyncio.run(read_streams(port, 4))
                used = cpu_seconds(server)
                events = asyncio.run(read_streams(port, max_tokens))
                used, tokens = cpu_seconds(server) - used, SEQUENCES * max_tokens
            finally:
                server.terminate()
    return (
        f"{tokens / used:,.0f} tokens for each second of the server's CPU time, {tokens / events:.2f} tokens an event"
    )


async def hit_rate(endpoints):
    """16 users for each replica. Each holds two chats of six turns, under one of 8 system prompts of 512 tokens."""
    rng, cached, asked = random.Random(0), 0, 0
    systems = [rng.choices(WORDS, k=512) for _ in range(8)]

    async def user(llm, rng):
        nonlocal cached, asked
        for _ in range(2):
            chat = list(rng.choice(systems))
            for _ in range(6):
                await asyncio.sleep(rng.random() * 0.2)
                chat += rng.choices(WORDS, k=rng.randint(32, 256))
                result = await llm.generate(chat, SamplingParams(max_tokens=rng.randint(16, 112), detokenize=False))
                cached, asked = cached + result.num_cached_tokens, asked + len(chat)
                chat += result.outputs[0].token_ids

    async with AsyncLLM.connect(endpoints) as llm:
        await asyncio.gather(*(user(llm, random.Random(seed)) for seed in range(16 * len(endpoints))))
    return cached / asked


def hits(count):
    turns, rates = itertools.count(), []
    in_turn = mock.patch.object(Router, "choose", lambda _, request, replicas: replicas[next(turns) % len(replicas)])
    for routing in (contextlib.nullcontext(), in_turn):
        with scripted_cores(count, 0.005) as endpoints, routing:
            rates.append(asyncio.run(hit_rate(endpoints)))
    return f"{rates[0]:.1%} of prompt tokens cached, and {rates[1]:.1%} with round robin"


if __name__ == "__main__":
    for part in sys.argv[1:] or ("python", "http", "hits"):
        for size in SIZES:
            print(f"{part}, {size} replicas:", {"python": python, "http": http, "hits": hits}[part](size), flush=True)
