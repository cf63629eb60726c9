"""OpenAI's replies, whole or as chunks. A whole output is read as one delta, so that the two agree."""

import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import ClassVar, NotRequired, TypedDict

from msgspec import Struct

from tercet.frontend.api.json_text import Json
from tercet.frontend.api.openai.bodies import ChatBody, CompletionBody, GenerationBody, StreamOptions
from tercet.frontend.api.replies.blocks import Chat
from tercet.frontend.api.replies.parser import Piece, ReplyForm, ReplyParser
from tercet.frontend.api.replies.tokens import ReplyTokens
from tercet.frontend.api.responder import MIN_LOGPROB, GenerationResponder, best_first, floored, new_id
from tercet.frontend.engine.detokenizer import Detokenizer
from tercet.frontend.engine.handle import Engine
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput

SYSTEM_FINGERPRINT = f"tercet-{version('tercet')}"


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


class ScoredToken(Struct, gc=False, omit_defaults=True):
    """An entry in a chat's logprobs. A reply may hold millions, so they are kept from the garbage collector."""

    token: str
    logprob: float
    bytes: tuple[int, ...]
    top_logprobs: "list[ScoredToken] | None" = None


class OpenAIResponder(GenerationResponder):
    terminator = b"data: [DONE]\n\n"
    names: ClassVar[tuple[str, str, str]]  # the id's prefix, and `object` in a whole reply and in a chunk

    def __init__(
        self, engine: Engine, model: str, body: GenerationBody, requests: list[PreparedRequest], prompt_copies: int
    ) -> None:
        super().__init__(requests, body.stream, prompt_copies)
        self._engine, self._body = engine, body
        self._options = body.stream_options or StreamOptions()
        self._head = {
            "id": f"{self.names[0]}-{body.request_id or uuid.uuid4().hex}",
            "object": self.names[1 + body.stream],
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": SYSTEM_FINGERPRINT,
        }
        self._latest: dict[int, RequestOutput] = {}
        self._unfinished = len(requests)

    def response(self, outputs: Sequence[RequestOutput]) -> Json:
        choices = [
            self._choice(place, result, output) for place, result in enumerate(outputs) for output in result.outputs
        ]
        return self._head | {"choices": choices, "usage": _usage(outputs)}

    def events(self, delta: RequestOutput) -> list[Json]:
        chunks: list[Json] = [
            {**self._head, "choices": [self._choice(delta.index, delta, output)]} for output in delta.outputs
        ]
        options = self._options
        if options.include_usage or options.continuous_usage_stats:
            self._latest[delta.index] = delta
            self._unfinished -= delta.finished
            for chunk in chunks:
                chunk["usage"] = _usage([delta]) if options.continuous_usage_stats else None
            if options.include_usage and not self._unfinished:
                chunks.append({**self._head, "choices": [], "usage": _usage(list(self._latest.values()))})
        return chunks

    def _choice(self, place: int, result: RequestOutput, output: CompletionOutput) -> Json:
        choice: Json = {"index": place * self._body.n + output.index, "logprobs": None}
        choice["finish_reason"], choice["stop_reason"] = output.finish_reason, output.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        self._fill(choice, result, output)
        return choice

    @abstractmethod
    def _fill(self, choice: Json, result: RequestOutput, output: CompletionOutput) -> None: ...

    def _about_prompt(self, result: RequestOutput) -> Json:
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = result.encoder_prompt_token_ids or result.prompt_token_ids
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [entries and _all_floored(entries) for entries in result.prompt_logprobs or ()]
        return fields

    def _token(self, token_id: int) -> str:
        vocabulary = self._engine.vocabulary
        if vocabulary is None or self._body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return vocabulary.text_of(token_id)


