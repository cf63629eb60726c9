"""The parts of a transformer, over `ops`. Each holds this worker's share of its weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from tercet.ops import UNSCALED, Activation, KVScales, Layout, Ops, StateLayout, Values, Weight
from tercet.workers import progress
from tercet.workers.layers.linear import AdapterRoutes, Linear
from tercet.workers.parallel import Parallel
from tercet.workers.transfer import upload

SCRATCH_BLOCK_SIZE = 64  # of the pool that holds one encoder layer's keys and values


class LatestChoice:
    """In sparse attention, what the latest indexer of a forward pass chose."""

    positions: Tensor


class Context(NamedTuple):
    """What branches need besides the stream. `Decoder.forward` fills it from a `Batch`."""

    kv: Tensor  # the whole pool, for cross-attention
    layer_kv: Sequence[tuple[Tensor, Tensor, Layout]]  # each attention layer's cache, slots and layout
    cross: Layout | None = None
    by_position: Sequence[Tensor] = ()  # [tokens, any] rows of the model's tables: first the angles, if it has any
    states: Sequence[Tensor] = ()
    state_layout: StateLayout | None = None
    layer_inputs: Tensor | None = None  # [tokens, layers * width], embeddings for each layer's own use
    additions: Sequence[tuple[Tensor, Tensor]] = ()  # tokens, and what is added to their stream after layer 0, 1...
    adapters: AdapterRoutes | None = None
    routed_experts: list[Tensor] | None = None  # as in `Batch`
    ngram_rows: Tensor | None = None  # likewise
    choice: LatestChoice | None = None

    def take(self, ops: Ops, rows: Tensor) -> "Context":
        """For some of the tokens, in branches that do not mix tokens."""
        return self._replace(
            layer_inputs=None if self.layer_inputs is None else ops.take(self.layer_inputs, rows),
            adapters=None if self.adapters is None else self.adapters.take(ops, rows),
        )


@dataclass
class Norm:
    ops: Ops
    weight: Tensor
    bias: Tensor | None  # a LayerNorm has one, an RMSNorm has none
    eps: float

    def __call__(self, x: Values, residual: Tensor | None = None) -> Tensor:
        """With a `residual`, add `x` to it in place and normalise the sum."""
        return self.ops.apply_scales(self.feed(None, x, residual))

    def feed(self, reader: Weight | None, x: Values, residual: Tensor | None = None) -> Values:
        """The same, in the form that suits the weight that reads it."""
        return self.ops.scaled_norm(
            x, self.weight, self.bias, self.eps, centered=self.bias is not None, residual=residual, reader=reader
        )


@dataclass
class JointNorm(Norm):
    """An RMSNorm over all the heads of a token together. `weight` is for this worker's heads."""

    parallel: Parallel

    def __call__(self, x: Values, residual: Tensor | None = None) -> Tensor:
        """[tokens, heads, head_size] -> the same."""
        heads = self.ops.apply_scales(x)
        row = heads.flatten(1)[:, None]
        if self.parallel.tensor_size == 1:
            return super().__call__(row).view(heads.shape)
        # Every head is on equally many workers, so the mean of their means is that of all heads.
        row = row.float()
        mean_square = self.parallel.sum(row.square().mean(-1, keepdim=True)) / self.parallel.tensor_size
        return (row * (mean_square + self.eps).rsqrt() * self.weight).to(heads.dtype).view(heads.shape)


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
    """Something whose result is added to the residual stream. `Stack` applies its norm, calls it, and finishes it."""

    ops: Ops
    parallel: Parallel
    norm: Norm | None
    out: Linear | None  # its columns are shared out, so each worker gets a partial sum
    out_norm: Norm | None = None
    out_scale: float = 1.0
    stream_scale: float = 1.0  # multiplies the stream once the result is added
    mixes_tokens: ClassVar[bool] = False

    @property
    def reader(self) -> Weight | None:
        """The weight that takes this branch's input, if one does."""
        return None

    def parts(self) -> list["Branch"]:
        """Itself, and the branches within it, which may need caches or states too."""
        return [self]

    @abstractmethod
    def __call__(self, x: Values, context: Context) -> Values: ...

    def finish(self, inner: Values, context: Context) -> Values:
        ops, y = self.ops, inner
        if self.out is not None:
            y = self.out.scaled(inner, context.adapters)
            if self.parallel.tensor_size > 1:
                y = self.parallel.sum(ops.apply_scales(y))
        if self.out_norm:
            y = self.out_norm(y)
        if self.out_scale != 1:
            y = ops.multiply(ops.apply_scales(y), self.out_scale)
        return y


