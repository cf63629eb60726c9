"""The parts that time the card and single kernels, in this process."""

from functools import partial

import torch
import torch.nn.functional as F

from tercet.ops import Layout, Recurrence, StateLayout, load_ops
from tests.ops.quantized import random_matrix

BLOCK_SIZE = 16
DECODES = {"decode": [1024] * 256, "long decode": [32768], "uneven decode": [32768] + [256] * 255}
# The key heads, heads and values of a head in Qwen3.5-9B and Granite 4.0 H Tiny.
SCANS = {"delta net": (16, 32, 128), "Mamba 2": (1, 48, 64)}
SCAN_KEY_SIZE = 128


def card(bench):
    """What the card can do, and attention, quantised products and recurrent layers beside it."""
    ops = kernels(bench)
    source = randn(ops, bench.size(1 << 29, 1 << 10))
    target, square = torch.empty_like(source), randn(ops, *[bench.size(8192, 32)] * 2)
    copy_rate = 2 * source.nbytes / replay_seconds(bench, ops, lambda: target.copy_(source))
    bench.record("copy TB/s", copy_rate / 1e12)
    bench.record("matmul TFLOP/s", 2 * len(square) ** 3 / replay_seconds(bench, ops, lambda: square @ square) / 1e12)

    for name, lengths in DECODES.items():
        attend, _, cache = attention_case(bench, ops, 1, bench.size(lengths, [32]))
        bench.record(f"{name} % of copy", 100 * cache.nbytes / replay_seconds(bench, ops, attend) / copy_rate)
    for name, queries, lengths in (("decode", 1, DECODES["decode"]), ("prefill", 512, [8192])):
        shape = bench.size((queries, lengths), (1, [32]))
        cases = (attention_case(bench, each, *shape) for each in (ops, kernels(bench, kv_dtype=torch.float8_e4m3fn)))
        wide, narrow = (replay_seconds(bench, ops, attend) for attend, *_ in cases)
        bench.record(f"fp8 cache against 16 bits, {name}", wide / narrow)

    config = bench.config("llama")
    rows, inputs = 2 * config.intermediate_size, config.hidden_size
    floats = ops.pack(randn(ops, rows, inputs))
    for name in ("awq", "q6_k"):
        weight = ops.pack(random_matrix(name, rows, inputs))
        for tokens in bench.size((1, 64), (1,)):
            x = randn(ops, tokens, inputs)
            cublas, ours = (replay_seconds(bench, ops, partial(ops.linear, x, each)) for each in (floats, weight))
            bench.record(f"{name} against cuBLAS, batch of {tokens}", cublas / ours)

    for name, spread in {"peaked": 6, "flat": 1}.items():
        for rows in (1, bench.size(256, 2)):
            logits = torch.randn(rows, config.vocab_size, device=ops.device) * spread
            limits = torch.zeros_like(logits[:, 0]).int(), torch.full_like(logits[:, 0], 0.9)
            seconds = replay_seconds(bench, ops, lambda x=logits, limits=limits: ops.truncate(x.clone(), *limits))
            bench.record(f"top-p of {rows} {name} rows, µs", seconds * 1e6)

    sequences, length = bench.size((2, 4096), (1, 32))
    attend, q, cache = attention_case(bench, ops, length, [length] * sequences)
    q = q.unflatten(0, (sequences, length)).transpose(1, 2)
    k, v = randn(ops, 2, sequences, cache.shape[2], length, q.shape[3])
    fused = replay_seconds(bench, ops, lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))
    bench.record("prefill against torch", fused / replay_seconds(bench, ops, attend))

    in_order = kernels(bench, deterministic=True)
    for name in SCANS:
        chunks, tokens = (replay_seconds(bench, each, scan_case(bench, each, name)) for each in (ops, in_order))
        bench.record(f"{name} prompt in chunks, ms", chunks * 1e3)
        bench.record(f"{name} chunks against single tokens", tokens / chunks)


def scan_case(bench, ops, name, sequences=1):
    """One recurrent layer, on 8,192 tokens of prompts."""
    key_heads, heads, value_size = bench.size(SCANS[name], (1, 1, 16))
    tokens, sequences = bench.size((8192, sequences), (32, 1))
    q, k = randn(ops, 2, tokens, key_heads, SCAN_KEY_SIZE)
    v = randn(ops, tokens, heads, value_size)
    steps, betas = randn(ops, 2, tokens, heads)
    rates, step_bias, skip = torch.rand(3, heads, device=ops.device)
    if name == "Mamba 2":
        betas = None
    else:
        skip = None
    recurrence = Recurrence(rates, step_bias, skip)
    state = torch.zeros(1 + sequences, heads, SCAN_KEY_SIZE, value_size, device=ops.device)
    indexes = torch.arange(1 + sequences, dtype=torch.int32, device=ops.device)
    layout = StateLayout(indexes * (tokens // sequences), indexes[1:])
    return partial(ops.scan, q, k, v, steps, betas, recurrence, state, layout)


def kernels(bench, **options):
    return load_ops("triton", bench.device, getattr(torch, bench.half), **options)


def randn(ops, *shape):
    return torch.randn(shape, dtype=ops.dtype, device=ops.device)


def replay_seconds(bench, ops, function):
    """Replayed from a graph, so that launching costs nothing."""
    repeats = bench.size(10, 1)
    replay = ops.capture(lambda: [function() for _ in range(repeats)][-1])
    return min(bench.seconds(replay) for _ in range(bench.size(5, 1))) / repeats


def attention_case(bench, ops, queries, lengths):
    """With the heads of Llama-3.1-8B, and blocks in random order."""
    config, counts = bench.config("llama"), torch.tensor(lengths) // BLOCK_SIZE
    q = randn(ops, len(lengths) * queries, config.num_attention_heads, config.head_dim)
    cache = randn(ops, counts.sum(), 2, config.num_key_value_heads, BLOCK_SIZE, config.head_dim).to(ops.kv_dtype)
    tables = torch.zeros(len(lengths), bench.size(8192, 2), dtype=torch.int64)  # as wide as a graph's
    tables[torch.arange(tables.shape[1]) < counts[:, None]] = torch.randperm(len(cache))
    indices = torch.arange(len(lengths) + 1) * queries, torch.tensor(lengths), tables
    layout = Layout(*(tensor.to(ops.device, torch.int32) for tensor in indices), queries)
    return lambda: ops.attention(q, cache, layout, config.head_dim**-0.5, causal=True), q, cache
