"""The one forward pass: from rows to the final states that are wanted. A draft model has a runner of its own."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tercet.core.protocol.steps import Splice, Step
from tercet.ops import Ops
from tercet.workers.models.base import Model
from tercet.workers.models.bert import Bert
from tercet.workers.step.attention_plan import AttentionPlanner
from tercet.workers.step.batch import BatchInputs, ModelView, Shape
from tercet.workers.step.encoders import Encoders
from tercet.workers.step.graphs import Graphs
from tercet.workers.step.pools import Pools
from tercet.workers.step.routed_experts import RoutedExpertsPool
from tercet.workers.step.rows import StepRows
from tercet.workers.step.sequence_table import SequenceTable
from tercet.workers.transfer import Array, upload


class ModelRunner:
    """A model with its caches and its graphs."""

    def __init__(
        self,
        model: Model,
        ops: Ops,
        table: SequenceTable,
        pools: Pools,
        shapes: list[Shape],
        borrowed_group: int | None = None,
        routed_experts: RoutedExpertsPool | None = None,
    ) -> None:
        """`shapes` are those of the graphs, and the last two are as in `ModelView`."""
        self.model = model
        self.pools = pools
        self.encoders = Encoders(model, table)
        self.planner = AttentionPlanner(ops, pools.plan, table.block_size, has_cross=bool(model.spec.encoder))
        self.graphs: Graphs | None = None
        self._ops = ops
        self._view = ModelView(model, table, pools, self.planner, borrowed_group, routed_experts)
        self._shapes = shapes
        self.capture()

    def capture(self) -> None:
        """Make the graphs anew. They hold the addresses of the weights, so this must follow when any have moved."""
        self.graphs = None  # first, for their memory
        if self._shapes and self.model.capturable:
            self.graphs = Graphs(self._view, self._ops, self._shapes)

    def prepare(self, step: Step) -> None:
        """Fill the caches with what the step's rows will read besides their own KV."""
        self.pools.make_resident(step)
        self.pools.copy(step)
        self.encoders.run(step, self.pools.kv)

    def run(self, rows: StepRows, wanted: Array, splices: Sequence[Splice] = ()) -> Tensor:
        """Write the rows' KV, and return the [wanted, hidden] states of the tokens at these indexes in the batch.

        They hold until the next replay of any graph. Only the last stage of a pipeline has any.
        """
        output_rows = self._output_rows(rows, wanted)
        if isinstance(self.model, Bert):
            return self._encode(self.model, rows, output_rows)

        if self.graphs is not None and not splices and (shape := self.graphs.shape_for(rows)):
            states = self.graphs.forward(rows, shape)
        else:
            inputs = self._inputs(rows)
            if splices:
                self.encoders.splice(splices, rows, inputs.batch)
            if self._view.routed_experts is None:  # else the last layer must route the unwanted tokens too
                inputs.batch.output_rows = output_rows
                return self.model.forward(inputs.batch, self.pools.kv)
            states = self.model.forward(inputs.batch, self.pools.kv)
            inputs.keep_routed_experts()
        if output_rows is None:
            return states
        return self._ops.take(states, output_rows)

    def _output_rows(self, rows: StepRows, wanted: Array) -> Tensor | None:
        """As in `Batch`."""
        if len(wanted) == rows.num_tokens and (wanted == np.arange(len(wanted))).all():
            return None
        if not len(wanted):  # not every operation takes an empty tensor
            wanted = np.zeros(1)
        return upload(wanted.astype(np.int32), self._ops.device)

    def _inputs(self, rows: StepRows) -> BatchInputs:
        view = self._view
        device = self._ops.device
        tables = view.block_tables(rows)
        cross_tables = uploaded_cross_tables = None
        if self.model.spec.encoder:
            cross_tables = view.cross_tables(rows)
            uploaded_cross_tables = upload(cross_tables, device)
        prefixes = view.shared_prefixes(rows, tables, cross_tables)
        long_prompts = self.planner.long_prompts(rows)

        shape = Shape(rows.num_tokens, len(rows), rows.decoding, view.is_adapted(rows), shared=prefixes is not None)
        longest = int(rows.counts.max())
        inputs = BatchInputs(view, shape, longest, upload(tables, device), uploaded_cross_tables, long_prompts)
        inputs.write(rows, tables, prefixes)
        return inputs

    def _encode(self, model: Bert, rows: StepRows, output_rows: Tensor | None) -> Tensor:
        """Such a model keeps no KV, so each row is a whole prompt."""
        sequences = [self._view.table.sequences[seq_id] for seq_id in rows.seq_ids.tolist()]
        prompts = [sequence.token_ids for sequence in sequences]
        pair_starts = [sequence.pooling.pair_start if sequence.pooling else None for sequence in sequences]
        return model.encode(prompts, pair_starts, output_rows)
