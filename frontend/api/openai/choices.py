"""What OpenAI's completions and chats share: a reply that lists choices, whole or as chunks.

A whole output is read as one delta, so that the two agree.
"""

import time
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import ClassVar, NotRequired, TypedDict

from msgspec import Struct

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.generation_settings import GenerationSettings
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.responder import MIN_LOGPROB, GenerationResponder, floored
from tercet.frontend.api.served import ServedModel
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput, npy_in_base64

SYSTEM_FINGERPRINT = f"tercet-{version('tercet')}"


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]


class Completion(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    choices: list[Json]
    usage: Usage
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[list[dict[str, Logprob] | None]]


def check_stream_options(options: StreamOptions | None, stream: bool) -> None:
    if options is not None and not stream:
        raise InvalidRequestError("stream_options needs stream to be true.")


class ChoicesResponder(GenerationResponder):
    terminator = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        model: ServedModel,
        settings: GenerationSettings,
        stream_options: StreamOptions | None,
        requests: list[PreparedRequest],
        prompt_copies: int,
    ) -> None:
        super().__init__(requests, settings.stream, prompt_copies)
        self._engine = model.engine
        self._settings = settings
        self._options = stream_options or StreamOptions()
        self._head = {
            "id": f"{self.id_prefix}-{settings.request_id or uuid.uuid4().hex}",
            "object": self.chunk_object if settings.stream else self.reply_object,
            "created": int(time.time()),
            "model": model.reply_name(settings.model),
            "system_fingerprint": SYSTEM_FINGERPRINT,
        }
        self._finished: list[RequestOutput] = []  # the last delta of each request that has ended

    def response(self, outputs: Sequence[RequestOutput]) -> Json:
        choices = []
        for place, result in enumerate(outputs):
            for output in result.outputs:
                choices.append(self._choice(place, result, output))
        return self._head | {"choices": choices, "usage": usage_of(outputs)}

    def events(self, delta: RequestOutput) -> list[Json]:
        options = self._options
        chunks = []
        for output in delta.outputs:
            chunk: Json = {**self._head, "choices": [self._choice(delta.index, delta, output)]}
            if options.continuous_usage_stats:
                chunk["usage"] = usage_of([delta])
            elif options.include_usage:
                chunk["usage"] = None
            chunks.append(chunk)
        if options.include_usage and delta.finished:
            self._finished.append(delta)
            if len(self._finished) == len(self.requests):
                chunks.append({**self._head, "choices": [], "usage": usage_of(self._finished)})
        return chunks

    def _choice(self, place: int, result: RequestOutput, output: CompletionOutput) -> Json:
        choice: Json = {
            "index": place * self._settings.n + output.index,
            "logprobs": None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if self._settings.return_token_ids:
            choice["token_ids"] = output.token_ids
        if output.routed_experts is not None:
            choice["routed_experts"] = npy_in_base64(output.routed_experts)
        self._fill(choice, result, output)
        return choice

    @abstractmethod
    def _fill(self, choice: Json, result: RequestOutput, output: CompletionOutput) -> None:
        """Add the output's text and logprobs."""

    def _about_prompt(self, result: RequestOutput) -> Json:
        fields: Json = {}
        if self._settings.return_token_ids:
            fields["prompt_token_ids"] = result.encoder_prompt_token_ids or result.prompt_token_ids
        if self._settings.prompt_logprobs is not None:
            fields["prompt_logprobs"] = list(map(all_floored, result.prompt_logprobs or ()))
        return fields

    def _token(self, token_id: int) -> str:
        return self._settings.token_text(self._engine, token_id)


def all_floored(entries: Logprobs | None) -> Logprobs | None:
    if not entries or all(entry.logprob >= MIN_LOGPROB for entry in entries.values()):
        return entries
    return {id_: replace(entry, logprob=floored(entry)) for id_, entry in entries.items()}


def usage_of(results: Sequence[RequestOutput]) -> Usage:
    prompt = sum(result.num_prompt_tokens for result in results)
    generated = sum(result.num_generated_tokens for result in results)
    cached = sum(result.num_cached_tokens for result in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
