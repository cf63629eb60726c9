"""Whole forward passes of the CPU kernels, on random weights of real shapes, against this machine's limits.

    python -m benchmarks.cpu_kernels [--models smollm2 t5 gpt2] [--variant avx2] [--quantization int8]
    python -m benchmarks.cpu_kernels --models large --formats q4_0 q4_k

The limits are measured by two small C loops, which need `cc`. The arithmetic limit is that of fused
multiply-adds; the zen4 kernels, which use the adders as well, and products in bfloat16 or integers can pass it.
"""

import argparse
import ctypes
import itertools
import math
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch

from tercet.ops import Layout
from tercet.ops.cpu import CpuOps, _kernels
from tercet.ops.cpu.memory import reserve
from tests.ops.quantized import FORMATS, random_matrix

HEAD_SIZE, BLOCK_SIZE = 64, 16
PROBES = """
typedef float V __attribute__((vector_size(WIDTH)));
float multiply(long rounds, float x) {
    V sums[12], factor = x - (V){0};
    for (int i = 0; i < 12; i++) sums[i] = factor + (float)i;
    while (rounds--) for (int i = 0; i < 12; i++) sums[i] = sums[i] * factor + factor;
    for (int i = 1; i < 12; i++) sums[0] += sums[i];
    return sums[0][0];
}
float stream(const V *memory, long bytes) {
    V sums[4] = {0};
    for (long i = 0, quarter = bytes / 4 / WIDTH; i < quarter; i++)
        for (int j = 0; j < 4; j++) sums[j] += memory[j * quarter + i];
    return (sums[0] + sums[1] + sums[2] + sums[3])[0];
}
"""


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    inner: int
    activation: str
    gated: bool
    vocab: int
    stored: torch.dtype
    cross: bool = False


@dataclass(frozen=True)
class Step:
    sequences: int
    queries: int  # of each sequence
    length: int
    shared: int = 0  # keys that all sequences have in common
    beams: int = 1  # sequences that share an encoder's output
    encoder: bool = False


SHAPES = {
    "smollm2": Shape(30, 576, 9, 3, 1536, "silu", True, 49152, torch.bfloat16),
    "t5": Shape(8, 512, 6, 6, 1024, "gelu_tanh", True, 32128, torch.float32, cross=True),
    "gpt2": Shape(12, 768, 12, 12, 3072, "gelu_tanh", False, 50257, torch.float32),
    "large": Shape(6, 2048, 32, 32, 8192, "silu", True, 12288, torch.bfloat16),  # a quarter of SmolLM2-1.7B
}
DECODING = {f"decode {rows}": Step(rows, 1, 200) for rows in (1, 4, 8, 16, 32, 64)}
PREFILL = {"prefill 256": Step(1, 256, 256), "prefill 512 of 1024": Step(1, 512, 1024)}
STEPS = {
    "smollm2": {**DECODING, "decode 32, one prefix": Step(32, 1, 816, shared=768), **PREFILL},
    "t5": {
        **{f"decode {rows}": Step(rows, 1, 40) for rows in (1, 16, 64)},
        "decode 16 x 4 beams": Step(64, 1, 40, beams=4),
        "encode 4 x 128": Step(4, 128, 128, encoder=True),
    },
    "gpt2": {"decode 1": Step(1, 1, 200), "decode 32": Step(32, 1, 200), "prefill 256": Step(1, 256, 256)},
    "large": {**{f"decode {rows}": Step(rows, 1, 64) for rows in (1, 2, 4, 8, 16)}, "prefill 256": Step(1, 256, 256)},
}
SOURCE_LENGTH = 144


