"""One of a stream's sequences, from its token ids to its text and its logprobs."""

import bisect
import operator

from tercet.core.protocol import messages as wire
from tercet.frontend.engine.detokenizer import Detokenizer, StopStrings, Vocabulary
from tercet.frontend.inputs.prompts import PreparedRequest
from tercet.frontend.inputs.settings import stop_list
from tercet.frontend.outputs import CompletionOutput, Logprob, Logprobs


class Sample:
    """One sequence's tokens. The lists run in parallel, and `token_ids` grows last."""

    def __init__(
        self, index: int, prepared: PreparedRequest, vocabulary: Vocabulary | None, end_ids: frozenset[int]
    ) -> None:
        params = prepared.params
        self.index = index
        self.detokenizer = None
        if vocabulary is not None and params.detokenize:
            self.detokenizer = Detokenizer(
                vocabulary, prepared.prompt_token_ids, params.skip_special_tokens, prepared.kept_token_ids
            )
        self.stops = None
        if params.stop:
            self.stops = StopStrings(stop_list(params), params.include_stop_str_in_output)
        self._vocabulary = vocabulary
        self._min_tokens = prepared.resolved.min_tokens or 0
        self._unwritten = frozenset() if params.include_stop_str_in_output else end_ids
        self.texts: list[str] = []
        self.logprobs: list[Logprobs] | None = None if params.logprobs is None else []
        self.sums = [0.0]  # the cumulative logprob before each token, and after the last
        self.token_ids: list[int] = []
        self.routed_experts: list[bytes] = []  # which may run past a stop string
        self.sampler_state: float | None = None
        self.versions: list[tuple[int, str]] | None = None  # as `CompletionOutput.weight_versions`
        self.num_read = 0  # the tokens that deltas have held
        self.tail = ""  # what was held back until the end
        self.stop_reason: int | str | None = None
        self.score: float | None = None
        self.finish_reason: wire.FinishReason | None = None

    def add(self, token_id: int, logprob: float, details: wire.TokenLogprobs | None) -> None:
        """A stop string ends it."""
        detokenizer = self.detokenizer
        stops = self.stops
        text = ""
        if detokenizer is not None and token_id not in self._unwritten:
            text = detokenizer.add(token_id)
            if stops:
                armed = len(self.token_ids) >= self._min_tokens
                if skipped := detokenizer.skipped_text(token_id):
                    text = stops.add_skipped(skipped, armed)
                else:
                    text = stops.add(text, armed)
        self.texts.append(text)
        self.sums.append(self.sums[-1] + logprob)
        if details is not None and self.logprobs is not None:
            self.logprobs.append(as_logprobs(self._vocabulary, token_id, details))
        self.token_ids.append(token_id)
        if stops and stops.match:
            self.stop_reason = stops.match
            self.finish_reason = "stop"

    def end(self, reason: wire.FinishReason, stop_token_id: int | None = None) -> None:
        if self.finish_reason is not None:
            return
        if self.stops:
            self.tail += self.stops.flush()
        if self.detokenizer:
            self.tail += self.detokenizer.flush()
        self.stop_reason = stop_token_id
        self.finish_reason = reason

    def since(self, start: int) -> CompletionOutput:
        reason = self.finish_reason  # read first: once it is set, nothing more is added
        end = len(self.token_ids)
        text = "".join(self.texts[start:end])
        output = CompletionOutput(self.index, text, self.token_ids[start:end], None, self.sums[end])
        if self.logprobs is not None:
            output.logprobs = self.logprobs[start:end]
        output.weight_versions = self.versions
        if reason:
            output.text += self.tail
            output.finish_reason = reason
            output.stop_reason = self.stop_reason
            output.score = self.score
        return output


def as_logprobs(vocabulary: Vocabulary | None, token_id: int, details: wire.TokenLogprobs) -> Logprobs:
    def text(id_: int) -> str | None:
        return None if vocabulary is None else vocabulary.text_of(id_)

    entries = {token_id: Logprob(details.logprob, details.rank, text(token_id))}
    for id_, logprob in zip(details.top_token_ids, details.top_logprobs, strict=False):
        if id_ != token_id:
            rank = 1 + bisect.bisect_left(details.top_logprobs, -logprob, key=operator.neg)
            entries[id_] = Logprob(logprob, rank, text(id_))
    return entries
