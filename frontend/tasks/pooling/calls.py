"""Embedding, classifying and scoring: the requests for a call, and how their vectors become its results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar

from msgspec.structs import replace

from tercet.core.protocol.errors import GenerationError, InvalidRequestError
from tercet.core.protocol.messages import EngineInfo, PoolingInfo
from tercet.core.protocol.pooling import require_task
from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.task import Submit, Task
from tercet.frontend.inputs.prompts import PreparedRequest, Prompt
from tercet.frontend.inputs.tokenizer import TextEncoder
from tercet.frontend.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from tercet.frontend.tasks.pooling.preparer import Pair, PoolingOptions, PoolingPreparer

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

    def task(self) -> Task[list[PoolingRequestOutput[T]]]:
        outputs = yield Submit(self.requests)
        return self.results(outputs)

    def results(self, outputs: Sequence[RequestOutput]) -> list[PoolingRequestOutput[T]]:
        vectors = list(map(vector_of, outputs))
        results = []
        for places in self.sources:
            parts = [outputs[place] for place in places]
            result = PoolingRequestOutput(
                request_id=parts[-1].request_id,
                outputs=self.convert(*(vectors[place] for place in places)),
                prompt_token_ids=[token for part in parts for token in part.prompt_token_ids],
                num_cached_tokens=sum(part.num_cached_tokens for part in parts),
                weight_version=parts[-1].weight_version,
                num_truncated_tokens=sum(part.num_truncated_tokens for part in parts),
            )
            results.append(result)
        return results


def vector_of(output: RequestOutput) -> Vector:
    import numpy as np

    if output.vector is None:
        raise GenerationError("The request was aborted.")
    return np.frombuffer(output.vector, "<f4").astype(np.float64)


class PoolingCalls:
    """Each method tokenises and validates, or raises `InvalidRequestError`."""

    def __init__(self, info: EngineInfo, text: TextEncoder) -> None:
        self._info = info
        self._model = info.pooling or PoolingInfo(task="embed", size=0)  # without one, every task is refused
        self._prepare = PoolingPreparer(info, self._model, text).prepare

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

        for_queries = replace(options, prompt_name=options.prompt_name or "query")
        requests = self._prepare(queries, for_queries, "queries")
        requests += self._prepare(documents, replace(options, prompt_name="document"), "documents")
        similarity = SIMILARITIES[self._model.similarity]
        sources: list[tuple[int, ...]] = [(owner, place) for place, owner in enumerate(owners, len(queries))]
        return PoolingCall(requests, sources, lambda a, b: ScoringOutput(float(similarity(a, b))))


def pooling_calls(engine: Engine, template: str | None = None) -> PoolingCalls:
    """A reranker's pairs go through the chat template, if one is given, as they do in vLLM."""
    return engine.shared(_with_template, template)


def _with_template(engine: Engine, template: str | None) -> PoolingCalls:
    info = engine.info
    model = info.pooling
    if template and model and model.task == "classify":
        options = model.template_options | {"chat_template": template}
        model = replace(model, message_format=model.message_format or "flat", template_options=options)
        info = replace(info, pooling=model)
    return PoolingCalls(info, engine.text_encoder)


def _one_each(requests: list[PreparedRequest], convert: Callable[[Vector], T]) -> PoolingCall[T]:
    return PoolingCall(requests, [(place,) for place in range(len(requests))], convert)
