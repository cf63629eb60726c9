"""Attention with a step's plan, beside the same attention without one."""

import time
from unittest.mock import patch

import numpy as np
import torch
from msgspec.structs import replace

from benchmarks.gpu_check.rates import BLOCK_SIZE, kernels, randn, replay_seconds
from tercet.ops import Layout, prefixes
from tercet.ops.interface import Heads, LongPrompts, PromptChunk
from tercet.ops.prefixes import Rows
from tercet.workers.step.attention_plan import PrefixBuffers

HEADS = Heads(queries=32, kv=8, size=128)  # Llama-3.1-8B's
WIDE_HEADS = Heads(queries=16, kv=4, size=256)  # Qwen3.5-9B's
# Groups, the rows of each, the keys that those share, and each row's own.
SHARED = [(1, 16, 1024, 128), (1, 64, 2048, 512), (1, 128, 8192, 64), (1, 32, 32768, 256), (16, 16, 1024, 128)]
PROMPTS = [(HEADS, 4096, 4096), (HEADS, 8192, 32768), (HEADS, 7000, 20001), (WIDE_HEADS, 4096, 4096)]
TOLERANCE = 2**-5


def plans(bench):
    """Shared prefixes and long prompts: the same results as without a plan, and how much sooner."""
    for deterministic in bench.size((False, True), (False,)):
        ops = kernels(bench, deterministic=deterministic)
        for case in bench.size(SHARED, [(1, 8, 128, 16)]):
            with patch.object(prefixes, "MIN_STEP_SAVING", bench.size(prefixes.MIN_STEP_SAVING, 1)):
                _time_sharing(bench, ops, *case)

    ops = kernels(bench)
    for heads in (HEADS, WIDE_HEADS):
        seconds = bench.seconds(ops.prepare_long_prompts, heads, BLOCK_SIZE, 8192, 32768)
        bench.record(f"seconds to prepare cuDNN for heads of {heads.size}", seconds)
    for case in PROMPTS:
        _time_cudnn(bench, ops, *case)


def _time_sharing(bench, ops, groups, rows_each, shared_keys, own_keys):
    heads = bench.size(HEADS, Heads(queries=4, kv=1, size=16))
    count, shared, own = groups * rows_each, shared_keys // BLOCK_SIZE, own_keys // BLOCK_SIZE
    blocks = 1 + np.random.default_rng(0).permutation(groups * shared + count * own).astype(np.int32)
    common = blocks[: groups * shared].reshape(groups, shared).repeat(rows_each, axis=0)
    tables = np.hstack([common, blocks[groups * shared :].reshape(count, own)])
    rows = Rows(tables, np.arange(count + 1), np.full(count, shared_keys + own_keys), causal=True, window=0)
    name = f"{'deterministic ' * ops.deterministic}sharing, {groups} x {rows_each} on {shared_keys}"

    finder = ops.prefix_finder(heads, BLOCK_SIZE)
    start = time.perf_counter()
    plan = finder.find(rows)
    bench.record(f"{name}, µs to plan", (time.perf_counter() - start) * 1e6)
    if plan is None:
        print(f"  {name}: sharing would not pay here", flush=True)
        return
    buffers = PrefixBuffers({0: finder}, count, count, ops.device)
    buffers.write({0: plan})
    layout = _layout(ops, rows)
    planned = replace(layout, shared=buffers.by_group[0])
    _compare(bench, ops, name, heads, layout, planned, tolerance=0 if ops.deterministic else TOLERANCE)


def _time_cudnn(bench, ops, heads, queries, length):
    name = f"cuDNN, {queries} of {length}" + ", heads of 256" * (heads == WIDE_HEADS)
    chunks = ops.long_prompt_chunks(PromptChunk(0, 0, length - queries, queries), heads)
    if not chunks:
        print(f"  {name}: cuDNN is not used here", flush=True)
        return
    tables = np.random.default_rng(0).permutation(-(-length // BLOCK_SIZE))[None]
    layout = _layout(ops, Rows(tables, np.array([0, queries]), np.array([length]), causal=True, window=0))
    query_ends = layout.query_starts[1:] - sum(chunk.count for chunk in chunks)
    _compare(bench, ops, name, heads, layout, replace(layout, long_prompts=LongPrompts(chunks, query_ends)), TOLERANCE)


def _layout(ops, rows):
    indices = (torch.tensor(each).to(ops.device, torch.int32) for each in (rows.query_starts, rows.kv_lengths))
    return Layout(*indices, torch.tensor(rows.tables).to(ops.device, torch.int32), int(rows.counts.max()))


def _compare(bench, ops, name, heads, plain, planned, tolerance):
    q = randn(ops, int(plain.query_starts[-1]), heads.queries, heads.size)
    cache = randn(ops, int(plain.block_tables.max()) + 1, 2, heads.kv, BLOCK_SIZE, heads.size).clamp_(-1, 1)

    def attend(layout):
        return ops.attention(q, cache, layout, 3 * heads.size**-0.5, causal=True)

    error = (attend(plain) - attend(planned)).abs().max().item()
    assert error <= tolerance, f"{name}: the plan changes a result by {error:.1e}"
    before = replay_seconds(bench, ops, lambda: attend(plain))
    after = replay_seconds(bench, ops, lambda: attend(planned))
    bench.record(f"{name}, µs", after * 1e6)
    bench.record(name, before / after)
