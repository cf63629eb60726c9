"""Replies that are a list of blocks, each of reasoning, of text or of one call: those of Responses and Anthropic."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from tercet.frontend.api.fields import unsupported
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.openai.bodies import ChatBody
from tercet.frontend.api.replies.parser import ReplyForm, ReplyParser
from tercet.frontend.api.responder import GenerationResponder
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import RequestOutput


class Chat(NamedTuple):
    """A chat that is ready to run, and how its reply is read."""

    body: ChatBody
    request: PreparedRequest
    form: ReplyForm


class Block(Struct):
    kind: Literal["reasoning", "content", "call"]
    index: int
    name: str  # a call's function
    texts: list[str] = []  # a call's are its arguments

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockResponder(GenerationResponder):
    """A dialect writes the events, and gathers the reply as it does so. A whole output is read as one delta."""

    names_events = True

    def __init__(self, chat: Chat) -> None:
        body = chat.body
        beyond = {"n": body.n > 1, "logprobs": body.logprobs, "return_token_ids": body.return_token_ids}
        for field, is_asked in (beyond | {"prompt_logprobs": body.prompt_logprobs is not None}).items():
            if is_asked:  # the reply has no place for these
                raise unsupported(field)
        super().__init__([chat.request], body.stream, prompt_copies=0)
        self._chat, self._parser = chat, ReplyParser(chat.form)
        self._block: Block | None = None
        self._begun = False
        self.reply: Json = {}

    def response(self, outputs: Sequence[RequestOutput]) -> Json:
        self.events(outputs[0])
        return self.reply

    def events(self, delta: RequestOutput) -> list[Json]:
        events = [] if self._begun else list(self._begin(delta))
        self._begun = True
        (output,) = delta.outputs
        for kind, text in self._parser.feed(output.text, output.finish_reason):
            if kind == "reasoning" and not self._chat.body.include_reasoning:
                continue
            block = self._block
            if kind != "arguments" and (block is None or kind == "call" or kind != block.kind):
                events += self._close(block, is_cut=False) if block else ()
                block = self._block = Block(kind, block.index + 1 if block else 0, text if kind == "call" else "")
                events += self._open(block)
            if block is not None and kind != "call":
                block.texts.append(text)
                events += self._extend(block, text)
        if output.finish_reason:
            events += self._close(self._block, is_cut=output.finish_reason != "stop") if self._block else ()
            events += self._end(delta)
        return events

    @abstractmethod
    def _begin(self, first: RequestOutput) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _extend(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, block: Block, is_cut: bool) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self, last: RequestOutput) -> Iterator[Json]: ...


def chat_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def joined_fields(mapped: Json, given: Json, own: type[Struct]) -> Json:
    """A dialect's own fields as a chat's, and beside them the rest of its body, such as sampling settings."""
    rest = {name: value for name, value in given.items() if name not in own.__struct_fields__}
    mapped = {name: value for name, value in mapped.items() if value is not None}
    if twice := rest.keys() & mapped.keys():
        raise unsupported(min(twice))
    return rest | mapped
