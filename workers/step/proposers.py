"""Drafts: guesses at a sequence's next tokens, which the model then checks in one pass."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tercet.core.protocol.steps import NULL_BLOCK, Step
from tercet.ops import Ops
from tercet.workers.models.base import Model
from tercet.workers.parallel import Parallel
from tercet.workers.sampling import Sampler
from tercet.workers.step.attention_plan import AttentionPlanner
from tercet.workers.step.batch import Shape
from tercet.workers.step.model_runner import ModelRunner
from tercet.workers.step.pools import PoolPlan, Pools
from tercet.workers.step.rows import StepRows
from tercet.workers.step.sequence_table import SequenceTable


class Proposal(NamedTuple):
    lengths: list[int]  # of each sequence's draft
    passes: list[tuple[int, int]]  # as in `StepResult.draft_passes`


class Proposer(ABC):
    """The workers that share a model each have one, and all come to the same drafts."""

    table: SequenceTable
    token_values = 0  # of its KV, for each token that the pool can hold
    state_bytes = 0  # of its recurrent layers, for each sequence
    weight_bytes = 0
    drafts_ahead = False  # whether it can draft from tokens that only the device has, at shifted positions

    def allocate(self, table: SequenceTable, num_blocks: int, num_seqs: int, shapes: list[Shape]) -> int:
        """Returns the bytes of its KV and states."""
        self.table = table
        return 0

    @abstractmethod
    def propose(self, seq_ids: list[int], limits: list[int], sampler: Sampler | None) -> Proposal:
        """Write drafts to the table's history, behind each sequence's `length`."""

    @abstractmethod
    def observe(self, step: Step, rows: StepRows) -> None:
        """Hear what the model computes, in every step, with the rows at their true positions."""

    def forget_blocks(self, blocks: list[int]) -> None:  # noqa: B027
        """These get other tokens' KV without a step, from an offloaded copy."""

    def forget_answers(self) -> None:  # noqa: B027
        """The prefix cache is being reset."""


