"""A step of a model that generates: its states give the next tokens, and the logprobs of prompts."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.steps import Step, StepResult
from tercet.workers.models.base import Model
from tercet.workers.parallel import Parallel
from tercet.workers.sampling import CapturedSampler, PendingScores, PendingTokens, Sampler
from tercet.workers.sequence import WorkerSequence
from tercet.workers.shifts import Unfetched
from tercet.workers.step.drafts import Drafts
from tercet.workers.step.proposers import Proposer
from tercet.workers.step.routed_experts import PendingExperts, RoutedExpertsPool
from tercet.workers.step.rows import StepRows
from tercet.workers.step.sequence_table import SequenceTable
from tercet.workers.transfer import Fence, download

SCORE_SLICE = 128  # prompt positions that go through the output layer at once


class TokenHead(NamedTuple):
    """What all steps share."""

    model: Model
    table: SequenceTable
    parallel: Parallel
    sampler: Sampler | None
    captured_sampler: CapturedSampler | None
    proposer: Proposer | None
    routed_experts: RoutedExpertsPool | None


class ScoredSpan(NamedTuple):
    """Positions of a row whose logits give the logprobs of the prompt's next tokens."""

    row: int
    positions: range


class TokenStep:
    """A `PendingStep`."""

    fence: Fence

    def __init__(self, step: Step, head: TokenHead) -> None:
        self._step = step
        self._head = head
        self._is_shifted = head.table.is_shifted
        self._seat_new_sequences(step)
        self._drafts = None
        if head.proposer is not None and step.max_drafts:
            self._drafts = Drafts(step, head.table, head.proposer, head.sampler)  # which lengthens the rows
        self.rows = StepRows(step)

        self._spans = self._scored_spans()
        self.wanted = self.rows.sampled
        if self._spans:
            self.wanted = np.concatenate([self.wanted, *(self.rows.indexes(*span) for span in self._spans)])

        self._scores: list[tuple[int, PendingScores]] = []  # by row
        self._states: Tensor | None = None  # [sampled, hidden], until the host knows their positions
        self._logits: Tensor | None = None  # [sampled, vocab], until they are sampled
        self._samples: PendingTokens | None = None
        self._experts: PendingExperts | None = None
        self._sequences: list[WorkerSequence] = []  # of each sampled token, if this worker keeps tokens on the host
        self._stored_tokens: Tensor | None = None  # as the history has them, on their way to the host

    def read(self, states: Tensor) -> None:
        sampled = len(self.rows.sampled)
        if self._spans:
            self._score(states[sampled:])
        if not sampled:
            return
        if len(self.wanted) > sampled:
            states = states[:sampled]
        if self._is_shifted:
            self._states = states
        else:
            self._start_sampling(states)

    def sample(self) -> None:
        if self._is_shifted:
            self._catch_up_with_device()
        head, rows = self._head, self.rows
        if head.proposer is not None:
            head.proposer.observe(self._step, rows)
        if self._logits is not None:
            tokens = head.parallel.broadcast(self._draw(self._logits))
            head.table.store(head.table.addresses(rows.sampled_seq_ids, rows.sampled_positions), tokens)
            self._keep_on_host(tokens)
            self._logits = None
        if head.routed_experts is not None and head.sampler is not None:
            self._experts = head.routed_experts.read(head.table, rows, self._step.prompt_experts)
        self.fence = Fence(head.table.device)

    def finish(self) -> StepResult:
        self.fence.wait()
        result = StepResult() if self._samples is None else self._samples.fetch()
        if self._sequences:
            tokens = result.token_ids if self._stored_tokens is None else self._stored_tokens.tolist()
            positions = self.rows.sampled_positions.tolist()
            for sequence, position, token in zip(self._sequences, positions, tokens, strict=True):
                sequence.token_ids[position:] = [token]
        # Earlier stages of a pipeline sample nothing, and hear of the accepted tokens from the core.
        if self._drafts is not None and self._head.parallel.is_last_stage:
            self._drafts.settle(result)
        for row, scores in self._scores:
            result.prompt_logprobs.setdefault(row, []).extend(scores.fetch())
        if self._experts is not None:
            self._experts.add_to(result)
        return result

    def samples_any(self, seq_ids: set[int]) -> bool:
        return not seq_ids.isdisjoint(self.rows.sampled_seq_ids.tolist())

    def unfetched(self, seq_ids: set[int]) -> Unfetched:
        """What it adds to these sequences. For the time between `sample` and `finish`."""
        sampled = seq_ids.intersection(self.rows.sampled_seq_ids.tolist())
        if self._drafts is None:
            return Unfetched(sampled, np.zeros(len(self._head.table.history), np.int32), None)
        return Unfetched(sampled, *self._drafts.verdict_on_device(seq_ids))

    def _catch_up_with_device(self) -> None:
        """The step before has finished, so the host now knows where the device put the rows."""
        assert self._drafts is not None and self._states is not None
        self._drafts.place_rows()
        self.rows = StepRows(self._step)
        self._start_sampling(self._states)
        self._states = None

    def _start_sampling(self, states: Tensor) -> None:
        head, rows = self._head, self.rows
        if head.captured_sampler is not None:
            addresses = head.table.addresses(rows.sampled_seq_ids, rows.sampled_positions)
            self._samples = head.captured_sampler.sample(
                states, rows.sampled_seq_ids, rows.sampled_positions, addresses
            )
        if self._samples is None:
            self._logits = head.model.logits(states)
        else:
            self._keep_on_host(self._samples.token_ids)

    def _seat_new_sequences(self, step: Step) -> None:
        sampler, sequences = self._head.sampler, self._head.table.sequences
        if sampler is None:
            return
        for join in step.joins:
            sampler.join(sequences[join.seq_id])
        for seq_id, parent in step.forks:
            sampler.fork(sequences[seq_id], sequences[parent])

    def _draw(self, logits: Tensor) -> Tensor:
        """[sampled] int32. A worker without a sampler gives only room for them."""
        sampler, rows = self._head.sampler, self.rows
        if sampler is None:
            return torch.empty(len(logits), dtype=torch.int32, device=logits.device)
        if self._drafts is not None and sampler.reads_on_host(self._drafts.seq_ids):
            self._drafts.reveal()
        self._samples = sampler.sample(logits, rows.sampled_seq_ids, rows.sampled_positions, self._head.table.history)
        return self._samples.token_ids

    def _keep_on_host(self, tokens: Tensor) -> None:
        """The sampler reads tokens on the host, and so do proposers, which must see the same ones in every worker."""
        head = self._head
        if head.proposer is not None:
            self._stored_tokens = download(tokens)
        if head.proposer is not None or head.sampler is not None:
            sequences = head.table.sequences
            self._sequences = [sequences[seq_id] for seq_id in self.rows.sampled_seq_ids.tolist()]

    def _scored_spans(self) -> list[ScoredSpan]:
        table, rows = self._head.table, self.rows
        spans = []
        for row in (rows.starts < table.score_ends[rows.seq_ids]).nonzero()[0].tolist():
            sequence = table.sequences[rows.seq_ids[row]]
            start = max(rows.starts[row], sequence.score_from)
            end = min(rows.ends[row], sequence.prompt_length - 1)
            for first in range(start, end, SCORE_SLICE):
                spans.append(ScoredSpan(row, range(first, min(first + SCORE_SLICE, end))))
        return spans

    def _score(self, states: Tensor) -> None:
        head = self._head
        parts = states.split([len(span.positions) for span in self._spans])
        for (row, positions), part in zip(self._spans, parts, strict=True):
            logits = head.model.logits(part)  # every worker has its share of the output layer
            if head.sampler is not None:
                seq_id = int(self.rows.seq_ids[row])
                targets = head.table.history[seq_id, positions.start + 1 : positions.stop + 1]
                top_k = head.table.sequences[seq_id].params.prompt_logprobs or 0
                self._scores.append((row, head.sampler.score(logits, targets, top_k)))
