"""Small steps replayed from captures, which read their inputs from fixed buffers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tercet.ops import Ops
from tercet.workers.models.base import Model
from tercet.workers.step.batch import Inputs, Shape, StepRows, aligned
from tercet.workers.step.pools import Pools
from tercet.workers.step.sequence_table import SequenceTable

# The token counts of captures for steps with prompts or drafts. A larger step keeps a GPU busy while the host launches.
MIXED_SIZES = (8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512)
CPU_MIXED_SIZES = range(2, 25)  # a token of padding costs as much as a real one


def graph_shapes(ops: Ops, max_rows: int, max_tokens: int, *, drafts: bool = False) -> list[Shape]:
    """Those for decoding and then the mixed ones, each from the smallest up. A CPU needs mixed ones only for drafts."""
    shapes = [Shape(size, size, decoding=True) for size in ops.graph_sizes(max_rows)]
    on_cpu = ops.device.type == "cpu"
    if shapes and (drafts or not on_cpu):
        sizes = sorted({min(size, max_tokens) for size in (CPU_MIXED_SIZES if on_cpu else MIXED_SIZES)})
        shapes += [Shape(size, min(size, max_rows + 1), decoding=False) for size in sizes]  # a row is for the padding
    return shapes


class Graphs:
    def __init__(self, model: Model, ops: Ops, pools: Pools, table: SequenceTable, shapes: list[Shape]) -> None:
        self._model, self._ops, self._pools, self._table, self._shapes = model, ops, pools, table, shapes
        self._captures: dict[Shape, tuple[Inputs, Callable[[], Tensor]]] = {}
        most, blocks, groups = max(s.tokens for s in shapes), table.block_tables.shape[1], len(pools.plan.groups)

        def zeros(*size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.int32, device=ops.device)

        self._buffers = Inputs(  # as they stand, every row is padding
            token_ids=zeros(most),
            positions=zeros(most),
            rotary_positions=zeros(most if table.has_mrope else 0),
            query_starts=torch.arange(most + 1, dtype=torch.int32, device=ops.device),
            kv_lengths=zeros(most),
            tables=zeros(most, groups, blocks),
            cross_lengths=zeros(most),
            cross_tables=zeros(most, table.cross_tables.shape[1]),
            state_rows=zeros(most if pools.plan.is_recurrent else 0),
            adapter_slots=zeros(most),
            kv_slots=zeros(groups, aligned(most)),
        )
        if model.adapters is not None:  # a step without adapters then pays nothing for them
            shapes = [shape._replace(adapted=adapted) for shape in shapes for adapted in (True, False)]
        # A GPU's capture runs the model, so all must be made while every row is padding. On a CPU they wait until
        # needed, but for one, so that a model that cannot be captured is refused at start-up.
        for shape in shapes[:1] if ops.device.type == "cpu" else sorted(shapes, reverse=True):
            self._capture(shape)  # the smaller ones reuse the memory of the largest

    def shape_for(self, rows: StepRows) -> Shape | None:
        """The smallest capture that holds the step."""
        tokens = len(rows.owners)
        shape = next((s for s in self._shapes if s.tokens >= tokens and (rows.decoding or not s.decoding)), None)
        return shape and shape._replace(adapted=self._table.has_adapters(rows.seq_ids))

    def forward(self, rows: StepRows, shape: Shape) -> Tensor:
        """The states of all the step's tokens."""
        buffers, replay = self._captures.get(shape) or self._capture(shape)
        for buffer, new in zip(buffers, rows.inputs(self._table, shape), strict=True):
            if new.numel():
                (buffer if new.ndim == 1 else buffer[..., : new.shape[-1]]).copy_(new)
        return replay()[: len(rows.owners)]

    def _capture(self, shape: Shape) -> tuple[Inputs, Callable[[], Tensor]]:
        lengths = [*shape.lengths, None]
        buffers = Inputs(*(buffer[:length] for buffer, length in zip(self._buffers, lengths, strict=True)))
        batch = buffers.batch(1 if shape.decoding else shape.tokens, self._pools)
        self._captures[shape] = buffers, self._ops.capture(partial(self._model.forward, batch, self._pools.kv))
        return self._captures[shape]
