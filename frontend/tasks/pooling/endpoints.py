"""Embeddings in OpenAI's form, reranking in Jina's and Cohere's, and vLLM's /score and /classify."""

import base64
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from tercet.core.config import Count, doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.pooling import require_task
from tercet.frontend.api.fields import honoured, present, read, unsupported
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.responder import MAX_PROMPTS, Responder, Summary, new_id
from tercet.frontend.api.served import ServedModel
from tercet.frontend.engine.task import Task, run_requests
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import PoolingRequestOutput, RequestOutput, ScoringOutput
from tercet.frontend.tasks.pooling.calls import PoolingCall, pooling_calls
from tercet.frontend.tasks.pooling.preparer import PoolingOptions

B = TypeVar("B", bound="PoolingBody")
Texts = str | Annotated[list[str], Meta(min_length=1, max_length=MAX_PROMPTS)]
Entries = Callable[[Sequence[RequestOutput]], list[Json]]

MAX_QUERY_COPIES = 1 << 25  # characters: a reranker's input has the query once for each document
# Other servers' names for our fields, and their settings that we lack.
OTHER_NAMES = {
    **dict.fromkeys(("normalize", "normalized", "activation", "softmax"), "use_activation"),
    **dict.fromkeys(("output_dimension", "truncate_dim"), "dimensions"),
    "truncation": "truncate",
    "text_1": "queries",
    "text_2": "documents",
    "top_k": "top_n",
}
UNSUPPORTED = ("instruction", "task", "late_chunking", "rank_fields", "raw_scores")
NUMBER_TYPE_FIELDS = ("embed_dtype", "embedding_type", "output_dtype", "endianness")
PLAIN_NUMBER_TYPES = (None, "float", "float32", "native", "little")


class PoolingBody(PoolingOptions, kw_only=True, forbid_unknown_fields=False):
    model: Annotated[str, doc("One of the names that the model is served under. It may be left out.")] = ""


class InputBody(PoolingBody, kw_only=True):
    input: Annotated[str | list[Any], doc("A text or its token ids, or a list of either.")]

    @property
    def inputs(self) -> list[Any]:
        return as_inputs(self.input, "input")


class EmbeddingsBody(InputBody, kw_only=True):
    encoding_format: Annotated[Literal["float", "base64"], doc("base64 holds little-endian float32.")] = "float"
    input_type: Annotated[
        Literal["query", "search_query", "document", "search_document", "passage"] | None,
        doc("Another way to set prompt_name to query or document."),
    ] = None


class ScoreBody(PoolingBody, kw_only=True):
    queries: Annotated[Texts, doc("One query, or one for each document. It may be named text_1.")]
    documents: Annotated[Texts, doc("It may be named text_2.")]


class Document(Struct):
    text: str


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(min_length=1, max_length=MAX_PROMPTS)]
    top_n: Annotated[Count | Literal[0], doc("Return only so many of the best documents. 0 returns all.")] = 0
    return_documents: Annotated[bool, doc("Repeat each document's text in its result.")] = True
    truncate: Annotated[bool, doc("Cut a document that is over the model's limit, as Jina and Cohere do.")] = True


class VectorsResponder(Responder[list[RequestOutput]]):
    """Its task ends with the bare vectors, since a large reply is built off the event loop."""

    def __init__(self, requests: list[PreparedRequest], reply: Callable[[Sequence[RequestOutput]], Any]) -> None:
        self.requests = requests
        self._reply = reply

    def task(self) -> Task[list[RequestOutput]]:
        return run_requests(self.requests)

    def reply_weight(self, result: list[RequestOutput]) -> int:
        num_bytes = sum(len(output.vector or b"") for output in result)
        return num_bytes // 16  # four numbers take about as long to write as a token

    def response(self, outputs: Sequence[RequestOutput]) -> Any:
        return self._reply(outputs)

    def summary(self, result: list[RequestOutput], info: EngineInfo) -> Summary:
        truncated = any(output.num_truncated_tokens for output in result)
        return Summary(truncated=truncated, met_the_limit=truncated)

    def flat_record(self, result: list[RequestOutput]) -> Json:
        return {"results": self._reply(result)}


class PoolingResponder(VectorsResponder):
    """For a reply in the form of OpenAI's lists."""

    def __init__(self, model: str, requests: list[PreparedRequest], entries: Entries, key: str = "data") -> None:
        """`entries` makes the reply's list, which stands under `key`."""
        super().__init__(requests, self._list)
        self._model = model
        self._entries = entries
        self._key = key

    def _list(self, outputs: Sequence[RequestOutput]) -> Json:
        tokens = sum(output.num_prompt_tokens for output in outputs)
        truncated = sum(output.num_truncated_tokens for output in outputs)
        return {
            "id": new_id("pool"),
            "object": "list",
            "created": int(time.time()),
            "model": self._model,
            self._key: self._entries(outputs),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "truncated_tokens": truncated},
        }

    def flat_record(self, result: list[RequestOutput]) -> Json:
        """The fields of a row's one embedding, class or score stand in the record itself."""
        entries = self._entries(result)
        if self._key == "data" and len(entries) == 1:
            record = {name: value for name, value in entries[0].items() if name not in ("object", "index")}
        else:
            record = {self._key: entries}
        return record | {"prompt_tokens": sum(output.num_prompt_tokens for output in result)}


