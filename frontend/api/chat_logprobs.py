"""A chat's logprobs, in the form that OpenAI and Ollama share."""

from collections import defaultdict

from msgspec import Struct

from tercet.frontend.api.generation_settings import ChatSettings
from tercet.frontend.api.replies.tokens import ReplyTokens
from tercet.frontend.api.responder import best_first, floored
from tercet.frontend.engine.handle import Engine
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.outputs import CompletionOutput, Logprobs


class ScoredToken(Struct, gc=False, omit_defaults=True):
    """A reply may hold millions, so the collector skips them."""

    token: str
    logprob: float
    bytes: tuple[int, ...]
    top_logprobs: "list[ScoredToken] | None" = None


class ChatLogprobs:
    """For all the outputs of one request."""

    def __init__(self, engine: Engine, request: PreparedRequest, settings: ChatSettings) -> None:
        self._engine = engine
        self._settings = settings
        self._spellings: dict[int, tuple[str, tuple[int, ...]]] = {}  # by id, for entries to share
        self._tokens: dict[int, ReplyTokens] = defaultdict(lambda: ReplyTokens(engine.vocabulary, request))

    def entries(self, output: CompletionOutput) -> list[ScoredToken]:
        # A caller that asks for ids pairs them with the logprobs, so it gets every token's entry.
        wants_all = self._settings.return_token_ids or self._settings.return_tokens_as_token_ids
        tokens = self._tokens[output.index].take(output)
        return [self._with_best(*token) for token in tokens if token.data or wants_all]

    def _with_best(self, token_id: int, scores: Logprobs, data: bytes) -> ScoredToken:
        entry = self._scored(token_id, scores)
        best_ids = best_first(scores)[: self._settings.top_logprobs]
        entry.top_logprobs = [self._scored(best_id, scores) for best_id in best_ids]
        if len(data) != len(entry.bytes):  # only a part of the token is in the reply
            entry.bytes = tuple(data)
            if data and not self._settings.return_tokens_as_token_ids:
                entry.token = data.decode(errors="replace")
        return entry

    def _scored(self, token_id: int, scores: Logprobs) -> ScoredToken:
        if token_id not in self._spellings:
            text = self._settings.token_text(self._engine, token_id)
            self._spellings[token_id] = text, tuple(self._engine.token_bytes(token_id))
        text, data = self._spellings[token_id]
        return ScoredToken(text, floored(scores[token_id]), data)
