"""`embed`, `classify` and `score`, as `LLM` and `AsyncLLM` have them."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from tercet.frontend.engine.handle import Engine
from tercet.frontend.engine.pooling import PoolingCall
from tercet.frontend.inputs.pooling import Pair, PoolingOptions, PoolingParams
from tercet.frontend.inputs.prompts import Prompt
from tercet.frontend.llm.base import as_list, with_progress
from tercet.frontend.outputs import ClassificationOutput, EmbeddingOutput, PoolingRequestOutput, ScoringOutput

T = TypeVar("T")
Task = Callable[..., PoolingCall[T]]
Texts = str | Iterable[str]


class PoolingMethods:
    _engine: Engine

    def embed(
        self, prompts: Prompt | Iterable[Prompt], pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """One embedding for each text, in order. The options are those of `generate`, and `PoolingParams`' fields."""
        return self._pool(self._engine.pooling.embed, [prompts], pooling_params, **options)

    def classify(
        self, prompts: Prompt | Iterable[Prompt | Pair], pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """As `embed`, for the probability of each class. An entry of a list may be a pair of texts."""
        return self._pool(self._engine.pooling.classify, [prompts], pooling_params, **options)

    def score(
        self, queries: Texts, documents: Texts, pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """As `embed`, for how well each document suits the one query, or the query in its place."""
        return self._pool(self._engine.pooling.score, [queries, documents], pooling_params, **options)

    def _pool(
        self, task: Task[T], inputs: list[Any], params: PoolingParams | None, use_tqdm: bool = False, **options: Any
    ) -> list[PoolingRequestOutput[T]]:
        call = task(*map(as_list, inputs), PoolingOptions.of(params, options))
        with contextlib.closing(self._engine.as_completed(call.requests)) as ended:
            counted = with_progress(ended, len(call.requests), "Reading") if use_tqdm else ended
            results = {index: stream.snapshot() for index, stream in counted}
        return call.results([results[index] for index in range(len(results))])


class AsyncPoolingMethods:
    _engine: Engine

    async def embed(
        self, prompts: Prompt | Iterable[Prompt], pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        return await self._pool(self._engine.pooling.embed, [prompts], pooling_params, options)

    async def classify(
        self, prompts: Prompt | Iterable[Prompt | Pair], pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        return await self._pool(self._engine.pooling.classify, [prompts], pooling_params, options)

    async def score(
        self, queries: Texts, documents: Texts, pooling_params: PoolingParams | None = None, **options: Any
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        return await self._pool(self._engine.pooling.score, [queries, documents], pooling_params, options)

    async def _pool(
        self, task: Task[T], inputs: list[Any], params: PoolingParams | None, options: Mapping[str, Any]
    ) -> list[PoolingRequestOutput[T]]:
        call = await asyncio.to_thread(task, *map(as_list, inputs), PoolingOptions.of(params, options))
        with contextlib.ExitStack() as running:
            streams = [running.enter_context(self._engine.submit(each, wait_for_room=True)) for each in call.requests]
            return call.results([await stream.wait() for stream in streams])
