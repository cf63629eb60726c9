"""Guessing a sequence's next tokens from what followed its last few tokens before."""

from tercet.core.protocol.params import TokenParams

SHORTEST_MATCH = 3  # shorter ones mostly guess wrong, and a wrong guess is wasted compute
LONGEST_MATCH = 16
MAX_INDEXED_PROMPT = 1 << 18  # tokens, over all of a request's samples; each takes about 150 bytes


def can_draft(params: TokenParams) -> bool:
    """Drafts are checked several positions at once, which a sampler with state of its own cannot do."""
    return not (params.use_beam_search or params.mirostat_mode or params.structured_outputs or params.logits_processors)


class Drafter:
    """An index of one sequence's n-grams that grows with it."""

    def __init__(self, prompt_length: int = 0, num_samples: int = 1) -> None:
        self._follower: dict[tuple[int, ...], int] = {}  # the position after an n-gram's latest occurrence
        self._indexed = max(SHORTEST_MATCH, prompt_length - MAX_INDEXED_PROMPT // num_samples)

    def guess(self, tokens: list[int], limit: int) -> list[int]:
        for position in range(self._indexed, len(tokens)):
            self._follower[tuple(tokens[position - SHORTEST_MATCH : position])] = position
        self._indexed = max(self._indexed, len(tokens))
        end = self._follower.get(tuple(tokens[-SHORTEST_MATCH:]))
        if end is None:
            return []
        matched = SHORTEST_MATCH
        while matched < min(end, LONGEST_MATCH) and tokens[end - matched - 1] == tokens[-matched - 1]:
            matched += 1
        # The longer the copying has gone on, the further it is likely to go.
        count, period = min(limit, 2 * (matched - SHORTEST_MATCH + 1)), len(tokens) - end
        return [tokens[end + offset % period] for offset in range(count)]
