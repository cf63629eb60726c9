"""The fields and values of llama.cpp's server that differ from Tercet's by more than a name."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.params import MAX_LISTED, Amount, Natural, Phrase
from tercet.frontend.api.field_names import SYNONYMS
from tercet.frontend.api.fields import present, read
from tercet.frontend.api.json_text import Json
from tercet.frontend.engine.handle import Engine

NO_LIMIT = (-1, -2)  # as a length: without end, and to the end of the context
RANDOM_SEED = -1
# In the order in which Tercet applies them, each with the values that turn it off.
SAMPLERS: dict[str, Json] = {
    "top_n_sigma": {"nsigma": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "tfs_z": {"tfs": 1},
    "typ_p": {"typical_p": 1},
    "xtc": {"xtc_probability": 0},
    "infill": {},
    "temperature": {"temperature": 1, "dynatemp_min": 0, "dynatemp_max": 0},
}
INFILL_CUTOFF = 0.2  # of the sampler `infill`, which here only drops the tokens that are less likely
PENALTIES: dict[str, Json] = {"penalties": {"repeat_last_n": 0}, "dry": {"dry_multiplier": 0}}

Biases = Annotated[list[tuple[int | Phrase, float | bool]], Meta(max_length=MAX_LISTED)]


class LlamaCppFields(Struct, kw_only=True):
    n_probs: Annotated[Natural, doc("Report logprobs, with this many likeliest tokens.")] = 0
    dry_penalty_last_n: Annotated[int | None, doc("As dry_range, but -1 searches all and 0 turns DRY off.")] = None
    dynatemp_range: Annotated[Amount, doc("Dynamic temperature, this far to either side of temperature.")] = 0
    samplers: Annotated[
        list[str], Meta(max_length=32), doc("The samplers to use, in order. The others are turned off.")
    ] = []
    reasoning_format: Annotated[
        Literal["auto", "deepseek", "none"], doc("With none, a chat's reasoning stays in its content.")
    ] = "auto"


class ListedBiases(Struct):
    logit_bias: Biases


def with_own_values(body: Any, engine: Engine) -> Json:
    """The body without the values that Tercet's types would refuse or misread. It is not checked yet."""
    fields = present(body)
    for name in SYNONYMS["max_tokens"]:
        if fields.get(name) in NO_LIMIT:
            del fields[name]
    if fields.get("seed") == RANDOM_SEED:
        del fields["seed"]
    if isinstance(fields.get("logit_bias"), list):
        _add_biases(fields, read(fields, ListedBiases).logit_bias, engine)
    return fields


def asks_for_no_limit(body: Json) -> bool:
    return any(body.get(name) in NO_LIMIT for name in SYNONYMS["max_tokens"])


def translated(fields: Json, engine: Engine, is_chat: bool) -> Json:
    """The fields, with Tercet's settings for those of `LlamaCppFields` among them."""
    if fields.keys().isdisjoint(LlamaCppFields.__struct_fields__):
        return fields
    theirs = read(fields, LlamaCppFields)
    ours = dict(fields)
    if theirs.n_probs and is_chat:
        ours["logprobs"] = True
        ours.setdefault("top_logprobs", theirs.n_probs)
    elif theirs.n_probs:
        ours.setdefault("logprobs", theirs.n_probs)
    if theirs.dry_penalty_last_n == 0:
        ours["dry_multiplier"] = 0
    elif theirs.dry_penalty_last_n not in (None, -1):
        ours.setdefault("dry_range", theirs.dry_penalty_last_n)
    middle = ours.get("temperature", engine.info.defaults.temperature)
    if middle is None:
        middle = 1.0
    if theirs.dynatemp_range and isinstance(middle, int | float):
        ours.setdefault("dynatemp_min", max(0, middle - theirs.dynatemp_range))
        ours.setdefault("dynatemp_max", middle + theirs.dynatemp_range)
    if theirs.samplers:
        ours |= _sampler_settings(theirs.samplers, ours)
    if theirs.reasoning_format == "none":
        ours["separate_reasoning"] = False
    return ours


def _add_biases(fields: Json, biases: Biases, engine: Engine) -> None:
    """A text stands for each of its tokens, and false bans them."""
    by_id: dict[str, float] = {}
    banned = []
    for token, bias in biases:
        token_ids = engine.tokenize(token, False) if isinstance(token, str) else [token]
        for token_id in token_ids:
            if bias is False:
                banned.append([token_id])
            else:
                by_id[str(token_id)] = by_id.get(str(token_id), 0) + bias
    fields["logit_bias"] = by_id or None
    if banned and isinstance(others := fields.get("bad_token_ids", []), list):
        fields["bad_token_ids"] = others + banned


def _sampler_settings(listed: list[str], fields: Json) -> Json:
    """Only the temperature can move, to the first or the last place. Unused samplers may be anywhere."""
    every = PENALTIES | SAMPLERS
    if unknown := [name for name in listed if name not in every]:
        raise InvalidRequestError(f"samplers has {unknown[0][:64]!r}. The samplers are {', '.join(every)}.")
    settings: Json = {}
    for name, off in every.items():
        if name not in listed:
            settings |= off
    if "infill" in listed:
        settings["epsilon_cutoff"] = INFILL_CUTOFF
    used = [name for name in listed if name in SAMPLERS and _is_used(SAMPLERS[name], fields)]
    is_first = used[:1] == ["temperature"] and len(used) > 1
    rest = used[1:] if is_first else used
    if rest != [name for name in SAMPLERS if name in rest]:
        raise InvalidRequestError(
            f"samplers cannot run in the order {', '.join(used)}. The order is {', '.join(SAMPLERS)}, "
            "or the same with temperature first."
        )
    return settings | {"temperature_last": not is_first}


def _is_used(off: Json, fields: Json) -> bool:
    return any(fields.get(name, value) != value for name, value in off.items())
