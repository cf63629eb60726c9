"""Mixed traffic through every entry point to two small cores, while requests are cancelled and processes are killed.

`python -m tests.soak [REQUESTS KILLS]` runs the long form. Every output is compared with that of an undisturbed run.
It runs twice: with a plain Llama, and with a hybrid that has a narrow, offloaded cache and suffix drafts, and that also
sleeps and takes new weights between the kills. Everything stays on this machine, and it stops by itself.
"""

import contextlib
import io
import json
import random
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import httpx
import psutil

from tercet import LLM, EngineError, SamplingParams
from tercet.core.config import EngineConfig
from tercet.frontend.batch.options import BatchConfig
from tercet.frontend.batch.run import run_batch
from tercet.frontend.engine.handle import Engine
from tercet.frontend.http.server_config import ServerConfig
from tests import forks
from tests.checkpoints import tiny_checkpoint
from tests.helpers import free_port, wait_until
from tests.machines import Machine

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
SIZES = {"num_kv_blocks": 40, "max_num_batched_tokens": 64, "max_num_seqs": 24}  # small, so that requests are preempted
EVERY_FEATURE = {"kv_cache_dtype": "fp8", "kv_offloading_size": 0.01, "speculative_config": {"method": "suffix"}}


def draw_cases(count):
    """Prompts and their settings. Many share over 64 tokens, which the C kernels then read once for all of them."""
    rng = random.Random(0)
    stems = [rng.choices(range(6, 380), k=80) for _ in range(3)]
    cases = []
    for seed in range(count):
        shared = rng.choice(stems)[: rng.choice([rng.randrange(40), rng.randrange(64, 80)])]
        params = {"seed": seed, "max_tokens": rng.randint(1, 48), **rng.choice(STYLES)}
        cases.append((shared + rng.choices(range(6, 380), k=rng.randint(1, 30)), params))
    return cases


@contextlib.contextmanager
def calling(calls, seed):
    """Meanwhile a thread repeats each `call(rng)`. Gives a `wait_until` that also raises a call's failure."""
    over = threading.Event()

    def repeat(call, rng):
        while not over.is_set():
            call(rng)

    def wait_for(condition, seconds):
        wait_until(lambda: condition() or any(caller.done() for caller in callers), seconds)
        for caller in callers:
            if caller.done():
                caller.result()

    with ThreadPoolExecutor(len(calls)) as pool:
        numbered = enumerate(calls, seed * len(calls))
        callers = [pool.submit(repeat, call, random.Random(number)) for number, call in numbered]
        try:
            yield wait_for
        finally:
            over.set()
        for caller in callers:
            caller.result()


