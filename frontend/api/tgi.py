"""The API of Text Generation Inference."""

import functools
import re
import secrets
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any, NotRequired, TypedDict

from msgspec import Meta, Struct, field

from tercet.core.config import Count
from tercet.core.protocol.errors import InvalidRequestError, TercetError
from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.params import MAX_SEQUENCES, MAX_STOP_STRINGS, Natural, SamplingParams, Width
from tercet.frontend.api.fields import honoured, read
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.openai.service import OpenAI
from tercet.frontend.api.replies.formats import from_format
from tercet.frontend.api.responder import (
    MAX_PROMPTS,
    GenerationResponder,
    Refusal,
    best_first,
    floored,
    status_of,
    with_default_length,
)
from tercet.frontend.engine.detokenizer import Detokenizer
from tercet.frontend.engine.handle import Engine
from tercet.frontend.inputs.markers import unbroken
from tercet.frontend.outputs import CompletionOutput, Logprobs, RequestOutput

DEFAULT_MAX_NEW_TOKENS = 100
MAX_TOKENIZED_BYTES = 1 << 20  # less than for ids alone, since each token becomes an object
INLINE_IMAGE = re.compile(r"!\[\]\((data|https?):")  # how TGI's prompts hold a picture
# The engine's names for settings, as they stand in its errors, and TGI's.
FIELD_NAMES = {"max_tokens": "max_new_tokens", "truncate_prompt_tokens": "truncate"}
ERROR_TYPES = {424: "generation", 429: "overloaded", 503: "incomplete_generation"}


class Parameters(Struct, kw_only=True):
    do_sample: bool = False
    max_new_tokens: Count | None = None
    stop: str | list[str] = []
    return_full_text: bool = False
    temperature: Annotated[float, Meta(gt=0)] = 1.0
    top_k: Natural = 0
    top_p: float = 1.0
    typical_p: float = 1.0
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    truncate: Count | None = None
    best_of: Width = 1
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Natural = 0
    grammar: Json = {}
    adapter_id: str = ""


class GenerateBody(Struct, kw_only=True):
    inputs: Annotated[str, Meta(min_length=1)]
    parameters: Parameters = field(default_factory=Parameters)
    stream: bool = False


class Generated(TypedDict):
    generated_text: str
    details: NotRequired[Json]


class GeneratedToken(Struct, gc=False):
    id: int
    text: str
    logprob: float | None
    special: bool


class TextToken(Struct, gc=False):
    id: int
    text: str
    start: int  # in characters
    stop: int


class ChatTokens(TypedDict):
    tokenize_response: list[TextToken]
    templated_text: str


def error_reply(error: TercetError) -> tuple[int, Json]:
    status = status_of(error, invalid=422)
    return status, {"error": str(error), "error_type": ERROR_TYPES.get(status, "validation")}


def describe(info: EngineInfo, name: str, validation_workers: int) -> Json:
    return {
        "model_id": name,
        "model_sha": info.revision,
        "model_dtype": info.dtype,
        "model_device_type": info.device.partition(":")[0],
        "model_pipeline_tag": "text2text-generation" if info.encoder else "text-generation",
        "max_concurrent_requests": info.max_queued_requests,
        "max_best_of": min(MAX_SEQUENCES, info.max_num_seqs),
        "max_stop_sequences": MAX_STOP_STRINGS,
        "max_input_tokens": info.max_encoder_len if info.encoder == "text" else info.max_model_len - 1,
        "max_total_tokens": info.max_model_len,
        "max_client_batch_size": MAX_PROMPTS,
        "validation_workers": validation_workers,
        "router": "tercet",
        "sha": None,
        "docker_label": None,
        "version": version("tercet"),
    }


def tokenize(engine: Engine, text: str, add_special_tokens: bool = True) -> list[TextToken]:
    if not getattr(engine.tokenizer, "is_fast", False):
        raise Refusal(404, "This model's tokenizer cannot tell where tokens lie. Send /tokenize a prompt, for the ids.")
    if len(text.encode()) > MAX_TOKENIZED_BYTES:
        raise Refusal(413, f"At most {MAX_TOKENIZED_BYTES:,} bytes are tokenised at once. Send parts.")
    plain, spans = unbroken(text), engine.token_spans(text, add_special_tokens)
    return [TextToken(token_id, plain[start:stop], start, stop) for token_id, start, stop in spans]


def chat_tokenize(api: OpenAI, fields: Any) -> ChatTokens:
    text, add_special_tokens = api.chat_text(fields)
    return {"tokenize_response": tokenize(api.engine, text, add_special_tokens), "templated_text": unbroken(text)}


