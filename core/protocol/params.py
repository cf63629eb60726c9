"""A request's settings. A field left at None takes the checkpoint's generation default, or else is off."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError

MAX_SEQUENCES = 128
MAX_STOP_STRINGS = 64
MAX_LISTED = 4096  # stop ids, banned words and sequence breakers
MAX_BEAM_END_IDS = 64  # each one adds a candidate to every beam
MAX_CONSTRAINT_BYTES = 1 << 20
MAX_SCHEMA_DEPTH = 100

Natural = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Width = Annotated[int, Meta(ge=1, le=MAX_SEQUENCES)]
Share = Annotated[float, Meta(ge=0, le=1)]
Mass = Annotated[float, Meta(gt=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e6)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TokenOrNone = Annotated[int, Meta(ge=-1)]
Ids = Annotated[list[int], Meta(max_length=MAX_LISTED)]
Phrase = Annotated[str, Meta(min_length=1, max_length=1024)]
Phrases = Annotated[list[Phrase], Meta(max_length=MAX_LISTED)]


class Constraint(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The contents of `structured_outputs`: exactly one of the first five, and options for JSON."""

    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False
    lenient: bool = False  # pass over the keywords of a schema that cannot be enforced, rather than refuse it


class TokenParams(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, repr_omit_defaults=True):
    """The settings that need no tokenizer, and so travel to the core."""

    max_tokens: Annotated[Natural | None, doc("The most tokens to generate. 0 only scores the prompt.")] = None
    min_tokens: Annotated[Natural | None, doc("Nothing ends the output before this many tokens.")] = None
    n: Annotated[Width, doc("The outputs to return.")] = 1
    best_of: Annotated[Width | None, doc("The samples or beams to run, of which the best n are returned.")] = None
    seed: Annotated[Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None, doc("Makes sampling repeatable.")] = None
    logprobs: Annotated[Natural | None, doc("Report each token's logprob and rank, and this many best.")] = None
    prompt_logprobs: Annotated[Natural | None, doc("The same for the prompt's tokens.")] = None

    eos_token_ids: Annotated[Ids | None, doc("End-of-sequence ids, in place of the model's.")] = None
    ignore_eos: Annotated[bool, doc("Go on past end-of-sequence ids. stop_token_ids still stop.")] = False
    stop_token_ids: Annotated[Ids | None, doc("More ids that end the output.")] = None
    forced_bos_token_id: Annotated[TokenOrNone | None, doc("The token after a decoder's start. -1: none.")] = None
    forced_eos_token_id: Annotated[TokenOrNone | None, doc("The token at max_tokens. -1: none.")] = None

    temperature: Annotated[Amount | None, doc("Divides the logits. 0 is greedy.")] = None
    top_k: Annotated[Annotated[int, Meta(ge=-1, le=2**63 - 1)] | None, doc("Keep the k best. 0 or -1: all.")] = None
    top_p: Annotated[Mass | None, doc("Keep the best tokens that together hold this mass.")] = None
    min_p: Annotated[Share | None, doc("Drop tokens less likely than this share of the best.")] = None
    typical_p: Annotated[Mass | None, doc("Keep this mass of tokens whose surprise is nearest the entropy.")] = None
    top_a: Annotated[Amount | None, doc("Drop tokens less likely than this times the best's square.")] = None
    tfs: Annotated[Mass | None, doc("Tail-free sampling: cut where the sorted curve flattens.")] = None
    eta_cutoff: Annotated[Share | None, doc("Drop tokens less likely than min(η, √η·exp(−entropy)).")] = None
    epsilon_cutoff: Annotated[Share | None, doc("Drop tokens less likely than this.")] = None
    nsigma: Annotated[Amount | None, doc("Drop logits this many standard deviations under the best.")] = None
    smoothing_factor: Annotated[Amount | None, doc("The strength of quadratic sampling.")] = None
    smoothing_curve: Annotated[Annotated[float, Meta(ge=1, le=3)], doc("Adds a cubic term to it.")] = 1.0
    dynatemp_min: Annotated[Amount, doc("Dynamic temperature at no entropy.")] = 0.0
    dynatemp_max: Annotated[Amount | None, doc("Dynamic temperature at full entropy. Replaces temperature.")] = None
    dynatemp_exponent: Annotated[Amount, doc("The power of the normalised entropy.")] = 1.0
    temperature_last: Annotated[bool, doc("Apply temperature after the filters, not before.")] = False
    xtc_probability: Annotated[Share | None, doc("The chance that XTC drops the top choices.")] = None
    xtc_threshold: Annotated[Share, doc("XTC drops tokens at least this likely, but for the last.")] = 0.1
    mirostat_mode: Annotated[Literal[0, 2], doc("2 turns Mirostat 2 on, in place of the filters.")] = 0
    mirostat_tau: Annotated[Amount, doc("Mirostat's target surprise, in bits.")] = 5.0
    mirostat_eta: Annotated[Amount, doc("Mirostat's learning rate.")] = 0.1

    presence_penalty: Annotated[Penalty | None, doc("Taken from each token that the output holds.")] = None
    frequency_penalty: Annotated[Penalty | None, doc("Taken once for each time that the output holds it.")] = None
    repetition_penalty: Annotated[
        Annotated[float, Meta(ge=1e-6, le=1e6)] | None, doc("Scales down tokens of the prompt and the output.")
    ] = None
    no_repeat_ngram_size: Annotated[
        Annotated[int, Meta(ge=0, le=64)] | None, doc("No n-gram of this size occurs twice.")
    ] = None
    dry_multiplier: Annotated[Amount | None, doc("The strength of the DRY penalty on extending a repeat.")] = None
    dry_base: Annotated[Annotated[float, Meta(ge=1, le=1e6)], doc("Its growth with each repeated token.")] = 1.75
    dry_allowed_length: Annotated[Annotated[int, Meta(ge=1, le=64)], doc("The shortest repeat that it counts.")] = 2
    dry_max_ngram: Annotated[Annotated[int, Meta(ge=1, le=64)], doc("Longer repeats count as this long.")] = 12
    dry_range: Annotated[Natural, doc("The last tokens that it searches. 0: all.")] = 0
    dry_sequence_breaker_ids: Annotated[Ids | None, doc("Ids that end a repeat.")] = None

    logit_bias: Annotated[
        dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None, doc("Added to the logits of these ids.")
    ] = None
    allowed_token_ids: Annotated[Annotated[list[int], Meta(min_length=1)] | None, doc("No other id is generated.")] = (
        None
    )
    bad_token_ids: Annotated[
        Annotated[list[Annotated[list[int], Meta(min_length=1, max_length=64)]], Meta(max_length=MAX_LISTED)] | None,
        doc("Runs of ids that are never completed."),
    ] = None
    structured_outputs: Annotated[
        dict[str, Any] | None, doc("A constraint: one of json, json_object, regex, choice and grammar.")
    ] = None
    logits_processors: Annotated[
        Annotated[list[Any], Meta(max_length=32)] | None,
        doc("Names from the engine's logits_processors or, for an engine that you started, Python callables."),
    ] = None

    use_beam_search: Annotated[bool | None, doc("Search with best_of beams.")] = None
    length_penalty: Annotated[
        Annotated[float, Meta(ge=-10, le=10)] | None, doc("A beam's score is its logprob over length to this power.")
    ] = None
    early_stopping: Annotated[bool | Literal["never"] | None, doc("When beams stop, as in transformers.")] = None

    @property
    def end_token_ids(self) -> list[int]:
        """Every id that ends a sequence."""
        return [*(() if self.ignore_eos else self.eos_token_ids or ()), *(self.stop_token_ids or ())]


