"""Runs steps: the forward pass, then sampling or pooling, then the result. Only the last waits for the device."""

from typing import Protocol

import numpy as np
from torch import Tensor

from tercet.core.config import EngineConfig
from tercet.core.protocol.steps import LoadAdapter, Step, StepResult
from tercet.ops import Ops
from tercet.workers import progress
from tercet.workers.models.base import Model
from tercet.workers.parallel import Parallel
from tercet.workers.sampling import CapturedSampler, Sampler
from tercet.workers.step.batch import Shape
from tercet.workers.step.graphs import MIXED_SIZES
from tercet.workers.step.heads import HeadProposer
from tercet.workers.step.model_runner import ModelRunner
from tercet.workers.step.pools import PoolPlan, Pools
from tercet.workers.step.proposers import Proposer
from tercet.workers.step.rows import StepRows
from tercet.workers.step.sequence_table import SequenceTable
from tercet.workers.step.tokens import TokenHead, TokenStep
from tercet.workers.step.vectors import VectorStep
from tercet.workers.transfer import Array, Fence

MAX_SAMPLED_WITH_DRAFTS = 256  # tokens in a graph of the sampler, which holds their logits for good


class PendingStep(Protocol):
    """One step, from the states that it wants of the model to its result. The methods are called in this order."""

    rows: StepRows
    wanted: Array  # indexes in the batch
    fence: Fence  # set by `sample`, behind all of the step's work

    def read(self, states: Tensor) -> None:
        """Start what needs nothing of the step before. Not called without rows, or before a pipeline's last stage."""

    def sample(self) -> None:
        """Start the rest."""

    def finish(self) -> StepResult:
        """Wait for the device."""


class Runner:
    # `allocate` makes these.
    table: SequenceTable
    model_runner: ModelRunner
    kv_bytes: int
    _shapes: list[Shape]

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
        self.config = config
        self.model = model
        self.ops = ops
        self.sampler = sampler
        self.plan = plan
        self.proposer = proposer
        self._parallel = parallel
        self._head: TokenHead | None = None

    def allocate(
        self, num_blocks: int, max_model_len: int, shapes: list[Shape], num_states: int = 0, num_seqs: int = 0
    ) -> None:
        """Make the table of sequences, the pools, and graphs of these `shapes` that are bound to both.

        `num_seqs` is how many sequences may get drafts.
        """
        config = self.config
        if self._head is not None:  # first, for their memory
            self._head = None
            del self.model_runner
        if config.enforce_eager:
            shapes = []

        groups = len(self.plan.groups)
        self.table = SequenceTable(
            config.max_num_seqs, max_model_len, self.model.spec, groups, config.block_size, self.ops.device
        )
        pools = Pools(self.plan, self.ops, num_blocks, config.block_size, num_states)
        self.model_runner = ModelRunner(self.model, self.ops, self.table, pools, shapes, None, pools.routed_experts)
        self._shapes = shapes
        self.capture_sampler()
        self.kv_bytes = pools.nbytes
        if isinstance(self.proposer, HeadProposer):
            self.proposer.pools = pools
        if self.proposer is not None:
            self.kv_bytes += self.proposer.allocate(self.table, num_blocks, num_seqs, shapes)

    def capture_sampler(self) -> None:
        """Its graphs hold the address of the output layer."""
        self._head = None  # first, for their memory
        captured = self._captured_sampler(self._shapes)
        self._head = TokenHead(
            self.model,
            self.table,
            self._parallel,
            self.sampler,
            captured,
            self.proposer,
            self.model_runner.pools.routed_experts,
        )

    def load_adapter(self, load: LoadAdapter) -> str | None:
        """Returns what is wrong, if the adapter cannot be used."""
        adapters = self.model.adapters
        assert adapters is not None
        bytes_before = adapters.allocated_bytes
        error = adapters.load(load.index, load.adapter)
        if adapters.allocated_bytes != bytes_before:
            self.model_runner.capture()
        return error

    def forget_cached(self) -> None:
        """What the worker keeps of earlier requests beside their KV."""
        self.model_runner.encoders.embeddings.clear()
        if self.proposer is not None:
            self.proposer.forget_answers()

    def must_wait(self, step: Step, running: PendingStep | None) -> bool:
        """Whether the running step must be finished before this one's `forward`."""
        if self.ops.host is not None and self.ops.host.is_used:
            return True  # this thread computes during `forward`, so the running step's tokens would come a step late
        if not step.max_drafts or not isinstance(running, TokenStep):
            return False
        if step.splices:  # images are laid out by the host's positions of all rows
            return True
        assert self.proposer is not None
        drafting = {step.seq_ids[row] for row, limit in step.max_drafts.items() if limit}
        return not self.proposer.drafts_ahead and running.samples_any(drafting)

    def forward(self, step: Step, running: PendingStep | None = None) -> PendingStep:
        """`running` is the step before, unless that is finished."""
        progress.tick()
        unfetched = None
        if step.max_drafts and isinstance(running, TokenStep):
            unfetched = running.unfetched({step.seq_ids[row] for row in step.max_drafts})
        self.table.update(step)
        self.model_runner.prepare(step)
        with self.table.ahead_of(unfetched):
            pending = self._begin(step)
            if step.seq_ids:
                states = self._final_states(pending, step)
                if self._parallel.is_last_stage:
                    pending.read(states)
        return pending

    def sample(self, pending: PendingStep) -> PendingStep:
        """The step before must be finished, as the sampler may read its tokens on the host."""
        pending.sample()
        if self.plan.max_drafts:
            self.model_runner.pools.state_positions.place(pending.rows)
        if isinstance(self.proposer, HeadProposer) and len(pending.rows):
            self.proposer.absorb(pending.rows)
            pending.fence = Fence(self.ops.device)
        return pending

    def _final_states(self, pending: PendingStep, step: Step) -> Tensor:
        rows = pending.rows
        if isinstance(self.proposer, HeadProposer):  # which reads those of all tokens
            states = self.model_runner.run(rows, np.arange(rows.num_tokens), step.splices)
            return self.proposer.tap(states, pending.wanted)
        return self.model_runner.run(rows, pending.wanted, step.splices)

    def _begin(self, step: Step) -> PendingStep:
        if self.model.pooler is not None:
            return VectorStep(step, self.table, self.model.pooler)
        assert self._head is not None
        return TokenStep(step, self._head)

    def _captured_sampler(self, shapes: list[Shape]) -> CapturedSampler | None:
        graphs = self.model_runner.graphs
        sizes = [shape.rows for shape in shapes if shape.decoding]
        if graphs is None or not sizes:
            return None
        if self.ops.name == "cpu":  # a recording of the C kernels cannot hold torch's own arithmetic
            return None
        # Workers that share a model compute logits together, and only one of them knows which rows are plain.
        if self.sampler is None or not self._parallel.is_alone:
            return None
        if speculation := self.config.speculation:  # each draft token is sampled too
            most = min(sizes[-1] * (1 + speculation.num_speculative_tokens), MAX_SAMPLED_WITH_DRAFTS)
            capped = {min(size, most) for size in MIXED_SIZES}
            sizes += sorted(size for size in capped if size > sizes[-1])
        table = self.table
        states = graphs.example_states()
        if isinstance(self.proposer, HeadProposer):
            states = states[:, : self.model.spec.hidden_size].contiguous()
        logits = self.model.logits
        return CapturedSampler(self.sampler, self.ops, logits, states, table.history, table.flat_history, sizes)
