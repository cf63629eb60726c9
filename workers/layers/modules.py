"""The parts of a transformer, over `ops`. Each holds this worker's share of its weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tercet.ops import Activation, Layout, Ops, Weight
from tercet.workers import progress
from tercet.workers.parallel import Parallel
from tercet.workers.transfer import upload

SCRATCH_BLOCK_SIZE = 64  # of the pool that holds one encoder layer's keys and values


class Context(NamedTuple):
    """What attention needs besides the states. The fields are those of `Batch`."""

    kv: Tensor
    slots: Tensor
    layout: Layout
    cross: Layout | None = None
    angles: Tensor | None = None  # [tokens, rotated], for rotary positions


@dataclass
class Norm:
    ops: Ops
    weight: Tensor
    bias: Tensor | None  # a LayerNorm has one, an RMSNorm has none
    eps: float

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With a `residual`, add `x` to it in place and normalise the sum."""
        return self.ops.norm(x, self.weight, self.bias, self.eps, centered=self.bias is not None, residual=residual)


@dataclass
class Embedding:
    """An embedding or an output layer, or both, with its rows shared out."""

    ops: Ops
    parallel: Parallel
    weight: Weight
    rows: int  # of the whole table

    def embed(self, ids: Tensor, scale: float = 1.0) -> Tensor:
        if self.parallel.tensor_size == 1:
            return self.ops.embed(ids, self.weight, scale)
        local = ids - self.parallel.share(self.rows).start
        held = local.clamp(0, self.weight.out_features - 1)
        return self.parallel.sum(self.ops.embed(held, self.weight, scale) * (held == local)[:, None])

    def logits(self, states: Tensor) -> Tensor:
        return self.parallel.gather(self.ops.linear(states, self.weight), self.rows).float().contiguous()


@dataclass
class Positions:
    """Embeddings of absolute positions."""

    ops: Ops
    table: Tensor  # [positions, hidden]

    def add_to(self, stream: Tensor, positions: Tensor) -> Tensor:
        return self.ops.add(stream, self.ops.take(self.table, positions))


@dataclass(kw_only=True)
class Branch(ABC):
    """Something whose result is added to the residual stream. `Stack` applies its norm and its `out` layer."""

    ops: Ops
    norm: Norm
    into: Weight  # its rows are shared out
    out: Weight  # its columns are, so each worker gets a partial sum

    @abstractmethod
    def __call__(self, x: Tensor, context: Context) -> Tensor: ...


@dataclass(kw_only=True)
class FeedForward(Branch):
    activation: Activation

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        return self.ops.linear(x, self.into, self.activation)


@dataclass(kw_only=True)
class Attention(Branch):
    kv_heads: int
    head_size: int
    scale: float
    layer: int = 0  # in the pool


@dataclass(kw_only=True)
class SelfAttention(Attention):
    causal: bool
    window: int | None
    bias: Tensor | None  # by relative position
    qk_norms: tuple[Norm, Norm] | None

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        qkv = self.ops.linear(x, self.into).unflatten(1, (-1, self.head_size))
        q, k, v = qkv.split_with_sizes([qkv.shape[1] - 2 * self.kv_heads, self.kv_heads, self.kv_heads], dim=1)
        if self.qk_norms:
            q, k = self.qk_norms[0](q), self.qk_norms[1](k)
        cache = context.kv[self.layer]
        self.ops.write_kv(cache, context.slots, k, v, None if context.angles is None else (q, context.angles))
        return self.ops.attention(
            q, cache, context.layout, self.scale, causal=self.causal, window=self.window, bias=self.bias
        )


@dataclass(kw_only=True)
class CrossAttention(Attention):
    keys_and_values: Weight

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        assert context.cross is not None
        q = self.ops.linear(x, self.into).unflatten(1, (-1, self.head_size))
        return self.ops.attention(q, context.kv[self.layer], context.cross, self.scale, causal=False)

    def write(self, states: Tensor, slots: Tensor, kv: Tensor) -> None:
        k, v = self.ops.linear(states, self.keys_and_values).unflatten(1, (2, -1, self.head_size)).unbind(1)
        self.ops.write_kv(kv[self.layer], slots, k, v)


@dataclass
class Stack:
    """Layers of residual branches. A layer begins with self-attention and ends with a feed-forward branch."""

    ops: Ops
    parallel: Parallel
    layers: list[list[Branch]]
    final_norm: Norm | None
    post_norm: bool  # a branch's norm follows its sum, and does not precede it
    _scratch: Tensor | None = None  # an encoder's pool, kept because fresh pages must be zeroed

    @property
    def attention(self) -> Attention:
        """The first layer's, whose shape all share."""
        first = self.layers[0][0]
        assert isinstance(first, Attention)
        return first

    def __call__(self, stream: Tensor, context: Context, rows: Tensor | None = None) -> Tensor:
        """[tokens, hidden], which is overwritten -> the final states of `rows`, or of all tokens."""
        ops, last_attention = self.ops, self.layers[-1][-2]
        update = None  # the last branch's result, which the next norm adds to the stream
        for layer in self.layers:
            for branch in layer:
                inner = branch(stream if self.post_norm else _add_and_norm(branch.norm, stream, update), context)
                if branch is last_attention and rows is not None:  # from here on no token depends on another
                    if not len(rows):
                        return stream[:0]
                    inner, stream = ops.take(inner, rows), ops.take(stream, rows)
                update = self.parallel.sum(ops.linear(inner, branch.out))
                if self.post_norm:
                    stream, update = branch.norm(update, stream), None
            progress.tick()
        if self.final_norm:
            return _add_and_norm(self.final_norm, stream, update)
        return stream if update is None else ops.add(stream, update)

    def encode(self, embedded: Tensor, lengths: list[int]) -> Tensor:
        """Run packed sequences that attend within themselves, on a scratch pool that every layer reuses."""
        starts = np.cumsum([0, *lengths])
        blocks = np.cumsum([0, *(-(-length // SCRATCH_BLOCK_SIZE) for length in lengths)])
        tables = np.minimum(blocks[:-1, None] + np.arange(np.diff(blocks).max()), blocks[-1] - 1)
        slots = np.arange(starts[-1]) + np.repeat(blocks[:-1] * SCRATCH_BLOCK_SIZE - starts[:-1], lengths)
        arrays = [upload(np.asarray(a, np.int32), self.ops.device) for a in (slots, starts, lengths, tables)]
        shape = self.attention
        if self._scratch is None or self._scratch.shape[1] < blocks[-1]:
            self._scratch = self.ops.allocate_kv(
                1, int(blocks[-1]), shape.kv_heads, SCRATCH_BLOCK_SIZE, shape.head_size
            )
        layout = Layout(arrays[1], arrays[2], arrays[3], max(lengths))
        return self(embedded, Context(self._scratch, arrays[0], layout))

    def write_cross(self, states: Tensor, slots: Tensor, kv: Tensor) -> None:
        for layer in self.layers:
            for branch in layer:
                if isinstance(branch, CrossAttention):
                    branch.write(states, slots, kv)
            progress.tick()


def _add_and_norm(norm: Norm, stream: Tensor, update: Tensor | None) -> Tensor:
    return norm(stream) if update is None else norm(update, stream)
