"""Sparse attention: an indexer chooses the positions that each query attends to. See `ops/reference/sparse.py`.

An indexer is a part of its attention branch, and declares a cache as that does. So its keys lie in the pool, and are
shared, copied, freed and offloaded with all others. Under tensor parallelism each worker has the whole indexer, and
so all choose alike without a message.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tercet.ops import Values
from tercet.workers.layers.attention import Attention, SelfAttention
from tercet.workers.layers.builder import Builder
from tercet.workers.layers.linear import Linear
from tercet.workers.layers.matrix import Matrix
from tercet.workers.layers.modules import Branch, Context, Norm, Recurrent
from tercet.workers.layers.recurrent import latest_inputs

MAX_INDEX_HEADS, MAX_INDEX_SIZE = 128, 512
RUNS = (1, 2, 4, 8, 16)  # which divide every block


@dataclass(kw_only=True)
class Indexer(Attention):
    """Its result is the choice of `Ops.choose_keys`. Its `head_size` is a token's share of a key."""

    key_norm: Norm
    budget: int
    kv_parts = 1
    is_sparse = True

    @property
    def key_size(self) -> int:
        return len(self.key_norm.weight)

    @abstractmethod
    def __call__(self, x: Values, context: Context) -> Tensor: ...

    def write(self, keys: Tensor, angles: Tensor, context: Context) -> None:
        cache, slots, _ = context.layer_kv[self.layer]
        keys = self.key_norm(keys)
        self.ops.rotate(keys[:, None], angles)
        self.ops.write_index_keys(cache, slots, keys)

    def choose(self, q: Tensor, weights: Tensor | None, context: Context) -> Tensor:
        """The makers scale all scores by a positive number, which changes no choice and is left out."""
        cache, _, layout = context.layer_kv[self.layer]
        self.ops.rotate(q, context.by_position[0])
        return self.ops.choose_keys(q, weights, cache, layout, self.budget)


@dataclass(kw_only=True)
class TokenIndexer(Indexer):
    """DeepSeek's. `into` gives a token's key and then the weights of its heads."""

    query_up: Linear  # from the low rank that attention's own queries pass through

    def store(self, x: Values, context: Context) -> Tensor:
        """Returns the weights."""
        keys, weights = self.into(x, context.adapters).tensor_split([self.key_size], dim=1)
        self.write(keys, context.by_position[0], context)
        return weights

    def __call__(self, x: Values, context: Context, *, low_rank: Tensor | None = None) -> Tensor:
        assert low_rank is not None
        q = self.query_up(low_rank, context.adapters).unflatten(1, (-1, self.key_size))
        return self.choose(q, self.store(x, context), context)


@dataclass(kw_only=True)
class RunIndexer(Indexer, Recurrent):
    """Qwen's. A run's key is the mean of its tokens' keys, and has the angles of its first token.

    Both are convolutions, whose states hold the run that is not yet whole. `into` gives the queries and then the key.
    """

    query_norm: Norm
    mean_kernel: Tensor
    first_kernel: Tensor

    def __call__(self, x: Values, context: Context) -> Tensor:
        ops, layout = self.ops, context.state_layout
        assert layout is not None
        q, keys = self.into(x, context.adapters).tensor_split([-self.key_size], dim=1)
        latest_keys, latest_angles = context.states[self.first_state : self.first_state + 2]
        means = ops.convolve(keys, self.mean_kernel, None, latest_keys, layout)
        angles = ops.convolve(context.by_position[0], self.first_kernel, None, latest_angles, layout)
        self.write(means, angles, context)
        return self.choose(self.query_norm(q.unflatten(1, (-1, self.key_size))), None, context)


@dataclass(kw_only=True)
class SparseSelfAttention(SelfAttention):
    indexer: Indexer
    is_sparse = True

    def parts(self) -> list[Branch]:
        return [self, self.indexer]

    def __call__(self, x: Values, context: Context) -> Tensor:
        ops, (q, gate) = self.ops, self.store(x, context)
        cache, _, layout = context.layer_kv[self.layer]
        y = ops.sparse_attention(q, cache, layout, self.indexer(x, context), self.scale, scales=self.kv_scales)
        return y if gate is None else ops.activate(gate, "sigmoid", y)


def indexer_fields(build: Builder, heads: int, key_norm: Norm, rotated: int, budget: int, run: int) -> dict[str, Any]:
    """Those of every `Indexer`, but for `into`."""
    size = len(key_norm.weight)
    if heads > MAX_INDEX_HEADS or not rotated <= size <= MAX_INDEX_SIZE:
        raise ValueError(
            f"The config's indexer has {heads} heads of {size} values. Up to {MAX_INDEX_HEADS} heads are supported, "
            f"with from the {rotated} values that are rotated to {MAX_INDEX_SIZE}."
        )
    if run not in RUNS or size % run or budget % run:
        raise ValueError(
            f"The config's indexer has one key for {run} tokens. That number must be among {RUNS}, and divide both "
            f"its {size} values and its budget of {budget:,} tokens."
        )
    branch = {"ops": build.ops, "parallel": build.parallel, "norm": None, "out": None}
    return branch | {"kv_heads": 1, "head_size": size // run, "scale": 1.0, "key_norm": key_norm, "budget": budget}


def run_indexer(
    build: Builder, into: Matrix, norms: tuple[Norm, Norm], rotated: int, budget: int, run: int
) -> RunIndexer:
    query_norm, key_norm = norms
    size, taps = len(key_norm.weight), max(run, 2)  # a convolution has no fewer
    fields = indexer_fields(build, len(into.weight) // size - 1, key_norm, rotated, budget, run)
    mean_kernel, first_kernel = torch.zeros(taps, size), torch.zeros(taps, rotated)
    mean_kernel[-run:] = 1 / run
    first_kernel[-run] = 1
    return RunIndexer(
        **fields,
        into=build.linear(into, roundable=False),
        query_norm=query_norm,
        mean_kernel=build.keep(mean_kernel),
        first_kernel=build.keep(first_kernel),
        state_shapes=[latest_inputs(build, mean_kernel), latest_inputs(build, first_kernel)],
    )
