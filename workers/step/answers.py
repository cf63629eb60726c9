"""The latest answers, and where a run of tokens stands in them.

The index is a hash table with chains, as in a compressor: each position points to the one before it that had the same
hash. Positions count from the first answer ever added, and the arrays are rings, so nothing is ever unlinked. A chain
simply ends where it reaches an answer that has gone. A search follows a few links, whatever the store holds.

How fast a reply comes shows whether its drafts were right, so an answer is found only under its own salt.
"""

from array import array
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple
from zlib import crc32

CAPACITY = 1 << 20  # tokens, for which the arrays take 40 MB
RUN_LENGTHS = (4, 2)  # that are indexed. The chain of a common pair is too long to reach the best match by.
MAX_LINKS = 16  # that a search follows in each chain
NOWHERE = -1


class StoredAnswer(NamedTuple):
    salt: bytes
    text: str  # a character for each token
    start: int  # the position of its first token


class Chains:
    """Of the runs of one length. A run's position is that of the token after it."""

    def __init__(self, length: int, capacity: int) -> None:
        self._length = length
        self._capacity = capacity
        self._latest = array("q", [NOWHERE]) * capacity  # by hash
        self._previous = array("q", [NOWHERE]) * capacity  # by position

    def add(self, answer: StoredAnswer) -> None:
        for end in range(self._length, len(answer.text)):
            bucket = self._bucket(answer.salt, answer.text, end)
            position = answer.start + end
            self._previous[position % self._capacity] = self._latest[bucket]
            self._latest[bucket] = position

    def positions(self, salt: bytes, text: str, oldest: int) -> Iterator[int]:
        """Where the end of `text` may stand, the latest first."""
        if len(text) < self._length:
            return
        position = self._latest[self._bucket(salt, text, len(text))]
        for _ in range(MAX_LINKS):
            if position < oldest:
                return
            yield position
            position = self._previous[position % self._capacity]

    def _bucket(self, salt: bytes, text: str, end: int) -> int:
        """Not by `hash`, which differs between the workers that share a model."""
        run = text[end - self._length : end].encode("utf-8", "surrogatepass")
        return crc32(salt + run) % self._capacity


class AnswerStore:
    def __init__(self, max_answers: int, capacity: int = CAPACITY) -> None:
        self._max_answers = max_answers
        self._capacity = capacity
        self._answers: deque[StoredAnswer] = deque()  # the oldest first
        self._owners: list[StoredAnswer | None] = [None] * capacity  # by position
        self._chains = [Chains(length, capacity) for length in RUN_LENGTHS]
        self._end = 0  # the position of the next answer

    def add(self, salt: bytes, text: str) -> None:
        """The oldest answers make room."""
        text = text[-self._capacity :]
        if len(text) <= min(RUN_LENGTHS):
            return
        answer = StoredAnswer(salt, text, self._end)
        self._end += len(text)
        self._answers.append(answer)
        while len(self._answers) > self._max_answers or self._end - self._answers[0].start > self._capacity:
            self._set_owner(self._answers.popleft(), None)
        self._set_owner(answer, answer)
        for chains in self._chains:
            chains.add(answer)

    def clear(self) -> None:
        while self._answers:
            self._set_owner(self._answers.popleft(), None)

    def candidates(self, salt: bytes, text: str) -> Iterator[tuple[str, int]]:
        """Answers with this salt, each with an offset before which it probably has the last tokens of `text`."""
        if not self._answers:
            return
        oldest = self._answers[0].start
        found = [position for chains in self._chains for position in chains.positions(salt, text, oldest)]
        for position in dict.fromkeys(found):
            answer = self._owners[position % self._capacity]
            if answer is not None and answer.salt == salt:
                yield answer.text, position - answer.start

    def _set_owner(self, answer: StoredAnswer, owner: StoredAnswer | None) -> None:
        for position in range(answer.start, answer.start + len(answer.text)):
            self._owners[position % self._capacity] = owner
