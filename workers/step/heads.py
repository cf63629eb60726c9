"""Drafts from a trained head.

The target's states are not cached, so a head cannot catch up as a draft model does. It *absorbs* every step instead,
which writes its KV for the step's tokens into the same blocks as the target's.

A head's KV at a position depends on the token after it. So where two prompts part at the end of a cached block, one
key there is the other prompt's. That can make a guess worse, and nothing else.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tercet.core.protocol.steps import Step
from tercet.workers.models.base import Batch, Model
from tercet.workers.models.heads.head import BlockHead, ChainHead, Head
from tercet.workers.parallel import Parallel
from tercet.workers.sampling import Sampler
from tercet.workers.step.batch import Shape
from tercet.workers.step.model_runner import ModelRunner
from tercet.workers.step.pools import Pools
from tercet.workers.step.proposers import Proposal, Proposer
from tercet.workers.step.rows import StepRows
from tercet.workers.step.sequence_table import SequenceTable
from tercet.workers.transfer import Array, upload

TOKEN_IDS = 0  # as the width of an input: it has one int32 for each token


class HeadPass(Model):
    """One of a head's methods, run as a model over the target's pools. Its graphs read its inputs from buffers."""

    def __init__(self, owner: "HeadProposer", method: Callable[..., Tensor], widths: list[int], shapes: list[Shape]):
        ops = owner.head.ops
        self.spec = owner.target.spec
        self.capturable = owner.target.capturable and owner.head.capturable
        self._method = method
        self._room = max((shape.tokens for shape in shapes), default=0)
        self._buffers = []
        for width in widths:
            if width == TOKEN_IDS:
                self._buffers.append(torch.zeros(self._room, dtype=torch.int32, device=ops.device))
            else:
                self._buffers.append(torch.zeros(self._room, width, dtype=ops.dtype, device=ops.device))
        self._inputs: Sequence[Tensor] = self._buffers
        self.runner = ModelRunner(self, ops, owner.table, owner.pools, shapes)

    def __call__(self, rows: StepRows, *inputs: Tensor) -> Tensor:
        """A result for each token, which holds until the next replay of any graph."""
        count = rows.num_tokens
        if count > self._room:
            self._inputs = [each.contiguous() for each in inputs]
        else:
            for buffer, given in zip(self._buffers, inputs, strict=True):
                buffer[:count].copy_(given)
                if buffer.ndim == 1:  # for the padding
                    buffer[count:].zero_()
        result = self.runner.run(rows, np.arange(count))
        self._inputs = self._buffers
        return result

    def forward(self, batch: Batch, kv: Tensor) -> Tensor:
        return self._method(batch, kv, *(each[: len(batch.token_ids)] for each in self._inputs))

    def logits(self, states: Tensor) -> Tensor:
        raise NotImplementedError


class HeadProposer(Proposer):
    drafts_ahead = True
    pools: Pools  # the target's, which the runner gives it before `allocate`

    def __init__(self, head: Head, target: Model, parallel: Parallel, longest: int) -> None:
        self.head = head
        self.target = target
        self.longest = longest  # of a draft
        self.weight_bytes = head.weight_bytes
        self._parallel = parallel
        self._device = head.ops.device
        self._absorbing: HeadPass | None = None
        self._tapped: Tensor | None = None  # from `tap` until `absorb`

    def allocate(self, table: SequenceTable, num_blocks: int, num_seqs: int, shapes: list[Shape]) -> int:
        self.table = table
        self.num_seqs = num_seqs
        if self.head.layer_kv:
            self._absorbing = HeadPass(self, self.head.absorb, [TOKEN_IDS, self.head.tapped_width], shapes)
        return 0

    def observe(self, step: Step, rows: StepRows) -> None:
        """`absorb` hears all that it needs."""

    def tap(self, states: Tensor, wanted: Array) -> Tensor:
        """Take the target's output for all of a step's tokens, and return the final states of the `wanted` ones."""
        self._tapped = states[:, -self.head.tapped_width :].clone(memory_format=torch.contiguous_format)
        return states[:, : self.target.spec.hidden_size].index_select(0, self._upload(wanted))

    def absorb(self, rows: StepRows) -> None:
        """Once the history has the tokens that the step sampled."""
        assert self._tapped is not None
        states, self._tapped = self._tapped, None
        if self._absorbing is not None:
            stateless = copy.copy(rows)
            stateless.state_rows = np.zeros_like(rows.state_rows)
            states = self._absorbing(stateless, self._tokens_at(rows.token_seq_ids, rows.positions + 1), states)
        self._keep(rows, states)

    def propose(self, seq_ids: list[int], limits: list[int], sampler: Sampler | None) -> Proposal:
        known = [self.table.length(seq_id) for seq_id in seq_ids]
        return self.draft(np.array(seq_ids, np.int32), np.array(known, np.int32), np.array(limits, np.int32), sampler)

    def draft(self, seq_ids: Array, known: Array, limits: Array, sampler: Sampler | None) -> Proposal:
        """For sequences with so many `known` tokens, of which the target has computed all but the last."""
        lengths = np.minimum(limits, self.table.history.shape[1] - known).clip(0, self.longest)
        passes = []
        if (some := lengths > 0).any():
            passes = self._draft(seq_ids[some], known[some], lengths[some], sampler)
        return Proposal(lengths.tolist(), passes)

    @abstractmethod
    def _draft(self, seq_ids: Array, known: Array, lengths: Array, sampler: Sampler | None) -> list[tuple[int, int]]:
        """Returns, for each pass, its sequences and the sum of their lengths."""

    def _keep(self, rows: StepRows, states: Tensor) -> None:
        """Remember what the next draft needs of the states that `Head.absorb` gave."""

    def _choose(self, logits: Tensor, seq_ids: Array, positions: Array, sampler: Sampler | None) -> Tensor:
        """Draw the tokens at these positions as the target will, and put them in the history."""
        if sampler is None:
            tokens = torch.empty(len(seq_ids), dtype=torch.int32, device=self._device)
        else:
            tokens = sampler.guess(logits, seq_ids, positions, self.table.history, self.table.shifts(seq_ids))
        self.table.store(self.table.addresses(seq_ids, positions), self._parallel.broadcast(tokens))
        return tokens

    def _tokens_at(self, seq_ids: Array, positions: Array) -> Tensor:
        """What is sampled for a beam, or for a request that has failed, may be no token."""
        tokens = self.table.read(self.table.addresses(seq_ids, positions))
        return tokens.clamp_(0, self.target.spec.vocab_size - 1)

    def _upload(self, indexes: Array) -> Tensor:
        return upload(indexes.astype(np.int64), self._device)


class ChainProposer(HeadProposer):
    head: ChainHead

    def allocate(self, table: SequenceTable, num_blocks: int, num_seqs: int, shapes: list[Shape]) -> int:
        super().allocate(table, num_blocks, num_seqs, shapes)
        width, ops = self.head.state_size, self.head.ops
        decoding = [shape for shape in shapes if shape.decoding]
        self._advancing = HeadPass(self, self.head.advance, [TOKEN_IDS, width], decoding)
        # A ring for each seq_id, by position. Any token of a draft may prove to be the last that was right.
        self._ring_size = 1 + self.longest
        self._states = torch.zeros(len(table.history) * self._ring_size, width, dtype=ops.dtype, device=ops.device)
        return self._states.nbytes

    def _keep(self, rows: StepRows, states: Tensor) -> None:
        first_kept = rows.ends - rows.samples.clip(1, self._ring_size)
        kept = (rows.positions >= first_kept[rows.token_rows]).nonzero()[0]
        places = self._places(rows.token_seq_ids[kept], rows.positions[kept])
        self._states.index_copy_(0, places, states.index_select(0, self._upload(kept)))

    def _places(self, seq_ids: Array, positions: Array) -> Tensor:
        return self._upload(seq_ids * self._ring_size) + self.table.true_positions(seq_ids, positions) % self._ring_size

    def _draft(self, seq_ids: Array, known: Array, lengths: Array, sampler: Sampler | None) -> list[tuple[int, int]]:
        order = np.argsort(-lengths, kind="stable")  # so that those which go on are always the first
        seq_ids, known, lengths = seq_ids[order], known[order], lengths[order]
        states = self._states.index_select(0, self._places(seq_ids, known - 2))
        tokens = self._tokens_at(seq_ids, known - 1)
        passes = []
        for drafted in range(lengths[0]):
            count = int((lengths > drafted).sum())
            seq_ids, known = seq_ids[:count], known[:count]
            starts = known - 2
            if self.head.moves_on:
                starts += drafted
            ones = [1] * count
            rows = StepRows(Step(seq_ids=seq_ids.tolist(), starts=starts.tolist(), counts=ones, samples=ones))
            output = self._advancing(rows, tokens[:count], states[:count])
            states = output[:, -self.head.state_size :]
            tokens = self._choose(self.head.logits(output), seq_ids, known + drafted, sampler)
            passes.append((count, int(starts.sum())))
        return passes


class BlockProposer(HeadProposer):
    """A block's KV goes where that of the drafts will lie, and absorbing the step replaces it."""

    head: BlockHead

    def allocate(self, table: SequenceTable, num_blocks: int, num_seqs: int, shapes: list[Shape]) -> int:
        super().allocate(table, num_blocks, num_seqs, shapes)
        mixed = [shape for shape in shapes if not shape.decoding]
        self._filling = HeadPass(self, self.head.fill, [TOKEN_IDS] * 3, mixed)
        return 0

    def _draft(self, seq_ids: Array, known: Array, lengths: Array, sampler: Sampler | None) -> list[tuple[int, int]]:
        step = Step(seq_ids=seq_ids.tolist(), starts=(known - 1).tolist(), counts=(1 + lengths).tolist())
        step.samples = lengths.tolist()
        rows = StepRows(step)
        offsets = upload(rows.positions - rows.starts[rows.token_rows], self._device)
        ends = self.table.true_positions(rows.token_seq_ids, rows.ends[rows.token_rows])
        token_ids = self._tokens_at(rows.token_seq_ids, rows.positions).masked_fill_(offsets > 0, self.head.mask_id)
        states = self._filling(rows, token_ids, offsets, ends).index_select(0, self._upload(rows.sampled))
        logits = self.head.logits(states)

        positions = rows.positions[rows.sampled]  # a mask stands where its guess will
        drafted = positions - known.repeat(lengths)
        for turn in range(lengths.max()):
            masks = (drafted == turn).nonzero()[0]
            indexes, owners = self._upload(masks), rows.sampled_seq_ids[masks]
            previous_ids = self._tokens_at(owners, positions[masks] - 1)
            scores = self.head.rescore(logits.index_select(0, indexes), states.index_select(0, indexes), previous_ids)
            self._choose(scores, owners, positions[masks], sampler)
        return [(len(seq_ids), int(known.sum()))]


def head_proposer(head: Head, target: Model, parallel: Parallel, longest: int) -> HeadProposer:
    if isinstance(head, BlockHead):
        return BlockProposer(head, target, parallel, min(longest, head.block_size - 1))
    return ChainProposer(head, target, parallel, longest)
