"""`python -m benchmarks.gpu_check [--small] [PART ...]`. A failed part ends it with 1; a missed target does not."""

import argparse
import gc
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import transformers
from rich.console import Console
from rich.table import Table

from benchmarks.gpu_check import attention, checks, experts, offloading, profiling, rates, sharing, speed, tuning
from benchmarks.gpu_check.bench import Bench

# A fault in a kernel spoils its process's CUDA context, so the parts that run kernels in this one come last.
USUAL = [checks.answers, speed.speed, speed.deterministic, speed.idle, speed.baseline, rates.card, attention.plans]
OTHERS = [checks.kernels, checks.models, checks.engine, checks.graphs, checks.recovery, sharing.parallel]
OTHERS += [offloading.offloading, experts.host_experts, experts.host_speed]
OTHERS += [speed.families, profiling.profile, tuning.tune]
PARTS = {part.__name__: part for part in [*USUAL, *OTHERS]}
PART_SECONDS = 480

# What is measured, its figure, the target on an H100 in bfloat16, and transformers' figure.
ROWS = [
    ("copy rate, read and written, TB/s", "copy TB/s", "", None),
    ("matmul rate, TFLOP/s", "matmul TFLOP/s", "", None),
    ("Llama-3.1-8B shape, one request, ms a token", "tercet ms a token", "<= 6.2", "transformers ms a token"),
    ("same shape, 128 in and 128 out, output tokens/s", "tercet tokens/s", ">= 16000", "transformers tokens/s"),
    ("the same with top-p 0.9, ms a token", "sampled ms a token", "", None),
    ("the same with top-p 0.9, output tokens/s", "sampled tokens/s", "", None),
    ("decode attention, 256 x 1,024 keys, % of copy rate", "decode % of copy", ">= 80", None),
    ("decode attention, 1 x 32,768 keys, % of copy rate", "long decode % of copy", ">= 80", None),
    ("decode attention, 1 x 32,768 and 255 x 256, % of copy", "uneven decode % of copy", "", None),
    ("decode attention, speed-up from an FP8 cache", "fp8 cache against 16 bits, decode", "", None),
    ("prefill attention against torch's fused attention", "prefill against torch", ">= 0.8", None),
    ("prompt of 8,192 at the end of 32,768, speed-up from cuDNN", "cuDNN, 8192 of 32768", ">= 1.3", None),
    ("128 rows on 8,192 shared keys, speed-up from sharing", "sharing, 1 x 128 on 8192", ">= 10", None),
    ("Qwen3-0.6B shape, 256 sequences, % of time idle", "idle %", "<= 3", None),
    ("cost of deterministic, one request, %", "single cost", "<= 15", None),
    ("cost of deterministic, saturated, %", "saturated cost", "<= 15", None),
]


def run_part(part, bench, seconds):
    def expire(*_):
        raise TimeoutError(f"{part.__name__} took over {seconds} s.")

    print(f"{part.__name__}: {part.__doc__}", flush=True)
    start, verdict = time.monotonic(), "passed"
    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        part(bench)
    except Exception:
        traceback.print_exc()
        verdict = "FAILED"
    signal.alarm(0)
    gc.collect()  # a model's memory, before the next engine measures what is free
    return f"{verdict} in {time.monotonic() - start:.0f} s"


def table(figures, title):
    figures = dict(figures)
    if {"tercet tokens/s", "deterministic tokens/s"} <= figures.keys():
        figures["single cost"] = 100 * (figures["deterministic ms a token"] / figures["tercet ms a token"] - 1)
        figures["saturated cost"] = 100 * (figures["tercet tokens/s"] / figures["deterministic tokens/s"] - 1)
    result = Table("Measure", "Here", "Target on an H100", "", "transformers", title=title)
    for label, name, target, baseline in ROWS:
        verdict = ""
        if target and name in figures:
            relation, limit = target.split()
            met = figures[name] <= float(limit) if relation == "<=" else figures[name] >= float(limit)
            verdict = "met" if met else "MISSED"
        here, theirs = (f"{figures[key]:,.2f}" if key in figures else "-" for key in (name, baseline))
        result.add_row(label, here, target, verdict, theirs)
    return result


def main():
    listing = "\n".join(f"  {name:14} {part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(epilog=f"parts:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--small", action="store_true", help="tiny sizes, on the CPU")
    parser.add_argument("--output", type=Path, help="a file that gets each figure as it is measured")
    given = parser.parse_args()
    if unknown := set(given.parts) - PARTS.keys():
        parser.error(f"There is no part {min(unknown)!r}. These are: {', '.join(PARTS)}.")
    if not given.small and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. With --small, this runs on the CPU.")
    transformers.logging.disable_progress_bar()

    parts, verdicts = [PARTS[name] for name in given.parts] or USUAL, {}
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(given.small, Path(folder), given.output)
        for part in parts:
            verdicts[part.__name__] = run_part(part, bench, PART_SECONDS)
            print(f"{part.__name__}: {verdicts[part.__name__]}", flush=True)
    title = (
        "Tiny sizes under the interpreter: no figure means anything" if given.small else torch.cuda.get_device_name()
    )
    Console(width=120).print(table(bench.figures, title))
    failed = [name for name, verdict in verdicts.items() if verdict.startswith("FAILED")]
    sys.exit(f"These parts failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
