"""Runs steps: the forward pass, then sampling, then the result. Only the last waits for the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.core.config import EngineConfig
from tercet.core.protocol.steps import Step, StepResult
from tercet.ops import Ops
from tercet.workers import progress
from tercet.workers.models.base import Model
from tercet.workers.parallel import Parallel
from tercet.workers.sampling import PendingSamples, PendingScores, Sampler
from tercet.workers.sequence import WorkerSequence
from tercet.workers.step.batch import Shape, StepRows
from tercet.workers.step.encoders import Encoders
from tercet.workers.step.graphs import Graphs
from tercet.workers.step.pools import PoolPlan, Pools
from tercet.workers.step.sequence_table import SequenceTable
from tercet.workers.transfer import Fence, upload

SCORE_SLICE = 128  # prompt positions that go through the output layer at once


class Forward(NamedTuple):
    step: Step
    rows: StepRows
    logits: Tensor | None  # [sampled, vocab]
    scores: list[tuple[int, PendingScores]]  # by row


class PendingStep(NamedTuple):
    fence: Fence
    samples: PendingSamples | None
    places: list[tuple[WorkerSequence, int]]  # where each sampled token belongs
    scores: list[tuple[int, PendingScores]]

    def finish(self) -> StepResult:
        self.fence.wait()
        result = StepResult() if self.samples is None else self.samples.fetch()
        for (sequence, position), token in zip(self.places, result.token_ids, strict=True):
            sequence.token_ids[position:] = [token]
        for row, scores in self.scores:
            result.prompt_logprobs.setdefault(row, []).extend(scores.fetch())
        return result


class Runner:
    def __init__(
        self, config: EngineConfig, model: Model, ops: Ops, parallel: Parallel, sampler: Sampler | None, plan: PoolPlan
    ) -> None:
        """Of several workers, only one has a `sampler`."""
        self.config, self.model, self.ops, self.sampler, self.plan = config, model, ops, sampler, plan
        self._parallel = parallel
        self._graphs: Graphs | None = None
        self.encoders = Encoders(model, config.block_size, ops.device)

    def allocate(self, num_blocks: int, max_model_len: int, shapes: list[Shape], num_states: int = 0) -> None:
        """Make the pools, the table of sequences, and graphs bound to both."""
        spec, size = self.model.spec, self.config.block_size
        self._graphs = None
        self._table = SequenceTable(self.config.max_num_seqs, max_model_len, spec, self.plan, size, self.ops.device)
        self.pools = Pools(self.plan, self.ops, num_blocks, size, num_states)
        if shapes and self.model.capturable and not self.config.enforce_eager:
            self._graphs = Graphs(self.model, self.ops, self.pools, self._table, shapes)

    def forward(self, step: Step) -> Forward:
        progress.tick()
        self._table.update(step)
        self.pools.copy(step)
        self.encoders.run(step, self.pools.kv)
        rows = StepRows(step)
        if not step.seq_ids:
            return Forward(step, rows, None, [])

        spans = self._prompt_logprob_spans(rows)
        output_rows = None
        if not rows.decoding:
            wanted = np.concatenate([rows.sampled, *(rows.offsets[row] + np.array(span) for row, span in spans)])
            output_rows = upload(wanted.astype(np.int32) if len(wanted) else np.zeros(1, np.int32), self.ops.device)
        if self._graphs is not None and not step.splices and (shape := self._graphs.shape_for(rows)):
            states = self._graphs.forward(rows, shape)
            states = states if output_rows is None else self.ops.take(states, output_rows)
        else:
            batch = rows.inputs(self._table).batch(max(step.counts), self.pools)
            batch.output_rows = output_rows
            if step.splices:
                self.encoders.splice(step, rows, rows.rotary_positions(self._table), batch)
            states = self.model.forward(batch, self.pools.kv)
        if not self._parallel.is_last_stage:
            return Forward(step, rows, None, [])
        sampled = len(rows.sampled)
        scores = self._score(step, spans, states[sampled:]) if spans else []
        return Forward(step, rows, self.model.logits(states[:sampled]) if sampled else None, scores)

    def sample(self, forward: Forward) -> PendingStep:
        """The step before must be finished, as the sampler reads its tokens on the host."""
        step, rows, logits, scores = forward
        sampler, sequences, history = self.sampler, self._table.sequences, self._table.history
        if sampler is not None:
            for join in step.joins:
                sampler.join(sequences[join.seq_id], join.mirostat_mu)
            for seq_id, parent in step.forks:
                sampler.fork(sequences[seq_id], sequences[parent])

        samples, places = None, []
        if logits is not None:
            seq_ids, positions = rows.seq_ids[rows.owners[rows.sampled]], rows.positions[rows.sampled] + 1
            if sampler is None:
                tokens = torch.empty(len(seq_ids), dtype=torch.int32, device=self.ops.device)
            else:
                samples = sampler.sample(logits, seq_ids, positions, history)
                places = list(zip(map(sequences.__getitem__, seq_ids.tolist()), positions.tolist(), strict=True))
                tokens = samples.token_ids
            self._parallel.broadcast(tokens)
            where = seq_ids.astype(np.int64) * history.shape[1] + positions
            history.view(-1).index_copy_(0, upload(where, self.ops.device), tokens)
        return PendingStep(Fence(self.ops.device), samples, places, scores)

    def _prompt_logprob_spans(self, rows: StepRows) -> list[tuple[int, range]]:
        """The rows that need prompt logprobs, each with a slice of the positions whose logits give them."""
        spans = []
        for row in np.flatnonzero(rows.starts < self._table.score_ends[rows.seq_ids]).tolist():
            sequence = self._table.sequences[rows.seq_ids[row]]
            span = range(max(rows.starts[row], sequence.score_from), min(rows.ends[row], sequence.prompt_length - 1))
            spans += [(row, span[first : first + SCORE_SLICE]) for first in range(0, len(span), SCORE_SLICE)]
        return spans

    def _score(self, step: Step, spans: list[tuple[int, range]], states: Tensor) -> list[tuple[int, PendingScores]]:
        scores = []
        for (row, span), part in zip(spans, states.split([len(span) for _, span in spans]), strict=True):
            logits, seq_id = self.model.logits(part), step.seq_ids[row]
            if self.sampler is not None:
                targets = self._table.history[seq_id, span.start + 1 : span.stop + 1]
                top_k = self._table.sequences[seq_id].params.prompt_logprobs or 0
                scores.append((row, self.sampler.score(logits, targets, top_k)))
        return scores
