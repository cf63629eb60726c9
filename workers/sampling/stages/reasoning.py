"""The stage that ends a model's reasoning once it has used its `thinking_token_budget`.

It reads text and not ids, since a tag that is no single token has other ids beside other words.
"""

import math
from typing import Any

from torch import Tensor

from tercet.core.protocol.params import TokenParams
from tercet.workers.sampling.rows import SamplingRows
from tercet.workers.sequence import WorkerSequence
from tercet.workers.transfer import Array

TAG_TOKENS = 32  # the most that a tag and the space around it may take
CHARACTER_TOKENS = 8  # how far reasoning may run over, to finish a character


class ThinkingBudget:
    """A function of a sequence's tokens alone, so forks, drafts and recovery need nothing of it."""

    def __init__(self, tokenizer: Any, params: TokenParams) -> None:
        self._tokenizer = tokenizer
        self._budget = params.thinking_token_budget or 0
        self._start, self._end = params.reasoning_tags or ("<think>", "</think>")
        self._end_ids = tokenizer.encode(self._end, add_special_tokens=False)

    def forced_token(self, sequence: WorkerSequence, length: int) -> int | None:
        """The next token of the closing tag, if it is due."""
        output = sequence.token_ids[sequence.prompt_length : length]
        if (first := self._first_reasoning_token(sequence, output)) is None or (due := first + self._budget) > len(
            output
        ):
            return None
        latest = min(due + CHARACTER_TOKENS, len(output) + 1)
        while due < latest and self._text(output[max(0, due - 4) : due]).endswith("\ufffd"):
            due += 1
        ends = self._end_ids
        due -= next((size for size in range(len(ends) - 1, 0, -1) if output[:due][-size:] == ends[:size]), 0)  # begun
        if not 0 <= len(output) - due < len(self._end_ids) or self._end in self._text(output[:due]):
            return None
        return int(self._end_ids[len(output) - due])

    def _first_reasoning_token(self, sequence: WorkerSequence, output: list[int]) -> int | None:
        """Reasoning begins at the end of the prompt, or with the output's first words, or not at all."""
        prompt_end = sequence.token_ids[max(0, sequence.prompt_length - TAG_TOKENS) : sequence.prompt_length]
        if self._text(prompt_end).rstrip().endswith(self._start):
            return 0
        for count in range(1, min(len(output), TAG_TOKENS) + 1):
            if (text := self._text(output[:count]).lstrip()).startswith(self._start):
                return count
            if not self._start.startswith(text):
                break
        return None

    def _text(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))


def may_end_reasoning(rows: SamplingRows) -> Array:
    over = rows.generated - rows["thinking_token_budget"]
    return (over >= 0) & (over < 2 * TAG_TOKENS + CHARACTER_TOKENS)


def end_reasoning(logits: Tensor, rows: SamplingRows) -> None:
    for row, (budget, sequence, length) in enumerate(
        zip(rows.prepared, rows.sequences, rows.lengths.tolist(), strict=True)
    ):
        if (token := budget.forced_token(sequence, length)) is not None and token < logits.shape[1]:
            logits[row].fill_(-math.inf)[token : token + 1].fill_(0.0)
