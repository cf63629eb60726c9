"""Embedding, classifying and scoring: the requests for a call, and how their vectors become its results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar

from msgspec.structs import replace

from tercet.core.protocol.errors import GenerationError, InvalidRequestError
from tercet.core.protocol.messages import EngineInfo, PoolingInfo
from tercet.core.protocol.pooling import require_task
from tercet.frontend.inputs.pooling import Pair, PoolingOptions, PoolingPreparer
from tercet.frontend.inputs.prompts import PreparedRequest, Prompt
from tercet.frontend.inputs.tokenizer import TextEncoder
from tercet.frontend.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")
Vector: TypeAlias = "NDArray[np.float64]"

SIMILARITIES: dict[str, Callable[[Vector, Vector], float]] = {
    "cosine": lambda a, b: (a * b).sum() / max(math.sqrt((a * a).sum() * (b * b).sum()), 1e-24),
    "dot": lambda a, b: (a * b).sum(),
    "euclidean": lambda a, b: -math.sqrt(((a - b) ** 2).sum()),
    "manhattan": lambda a, b: -abs(a - b).sum(),
}


@dataclass
class PoolingCall(Generic[T]):
    requests: list[PreparedRequest]
    sources: list[tuple[int, ...]]  # for each result, the places of the requests that it is made of
    convert: Callable[..., T]  # takes their vectors

    def results(self, outputs: Sequence[RequestOutput]) -> list[PoolingRequestOutput[T]]:
        vectors = list(map(vector_of, outputs))
        return [
            PoolingRequestOutput(
                request_id=outputs[places[-1]].request_id,
                outputs=self.convert(*(vectors[place] for place in places)),
                prompt_token_ids=[token for place in places for token in outputs[place].prompt_token_ids],
                num_cached_tokens=sum(outputs[place].num_cached_tokens for place in places),
                num_truncated_tokens=sum(outputs[place].num_truncated_tokens for place in places),
            )
            for places in self.sources
        ]


def vector_of(output: RequestOutput) -> Vector:
    import numpy as np

    if output.vector is None:
        raise GenerationError("The request was aborted.")
    return np.frombuffer(output.vector, "<f4").astype(np.float64)


class PoolingTasks:
    """Each method tokenises and validates, or raises `InvalidRequestError`."""

    def __init__(self, info: EngineInfo, text: TextEncoder) -> None:
        self._info, self._text = info, text
        self._model = info.pooling or PoolingInfo(task="embed", size=0)  # without one, every task is refused
        self._prepare = PoolingPreparer(info, self._model, text).prepare

    def with_template(self, template: str | None) -> "PoolingTasks":
        """The tasks of a reranker whose pairs go through this chat template, as they do in vLLM."""
        model = self._model
        if not template or model.task != "classify":
            return self
        options = model.template_options | {"chat_template": template}
        model = replace(model, message_format=model.message_format or "flat", template_options=options)
        return PoolingTasks(replace(self._info, pooling=model), self._text)

    def embed(self, inputs: Sequence[Prompt], options: PoolingOptions) -> PoolingCall[EmbeddingOutput]:
        require_task(self._info, "embed")
        return _one_each(self._prepare(inputs, options, "input"), lambda vector: EmbeddingOutput(vector.tolist()))

    def classify(self, inputs: Sequence[Prompt | Pair], options: PoolingOptions) -> PoolingCall[ClassificationOutput]:
        require_task(self._info, "classify")
        labels = self._model.labels
        requests = self._prepare(inputs, options, "input")
        return _one_each(requests, lambda vector: ClassificationOutput(vector.tolist(), labels[vector.argmax()]))

    def score(
        self, queries: Sequence[str], documents: Sequence[str], options: PoolingOptions
    ) -> PoolingCall[ScoringOutput]:
        """One query against every document, or each against the document in its place."""
        require_task(self._info, "score")
        if len(queries) not in (1, len(documents)):
            raise InvalidRequestError(
                f"There are {len(queries):,} queries and {len(documents):,} documents. Give one query, or one for each."
            )
        if not all(isinstance(text, str) for text in (*queries, *documents)):
            raise InvalidRequestError("Queries and documents must be strings.")
        owners = [place % len(queries) for place in range(len(documents))]
        if self._model.task == "classify":
            pairs = [(queries[owner], document) for owner, document in zip(owners, documents, strict=True)]
            return _one_each(self._prepare(pairs, options, "documents"), lambda vector: ScoringOutput(vector.item()))

        requests = self._prepare(queries, replace(options, prompt_name=options.prompt_name or "query"), "queries")
        requests += self._prepare(documents, replace(options, prompt_name="document"), "documents")
        similarity = SIMILARITIES[self._model.similarity]
        sources: list[tuple[int, ...]] = [(owner, place) for place, owner in enumerate(owners, len(queries))]
        return PoolingCall(requests, sources, lambda a, b: ScoringOutput(float(similarity(a, b))))


def _one_each(requests: list[PreparedRequest], convert: Callable[[Vector], T]) -> PoolingCall[T]:
    return PoolingCall(requests, [(place,) for place in range(len(requests))], convert)