class GenerateResponder(GenerationResponder):
    def __init__(self, api: OpenAI, fields: Any, stream: bool | None = None) -> None:
        """Where the route does not say `stream`, the body does, and a whole reply stands in an array."""
        engine, fields = api.engine, honoured(fields, GenerateBody)
        if isinstance(given := fields.get("parameters"), dict):
            fields["parameters"] = read(honoured(given, Parameters, path="parameters."), Parameters, "parameters.")
        body = read(fields, GenerateBody)
        if engine.info.image_shape is not None and INLINE_IMAGE.search(body.inputs):
            raise InvalidRequestError("An image in inputs is not supported. Send it to /v1/chat/completions.")
        self._in_array = stream is None
        stream = body.stream if stream is None else stream
        self._asked = asked = body.parameters
        self._prefix = body.inputs if asked.return_full_text else ""
        sampling = asked.do_sample or (asked.temperature, asked.top_k, asked.top_p, asked.typical_p) != (1, 0, 1, 1)
        if asked.best_of > 1 and (stream or not sampling):
            raise InvalidRequestError("best_of above 1 needs sampling, and cannot stream.")
        if asked.decoder_input_details and stream:
            raise InvalidRequestError("decoder_input_details cannot stream.")
        if not 0 <= (seed := secrets.randbits(63) if asked.seed is None else asked.seed) < 2**64:
            raise InvalidRequestError("seed must be from 0 to 2**64 - 1.")
        self._seed = seed if sampling else None
        params = SamplingParams(
            max_tokens=asked.max_new_tokens,
            n=asked.best_of,
            seed=seed if seed < 2**63 else seed - 2**64,
            temperature=asked.temperature if sampling else 0,
            top_k=asked.top_k,
            top_p=asked.top_p,
            typical_p=asked.typical_p,
            repetition_penalty=asked.repetition_penalty,
            frequency_penalty=asked.frequency_penalty,
            use_beam_search=False,
            stop=asked.stop,
            include_stop_str_in_output=True,
            truncate_prompt_tokens=asked.truncate,
            logprobs=asked.top_n_tokens if stream or asked.details or asked.decoder_input_details else None,
            prompt_logprobs=0 if asked.decoder_input_details else None,
            structured_outputs=from_format(asked.grammar, "parameters.grammar") or None,
        )
        prepare = functools.partial(engine.prepare, body.inputs, lora_request=api.adapter(asked.adapter_id))
        try:
            request = with_default_length(prepare, params, DEFAULT_MAX_NEW_TOKENS)
            super().__init__([request], stream, asked.best_of if asked.decoder_input_details else 0)
        except InvalidRequestError as error:
            respelled = re.sub(r"\w+", lambda word: FIELD_NAMES.get(word[0], word[0]), str(error))
            raise InvalidRequestError(respelled) from None
        self._stops = tuple(filter(None, [asked.stop] if isinstance(asked.stop, str) else asked.stop))
        assert engine.vocabulary is not None  # text cannot be prepared without one
        self._vocabulary = engine.vocabulary
        self._detokenizer = Detokenizer(self._vocabulary, self.requests[0].prompt_token_ids, False)
        self._texts: list[str] = []
        self._count = 0
        self._held: list[Json] = []

    def response(self, outputs: Sequence[RequestOutput]) -> Generated | list[Generated]:
        result = outputs[0]
        best, *others = sorted(result.outputs, key=lambda output: -output.cumulative_logprob / len(output.token_ids))
        reply = Generated(generated_text=self._prefix + best.text)
        if best.logprobs is not None:
            reply["details"] = self._details(result, best)
            if others:
                reply["details"]["best_of_sequences"] = [
                    {"generated_text": self._prefix + other.text} | self._details(result, other) for other in others
                ]
        return [reply] if self._in_array else reply

    def events(self, delta: RequestOutput) -> list[Json]:
        """One for each token. The last carries the whole text, so one that may be the last waits for the end."""
        (output,) = delta.outputs
        self._texts.append(output.text)
        events, self._held = self._held, []
        for token_id, entries in zip(output.token_ids, output.logprobs or (), strict=True):
            self._count += 1
            token = self._token(token_id, entries, self._detokenizer.add(token_id))
            events.append({"index": self._count, "token": token, "generated_text": None, "details": None})
            if self._asked.top_n_tokens:
                events[-1]["top_tokens"] = self._top_tokens(entries)
        if output.finish_reason and events:
            events[-1]["token"].text += self._detokenizer.flush()
            events[-1]["generated_text"] = self._prefix + "".join(self._texts)
            if self._asked.details:
                events[-1]["details"] = self._summary(output, self._count) | {"input_length": delta.num_prompt_tokens}
        elif events and self._may_end(events[-1]["token"].id):
            self._held = [events.pop()]
        return events

    def _may_end(self, token_id: int) -> bool:
        params, stops = self.requests[0].resolved, self._stops
        at_stop = bool(stops) and self._texts[-1].endswith(stops)  # a stop string is released whole
        return at_stop or self._count == params.max_tokens or token_id in params.end_token_ids

    def _summary(self, output: CompletionOutput, count: int) -> Json:
        stopped = "eos_token" if output.stop_reason is None else "stop_sequence"
        reason = stopped if output.finish_reason == "stop" else "length"
        return {"finish_reason": reason, "generated_tokens": count, "seed": self._seed}

    def _details(self, result: RequestOutput, output: CompletionOutput) -> Json:
        scores = output.logprobs or []
        texts = list(map(Detokenizer(self._vocabulary, result.prompt_token_ids, False).add, output.token_ids))
        details = self._summary(output, len(scores))
        details["tokens"] = list(map(self._token, output.token_ids, scores, texts))
        details["prefill"] = list(map(self._token, result.prompt_token_ids, result.prompt_logprobs or ()))
        if self._asked.top_n_tokens:
            details["top_tokens"] = list(map(self._top_tokens, scores))
        return details

    def _top_tokens(self, entries: Logprobs) -> list[GeneratedToken]:
        return [self._token(id_, entries) for id_ in best_first(entries)[: self._asked.top_n_tokens]]

    def _token(self, token_id: int, entries: Logprobs | None, text: str | None = None) -> GeneratedToken:
        return GeneratedToken(
            id=token_id,
            text=self._vocabulary.text_of(token_id) if text is None else text,
            logprob=floored(entries[token_id]) if entries else None,
            special=token_id in self._vocabulary.special_ids,
        )
