"""Replicas on a Ray cluster of three machines, which are killed and cut off under open requests.

`python -m tests.cluster` needs root and iproute2. Each machine is a network namespace. They are joined to each other
and to nothing else, and are removed at the end. The first has Ray's head and the frontend, and no room for a replica.
"""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from tercet import LLM, SamplingParams
from tercet.core.client.ray_driver import RAY_SETTINGS
from tests.helpers import wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADDRESSES = ["10.77.0.1", "10.77.0.2", "10.77.0.3"]
RAY_ADDRESS = f"{ADDRESSES[0]}:6379"
SLOW = "tests.frontend.http.processors:slow"
STYLES = [
    {"temperature": 0, "prompt_logprobs": 1},
    {"temperature": 1, "seed": 1, "n": 2, "repetition_penalty": 1.3},
    {"temperature": 1, "seed": 2, "mirostat_mode": 2},
    {"temperature": 1, "seed": 3, "structured_outputs": {"regex": "([a-m][n-z][0-9]){200}"}},
    {"use_beam_search": True, "best_of": 2},
    {"temperature": 1, "seed": 4, "top_p": 0.9},
]
# `ray start`, with the machine's address given wherever Ray would ask for the route to a public DNS server.
RAY_START = """
import sys, ray._private.services as services, ray.scripts.scripts as scripts
address = sys.argv.pop(1)
services.ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: address
scripts.main()
"""


def ip(*words):
    return subprocess.run(["ip", *map(str, words)], check=True, capture_output=True, text=True).stdout


