"""OpenAI's completions, with vLLM's additions."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import msgspec

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.api import llama_cpp
from tercet.frontend.api.fields import convert
from tercet.frontend.api.generation_settings import GenerationSettings, generation_fields
from tercet.frontend.api.infill import prepare_infill
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.openai.choices import ChoicesResponder, StreamOptions, check_stream_options
from tercet.frontend.api.responder import MAX_PROMPTS, best_first, floored, with_default_length
from tercet.frontend.api.served import ServedModel
from tercet.frontend.engine.detokenizer import Detokenizer
from tercet.frontend.engine.handle import Engine
from tercet.frontend.inputs.infill import Gap
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import CompletionOutput, Logprobs, RequestOutput

DEFAULT_MAX_TOKENS = 16  # OpenAI's
MAX_REQUEST_SEQUENCES = 4096  # prompts times samples or beams
MAX_SETTINGS_BYTES = 1 << 24  # prompts times the size of their settings, which each gets a copy of
WORD_BYTES = 256  # what a setting's word that must be tokenised counts as


class CompletionBody(GenerationSettings, kw_only=True):
    prompt: Annotated[str | list[int | str | list[int]], doc("Text, token ids, or a list of either.")]
    suffix: Annotated[str, doc("The text after the output, for a model that fills in the middle.")] = ""
    echo: Annotated[bool, doc("Put the prompt, and its logprobs, before the output.")] = False
    add_special_tokens: bool = True
    stream_options: StreamOptions | None = None

    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt


KINDS = (CompletionBody, llama_cpp.LlamaCppFields)


def respond(model: ServedModel, given: Any) -> "CompletionResponder":
    body = convert(generation_fields(model, given, *KINDS), CompletionBody)
    adapter = model.adapter(body.model)
    check_stream_options(body.stream_options, body.stream)
    info = model.engine.info
    params = body.params()
    prompts = body.prompts()
    _check_num_prompts(len(prompts), params)
    if body.echo and body.logprobs is not None:
        if info.encoder:
            raise InvalidRequestError("An encoder's input has no logprobs, so echo cannot go with logprobs.")
        if params.prompt_logprobs is None:
            params.prompt_logprobs = body.logprobs
    has_own_length = info.encoder or info.defaults.max_tokens or llama_cpp.asks_for_no_limit(given)

    requests: list[PreparedRequest] = []
    for place, prompt in enumerate(prompts):
        prepare = functools.partial(
            _preparer(model.engine, body, prompt),
            priority=body.priority,
            cache_salt=body.cache_salt,
            lora_request=adapter,
        )
        try:
            if has_own_length:
                requests.append(prepare(params))
            else:
                requests.append(with_default_length(prepare, params, DEFAULT_MAX_TOKENS))
        except InvalidRequestError as error:
            if len(prompts) > 1:
                error.args = (f"prompt[{place}]: {error}",)
            raise
        if len(prompts) * (requests[0].resolved.best_of or 1) > MAX_REQUEST_SEQUENCES:
            raise InvalidRequestError(
                f"Prompts times n or best_of may be at most {MAX_REQUEST_SEQUENCES:,}. Send them in parts."
            )
    return CompletionResponder(model, body, requests)


def _preparer(engine: Engine, body: CompletionBody, prompt: Any) -> Callable[..., PreparedRequest]:
    if not body.suffix:
        return functools.partial(engine.prepare, prompt, add_special_tokens=body.add_special_tokens)
    if not isinstance(prompt, str) or len(body.prompts()) > 1 or body.echo or not body.add_special_tokens:
        raise InvalidRequestError("suffix goes with one prompt in text, and without echo or add_special_tokens.")
    return functools.partial(prepare_infill, engine, Gap(prompt, body.suffix))


def _check_num_prompts(count: int, params: SamplingParams) -> None:
    if count == 1:
        return
    words = len(params.bad_words or ()) + len(params.dry_sequence_breakers or ())
    size = len(msgspec.json.encode(params)) + WORD_BYTES * words
    most = min(MAX_PROMPTS, max(1, MAX_SETTINGS_BYTES // size))
    if count > most:
        raise InvalidRequestError(f"With these settings a request takes {most:,} prompts, not {count:,}.")


class CompletionResponder(ChoicesResponder):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, body: CompletionBody, requests: list[PreparedRequest]) -> None:
        gives_prompt = body.echo or body.return_token_ids or body.prompt_logprobs is not None
        prompt_copies = body.n if gives_prompt else 0
        super().__init__(model, body, body.stream_options, requests, prompt_copies)
        self._body = body
        self._echoes = [""] * len(requests)
        if body.echo:
            self._echoes = [_prompt_text(model.engine, request) for request in requests]
        # By place, what a prompt's choices share: fields about it, and its echoed logprobs.
        self._openings: dict[int, tuple[Json, Json]] = {}
        self._offsets: dict[int, Offsets | None] = {}  # by choice, once it has begun

    def _fill(self, choice: Json, result: RequestOutput, output: CompletionOutput) -> None:
        choice["text"] = output.text
        echoed = None
        if choice["index"] not in self._offsets:
            echoed = self._begin_choice(choice, result, output)
        if offsets := self._offsets[choice["index"]]:
            ids = output.token_ids
            columns = self._columns(ids, output.logprobs or (), offsets.of(ids))
            if echoed:
                columns = {name: echoed[name] + columns[name] for name in columns}
            choice["logprobs"] = columns

    def _begin_choice(self, choice: Json, result: RequestOutput, output: CompletionOutput) -> Json:
        """Put the prompt before the output. Returns the prompt's columns of logprobs."""
        place = choice["index"] // self._body.n
        echo = self._echoes[place]
        if place not in self._openings:  # only a request's first delta has the prompt's logprobs
            self._openings[place] = self._about_prompt(result), self._echoed_logprobs(result, echo)
        about_prompt, echoed = self._openings[place]
        choice |= about_prompt
        choice["text"] = echo + output.text
        offsets = None
        if output.logprobs is not None:
            skips = self._body.skip_special_tokens
            offsets = Offsets(self._engine, result.prompt_token_ids, skips, start=len(echo))
        self._offsets[choice["index"]] = offsets
        return echoed

    def _echoed_logprobs(self, result: RequestOutput, echo: str) -> Json:
        if not self._body.echo or self._body.logprobs is None:
            return {}
        ids = result.prompt_token_ids
        starts = Offsets(self._engine, [], skip_special_tokens=False).of(ids, echo)
        return self._columns(ids, result.prompt_logprobs or (), starts)

    def _columns(self, ids: list[int], scores: Sequence[Logprobs | None], starts: list[int]) -> Json:
        own: list[float | None] = []
        best: list[dict[str, float] | None] = []
        for token_id, entries in zip(ids, scores, strict=True):
            if entries:
                own.append(floored(entries[token_id]))
                best.append(self._by_text(entries))
            else:  # a prompt's first token
                own.append(None)
                best.append(None)
        tokens = list(map(self._token, ids))
        return {"tokens": tokens, "token_logprobs": own, "top_logprobs": best, "text_offset": starts}

    def _by_text(self, entries: Logprobs) -> dict[str, float]:
        """Best first. Of tokens that are written alike, the likeliest stands."""
        best: dict[str, float] = {}
        for token_id in best_first(entries):
            best.setdefault(self._token(token_id), floored(entries[token_id]))
        return best


