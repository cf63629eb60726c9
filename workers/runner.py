"""Runs steps: the forward pass, then sampling, then the result. Only the last waits for the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.core.config import EngineConfig
from tercet.core.protocol.steps import Step, StepResult
from tercet.ops import Ops
from tercet.workers import progress
from tercet.workers.batch import Rows
from tercet.workers.encoders import Encoders
from tercet.workers.graphs import Graphs
from tercet.workers.models.base import Model
from tercet.workers.parallel import Parallel
from tercet.workers.sampling import PendingSamples, PendingScores, Sampler
from tercet.workers.sequence import Sequence
from tercet.workers.slots import Slots
from tercet.workers.transfer import Fence, upload

SCORE_SLICE = 128  # prompt positions that go through the output layer at once


class Forward(NamedTuple):
    step: Step
    rows: Rows
    logits: Tensor | None  # [sampled, vocab]
    scores: list[tuple[int, PendingScores]]  # by row


class Running(NamedTuple):
    fence: Fence
    samples: PendingSamples | None
    places: list[tuple[Sequence, int]]  # where each sampled token belongs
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
    def __init__(self, config: EngineConfig, model: Model, ops: Ops, parallel: Parallel, sampler: Sampler | None):
        """Of several workers, only one has a `sampler`."""
        self.config, self.model, self.ops, self.sampler = config, model, ops, sampler
        self._parallel = parallel
        self._slots = Slots(config.max_num_seqs, model.spec, config.block_size, ops.device)
        self._graphs: Graphs | None = None
        self.encoders = Encoders(model, config.block_size, ops.device)

    def allocate(self, num_blocks: int) -> None:
        """Make the KV pool, with the null block before its first, and the graphs that are bound to it."""
        spec, size = self.model.spec, self.config.block_size
        self.kv = self.ops.allocate_kv(spec.kv_layers, num_blocks + 1, spec.kv_heads, size, spec.head_size)
        if self.model.capturable and not self.config.enforce_eager:
            self._graphs = Graphs(self.model, self.ops, self.kv, self._slots)

    def forward(self, step: Step) -> Forward:
        progress.tick()
        self._slots.update(step)
        if step.block_copies:
            self.ops.copy_blocks(self.kv, *upload(np.array(step.block_copies).T, self.ops.device))
        self.encoders.run(step, self.kv)
        rows = Rows(step)
        if not step.slots:
            return Forward(step, rows, None, [])

        owed = self._owed_scores(rows)
        if self._graphs is not None and self._graphs.covers(rows) and not step.splices:
            states = self._graphs.forward(rows)
        else:
            batch = rows.inputs(self._slots).batch(max(step.counts))
            batch.images = self.encoders.splice(step, rows)
            if not rows.decoding:
                wanted = np.concatenate([rows.sampled, *(rows.offsets[row] + np.array(span) for row, span in owed)])
                batch.output_rows = upload(
                    wanted.astype(np.int32) if len(wanted) else np.zeros(1, np.int32), self.ops.device
                )
            states = self.model.forward(batch, self.kv)
        if not self._parallel.is_last_stage:
            return Forward(step, rows, None, [])
        sampled = len(rows.sampled)
        scores = self._score(step, owed, states[sampled:]) if owed else []
        return Forward(step, rows, self.model.logits(states[:sampled]) if sampled else None, scores)

    def sample(self, forward: Forward) -> Running:
        """The step before must be finished, as the sampler reads its tokens on the host."""
        step, rows, logits, scores = forward
        sampler, sequences, history = self.sampler, self._slots.sequences, self._slots.history
        if sampler is not None:
            for join in step.joins:
                sampler.join(sequences[join.slot], join.mirostat_mu)
            for slot, parent in step.forks:
                sampler.fork(sequences[slot], sequences[parent])

        samples, places = None, []
        if logits is not None:
            slots, positions = rows.slots[rows.owners[rows.sampled]], rows.positions[rows.sampled] + 1
            if sampler is None:
                tokens = torch.empty(len(slots), dtype=torch.int32, device=self.ops.device)
            else:
                samples = sampler.sample(logits, slots, positions, history)
                places = list(zip(map(sequences.__getitem__, slots.tolist()), positions.tolist(), strict=True))
                tokens = samples.token_ids
            self._parallel.broadcast(tokens)
            where = slots.astype(np.int64) * history.shape[1] + positions
            history.view(-1).index_copy_(0, upload(where, self.ops.device), tokens)
        return Running(Fence(self.ops.device), samples, places, scores)

    def _owed_scores(self, rows: Rows) -> list[tuple[int, range]]:
        """The rows that owe prompt logprobs, each with a slice of the positions whose logits give them."""
        owed = []
        for row in np.flatnonzero(rows.starts < self._slots.score_ends[rows.slots]).tolist():
            sequence = self._slots.sequences[rows.slots[row]]
            span = range(max(rows.starts[row], sequence.score_from), min(rows.ends[row], sequence.prompt_length - 1))
            owed += [(row, span[first : first + SCORE_SLICE]) for first in range(0, len(span), SCORE_SLICE)]
        return owed

    def _score(self, step: Step, owed: list[tuple[int, range]], states: Tensor) -> list[tuple[int, PendingScores]]:
        scores = []
        for (row, span), part in zip(owed, states.split([len(span) for _, span in owed]), strict=True):
            logits, slot = self.model.logits(part), step.slots[row]
            if self.sampler is not None:
                targets = self._slots.history[slot, span.start + 1 : span.stop + 1]
                top_k = self._slots.sequences[slot].params.prompt_logprobs or 0
                scores.append((row, self.sampler.score(logits, targets, top_k)))
        return scores