class CompletionResponder(OpenAIResponder):
    names = ("cmpl", "text_completion", "text_completion")

    def __init__(self, engine: Engine, model: str, body: CompletionBody, requests: list[PreparedRequest]) -> None:
        gives_prompt = body.echo or body.return_token_ids or body.prompt_logprobs is not None
        super().__init__(engine, model, body, requests, body.n if gives_prompt else 0)
        self._echoes = [_prompt_text(engine, request) for request in requests] if body.echo else None
        # By place, what a prompt's choices share: fields about it, and its echoed logprobs.
        self._openings: dict[int, tuple[Json, Json]] = {}
        self._offsets: dict[int, Offsets | None] = {}  # by choice, once it has begun

    def _fill(self, choice: Json, result: RequestOutput, output: CompletionOutput) -> None:
        index, body = choice["index"], self._body
        choice["text"] = output.text
        echoed: Json = {}
        if index not in self._offsets:
            place = index // body.n
            echo = self._echoes[place] if self._echoes else ""
            if place not in self._openings:  # only a request's first delta has the prompt's logprobs
                self._openings[place] = self._about_prompt(result), self._echoed_logprobs(result, echo)
            about_prompt, echoed = self._openings[place]
            choice |= about_prompt | {"text": echo + output.text}
            self._offsets[index] = None
            if output.logprobs is not None:
                self._offsets[index] = Offsets(
                    self._engine, result.prompt_token_ids, body.skip_special_tokens, len(echo)
                )
        if offsets := self._offsets[index]:
            columns = self._columns(output.token_ids, output.logprobs or (), offsets.of(output.token_ids))
            choice["logprobs"] = {name: echoed[name] + columns[name] for name in echoed} or columns

    def _echoed_logprobs(self, result: RequestOutput, echo: str) -> Json:
        if self._echoes is None or self._body.logprobs is None:
            return {}
        ids = result.prompt_token_ids
        return self._columns(ids, result.prompt_logprobs or (), Offsets(self._engine, [], False).of(ids, echo))

    def _columns(self, ids: list[int], scores: Sequence[Logprobs | None], starts: list[int]) -> Json:
        return {
            "tokens": list(map(self._token, ids)),
            "token_logprobs": [
                floored(entries[id_]) if entries else None for id_, entries in zip(ids, scores, strict=True)
            ],
            "top_logprobs": [entries and self._by_text(entries) for entries in scores],
            "text_offset": starts,
        }

    def _by_text(self, entries: Logprobs) -> dict[str, float]:
        """Best first. Of tokens that are written alike, the likeliest stands."""
        best: dict[str, float] = {}
        for id_ in best_first(entries):
            best.setdefault(self._token(id_), floored(entries[id_]))
        return best


class Offsets:
    """Where tokens begin in a text. Those that share a character begin together."""

    def __init__(self, engine: Engine, before: list[int], skip_special_tokens: bool, start: int = 0) -> None:
        vocabulary = engine.vocabulary
        self._detokenizer = None if vocabulary is None else Detokenizer(vocabulary, before, skip_special_tokens)
        self._special = frozenset() if vocabulary is None else vocabulary.special_ids
        self._at = start

    def of(self, token_ids: list[int], text: str | None = None) -> list[int]:
        """A special token that `text` lacks was added by the tokenizer, and takes no room."""
        starts = []
        for token_id in token_ids:
            starts.append(self._at)
            piece = self._detokenizer.add(token_id) if self._detokenizer else ""
            if text is None or token_id not in self._special or text.startswith(piece, self._at):
                self._at += len(piece)
        return starts