class Offsets:
    """Where tokens begin in a text. Those that share a character begin together."""

    def __init__(self, engine: Engine, before: list[int], skip_special_tokens: bool, start: int = 0) -> None:
        self._at = start
        self._vocabulary = engine.vocabulary
        if self._vocabulary is not None:
            self._detokenizer = Detokenizer(self._vocabulary, before, skip_special_tokens)

    def of(self, token_ids: list[int], text: str | None = None) -> list[int]:
        """A special token that `text` lacks was added by the tokenizer, and takes no room."""
        if self._vocabulary is None:
            return [self._at] * len(token_ids)
        special_ids = self._vocabulary.special_ids
        starts = []
        for token_id in token_ids:
            starts.append(self._at)
            piece = self._detokenizer.add(token_id)
            if text is None or token_id not in special_ids or text.startswith(piece, self._at):
                self._at += len(piece)
        return starts


def _prompt_text(engine: Engine, request: PreparedRequest) -> str:
    if request.prompt is not None and not request.num_truncated_tokens:
        return request.prompt
    if engine.vocabulary is None:
        return ""
    # Unlike decoding them whole, this leaves a last, partial character to the output that ends it.
    ids = request.encoder_prompt_token_ids or request.prompt_token_ids
    return "".join(map(Detokenizer(engine.vocabulary, [], False).add, ids))
