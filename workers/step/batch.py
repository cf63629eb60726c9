"""From a step's rows to the tensors that a model reads."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.steps import NULL_BLOCK
from tercet.ops import Layout
from tercet.ops.interface import LongPrompts
from tercet.workers.models.base import Batch, LayerKV, Model
from tercet.workers.shifts import Shifts
from tercet.workers.step.attention_plan import CROSS, AttentionPlanner, PrefixBuffers, PrefixPlans
from tercet.workers.step.pools import Pools
from tercet.workers.step.routed_experts import RoutedExpertsPool
from tercet.workers.step.rows import StepRows
from tercet.workers.step.sequence_table import SequenceTable
from tercet.workers.transfer import ALIGNMENT_BYTES, Array, Staging


class Shape(NamedTuple):
    """The size of a step's inputs."""

    tokens: int
    rows: int
    decoding: bool  # each row has one token
    adapted: bool = False  # some token has an adapter
    shared: bool = False  # some rows read a common prefix together


class ModelView(NamedTuple):
    """The table of sequences, as one model reads it."""

    model: Model
    table: SequenceTable
    pools: Pools
    planner: AttentionPlanner
    # The core hands out no blocks for a draft model. Its pools have a block of all its layers for each block of this
    # group of the large model.
    borrowed_group: int | None = None
    routed_experts: RoutedExpertsPool | None = None  # where its tokens' choices go

    def is_adapted(self, rows: StepRows) -> bool:
        return self.model.adapters is not None and bool(self.table.adapter_indexes[rows.seq_ids].any())

    def block_tables(self, rows: StepRows) -> Array:
        """[rows, groups, blocks], as the layers follow them."""
        plan = self.pools.plan
        block_size = self.table.block_size
        width = math.ceil((rows.ends + self.table.slack(rows.seq_ids)).max() / block_size)
        tables = self.table.block_tables[rows.seq_ids, :width].transpose(0, 2, 1)
        groups = len(plan.groups)
        if self.borrowed_group is not None:
            last_ids = tables[:, self.borrowed_group, None] * groups
            tables = np.maximum(last_ids - np.arange(groups, dtype=np.int32)[:, None], NULL_BLOCK)
        if groups > 1 or plan.groups[0].window:
            tables = tables * plan.id_scales[:, None]
            first_visible = np.where(plan.windows, (rows.starts[:, None] + 1 - plan.windows) // block_size, 0)
            tables[np.arange(width) < first_visible[..., None]] = NULL_BLOCK  # these may be another's by now
        return tables

    def cross_tables(self, rows: StepRows) -> Array:
        """[rows, blocks] of the encoder's keys and values."""
        width = math.ceil(self.table.cross_lengths[rows.seq_ids].max() / self.table.block_size)
        return self.table.cross_tables[rows.seq_ids, :width]

    def shared_prefixes(self, rows: StepRows, tables: Array, cross_tables: Array | None) -> PrefixPlans | None:
        cross = None
        if cross_tables is not None:
            cross = cross_tables, self.table.cross_lengths[rows.seq_ids]
        plans = self.planner.shared_prefixes(rows, tables, cross)
        if plans and self.table.is_shifted:  # the host cannot tell where a window begins
            windows = self.pools.plan.windows
            return {group: plan for group, plan in plans.items() if group == CROSS or not windows[group]} or None
        return plans

    def gather_tokens(self, addresses: Tensor, out: Tensor) -> None:
        torch.index_select(self.table.flat_history, 0, addresses, out=out)
        if self.borrowed_group is not None:  # the large model may have more ids
            out.clamp_(max=self.model.spec.vocab_size - 1)


class BatchInputs:
    """A `Batch` of one shape, whose tensors `write` fills in place.

    What a step leaves unused is padding. Such rows have no keys to attend to, and such tokens write to the null block.
    """

    def __init__(
        self,
        view: ModelView,
        shape: Shape,
        max_query_length: int,
        tables: Tensor,
        cross_tables: Tensor | None,
        long_prompts: dict[int, LongPrompts],
    ) -> None:
        """`tables` and `cross_tables` are as `view` gives them, and the caller keeps them up to date."""
        self._view = view
        self._shape = shape
        self._staging = Staging(self._fields(), view.table.device)
        tensors = self._staging.tensors

        self._prefixes = None
        if shape.shared:
            finders = view.planner.sharing_groups(shape.rows)
            self._prefixes = PrefixBuffers(finders, shape.rows, shape.tokens, view.table.device)

        def layout(group: int, lengths: Tensor, table: Tensor) -> Layout:
            shared = None if self._prefixes is None else self._prefixes.by_group.get(group)
            starts = tensors["query_starts"]
            return Layout(starts, lengths, table, max_query_length, shared=shared, long_prompts=long_prompts.get(group))

        layouts = [layout(group, tensors["kv_lengths"], table) for group, table in enumerate(tables.unbind(1))]
        slots = tensors["slots"][:, : shape.tokens].unbind()
        cross = None
        if cross_tables is not None:
            cross = layout(CROSS, tensors["cross_lengths"], cross_tables)
        ngram_rows = None
        if ngram_hash := view.model.spec.ngram_hash:
            ngram_rows = torch.empty(len(ngram_hash.sizes), shape.tokens, dtype=torch.int32, device=view.table.device)
        self.batch = Batch(
            token_ids=torch.empty(shape.tokens, dtype=torch.int32, device=view.table.device),
            positions=tensors["positions"],
            layout=layouts[0],
            cross=cross,
            layer_kv=[LayerKV(cache, slots[group], layouts[group]) for cache, group in view.pools.layers],
            states=view.pools.states,
            state_rows=tensors.get("state_rows"),
            accepted=tensors.get("accepted"),
            drafts=tensors.get("drafts"),
            adapter_indexes=tensors.get("adapter_indexes"),
            ngram_rows=ngram_rows,
            rotary_positions=tensors.get("rotary_positions"),
            routed_experts=None if view.routed_experts is None else [],
        )

    def write(self, rows: StepRows, tables: Array, prefixes: PrefixPlans | None) -> None:
        """`tables` and `prefixes` are the view's `block_tables` and `shared_prefixes` for these rows."""
        table = self._view.table
        arrays = self._staging.arrays
        real_rows = slice(len(rows))
        real_tokens = slice(rows.num_tokens)
        self._pad(len(rows))

        arrays["query_starts"][: len(rows) + 1] = rows.query_starts
        arrays["kv_lengths"][real_rows] = rows.ends
        arrays["positions"][real_tokens] = rows.positions
        arrays["addresses"][real_tokens] = table.addresses(rows.token_seq_ids, rows.positions)
        arrays["slots"][:, real_tokens] = self._slots(tables, rows.token_rows, rows.positions)
        if "cross_lengths" in arrays:
            arrays["cross_lengths"][real_rows] = table.cross_lengths[rows.seq_ids]
        if "state_rows" in arrays:
            arrays["state_rows"][real_rows] = rows.state_rows
        if "drafts" in arrays:
            arrays["accepted"][real_rows], arrays["drafts"][real_rows] = self._view.pools.state_positions.advance(rows)
        if "adapter_indexes" in arrays:
            arrays["adapter_indexes"][real_tokens] = table.adapter_indexes[rows.token_seq_ids]
        if "rotary_positions" in arrays:
            arrays["rotary_positions"][real_tokens] = table.rotary_positions(rows)
        self._send(prefixes)
        if shifts := table.shifts(rows.token_seq_ids):
            self._shift(rows, tables, shifts)
        self._gather_tokens()

    def keep_routed_experts(self) -> None:
        """Right after the model has run on the batch."""
        if (pool := self._view.routed_experts) is not None:
            assert self.batch.routed_experts is not None
            pool.write(self._staging.tensors["slots"][pool.group, : self._shape.tokens], self.batch.routed_experts)

    def write_padding(self) -> None:
        self._pad(0)
        self._send(None)
        self._gather_tokens()

    def _slots(self, tables: Array, token_rows: Array, positions: Array) -> Array:
        """[groups, ...], for positions of any shape."""
        block_size = self._view.table.block_size
        entries, within = np.divmod(positions, block_size)
        blocks = tables.transpose(1, 0, 2)[:, token_rows, entries]
        return np.asarray(blocks * block_size + within)

    def _shift(self, rows: StepRows, tables: Array, shifts: Shifts) -> None:
        """Move the inputs on by the drafts that the step before accepted. `shifts` are those of the tokens."""
        tensors = self._staging.tensors
        row_shifts = self._view.table.shifts(rows.seq_ids)
        assert row_shifts is not None
        for name in tensors.keys() & {"addresses", "positions", "rotary_positions"}:
            tensors[name][: rows.num_tokens].add_(shifts.counts)
        for name in tensors.keys() & {"kv_lengths", "accepted"}:
            tensors[name][: len(rows)].add_(row_shifts.counts)
        slots = self._slots(tables, rows.token_rows[:, None], shifts.choices(rows.positions))
        tensors["slots"][:, : rows.num_tokens].copy_(shifts.pick(slots))
        if self._prefixes is not None:
            for shared in self._prefixes.by_group.values():
                tokens, positions, _ = shared.members.unbind(1)
                positions.add_(shifts.counts.index_select(0, tokens))

    def _pad(self, real_rows: int) -> None:
        self._staging.clear()
        query_starts = self._staging.arrays["query_starts"]
        if self._shape.decoding:
            query_starts[:] = np.arange(len(query_starts))
        else:  # the first row of padding takes all the tokens that are left
            query_starts[real_rows + 1 :] = self._shape.tokens

    def _send(self, prefixes: PrefixPlans | None) -> None:
        if self._prefixes is not None:
            self._prefixes.write(prefixes or {})
        self._staging.send()

    def _gather_tokens(self) -> None:
        batch, addresses = self.batch, self._staging.tensors["addresses"]
        self._view.gather_tokens(addresses, batch.token_ids)
        if ngram_hash := self._view.model.spec.ngram_hash:
            assert batch.ngram_rows is not None
            ngram_hash.write(batch.ngram_rows, self._view.table.flat_history, addresses, batch.positions)

    def _fields(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        spec = self._view.model.spec
        plan = self._view.pools.plan
        tokens, rows = self._shape.tokens, self._shape.rows
        aligned_tokens = tokens + -tokens % (ALIGNMENT_BYTES // torch.int32.itemsize)
        fields: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
            "addresses": ((tokens,), torch.int64),  # in the history
            "positions": ((tokens,), torch.int32),
            "slots": ((len(plan.groups), aligned_tokens), torch.int32),
            "query_starts": ((rows + 1,), torch.int32),
            "kv_lengths": ((rows,), torch.int32),
        }
        if spec.encoder:
            fields["cross_lengths"] = (rows,), torch.int32
        if plan.is_recurrent:
            fields["state_rows"] = (rows,), torch.int32
        if plan.max_drafts:
            fields["accepted"] = fields["drafts"] = (rows,), torch.int32
        if self._shape.adapted:
            fields["adapter_indexes"] = (tokens,), torch.int32
        if spec.has_mrope:
            fields["rotary_positions"] = (tokens,), torch.int32
        return fields
