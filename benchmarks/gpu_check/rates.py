"""The parts that time the card and single kernels, in this process."""

import itertools
from unittest.mock import patch

import torch
import torch.nn.functional as F

from tercet.ops import Layout, load_ops
from tests.ops.quantized import random_matrix

BLOCK_SIZE = 16


def card(bench):
    """What the card can do, and the attention kernel and quantised products beside it."""
    ops = _ops(bench)
    source = _randn(ops, bench.size(1 << 29, 1 << 10))
    target, square = torch.empty_like(source), _randn(ops, *[bench.size(8192, 32)] * 2)
    copy_rate = 2 * source.nbytes / _seconds(bench, ops, lambda: target.copy_(source))
    bench.record("copy TB/s", copy_rate / 1e12)
    bench.record("matmul TFLOP/s", 2 * len(square) ** 3 / _seconds(bench, ops, lambda: square @ square) / 1e12)

    for name, shape in {"decode": (256, 1, 1024), "long decode": (1, 1, 32768)}.items():
        attend, _, cache = _attention(bench, ops, *bench.size(shape, (1, 1, 32)))
        bench.record(f"{name} % of copy", 100 * cache.nbytes / _seconds(bench, ops, attend) / copy_rate)

    config = bench.config("llama")
    rows, inputs = 2 * config.intermediate_size, config.hidden_size
    x, floats = _randn(ops, 1, inputs), ops.pack(_randn(ops, rows, inputs))
    cublas = _seconds(bench, ops, lambda: ops.linear(x, floats))
    for name in ("awq", "q6_k"):  # the first goes to torch's product where that works, the second never
        weight = ops.pack(random_matrix(name, rows, inputs))
        bench.record(f"{name} against cuBLAS", cublas / _seconds(bench, ops, lambda w=weight: ops.linear(x, w)))

    sequences, length = bench.size((2, 4096), (1, 32))
    attend, q, cache = _attention(bench, ops, sequences, length, length)
    q = q.unflatten(0, (sequences, length)).transpose(1, 2)
    k, v = _randn(ops, 2, sequences, cache.shape[2], length, q.shape[3])
    fused = _seconds(bench, ops, lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))
    bench.record("prefill against torch", fused / _seconds(bench, ops, attend))


def tune(bench):
    """Time other tiles than those in ops/triton/tiles.py, on the Llama-3.1-8B shape. Not run unless named."""
    ops, exact = _ops(bench), _ops(bench, deterministic=True)
    for name, shape, rows in [("decode", (256, 1, 1024), [16, 64]), ("prefill", (2, 4096, 4096), [64, 128])]:
        attend, *_ = _attention(bench, ops, *bench.size(shape, (1, 9, 16)))
        _sweep(bench, ops, name, attend, "attention_tile", [rows, [32, 64, 128], [4, 8], [3, 5]])
    config = bench.config("llama")
    weight = ops.pack(_randn(ops, 2 * config.intermediate_size, config.hidden_size))
    for tokens, rows, columns in [(1, [64], [16]), (256, [64, 128], [64, 128]), (8192, [128], [128, 256])]:
        x = _randn(ops, bench.size(tokens, 1), config.hidden_size)
        print(f"  matmul of {tokens}, cuBLAS: {_seconds(bench, ops, lambda x=x: ops.linear(x, weight)) * 1e6:,.0f} µs")
        choices = [rows, columns, [4, 8], [3, 4, 8]]
        _sweep(bench, exact, f"matmul of {tokens}", lambda x=x: exact.linear(x, weight), "matmul_tile", choices)


def _sweep(bench, ops, name, function, chooser, choices):
    from triton.runtime.errors import OutOfResources

    from tercet.ops.triton import tiles

    times = {}
    for tile in itertools.starmap(tiles.Tile, itertools.islice(itertools.product(*choices), bench.size(None, 1))):
        with patch.object(tiles, chooser, return_value=tile):
            try:
                times[tile] = _seconds(bench, ops, function)
            except OutOfResources:
                continue
    print(f"  {name}, as it is: {_seconds(bench, ops, function) * 1e6:,.0f} µs")
    for tile in sorted(times, key=times.get)[:4]:
        print(f"  {name}, {tile}: {times[tile] * 1e6:,.0f} µs", flush=True)


def _ops(bench, **options):
    return load_ops("triton", bench.device, getattr(torch, bench.half), **options)


def _randn(ops, *shape):
    return torch.randn(shape, dtype=ops.dtype, device=ops.device)


def _seconds(bench, ops, function):
    """Replayed from a graph, so that launching costs nothing."""
    repeats = bench.size(10, 1)
    replay = ops.capture(lambda: [function() for _ in range(repeats)][-1])
    return min(bench.seconds(replay) for _ in range(bench.size(5, 1))) / repeats


def _attention(bench, ops, sequences, queries, length):
    """With the heads of Llama-3.1-8B, and blocks in random order."""
    config, blocks = bench.config("llama"), sequences * length // BLOCK_SIZE
    q = _randn(ops, sequences * queries, config.num_attention_heads, config.head_dim)
    cache = _randn(ops, blocks, 2, config.num_key_value_heads, BLOCK_SIZE, config.head_dim)
    indices = torch.arange(sequences + 1) * queries, torch.full([sequences], length), torch.randperm(blocks)
    starts, lengths, tables = (tensor.to(ops.device, torch.int32) for tensor in indices)
    layout = Layout(starts, lengths, tables.view(sequences, -1), queries)
    return lambda: ops.attention(q, cache, layout, config.head_dim**-0.5, causal=True), q, cache
