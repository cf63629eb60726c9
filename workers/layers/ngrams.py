"""Embeddings of n-grams. Each *head* hashes a token and those before it to a row of its own table.

The hash reads the sequence's tokens and not a state, and so needs nothing of the cache. It is computed in torch with
the step's other inputs, outside any captured graph. Tensor parallelism shares the heads out.

The tables are huge and a token reads few rows, so they follow their layer's experts into host memory.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from tercet.ops import Ops, Values, Weight
from tercet.ops.host import Host
from tercet.workers.layers.builder import Builder
from tercet.workers.layers.matrix import Matrix
from tercet.workers.layers.modules import Context, side_by_side
from tercet.workers.layers.recurrent import Convolving
from tercet.workers.layers.streams import StreamNorms, spread
from tercet.workers.loader.formats.quantized_layers import scaled_fp8


@dataclass(eq=False)
class NgramHash:
    """Of all this worker's heads, layer after layer."""

    multipliers: Tensor  # [heads, longest n] int64: for the token itself, the one before it and so on, and then 0
    sizes: Tensor  # [heads, 1] int64, of the tables
    end_id: int  # an n-gram reaches back no further than this token, which also stands for those before a sequence

    def write(self, rows: Tensor, history: Tensor, addresses: Tensor, positions: Tensor) -> None:
        """Fills [heads, tokens] int32, for the tokens at these `addresses` of the flat `history`."""
        back = torch.arange(self.multipliers.shape[1], device=history.device)[:, None]
        ids = history[(addresses - back).clamp_(min=0)]  # [n, tokens]
        ended = ((positions < back) | ((ids == self.end_id) & (back > 0))).cumsum(0) > 0
        products = self.multipliers[:, :, None] * ids.masked_fill_(ended, self.end_id)
        rows.copy_(reduce(torch.bitwise_xor, products.unbind(1)) % self.sizes)


@dataclass(kw_only=True)
class NgramEmbedding(Convolving):
    """`into` gives a key for each stream, and one value. A stream takes of the value by how well it fits its key."""

    tables: list[Weight]
    host: Host | None  # if the tables lie there
    first_head: int  # among the rows of the context's `ngram_rows`
    width: int  # of all workers' heads together
    key_norms: StreamNorms
    query_norms: StreamNorms
    value_norms: StreamNorms

    def __call__(self, x: Values, context: Context) -> Tensor:
        assert context.ngram_rows is not None
        ops, streams = self.ops, self.ops.apply_scales(x)
        rows = context.ngram_rows[self.first_head : self.first_head + len(self.tables)]
        if (host := self.host) is None:
            embedded = self._embed(ops, rows)
        else:
            own_width = self.width // self.parallel.tensor_size
            embedded = host.look_up(rows.T, own_width, lambda ids: self._embed(host.ops, ids.T.contiguous()))
        projected = self.into(self.parallel.gather(embedded, self.width), context.adapters)
        keys, value = projected.tensor_split([streams.shape[1]], dim=1)

        hidden = value.shape[1]
        fits = ops.weighted_sum(self.key_norms(keys).view(-1, hidden, 1), self.query_norms(streams).view(-1, hidden))
        values = spread(ops, value, ops.activate(fits.view(len(streams), -1), "sigmoid_of_root"))
        return ops.add(values, self.convolve(self.value_norms(values), context, "silu"))

    def _embed(self, ops: Ops, rows: Tensor) -> Tensor:
        return side_by_side(ops, [ops.embed(ids, table) for ids, table in zip(rows.unbind(), self.tables, strict=True)])


def primes_from(least: int) -> Iterator[int]:
    for number in itertools.count(max(least, 2)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number


def head_tables(
    build: Builder, name: str, sizes: Sequence[int], shape: tuple[int, int], shards: int, host: Host | None
) -> list[Weight]:
    """This worker's. The checkpoint has one table of the `shape`, head after head, whole or in shards."""
    rows, width = shape
    names, shard_rows = [name], rows
    if f"{name}.shard_0.weight" in build.tensors.names:
        shard_rows = math.ceil(rows / shards)
        names = [f"{name}.shard_{index}" for index in range(math.ceil(rows / shard_rows))]

    def shard(index: int) -> Matrix:
        own_rows = min(shard_rows, rows - index * shard_rows)
        scale = build.tensors.find(f"{name}.weight_scale")
        if scale is not None and names != [name] and f"{names[index]}.weight" in build.tensors.names:
            return Matrix(scaled_fp8(build.tensors, names[index], (own_rows, width), scale))
        return Matrix(build.tensors.matrix(names[index], own_rows, width))

    tables = []
    spans = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    for first, end in spans[build.parallel.share(len(sizes))]:
        parts = []
        for index in range(first // shard_rows, math.ceil(end / shard_rows)):
            start = index * shard_rows
            parts.append(shard(index).rows(slice(max(first - start, 0), end - start)))
        tables.append(build.pack(*parts, ops=None if host is None else host.ops))
    if host is not None and not build.dry_run:
        host.prepare(len(tables) * width, len(tables))
    return tables
