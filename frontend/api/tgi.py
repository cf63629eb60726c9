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
from tercet.frontend.api.chat import prompt_source
from tercet.frontend.api.fields import convert, honoured, read, read_body
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.openai.tokenizing import TokenizeBody, read_conversation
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
from tercet.frontend.api.served import ServedModel
from tercet.frontend.engine.detokenizer import Detokenizer
from tercet.frontend.engine.handle import Engine
from tercet.frontend.inputs.markers import unbroken
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.inputs.settings import stop_list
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

    @property
    def samples(self) -> bool:
        """In TGI, any setting of sampling turns it on."""
        settings = (self.temperature, self.top_k, self.top_p, self.typical_p)
        return self.do_sample or settings != (1, 0, 1, 1)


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


def tokenize(model: ServedModel, given: Any) -> list[TextToken]:
    body = read(given, TokenizeBody)
    return _text_tokens(model.engine, body.inputs or "", body.add_special_tokens)


def _text_tokens(engine: Engine, text: str, add_special_tokens: bool) -> list[TextToken]:
    if not getattr(engine.tokenizer, "is_fast", False):
        raise Refusal(404, "This model's tokenizer cannot tell where tokens lie. Send /tokenize a prompt, for the ids.")
    if len(text.encode()) > MAX_TOKENIZED_BYTES:
        raise Refusal(413, f"At most {MAX_TOKENIZED_BYTES:,} bytes are tokenised at once. Send parts.")
    plain = unbroken(text)
    spans = engine.token_spans(text, add_special_tokens)
    return [TextToken(token_id, plain[start:stop], start, stop) for token_id, start, stop in spans]


def chat_tokenize(model: ServedModel, given: Any) -> ChatTokens:
    source = prompt_source(model, read_conversation(model, given))
    assert isinstance(source.text, str)
    tokens = _text_tokens(model.engine, source.text, source.add_special_tokens)
    return {"tokenize_response": tokens, "templated_text": unbroken(source.text)}


def generate(model: ServedModel, given: Any, stream: bool | None = None) -> "TgiResponder":
    """Where the route does not say `stream`, the body does, and a whole reply stands in an array."""
    body = _read_generate_body(given)
    if stream is not None:
        body.stream = stream
    if model.engine.info.image_shape is not None and INLINE_IMAGE.search(body.inputs):
        raise InvalidRequestError("An image in inputs is not supported. Send it to /v1/chat/completions.")
    asked = body.parameters
    if asked.seed is None:  # the reply tells which seed was used
        asked.seed = secrets.randbits(63)
    params = _sampling_params(asked, asked.seed, body.stream)
    adapter = model.adapter(asked.adapter_id)
    prepare = functools.partial(model.engine.prepare, body.inputs, lora_request=adapter)
    try:
        request = with_default_length(prepare, params, DEFAULT_MAX_NEW_TOKENS)
        return TgiResponder(model.engine, body, request, in_array=stream is None)
    except InvalidRequestError as error:
        respelled = re.sub(r"\w+", lambda word: FIELD_NAMES.get(word[0], word[0]), str(error))
        raise InvalidRequestError(respelled) from None


def _read_generate_body(given: Any) -> GenerateBody:
    fields = honoured(given, GenerateBody)
    if isinstance(fields.get("parameters"), dict):
        fields["parameters"] = read_body(fields["parameters"], Parameters, "parameters.")
    return convert(fields, GenerateBody)


def _sampling_params(asked: Parameters, seed: int, stream: bool) -> SamplingParams:
    if asked.best_of > 1 and (stream or not asked.samples):
        raise InvalidRequestError("best_of above 1 needs sampling, and cannot stream.")
    if asked.decoder_input_details and stream:
        raise InvalidRequestError("decoder_input_details cannot stream.")
    if not 0 <= seed < 2**64:
        raise InvalidRequestError("seed must be from 0 to 2**64 - 1.")
    if seed >= 2**63:  # the engine's seeds are signed
        seed -= 2**64
    params = SamplingParams(
        max_tokens=asked.max_new_tokens,
        n=asked.best_of,
        seed=seed,
        temperature=asked.temperature if asked.samples else 0,
        top_k=asked.top_k,
        top_p=asked.top_p,
        typical_p=asked.typical_p,
        repetition_penalty=asked.repetition_penalty,
        frequency_penalty=asked.frequency_penalty,
        use_beam_search=False,
        stop=asked.stop,
        include_stop_str_in_output=True,
        truncate_prompt_tokens=asked.truncate,
        structured_outputs=from_format(asked.grammar, "parameters.grammar") or None,
    )
    if stream or asked.details or asked.decoder_input_details:
        params.logprobs = asked.top_n_tokens
    if asked.decoder_input_details:
        params.prompt_logprobs = 0
    return params


class TgiResponder(GenerationResponder):
    def __init__(self, engine: Engine, body: GenerateBody, request: PreparedRequest, in_array: bool) -> None:
        asked = body.parameters
        prompt_copies = asked.best_of if asked.decoder_input_details else 0
        super().__init__([request], body.stream, prompt_copies)
        self._asked = asked
        self._in_array = in_array
        self._prefix = body.inputs if asked.return_full_text else ""
        self._stops = tuple(stop_list(request.params))  # with the model's own
        assert engine.vocabulary is not None  # text cannot be prepared without one
        self._vocabulary = engine.vocabulary
        self._detokenizer = Detokenizer(self._vocabulary, request.prompt_token_ids, False)
        self._texts: list[str] = []
        self._count = 0
        self._held: list[Json] = []

    def response(self, outputs: Sequence[RequestOutput]) -> Generated | list[Generated]:
        result = outputs[0]
        best, *others = sorted(result.outputs, key=_mean_logprob, reverse=True)
        reply = Generated(generated_text=self._prefix + best.text)
        if best.logprobs is not None:
            reply["details"] = self._details(result, best)
            if others:
                reply["details"]["best_of_sequences"] = [self._other(result, other) for other in others]
        return [reply] if self._in_array else reply

    def _other(self, result: RequestOutput, output: CompletionOutput) -> Json:
        return {"generated_text": self._prefix + output.text} | self._details(result, output)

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
            last = events[-1]
            last["token"].text += self._detokenizer.flush()
            last["generated_text"] = self._prefix + "".join(self._texts)
            if self._asked.details:
                last["details"] = self._ending(output, self._count)
                last["details"]["input_length"] = delta.num_prompt_tokens
        elif events and self._may_end(events[-1]["token"].id):
            self._held = [events.pop()]
        return events

    def _may_end(self, token_id: int) -> bool:
        params = self.requests[0].resolved
        if self._texts[-1].endswith(self._stops):  # a stop string is released whole
            return True
        return self._count == params.max_tokens or token_id in params.end_token_ids

    def _ending(self, output: CompletionOutput, count: int) -> Json:
        if output.finish_reason != "stop":
            reason = "length"
        elif output.stop_reason is None:
            reason = "eos_token"
        else:
            reason = "stop_sequence"
        seed = self._asked.seed if self._asked.samples else None
        return {"finish_reason": reason, "generated_tokens": count, "seed": seed}

    def _details(self, result: RequestOutput, output: CompletionOutput) -> Json:
        scores = output.logprobs or []
        detokenizer = Detokenizer(self._vocabulary, result.prompt_token_ids, False)
        texts = list(map(detokenizer.add, output.token_ids))
        details = self._ending(output, len(scores))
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


def _mean_logprob(output: CompletionOutput) -> float:
    return output.cumulative_logprob / len(output.token_ids)
