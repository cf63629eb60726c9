"""The settings that a request gives as text, such as banned words, as the ids that the core takes."""

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.params import SamplingParams, TokenParams
from tercet.frontend.inputs.tokenizer import TextEncoder


def to_token_params(params: SamplingParams, text: TextEncoder) -> TokenParams:
    """Turn the settings that are given as text into ids."""
    result, encode = params.for_core(), text.encode
    if params.stop and not text.has_tokenizer:
        raise InvalidRequestError("Stop strings need a tokenizer, which skip_tokenizer_init leaves out.")
    if params.bad_words:  # a word has other ids after a space
        runs = {tuple(encode(space + word.lstrip(" "))) for word in params.bad_words for space in ("", " ")}
        result.bad_token_ids = [*(result.bad_token_ids or ()), *map(list, sorted(runs - {()}))]
    if params.dry_sequence_breakers is not None:  # behind a letter, as they stand inside a text
        ends = {encode("a" + breaker)[-1] for breaker in params.dry_sequence_breakers}
        ends |= {token for breaker in params.dry_sequence_breakers for token in encode(breaker)[-1:]}
        result.dry_sequence_breaker_ids = sorted(ends.union(result.dry_sequence_breaker_ids or ()))
    return result
