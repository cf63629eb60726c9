"""A step of a model that embeds or classifies: the states of a prompt that ends give a vector, and no token."""

import numpy as np
from torch import Tensor

from tercet.core.protocol.messages import Pooling, PoolingInfo
from tercet.core.protocol.steps import Step, StepResult
from tercet.workers.layers.pooler import Pooler
from tercet.workers.step.rows import StepRows
from tercet.workers.step.sequence_table import SequenceTable
from tercet.workers.transfer import Array, Fence, download

NOT_FINITE = "The model's output is not finite. With float16, try dtype='bfloat16' or 'float32'."
TRIAL = Pooling("embed", use_activation=False)  # for the steps at start-up, which belong to no request


class VectorStep:
    """A `PendingStep`."""

    fence: Fence

    def __init__(self, step: Step, table: SequenceTable, pooler: Pooler) -> None:
        self.rows = StepRows(step)
        self._pooler = pooler
        self._device = table.device
        self._vectors: Tensor | None = None  # [prompts, size], on their way to the host
        # For each prompt that ends in this step: what its request asks for, and the positions that are pooled.
        self._asked: list[Pooling] = []
        self._spans: list[range] = []
        indexes = [np.zeros(0, np.int64)]
        for row in np.flatnonzero(self.rows.samples).tolist():
            sequence = table.sequences[step.seq_ids[row]]
            asked = sequence.pooling or TRIAL
            span = pooler.span(sequence.prompt_length, asked.skipped_tokens)
            self._asked.append(asked)
            self._spans.append(span)
            indexes.append(self.rows.indexes(row, span))
        self.wanted = np.concatenate(indexes)

    def read(self, states: Tensor) -> None:
        if self._spans:
            self._vectors = download(self._pooler(states, self._spans))

    def sample(self) -> None:
        self.fence = Fence(self._device)

    def finish(self) -> StepResult:
        self.fence.wait()
        result = StepResult()
        if self._vectors is None:
            return result
        vectors = self._vectors.numpy()
        finite = np.isfinite(vectors).all(axis=1)
        for entry, asked in enumerate(self._asked):
            if finite[entry]:
                result.vectors.append(_as_asked(vectors[entry], asked, self._pooler.info).astype("<f4").tobytes())
            else:
                result.vectors.append(b"")
                result.failures[entry] = NOT_FINITE
        return result


def _as_asked(vector: Array, asked: Pooling, model: PoolingInfo) -> Array:
    x = vector[: asked.dimensions or model.dimensions].astype(np.float64)
    match _activation(asked, model):
        case "normalize":
            return np.asarray(x / max(np.sqrt(np.square(x).sum()), 1e-12))
        case "sigmoid":
            return np.asarray(np.exp(-np.logaddexp(0, -x)))
        case "softmax":
            shares = np.exp(x - x.max())
            return np.asarray(shares / shares.sum())
    return x


def _activation(asked: Pooling, model: PoolingInfo) -> str | None:
    if asked.use_activation is None:
        return model.activation
    if not asked.use_activation:
        return None
    if model.activation is not None:
        return model.activation
    if asked.task == "embed":
        return "normalize"
    if model.size == 1:
        return "sigmoid"
    return "softmax"
