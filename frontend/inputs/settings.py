"""The settings that a request gives as text, such as banned words, as the ids that the core takes."""

from functools import lru_cache, partial

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.params import MAX_RUN_LENGTH, SamplingParams, TokenParams
from tercet.frontend.inputs.tokenizer import TextEncoder

TEXT_SETTINGS = ("stop", "bad_words", "dry_sequence_breakers")  # which need a tokenizer


def checked_params(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise InvalidRequestError(f"The sampling parameters must be a SamplingParams, not {type(params).__name__}.")
    return params.checked()


def stop_list(params: SamplingParams) -> list[str]:
    if isinstance(params.stop, str):
        return [params.stop]
    return params.stop or []


class SettingsEncoder:
    def __init__(self, text: TextEncoder) -> None:
        self._has_tokenizer = text.has_tokenizer
        # The prompts of one call share their settings.
        self._banned_runs = lru_cache(maxsize=4)(partial(_banned_runs, text))
        self._breaker_ids = lru_cache(maxsize=4)(partial(_breaker_ids, text))

    def to_token_params(self, params: SamplingParams) -> TokenParams:
        """Turn the settings that are given as text into ids."""
        for field in TEXT_SETTINGS:
            if getattr(params, field) and not self._has_tokenizer:
                raise InvalidRequestError(f"{field} needs a tokenizer, which skip_tokenizer_init leaves out.")
        result = params.for_core()
        if params.bad_words and (runs := self._banned_runs(tuple(params.bad_words))):
            result.bad_token_ids = [*(result.bad_token_ids or ()), *runs]
        if params.dry_sequence_breakers is not None:
            ends = self._breaker_ids(tuple(params.dry_sequence_breakers))
            result.dry_sequence_breaker_ids = sorted(ends.union(result.dry_sequence_breaker_ids or ()))
        return result


def _banned_runs(text: TextEncoder, words: tuple[str, ...]) -> list[list[int]]:
    runs = set()
    for word in words:
        for space in ("", " "):  # a word has other ids after a space
            run = text.encode(space + word.lstrip(" "))
            if len(run) > MAX_RUN_LENGTH:
                raise InvalidRequestError(
                    f"bad_words holds {word[:40]!r}…, which has {len(run):,} tokens. The limit is {MAX_RUN_LENGTH}."
                )
            runs.add(tuple(run))
    return [list(run) for run in sorted(runs) if run]


def _breaker_ids(text: TextEncoder, breakers: tuple[str, ...]) -> frozenset[int]:
    """The last token of each breaker: alone, and behind a letter, as it stands inside a text."""
    spellings = (text.encode(before + breaker) for breaker in breakers for before in ("", "a"))
    return frozenset(ids[-1] for ids in spellings if ids)
