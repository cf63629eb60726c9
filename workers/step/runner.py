"""Runs steps: the forward pass, then sampling, then the result. Only the last waits for the device."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tercet.core.config import EngineConfig
from tercet.core.protocol.steps import AdapterLoaded, LoadAdapter, Step, StepResult
from tercet.ops import Ops
from tercet.workers import progress
from tercet.workers.models.base import Model
from tercet.workers.parallel import Parallel
from tercet.workers.sampling import PendingScores, Sampler
from tercet.workers.sequence import WorkerSequence
from tercet.workers.step.batch import Shape, StepRows
from tercet.workers.step.drafts import Drafts
from tercet.workers.step.encoders import Encoders
from tercet.workers.step.graphs import Graphs
from tercet.workers.step.pools import PoolPlan, Pools
from tercet.workers.step.proposers import Proposer
from tercet.workers.step.sequence_table import SequenceTable
from tercet.workers.transfer import Fence, download

SCORE_SLICE = 128  # prompt positions that go through the output layer at once


class Forward(NamedTuple):
    step: Step
    rows: StepRows
    logits: Tensor | None  # [sampled, vocab]
    scores: list[tuple[int, PendingScores]]  # by row
    drafts: Drafts | None = None


class PendingResult(Protocol):
    def fetch(self) -> StepResult: ...


class PendingStep(NamedTuple):
    fence: Fence
    samples: PendingResult | None
    places: list[tuple[WorkerSequence, int]]  # where each sampled token belongs
    scores: list[tuple[int, PendingScores]]
    drafts: Drafts | None
    tokens: Tensor | None  # as the history has them; with a proposer, all workers keep the same tokens on the host

    def finish(self) -> StepResult:
        self.fence.wait()
        result = StepResult() if self.samples is None else self.samples.fetch()
        tokens = result.token_ids if self.tokens is None else self.tokens.tolist()
        for (sequence, position), token in zip(self.places, tokens, strict=True):
            sequence.token_ids[position:] = [token]
        if self.drafts is not None:
            self.drafts.settle(result)
        for row, scores in self.scores:
            result.prompt_logprobs.setdefault(row, []).extend(scores.fetch())
        return result


class Runner:
    def __init__(
        self,
        config: EngineConfig,
        model: Model,
        ops: Ops,
        parallel: Parallel,
        sampler: Sampler | None,
        plan: PoolPlan,
        proposer: Proposer | None = None,
    ) -> None:
        """Of several workers, only one has a `sampler`."""
        self.config, self.model, self.ops, self.sampler, self.plan = config, model, ops, sampler, plan
        self.proposer, self._parallel = proposer, parallel
        self._graphs: Graphs | None = None
        self.encoders = Encoders(model, config.block_size, ops.device)

    def allocate(self, num_blocks: int, max_model_len: int, shapes: list[Shape], num_states: int = 0) -> None:
        """Make the pools, the table of sequences, and graphs bound to both."""
        spec, size = self.model.spec, self.config.block_size
        self._graphs = None
        self._table = SequenceTable(self.config.max_num_seqs, max_model_len, spec, self.plan, size, self.ops.device)
        self.pools = Pools(self.plan, self.ops, num_blocks, size, num_states)
        self._shapes = [] if self.config.enforce_eager else shapes
        self._capture()
        self.kv_bytes = self.pools.nbytes
        if self.proposer is not None:
            self.kv_bytes += self.proposer.allocate(self._table, num_blocks, self._shapes)

    def load_adapter(self, load: LoadAdapter) -> AdapterLoaded:
        adapters = self.model.adapters
        assert adapters is not None
        before, error = adapters.allocated_bytes, adapters.load(load.slot, load.adapter)
        if adapters.allocated_bytes != before:
            self._capture()
        return AdapterLoaded(load.slot, error)

    def _capture(self) -> None:
        self._graphs = None  # first, for their memory
        if self._shapes and self.model.capturable:
            self._graphs = Graphs(self.model, self.ops, self.pools, self._table, self._shapes)

    def forward(self, step: Step) -> Forward:
        """If the step has `max_drafts`, the one before must be finished."""
        progress.tick()
        self._table.update(step)
        self.pools.copy(step)
        self.encoders.run(step, self.pools.kv)
        drafts = Drafts(step, self._table, self.proposer, self.sampler) if self.proposer and step.max_drafts else None
        rows = StepRows(step)
        if self.proposer is not None:
            self.proposer.observe(step, rows)
        if not step.seq_ids:
            return Forward(step, rows, None, [])

        spans = self._prompt_logprob_spans(rows)
        output_rows = rows.output_rows(self.ops.device, *(rows.offsets[row] + np.array(span) for row, span in spans))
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
        return Forward(step, rows, self.model.logits(states[:sampled]) if sampled else None, scores, drafts)

    def sample(self, forward: Forward) -> PendingStep:
        """The step before must be finished, as the sampler reads its tokens on the host."""
        step, rows, logits, scores, drafts = forward
        sampler, sequences, history = self.sampler, self._table.sequences, self._table.history
        if sampler is not None:
            for join in step.joins:
                sampler.join(sequences[join.seq_id], join.sampler_state)
            for seq_id, parent in step.forks:
                sampler.fork(sequences[seq_id], sequences[parent])

        samples, places, on_host = None, [], None
        if logits is not None:
            seq_ids, positions = rows.sampled_places()
            if sampler is None:
                tokens = torch.empty(len(seq_ids), dtype=torch.int32, device=self.ops.device)
            else:
                if drafts is not None and sampler.reads_on_host(drafts.seq_ids):
                    drafts.reveal()
                samples = sampler.sample(logits, seq_ids, positions, history)
                tokens = samples.token_ids
            self._table.write_sampled(seq_ids, positions, self._parallel.broadcast(tokens))
            on_host = download(tokens) if self.proposer else None
            if sampler or self.proposer:
                places = list(zip(map(sequences.__getitem__, seq_ids.tolist()), positions.tolist(), strict=True))
        return PendingStep(Fence(self.ops.device), samples, places, scores, drafts, on_host)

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