class SamplingParams(TokenParams, kw_only=True):
    """A request's settings, with those that the frontend applies to text."""

    stop: Annotated[
        Phrase | Annotated[list[Phrase], Meta(max_length=MAX_STOP_STRINGS)] | None, doc("Strings that end the output.")
    ] = None
    include_stop_str_in_output: Annotated[bool, doc("Keep the stop string or stop token in the text.")] = False
    bad_words: Annotated[Phrases | None, doc("Words that are never completed.")] = None
    dry_sequence_breakers: Annotated[Phrases | None, doc("Strings that end a repeat, for DRY.")] = None
    skip_special_tokens: Annotated[bool, doc("Leave special tokens out of the text.")] = True
    truncate_prompt_tokens: Annotated[
        Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None, doc("Cut the prompt to this many tokens. -1: to what fits.")
    ] = None
    truncation_side: Annotated[
        Literal["left", "right"] | None, doc("The side that is cut. The default is left, and right for an encoder.")
    ] = None

    def checked(self) -> "SamplingParams":
        """A copy whose types and ranges are known to be right, which the constructor does not see to."""
        try:
            return msgspec.convert(msgspec.structs.asdict(self), SamplingParams)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"Bad sampling parameter: {error}".replace("$.", "")) from None

    def for_core(self) -> TokenParams:
        """The token settings, with schemas as JSON text and callables pickled. The text settings are left out."""
        fields = {name: getattr(self, name) for name in TokenParams.__struct_fields__}
        if (constraint := self.structured_outputs) and constraint.get("json") is not None:
            fields["structured_outputs"] = constraint | {"json": schema_text(constraint["json"])}
        if self.logits_processors:
            fields["logits_processors"] = [_pickled(p) if callable(p) else p for p in self.logits_processors]
        return TokenParams(**fields)


def schema_text(schema: Any) -> str:
    """A JSON Schema given as text, a dict, or a Pydantic or msgspec class."""
    try:
        if isinstance(schema, type):
            schema = getattr(schema, "model_json_schema", lambda: msgspec.json.schema(schema))()
        return schema if isinstance(schema, str) else msgspec.json.encode(schema).decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"structured_outputs.json is not a JSON Schema: {error}") from None


def _pickled(processor: Callable[..., Any]) -> bytes:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(processor))
    except Exception as error:  # pickling runs the object's own code
        raise InvalidRequestError(f"A logits processor cannot be sent to the worker: {error}") from None
