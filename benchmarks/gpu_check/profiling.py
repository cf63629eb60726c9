"""Where a step's time goes."""

import contextlib
import time
from collections import Counter

import torch

from tests.core.simulation import request
from tests.gpu.scenarios import Worker

REPEATS = 5


def profile(bench, shape="llama", **options):
    """The kernels of the Llama-3.1-8B shape's steps, by their time."""
    steps, (most, length, budget) = {}, bench.size((512, 128, 8192), (2, 3, 6))

    def keep(step):
        steps[sum(step.counts), len(step.counts)] = step
        return contextlib.nullcontext()

    sizes = {"max_num_seqs": most, "max_num_batched_tokens": budget, "num_kv_blocks": bench.size(6000, 9)}
    options = sizes | {"max_model_len": bench.size(4096, 32), "device": bench.device.type} | options
    worker = Worker(bench.checkpoint(shape, dummy=True), keep, load_format="dummy", dtype=bench.half, **options)
    for count, tokens in [(1, 3), (most, bench.size(24, 4))]:
        steps.clear()
        prompts = enumerate(bench.prompts([length] * count))
        worker.serve([request(key, ids, temperature=0, max_tokens=tokens, ignore_eos=True) for key, ids in prompts])
        for size in (max(steps), (count, count)):
            _report(bench, worker.runner, steps[size])


def _report(bench, runner, step):
    def run():
        return runner.sample(runner.forward(step))

    run().finish()
    start = time.perf_counter()
    running = run()
    host = time.perf_counter() - start
    running.finish()
    seconds = bench.seconds(lambda: [run() for _ in range(REPEATS)]) / REPEATS
    print(f"  {sum(step.counts)} tokens in {len(step.counts)} rows: {seconds * 1e3:.2f} ms, host {host * 1e3:.2f} ms")
    with torch.profiler.profile() as profiler:
        bench.seconds(run)
    times, counts = Counter(), Counter()
    for event in profiler.events():
        if event.device_type.name.lower() == bench.device.type:
            times[event.name] += event.time_range.elapsed_us()
            counts[event.name] += 1
    for name, total in times.most_common(14):
        print(f"    {total:9,.0f} µs in {counts[name]:4} × {name[:80]}", flush=True)
