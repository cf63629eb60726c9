"""The parts of a transformer, over `ops`. Each holds this worker's share of its weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from tercet.ops import Activation, Layout, Ops, StateLayout, Values, Weight
from tercet.workers.layers.linear import AdapterRoutes, Linear
from tercet.workers.parallel import Parallel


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
        if len(self.parts()) > 1:  # the others, such as an indexer, read the input too
            return None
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


def scale_tokens(ops: Ops, x: Tensor, scales: Tensor) -> Tensor:
    """Contiguous [tokens, ...] times [tokens, 1] float32."""
    return ops.weighted_sum(x.flatten(1)[:, None], scales).view(x.shape)


def side_by_side(ops: Ops, parts: Sequence[Tensor]) -> Tensor:
    """Each [tokens, any] -> a new [tokens, all their widths]."""
    return ops.concatenate([part[:, None] for part in parts]).flatten(1)