@dataclass(kw_only=True)
class Projecting(Branch):
    """A branch whose input goes to one linear layer."""

    into: Linear  # its rows are shared out

    @property
    def reader(self) -> Weight | None:
        return self.into.reader


@dataclass(kw_only=True)
class FeedForward(Projecting):
    activation: Activation

    def __call__(self, x: Values, context: Context) -> Values:
        return self.into.scaled(x, context.adapters, self.activation, self.out.reader if self.out else None)


@dataclass(kw_only=True)
class Recurrent(Projecting):
    """A branch that keeps states of a fixed size for each sequence."""

    state_shapes: list[tuple[int, ...]]
    first_state: int = 0  # among the context's
    mixes_tokens = True


@dataclass(kw_only=True)
class Attention(Projecting):
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    layer: int = 0  # among the caches
    kv_scales: KVScales = UNSCALED
    mixes_tokens = True
    kv_parts: ClassVar[int] = 2  # what it caches of its own tokens: keys and values, a latent, or nothing
    is_sparse: ClassVar[bool] = False

    @property
    def query_heads(self) -> int:
        return self.into.weight.out_features // self.head_size

    def store(self, x: Values, context: Context) -> object:
        """Only write the tokens' KV, if this kind has any of its own."""
        raise NotImplementedError


