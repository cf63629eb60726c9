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

from benchmarks.gpu_check import checks, rates, speed
from benchmarks.gpu_check.bench import Bench

# A fault in a kernel spoils its process's CUDA context, so the part that runs kernels in this one comes last.
USUAL = [checks.kernels, checks.quantized, checks.engine, checks.graphs, checks.recovery]
USUAL += [speed.speed, speed.deterministic, speed.idle, speed.baseline, rates.card]
PARTS = {part.__name__: part for part in [*USUAL, rates.tune]}
RUN_SECONDS, PART_SECONDS = 460, 180

# What is measured, its figure, the target on an H100 in bfloat16, and transformers' figure.
ROWS = [
    ("copy rate, read and written, TB/s", "copy TB/s", "", None),
    ("matmul rate, TFLOP/s", "matmul TFLOP/s", "", None),
    ("Llama-3.1-8B shape, one request, ms a token", "tercet ms a token", "<= 6.2", "transformers ms a token"),
    ("same shape, 128 in and 128 out, output tokens/s", "tercet tokens/s", ">= 16000", "transformers tokens/s"),
    ("decode attention, 256 x 1,024 keys, % of copy rate", "decode % of copy", ">= 80", None),
    ("decode attention, 1 x 32,768 keys, % of copy rate", "long decode % of copy", ">= 80", None),
    ("prefill attention against torch's fused attention", "prefill against torch", ">= 0.8", None),
    ("Qwen3-0.6B shape, 256 sequences, % of time idle", "idle %", "<= 3", None),
    ("cost of deterministic, one request, %", "single cost", "<= 15", None),
    ("cost of deterministic, saturated, %", "saturated cost", "<= 15", None),
]


def run_part(part, bench, seconds):
    def expire(*_):
        raise TimeoutError(f"{part.__name__} took over {seconds} s. Run it singly to give it longer.")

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
    given = parser.parse_args()
    if unknown := set(given.parts) - PARTS.keys():
        parser.error(f"There is no part {min(unknown)!r}. These are: {', '.join(PARTS)}.")
    if not given.small and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. With --small, this runs on the CPU.")
    transformers.logging.disable_progress_bar()

    parts, verdicts = [PARTS[name] for name in given.parts] or USUAL, {}
    deadline = time.monotonic() + RUN_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(given.small, Path(folder))
        for part in parts:
            left = max(1, int(deadline - time.monotonic()))
            verdicts[part.__name__] = run_part(part, bench, left if len(parts) == 1 else min(left, PART_SECONDS))
    title = (
        "Tiny sizes under the interpreter: no figure means anything" if given.small else torch.cuda.get_device_name()
    )
    Console(width=120).print(table(bench.figures, title))
    print(*(f"{name}: {verdict}" for name, verdict in verdicts.items()), sep="\n")
    sys.exit(any(verdict.startswith("FAILED") for verdict in verdicts.values()))


if __name__ == "__main__":
    main()
