"""Tercet beside vLLM on one card, taking turns on the same random checkpoints.

    python -m benchmarks.versus_vllm --vllm PATH/TO/bin/python 8b 8b-awq

vLLM has an environment of its own, as it pins its own torch. Without --vllm, only Tercet is timed. Both engines get
this process's environment variables.
"""

import argparse
import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.rounds import ratios, spread
from benchmarks.versus_vllm.random_checkpoints import MODELS, config_of, write_checkpoint
from benchmarks.versus_vllm.workloads import AGREEMENT, WORKLOADS

ROOT = Path(__file__).parents[2]
KV_TOKENS, SEQUENCES, CONTEXT = 90_000, 256, 33_000
BLOCK_SIZE = 16
STATE_BYTES = 2 << 20  # of a sequence in one of the hybrid's recurrent layers
PATIENCE_SECONDS = 900  # vLLM's first start compiles for minutes
EXIT_SECONDS = 30
# Nothing leaves this machine.
LOCAL_ONLY = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


class EngineProcess:
    def __init__(self, package, python, folder, options):
        self.package = package
        self._log = folder.with_name(f"{folder.name}-{package}.log")
        command = [python, "-m", "benchmarks.versus_vllm.engine", package, folder, json.dumps(options)]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=LOCAL_ONLY | os.environ,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def run(self, load, seed):
        print(json.dumps([load, seed]), file=self._process.stdin, flush=True)
        return self.reply()

    def reply(self):
        readable, _, _ = select.select([self._process.stdout], [], [], PATIENCE_SECONDS)
        line = self._process.stdout.readline() if readable else ""
        if not line:
            last_words = self._log.read_text(errors="replace")[-3000:]
            raise SystemExit(f"{self.package} gave no answer. Its log ends:\n{last_words}")
        return json.loads(line)

    def close(self):
        """With its own children, which would keep the card's memory."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=EXIT_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def engine_options(config, *, small):
    """By package. Both get the same limits, and room for the same number of tokens."""
    kv_tokens, sequences, context = (1024, 8, 256) if small else (KV_TOKENS, SEQUENCES, CONTEXT)
    both = {
        "skip_tokenizer_init": True,
        "enable_prefix_caching": True,
        "max_num_seqs": sequences,
        "max_model_len": context,
    }
    layers = config.get("layer_types", ["full_attention"] * config["num_hidden_layers"])
    layer_bytes = 2 * config["num_key_value_heads"] * config["head_dim"] * torch.bfloat16.itemsize  # of a token
    cache_bytes = kv_tokens * layers.count("full_attention") * layer_bytes
    cache_bytes += 2 * sequences * layers.count("linear_attention") * STATE_BYTES  # Tercet too keeps two for each
    return {
        "tercet": both | {"num_kv_blocks": kv_tokens // BLOCK_SIZE, "device": "cpu" if small else "cuda"},
        # The bytes decide the cache's size, but vLLM still wants the share to be free when it starts.
        "vllm": both | {"kv_cache_memory_bytes": cache_bytes, "gpu_memory_utilization": 0.1},
    }


def compare(name, folder, given):
    config = config_of(name, small=given.small)
    write_checkpoint(config, folder / name, "cpu" if given.small else "cuda")
    options = engine_options(config, small=given.small)
    options["tercet"] |= given.tercet_options
    options["vllm"] |= given.vllm_options
    pythons = {"tercet": sys.executable}
    if given.vllm:
        pythons["vllm"] = given.vllm

    with contextlib.ExitStack() as stack:
        engines = []
        for package, python in pythons.items():  # one after the other, so that neither slows the other's start
            engine = stack.enter_context(
                contextlib.closing(EngineProcess(package, python, folder / name, options[package]))
            )
            started = engine.reply()
            print(f"{name}: {package} {started['version']} started in {started['seconds']:.0f} s", flush=True)
            engines.append(engine)
        if len(engines) == 2:
            ours, theirs = (engine.run(AGREEMENT, "agreement")["first_tokens"] for engine in engines)
            agreed = sum(one == other for one, other in zip(ours, theirs, strict=True))
            print(f"{name}: the first token is the same for {agreed} of {len(ours)} prompts", flush=True)
        for workload in given.workloads:
            load = WORKLOADS[workload].shrunk() if given.small else WORKLOADS[workload]
            print(f"{name}: {workload:11}{time_rounds(engines, load, workload, given.rounds)}", flush=True)


def time_rounds(engines, load, label, rounds):
    """Tokens a second with the prompts' time included, as the median and the range. A first round is not counted."""
    speeds = {engine.package: [] for engine in engines}
    for number in range(1 + rounds):
        for engine in engines:
            seconds = engine.run(load, f"{label} {number}")["seconds"]
            if number:
                speeds[engine.package].append(load.counted_tokens / seconds)
    columns = [f"{package} {spread(each, 0):32}" for package, each in speeds.items()]
    if len(engines) == 2:
        columns.append(f"ratio {ratios(*speeds.values())}")
    return "".join(columns).rstrip()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--vllm", type=os.path.abspath, metavar="PYTHON", help="the Python of vLLM's environment")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="keeps the checkpoints, of up to 21 GB each, and the logs")
    parser.add_argument("--tercet-options", type=json.loads, default={}, metavar="JSON")
    parser.add_argument("--vllm-options", type=json.loads, default={}, metavar="JSON")
    parser.add_argument("--small", action="store_true", help="tiny sizes on the CPU, where no figure means anything")
    given = parser.parse_args()
    if given.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if given.vllm and not os.access(given.vllm, os.X_OK):
        parser.error(f"--vllm must be the path of a Python, and {given.vllm} cannot be run.")
    if not given.small and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. With --small, this runs on the CPU.")
    for name in given.models:
        with tempfile.TemporaryDirectory() as temporary:
            compare(name, Path(given.folder or temporary).absolute(), given)


if __name__ == "__main__":
    main()
