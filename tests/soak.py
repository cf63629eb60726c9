"""Mixed traffic through every entry point of one small engine, while requests are cancelled and workers are killed.

`python -m tests.soak` runs the long form. Everything stays on loopback, and it stops by itself.
"""

import contextlib
import io
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tercet import LLM, Client, SamplingParams
from tercet.core.config import EngineConfig
from tercet.frontend.batch.config import BatchConfig
from tercet.frontend.batch.run import run_batch
from tercet.frontend.engine.handle import Engine
from tercet.frontend.http.config import ServerConfig
from tests.checkpoints import tiny_checkpoint
from tests.helpers import cores, free_port, wait_until, workers

STYLES = [
    {"temperature": 0},
    {"temperature": 1, "top_p": 0.9, "presence_penalty": 0.5},
    {"temperature": 1, "n": 3},
    {"temperature": 1, "mirostat_mode": 2},
    {"use_beam_search": True, "best_of": 3},
    {"temperature": 1, "structured_outputs": {"regex": "[a-z ]{20,60}"}},
]
CALLERS = 16
BATCH_ROWS = 10
MEMORY_SLACK = 30 << 20  # for an allocator's arenas


class Soak:
    def __init__(self, model, url, endpoint, folder):
        self.model, self.folder = model, Path(folder)
        self.http = httpx.Client(base_url=url, timeout=120, limits=httpx.Limits(max_keepalive_connections=0))
        self.client, self.engine = Client(endpoint), Engine.connect(endpoint)
        self.llm = LLM.connect(endpoint)
        self.done = Counter()
        rng = random.Random(0)
        stems = [rng.choices(range(6, 380), k=40) for _ in range(4)]
        self.cases = [
            (
                rng.choice(stems)[: rng.randrange(40)] + rng.choices(range(6, 380), k=rng.randint(1, 30)),
                {"seed": seed, "max_tokens": rng.randint(1, 48), **rng.choice(STYLES)},
            )
            for seed in range(60)
        ]
        self.solo = [self.llm.generate([ids], SamplingParams(**params))[0].outputs for ids, params in self.cases]

    def close(self):
        for caller in (self.http, self.client, self.engine, self.llm):
            caller.close()

    def one(self, rng):
        case = rng.randrange(len(self.cases))
        ids, params = self.cases[case]
        entry_point = rng.choices(["http", "zmq", "python", "batch", "cancelled"], [10, 10, 5, 1, 5])[0]
        if entry_point == "http":
            reply = self.http.post("/v1/completions", json={"prompt": ids, **params}).raise_for_status()
            self._check_texts(case, reply.json())
        elif entry_point == "zmq":
            outputs = self.client.generate(ids, SamplingParams(**params)).outputs
            assert [output.token_ids for output in outputs] == [output.token_ids for output in self.solo[case]]
        elif entry_point == "python":
            assert self.llm.generate([ids], SamplingParams(**params))[0].outputs == self.solo[case]
        elif entry_point == "batch":
            self._batch(rng)
        elif rng.random() < 0.5:
            with self.http.stream("POST", "/v1/completions", json={"prompt": ids, "stream": True, **params}):
                time.sleep(rng.random() / 50)
        else:
            with contextlib.closing(self.client.stream(ids, SamplingParams(**params))) as stream:
                next(stream)
        self.done[entry_point] += BATCH_ROWS if entry_point == "batch" else 1

    def _batch(self, rng):
        cases = rng.sample(range(len(self.cases)), BATCH_ROWS)
        source, target = (self.folder / f"{rng.getrandbits(64)}.jsonl" for _ in range(2))
        rows = [{"custom_id": str(case), "prompt": self.cases[case][0], **self.cases[case][1]} for case in cases]
        source.write_text("\n".join(map(json.dumps, rows)))
        config = BatchConfig(input_file=str(source), output_file=str(target))
        shared = contextlib.nullcontext(self.engine)
        assert run_batch(config, EngineConfig(model=self.model), ServerConfig(), SamplingParams(), lambda _: shared)
        records = [json.loads(line) for line in target.read_bytes().splitlines()]
        assert sorted(int(record["custom_id"]) for record in records) == sorted(cases)
        for record in records:
            self._check_texts(int(record["custom_id"]), record["response"]["body"])

    def _check_texts(self, case, body):
        assert [choice["text"] for choice in body["choices"]] == [output.text for output in self.solo[case]]

    def storm(self, seed, requests, kills, core, deadline):
        """Each kill waits for its share of the requests, so that all of them fall in the thick of the work."""
        over, start = threading.Event(), self.done.total()

        def call(rng):
            while not over.is_set():
                self.one(rng)

        with ThreadPoolExecutor(CALLERS) as pool:
            callers = [pool.submit(call, random.Random(seed * CALLERS + number)) for number in range(CALLERS)]
            try:
                for share in range(kills + 1):
                    restarts = self.client.stats().worker_restarts
                    goal = max(start + requests * (share + 1) // (kills + 1), self.done.total() + 3 * CALLERS)
                    while self.done.total() < goal:
                        assert time.monotonic() < deadline, f"out of time after {self.done}"
                        for caller in callers:
                            if caller.done():
                                caller.result()
                        time.sleep(0.01)
                    if share < kills:
                        workers(core)[0].kill()
                        wait_until(lambda: self.client.stats().worker_restarts > restarts)  # noqa: B023
            finally:
                over.set()
            for caller in callers:
                caller.result()

        def at_rest():
            stats = self.client.stats()
            return stats.used_blocks + stats.running_sequences + stats.running + stats.waiting + stats.paused == 0

        wait_until(at_rest)


def soak(requests, kills, seconds):
    model, port, endpoint = tiny_checkpoint("llama"), free_port(), f"tcp://127.0.0.1:{free_port()}"
    command = [
        sys.executable,
        "-m",
        "tercet",
        "serve",
        model,
        "--port",
        str(port),
        "--zmq",
        endpoint,
        "--device",
        "cpu",
    ]
    command += ["--num-kv-blocks", "40", "--max-num-batched-tokens", "64", "--max-num-seqs", "24"]
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        assert any(f":{port}" in line for line in server.stderr), "the server did not start"
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))  # each batch's summary
        run = stack.enter_context(contextlib.closing(Soak(model, f"http://127.0.0.1:{port}", endpoint, folder)))
        (core,) = cores(server.pid)

        def measure(what):
            return [what(process) for process in (psutil.Process(server.pid), core, *workers(core))]

        run.storm(0, requests // 5, 0, core, deadline)
        descriptors, memory = measure(psutil.Process.num_fds), measure(lambda process: process.memory_info().rss)
        run.storm(1, requests, kills, core, deadline)
        wait_until(lambda: all(map(int.__le__, measure(psutil.Process.num_fds), descriptors)))
        growth = [now - then for now, then in zip(measure(lambda p: p.memory_info().rss), memory, strict=True)]
        stats = run.client.stats()
        assert stats.worker_restarts == kills and stats.total.preemptions > 0 and len(run.done) == 5
        print(f"{run.done.total()} requests {dict(run.done)}, {kills} kills, {stats.total.preemptions} preemptions")
        print("Growth in MB of the frontend, the core and the worker:", [round(each / 1e6, 1) for each in growth])
        return growth


if __name__ == "__main__":
    assert max(soak(requests=5000, kills=20, seconds=900)) < MEMORY_SLACK, "memory has grown"