class Soak:
    def __init__(self, model, url, machines, folder):
        self.model, self.machines, self.folder = model, machines, Path(folder)
        self.http = httpx.Client(base_url=url, timeout=120, limits=httpx.Limits(max_keepalive_connections=0))
        endpoints = [machine.endpoint for machine in machines]
        self.engine, self.llm = Engine.connect(endpoints), LLM.connect(endpoints)
        self.done, self.kills, self.controls = Counter(), Counter(), Counter()
        self.cases = draw_cases(60)
        self.solo = [self.llm.generate([ids], SamplingParams(**params))[0].outputs for ids, params in self.cases]

    def close(self):
        for caller in (self.http, self.engine, self.llm):
            caller.close()

    def one(self, rng):
        case = rng.randrange(len(self.cases))
        ids, params = self.cases[case]
        entry_point = rng.choices(["http", "zmq", "python", "batch", "cancelled"], [10, 10, 5, 1, 5])[0]
        if entry_point == "http":
            reply = self.http.post("/v1/completions", json={"prompt": ids, **params}).raise_for_status()
            self._check_texts(case, reply.json())
        elif entry_point == "zmq":
            outputs = self._direct(rng, lambda client: client.generate(ids, SamplingParams(**params)).outputs)
            assert [output.token_ids for output in outputs] == [output.token_ids for output in self.solo[case]]
        elif entry_point == "python":
            outputs = self.llm.generate([ids], SamplingParams(**params))[0].outputs
            assert [replace(output, weight_versions=None) for output in outputs] == self.solo[case]
        elif entry_point == "batch":
            self._batch(rng)
        elif rng.random() < 0.5:
            with self.http.stream("POST", "/v1/completions", json={"prompt": ids, "stream": True, **params}):
                time.sleep(rng.random() / 50)
        else:
            self._direct(rng, lambda client: next(client.stream(ids, SamplingParams(**params))))
        self.done[entry_point] += BATCH_ROWS if entry_point == "batch" else 1

    def _direct(self, rng, call):
        """A direct client ends with its core, so its caller asks the first core, which is never killed."""
        machine = rng.choice(self.machines)
        client = machine.client
        try:
            return call(client)
        except EngineError:
            assert client in machine.killed_clients
            return call(self.machines[0].client)

    @property
    def compared(self):
        return self.done.total() - self.done["cancelled"]

    def replica_states(self):
        """As each of the three frontends sees them."""
        served = [(replica["state"], replica["losses"]) for replica in self.http.get("/stats").json()["replicas"]]
        others = (self.engine.stats().result(), self.llm.stats())
        return [served, *([(replica.state, replica.losses) for replica in stats.replicas] for stats in others)]

    def kill(self):
        """In turn the second core, the first's worker, the second core, and its worker."""
        turn = self.kills.total() % 4
        self.machines[turn // 2].kill_worker() if turn % 2 else self.machines[1].kill_core()
        self.kills["workers" if turn % 2 else "cores"] += 1
        wait_until(lambda: self.replica_states() == [[("ready", 0), ("ready", self.kills["cores"])]] * 3, 120)

    def control(self):
        """In turn an update and a sleep. The new weights equal the old, so that the outputs stay comparable."""
        engine = self.engine
        if self.controls.total() % 2:
            engine.sleep(2, "keep").result()
            engine.wake_up(None).result()
            self.controls["sleeps"] += 1
        else:
            engine.load_saved_weights(engine.save_weights(self.model), None, "keep").result()
            self.controls["updates"] += 1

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

    def storm(self, seed, requests, kills, deadline):
        """Each kill waits for its share of the requests, so that all of them fall in the thick of the work."""
        start = self.compared
        with calling([self.one] * CALLERS, seed) as wait_for:
            for share in range(kills + 1):
                goal = max(start + requests * (share + 1) // (kills + 1), self.compared + 3 * CALLERS)
                wait_for(lambda goal=goal: self.compared >= goal, deadline - time.monotonic())
                if share < kills and self.machines[0].config.zmq_controls:
                    self.control()
                if share < kills:
                    self.kill()

        def at_rest():
            stats = self.llm.stats()
            return stats.used_blocks + stats.running_sequences + stats.running + stats.waiting + stats.paused == 0

        wait_until(at_rest)


def soak(requests, kills, seconds, every_feature=False):
    model = tiny_checkpoint("qwen3_5" if every_feature else "llama")
    port, deadline = free_port(), time.monotonic() + seconds
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        options = dict(SIZES)
        if every_feature:
            options |= EVERY_FEATURE | {"kv_offloading_dir": f"{folder}/kv", "zmq_controls": True}
        machines = [stack.enter_context(contextlib.closing(Machine(model, folder, **options))) for _ in range(2)]
        for machine in machines:
            machine.wait_ready()
        command = [sys.executable, "-m", "tercet", "serve", "--port", str(port), "--disable-log-stats", "--connect"]
        log = Path(folder, "log")
        server = forks.Popen([*command, *(m.endpoint for m in machines)], stderr=stack.enter_context(log.open("w")))
        stack.enter_context(server)
        stack.callback(server.terminate)
        wait_until(lambda: "Serving at" in log.read_text() or server.poll() is not None, 120)
        assert server.poll() is None, log.read_text()
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))  # each batch's summary
        run = stack.enter_context(contextlib.closing(Soak(model, f"http://127.0.0.1:{port}", machines, folder)))

        def measure(what):
            return [what(psutil.Process(pid)) for pid in (server.pid, machines[0].core.pid, machines[0].worker.pid)]

        run.storm(0, min(requests // 5, 2000), 0, deadline)
        descriptors, memory = measure(psutil.Process.num_fds), measure(lambda process: process.memory_info().rss)
        run.storm(1, requests, kills, deadline)
        wait_until(lambda: all(map(int.__le__, measure(psutil.Process.num_fds), descriptors)))
        growth = [now - then for now, then in zip(measure(lambda p: p.memory_info().rss), memory, strict=True)]
        stats, moved = run.llm.stats(), sum(map(int, re.findall(r"its (\d+) requests will go on", log.read_text())))
        assert (
            stats.worker_restarts == run.kills["workers"] and len(run.done) == 5 and "Traceback" not in log.read_text()
        )
        assert requests < 2000 or (stats.total.preemptions and moved), "the run was too gentle to show anything"
        print(f"{run.compared} outputs compared {dict(run.done)}, kills {dict(run.kills)}, {dict(run.controls)}")
        print(f"{stats.total.preemptions} preemptions. The server moved {moved} requests to another core.")
        print("Growth in MB of the frontend, the core and the worker:", [round(each / 1e6, 1) for each in growth])
        return growth


if __name__ == "__main__":
    requests, kills = map(int, sys.argv[1:] or (5000, 20))
    for every_feature in (False, True):
        growth = soak(requests, kills, 900 + requests / 10, every_feature)
        assert max(growth) < MEMORY_SLACK, "memory has grown"