class Node:
    def __init__(self, prefix, number, folder):
        self.name, self.number, self.folder, self.address = f"{prefix}-{number}", number, folder, ADDRESSES[number]
        self.head = f"{prefix}-0"

    def create(self):
        ip("netns", "add", self.name)
        if self.number:
            port = f"port{self.number}"
            ip("-n", self.head, "link", "add", "name", port, "type", "veth", "peer", "name", "eth0", "netns", self.name)
            ip("-n", self.head, "link", "set", port, "master", "eth0", "up")
        else:
            ip("-n", self.name, "link", "add", "name", "eth0", "type", "bridge")
        ip("-n", self.name, "address", "add", f"{self.address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            ip("-n", self.name, "link", "set", link, "up")

    def start_ray(self):
        role = ["--address", RAY_ADDRESS, "--num-cpus", "2"]
        if not self.number:
            role = ["--head", "--num-cpus", "0", "--include-dashboard", "false"]
        command = ["ip", "netns", "exec", self.name, sys.executable, "-c", RAY_START, self.address, "start", *role]
        command += ["--node-ip-address", self.address, "--object-store-memory", str(80 << 20), "--disable-usage-stats"]
        with tempfile.TemporaryFile("w+") as log:  # this home keeps the head from asking metadata services
            status = subprocess.call(command, env=os.environ | {"HOME": self.folder}, stdout=log, stderr=log)
            log.seek(0)
            assert status == 0, log.read()

    def link(self, state):
        ip("-n", self.head, "link", "set", f"port{self.number}", state)

    def kill(self):
        """Only this run has started processes in the namespace."""
        while pids := ip("netns", "pids", self.name).split():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            time.sleep(0.05)

    def remove(self):
        self.kill()
        ip("netns", "delete", self.name)


def check_streams(nodes, model):
    prompts = [f"Request number {number}, which is long enough to fill a block" for number in range(len(STYLES))]
    params = [SamplingParams(max_tokens=80, min_tokens=80, logits_processors=[SLOW], **style) for style in STYLES]
    options = {"data_parallel_size": 2, "data_parallel_backend": "ray", "logits_processors": [SLOW]}
    with LLM(model, **options) as llm, ThreadPoolExecutor() as pool:

        def run():
            return [(result.outputs, result.prompt_logprobs) for result in llm.generate(prompts, params)]

        def homes():
            replicas = llm.stats().replicas
            return [ADDRESSES.index(urlsplit(each.endpoint).hostname) for each in replicas if each.state == "ready"]

        def survive(what, disturb, mend=lambda: None):
            before, running = llm.stats(), pool.submit(run)
            wait_until(lambda: llm.stats().total.generated_tokens > before.total.generated_tokens + 40, 60)
            assert all(each.running for each in llm.stats().replicas)
            began = time.monotonic()
            disturb()
            assert running.result(300) == expected
            finished = time.monotonic() - began
            mend()
            wait_until(lambda: len(homes()) == 2, 300)
            losses = [now.losses - then.losses for now, then in zip(llm.stats().replicas, before.replicas, strict=True)]
            assert any(losses)
            times = f"done after {finished:.0f} s, all ready after {time.monotonic() - began:.0f} s"
            print(f"{what}: the same tokens; {sum(losses)} lost, {times}, on nodes {homes()}", flush=True)

        expected = run()
        assert sorted(homes()) == [1, 2]
        survive("A link is cut and mended", lambda: nodes[2].link("down"), lambda: nodes[2].link("up"))
        assert sorted(homes()) == [1, 2]
        survive("A node is killed", nodes[2].kill)
        assert homes() == [1, 1]
        nodes[2].start_ray()
        survive("The node with both replicas is cut off for good", lambda: nodes[1].link("down"))
        assert homes() == [2, 2]
        nodes[1].kill(), nodes[1].link("up"), nodes[1].start_ray()
        return [llm.generate([[5 + row]], batch_params(row))[0].outputs[0].text for row in range(40)]


def batch_params(row):
    return SamplingParams(temperature=1, seed=row, max_tokens=40, ignore_eos=True)


def check_batch(nodes, model, folder, expected):
    source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
    settings = {"temperature": 1, "max_tokens": 40, "ignore_eos": True, "logits_processors": [SLOW]}
    rows = [{"custom_id": str(row), "prompt": [5 + row], "seed": row, **settings} for row in range(len(expected))]
    source.write_text("\n".join(map(json.dumps, rows)))
    command = [sys.executable, "-m", "tercet", "batch", model, "-i", source, "-o", target, "--max-num-seqs", "4"]
    command += ["-dp", "2", "--data-parallel-backend", "ray", "--logits-processors", SLOW]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as batch:
        wait_until(lambda: batch.poll() is not None or (target.exists() and target.stat().st_size), 300)
        nodes[1].kill()
        said = batch.communicate(timeout=300)[1]
    assert batch.returncode == 0 and "is lost" in said, said
    records = sorted(map(json.loads, target.read_text().splitlines()), key=lambda record: int(record["custom_id"]))
    assert [record["response"]["body"]["choices"][0]["text"] for record in records] == expected
    print(f"A node is killed under `tercet batch`: {len(records)} rows, each once and the same", flush=True)


def check_example():
    example = Path(__file__).parents[1] / "examples" / "ray_data.py"
    printed = subprocess.run([sys.executable, example], stdout=subprocess.PIPE, text=True, check=True, timeout=300)
    assert "Paris" in printed.stdout, printed.stdout
    print("The example for Ray Data answers", flush=True)


def main():
    from huggingface_hub import constants, hf_hub_download

    from tests.checkpoints import tiny_checkpoint

    for name in (
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ):
        hf_hub_download(MODEL, name)  # for the example, since the machines cannot reach the Hub
    prefix, model = f"tercet-{os.getpid()}", str(tiny_checkpoint("llama"))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(RAY_SETTINGS, RAY_TMPDIR=folder, OMP_NUM_THREADS="1", PYTHONPATH=os.getcwd())
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        os.environ.update(HF_HUB_CACHE=constants.HF_HUB_CACHE, HF_HUB_OFFLINE="1")
        for node in (Node(prefix, number, folder) for number in range(3)):
            node.create()
            stack.callback(node.remove)
            node.start_ray()
        command = ["ip", "netns", "exec", f"{prefix}-0", sys.executable, "-m", "tests.cluster", prefix, folder, model]
        return subprocess.run(command, env=os.environ | {"RAY_ADDRESS": RAY_ADDRESS}, timeout=1200).returncode


def on_the_head(prefix, folder, model):
    nodes = [Node(prefix, number, folder) for number in range(3)]
    check_batch(nodes, model, folder, check_streams(nodes, model))
    check_example()


if __name__ == "__main__":
    sys.exit(on_the_head(*sys.argv[1:]) if sys.argv[1:] else main())
