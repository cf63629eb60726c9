"""Sparse attention: an *indexer* scores a sequence's keys cheaply, and a query attends only to the best of them.

An indexer has a key of its own for each *run* of so many tokens, which is 1 for DeepSeek and 4 for Qwen. Those keys lie
in a cache like any other, [blocks, 1, 1, block_size, key size / run]: a run's key fills the slots of its tokens. So
whatever shares, copies or offloads blocks needs to know nothing of them. Every back end keeps them in this order.

A choice is made of positions and not of slots, so it serves layers with other block tables too.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tercet.ops.interface import Layout
from tercet.ops.kv_types import UNSCALED, KVScales, to_stored
from tercet.ops.reference.base import BaseOps

NO_KEY = -1  # fills a choice up


class SparseOps(BaseOps):
    def write_index_keys(self, cache: Tensor, slots: Tensor, keys: Tensor) -> None:
        """Of contiguous [tokens, key size], store those of the tokens that end a run. A run divides the block size."""
        size = keys.shape[1]
        run = size // cache.shape[4]
        ends_run = slots % run == run - 1
        cache.view(-1, size)[slots[ends_run] // run] = to_stored(keys[ends_run], cache.dtype, 1.0)

    def choose_keys(self, q: Tensor, weights: Tensor | None, cache: Tensor, layout: Layout, budget: int) -> Tensor:
        """[tokens, budget + run - 1] int32: the positions that each query attends to, ascending, and then NO_KEY.

        `q` is contiguous [tokens, heads, key size], and `weights` is [tokens, heads] with any stride between tokens, or
        all ones. A run's score is the sum over the heads of weight * relu(q . key), in float32. Of the whole runs up to
        its own position, a query takes the best budget / run, and the earliest wins a tie. It also takes the tokens
        after those runs. Scores that are NaN spoil only the ranking. Padding takes nothing.
        """
        size = q.shape[2]
        run = size // cache.shape[4]
        chosen = torch.full((len(q), budget + run - 1), NO_KEY, dtype=torch.int32, device=q.device)
        within_run = torch.arange(run, device=q.device)
        for token, position, table in _queries(layout):
            runs = (position + 1) // run
            keys = cache[table[: math.ceil((position + 1) / cache.shape[3])]].view(-1, size)[:runs]
            scores = (q[token].float() @ keys.float().T).relu()  # [heads, runs]
            if weights is not None:
                scores *= weights[token, :, None]
            best = scores.sum(0).argsort(descending=True, stable=True)[: budget // run].sort().values
            unfinished = torch.arange(runs * run, position + 1, device=q.device)
            positions = torch.cat([(best[:, None] * run + within_run).flatten(), unfinished])
            chosen[token, : len(positions)] = positions
        return chosen

    def sparse_attention(
        self,
        q: Tensor,
        cache: Tensor,
        layout: Layout,
        chosen: Tensor,
        scale: float,
        *,
        value_size: int | None = None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        """As `attention`, over the positions that `choose_keys` gave each query. All heads share them."""
        _, _, kv_heads, block_size, head_size = cache.shape
        value_size = value_size or head_size
        out = q.new_zeros(len(q), q.shape[1] * value_size)
        for token, _, table in _queries(layout):
            positions = chosen[token][chosen[token] != NO_KEY]
            stored = cache[table[positions // block_size], :, :, positions % block_size].float()
            k = stored[:, 0] * scales.keys  # [keys, kv_heads, size]
            v = stored[:, -1, :, -value_size:] * scales.values
            scores = torch.einsum("hgd,khd->hgk", q[token].float().view(kv_heads, -1, head_size), k) * scale
            out[token] = torch.einsum("hgk,khd->hgd", scores.softmax(-1), v).flatten()
        return out


def _queries(layout: Layout) -> Iterator[tuple[int, int, Tensor]]:
    """The token, the position and the block table of each that is no padding."""
    starts = layout.query_starts.tolist()
    for row, length in enumerate(layout.kv_lengths.tolist()):
        if length:
            for token in range(starts[row], starts[row + 1]):
                yield token, length - starts[row + 1] + token, layout.block_tables[row]
