"""Drafts: guesses at a sequence's next tokens, which the model then checks in one pass."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.steps import Step
from tercet.ops import Ops
from tercet.workers.models.base import Model
from tercet.workers.parallel import Parallel
from tercet.workers.sampling import Sampler
from tercet.workers.step.batch import Shape, StepRows
from tercet.workers.step.graphs import Graphs
from tercet.workers.step.pools import PoolPlan, Pools
from tercet.workers.step.sequence_table import SequenceTable


class Proposal(NamedTuple):
    lengths: list[int]  # of each sequence's draft
    passes: list[tuple[int, int]]  # as in `StepResult.draft_passes`


class Proposer(ABC):
    """The workers that share a model each have one, and all come to the same drafts."""

    table: SequenceTable
    token_values = 0  # of its KV, for each token that the pool can hold
    weight_bytes = 0

    def allocate(self, table: SequenceTable, num_blocks: int, shapes: list[Shape]) -> int:
        """Returns the bytes of its KV."""
        self.table = table
        return 0

    @abstractmethod
    def propose(self, seq_ids: list[int], limits: list[int], sampler: Sampler | None) -> Proposal:
        """Write drafts to the table's history, behind the tokens that the host knows."""

    @abstractmethod
    def observe(self, step: Step, rows: StepRows) -> None:
        """Hear what the model computes, in every step."""


