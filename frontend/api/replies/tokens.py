"""Pairing an output's tokens with the bytes that each adds to the reply's text."""

import bisect
from typing import NamedTuple

from tercet.frontend.engine.detokenizer import Vocabulary
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import CompletionOutput, Logprobs


class ReplyToken(NamedTuple):
    token_id: int
    logprobs: Logprobs
    data: bytes  # empty for an end token, a skipped special token, and the tokens of a stop string


class ReplyTokens:
    """One output's tokens. Like its text, one is held back while it may be part of a stop string."""

    def __init__(self, vocabulary: Vocabulary | None, request: PreparedRequest) -> None:
        assert vocabulary is not None  # a chat cannot be prepared without one
        params = request.params
        self._vocabulary = vocabulary
        self._unwritten: set[int] = set()
        if params.skip_special_tokens:
            self._unwritten.update(vocabulary.special_ids - request.kept_token_ids)
        if not params.include_stop_str_in_output:
            self._unwritten.update(request.resolved.end_token_ids)
        self._opening = vocabulary.special_ids.issuperset(request.prompt_token_ids)
        self._has_stops = bool(params.stop)
        self._held: list[ReplyToken] = []
        self._shown = 0  # how many of the held tokens' bytes the text already has
        self._unshown = b""  # the rest of their bytes

    def take(self, output: CompletionOutput) -> list[ReplyToken]:
        """The tokens whose place in the reply is now certain."""
        new = list(map(self._written, output.token_ids, output.logprobs or ()))
        if not self._has_stops:
            return new
        self._held += new
        self._unshown += b"".join(token.data for token in new)
        size = _size_in(self._unshown, output.text)
        self._shown += size
        self._unshown = self._unshown[size:]
        taken = []
        for token in self._held:
            if len(token.data) > self._shown and not output.finish_reason:
                break
            taken.append(token._replace(data=token.data[: self._shown]))
            self._shown -= len(taken[-1].data)
        del self._held[: len(taken)]
        return taken

    def _written(self, token_id: int, logprobs: Logprobs) -> ReplyToken:
        if token_id in self._unwritten:
            return ReplyToken(token_id, logprobs, b"")
        if self._opening:
            piece = self._vocabulary.opening(token_id)
            self._opening = False
        else:
            piece = self._vocabulary[token_id]
        data = piece.encode() if isinstance(piece, str) else piece
        return ReplyToken(token_id, logprobs, data)


def _size_in(data: bytes, text: str) -> int:
    """How many of the first bytes spell `text`, in which U+FFFD stands for up to three broken ones."""

    def characters(size: int) -> int:
        return len(data[:size].decode(errors="replace"))

    return bisect.bisect_right(range(len(data) + 1), len(text), key=characters) - 1
