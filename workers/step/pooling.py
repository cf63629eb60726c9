"""Runs the steps of a model that embeds or classifies. A prompt's last position gives a vector, and no token."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tercet.core.protocol.messages import Pooling, PoolingInfo
from tercet.core.protocol.steps import Join, Step, StepResult
from tercet.workers import progress
from tercet.workers.models.bert import Bert
from tercet.workers.step.batch import StepRows
from tercet.workers.step.runner import Forward, PendingStep, Runner
from tercet.workers.transfer import Array, Fence, download, upload

NOT_FINITE = "The model's output is not finite. With float16, try dtype='bfloat16' or 'float32'."


class PendingVectors(NamedTuple):
    """A step's vectors, on their way to the host."""

    vectors: Tensor  # [prompts, size]
    asked: list[Pooling]
    model: PoolingInfo

    def fetch(self) -> StepResult:
        vectors = self.vectors.numpy()
        result = StepResult(failures=dict.fromkeys(np.flatnonzero(~np.isfinite(vectors).all(1)).tolist(), NOT_FINITE))
        for entry, (vector, asked) in enumerate(zip(vectors, self.asked, strict=True)):
            failed = entry in result.failures
            result.vectors.append(b"" if failed else _as_asked(vector, asked, self.model).astype("<f4").tobytes())
        return result


class PoolingRunner(Runner):
    @cached_property
    def _joins(self) -> dict[int, Join]:
        """By seq_id."""
        return {}

    def forward(self, step: Step) -> Forward:
        """Its `logits` are the vectors."""
        progress.tick()
        rows, model, pooler = StepRows(step), self.model, self.model.pooler
        assert pooler is not None
        self._joins.update((join.seq_id, join) for join in step.joins)
        ending = np.flatnonzero(rows.samples)
        joins = [self._joins[seq_id] for seq_id in rows.seq_ids[ending].tolist()]
        spans = [pooler.span(join.prompt_length, self._asked(join).skipped_tokens) for join in joins]
        wanted = None
        if sum(map(len, spans)) < len(rows.owners):
            places = [
                np.arange(span.start, span.stop) + at for span, at in zip(spans, rows.offsets[ending], strict=True)
            ]
            wanted = upload(np.concatenate(places or [[0]], dtype=np.int32), self.ops.device)

        if isinstance(model, Bert):
            pair_starts = [self._asked(join).pair_start for join in joins]
            states = model.encode([join.token_ids for join in joins], pair_starts, wanted)
        else:
            self._table.update(step)
            self.pools.copy(step)
            batch = rows.inputs(self._table).batch(max(step.counts), self.pools)
            batch.output_rows = wanted
            states = model.forward(batch, self.pools.kv)
        return Forward(step, rows, pooler(states, spans) if spans and self._parallel.is_last_stage else None, [])

    def sample(self, forward: Forward) -> PendingStep:
        pending, step = None, forward.step
        if forward.logits is not None and self.model.pooler is not None:
            ending = (seq_id for seq_id, samples in zip(step.seq_ids, step.samples, strict=True) if samples)
            asked = [self._asked(self._joins[seq_id]) for seq_id in ending]
            pending = PendingVectors(download(forward.logits), asked, self.model.pooler.info)
        return PendingStep(Fence(self.ops.device), pending, [], [], None, None)

    @staticmethod
    def _asked(join: Join) -> Pooling:
        """A trial step belongs to no request."""
        return join.pooling or Pooling("embed", use_activation=False)


def _as_asked(vector: Array, asked: Pooling, model: PoolingInfo) -> Array:
    x = vector[: asked.dimensions or model.dimensions].astype(np.float64)
    activation = None if asked.use_activation is False else model.activation
    if asked.use_activation and activation is None:
        activation = "normalize" if asked.task == "embed" else "sigmoid" if model.size == 1 else "softmax"
    result: Array = x
    if activation == "normalize":
        result = x / max(np.sqrt(np.square(x).sum()), 1e-12)
    elif activation == "sigmoid":
        result = np.exp(-np.logaddexp(0, -x))
    elif activation == "softmax":
        result = (shares := np.exp(x - x.max())) / shares.sum()
    return result