@dataclass(kw_only=True)
class SelfAttention(Attention):
    causal: bool = True
    chunked: bool = False  # as in `Ops.attention`. Its cache is kept as for the whole window.
    bias: Tensor | None = None  # by relative position
    qk_norms: tuple[Norm, Norm] | None = None
    v_norm: Norm | None = None
    cap: float | None = None
    sinks: Tensor | None = None
    gated: bool = False  # `into` ends with as many rows as the queries have, whose sigmoid multiplies the result
    angles: int | None = 0  # this and the next are places in the context's `by_position`, for a layer that uses them
    query_scales: int | None = None

    @property
    def query_heads(self) -> int:
        return (super().query_heads - 2 * self.kv_heads) // (1 + self.gated)

    def store(self, x: Values, context: Context) -> tuple[Tensor, Tensor | None]:
        """Returns the queries, and the result's gate."""
        ops, projected = self.ops, self.into.scaled(x, context.adapters)
        cache, slots, _ = context.layer_kv[self.layer]
        angles = None
        if context.by_position and self.angles is not None:
            angles = context.by_position[self.angles]
        gate = None
        if self.gated or self.qk_norms or self.v_norm or self.query_scales is not None:
            q, k, v, gate = self._adjusted(ops.apply_scales(projected), context)
            ops.write_kv(cache, slots, k, v, None if angles is None else (q, angles), self.kv_scales)
        else:
            q = ops.write_projection(cache, slots, projected, angles, self.kv_scales)
        return q, gate

    def __call__(self, x: Values, context: Context) -> Tensor:
        ops, (q, gate) = self.ops, self.store(x, context)
        cache, _, layout = context.layer_kv[self.layer]
        y = ops.attention(
            q,
            cache,
            layout,
            self.scale,
            causal=self.causal,
            window=self.window,
            chunked=self.chunked,
            bias=self.bias,
            cap=self.cap,
            sinks=self.sinks,
            scales=self.kv_scales,
        )
        return y if gate is None else ops.activate(gate, "sigmoid", y)

    def _adjusted(self, projected: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Queries, keys and values by head, after their norms and scales, and the result's gate."""
        ops, projected = self.ops, projected.unflatten(1, (-1, self.head_size))
        heads = self.query_heads
        q, k, v, gate = projected.split_with_sizes([heads, self.kv_heads, self.kv_heads, heads * self.gated], dim=1)
        if self.qk_norms:
            q, k = self.qk_norms[0](q), self.qk_norms[1](k)
        if self.v_norm:
            v = self.v_norm(v)
        if self.query_scales is not None:
            q = scale_tokens(ops, ops.concatenate([q]), context.by_position[self.query_scales])
        return q, k, v, gate.flatten(1) if self.gated else None


@dataclass(kw_only=True)
class CrossAttention(Attention):
    keys_and_values: Linear
    kv_parts = 0

    def __call__(self, x: Values, context: Context) -> Tensor:
        assert context.cross is not None
        q = self.into(x, context.adapters).unflatten(1, (-1, self.head_size))
        cache = context.kv[self.layer]
        return self.ops.attention(q, cache, context.cross, self.scale, causal=False, scales=self.kv_scales)

    def write(self, states: Tensor, slots: Tensor, kv: Tensor, adapters: AdapterRoutes | None) -> None:
        k, v = self.keys_and_values(states, adapters).unflatten(1, (2, -1, self.head_size)).unbind(1)
        self.ops.write_kv(kv[self.layer], slots, k, v, scales=self.kv_scales)


@dataclass
class Stack:
    """Layers of residual branches. Some branches mix tokens, as attention does."""

    ops: Ops
    layers: list[list[Branch]]
    final_norm: Norm | None
    post_norm: bool  # a branch's norm follows its sum, and does not precede it
    taps: Sequence[int] = ()  # for a draft head: the stream after so many layers stands beside the final states
    _scratch: Tensor | None = None  # an encoder's pool, kept because fresh pages must be zeroed

    def __post_init__(self) -> None:
        """Gives each branch its cache or its states. An encoder's layers all use the first cache."""
        self.caching: list[Attention] = []
        self.state_shapes: list[tuple[int, ...]] = []
        for index, layer in enumerate(self.layers):
            for branch in _parts(layer):
                if isinstance(branch, CrossAttention):
                    branch.layer = index
                elif isinstance(branch, Attention) and branch.kv_parts and getattr(branch, "causal", True):
                    branch.layer = len(self.caching)
                    self.caching.append(branch)
                if isinstance(branch, Recurrent):
                    branch.first_state = len(self.state_shapes)
                    self.state_shapes += branch.state_shapes
        mixers = [branch for branch in chain(*self.layers) if any(part.mixes_tokens for part in branch.parts())]
        if not mixers:
            raise ValueError("A worker would get no attention or recurrent layer. Lower pipeline_parallel_size.")
        self._last_mixer = mixers[-1]

    def take_state_shapes(self, other: "Stack") -> None:
        """Those of the same layers, built with room for another number of drafts."""
        for own, others in zip(_parts(chain(*self.layers)), _parts(chain(*other.layers)), strict=True):
            if isinstance(own, Recurrent) and isinstance(others, Recurrent):
                own.state_shapes = others.state_shapes
        self.__post_init__()

    def __call__(self, stream: Tensor, context: Context, rows: Tensor | None = None) -> Tensor:
        """[tokens, hidden], which is overwritten -> the final states of `rows`, or of all tokens."""
        ops = self.ops
        update: Values | None = None  # the last branch's result, which the next norm adds to the stream
        tapped: dict[int, Tensor] = {}
        for index, layer in enumerate(self.layers):
            self._tap(tapped, index, stream, update)
            for branch in layer:
                if branch.norm and not self.post_norm:
                    inner = branch(_add_and_norm(branch.norm, stream, update, branch.reader), context)
                else:
                    inner = branch(stream := self._add(stream, update), context)
                if branch is self._last_mixer and rows is not None:  # from here on no token depends on another
                    if not len(rows):
                        return stream[:0]
                    inner = ops.take(ops.apply_scales(inner), rows)
                    stream, context = ops.take(stream, rows), context.take(ops, rows)
                update = branch.finish(inner, context)
                if branch.norm and self.post_norm:
                    stream, update = branch.norm(update, stream), None
                if branch.stream_scale != 1:
                    stream, update = ops.multiply(self._add(stream, update), branch.stream_scale), None
            if index < len(context.additions):
                stream, update = self._add(stream, update).index_add_(0, *context.additions[index]), None
            progress.tick()
        if self.final_norm is None:
            return self._add(stream, update)
        self._tap(tapped, len(self.layers), stream, update)
        final = ops.apply_scales(_add_and_norm(self.final_norm, stream, update, None))
        if not self.taps:
            return final
        assert rows is None
        return side_by_side(ops, [final, *(tapped[depth] for depth in self.taps)])

    def _tap(self, tapped: dict[int, Tensor], depth: int, stream: Tensor, update: Values | None) -> None:
        """It takes a copy, so that the model computes just as it would without a head."""
        if depth in self.taps:
            tapped[depth] = side_by_side(self.ops, [stream]) if update is None else self._add(stream, update)

    def _add(self, stream: Tensor, update: Values | None) -> Tensor:
        return stream if update is None else self.ops.add(stream, self.ops.apply_scales(update))

    def encode(
        self,
        embedded: Tensor,
        lengths: list[int],
        rows: Tensor | None = None,
        adapters: AdapterRoutes | None = None,
        by_position: Sequence[Tensor] = (),
    ) -> Tensor:
        """Run packed sequences that attend within themselves, on a scratch pool that every layer reuses."""
        starts = np.cumsum([0, *lengths])
        blocks = np.cumsum([0, *(-(-length // SCRATCH_BLOCK_SIZE) for length in lengths)])
        tables = np.minimum(blocks[:-1, None] + np.arange(np.diff(blocks).max()), blocks[-1] - 1)
        slots = np.arange(starts[-1]) + np.repeat(blocks[:-1] * SCRATCH_BLOCK_SIZE - starts[:-1], lengths)
        arrays = [upload(np.asarray(a, np.int32), self.ops.device) for a in (slots, starts, lengths, tables)]
        shape = self.layers[0][0]
        assert isinstance(shape, Attention)
        if self._scratch is None or self._scratch.shape[1] < blocks[-1]:
            self._scratch = self.ops.allocate_kv(
                1, int(blocks[-1]), shape.kv_heads, SCRATCH_BLOCK_SIZE, shape.head_size, self.ops.model_dtype
            )
        layout = Layout(arrays[1], arrays[2], arrays[3], max(lengths))
        layer_kv = [(self._scratch[0], arrays[0], layout)]
        return self(embedded, Context(self._scratch, layer_kv, by_position=by_position, adapters=adapters), rows)

    def write_cross(self, states: Tensor, slots: Tensor, kv: Tensor, adapters: AdapterRoutes | None = None) -> None:
        for layer in self.layers:
            for branch in layer:
                if isinstance(branch, CrossAttention):
                    branch.write(states, slots, kv, adapters)
            progress.tick()


def scale_tokens(ops: Ops, x: Tensor, scales: Tensor) -> Tensor:
    """Contiguous [tokens, ...] times [tokens, 1] float32."""
    return ops.weighted_sum(x.flatten(1)[:, None], scales).view(x.shape)


def side_by_side(ops: Ops, parts: Sequence[Tensor]) -> Tensor:
    """Each [tokens, any] -> a new [tokens, all their widths]."""
    return ops.concatenate([part[:, None] for part in parts]).flatten(1)


def _parts(branches: Iterable[Branch]) -> list[Branch]:
    return [part for branch in branches for part in branch.parts()]


def _add_and_norm(norm: Norm, stream: Tensor, update: Values | None, reader: Weight | None) -> Values:
    return norm.feed(reader, stream) if update is None else norm.feed(reader, update, stream)
