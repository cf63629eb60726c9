"""A request's settings. A field left at None takes the checkpoint's generation default, or else is off."""

import copy
from collections.abc import Callable
from enum import IntEnum
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tercet.core.config import doc
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.wording import describe

GREEDY_TEMPERATURE = 1e-4  # up to here, noise could only reorder logits that differ by rounding
MAX_SEQUENCES = 128
MAX_STOP_STRINGS = 64
MAX_LISTED = 4096  # stop ids, banned words and sequence breakers
MAX_BANNED_RUNS = 4 * MAX_LISTED  # with two spellings of each banned word, and the checkpoint's own bans
MAX_RUN_LENGTH = 64  # the tokens of a banned word, or of a repeat that DRY measures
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
RunLength = Annotated[int, Meta(ge=1, le=MAX_RUN_LENGTH)]
Run = Annotated[list[int], Meta(min_length=1, max_length=MAX_RUN_LENGTH)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
TopK = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
Stop = Annotated[str, Meta(max_length=1024)]
Phrase = Annotated[str, Meta(min_length=1, max_length=1024)]
Tag = Annotated[str, Meta(min_length=1, max_length=64)]
Phrases = Annotated[list[Phrase], Meta(max_length=MAX_LISTED)]

BREAKER_IDS_HELP = doc("Token ids at which DRY stops counting a repeat.")
BAD_IDS_HELP = doc("Runs of token ids that must not be generated, besides those that the checkpoint bans.")


class Constraint(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The contents of `structured_outputs`: exactly one of the first five, and options."""

    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False
    lenient: bool = False  # pass over the keywords of a schema that cannot be enforced, rather than refuse it
    prefix: str | None = None  # a Lark grammar for what comes before the constrained text, such as reasoning


class StructuredOutputsParams(dict[str, Any]):
    """The dict for `structured_outputs`, made as vLLM makes it: `StructuredOutputsParams(choice=["yes", "no"])`."""

    def __init__(self, **fields: Any) -> None:
        super().__init__({name: value for name, value in fields.items() if value is not None and value is not False})

    def __getattr__(self, name: str) -> Any:
        if name not in Constraint.__struct_fields__:
            raise AttributeError(name)
        return self.get(name)


class TokenParams(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, repr_omit_defaults=True):
    """The settings that need no tokenizer, and so travel to the core."""

    max_tokens: Annotated[
        Natural | None, doc("The most tokens to generate. With 0, nothing is generated and the prompt is only scored.")
    ] = None
    min_tokens: Annotated[Natural | None, doc("The output cannot end before it has this many tokens.")] = None
    n: Annotated[Width, doc("How many outputs to return for the prompt.")] = 1
    best_of: Annotated[Width | None, doc("How many samples or beams to generate. The best n are returned.")] = None
    seed: Annotated[Seed | None, doc("The same request with the same seed gives the same output.")] = None
    logprobs: Annotated[
        Natural | None, doc("Report each output token's log-probability and rank, with this many likeliest tokens.")
    ] = None
    prompt_logprobs: Annotated[Natural | None, doc("Like logprobs, for the tokens of the prompt.")] = None

    eos_token_ids: Annotated[Ids | None, doc("End-of-sequence token ids to use in place of the model's.")] = None
    ignore_eos: Annotated[bool, doc("Go on past an end-of-sequence token. stop_token_ids still apply.")] = False
    stop_token_ids: Annotated[Ids | None, doc("Token ids that end the output, besides the end-of-sequence ids.")] = None
    forced_bos_token_id: Annotated[
        TokenOrNone | None, doc("Force this token right after a decoder's start token. -1 forces none.")
    ] = None
    forced_eos_token_id: Annotated[
        TokenOrNone | None, doc("Force this token as the last one when max_tokens is reached. -1 forces none.")
    ] = None

    temperature: Annotated[
        Amount | None, doc("Higher values make the output more random. 0 always takes the likeliest token.")
    ] = None
    top_k: Annotated[TopK | None, doc("Sample only from this many likeliest tokens. 0 or -1 keeps all.")] = None
    top_p: Annotated[
        Share | None, doc("Sample only from the likeliest tokens whose probabilities add up to this. 0 is greedy.")
    ] = None
    min_p: Annotated[Share | None, doc("Drop tokens whose probability is under this share of the highest.")] = None
    typical_p: Annotated[
        Mass | None, doc("Typical sampling: keep this much probability, from the tokens of the most average surprise.")
    ] = None
    top_a: Annotated[Amount | None, doc("Drop tokens less likely than this times the highest, squared.")] = None
    tfs: Annotated[
        Mass | None, doc("Tail-free sampling: drop the tail where the sorted probabilities flatten. 1 keeps all.")
    ] = None
    eta_cutoff: Annotated[
        Share | None, doc("Like epsilon_cutoff, but the threshold falls when the model is uncertain.")
    ] = None
    epsilon_cutoff: Annotated[Share | None, doc("Drop tokens whose probability is under this.")] = None
    nsigma: Annotated[
        Amount | None, doc("Drop tokens whose logit is more than this many standard deviations under the highest.")
    ] = None
    smoothing_factor: Annotated[
        Amount | None, doc("Quadratic sampling: higher values favour the tokens that are close to the likeliest.")
    ] = None
    smoothing_curve: Annotated[
        Annotated[float, Meta(ge=1, le=3)], doc("Above 1, quadratic sampling lowers unlikely tokens more steeply.")
    ] = 1.0
    dynatemp_min: Annotated[Amount, doc("Dynamic temperature: the value used when the model is certain.")] = 0.0
    dynatemp_max: Annotated[
        Amount | None, doc("Turns on dynamic temperature, in place of temperature: the value when it is least certain.")
    ] = None
    dynatemp_exponent: Annotated[Amount, doc("Above 1, dynamic temperature stays nearer to dynatemp_min.")] = 1.0
    temperature_last: Annotated[bool, doc("Apply temperature after filters such as top_p, not before them.")] = False
    xtc_probability: Annotated[
        Share | None, doc("The chance, for each token, that XTC (exclude top choices) drops the likeliest ones.")
    ] = None
    xtc_threshold: Annotated[
        Share, doc("XTC drops the tokens that have at least this probability, except the least likely of them.")
    ] = 0.1
    mirostat_mode: Annotated[
        Literal[0, 2], doc("2 turns on Mirostat 2, which keeps the text's surprise steady. It replaces the filters.")
    ] = 0
    mirostat_tau: Annotated[Amount, doc("The surprise that Mirostat aims for, in bits for each token.")] = 5.0
    mirostat_eta: Annotated[Amount, doc("How quickly Mirostat corrects towards mirostat_tau.")] = 0.1

    presence_penalty: Annotated[
        Penalty | None, doc("Subtracted from the logit of every token that is already in the output.")
    ] = None
    frequency_penalty: Annotated[
        Penalty | None, doc("Subtracted from a token's logit once for each time that it is in the output.")
    ] = None
    repetition_penalty: Annotated[
        Annotated[float, Meta(ge=1e-6, le=1e6)] | None,
        doc("Above 1, tokens that are already in the prompt or the output become less likely."),
    ] = None
    repeat_last_n: Annotated[
        Annotated[int, Meta(ge=-1, le=2**31 - 1)],
        doc("Those three penalties see only this many of the latest tokens. -1 sees all, and 0 turns them off."),
    ] = -1
    no_repeat_ngram_size: Annotated[
        Annotated[int, Meta(ge=0, le=64)] | None, doc("Never generate a run of this many tokens that occurred before.")
    ] = None
    dry_multiplier: Annotated[
        Amount | None, doc("Turns on DRY (don't repeat yourself): the penalty for continuing a repeated passage.")
    ] = None
    dry_base: Annotated[
        Annotated[float, Meta(ge=1, le=1e6)], doc("The DRY penalty is multiplied by this for each further token.")
    ] = 1.75
    dry_allowed_length: Annotated[RunLength, doc("DRY penalises a repeat once it has this many tokens.")] = 2
    dry_max_ngram: Annotated[RunLength, doc("The DRY penalty stops growing when a repeat has this many tokens.")] = 12
    dry_range: Annotated[Natural, doc("How many of the latest tokens DRY searches for repeats. 0 searches all.")] = 0
    # The frontend adds two spellings of each of `dry_sequence_breakers` here, and of `bad_words` to `bad_token_ids`.
    dry_sequence_breaker_ids: Annotated[
        Annotated[list[int], Meta(max_length=3 * MAX_LISTED)] | None, BREAKER_IDS_HELP
    ] = None

    logit_bias: Annotated[
        dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None,
        doc("Maps token ids to a number from -100 to 100 that is added to their logits."),
    ] = None
    allowed_token_ids: Annotated[
        Annotated[list[int], Meta(min_length=1)] | None, doc("Generate only these token ids.")
    ] = None
    bad_token_ids: Annotated[Annotated[list[Run], Meta(max_length=MAX_BANNED_RUNS)] | None, BAD_IDS_HELP] = None
    begin_suppress_token_ids: Annotated[Ids | None, doc("Token ids that the output must not begin with.")] = None
    structured_outputs: Annotated[
        dict[str, Any] | None,
        doc("Make the output follow a format. Give one of the keys json, json_object, regex, choice and grammar."),
    ] = None
    thinking_token_budget: Annotated[
        Natural | None, doc("The most tokens of reasoning. After them the model is made to end it and to answer.")
    ] = None
    reasoning_tags: Annotated[
        Annotated[list[Tag], Meta(min_length=2, max_length=2)] | None,
        doc("What begins and ends reasoning, for that budget. The default is the chat template's, or <think> tags."),
    ] = None
    logits_processors: Annotated[
        Annotated[list[Any], Meta(max_length=32)] | None,
        doc("Functions that edit the logits: names from the engine's logits_processors or, in Python, callables."),
    ] = None

    use_beam_search: Annotated[
        bool | None, doc("Search for the likeliest output, with best_of beams, instead of sampling.")
    ] = None
    length_penalty: Annotated[
        Annotated[float, Meta(ge=-10, le=10)] | None, doc("In beam search, higher values favour longer outputs.")
    ] = None
    early_stopping: Annotated[
        bool | Literal["never"] | None,
        doc("End beam search once enough beams have ended (true), or when a better one is unlikely or impossible."),
    ] = None
    renormalize_logits: Annotated[
        bool | None, doc("In beam search, make the probabilities add up to 1 again after bans and penalties.")
    ] = None

    @property
    def end_token_ids(self) -> list[int]:
        """Every id that ends a sequence."""
        eos_ids = None if self.ignore_eos else self.eos_token_ids
        return [*(eos_ids or ()), *(self.stop_token_ids or ())]


_token_values = attrgetter(*TokenParams.__struct_fields__)


class RequestOutputKind(IntEnum):
    """What each output of a running request holds, for a caller in Python."""

    CUMULATIVE = 0  # all so far
    DELTA = 1  # only what is new
    FINAL_ONLY = 2  # there is one output, at the end


PYTHON_ONLY = ("output_kind",)  # the fields of `SamplingParams` that are not flags


class SamplingParams(TokenParams, kw_only=True):
    """A request's settings, with those that the frontend applies to text."""

    dry_sequence_breaker_ids: Annotated[Ids | None, BREAKER_IDS_HELP] = None
    bad_token_ids: Annotated[Annotated[list[Run], Meta(max_length=MAX_LISTED)] | None, BAD_IDS_HELP] = None

    stop: Annotated[
        Stop | Annotated[list[Stop], Meta(max_length=MAX_STOP_STRINGS)] | None,
        doc("End the output where one of these strings appears. An empty string is ignored."),
    ] = None
    include_stop_str_in_output: Annotated[bool, doc("Keep the stop string or stop token in the text.")] = False
    bad_words: Annotated[Phrases | None, doc("Words or phrases that must not be generated.")] = None
    dry_sequence_breakers: Annotated[Phrases | None, doc("Strings at which DRY stops counting a repeat.")] = None
    skip_special_tokens: Annotated[bool, doc("Leave special tokens, such as </s>, out of the text.")] = True
    detokenize: Annotated[bool, doc("Turn the output's ids into text. Without this, the text is empty.")] = True
    truncate_prompt_tokens: Annotated[
        Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None,
        doc("Cut a longer prompt to this many tokens. -1 cuts it to what the model takes."),
    ] = None
    truncation_side: Annotated[
        Literal["left", "right"] | None,
        doc("Which end of the prompt is cut. The default is left, or right for a model with a text encoder."),
    ] = None
    output_kind: Annotated[
        RequestOutputKind, doc("Only in Python: what AsyncLLM.generate and LLMEngine.step give as a request runs.")
    ] = RequestOutputKind.CUMULATIVE

    def clone(self) -> "SamplingParams":
        """A copy that shares nothing with this one but its logits processors, which may hold much."""
        return copy.deepcopy(self, {id(each): each for each in self.logits_processors or ()})

    def checked(self) -> "SamplingParams":
        """A copy whose types and ranges are known to be right, which the constructor does not see to."""
        try:
            params = msgspec.convert(msgspec.structs.asdict(self), SamplingParams)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"Bad sampling parameter: {describe(error)}") from None
        if isinstance(params.stop, list):  # forms and templates send an empty string for no stop
            params.stop = [stop for stop in params.stop if stop]
        elif not params.stop:
            params.stop = None
        if params.stop and not params.detokenize:
            raise InvalidRequestError("stop looks for strings in the text, so it needs detokenize.")
        return params

    def for_core(self) -> TokenParams:
        """The token settings, with schemas as JSON text and callables pickled. The text settings are left out."""
        fields = dict(zip(TokenParams.__struct_fields__, _token_values(self), strict=True))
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
