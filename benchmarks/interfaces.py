"""The same work through Python, HTTP and the batch command, for each of several features.

    python -m benchmarks.interfaces [FEATURE ...] [--rounds 1] [--gguf FILE]

The prompts are passages of benchmarks/perplexity.txt, and no cache serves them. An engine's start is not counted. The
batch's time is that of its summary, which has one decimal.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from benchmarks.rounds import ratios, spread
from benchmarks.several_models import server
from tercet import LLM, SamplingParams
from tercet.frontend.cli.flags import as_flag
from tercet.frontend.tools.bench.workloads import CHAT

WORDS = (Path(__file__).parent / "perplexity.txt").read_text().split()
SIZES = {"small": (1, 20, 96), "large": (16, 100, 24)}  # prompts, the words of each, and its output tokens
TERCET = [sys.executable, "-m", "tercet"]


def features(folder, gguf):
    """Each has the engine's options, and those of a request."""
    listed = {
        "plain": ({}, {}),
        "fp8-cache": ({"kv_cache_dtype": "fp8"}, {}),
        "offloading": ({"kv_offloading_dir": f"{folder}/kv", "kv_offloading_size": 1}, {}),
        "suffix-drafts": ({"speculative_config": {"method": "suffix"}}, {}),
        "processed-logprobs": ({"logprobs_mode": "processed_logprobs"}, {"logprobs": 5, "temperature": 1, "top_k": 40}),
    }
    if gguf:
        listed["gguf"] = ({"model": gguf}, {})
    return listed


def bodies(size, settings):
    count, words, tokens = SIZES[size]
    usual = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "seed": 0}
    prompts = [" ".join(WORDS[place * words : (place + 1) * words]) for place in range(count)]
    return prompts, usual | settings


def through_python(llm, prompts, settings):
    began = time.perf_counter()
    llm.generate(prompts, SamplingParams(**settings), cache_salt=uuid.uuid4().hex)
    return time.perf_counter() - began


def through_http(client, prompts, settings):
    body = {"prompt": prompts, "cache_salt": uuid.uuid4().hex} | settings
    began = time.perf_counter()
    client.post("/v1/completions", json=body).raise_for_status().json()
    return time.perf_counter() - began


def through_batch(options, prompts, settings):
    flags = []
    for name, value in options.items():
        flags += [as_flag(name), value if isinstance(value, str) else json.dumps(value)]
    salt = uuid.uuid4().hex
    with tempfile.TemporaryDirectory() as folder:
        rows = [json.dumps({"prompt": prompt, "cache_salt": salt} | settings) for prompt in prompts]
        Path(folder, "in.jsonl").write_text("\n".join(rows))
        command = [*TERCET, "batch", *flags, "-i", f"{folder}/in.jsonl", "-o", f"{folder}/out.jsonl"]
        said = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    return float(re.search(r"tokens in ([\d.]+) s", said)[1])


def measure(name, options, settings, folder, rounds):
    options = {"model": CHAT} | options
    endpoint = f"ipc://{folder}/{name}"
    with LLM(zmq=endpoint, **options) as llm, server("--connect", endpoint) as (_, client):
        through_python(llm, ["Hello"], {"max_tokens": 2})
        for size in SIZES:
            work = bodies(size, settings)
            times = [
                (through_python(llm, *work), through_http(client, *work), through_batch(options, *work))
                for _ in range(rounds)
            ]
            python, http, batch = zip(*times, strict=True)
            others = f"HTTP {ratios(http, python)}, batch {ratios(batch, python)}"
            print(f"{name}, {size}: Python takes {spread(python)} s. As ratios to that: {others}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", nargs="*")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--gguf", help="a file to time as one more feature")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        listed = features(folder, arguments.gguf)
        for name in arguments.features or listed:
            measure(name, *listed[name], folder, arguments.rounds)


if __name__ == "__main__":
    main()
