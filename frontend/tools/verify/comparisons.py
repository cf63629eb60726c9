"""Comparing two sets of results, such as this engine's and transformers'. A disagreement is an `AssertionError`."""

import re
import warnings
from collections.abc import Iterator, Sequence

from tercet.frontend.outputs import CompletionOutput, Logprobs, RequestOutput

Results = Sequence[RequestOutput]


def check_outputs_equal(
    expected: Results, actual: Results, *, tolerance: float | None = None, tie: float | None = None
) -> None:
    """The same ids and the same text.

    With `tolerance`, the tokens' logprobs, the prompts' and the beams' scores agree within it. With `tie`, the tokens
    may part, with a warning, where the expected logprobs of the two are within it. Both need `logprobs` on both sides.
    """
    for name, ours, theirs in _pairs(expected, actual):
        _require(ours.prompt_token_ids == theirs.prompt_token_ids, f"{name}: the prompts' ids differ.")
        _require(ours.encoder_prompt_token_ids == theirs.encoder_prompt_token_ids, f"{name}: the encoders' ids differ.")
        if tolerance is not None:
            for position, (token, want, got) in enumerate(_prompt_entries(name, ours, theirs), 1):
                _within(f"{name}, prompt token {position}", want[token].logprob, got[token].logprob, tolerance)
        for left, right in zip(ours.outputs, theirs.outputs, strict=True):
            _check_equal(f"{name}, output {left.index}", left, right, tolerance, tie)


def check_logprobs_close(
    expected: Results,
    actual: Results,
    *,
    top_k: int = 5,
    every_position: bool = False,
    skip_tokens: int | tuple[int, int] = 0,
    exempt: str | re.Pattern[str] | None = None,
) -> None:
    """For low precision. Where the tokens first differ, each must be among the other side's `top_k`; that ends it.

    `every_position` asks the same of equal tokens. `skip_tokens` leaves out leading tokens, of both sides or of each.
    Where both tokens' text matches `exempt`, anything goes and the comparison continues. Prompt logprobs are on both
    sides or neither, with the same `top_k` sets. A divergence that is tolerated warns, as do equal ids with other text.
    """
    skips = (skip_tokens, skip_tokens) if isinstance(skip_tokens, int) else skip_tokens
    for name, ours, theirs in _pairs(expected, actual):
        for position, (_, want, got) in enumerate(_prompt_entries(name, ours, theirs), 1):
            best = _best(want, top_k), _best(got, top_k)
            _require(best[0] == best[1], f"{name}, prompt token {position}: the top {top_k} are {best[0]}, {best[1]}.")
        for left, right in zip(ours.outputs, theirs.outputs, strict=True):
            _check_close(f"{name}, output {left.index}", left, right, top_k, every_position, skips, exempt)


def _check_equal(
    name: str, left: CompletionOutput, right: CompletionOutput, tolerance: float | None, tie: float | None
) -> None:
    for position, (a, b) in enumerate(zip(left.token_ids, right.token_ids, strict=False)):
        if a != b:
            parting = f"{name}, token {position}: expected {a} but got {b}.{_texts(left, right)}"
            _require(tie is not None, parting)
            want = _logprobs(name, left)[position]
            _require(b in want and abs(want[a].logprob - want[b].logprob) <= (tie or 0), parting)
            warnings.warn(f"A tie. {parting}", stacklevel=3)
            return
        if tolerance is not None:
            want, got = _logprobs(name, left)[position], _logprobs(name, right)[position]
            _within(f"{name}, token {position}", want[a].logprob, got[a].logprob, tolerance)
    _same_length(name, left.token_ids, right.token_ids)
    _require(left.text == right.text, f"{name}: the ids are equal but the text is not.{_texts(left, right)}")
    if tolerance is not None and (left.score, right.score) != (None, None):
        _require(None not in (left.score, right.score), f"{name}: only one side is a beam.")
        _within(f"{name}, score", left.score or 0, right.score or 0, tolerance)


def _check_close(
    name: str,
    left: CompletionOutput,
    right: CompletionOutput,
    top_k: int,
    every_position: bool,
    skips: tuple[int, int],
    exempt: str | re.Pattern[str] | None,
) -> None:
    ids = left.token_ids[skips[0] :], right.token_ids[skips[1] :]
    entries = _logprobs(name, left)[skips[0] :], _logprobs(name, right)[skips[1] :]
    for position, (a, b, want, got) in enumerate(zip(*ids, *entries, strict=False)):
        place = f"{name}, token {position}"
        if exempt and all(re.fullmatch(exempt, entry.decoded_token or "") for entry in (want[a], got[b])):
            if a != b:
                warnings.warn(f"{place}: {a} and {b} differ, and are exempt.", stacklevel=3)
            continue
        if a != b or every_position:
            for token, others in ((a, _best(got, top_k)), (b, _best(want, top_k))):
                _require(token in others, f"{place}: {token} is not in the other's {others}.{_texts(left, right)}")
        if a != b:
            warnings.warn(f"{place}: {a} and {b} differ, within the top {top_k}.{_texts(left, right)}", stacklevel=3)
            return
    _same_length(name, *ids)
    if left.token_ids == right.token_ids and left.text != right.text:
        warnings.warn(f"{name}: the ids are equal but the text is not.{_texts(left, right)}", stacklevel=3)


def _pairs(expected: Results, actual: Results) -> Iterator[tuple[str, RequestOutput, RequestOutput]]:
    _require(len(expected) == len(actual) > 0, f"There are {len(expected)} results and {len(actual)} to compare.")
    for index, (ours, theirs) in enumerate(zip(expected, actual, strict=True)):
        counts = len(ours.outputs), len(theirs.outputs)
        _require(counts[0] == counts[1], f"Prompt {index}: expected {counts[0]} outputs but got {counts[1]}.")
        yield f"Prompt {index}", ours, theirs


def _prompt_entries(name: str, ours: RequestOutput, theirs: RequestOutput) -> list[tuple[int, Logprobs, Logprobs]]:
    want, got = ours.prompt_logprobs or [], theirs.prompt_logprobs or []
    _require(bool(want) == bool(got), f"{name}: only one side has prompt logprobs.")
    _require(
        [entry is None for entry in want] == [entry is None for entry in got],
        f"{name}: the prompt logprobs are for different positions.",
    )
    return [(token, a, b) for token, a, b in zip(ours.prompt_token_ids, want, got, strict=False) if a and b]


def _logprobs(name: str, output: CompletionOutput) -> list[Logprobs]:
    entries = output.logprobs or []
    _require(len(entries) == len(output.token_ids), f"{name}: this comparison needs logprobs for every token.")
    return entries


def _best(entries: Logprobs, top_k: int) -> list[int]:
    return sorted(token for token, entry in entries.items() if entry.rank <= top_k)


def _texts(left: CompletionOutput, right: CompletionOutput) -> str:
    return f"\n  expected: {left.text!r}\n  actual:   {right.text!r}"


def _same_length(name: str, left: list[int], right: list[int]) -> None:
    _require(len(left) == len(right), f"{name}: expected {len(left)} tokens but got {len(right)}.")


def _within(name: str, want: float, got: float, tolerance: float) -> None:
    _require(want == got or abs(want - got) <= tolerance, f"{name}: expected a logprob of {want} but got {got}.")


def _require(holds: bool, message: str) -> None:
    if not holds:  # not an assert statement, which -O would remove
        raise AssertionError(message)
