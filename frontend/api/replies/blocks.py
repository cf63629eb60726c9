"""Replies that are a list of blocks, each of reasoning, of text or of one call."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from tercet.frontend.api.chat import PreparedChat
from tercet.frontend.api.framing import NAMED_EVENTS
from tercet.frontend.api.json_text import Json
from tercet.frontend.api.replies.parser import ReplyParser
from tercet.frontend.api.replies.pieces import Piece
from tercet.frontend.api.responder import GenerationResponder
from tercet.frontend.outputs import RequestOutput

BlockKind = Literal["reasoning", "content", "call"]


class Block(Struct):
    kind: BlockKind
    index: int
    name: str  # a call's function
    texts: list[str] = []  # a call's are its arguments

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockResponder(GenerationResponder):
    """A dialect writes the events, and gathers the reply as it does so.

    A whole output is read as one delta.
    """

    framing = NAMED_EVENTS

    def __init__(self, chat: PreparedChat) -> None:
        super().__init__([chat.request], chat.asked.stream, prompt_copies=0)
        self.reply: Json = {}
        self._chat = chat
        self._parser = ReplyParser(chat.form)
        self._block: Block | None = None
        self._begun = False

    def response(self, outputs: Sequence[RequestOutput]) -> Json:
        self.events(outputs[0])
        return self.reply

    def events(self, delta: RequestOutput) -> list[Json]:
        events: list[Json] = []
        if not self._begun:
            self._begun = True
            events += self._begin(delta)
        (output,) = delta.outputs
        for piece in self._parser.feed(output.text, output.finish_reason):
            if piece.kind != "reasoning" or self._chat.asked.include_reasoning:
                events += self._add(piece)
        if output.finish_reason:
            if self._block is not None:
                events += self._close(self._block, is_cut=output.finish_reason != "stop")
            events += self._end(delta)
        return events

    def _add(self, piece: Piece) -> Iterator[Json]:
        kind, text = piece
        if kind == "call":
            yield from self._next_block(kind, name=text)
            return
        if kind != "arguments" and (self._block is None or self._block.kind != kind):
            yield from self._next_block(kind, name="")
        if self._block is not None:
            self._block.texts.append(text)
            yield from self._extend(self._block, text)

    def _next_block(self, kind: BlockKind, name: str) -> Iterator[Json]:
        index = 0
        if self._block is not None:
            yield from self._close(self._block, is_cut=False)
            index = self._block.index + 1
        self._block = Block(kind, index, name)
        yield from self._open(self._block)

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