def seconds(work, budget=0.3):
    """The median of at least three runs, after one to warm up."""
    work()
    times = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def limits(threads, width):
    """(GB/s, GFLOP/s) with vectors of `width` bytes."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-ffp-contract=fast", f"-DWIDTH={width}", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, "-xc", "-", "-o", f"{folder}/probes.so"], input=PROBES, text=True, check=True)
        probes = ctypes.CDLL(f"{folder}/probes.so")
    size, rounds = 2**29 // threads // 4096 * 4096, 5_000_000
    parts = [reserve(size) for _ in range(threads)]
    for part in parts:
        part.fill(0)
    with ThreadPoolExecutor(threads) as pool:

        def everywhere(probe):
            return seconds(lambda: list(pool.map(probe, parts)))

        reading = everywhere(lambda part: probes.stream(ctypes.c_void_p(part.ctypes.data), ctypes.c_long(size)))
        multiplying = everywhere(lambda _: probes.multiply(ctypes.c_long(rounds), ctypes.c_float(0.5)))
    return threads * size / reading / 1e9, threads * rounds * 12 * width / 2 / multiplying / 1e9


class Model:
    """A stack of transformer layers that counts the bytes and the arithmetic that a pass needs."""

    def __init__(self, ops, shape, quantized_format=None):
        self.ops, self.shape = ops, shape
        width = shape.heads * HEAD_SIZE
        sizes = {
            "qkv": (width + 2 * shape.kv_heads * HEAD_SIZE, shape.hidden),
            "out": (shape.hidden, width),
            "up": (shape.inner * (1 + shape.gated), shape.hidden),
            "down": (shape.hidden, shape.inner),
        }
        if shape.cross:
            sizes |= {"cross_q": (width, shape.hidden), "cross_out": (shape.hidden, width)}
        stored = {name: (torch.randn(size) / size[1] ** 0.5).to(shape.stored) for name, size in sizes.items()}
        table = torch.randn(1, shape.hidden).to(shape.stored).repeat(shape.vocab, 1)
        if quantized_format:
            stored = {name: random_matrix(quantized_format, *size) for name, size in sizes.items()}
            table = random_matrix(quantized_format, *table.shape)
        start = time.perf_counter()
        self.table = ops.pack(table)
        self.layers = [
            {name: ops.pack(weight, gated=shape.gated and name == "up") for name, weight in stored.items()}
            for _ in range(shape.layers)
        ]
        self.packing_seconds = time.perf_counter() - start
        self.gain, self.angles = torch.ones(shape.hidden), torch.rand(512, HEAD_SIZE)
        self.pool = ops.allocate_kv(shape.layers, 1024, shape.kv_heads, BLOCK_SIZE, HEAD_SIZE).fill_(0.1)
        self.bytes = self.flops = 0

    def prepare(self, step):
        """A forward pass over blocks that lie scattered in the pool."""
        free = iter(torch.randperm(self.pool.shape[1]).tolist())

        def blocks(length):
            return [next(free) for _ in range(math.ceil(length / BLOCK_SIZE))]

        def layout(length, tables):
            starts = torch.arange(step.sequences + 1).int() * step.queries
            return Layout(starts, torch.full((step.sequences,), length).int(), torch.tensor(tables).int(), step.queries)

        prefix = blocks(step.shared)
        own = layout(step.length, [prefix + blocks(step.length - step.shared) for _ in range(step.sequences)])
        cross = None
        if self.shape.cross and not step.encoder:
            sources = [blocks(SOURCE_LENGTH) for _ in range(step.sequences // step.beams)]
            cross = layout(SOURCE_LENGTH, sources * step.beams)
        positions = torch.arange(step.length - step.queries, step.length)
        slots = (own.block_tables[:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE).flatten().int()
        ids = torch.randint(self.shape.vocab, slots.shape).int()
        return partial(self.forward, step, ids, slots, own, cross, own.query_starts[1:] - 1)

    def linear(self, x, weight, activation=None):
        self.bytes += weight.nbytes
        self.flops += 2 * len(x) * weight.in_features * weight.out_features * (1 + weight.gated)
        return self.ops.linear(x, weight, activation)

    def attention(self, q, cache, layout, causal):
        keys = layout.kv_lengths.tolist()[0] - causal * (layout.max_query_length - 1) / 2
        self.bytes += len(set(layout.block_tables.flatten().tolist())) * cache[0].nbytes
        self.flops += 4 * q.numel() * keys
        return self.ops.attention(q, cache, layout, HEAD_SIZE**-0.5, causal=causal)

    def forward(self, step, ids, slots, own, cross, last):
        ops, shape, self.bytes, self.flops = self.ops, self.shape, 0, 0
        x, residual = ops.embed(ids, self.table), ops.embed(ids, self.table)
        norm = partial(ops.norm, weight=self.gain, bias=None, eps=1e-5, centered=False, residual=residual)
        for layer, cache in zip(self.layers, self.pool, strict=True):
            qkv = self.linear(norm(x), layer["qkv"]).view(len(ids), -1, HEAD_SIZE)
            q, k, v = qkv.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
            ops.write_kv(cache, slots, k, v, (q, self.angles[: len(ids)]))
            x = self.linear(self.attention(q, cache, own, not step.encoder), layer["out"])
            if cross:
                q = self.linear(norm(x), layer["cross_q"]).view(len(ids), -1, HEAD_SIZE)
                x = self.linear(self.attention(q, cache, cross, False), layer["cross_out"])
            x = self.linear(self.linear(norm(x), layer["up"], shape.activation), layer["down"])
        return norm(x) if step.encoder else self.linear(ops.take(norm(x), last), self.table)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=["smollm2", "t5", "gpt2"])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=[None], help="quantised weights")
    parser.add_argument("--variant", choices=_kernels.variants(True), help="by default the best for the dtype")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--quantization", choices=["int8"])
    options = parser.parse_args()
    ops = CpuOps(torch.device("cpu"), getattr(torch, options.dtype), options.quantization, variant=options.variant)
    bandwidth, peak = limits(ops.threads, {"avx2": 32, "baseline": 16}.get(ops.variant, 64))
    print(f"{ops.variant}, {ops.threads} threads: memory {bandwidth:.1f} GB/s, float32 peak {peak:.0f} GFLOP/s")
    for name, quantized_format in itertools.product(options.models, options.formats):
        model = Model(ops, SHAPES[name], quantized_format)
        print(f"\n{name} in {quantized_format or 'floats'}, packed in {model.packing_seconds:.2f} s")
        print(f"{'':24}{'ms':>8}{'tokens/s':>10}{'GB/s':>8}{'GFLOP/s':>9}  of the nearer limit")
        for label, step in STEPS[name].items():
            elapsed = seconds(ops.capture(model.prepare(step)))
            rate, read, done = step.sequences * step.queries / elapsed, model.bytes / elapsed, model.flops / elapsed
            share = max(read / bandwidth, done / peak) / 1e9
            print(f"{label:24}{elapsed * 1e3:8.2f}{rate:10.0f}{read / 1e9:8.1f}{done / 1e9:9.0f}{share:6.0%}")


if __name__ == "__main__":
    main()
