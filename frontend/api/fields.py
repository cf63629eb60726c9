"""Reading a request's fields. One that would change the result is honoured or refused by name, and never dropped.

Clients send much that only describes the caller, so an unknown field cannot simply be refused. Other servers' settings
are told from such fields by the words in their names.
"""

import re
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.params import SamplingParams
from tercet.frontend.api.json_text import Json

MAX_FIELDS = 1024

B = TypeVar("B", bound=Struct)


def _names(text: str) -> list[str]:
    return text.split()


# The names in a group mean the same, so a route that takes one of them takes them all.
SYNONYM_GROUPS = [
    _names("max_tokens max_new_tokens max_completion_tokens max_output_tokens n_predict num_predict"),
    _names("min_tokens min_new_tokens"),
    _names("n num_return_sequences"),
    _names("seed random_seed sampling_seed"),
    _names("stop stop_sequences stopping_strings"),
    _names("include_stop_str_in_output no_stop_trim"),
    _names("repetition_penalty repeat_penalty rep_pen"),
    _names("typical_p typical"),
    _names("tfs tfs_z"),
    _names("nsigma top_n_sigma"),
    _names("mirostat_mode mirostat"),
    _names("dry_range dry_penalty_last_n"),
    _names("truncate_prompt_tokens truncate"),
    _names("enable_thinking think"),
    _names("grammar grammar_string"),
    _names("regex regex_pattern"),
]
SYNONYMS = {name: group for group in SYNONYM_GROUPS for name in group}
# A field is a setting if a word of its name is in the first set, or if its whole name is in the second.
SETTING_WORDS = {
    *_names("grammar gbnf ebnf lark regex schema json guided constraint constraints structured structural format"),
    *_names("choice choices temperature temp top min typical penalty penalize pen repeat repetition sampler samplers"),
    *_names("sampling seed beam beams mirostat dynatemp xtc smoothing skew bias logit logits guidance cfg watermark"),
    *_names("stop stopping eos bos ban banned bad suppress tokens truncation healing logprob logprobs probs"),
    *_names("moderation verbosity thinking reasoning suffix embeds template tool tools function functions search"),
    *_names("image images audio video modalities lora loras adapter adapters"),
}
SETTING_NAMES = {
    *SamplingParams.__struct_fields__,
    *SYNONYMS,
    *_names("prompt messages input inputs input_ids instructions system system_prompt negative_prompt documents"),
    *_names("do_sample max_length max_gen_len max_time echo details return_full_text return_hidden_states guideline"),
    *_names("store multi_modal_data mm_processor_kwargs kv_transfer_params vllm_xargs"),
}
# Objects in which other servers and clients wrap settings.
WRAPPERS = _names("options parameters extra_body nvext sampling_params generation_config model_kwargs custom_params")
HARMLESS = _names("guided_decoding_backend spaces_between_special_tokens encoding_format")
# The values at which a setting does nothing. For any other setting these are 0 and false.
NEUTRAL: dict[str, list[Any]] = {
    **{name: [] for name in _names("seed thinking_token_budget enable_thinking think")},
    **{name: [1] for name in _names("temperature top_p typical_p tfs n best_of num_beams guidance_scale cfg_scale")},
    **{name: [1] for name in _names("repetition_penalty length_penalty encoder_repetition_penalty")},
    **{name: [True] for name in _names("add_bos_token add_special_tokens skip_special_tokens penalize_nl")},
    **{name: [True] for name in _names("separate_reasoning stream_reasoning parallel_tool_calls")},
    **{name: [-1] for name in _names("n_predict num_predict top_n_sigma dry_penalty_last_n repeat_last_n")},
    "min_keep": [0, 1],
    "modalities": [["text"]],
    "function_call": ["none"],
    "tool_choice": ["none", "auto"],
    "reasoning_format": ["auto"],
    "verbosity": ["medium"],
}


def read(body: Any, kind: type[B], path: str = "") -> B:
    """Check a decoded body. A null is an absent field, and unknown fields are ignored."""
    try:
        return msgspec.convert(present(body), kind, str_keys=True)
    except (msgspec.ValidationError, OverflowError) as error:
        raise InvalidRequestError(f"Bad request: {error}".replace("$.", path)) from None


def honoured(body: Any, *kinds: type[Struct], path: str = "") -> Json:
    """The body's fields under the names that `kinds` give them. Refuses any other that would change the result."""
    known = {name: kind for kind in kinds for name in kind.__struct_fields__}
    given = present(body)
    fields = {name: value for name, value in given.items() if name in known}
    for name, value in given.items():
        if name in known or value in ("", [], {}, *NEUTRAL.get(name, ())):
            continue
        if ours := _known_synonym(name, known):
            _check_type(value, known[ours], ours, path + name)
            if fields.setdefault(ours, value) != value:
                raise InvalidRequestError(f"{path}{name} means {ours}, which has another value. Give only one of them.")
        elif name in WRAPPERS and isinstance(value, dict):
            honoured(value, path=f"{path}{name}.")
        elif _is_setting(name) and (value or name in NEUTRAL):
            raise unsupported(path + name[:100])
    return fields


def present(body: Any) -> Json:
    if not isinstance(body, dict):
        raise InvalidRequestError("The body must be a JSON object.")
    if len(body) > MAX_FIELDS:
        raise InvalidRequestError(f"A body, or a message in it, may have at most {MAX_FIELDS:,} fields.")
    return {name: value for name, value in body.items() if value is not None}


def unsupported(field: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field} is not supported here. Leave it out: /openapi.json lists the fields.")


def _known_synonym(name: str, known: Collection[str]) -> str | None:
    return next((other for other in SYNONYMS.get(name, ()) if other in known), None)


def _check_type(value: Any, kind: type[Struct], ours: str, theirs: str) -> None:
    """So that an error names the field as the caller spelled it."""
    try:
        msgspec.convert(value, next(field.type for field in msgspec.structs.fields(kind) if field.name == ours))
    except (msgspec.ValidationError, OverflowError) as error:
        raise InvalidRequestError(f"Bad {theirs}: {error}") from None


def _is_setting(name: str) -> bool:
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name[:100])}  # of snake_case or camelCase
    return name not in HARMLESS and (name in SETTING_NAMES or not words.isdisjoint(SETTING_WORDS))
