"""Small steps replayed from captures, which read their inputs from fixed buffers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.ops import Ops
from tercet.workers.step.batch import BatchInputs, ModelView, Shape
from tercet.workers.step.rows import StepRows
from tercet.workers.transfer import Array, upload_into

# The token counts of captures for steps with prompts or drafts. A larger step keeps a GPU busy while the host launches.
MIXED_SIZES = (8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512)
CPU_MIXED_SIZES = range(2, 25)  # a token of padding costs as much as a real one


def graph_shapes(ops: Ops, max_rows: int, max_tokens: int, *, drafts: bool = False) -> list[Shape]:
    """Those for decoding and then the mixed ones, each from the smallest up. A CPU needs mixed ones only for drafts."""
    shapes = [Shape(size, size, decoding=True) for size in ops.graph_sizes(max_rows)]
    on_cpu = ops.device.type == "cpu"
    if not shapes or (on_cpu and not drafts):
        return shapes
    mixed_sizes = CPU_MIXED_SIZES if on_cpu else MIXED_SIZES
    for size in sorted({min(size, max_tokens) for size in mixed_sizes}):
        shapes.append(Shape(size, min(size, max_rows + 1), decoding=False))  # one row is for the padding
    return shapes


class TableBuffer:
    """Block tables at a fixed address, with room for the longest. A step uploads only the part that it follows."""

    def __init__(self, size: tuple[int, ...], device: torch.device) -> None:
        self.tensor = torch.zeros(size, dtype=torch.int32, device=device)  # [rows, ..., blocks]
        self._written: Array = np.zeros(0, np.int32)

    def write(self, tables: Array) -> None:
        if not np.array_equal(tables, self._written):  # most steps of a few sequences take no new block
            upload_into(self.tensor[: len(tables), ..., : tables.shape[-1]], tables)
            self._written = tables


class Graph(NamedTuple):
    inputs: BatchInputs
    replay: Callable[[], Tensor]


class Graphs:
    def __init__(self, view: ModelView, ops: Ops, shapes: list[Shape]) -> None:
        self._view = view
        self._ops = ops
        self._shapes = shapes
        self.captured: dict[Shape, Graph] = {}

        most_rows = max(shape.rows for shape in shapes)
        groups = len(view.pools.plan.groups)
        self._tables = TableBuffer((most_rows, groups, view.table.block_tables.shape[1]), ops.device)
        self._cross_tables = None
        if view.model.spec.encoder:
            self._cross_tables = TableBuffer((most_rows, view.table.cross_tables.shape[1]), ops.device)

        if view.model.adapters is not None:  # a step without adapters then pays nothing for them
            shapes = [shape._replace(adapted=adapted) for shape in shapes for adapted in (True, False)]
        # Likewise, a step that shares no prefix launches nothing for one.
        shapes = shapes + [shape._replace(shared=True) for shape in shapes if view.planner.sharing_groups(shape.rows)]
        if ops.device.type == "cpu":
            # The others wait until they are needed. This one refuses a model that cannot be captured at start-up.
            self._capture(shapes[0])
        else:
            for shape in sorted(shapes, reverse=True):  # the smaller ones reuse the memory of the largest
                self._capture(shape)

    def shape_for(self, rows: StepRows) -> Shape | None:
        """That of the smallest graph that holds the step."""
        for shape in self._shapes:
            if shape.tokens >= rows.num_tokens and (rows.decoding or not shape.decoding):
                if self._view.is_adapted(rows):
                    return shape._replace(adapted=True)
                return shape
        return None

    def forward(self, rows: StepRows, shape: Shape) -> Tensor:
        """The states of all the step's tokens. They hold until the next replay of any graph."""
        tables = self._view.block_tables(rows)
        self._tables.write(tables)
        cross_tables = None
        if self._cross_tables is not None:
            cross_tables = self._view.cross_tables(rows)
            self._cross_tables.write(cross_tables)
        prefixes = self._view.shared_prefixes(rows, tables, cross_tables)
        if prefixes is not None:
            shape = shape._replace(shared=True)

        if shape not in self.captured:
            self._capture(shape)
        inputs, replay = self.captured[shape]
        inputs.write(rows, tables, prefixes)
        with self._ops.real_tokens(rows.num_tokens):
            states = replay()
        inputs.keep_routed_experts()
        return states[: rows.num_tokens]

    def example_states(self) -> Tensor:
        """The states of some padding, which show their width and their type."""
        inputs, replay = self.captured[min(self.captured)]
        inputs.write_padding()
        return replay()

    def _capture(self, shape: Shape) -> None:
        cross_tables = None
        if self._cross_tables is not None:
            cross_tables = self._cross_tables.tensor[: shape.rows]
        max_query_length = 1 if shape.decoding else shape.tokens
        tables = self._tables.tensor[: shape.rows]
        inputs = BatchInputs(self._view, shape, max_query_length, tables, cross_tables, long_prompts={})
        inputs.write_padding()  # a GPU runs the model before it captures it
        forward = partial(self._view.model.forward, inputs.batch, self._view.pools.kv)
        with self._ops.real_tokens(0):
            self.captured[shape] = Graph(inputs, self._ops.capture(forward))
