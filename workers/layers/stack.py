"""A stack of layers: the residual stream, and the branches that add to it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from tercet.ops import Layout, Ops, Values, Weight
from tercet.workers import progress
from tercet.workers.layers.attention import Attention, CrossAttention
from tercet.workers.layers.linear import AdapterRoutes
from tercet.workers.layers.modules import Branch, Context, Norm, Recurrent, side_by_side
from tercet.workers.transfer import upload

SCRATCH_BLOCK_SIZE = 64  # of the pool that holds one encoder layer's keys and values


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
                    stream = self._add(stream, update)
                    inner = branch(stream, context)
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

        def on_device(values: ArrayLike) -> Tensor:
            return upload(np.asarray(values, np.int32), self.ops.device)

        shape = self.layers[0][0]
        assert isinstance(shape, Attention)
        if self._scratch is None or self._scratch.shape[1] < blocks[-1]:
            self._scratch = self.ops.allocate_kv(
                1, int(blocks[-1]), shape.kv_heads, SCRATCH_BLOCK_SIZE, shape.head_size, self.ops.model_dtype
            )
        layout = Layout(on_device(starts), on_device(lengths), on_device(tables), max(lengths))
        layer_kv = [(self._scratch[0], on_device(slots), layout)]
        return self(embedded, Context(self._scratch, layer_kv, by_position=by_position, adapters=adapters), rows)

    def write_cross(self, states: Tensor, slots: Tensor, kv: Tensor, adapters: AdapterRoutes | None = None) -> None:
        for layer in self.layers:
            for branch in layer:
                if isinstance(branch, CrossAttention):
                    branch.write(states, slots, kv, adapters)
            progress.tick()


def _parts(branches: Iterable[Branch]) -> list[Branch]:
    return [part for branch in branches for part in branch.parts()]


def _add_and_norm(norm: Norm, stream: Tensor, update: Values | None, reader: Weight | None) -> Values:
    return norm.feed(reader, stream) if update is None else norm.feed(reader, update, stream)