def embeddings(model: ServedModel, fields: Any) -> PoolingResponder:
    body = read_pooling_body(model, "embed", fields, EmbeddingsBody)
    if body.input_type:
        if body.prompt_name:
            raise InvalidRequestError("input_type means prompt_name. Give only one of them.")
        body = replace(body, prompt_name="query" if body.input_type.endswith("query") else "document")
    call = pooling_calls(model.engine).embed(body.inputs, body)

    def entries(outputs: Sequence[RequestOutput]) -> list[Json]:
        vectors: list[Any]
        if body.encoding_format == "base64":
            vectors = list(map(in_base64, outputs))
        else:
            vectors = [result.outputs.embedding for result in call.results(outputs)]
        return [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]

    return PoolingResponder(model.names[0], call.requests, entries)


def classify(model: ServedModel, fields: Any) -> PoolingResponder:
    body = read_pooling_body(model, "classify", fields, InputBody)
    call = pooling_calls(model.engine).classify(body.inputs, body)

    def entries(outputs: Sequence[RequestOutput]) -> list[Json]:
        classes = [result.outputs for result in call.results(outputs)]
        return [
            {"index": index, "label": each.label, "probs": each.probs, "num_classes": each.num_classes}
            for index, each in enumerate(classes)
        ]

    return PoolingResponder(model.names[0], call.requests, entries)


def score(model: ServedModel, fields: Any) -> PoolingResponder:
    body = read_pooling_body(model, "score", fields, ScoreBody)
    queries, documents = ([texts] if isinstance(texts, str) else texts for texts in (body.queries, body.documents))
    call = score_pairs(model, queries, documents, body)

    def entries(outputs: Sequence[RequestOutput]) -> list[Json]:
        results = enumerate(call.results(outputs))
        return [{"object": "score", "index": index, "score": result.outputs.score} for index, result in results]

    return PoolingResponder(model.names[0], call.requests, entries)


def rerank(model: ServedModel, fields: Any) -> PoolingResponder:
    body = read_pooling_body(model, "score", fields, RerankBody)
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    call = score_pairs(model, [body.query], texts, body)

    def entries(outputs: Sequence[RequestOutput]) -> list[Json]:
        best = ranking(call.results(outputs))[: body.top_n or None]
        ranked: list[Json] = [{"index": index, "relevance_score": score} for index, score in best]
        if body.return_documents:
            for entry in ranked:
                entry["document"] = {"text": texts[entry["index"]]}
        return ranked

    return PoolingResponder(model.names[0], call.requests, entries, "results")


def in_base64(output: RequestOutput) -> str:
    """Its vector, as little-endian float32."""
    return base64.b64encode(output.vector or b"").decode()


def as_inputs(given: str | list[Any], name: str) -> list[Any]:
    """A field that holds a text or its token ids, or a list of either."""
    is_one = isinstance(given, str) or (given and isinstance(given[0], int))
    inputs = [given] if is_one else list(given)
    if not 1 <= len(inputs) <= MAX_PROMPTS:
        raise InvalidRequestError(f"{name} takes 1 to {MAX_PROMPTS:,} entries, not {len(inputs):,}.")
    return inputs


def ranking(results: Sequence[PoolingRequestOutput[ScoringOutput]]) -> list[tuple[int, float]]:
    """Each document's place and score, best first."""
    scores = [result.outputs.score for result in results]
    return sorted(enumerate(scores), key=lambda entry: -entry[1])


def score_pairs(
    model: ServedModel, queries: list[str], documents: list[str], body: PoolingBody
) -> PoolingCall[ScoringOutput]:
    if len(queries) == 1 and len(queries[0]) * len(documents) > MAX_QUERY_COPIES:
        raise InvalidRequestError(
            f"The query's characters times the documents may be at most {MAX_QUERY_COPIES:,}. Shorten the query."
        )
    return pooling_calls(model.engine, model.own_template).score(queries, documents, body)


def read_pooling_body(model: ServedModel, task: str, given: Any, kind: type[B]) -> B:
    require_task(model.engine.info, task)
    fields = present(given)
    for theirs, ours in OTHER_NAMES.items():
        if theirs in fields and ours in kind.__struct_fields__:
            value = fields.pop(theirs)
            if fields.setdefault(ours, value) != value:
                raise InvalidRequestError(f"{theirs} means {ours}, which has another value. Give only one of them.")
    refused = [name for name in (*UNSUPPORTED, "stream") if fields.get(name) and name not in kind.__struct_fields__]
    refused += [name for name in NUMBER_TYPE_FIELDS if fields.get(name) not in PLAIN_NUMBER_TYPES]
    refused += [name for name in ("input_type",) if name in fields and name not in kind.__struct_fields__]
    if refused:
        raise unsupported(refused[0])
    body = read(honoured(fields, kind), kind)
    model.check_name(body.model)
    return body
