"""Embeddings as Ollama, TEI and Cohere give them, and TEI's ranking. Each body becomes `PoolingOptions`."""

import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.fields import convert, honoured, present, unsupported
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.ollama.common import OllamaBody, nanoseconds
from tercet.frontend.api.responder import MAX_PROMPTS, new_id
from tercet.frontend.api.served import ServedModel
from tercet.frontend.outputs import RequestOutput
from tercet.frontend.tasks.pooling import endpoints
from tercet.frontend.tasks.pooling.calls import pooling_calls, vector_of
from tercet.frontend.tasks.pooling.endpoints import PoolingBody, VectorsResponder, read_pooling_body

SomeTexts = Annotated[list[str], Meta(min_length=1, max_length=MAX_PROMPTS)]


def _floats(output: RequestOutput) -> Any:
    return vector_of(output).tolist()


def _num_tokens(outputs: Sequence[RequestOutput]) -> int:
    return sum(output.num_prompt_tokens for output in outputs)


class OllamaEmbedBody(OllamaBody, kw_only=True):
    input: str | Annotated[list[str], Meta(max_length=MAX_PROMPTS)] = ""
    truncate: Annotated[bool, doc("Cut a text that is over the model's limit, as Ollama does.")] = True
    dimensions: int = 0


class OllamaEmbeddingBody(OllamaBody, kw_only=True):
    prompt: str = ""


def ollama_embed(model: ServedModel, given: Any, load_seconds: float) -> VectorsResponder:
    began = time.monotonic()
    body = convert(honoured(given, OllamaEmbedBody), OllamaEmbedBody)
    fields = {"truncate": body.truncate, "dimensions": body.dimensions or None, "use_activation": True}

    def reply(outputs: Sequence[RequestOutput]) -> Json:
        return {
            "model": body.model or model.names[0],
            "embeddings": list(map(_floats, outputs)),
            "total_duration": nanoseconds(load_seconds + time.monotonic() - began),
            "load_duration": nanoseconds(load_seconds),
            "prompt_eval_count": _num_tokens(outputs),
        }

    return _ollama_responder(model, body, body.input, fields, reply)


def ollama_embedding(model: ServedModel, given: Any) -> VectorsResponder:
    """The older route, for one text."""
    body = convert(honoured(given, OllamaEmbeddingBody), OllamaEmbeddingBody)

    def reply(outputs: Sequence[RequestOutput]) -> Json:
        return {"embedding": _floats(outputs[0]) if outputs else []}

    return _ollama_responder(model, body, body.prompt, {}, reply)


def _ollama_responder(
    model: ServedModel,
    body: OllamaBody,
    texts: str | list[str],
    fields: Json,
    reply: Callable[[Sequence[RequestOutput]], Json],
) -> VectorsResponder:
    """Without a text it only loads the model. Clients send their sampler's options, which bear on no vector."""
    options = read_pooling_body(model, "embed", fields | {"model": body.model}, PoolingBody)
    if isinstance(texts, str):
        texts = [texts] if texts else []
    return VectorsResponder(pooling_calls(model.engine).embed(texts, options).requests, reply)


class TeiEmbedBody(PoolingBody, kw_only=True):
    inputs: Annotated[str | list[Any], doc("A text or its token ids, or a list of either.")]
    use_activation: Annotated[bool, doc("Whether to normalise. It may be named normalize.")] = True


class TeiRerankBody(PoolingBody, kw_only=True):
    query: str
    texts: SomeTexts
    return_text: bool = False
    raw_scores: Annotated[bool, doc("Give a reranker's logits, and not their sigmoid.")] = False


def tei_embed(model: ServedModel, given: Any) -> VectorsResponder:
    body = read_pooling_body(model, "embed", _from_tei(given), TeiEmbedBody)
    call = pooling_calls(model.engine).embed(endpoints.as_inputs(body.inputs, "inputs"), body)
    return VectorsResponder(call.requests, lambda outputs: list(map(_floats, outputs)))


