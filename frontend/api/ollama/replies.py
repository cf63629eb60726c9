"""Ollama's replies. A stream is JSON lines, and a whole reply has the form of its last line."""

import time
from abc import abstractmethod
from collections.abc import Sequence

from msgspec import Struct

from tercet.frontend.api.chat import PreparedChat
from tercet.frontend.api.chat_logprobs import ChatLogprobs
from tercet.frontend.api.framing import JSON_LINES
from tercet.frontend.api.generation_settings import ChatSettings
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.ollama.common import nanoseconds, timestamp
from tercet.frontend.api.replies.parser import ReplyParser
from tercet.frontend.api.replies.tools import arguments_object
from tercet.frontend.api.responder import GenerationResponder, new_id
from tercet.frontend.api.served import ServedModel
from tercet.frontend.outputs import CompletionOutput, RequestOutput


class Said(Struct):
    """What one line adds to the reply."""

    content: str = ""
    thinking: str = ""
    calls: list[Json] = []


class OllamaReply(GenerationResponder):
    framing = JSON_LINES
    load_seconds = 0.0  # that the request waited for its model

    def __init__(self, model: ServedModel, settings: ChatSettings, chat: PreparedChat) -> None:
        super().__init__([chat.request], settings.stream, prompt_copies=0)
        self._name = settings.model or model.names[0]
        self._began = time.monotonic()
        self._parser = ReplyParser(chat.form)
        self._shows_reasoning = settings.include_reasoning
        self._calls: list[tuple[str, list[str]]] = []  # each function's name, and its arguments so far
        self._logprobs = ChatLogprobs(model.engine, chat.request, settings) if settings.logprobs else None

    def response(self, outputs: Sequence[RequestOutput]) -> Json:
        return self._news(outputs[0].outputs[0]) | self._ending(outputs[0])

    def events(self, delta: RequestOutput) -> list[Json]:
        (output,) = delta.outputs
        lines = [self._news(output)]
        if output.finish_reason:  # some clients read no content in the last line
            lines.append(self._line(Said()) | self._ending(delta))
        return lines

    def ping_events(self) -> list[Json]:
        return [self._line(Said())]

    @abstractmethod
    def _fields(self, said: Said) -> Json: ...

    def _line(self, said: Said) -> Json:
        return {"model": self._name, "created_at": timestamp(time.time()), **self._fields(said), "done": False}

    def _news(self, output: CompletionOutput) -> Json:
        said = Said()
        for kind, text in self._parser.feed(output.text, output.finish_reason):
            if kind == "content":
                said.content += text
            elif kind == "call":
                self._calls.append((text, []))
            elif kind == "arguments":
                self._calls[-1][1].append(text)
            elif self._shows_reasoning:
                said.thinking += text
        if output.finish_reason:  # arguments are an object, so a call is sent whole
            for index, (name, pieces) in enumerate(self._calls):
                function = {"index": index, "name": name, "arguments": arguments_object("".join(pieces))}
                said.calls.append({"id": new_id("call"), "function": function})
        line = self._line(said)
        if self._logprobs is not None:
            line["logprobs"] = self._logprobs.entries(output)
        return line

    def _ending(self, last: RequestOutput) -> Json:
        ending = {
            "done": True,
            "done_reason": last.outputs[0].finish_reason,
            "total_duration": nanoseconds(self.load_seconds + time.monotonic() - self._began),
            "load_duration": nanoseconds(self.load_seconds),
            "prompt_eval_count": last.num_prompt_tokens,
            "prompt_eval_cached_count": last.num_cached_tokens,
            "eval_count": last.num_generated_tokens,
        }
        if times := last.metrics:
            ending["prompt_eval_duration"] = nanoseconds(times.first_token_ts - times.scheduled_ts)
            ending["eval_duration"] = nanoseconds(times.last_token_ts - times.first_token_ts)
        return ending


class ChatReply(OllamaReply):
    def _fields(self, said: Said) -> Json:
        message: Json = {"role": "assistant", "content": said.content}
        if said.thinking:
            message["thinking"] = said.thinking
        if said.calls:
            message["tool_calls"] = said.calls
        return {"message": message}


class GenerateReply(OllamaReply):
    def _fields(self, said: Said) -> Json:
        fields = {"response": said.content}
        if said.thinking:
            fields["thinking"] = said.thinking
        return fields