class ChatResponder(OpenAIResponder):
    names = ("chatcmpl", "chat.completion", "chat.completion.chunk")
    _body: ChatBody

    def __init__(self, engine: Engine, model: str, chat: Chat) -> None:
        body, request, form = chat
        super().__init__(engine, model, body, [request], int(body.return_token_ids or body.prompt_logprobs is not None))
        self._tokens: dict[int, ReplyTokens] = defaultdict(lambda: ReplyTokens(engine.vocabulary, request))
        self._spellings: dict[int, tuple[str, tuple[int, ...]]] = {}  # by token id, so that entries share them
        self._plain = form == ReplyForm()
        self._parsers: dict[int, ReplyParser] = defaultdict(lambda: ReplyParser(form))
        self._num_calls: dict[int, int] = defaultdict(int)  # those that the reply has, by output
        self._begun = False

    def response(self, outputs: Sequence[RequestOutput]) -> Json:
        reply = super().response(outputs) | self._about_prompt(outputs[0])
        for choice in reply["choices"]:
            message = choice.pop("delta")
            for call in message.get("tool_calls", ()):
                del call["index"]
            choice["message"] = {"role": "assistant", "content": None if message else ""} | message
        return reply

    def events(self, delta: RequestOutput) -> list[Json]:
        chunks = super().events(delta)
        if self._begun:
            return chunks
        self._begun = True
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        usage = {"usage": chunks[0]["usage"]} if chunks and "usage" in chunks[0] else {}
        opening = [{**self._head, "choices": [{"index": index} | role], **usage} for index in range(self._body.n)]
        opening[0] |= self._about_prompt(delta)
        return opening + chunks

    def _fill(self, choice: Json, result: RequestOutput, output: CompletionOutput) -> None:
        if self._plain:
            choice["delta"] = {"content": output.text}
        else:
            parser = self._parsers[output.index]
            pieces = parser.feed(output.text, output.finish_reason)
            choice["delta"] = self._delta(output.index, pieces)
            if not self._body.include_reasoning:
                choice["delta"].pop("reasoning", None)
            if parser.num_calls and output.finish_reason == "stop":
                choice["finish_reason"] = "tool_calls"
        if output.logprobs is not None:
            tokens = self._tokens[output.index].take(output)
            # A caller that asks for ids pairs them with the logprobs, so it gets an entry for every token.
            every = self._body.return_token_ids or self._body.return_tokens_as_token_ids
            entries = [self._with_best(id_, scores, data) for id_, scores, data in tokens if data or every]
            choice["logprobs"] = {"content": entries}

    def _delta(self, index: int, pieces: list[Piece]) -> Json:
        delta: Json = {}
        for kind, text in pieces:
            if kind == "call":
                call = {"index": self._num_calls[index], "id": new_id("call"), "type": "function"}
                delta.setdefault("tool_calls", []).append(call | {"function": {"name": text, "arguments": ""}})
                self._num_calls[index] += 1
            elif kind == "arguments":
                continued = {"index": self._num_calls[index] - 1, "function": {"arguments": ""}}
                delta.setdefault("tool_calls", [continued])[-1]["function"]["arguments"] += text
            else:
                delta[kind] = delta.get(kind, "") + text
        return delta

    def _with_best(self, token_id: int, scores: Logprobs, data: bytes) -> ScoredToken:
        entry = self._scored(token_id, scores)
        entry.top_logprobs = [self._scored(id_, scores) for id_ in best_first(scores)[: self._body.top_logprobs]]
        if len(data) != len(entry.bytes):  # only a part of the token is in the reply
            entry.bytes = tuple(data)
            if data and not self._body.return_tokens_as_token_ids:
                entry.token = data.decode(errors="replace")
        return entry

    def _scored(self, token_id: int, scores: Logprobs) -> ScoredToken:
        if token_id not in self._spellings:
            self._spellings[token_id] = self._token(token_id), tuple(self._engine.token_bytes(token_id))
        text, data = self._spellings[token_id]
        return ScoredToken(text, floored(scores[token_id]), data)


class TgiChatResponder(ChatResponder):
    """For TGI's `text_generation` package, which needs these fields in every delta, and fails on `[DONE]`."""

    terminator = b""

    def events(self, delta: RequestOutput) -> list[Json]:
        chunks = super().events(delta)
        for choice in (choice for chunk in chunks for choice in chunk["choices"]):
            choice["delta"] = {"role": "assistant", "tool_calls": None} | choice["delta"]
        return chunks


def _all_floored(entries: Logprobs) -> Logprobs:
    if all(entry.logprob >= MIN_LOGPROB for entry in entries.values()):
        return entries
    return {id_: replace(entry, logprob=floored(entry)) for id_, entry in entries.items()}


def _prompt_text(engine: Engine, request: PreparedRequest) -> str:
    if request.prompt is not None and not request.num_truncated_tokens:
        return request.prompt
    if engine.vocabulary is None:
        return ""
    # Unlike decoding them whole, this leaves a last, partial character to the output that completes it.
    ids = request.encoder_prompt_token_ids or request.prompt_token_ids
    return "".join(map(Detokenizer(engine.vocabulary, [], False).add, ids))


def _usage(results: Sequence[RequestOutput]) -> Usage:
    prompt = sum(result.num_prompt_tokens for result in results)
    generated = sum(result.num_generated_tokens for result in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(result.num_cached_tokens for result in results)},
    }