class ModelProposer(Proposer):
    """A small model draws the drafts, with the noise that the large one will draw with.

    Its KV lies in a pool of its own, under the ids of the large model's blocks. It is computed only when a draft is
    asked for, so it may lag behind, and the prefix cache holds for it the blocks that it has caught up with.
    If it has recurrent layers, each seq_id has one state, and it reads every sequence from the start.
    """

    def __init__(self, model: Model, ops: Ops, parallel: Parallel, target: PoolPlan, vocab_size: int, budget: int):
        """`target` and `vocab_size` are the large model's, and `budget` is the most tokens of a pass."""
        self.model = model
        self._ops = ops
        self._parallel = parallel
        self._vocab_size = vocab_size
        self._budget = budget
        self._plan = PoolPlan(model.spec, model.spec)
        self._ids_per_block = len(target.groups)
        self._group = target.windows.tolist().index(0)  # one that keeps all of a sequence's blocks
        self._runner: ModelRunner | None = None
        self.token_values = self._plan.token_values * self._ids_per_block
        self.state_bytes = self._plan.state_bytes
        self.weight_bytes = model.weight_bytes
        # A state cannot read a token again, as `_first_missing` needs. And whether a worker is ahead is a matter of
        # timing, so workers that share a model would come to different passes.
        self.drafts_ahead = parallel.is_alone and not self._plan.is_recurrent

    @property
    def planner(self) -> AttentionPlanner:
        assert self._runner is not None
        return self._runner.planner

    def allocate(self, table: SequenceTable, num_blocks: int, num_seqs: int, shapes: list[Shape]) -> int:
        self.table = table
        self._runner = None  # first, for its memory
        num_ids = num_blocks * self._ids_per_block
        pools = Pools(self._plan, self._ops, num_ids, table.block_size, num_states=num_seqs)
        self._runner = ModelRunner(self.model, self._ops, table, pools, shapes, borrowed_group=self._group)
        self._blocks = table.block_tables[:, :, self._group]
        self._is_filled = np.zeros(1 + num_ids, np.bool_)  # by block: it holds the KV of the tokens that are there now
        self._computed = np.zeros(len(table.history), np.int32)  # by seq_id
        return pools.nbytes

    def observe(self, step: Step, rows: StepRows) -> None:
        for join in step.joins:
            self._computed[join.seq_id] = 0
        # It has read all of a draft but the last token, and the next step tells where that went wrong.
        undrafted = np.minimum(self._computed[rows.seq_ids], rows.starts)
        self._computed[rows.seq_ids] = np.where(rows.samples > 1, rows.ends - 1, undrafted)
        rewritten = self._blocks[rows.token_seq_ids, rows.positions // self.table.block_size]
        self._is_filled[rewritten] = False

    def forget_blocks(self, blocks: list[int]) -> None:
        self._is_filled[blocks] = False

    def propose(self, seq_ids: list[int], limits: list[int], sampler: Sampler | None) -> Proposal:
        room = {}  # by seq_id, for draft tokens
        known = {}  # the lengths of the sequences that have some
        for seq_id, limit in zip(seq_ids, limits, strict=True):
            length = self.table.length(seq_id)
            room[seq_id] = min(limit, self.model.spec.max_model_len - length - int(self.table.slack(seq_id)))
            if room[seq_id] > 0:
                known[seq_id] = length

        lengths = dict.fromkeys(seq_ids, 0)
        passes = []
        step = self._catching_up(known)
        while step.seq_ids:
            rows = StepRows(step)
            if self._plan.is_recurrent:
                self._give_states(rows, known)
            self.run(rows, sampler)
            passes.append((rows.num_tokens, int(rows.positions.sum())))
            going_on = []
            for seq_id in rows.sampled_seq_ids.tolist():
                lengths[seq_id] += 1
                if lengths[seq_id] < room[seq_id]:
                    going_on.append(seq_id)
            ones = [1] * len(going_on)
            step = Step(seq_ids=going_on, starts=self._computed[going_on].tolist(), counts=ones, samples=ones)
        return Proposal(list(lengths.values()), passes)

    def run(self, rows: StepRows, sampler: Sampler | None) -> None:
        """One pass, whose guesses go to the history."""
        assert self._runner is not None
        states = self._runner.run(rows, rows.sampled)
        self._computed[rows.seq_ids] = rows.ends
        if not len(rows.sampled):
            return
        seq_ids, positions = rows.sampled_seq_ids, rows.sampled_positions
        if sampler is None:
            tokens = torch.empty(len(seq_ids), dtype=torch.int32, device=self._ops.device)
        else:
            shifts = self.table.shifts(seq_ids)
            tokens = sampler.guess(self._logits(states), seq_ids, positions, self.table.history, shifts)
        self.table.store(self.table.addresses(seq_ids, positions), self._parallel.broadcast(tokens))

    def _give_states(self, rows: StepRows, known: dict[int, int]) -> None:
        """Tokens past the `known` lengths are drafts, which the large model may yet reject."""
        assert self._runner is not None
        rows.drafts = np.maximum(rows.ends - [known[seq_id] for seq_id in rows.seq_ids.tolist()], 0)
        rows.state_rows = 1 + rows.seq_ids
        beginning = rows.state_rows[rows.starts == 0].tolist()
        self._runner.pools.copy(Step(state_copies=[(row, NULL_BLOCK) for row in beginning]))

    def _catching_up(self, known: dict[int, int]) -> Step:
        """One pass towards the sequences' last tokens. Those that it does not reach get no draft in this step."""
        budget = self._budget
        step = Step()
        for seq_id in sorted(known, key=lambda seq_id: known[seq_id] - self._computed[seq_id]):
            start = self._first_missing(seq_id, known[seq_id])
            end = min(known[seq_id], start + budget)
            if end > start:
                budget -= end - start
                step.seq_ids.append(seq_id)
                step.starts.append(start)
                step.counts.append(end - start)
                step.samples.append(int(end == known[seq_id]))
                # Later rows of this pass may read these too, as each layer writes KV before it attends.
                self._is_filled[self._blocks[seq_id, : end // self.table.block_size]] = True
        return step

    def _first_missing(self, seq_id: int, length: int) -> int:
        """The position to go on from. The last token is always computed, for its logits."""
        if self.table.slack(seq_id):  # if its whole draft was right, it has not read the last token of that
            return length - 2
        block_size = self.table.block_size
        last_block = (length - 1) // block_size
        start = min(int(self._computed[seq_id]), length - 1)
        if self._plan.is_recurrent:  # a state skips no token
            return start
        while start // block_size < last_block and self._is_filled[self._blocks[seq_id, start // block_size]]:
            start += block_size - start % block_size
        return start

    def _logits(self, states: Tensor) -> Tensor:
        """As wide as the large model's, whose output layer may have more padding or less."""
        logits = self.model.logits(states)
        if missing := self._vocab_size - logits.shape[1]:
            return F.pad(logits, (0, missing), value=-torch.inf)
        return logits