class NgramProposer(Proposer):
    """Guesses what followed the longest run of a sequence's last tokens that it has had before."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._texts: dict[int, str] = {}  # by seq_id, a character for each token, as strings are quick to search

    def propose(self, seq_ids: list[int], limits: list[int], sampler: Sampler | None) -> Proposal:
        drafts = list(map(self._guess, seq_ids, limits))
        self.table.write(
            [
                (seq_id, position, token)
                for seq_id, draft in zip(seq_ids, drafts, strict=True)
                for position, token in enumerate(draft, len(self._texts[seq_id]))
            ]
        )
        return Proposal(list(map(len, drafts)), [])

    def observe(self, step: Step, rows: StepRows) -> None:
        for join in step.joins:
            self._texts.pop(join.seq_id, None)

    def _guess(self, seq_id: int, limit: int) -> list[int]:
        tokens, text = self.table.sequences[seq_id].token_ids, self._texts.get(seq_id, "")
        text = self._texts[seq_id] = text + "".join(map(chr, tokens[len(text) :]))
        matched, end = self._shortest - 1, len(text) - 1
        while matched < self._longest and (start := text.rfind(text[-matched - 1 :], 0, end)) >= 0:
            matched, end = matched + 1, start + matched + 1
        if matched < self._shortest:
            return []
        if matched < self._longest:  # the longer the copying has gone on, the further it is likely to go
            limit = min(limit, 2 * (matched - self._shortest + 1))
        return [tokens[end + offset % (len(tokens) - end)] for offset in range(limit)]


class ModelProposer(Proposer):
    """A small model draws the drafts, with the noise that the large one will draw with.

    Its KV lies in a pool of its own, under the ids of the large model's blocks. It is computed only when a draft is
    asked for, so it may lag behind, and the prefix cache holds for it the blocks that it has caught up with.
    """

    def __init__(self, model: Model, ops: Ops, parallel: Parallel, target: PoolPlan, vocab_size: int, budget: int):
        """`vocab_size` is the large model's, and `budget` is the most tokens of a pass."""
        self.model, self._ops, self._parallel, self._vocab_size, self._budget = model, ops, parallel, vocab_size, budget
        self._plan, self._ids_per_block = PoolPlan(model.spec, model.spec), len(target.groups)
        self._group = target.windows.tolist().index(0)
        self.token_values = self._plan.token_values * self._ids_per_block
        self.weight_bytes = model.weight_bytes

    def allocate(self, table: SequenceTable, num_blocks: int, shapes: list[Shape]) -> int:
        self.table = table.for_draft_model(self._plan, self._group, self.model.spec.vocab_size)
        self._graphs, ids = None, num_blocks * self._ids_per_block
        self._pools = Pools(self._plan, self._ops, ids, table.block_size, 0)
        if shapes and self.model.capturable:
            self._graphs = Graphs(self.model, self._ops, self._pools, self.table, shapes)
        self._blocks = table.block_tables[:, :, self._group]
        self._is_filled = np.zeros(1 + ids, np.bool_)  # by block: it holds the KV of the tokens that are there now
        self._computed = np.zeros(len(table.history), np.int32)  # by seq_id
        return self._pools.nbytes

    def observe(self, step: Step, rows: StepRows) -> None:
        for join in step.joins:
            self._computed[join.seq_id] = 0
        settled = np.where(rows.samples > 1, rows.ends, rows.starts)  # the next step tells where a draft went wrong
        self._computed[rows.seq_ids] = np.minimum(self._computed[rows.seq_ids], settled)
        self._is_filled[self._blocks[rows.seq_ids[rows.owners], rows.positions // self.table.block_size]] = False

    def propose(self, seq_ids: list[int], limits: list[int], sampler: Sampler | None) -> Proposal:
        known = {seq_id: len(self.table.sequences[seq_id].token_ids) for seq_id in seq_ids}
        room = {
            s: min(limit, self.model.spec.max_model_len - known[s]) for s, limit in zip(seq_ids, limits, strict=True)
        }
        step = self._catching_up({seq_id: length for seq_id, length in known.items() if room[seq_id] > 0})
        lengths, passes = dict.fromkeys(seq_ids, 0), []
        while step.seq_ids:
            passes.append(self.run(StepRows(step), sampler))
            drafting = [seq_id for seq_id, samples in zip(step.seq_ids, step.samples, strict=True) if samples]
            for seq_id in drafting:
                lengths[seq_id] += 1
            going_on = [seq_id for seq_id in drafting if lengths[seq_id] < room[seq_id]]
            ones = [1] * len(going_on)
            step = Step(seq_ids=going_on, starts=self._computed[going_on].tolist(), counts=ones, samples=ones)
        return Proposal(list(lengths.values()), passes)

    def _catching_up(self, known: dict[int, int]) -> Step:
        """One pass towards the sequences' last tokens. Those that it does not reach get no draft in this step."""
        size, budget, step = self.table.block_size, self._budget, Step()
        for seq_id, length in sorted(known.items(), key=lambda item: item[1] - self._computed[item[0]]):
            start = min(int(self._computed[seq_id]), length - 1)
            # A block may also be filled by an earlier row of this pass, as each layer writes KV before it attends.
            while start // size < (length - 1) // size and self._is_filled[self._blocks[seq_id, start // size]]:
                start += size - start % size
            if count := min(length - start, budget):
                budget -= count
                step.seq_ids.append(seq_id)
                step.starts.append(start)
                step.counts.append(count)
                step.samples.append(int(start + count == length))
                self._is_filled[self._blocks[seq_id, : (start + count) // size]] = True
        return step

    def run(self, rows: StepRows, sampler: Sampler | None) -> tuple[int, int]:
        """Returns the pass's tokens, and the keys that they attend to."""
        device, history = self._ops.device, self.table.history
        wanted = rows.output_rows(device)
        if self._graphs is not None and (shape := self._graphs.shape_for(rows)):
            states = self._graphs.forward(rows, shape)
            states = states if wanted is None else self._ops.take(states, wanted)
        else:
            batch = rows.inputs(self.table).batch(int(rows.counts.max()), self._pools)
            batch.output_rows = wanted
            states = self.model.forward(batch, self._pools.kv)
        self._computed[rows.seq_ids] = rows.ends
        if len(rows.sampled):
            seq_ids, positions = rows.sampled_places()
            if sampler is None:
                tokens = torch.empty(len(seq_ids), dtype=torch.int32, device=device)
            else:
                tokens = sampler.guess(self._logits(states), seq_ids, positions, history)
            self.table.write_sampled(seq_ids, positions, self._parallel.broadcast(tokens))
        return len(rows.positions), int(rows.positions.sum())

    def _logits(self, states: Tensor) -> Tensor:
        """As wide as the large model's, whose output layer may have more padding or less."""
        logits = self.model.logits(states)
        missing = self._vocab_size - logits.shape[1]
        return torch.nn.functional.pad(logits, (0, missing), value=-torch.inf) if missing else logits
