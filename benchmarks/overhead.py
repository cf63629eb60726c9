"""What the core and the frontend cost, measured with a worker that does no work.

    python benchmarks/overhead.py [throughput] [step] [text] [http]

Each figure is taken at the usual size and at ten times that. The worker joins a real core as a remote worker does,
and answers every step at once with words from SmolLM2's vocabulary.
"""

import asyncio
import contextlib
import itertools
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

from tercet import AsyncLLM, SamplingParams
from tercet.core.protocol import steps
from tercet.core.protocol.messages import TEXT_DECODER, EngineInfo
from tercet.core.protocol.params import TokenParams
from tercet.workers.process.link import Link

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # only its tokenizer is loaded
VOCABULARY = 49_152
SEQUENCES = 256
SIZES = (SEQUENCES, 1000), (10 * SEQUENCES, 1000), (10 * SEQUENCES, 200)  # sequences, and the tokens of each
BLOCKS = 200_000
ROUNDS = 5  # over HTTP, of which the median and the range are given
ROUTES = {
    "/v1/completions": {"prompt": "Story:"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Tell a story."}]},
}


def idle_worker(endpoint):
    link = Link(endpoint, 0, None, rejoin=False)
    config = link.receive().config
    info = EngineInfo(
        model=MODEL,
        model_type="llama",
        tokenizer=MODEL,
        revision=None,
        vocab_size=VOCABULARY,
        max_model_len=200_000,
        defaults=TokenParams(),
        max_logprobs=config.max_logprobs,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=8192,
        max_queued_requests=config.max_queued_requests,
        block_size=config.block_size,
        num_kv_blocks=config.num_kv_blocks,
        device="cpu",
        dtype="float32",
        ops_backend="reference",
        weight_bytes=0,
        kv_bytes=0,
        logits_processors=[],
        **TEXT_DECODER,
    )
    link.send(steps.Ready(info))
    rng = random.Random(0)
    # Word frequencies fall as in real text.
    words = rng.choices(range(17, VOCABULARY), [1 / (100 + rank) for rank in range(17, VOCABULARY)], k=100_000)
    while True:
        if isinstance(step := link.receive(), steps.Step):
            count = sum(step.samples)
            start = rng.randrange(len(words) - count)
            link.send(steps.StepResult(words[start : start + count], [-1.0] * count))


@contextlib.contextmanager
def worker_options(**options):
    with tempfile.TemporaryDirectory() as folder:
        endpoint = f"ipc://{folder}/workers"
        worker = subprocess.Popen([sys.executable, __file__, "--worker", endpoint])
        try:
            yield {"worker_endpoint": endpoint, "num_remote_workers": 1, "num_kv_blocks": BLOCKS} | options
        finally:
            worker.kill()
            worker.wait()


@contextlib.contextmanager
def engine(**options):
    with worker_options(**options) as options, AsyncLLM(MODEL, **options) as llm:
        yield llm


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


async def stream_all(llm, sequences, tokens, **params):
    """Returns tokens a second, tokens a delta, and this process's processor time for a token."""

    async def read(number):
        settings = SamplingParams(max_tokens=tokens, **params)
        return [len(delta.outputs[0].token_ids) async for delta in llm.stream(f"Story {number}:", settings)]

    start, used = time.perf_counter(), time.process_time()
    sizes = [size for each in await asyncio.gather(*map(read, range(sequences))) for size in each]
    assert sum(sizes) == sequences * tokens
    return (
        sum(sizes) / (time.perf_counter() - start),
        sum(sizes) / len(sizes),
        (time.process_time() - used) / sum(sizes),
    )


def throughput():
    for sequences, tokens in SIZES:
        with engine(max_num_seqs=sequences) as llm:
            asyncio.run(stream_all(llm, SEQUENCES, 200))  # as a server that has met the common words
            rate, merged, _ = asyncio.run(stream_all(llm, sequences, tokens))
        print(f"AsyncLLM.stream, {sequences:,} x {tokens:,} tokens: {rate:,.0f} tokens/s, {merged:.1f} tokens a delta")


def step():
    async def measure(llm, waiting):
        prompts = ({"prompt_token_ids": [100 + number] * 8} for number in range(SEQUENCES + waiting))
        params = SamplingParams(max_tokens=100_000)
        # Below AsyncLLM, so that all are known to be queued before the clock starts.
        streams = [llm._engine.submit(llm._engine.prepare(prompt, params)) for prompt in prompts]
        core = psutil.Process(llm._engine._replicas.launcher.processes[0].pid)
        first, used = await llm.stats(), cpu_seconds(core)
        await asyncio.sleep(1)
        last, used = await llm.stats(), cpu_seconds(core) - used
        assert (last.running, last.waiting) == (SEQUENCES, waiting), last
        for stream in streams:
            stream.abort()
        return used / (last.iteration - first.iteration)

    for waiting, blocks in ((1000, BLOCKS), (10_000, BLOCKS), (1000, 10 * BLOCKS)):
        with engine(num_kv_blocks=blocks, skip_tokenizer_init=True) as llm:
            seconds = asyncio.run(measure(llm, waiting))
        print(f"The core's step of {SEQUENCES}, {waiting:,} waiting, {blocks:,} blocks: {seconds * 1e6:,.0f} µs")


def text():
    stops = ["\n\nUser:", " the end of it", "</answer>"]
    with engine() as llm:
        asyncio.run(stream_all(llm, SEQUENCES, 400))
        for tokens in (1000, 10_000):
            seconds = asyncio.run(stream_all(llm, 16, tokens, stop=stops))[2]
            print(f"The frontend with 3 stop strings, 16 outputs of {tokens:,} tokens: {seconds * 1e6:.1f} µs a token")


async def post(port, route, request):
    """A streamed reply, as its bytes came."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    body = json.dumps(request | {"stream": True}).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"{head}\r\nContent-Type: application/json\r\n\r\n".encode() + body)
    reply = await reader.read()
    writer.close()
    return reply


async def post_all(port, route, streams, tokens):
    request = ROUTES[route] | {"model": MODEL, "max_tokens": tokens, "stream_options": {"include_usage": True}}
    return await asyncio.gather(*(post(port, route, request) for _ in range(streams)))


def count_events(reply, tokens):
    """The events that have text. Together they must have the text of all the tokens."""
    *chunks, last = [json.loads(line[6:]) for line in reply.split(b"\n") if line.startswith(b"data: {")]
    choices = [chunk["choices"][0] for chunk in chunks]
    texts = [choice["delta"].get("content", "") if "delta" in choice else choice["text"] for choice in choices]
    assert last["usage"]["completion_tokens"] == tokens <= sum(map(len, texts)), reply[-500:]
    return sum(map(bool, texts))


@contextlib.contextmanager
def server():
    """`tercet serve`, once it has met the common words. Gives its port, and the processes by their roles."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with worker_options(port=port, max_num_seqs=10 * SEQUENCES) as options:
        [worker] = psutil.Process().children()
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        frontend = psutil.Popen([sys.executable, "-m", "tercet", "serve", MODEL, *flags], stdout=subprocess.DEVNULL)
        try:
            while frontend.poll() is None:
                with contextlib.suppress(ConnectionError):
                    for route in ROUTES:
                        asyncio.run(post_all(port, route, SEQUENCES, 200))
                    break
                time.sleep(0.2)
            [core] = frontend.children()
            yield port, {"frontend": frontend, "core": core, "worker": worker, "client": psutil.Process()}
        finally:
            frontend.terminate()
            frontend.wait()


def http():
    def measure(route, streams, tokens):
        """Tokens a second, tokens an event, and the microseconds of a token in each process."""
        start, before = time.perf_counter(), [cpu_seconds(process) for process in processes.values()]
        replies = asyncio.run(post_all(port, route, streams, tokens))
        seconds, total = time.perf_counter() - start, streams * tokens
        used = [cpu_seconds(process) - old for process, old in zip(processes.values(), before, strict=True)]
        events = sum(count_events(reply, tokens) for reply in replies)
        return total / seconds, total / events, *(1e6 * each / total for each in used)

    with server() as (port, processes):
        for route, (streams, tokens) in itertools.product(ROUTES, SIZES):
            rates, *others = zip(*(measure(route, streams, tokens) for _ in range(ROUNDS)), strict=True)
            merged, *used = map(statistics.median, others)
            shares = ", ".join(f"{role} {each:.1f}" for role, each in zip(processes, used, strict=True))
            print(
                f"{route}, {streams:,} x {tokens:,}: {statistics.median(rates):,.0f} tokens/s ({min(rates):,.0f} to "
                f"{max(rates):,.0f}), {merged:.1f} tokens an event. Processor µs a token: {shares}"
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        idle_worker(sys.argv[2])
    parts = {part.__name__: part for part in (throughput, step, text, http)}
    for name in sys.argv[1:] or parts:
        parts[name]()
