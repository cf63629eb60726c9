"""One layer of sparse attention beside dense attention over the same cache, at rising contexts, on the C kernels.

It prints the milliseconds of CPU time for each query, on one thread.
"""

import argparse
import math
import time
from functools import partial
from typing import NamedTuple

import torch

from tercet.ops import Layout, load_ops

BLOCK, BUDGET = 16, 2048


class Sizes(NamedTuple):
    heads: int
    block: tuple[int, int, int, int]  # the shape of one in the cache
    value_size: int | None
    index_heads: int
    run: int


MODELS = {
    "DeepSeek V3.2": Sizes(128, (1, 1, BLOCK, 576), 512, index_heads=64, run=1),
    "Qwen3.8-Flash-Next": Sizes(24, (2, 2, BLOCK, 256), None, index_heads=4, run=4),
}


def milliseconds(call):
    best = math.inf
    for _ in range(3):
        start = time.process_time()
        call()
        best = min(best, time.process_time() - start)
    return 1000 * best


def measure(ops, sizes, context, queries):
    """For choosing, for attending to the chosen, and for attending to all."""
    blocks = context // BLOCK
    cache = torch.empty(blocks, *sizes.block, dtype=torch.bfloat16).uniform_(-1, 1)
    index_cache = torch.empty(blocks, 1, 1, BLOCK, 128 // sizes.run, dtype=torch.bfloat16).uniform_(-1, 1)
    starts, lengths = torch.tensor([0, queries, context], dtype=torch.int32).split(2)
    layout = Layout(starts, lengths, torch.randperm(blocks).int()[None], queries)
    q, index_q = torch.randn(queries, sizes.heads, sizes.block[3]), torch.randn(queries, sizes.index_heads, 128)

    choose = partial(ops.choose_keys, index_q, None, index_cache, layout, BUDGET)
    sparse = partial(ops.sparse_attention, q, cache, layout, choose(), 0.05, value_size=sizes.value_size)
    dense = partial(ops.attention, q, cache, layout, 0.05, causal=True, value_size=sizes.value_size)
    return [milliseconds(call) / queries for call in (choose, sparse, dense)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[2048, 8192, 32768, 131072])
    parser.add_argument("--queries", type=int, default=1, help="the last tokens of the context; 1 is decoding")
    options = parser.parse_args()
    torch.set_num_threads(1)
    ops = load_ops("cpu", torch.device("cpu"), torch.bfloat16)
    print(f"{'':20}{'context':>10}{'choosing':>10}{'attending':>10}{'dense':>10}{'speed-up':>10}")
    for name, sizes in MODELS.items():
        for context in options.contexts:
            choosing, attending, dense = measure(ops, sizes, context, options.queries)
            times = f"{choosing:10.2f}{attending:10.2f}{dense:10.2f}"
            print(f"{name:20}{context:10,}{times}{dense / (choosing + attending):10.2f}", flush=True)


if __name__ == "__main__":
    main()
