"""vLLM's routes with token ids in and out: /inference/v1/generate, and /v1/chat/completions/render for its images.

A caller passes `features` from the second to the first unread. Here they hold the images as they were sent, and not
pixels, so they are checked like any other image.

A sampling mask is the tokens that had a chance. With processed logprobs those are the best tokens whose logprob is
finite, so the engine is only asked for enough of the best.
"""

import hashlib
import itertools
import math
import time
import uuid
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import EngineInfo, Int64
from tercet.core.protocol.params import GREEDY_TEMPERATURE, SamplingParams
from tercet.frontend.api.fields import Label, read_body, unsupported
from tercet.frontend.api.generation_settings import Salt
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.openai import chat_completions
from tercet.frontend.api.openai.choices import all_floored, usage_of
from tercet.frontend.api.responder import GenerationResponder, best_first, floored, with_default_length
from tercet.frontend.api.served import ServedModel
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import CompletionOutput, Logprobs, RequestOutput, npy_in_base64

DEFAULT_MAX_TOKENS = 16
ROOM_FOR_TIES = 16  # top-k keeps the tokens that tie with its last
NEEDS_TOP_K = "This server returns sampling masks, so a request must sample, with a top_k and a temperature above 0."
# vLLM's fields that would change the reply, each with its value that changes nothing.
UNSUPPORTED = {
    "stream": False,
    "output_mode": "tokens",
    "return_prompt_features": False,
    **dict.fromkeys(("content_parts", "mm_processor_kwargs", "kv_transfer_params", "ec_transfer_params")),
}


class Features(Struct):
    kwargs_data: dict[str, list[str]]


class TokenIdsBody(Struct, kw_only=True):
    token_ids: Annotated[list[int], Meta(min_length=1), doc("The prompt. Nothing is added to it.")]
    sampling_params: Annotated[Json, doc("The fields of SamplingParams.")] = {}
    features: Annotated[Features | None, doc("The prompt's images, from /v1/chat/completions/render.")] = None
    model: str = ""
    request_id: Label | None = None
    return_token_ids: Annotated[bool, doc("Add the prompt's ids to the reply.")] = False
    cache_salt: Salt = ""
    priority: Int64 = 0


def generate(model: ServedModel, given: Any, with_masks: bool) -> "TokenIdsResponder":
    if isinstance(given, dict):
        for name, neutral in UNSUPPORTED.items():
            if given.get(name) not in (None, neutral):
                raise unsupported(name)
        given = {name: value for name, value in given.items() if name not in UNSUPPORTED}
    body = read_body(given, TokenIdsBody)
    settings = {name: value for name, value in body.sampling_params.items() if name != "output_kind"}
    asked = read_body(settings, SamplingParams, "sampling_params.")
    prompt = {"prompt_token_ids": body.token_ids, "multi_modal_data": body.features and body.features.kwargs_data}
    adapter = model.adapter(body.model)

    def prepare(params: SamplingParams) -> PreparedRequest:
        return model.engine.prepare(
            prompt, params, priority=body.priority, cache_salt=body.cache_salt, lora_request=adapter
        )

    params = asked
    if with_masks:
        params = replace(asked, logprobs=max(asked.logprobs or 0, _mask_room(asked, model.engine.info)))
    request = with_default_length(prepare, params, DEFAULT_MAX_TOKENS)
    if with_masks and (request.resolved.temperature or 0) <= GREEDY_TEMPERATURE:  # it may be the checkpoint's
        raise InvalidRequestError(NEEDS_TOP_K)
    return TokenIdsResponder(model, body, request, asked.logprobs, with_masks)


def _mask_room(params: SamplingParams, info: EngineInfo) -> int:
    """How many of the best tokens hold all that have a chance."""
    if info.logprobs_mode != "processed_logprobs":
        raise InvalidRequestError("return_sampling_mask needs a model with the logprobs_mode processed_logprobs.")
    top_k = params.top_k or 0
    if top_k <= 0 or params.use_beam_search:
        raise InvalidRequestError(NEEDS_TOP_K)
    room = top_k + ROOM_FOR_TIES
    if room > info.max_logprobs:
        raise InvalidRequestError(f"Sampling masks for a top_k of {top_k} need a server with max_logprobs {room}.")
    return room


