"""The engine's option `speculative_config`, which says where drafts come from."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

# The methods of `speculative_config` that draft with a trained head, by all of vLLM's names for them.
HEAD_METHODS = {"mtp": "mtp", "eagle3": "eagle3", "dflash": "dflash", "dflash2": "dflash"}
HEAD_METHODS |= {
    f"{family}_mtp": "mtp"
    for family in ("deepseek", "gemma4", "glm4_moe", "glm4_moe_lite", "nemotron_h", "qwen3_5", "qwen3_next")
}
LOOKUP_METHODS = ("ngram", "suffix")  # which need no model

MatchLength = Annotated[int, Meta(ge=1, le=64)]


class SpeculativeConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The contents of `speculative_config`."""

    method: str | None = None  # without one, the model's config tells
    model: Annotated[str, Meta(min_length=1)] | None = None
    revision: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=32)] = 8
    prompt_lookup_min: MatchLength | None = None
    prompt_lookup_max: MatchLength | None = None
    suffix_decoding_max_tree_depth: Annotated[int, Meta(ge=3, le=256)] = 24
    suffix_decoding_max_cached_requests: Annotated[int, Meta(ge=0)] = 10_000
    suffix_decoding_max_spec_factor: Annotated[float, Meta(ge=0, le=32)] = 1.0
    suffix_decoding_min_token_prob: Annotated[float, Meta(ge=0, le=1)] = 0.1

    def __post_init__(self) -> None:
        if self.method not in (None, "draft_model", *LOOKUP_METHODS, *HEAD_METHODS):
            supported = "'draft_model', 'mtp', 'eagle3', 'dflash', 'ngram', 'suffix' and 'none'"
            raise ValueError(f"the method {self.method!r} is not supported. These are: {supported}")
        if self.head_method not in (None, "mtp") and self.model is None:
            raise ValueError(f"the method {self.method!r} needs the head's checkpoint as its model")
        if self.head_method is None and (self.method in LOOKUP_METHODS) == (self.model is not None):
            raise ValueError("it takes either a model, or the method 'ngram', 'suffix' or 'mtp'")
        if self.model is None and self.revision is not None:
            raise ValueError("a revision goes with a model")
        if self.method != "ngram" and (self.prompt_lookup_min or self.prompt_lookup_max):
            raise ValueError("prompt_lookup_min and prompt_lookup_max go with the method 'ngram'")
        if self.lookup_range[0] > self.lookup_range[1]:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        for field in msgspec.structs.fields(self):
            is_changed = getattr(self, field.name) != field.default
            if is_changed and field.name.startswith("suffix_") and self.method != "suffix":
                raise ValueError(f"{field.name} and its like go with the method 'suffix'")
        if self.suffix_decoding_max_spec_factor * (self.suffix_decoding_max_tree_depth - 1) < 1:
            raise ValueError("suffix_decoding_max_spec_factor and max_tree_depth leave no room for a draft")

    @property
    def keeps_answers(self) -> bool:
        return self.method == "suffix" and self.suffix_decoding_max_cached_requests > 0

    @property
    def head_method(self) -> str | None:
        return HEAD_METHODS.get(self.method or "")

    @property
    def lookup_range(self) -> tuple[int, int]:
        """The shortest and the longest run of tokens to look for. Runs of under three mostly guess wrong."""
        longest = self.prompt_lookup_max or max(16, self.prompt_lookup_min or 0)
        return self.prompt_lookup_min or min(3, longest), longest


def read_speculation(settings: dict[str, Any] | None, num_tokens: int) -> SpeculativeConfig | None:
    """What the options `speculative_config` and `num_speculative_tokens` ask for together."""
    if settings is None and not num_tokens:
        return None
    given: dict[str, Any] = {"method": "ngram"} if settings is None else dict(settings)
    if given.get("method") == "none":
        if len(given) > 1 or num_tokens:
            raise ValueError("speculative_config: the method 'none' takes no other setting")
        return None
    if given.get("model") in ("ngram", "[ngram]"):  # as vLLM also spells it
        given = {"method": "ngram"} | given | {"model": None}
    if num_tokens and given.setdefault("num_speculative_tokens", num_tokens) != num_tokens:
        raise ValueError("num_speculative_tokens differs from the one in speculative_config")
    try:
        return msgspec.convert(given, SpeculativeConfig)
    except msgspec.ValidationError as error:
        raise ValueError(f"speculative_config: {error}") from None
