"""How the engine behaves around its raw speed, on SmolLM2-135M.

    python benchmarks/serving.py [start] [idle] [memory] [fairness]
    MODEL=large.gguf python benchmarks/serving.py fairness

Times are compared within one run. Run it on a machine that is otherwise idle, with the model already downloaded.
"""

import contextlib
import gc
import itertools
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from tercet import LLM, SamplingParams

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


def greedy(count):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)


def random_ids(count):
    return random.choices(range(1000, 30000), k=count)


def family(pid=None):
    return [parent := psutil.Process(pid), *parent.children(recursive=True)]


@contextlib.contextmanager
def server():
    """`tercet serve`, once it has given a token: its process, its URL, and the seconds that took."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command, url = [sys.executable, "-m", "tercet", "serve", MODEL, "--port", str(port)], f"http://127.0.0.1:{port}"
    with httpx.Client(timeout=60) as http:
        began = time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                while process.poll() is None:
                    with contextlib.suppress(httpx.ConnectError):
                        http.post(f"{url}/v1/completions", json={"prompt": "Hello", "max_tokens": 1}).raise_for_status()
                        break
                    time.sleep(0.02)
                yield process, url, time.perf_counter() - began
            finally:
                process.terminate()


def start():
    ours, theirs = [], []
    for _ in range(5):
        with server() as (_, _, seconds):
            ours.append(seconds)
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        theirs.append(time.perf_counter() - began)
    low, _, middle, _, high = sorted(map(float.__truediv__, ours, theirs))
    print(f"first token {statistics.median(ours):.1f} s, `python -c 'import torch'` {statistics.median(theirs):.1f} s")
    print(f"ratio {middle:.2f} ({low:.2f} to {high:.2f})")


def idle():
    with server() as (process, _, _):
        time.sleep(1)
        before = sum(sum(each.cpu_times()[:2]) for each in family(process.pid))
        time.sleep(10)
        used = sum(sum(each.cpu_times()[:2]) for each in family(process.pid)) - before
    print(f"idle: the server's processes use {used / 10:.2%} of a core")


def memory():
    with server() as (process, url, _):
        for seed in range(4):  # enough to fill the prefix cache
            bench = ["bench", "--url", url, "--workload", "mixed", "--seed", str(seed)]
            subprocess.run([sys.executable, "-m", "tercet", *bench], check=True, capture_output=True)
        shares = [each.memory_full_info().pss / 1e9 for each in family(process.pid)]
    print(f"PSS in GB after mixed: frontend {shares[0]:.2f}, worker {max(shares):.2f}; all {sum(shares):.2f}")
    sizes = []
    for _ in range(3):
        with LLM(MODEL) as llm:
            llm.generate("Hello", greedy(8))
        del llm
        gc.collect()
        sizes.append(round(sum(each.memory_info().rss for each in family()) / 1e6))
    print("MB that a program holds after each of three engines has closed:", sizes)


def fairness():
    """The second engine has a budget that was set, so its steps are not shortened for the streams."""
    for name, options in {"by default": {}, "in steps of 256": {"max_num_batched_tokens": 256}}.items():
        with LLM(MODEL, **options) as llm:
            first_token, pause = long_prompt_beside_streams(llm, 4000)
        print(f"{name}: 4,000 tokens take {first_token:.2f} s, and 8 streams pause {pause:.2f} s at most")


def long_prompt_beside_streams(llm, length):
    """The seconds to its first token, and the longest gap in any stream meanwhile."""
    arrivals = [[] for _ in range(8)]

    def stream(key):
        for _ in llm.stream(random_ids(32), greedy(2000), str(key)):
            arrivals[key].append(time.perf_counter())

    with ThreadPoolExecutor(8) as pool:
        streams = [pool.submit(stream, key) for key in range(8)]
        while min(map(len, arrivals)) < 8 and not any(each.done() for each in streams):
            time.sleep(0.1)
        began = time.perf_counter()
        llm.generate([random_ids(length)], greedy(1))
        first_token = time.perf_counter() - began
        for key, each in enumerate(streams):
            llm.abort(str(key))
            each.result()
    return first_token, max(b - a for times in arrivals for a, b in itertools.pairwise(times) if b > began)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, idle, memory, fairness)}
    for name in sys.argv[1:] or parts:
        parts[name]()
