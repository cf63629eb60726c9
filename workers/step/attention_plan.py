"""Attention is planned once for a step, on the host and outside any graph. All layers of a group follow the plan.

What rows share is found from their block tables, so the core says nothing about it. A step that shares nothing replays
a graph without the launches for it. The C kernels take no plan: they compare tables as they go, span by span.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from tercet.ops import Ops
from tercet.ops.interface import (
    HEIR_FIELDS,
    MEMBER_FIELDS,
    TASK_FIELDS,
    Heads,
    LongPrompts,
    PromptChunk,
    SharedPrefixes,
)
from tercet.ops.prefixes import PlanKeeper, PrefixFinder, PrefixPlan, Rows
from tercet.workers.models.base import KVSpec, ModelSpec
from tercet.workers.step.pools import PoolPlan
from tercet.workers.step.rows import StepRows
from tercet.workers.transfer import Array, Staging, upload

CROSS = -1  # stands for a group, for the blocks of cross-attention
PrefixPlans = dict[int, PrefixPlan]  # by group


class TableReader(NamedTuple):
    """The layers that follow one block table."""

    plans: PlanKeeper
    window: int  # or 0


def prepare_long_prompts(ops: Ops, spec: ModelSpec, block_size: int, max_queries: int) -> None:
    """Once for each model, before it runs. A step has up to `max_queries` tokens."""
    for layer in filter(_has_dense_prompts, spec.layer_kv):
        ops.prepare_long_prompts(_heads(layer), block_size, max_queries, spec.max_model_len)


def _heads(layer: KVSpec) -> Heads:
    return Heads(layer.query_heads or layer.heads, layer.heads, layer.head_size)


def _has_dense_prompts(layer: KVSpec) -> bool:
    """It has neither a window nor a latent, and is not sparse."""
    return not layer.window and layer.parts == 2 and not layer.is_sparse


class AttentionPlanner:
    def __init__(self, ops: Ops, plan: PoolPlan, block_size: int, *, has_cross: bool) -> None:
        self._always_shares = False
        self._ops = ops
        self._readers: dict[int, TableReader] = {}
        self._prompt_heads: dict[int, Heads] = {}  # of the groups whose long prompts may take another kernel
        for layer, place in zip(plan.layers, plan.places, strict=True):
            if layer.is_sparse:
                continue
            heads = _heads(layer)
            if finder := ops.prefix_finder(heads, block_size):
                self._readers[place.group] = TableReader(PlanKeeper(finder), layer.window or 0)
                if has_cross:
                    self._readers[CROSS] = TableReader(PlanKeeper(finder), window=0)
            if _has_dense_prompts(layer):
                self._prompt_heads[place.group] = heads

    @contextmanager
    def as_if_shared(self) -> Iterator[None]:
        """For start-up: steps launch the kernels of a step that shares, though they have nothing to share."""
        self._always_shares = True
        try:
            yield
        finally:
            self._always_shares = False

    def sharing_groups(self, rows: int) -> dict[int, PrefixFinder]:
        """Those that can have a plan in a step of up to so many rows."""
        readers = self._readers.items()
        return {group: plans.finder for group, (plans, window) in readers if plans.finder.can_share(rows, window)}

    def shared_prefixes(self, rows: StepRows, tables: Array, cross: tuple[Array, Array] | None) -> PrefixPlans | None:
        """None if the step's layouts are to have no `shared`.

        `tables` is [rows, groups, blocks], and `cross` has the tables and the lengths of cross-attention.
        """
        plans = {}
        for group, (keeper, window) in self._readers.items():
            if group != CROSS:
                plan = keeper.find(Rows(tables[:, group], rows.query_starts, rows.ends, causal=True, window=window))
            else:
                assert cross is not None
                plan = keeper.find(Rows(cross[0], rows.query_starts, cross[1], causal=False, window=0))
            if plan is not None:
                plans[group] = plan
        if plans or (self._always_shares and self.sharing_groups(len(rows))):
            return plans
        return None

    def long_prompts(self, rows: StepRows) -> dict[int, LongPrompts]:
        """By group. They are launched by their lengths, so this is not for a step that is replayed."""
        by_heads = {heads: self._long_prompts(rows, heads) for heads in set(self._prompt_heads.values())}
        return {group: found for group, heads in self._prompt_heads.items() if (found := by_heads[heads])}

    def _long_prompts(self, rows: StepRows, heads: Heads) -> LongPrompts | None:
        chunks = []
        for row in np.flatnonzero(rows.counts > 1).tolist():
            prompt = PromptChunk(row, int(rows.query_starts[row]), int(rows.starts[row]), int(rows.counts[row]))
            chunks += self._ops.long_prompt_chunks(prompt, heads)
        if not chunks:
            return None
        query_ends = rows.query_starts[1:].copy()
        for chunk in chunks:
            query_ends[chunk.sequence] -= chunk.count
        return LongPrompts(chunks, upload(query_ends, self._ops.device))


class PrefixBuffers:
    """The `SharedPrefixes` of each group, at fixed addresses and with room for any plan of a step's size."""

    def __init__(self, finders: dict[int, PrefixFinder], rows: int, tokens: int, device: torch.device) -> None:
        rooms = {group: finder.room(rows, tokens) for group, finder in finders.items()}
        fields: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        for group, room in rooms.items():
            fields[f"tasks {group}"] = (room.tasks, TASK_FIELDS), torch.int32
            fields[f"members {group}"] = (tokens, MEMBER_FIELDS), torch.int32
            fields[f"heirs {group}"] = (rows, HEIR_FIELDS), torch.int32
        self._staging = Staging(fields, device)

        self.by_group: dict[int, SharedPrefixes] = {}
        for group, room in rooms.items():
            tasks, members, heirs = (self._staging.tensors[f"{name} {group}"] for name in PrefixPlan._fields)
            self.by_group[group] = SharedPrefixes(tasks, members, heirs, room.parts)

    def write(self, plans: PrefixPlans) -> None:
        """A group without a plan shares nothing."""
        self._staging.clear()
        for group, plan in plans.items():
            for name, array in plan._asdict().items():
                self._staging.arrays[f"{name} {group}"][: len(array)] = array
        self._staging.send()