class TokenIdsResponder(GenerationResponder):
    def __init__(
        self, model: ServedModel, body: TokenIdsBody, request: PreparedRequest, num_best: int | None, with_masks: bool
    ) -> None:
        gives_prompt = body.return_token_ids or request.params.prompt_logprobs is not None
        super().__init__([request], stream=False, prompt_copies=int(gives_prompt))
        self._name = model.reply_name(body.model)
        self._body = body
        self._num_best = num_best
        self._with_masks = with_masks

    def response(self, outputs: Sequence[RequestOutput]) -> Json:
        (result,) = outputs
        reply = {
            "request_id": self._body.request_id or uuid.uuid4().hex,
            "model": self._name,
            "created": int(time.time()),
            "choices": [self._choice(result, output) for output in result.outputs],
            "usage": usage_of(outputs),
        }
        if self._body.return_token_ids:
            reply["prompt_token_ids"] = result.encoder_prompt_token_ids or result.prompt_token_ids
        if result.prompt_logprobs is not None:
            reply["prompt_logprobs"] = list(map(all_floored, result.prompt_logprobs))
        return reply

    def _choice(self, result: RequestOutput, output: CompletionOutput) -> Json:
        choice: Json = {
            "index": output.index,
            "token_ids": output.token_ids,
            "logprobs": None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            "weight_versions": _version_spans(result, output),
        }
        if self._num_best is not None:
            choice["logprobs"] = {"content": list(map(self._with_best, output.token_ids, output.logprobs or ()))}
        if self._with_masks:
            choice["sampling_mask"] = list(map(_possible_ids, output.logprobs or ()))
        if output.routed_experts is not None:
            choice["routed_experts"] = npy_in_base64(output.routed_experts)
        return choice

    def _with_best(self, token_id: int, entries: Logprobs) -> Json:
        best = [_scored(each, entries) for each in best_first(entries)[: self._num_best]]
        return _scored(token_id, entries) | {"top_logprobs": best}


def _scored(token_id: int, entries: Logprobs) -> Json:
    return {"token_id": token_id, "logprob": floored(entries[token_id]), "rank": entries[token_id].rank}


def _possible_ids(entries: Logprobs) -> list[int]:
    return sorted(token_id for token_id, entry in entries.items() if entry.logprob > -math.inf)


def _version_spans(result: RequestOutput, output: CompletionOutput) -> list[Json]:
    starts = output.weight_versions or [(0, result.weight_version)]
    ends = [start for start, _ in starts[1:]] + [len(output.token_ids)]
    return [{"version": name, "start": start, "end": end} for (start, name), end in zip(starts, ends, strict=True)]


def render(model: ServedModel, given: Any) -> Json:
    """A chat's prompt, as a body for `generate`."""
    (request,) = chat_completions.respond(model, given).requests
    ids = request.prompt_token_ids
    rendered: Json = {"model": model.reply_name(given.get("model") or ""), "token_ids": ids, "features": None}
    if request.request.images:
        urls = _image_urls(given["messages"])
        rendered["features"] = {
            "mm_hashes": {"image": [hashlib.sha256(url.encode()).hexdigest() for url in urls]},
            "mm_placeholders": {"image": _runs_of(model.engine.info.image_token_id, ids)},
            "kwargs_data": {"image": urls},
        }
    return rendered


def _image_urls(messages: list[Json]) -> list[str]:
    urls = []
    for message in messages:
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            match part:
                case str() | {"type": "text"}:
                    pass
                case {"image_url": {"url": str(url)} | str(url)} if url.startswith("data:"):
                    urls.append(url)
                case _:
                    raise InvalidRequestError("This route takes an image only as an image_url with a data URL.")
    return urls


def _runs_of(token_id: int | None, ids: list[int]) -> list[Json]:
    runs = []
    offset = 0
    for each, repeats in itertools.groupby(ids):
        length = len(list(repeats))
        if each == token_id:
            runs.append({"offset": offset, "length": length})
        offset += length
    return runs
