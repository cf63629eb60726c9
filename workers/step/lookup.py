"""Drafts without a model: what followed a sequence's last tokens when they came before.

The longest match decides. If it stands in several places, they vote on each token of the draft. The method `suffix`
searches the sequence itself and earlier answers, and `ngram` is the case with no answers and one voter.

A text here is a string with a character for each token, as strings are quick to search. A sequence's own text has no
index, since most of a long prompt would be indexed and never looked up.

The search needs the last token on the host, so these drafts wait for the step before. Going on from older tokens
would avoid that, but would waste a whole draft wherever an answer leaves the text that it copies.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tercet.core.protocol.steps import Step
from tercet.core.speculation import SpeculativeConfig
from tercet.workers.sampling import Sampler
from tercet.workers.step.answers import RUN_LENGTHS, AnswerStore
from tercet.workers.step.proposers import Proposal, Proposer
from tercet.workers.step.rows import StepRows

SUFFIX_VOTERS = 8  # from a sequence's own text


class Rules(NamedTuple):
    shortest: int  # match that gives a draft
    longest: int  # match that is looked for
    draft_length: Callable[[int], int]  # the most, for a match of some length
    own_voters: int = 1
    least_chance: float = 0.0  # of a draft up to its last token, going by the votes


class Match(NamedTuple):
    length: int
    sequel: str  # what followed it


def lookup_proposer(speculation: SpeculativeConfig) -> "LookupProposer":
    if speculation.method == "ngram":
        return LookupProposer(_ngram_rules(speculation), None)
    answers = None
    if speculation.keeps_answers:
        answers = AnswerStore(speculation.suffix_decoding_max_cached_requests)
    return LookupProposer(_suffix_rules(speculation), answers)


def _ngram_rules(speculation: SpeculativeConfig) -> Rules:
    shortest, longest = speculation.lookup_range

    def draft_length(matched: int) -> int:
        """The longer the copying has gone on, the further it is likely to go."""
        if matched == longest:
            return speculation.num_speculative_tokens
        return 2 * (matched - shortest + 1)

    return Rules(shortest, longest, draft_length)


def _suffix_rules(speculation: SpeculativeConfig) -> Rules:
    """The depth bounds a match and its draft together. The match gets what the longest draft leaves of it."""
    depth = speculation.suffix_decoding_max_tree_depth
    factor = speculation.suffix_decoding_max_spec_factor
    shortest = min(RUN_LENGTHS)
    most = max(min(int(factor * matched), depth - matched) for matched in range(shortest, depth))
    most = min(most, speculation.num_speculative_tokens)

    def draft_length(matched: int) -> int:
        return min(int(factor * matched), most)

    return Rules(shortest, depth - most, draft_length, SUFFIX_VOTERS, speculation.suffix_decoding_min_token_prob)


class LookupProposer(Proposer):
    def __init__(self, rules: Rules, answers: AnswerStore | None) -> None:
        self._rules = rules
        self._answers = answers
        self._texts: dict[int, str] = {}  # by seq_id
        self._salts: dict[int, bytes] = {}  # likewise

    def propose(self, seq_ids: list[int], limits: list[int], sampler: Sampler | None) -> Proposal:
        lengths = []
        edits = []
        for seq_id, limit in zip(seq_ids, limits, strict=True):
            text = self._text(seq_id)
            draft = self._guess(text, self._salts[seq_id], limit)
            lengths.append(len(draft))
            edits += [(seq_id, position, ord(token)) for position, token in enumerate(draft, len(text))]
        self.table.write(edits)
        return Proposal(lengths, [])

    def observe(self, step: Step, rows: StepRows) -> None:
        for join in step.joins:
            self._texts.pop(join.seq_id, None)
            self._salts[join.seq_id] = join.salt
        if self._answers is not None:
            for salt, token_ids in step.answers:
                self._answers.add(salt, _as_text(token_ids))

    def forget_answers(self) -> None:
        if self._answers is not None:
            self._answers.clear()

    def _text(self, seq_id: int) -> str:
        text = self._texts.get(seq_id, "")
        text += _as_text(self.table.sequences[seq_id].token_ids[len(text) :])
        self._texts[seq_id] = text
        return text

    def _guess(self, text: str, salt: bytes, limit: int) -> str:
        matches = self._own_matches(text, limit) + self._matches_in_answers(text, salt, limit)
        if not matches:
            return ""
        matched = max(match.length for match in matches)
        length = min(limit, self._rules.draft_length(matched))
        sequels = [match.sequel[:length] for match in matches if match.length == matched]
        return _vote(sequels, self._rules.least_chance)

    def _own_matches(self, text: str, limit: int) -> list[Match]:
        """Only the longest, and the latest first. The search goes backwards through the text once."""
        rules = self._rules
        matched = rules.shortest - 1
        end = len(text) - 1  # of the latest earlier run that equals the last `matched` tokens
        while matched < rules.longest:
            start = text.rfind(text[-matched - 1 :], 0, end)
            if start < 0:
                break
            matched += 1
            end = start + matched
        if matched < rules.shortest:
            return []

        ends = [end]
        while len(ends) < rules.own_voters and (start := text.rfind(text[-matched:], 0, ends[-1] - 1)) >= 0:
            ends.append(start + matched)
        # A sequel that reaches the end of the text goes on with itself.
        return [Match(matched, (text[end : end + limit] * limit)[:limit]) for end in ends]

    def _matches_in_answers(self, text: str, salt: bytes, limit: int) -> list[Match]:
        if self._answers is None:
            return []
        ending = text[-self._rules.longest :]
        matches = []
        for answer, end in self._answers.candidates(salt, text):
            length = _common_ending(ending, answer[max(0, end - len(ending)) : end])
            if length >= self._rules.shortest:
                matches.append(Match(length, answer[end : end + limit]))
        return matches


def _as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))


def _common_ending(one: str, other: str) -> int:
    length = 0
    for ours, theirs in zip(reversed(one), reversed(other), strict=False):
        if ours != theirs:
            break
        length += 1
    return length


def _vote(sequels: list[str], least_chance: float) -> str:
    """Each token is the commonest among the sequels that agree so far. The earlier sequel wins a tie."""
    if len(set(sequels)) == 1:
        return sequels[0]
    voters = len(sequels)
    draft = ""
    while votes := [sequel[len(draft)] for sequel in sequels if len(sequel) > len(draft)]:
        token = max(votes, key=votes.count)
        if votes.count(token) < least_chance * voters:
            break
        draft += token
        sequels = [sequel for sequel in sequels if sequel.startswith(draft)]
    return draft
