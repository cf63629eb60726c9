"""Times other numbers than those in ops/triton/tiles.py, on the Llama-3.1-8B shape."""

import contextlib
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest.mock import patch

import torch
from msgspec.structs import replace

from benchmarks.gpu_check.rates import DECODES, SCANS, attention_case, kernels, randn, replay_seconds, scan_case
from tests.ops.quantized import random_matrix

UNCACHED_BYTES = 200 << 20  # of weights that are taken in turn, so that none is still in the L2 cache


def tune(bench, sweeps=None):
    """Other tiles and splits than those in ops/triton/tiles.py."""
    sweeps = sweeps or _sweeps
    if not bench.small:  # compiling takes far longer than timing
        jobs = min(14, os.cpu_count())
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(partial(_compile, bench, sweeps, jobs), range(jobs)))
    for ops, cases, settings in sweeps(bench):
        for name, make in itertools.islice(cases.items(), bench.size(None, 1)):
            function, calls = make()
            measure, times = partial(replay_seconds, bench, ops, function), {}
            for setting in settings[: bench.size(None, 1)]:
                with _trying(setting):
                    times[" ".join(f"{key}={value}" for key, value in setting.items())] = measure()
            print(f"  {name}, as it is: {measure() / calls * 1e6:,.1f} µs")
            for label in sorted(times, key=times.get)[:8]:
                print(f"    {times[label] / calls * 1e6:8,.1f} µs with {label}", flush=True)


def _sweeps(bench):
    """A back end, makers of what to time and its number of calls, and the settings to try."""
    ops, exact, config = kernels(bench), kernels(bench, deterministic=True), bench.config("llama")
    decodes = DECODES | {"short decode": [192] * 512, "lone decode": [192]}
    cases = {name: partial(attention, bench, ops, 1, lengths) for name, lengths in decodes.items()}
    yield ops, cases, grid(attention_tile=tiles([16], [32, 64, 128], [2, 4], [3, 5]), PROGRAMS_PER_PROCESSOR=[2, 4])
    prefills = {"long prefill": (4096, [4096] * 2), "short prefill": (128, [128] * 64)}
    cases = {name: partial(attention, bench, ops, *shape) for name, shape in prefills.items()}
    yield ops, cases, grid(attention_tile=tiles([64, 128], [64, 128], [4, 8], [3, 5]))
    shapes = [(config.hidden_size, config.hidden_size), (2 * config.intermediate_size, config.hidden_size)]
    for tokens, rows, columns in [(1, [64], [16]), (512, [64, 128], [128, 256]), (8192, [128, 256], [128, 256])]:
        cases = {f"{tokens} by {shape}": partial(product, bench, exact, tokens, shape) for shape in shapes}
        yield exact, cases, grid(matmul_tile=tiles(rows, columns, [4, 8], [3, 4, 6], [64, 128]))
    shapes.append((config.hidden_size, config.intermediate_size))
    for tokens, encoding, columns in [(8, "awq", [16]), (8, "q6_k", [16]), (64, "awq", [64]), (256, "awq", [64, 128])]:
        cases = {
            f"{tokens} by {shape} in {encoding}": partial(product, bench, ops, tokens, shape, encoding)
            for shape in shapes
        }
        choices = tiles([64, 128], columns, [4, 8], [3, 4, 5])
        yield ops, cases, grid(quantized_tile=choices, MATMUL_PROGRAMS_PER_PROCESSOR=[2, 4])
    prompts = itertools.product(SCANS, (1, 16))
    cases = {f"{name}, {count} prompts": partial(scan, bench, ops, name, count) for name, count in prompts}
    chunked = [{512: tile} for tile in tiles([32, 64], [16, 32, 64], [4, 8], [1, 2, 3])]
    yield ops, cases, grid(CHUNKED_SCAN=chunked)


def tiles(*choices):
    from tercet.ops.triton.tiles import Tile

    return list(itertools.starmap(Tile, itertools.product(*choices)))


def grid(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def attention(bench, ops, queries, lengths):
    return attention_case(bench, ops, bench.size(queries, 9), bench.size(lengths, [16]))[0], 1


def scan(bench, ops, name, sequences):
    return scan_case(bench, ops, name, sequences), 1


def product(bench, ops, tokens, shape, encoding=None):
    x = randn(ops, bench.size(tokens, 1), shape[1])
    weights = [ops.pack(random_matrix(encoding, *shape) if encoding else randn(ops, *shape))]
    copies = bench.size(UNCACHED_BYTES // weights[0].nbytes, 0)
    weights += [replace(weights[0], data=weights[0].data.clone()) for _ in range(copies)]
    return lambda: [ops.linear(x, weight) for weight in weights][-1], len(weights)


@contextlib.contextmanager
def _trying(setting):
    """A tile that the card cannot hold is left out."""
    from triton.runtime.errors import OutOfResources

    choosers = {name: lambda *_, tile=tile: tile for name, tile in setting.items() if name.endswith("_tile")}
    with patch.multiple("tercet.ops.triton.tiles", **setting | choosers), contextlib.suppress(OutOfResources):
        yield


def _compile(bench, sweeps, jobs, job):
    turns = itertools.count()
    for _, cases, settings in sweeps(bench):
        mine = [setting for setting in settings if next(turns) % jobs == job]
        for make in cases.values() if mine else ():
            function, _ = make()
            for setting in mine:
                with _trying(setting):
                    function()
        torch.cuda.empty_cache()
