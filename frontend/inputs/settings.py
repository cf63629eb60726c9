"""The settings that a request gives as text, such as banned words, as the ids that the core takes."""

from functools import lru_cache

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


def to_token_params(params: SamplingParams, text: TextEncoder) -> TokenParams:
    """Turn the settings that are given as text into ids."""
    for field in TEXT_SETTINGS:
        if getattr(params, field) and not text.has_tokenizer:
            raise InvalidRequestError(f"{field} needs a tokenizer, which skip_tokenizer_init leaves out.")
    result = params.for_core()
    if params.bad_words and (runs := _banned_runs(tuple(params.bad_words), text)):
        result.bad_token_ids = [*(result.bad_token_ids or ()), *runs]
    if params.dry_sequence_breakers is not None:
        ends = _breaker_ids(tuple(params.dry_sequence_breakers), text)
        result.dry_sequence_breaker_ids = sorted(ends.union(result.dry_sequence_breaker_ids or ()))
    return result


@lru_cache(maxsize=4)  # the prompts of one call share their settings
def _banned_runs(words: tuple[str, ...], text: TextEncoder) -> list[list[int]]:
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


@lru_cache(maxsize=4)
def _breaker_ids(breakers: tuple[str, ...], text: TextEncoder) -> frozenset[int]:
    """The last token of each breaker: alone, and behind a letter, as it stands inside a text."""
    spellings = (text.encode(before + breaker) for breaker in breakers for before in ("", "a"))
    return frozenset(ids[-1] for ids in spellings if ids)
