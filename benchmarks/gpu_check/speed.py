"""The parts that time whole engines."""

import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from tercet import SamplingParams

GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.6, "top_p": 0.9}  # Llama 3.1's own defaults. Random weights give top-p its hardest case.


def speed(bench):
    """The Llama-3.1-8B shape: one request and saturated, greedy and with top-p."""
    _time_engine(bench, "llama", {"tercet": GREEDY, "sampled": SAMPLED})


def families(bench):
    """The same work in int8 and FP8, and on the shapes of Qwen3-30B-A3B (experts) and Qwen3.5-9B (recurrent)."""
    for quantization in ("int8", "fp8"):
        _time_engine(bench, "llama", {quantization: GREEDY}, requests=1024, quantization=quantization)
    for shape in ("experts", "hybrid"):
        _time_engine(bench, shape, {shape: GREEDY}, requests=512, max_model_len=bench.size(4096, 64))


def deterministic(bench):
    """The same work with `deterministic`."""
    _time_engine(bench, "llama", {"deterministic": GREEDY}, deterministic=True)


def baseline(bench):
    """The same work through transformers, in one batch."""
    model = bench.random_model("llama", bench.half)

    def generate(prompts, count):
        ids = torch.tensor(prompts, device=bench.device)
        lengths = {"max_new_tokens": count, "min_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths)

    _time(bench, "transformers", generate, requests=bench.size(512, 2))


def idle(bench):
    """The Qwen3-0.6B shape with 256 sequences: the share of time in which the driver sees no kernel running."""
    count, steps = bench.size((256, 1024), (2, 3))
    with bench.engine("qwen3", bench.half, dummy=True) as llm, ThreadPoolExecutor() as pool:
        _generate(llm, bench.prompts([bench.size(128, 2)] * count), 2)
        first, busy = llm.stats().iteration, []
        work = pool.submit(_generate, llm, bench.prompts([bench.size(32, 2)] * count), steps)
        while not work.done():
            sample = None if bench.small else _utilization()
            # The driver reports on the last fraction of a second, which must not hold the start or the end.
            if sample is not None and steps // 3 < llm.stats().iteration - first < steps - 8:
                busy.append(sample)
            time.sleep(0.1)
        work.result()
    if not bench.small:
        bench.record("idle %", 100 - statistics.mean(busy))


def _utilization():
    card = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = ["nvidia-smi", card, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(query))


def _generate(llm, prompts, count, style=GREEDY):
    results = llm.generate(prompts, SamplingParams(**style, max_tokens=count, ignore_eos=True))
    assert all(len(result.outputs[0].token_ids) == count for result in results)


def _time_engine(bench, shape, styles, requests=2048, **options):
    start = time.perf_counter()
    with bench.engine(shape, bench.half, dummy=True, max_num_seqs=512, **options) as llm:
        bench.record(f"{next(iter(styles))} seconds to start", time.perf_counter() - start)
        for name, style in styles.items():
            _time(bench, name, partial(_generate, llm, style=style), bench.size(requests, 2))


def _time(bench, name, generate, requests):
    length = bench.size(128, 3)

    def seconds(requests, count):
        return bench.seconds(generate, bench.prompts([length] * requests), count)

    seconds(min(requests, 512), 2)  # compiles what is left to compile
    seconds(1, 1), seconds(1, bench.size(length, 2))
    decoding = statistics.median(seconds(1, length) - seconds(1, 1) for _ in range(bench.size(3, 1)))
    bench.record(f"{name} ms a token", 1e3 * decoding / (length - 1))
    bench.record(f"{name} tokens/s", requests * length / seconds(requests, length))