def rerank(model: ServedModel, given: Any) -> VectorsResponder:
    """Jina and TEI both have /rerank, and TEI's body is the one with `texts`."""
    if "texts" not in present(given):
        return endpoints.rerank(model, given)
    body = read_pooling_body(model, "score", _from_tei(given), TeiRerankBody)
    if body.use_activation is None:  # TEI applies the sigmoid even if the model's own files ask for none
        body.use_activation = not body.raw_scores
    call = endpoints.score_pairs(model, [body.query], body.texts, body)

    def reply(outputs: Sequence[RequestOutput]) -> list[Json]:
        ranked: list[Json] = []
        for index, score in endpoints.ranking(call.results(outputs)):
            ranked.append({"index": index, "score": score})
            if body.return_text:
                ranked[-1]["text"] = body.texts[index]
        return ranked

    return VectorsResponder(call.requests, reply)


def _from_tei(given: Any) -> Json:
    fields = present(given)
    if isinstance(side := fields.get("truncation_direction"), str):
        del fields["truncation_direction"]
        fields.setdefault("truncation_side", side.lower())
    return fields


def _bits(output: RequestOutput) -> Any:
    """Eight signs in a byte, the first in its highest bit."""
    import numpy as np

    return np.packbits(vector_of(output) > 0).astype(int)


# Cohere's int8 and uint8 need ranges that only its own models come with.
COHERE_TYPES: dict[str, Callable[[RequestOutput], Any]] = {
    "float": _floats,
    "base64": endpoints.in_base64,
    "ubinary": lambda output: _bits(output).tolist(),
    "binary": lambda output: (_bits(output) - 128).tolist(),
}
COHERE_CUTS: dict[str, Json] = {
    "NONE": {"truncate": False},
    "START": {"truncate": True, "truncation_side": "left"},
    "END": {"truncate": True},
}
COHERE_PROMPTS = {"search_query": "query", "search_document": "document"}


class CohereEmbedBody(PoolingBody, kw_only=True):
    texts: SomeTexts
    input_type: Annotated[
        Literal["search_query", "search_document", "classification", "clustering"] | None,
        doc("The first two choose the model's instruction for queries or documents."),
    ] = None
    embedding_types: Annotated[list[Literal["float", "base64", "binary", "ubinary"]], Meta(max_length=8)] = field(
        default_factory=list
    )


def cohere_embed(model: ServedModel, given: Any, version: int) -> VectorsResponder:
    body = read_pooling_body(model, "embed", _from_cohere(given), CohereEmbedBody)
    body.prompt_name = body.prompt_name or COHERE_PROMPTS.get(body.input_type or "")
    call = pooling_calls(model.engine).embed(body.texts, body)

    def reply(outputs: Sequence[RequestOutput]) -> Json:
        by_type = {name: list(map(COHERE_TYPES[name], outputs)) for name in body.embedding_types or ["float"]}
        is_plain = version == 1 and not body.embedding_types
        return {
            "id": new_id("embed"),
            "response_type": "embeddings_floats" if is_plain else "embeddings_by_type",
            "embeddings": by_type["float"] if is_plain else by_type,
            "texts": body.texts,
            "meta": {"api_version": {"version": str(version)}, "billed_units": {"input_tokens": _num_tokens(outputs)}},
        }

    return VectorsResponder(call.requests, reply)


def _from_cohere(given: Any) -> Json:
    fields = present(given)
    if fields.get("inputs"):
        raise InvalidRequestError("inputs is not supported here, as these models embed only text. Give texts.")
    cut = fields.pop("truncate", "END")
    if not isinstance(cut, str) or cut not in COHERE_CUTS:
        raise InvalidRequestError(f"truncate must be one of {', '.join(COHERE_CUTS)}.")
    if "max_tokens" in fields:
        if cut == "NONE":
            raise unsupported("With truncate set to NONE, max_tokens")
        fields["truncate_prompt_tokens"] = fields.pop("max_tokens")
    return COHERE_CUTS[cut] | fields
