"""OpenAI's replies, whole or as chunks. A whole output is read as one delta, so that the two agree."""

import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar, NotRequired, TypedDict

from tercet.frontend.api.openai.bodies import ChatBody, CompletionBody, GenerationBody, Json, StreamOptions
from tercet.frontend.api.replies.parser import ReplyForm, ReplyParser
from tercet.frontend.api.responder import Responder, best_first, floored
from tercet.frontend.engine.detokenizer import Detokenizer
from tercet.frontend.engine.handle import Engine
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput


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
    choices: list[Json]
    usage: Usage
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[list[dict[str, Logprob] | None]]


class OpenAIResponder(Responder):
    terminator = b"data: [DONE]\n\n"
    names: ClassVar[tuple[str, str, str]]  # the id's prefix, and `object` in a whole reply and in a chunk

    def __init__(self, engine: Engine, model: str, body: GenerationBody, requests: list[PreparedRequest]) -> None:
        self.requests, self.stream = requests, body.stream
        self._engine, self._body = engine, body
        self._options = body.stream_options or StreamOptions()
        self._head = {
            "id": f"{self.names[0]}-{body.request_id or uuid.uuid4().hex}",
            "object": self.names[1 + body.stream],
            "created": int(time.time()),
            "model": model,
        }
        self._latest: dict[int, RequestOutput] = {}
        self._unfinished = len(requests)

    def response(self, outputs: Sequence[RequestOutput]) -> Json:
        choices = [
            self._choice(place, result, output) for place, result in enumerate(outputs) for output in result.outputs
        ]
        return self._head | {"choices": choices, "usage": _usage(outputs)}

    def events(self, place: int, delta: RequestOutput) -> list[Json]:
        chunks: list[Json] = [
            {**self._head, "choices": [self._choice(place, delta, output)]} for output in delta.outputs
        ]
        options = self._options
        if options.include_usage or options.continuous_usage_stats:
            self._latest[place] = delta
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

    def _about_prompt(self, result: RequestOutput, scores: list[Logprobs | None] | None) -> Json:
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = result.encoder_prompt_token_ids or result.prompt_token_ids
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [
                entries and {str(id_): _ranked(entry) for id_, entry in entries.items()} for entries in scores or ()
            ]
        return fields

    def _token(self, token_id: int) -> str:
        vocabulary = self._engine.vocabulary
        if vocabulary is None or self._body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return vocabulary.text_of(token_id)


class CompletionResponder(OpenAIResponder):
    names = ("cmpl", "text_completion", "text_completion")

    def __init__(self, engine: Engine, model: str, body: CompletionBody, requests: list[PreparedRequest]) -> None:
        super().__init__(engine, model, body, requests)
        self._echoes = [_prompt_text(engine, request) for request in requests] if body.echo else None
        self._prompt_scores: dict[int, list[Logprobs | None] | None] = {}  # only a request's first delta has them
        self._offsets: dict[int, Offsets | None] = {}  # by choice, once it has begun

    def _fill(self, choice: Json, result: RequestOutput, output: CompletionOutput) -> None:
        index, body = choice["index"], self._body
        choice["text"] = output.text
        ids = output.token_ids
        scores: Sequence[Logprobs | None] = output.logprobs or ()
        starts: list[int] = []
        if index not in self._offsets:
            place = index // body.n
            prompt_scores = self._prompt_scores.setdefault(place, result.prompt_logprobs)
            choice |= self._about_prompt(result, prompt_scores)
            echo = self._echoes[place] if self._echoes else ""
            choice["text"] = echo + output.text
            self._offsets[index] = None
            if output.logprobs is not None:
                self._offsets[index] = Offsets(
                    self._engine, result.prompt_token_ids, body.skip_special_tokens, len(echo)
                )
                if self._echoes:
                    ids, scores = result.prompt_token_ids + ids, [*(prompt_scores or ()), *scores]
                    starts = Offsets(self._engine, [], False).of(result.prompt_token_ids, echo)
        if offsets := self._offsets[index]:
            choice["logprobs"] = {
                "tokens": list(map(self._token, ids)),
                "token_logprobs": [
                    floored(entries[id_]) if entries else None for id_, entries in zip(ids, scores, strict=True)
                ],
                "top_logprobs": [entries and self._by_text(entries) for entries in scores],
                "text_offset": starts + offsets.of(output.token_ids),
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

    def __init__(self, engine: Engine, model: str, body: ChatBody, request: PreparedRequest, form: ReplyForm) -> None:
        super().__init__(engine, model, body, [request])
        self._plain = form == ReplyForm()
        self._parsers: dict[int, ReplyParser] = defaultdict(lambda: ReplyParser(form))
        self._begun = False

    def response(self, outputs: Sequence[RequestOutput]) -> Json:
        reply = super().response(outputs) | self._about_prompt(outputs[0], outputs[0].prompt_logprobs)
        for choice in reply["choices"]:
            message = choice.pop("delta")
            for call in message.get("tool_calls", ()):
                del call["index"]
            choice["message"] = {"role": "assistant", "content": None if message else ""} | message
        return reply

    def events(self, place: int, delta: RequestOutput) -> list[Json]:
        chunks = super().events(place, delta)
        if self._begun:
            return chunks
        self._begun = True
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        usage = {"usage": chunks[0]["usage"]} if chunks and "usage" in chunks[0] else {}
        opening = [{**self._head, "choices": [{"index": index} | role], **usage} for index in range(self._body.n)]
        opening[0] |= self._about_prompt(delta, delta.prompt_logprobs)
        return opening + chunks

    def _fill(self, choice: Json, result: RequestOutput, output: CompletionOutput) -> None:
        if self._plain:
            choice["delta"] = {"content": output.text}
        else:
            parser = self._parsers[output.index]
            choice["delta"] = parser.feed(output.text, last=output.finish_reason is not None)
            if not self._body.include_reasoning:
                choice["delta"].pop("reasoning", None)
            if parser.num_calls and output.finish_reason == "stop":
                choice["finish_reason"] = "tool_calls"
        if output.logprobs is not None:
            choice["logprobs"] = {"content": list(map(self._with_best, output.token_ids, output.logprobs))}

    def _with_best(self, token_id: int, entries: Logprobs) -> Json:
        def described(id_: int) -> Json:
            logprob = floored(entries[id_])
            return {"token": self._token(id_), "logprob": logprob, "bytes": list(self._engine.token_bytes(id_))}

        best = best_first(entries)[: self._body.top_logprobs]
        return described(token_id) | {"top_logprobs": list(map(described, best))}


def _ranked(entry: Logprob) -> dict[str, Any]:
    return {"logprob": floored(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}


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
