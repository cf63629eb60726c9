"""The one check that every request passes, whichever entry point it came through."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from tercet.core.protocol.capacity import cross_length, image_grids, most_blocks, most_output_tokens
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import Adapter, EngineInfo, Pooling, Request, Resume
from tercet.core.protocol.params import (
    MAX_BANNED_RUNS,
    MAX_BEAM_END_IDS,
    MAX_CONSTRAINT_BYTES,
    MAX_SCHEMA_DEPTH,
    Constraint,
    TokenParams,
)
from tercet.core.protocol.pooling import require_task, resolve_pooling
from tercet.core.wording import describe

# Settings that shape a random draw, with the values at which they do nothing.
FILTERS: dict[str, tuple[float, ...]] = {
    "top_k": (0, -1),
    "top_p": (1, 0),  # 0 is greedy
    "min_p": (0,),
    "typical_p": (1,),
    "top_a": (0,),
    "tfs": (1,),
    "eta_cutoff": (0,),
    "epsilon_cutoff": (0,),
    "nsigma": (0,),
    "smoothing_factor": (0,),
    "dynatemp_max": (0,),
    "xtc_probability": (0,),
}
# Where the first comes from the checkpoint's defaults so does the second, which has no unset value
# of its own.
COMPANIONS = {"xtc_probability": "xtc_threshold", "repetition_penalty": "repeat_last_n"}
NO_PARAMS = TokenParams()


def resolve(request: Request, info: EngineInfo) -> tuple[Request, TokenParams]:
    """Fill in the model's defaults, or raise `InvalidRequestError`.

    The types are already known to be right.
    """
    if request.adapter is not None:
        request = replace(request, adapter=resolve_adapter(request.adapter, info))
    if request.pooling is not None:
        return _resolve_vector(request, request.pooling, info)
    if info.pooling is not None:
        require_task(info, "generate")
    if info.encoder:
        request = replace(request, prompt_token_ids=_with_decoder_start(request.prompt_token_ids, info))
    _check_prompt(request, info)
    _check_images(request, info)
    asked = request.params or TokenParams()
    params = _with_lengths(_with_defaults(asked, info.defaults), asked, request, info)
    _check_params(params, info)
    if params.structured_outputs is not None:
        _check_constraint(params)
    if request.resume is not None:
        _check_resume(request.resume, len(request.prompt_token_ids), params, info)
    return replace(request, params=params), params


def resolve_adapter(adapter: Adapter, info: EngineInfo) -> Adapter:
    """The engine's own entry for an adapter that it was started with, or else the one given."""
    if info.adapters is None:
        raise InvalidRequestError("This engine takes no adapters. Start it with enable_lora.")
    for known in info.adapters:
        if known.digest == adapter.digest or (known.name == adapter.name and not adapter.path):
            return known
    _require(bool(adapter.path), f"There is no adapter {adapter.name[:256]!r} in lora_modules.")
    _require(bool(adapter.digest), "An adapter that is given by its path needs its digest too.")
    return adapter


def image_runs(request: Request, info: EngineInfo) -> list[list[int]]:
    """Where each row of each image's grid begins in the prompt of a model without an encoder."""
    if info.image_token_id is None:
        return []
    marks = [position for position, token in enumerate(request.prompt_token_ids) if token == info.image_token_id]
    grids = image_grids(request, info)
    needed = info.image_tokens * sum(rows * columns for rows, columns in grids)
    _require(
        len(marks) == needed,
        f"The image token stands {len(marks):,} times in the prompt, but its {len(grids)} images take {needed:,}.",
    )
    runs = []
    taken = 0
    for rows, columns in grids:
        length = columns * info.image_tokens
        own = marks[taken : taken + rows * length]
        taken += len(own)
        firsts = own[::length]
        lasts = own[length - 1 :: length]
        runs.append(firsts)
        _require(
            [first + length - 1 for first in firsts] == lasts,
            f"The image token may stand in a prompt only in runs of {length}.",
        )
        _require(
            not info.bidirectional_images or own[-1] - own[0] < len(own),
            "For this model, no other token may stand among those of an image.",
        )
    return runs


class ContextLengthError(InvalidRequestError):
    """The context cannot hold the request.

    Agents shorten their history when their API says so in its own words.
    """

    tokens: int  # at least so many are needed
    limit: int


def prompt_too_long(tokens: int, limit: int, *, counted_all: bool = True) -> ContextLengthError:
    """The error for a prompt of `tokens` tokens, or of more than that if they were not all counted."""
    count = f"{tokens:,}" if counted_all else f"over {tokens:,}"
    return _over_context(
        f"The prompt has {count} tokens but this model takes {limit:,}. Shorten it or set truncate_prompt_tokens.",
        tokens,
        limit,
    )


def _over_context(message: str, tokens: int, limit: int) -> ContextLengthError:
    # LiteLLM and agents look for OpenAI's words, and then shorten the prompt or fall back to
    # another model.
    error = ContextLengthError(f"{message} (This model's maximum context length is {limit} tokens.)")
    error.tokens = tokens
    error.limit = limit
    return error


def _require(holds: object, message: str) -> None:
    if not holds:
        raise InvalidRequestError(message)


def _resolve_vector(request: Request, asked: Pooling, info: EngineInfo) -> tuple[Request, TokenParams]:
    require_task(info, asked.task)
    assert info.pooling is not None
    _check_prompt(request, info)
    _require(request.resume is None, "A request for a vector has nothing to resume. Send it again as it was.")
    one_token = TokenParams(max_tokens=1, temperature=0, seed=0)
    return resolve_pooling(request, asked, info.pooling), one_token


def _with_decoder_start(prompt: list[int], info: EngineInfo) -> list[int]:
    if not prompt:
        return list(info.decoder_prompt)
    start = info.decoder_prompt[:1]
    if info.prompts_need_start and prompt[:1] != start:
        return start + prompt
    return prompt


def _check_ids(field: str, ids: Iterable[int] | None, info: EngineInfo) -> None:
    for token in set(ids or ()):  # a long prompt has few distinct ids
        if not 0 <= token < info.vocab_size:
            raise InvalidRequestError(f"{field} holds the id {token}, but ids run from 0 to {info.vocab_size - 1}.")


def _check_prompt(request: Request, info: EngineInfo) -> None:
    if info.encoder == "text":
        _require(request.encoder_token_ids, "The prompt is empty: this model needs encoder_token_ids.")
    else:
        _require(not request.encoder_token_ids, "This model has no text encoder, so it takes no encoder prompt.")
    _require(request.prompt_token_ids, "The prompt is empty.")
    for ids, limit in (
        (request.encoder_token_ids, info.max_encoder_len),
        (request.prompt_token_ids, info.max_model_len),
    ):
        if len(ids) > limit:
            raise prompt_too_long(len(ids), limit)
        _check_ids("The prompt", ids, info)


def _check_images(request: Request, info: EngineInfo) -> None:
    given = len(request.images)
    sizes = request.image_sizes
    _require(len(sizes) in (0, given), f"The request has {given} images and {len(sizes)} image_sizes.")
    if info.image_shape is None:
        _require(not given, "This model takes no images.")
        image_runs(request, info)  # it may have been loaded without its vision tower
        return
    channels, *cell = info.image_shape
    for image, size in zip(request.images, sizes or [(cell[0], cell[1])] * given, strict=True):
        _check_image_size(size, cell, info)
        shape = (channels, *size)
        _require(len(image) == 4 * math.prod(shape), f"An image has {len(image):,} bytes, not {shape} float32 values.")
    if info.encoder == "image":
        _require(given == 1, f"This model reads exactly one image, but the request has {given}.")
    image_runs(request, info)
    _require(
        not info.bidirectional_images or request.prompt_token_ids[-1] != info.image_token_id,
        "This model's prompt cannot end with the image token. Close the image, as its processor does.",
    )


def _check_image_size(size: tuple[int, int], cell: list[int], info: EngineInfo) -> None:
    described = f"An image is {size[0]:,} pixels high and {size[1]:,} wide"
    if not info.max_image_tokens:
        _require(list(size) == cell, f"{described}, but this model takes {cell[0]:,} by {cell[1]:,}.")
        return
    _require(
        size[0] % cell[0] == size[1] % cell[1] == 0,
        f"{described}, but this model takes multiples of {cell[0]} and {cell[1]}.",
    )
    tokens = math.prod(size) // math.prod(cell) * info.image_tokens
    _require(
        tokens <= info.max_image_tokens,
        f"{described}, which makes {tokens:,} tokens, and the limit is {info.max_image_tokens:,}. "
        "Shrink it, or have mm_processor_kwargs do so.",
    )


def _filters(asked: TokenParams) -> list[str]:
    """The names of those that are turned on."""
    return [name for name, off in FILTERS.items() if getattr(asked, name) not in (None, *off)]


def _uses_beams(asked: TokenParams, defaults: TokenParams) -> bool:
    if asked.use_beam_search is not None:
        return asked.use_beam_search
    asks_to_sample = _filters(asked) or asked.mirostat_mode or asked.temperature
    return bool(defaults.use_beam_search) and not asks_to_sample


def _unused_defaults(asked: TokenParams, defaults: TokenParams, beams: bool) -> list[str]:
    """Those that belong to another way of choosing tokens.

    If the request sets such a one, it is refused.
    """
    filters = _filters(asked)
    shaping = list(filters)
    if asked.mirostat_mode:
        shaping.append("mirostat_mode")
    if beams:
        if asked.temperature not in (None, 0, 1):
            shaping.append("temperature")
        _require(not shaping, f"Beam search draws nothing at random, so it cannot honour {', '.join(shaping)}.")
        return [*FILTERS, "temperature"]

    _require(asked.length_penalty in (None, 1), "length_penalty applies only with use_beam_search.")
    _require(not asked.early_stopping, "early_stopping applies only with use_beam_search.")
    unused = ["best_of", "length_penalty", "early_stopping"]
    if asked.mirostat_mode:
        _require(not filters, f"Mirostat replaces the other filters, so it cannot honour {', '.join(filters)}.")
        unused += FILTERS
    if shaping and not defaults.temperature:  # a filter asks for sampling, even of a model that is greedy by default
        unused.append("temperature")
    return unused


def _with_defaults(asked: TokenParams, defaults: TokenParams) -> TokenParams:
    if asked.top_p == 0:
        asked = replace(asked, temperature=0.0)
    beams = _uses_beams(asked, defaults)
    unused = _unused_defaults(asked, defaults, beams)
    given = asdict(asked)
    filled = {name: value for name, value in asdict(defaults).items() if given[name] is None and name not in unused}
    for name, companion in COMPANIONS.items():
        if filled.get(name) is not None and getattr(asked, companion) == getattr(NO_PARAMS, companion):
            filled[companion] = getattr(defaults, companion)
    params = replace(asked, **filled)
    if asked.bad_token_ids and defaults.bad_token_ids:  # one more ban lifts none; only an empty list does
        params.bad_token_ids = [*defaults.bad_token_ids, *asked.bad_token_ids]
    if beams or params.top_p == 0:
        params.temperature = 0.0
    elif params.temperature is None:
        params.temperature = 1.0
    params.use_beam_search = beams
    params.best_of = asked.best_of or max(params.n, params.best_of or 1)
    return params


def _with_lengths(params: TokenParams, asked: TokenParams, request: Request, info: EngineInfo) -> TokenParams:
    prompt = len(request.prompt_token_ids)
    width = params.best_of or 1
    cross = cross_length(request, info)
    room = info.max_model_len - prompt
    max_tokens = asked.max_tokens
    if max_tokens is None:  # as far as the model's default, the context and the pool allow
        default = max(params.max_tokens or room, asked.min_tokens or 0)
        max_tokens = max(1, min(default, most_output_tokens(prompt, width, cross, info)))
    if max_tokens > room:
        raise _over_context(
            f"The prompt has {prompt:,} tokens and max_tokens is {max_tokens:,}, but this model takes "
            f"{info.max_model_len:,} in all. Shorten the prompt, lower max_tokens or set truncate_prompt_tokens.",
            prompt + max_tokens,
            info.max_model_len,
        )
    blocks = math.ceil(most_blocks(prompt, max_tokens, width, cross, info) / len(info.windows))
    _require(
        blocks <= info.num_kv_blocks,
        f"The request may need {blocks:,} KV blocks but the pool has {info.num_kv_blocks:,}. "
        "Lower max_tokens, n or best_of, or start the engine with more num_kv_blocks.",
    )
    _require((asked.min_tokens or 0) <= max_tokens, f"min_tokens is above max_tokens, which is {max_tokens:,}.")
    return replace(params, max_tokens=max_tokens, min_tokens=min(params.min_tokens or 0, max_tokens))


def _check_params(params: TokenParams, info: EngineInfo) -> None:
    width = params.best_of or 1
    _require(params.n <= width, f"n is {params.n}, which is above best_of, {width}.")
    _require(width <= info.max_num_seqs, f"n or best_of is {width}, but max_num_seqs is {info.max_num_seqs}.")
    _require(params.dynatemp_min <= (params.dynatemp_max or 0), "dynatemp_min is above dynatemp_max.")
    _require(
        not params.use_beam_search or len(params.end_token_ids) <= MAX_BEAM_END_IDS,
        f"Beam search takes at most {MAX_BEAM_END_IDS} end-of-sequence and stop ids.",
    )
    for field in ("logprobs", "prompt_logprobs"):
        count = getattr(params, field) or 0
        _require(count <= info.max_logprobs, f"{field} is {count}, but max_logprobs is {info.max_logprobs}.")
    _require(
        len(params.allowed_token_ids or ()) <= info.vocab_size,
        f"allowed_token_ids is longer than the vocabulary of {info.vocab_size:,}. List each id once.",
    )
    for field in ("eos_token_ids", "stop_token_ids", "logit_bias", "allowed_token_ids", "dry_sequence_breaker_ids"):
        _check_ids(field, getattr(params, field), info)
    _check_ids("begin_suppress_token_ids", params.begin_suppress_token_ids, info)
    for field in ("forced_bos_token_id", "forced_eos_token_id"):
        _check_ids(field, {getattr(params, field)} - {None, -1}, info)
    _require(
        len(params.bad_token_ids or ()) <= MAX_BANNED_RUNS,
        f"With those that the checkpoint bans, bad_token_ids has over {MAX_BANNED_RUNS:,} runs.",
    )
    _check_ids("bad_token_ids", (token for run in params.bad_token_ids or () for token in run), info)
    for processor in params.logits_processors or ():
        _require(
            isinstance(processor, bytes) or processor in info.logits_processors,
            f"logits_processors may name only those that the engine was started with: {info.logits_processors}.",
        )
    _require(info.tokenizer or params.structured_outputs is None, "structured_outputs needs a tokenizer.")
    _require(info.tokenizer or params.thinking_token_budget is None, "thinking_token_budget needs a tokenizer.")


def _check_resume(resume: Resume, prompt: int, params: TokenParams, info: EngineInfo) -> None:
    entries = 0
    if params.prompt_logprobs is not None:
        entries = prompt - 1
    _require(resume.num_prompt_logprobs <= entries, f"resume has more prompt logprobs than the request's {entries:,}.")
    _require(not (resume.samples and params.use_beam_search), "A beam search begins anew, so resume takes no samples.")
    indexes = {sample.index for sample in resume.samples if sample.index < (params.best_of or 1)}
    _require(len(indexes) == len(resume.samples), "The samples of resume need distinct indexes below best_of.")
    for sample in resume.samples:
        _check_ids("resume", sample.token_ids, info)
        if sample.token_ids:
            _require(len(sample.token_ids) < (params.max_tokens or 0), "A sample of resume already has max_tokens.")
            _require(resume.num_prompt_logprobs == entries, "resume has tokens, but not all the prompt logprobs.")


def _check_constraint(params: TokenParams) -> None:
    try:
        constraint = msgspec.convert(params.structured_outputs, Constraint)
        size = len(msgspec.json.encode(constraint))
        _require(size <= MAX_CONSTRAINT_BYTES, f"it has {size:,} bytes, and the limit is {MAX_CONSTRAINT_BYTES:,}.")
        schema: Any = constraint.json
        if isinstance(schema, str):
            schema = msgspec.json.decode(schema)
        _require(not _deeper_than(schema, MAX_SCHEMA_DEPTH), f"the schema nests over {MAX_SCHEMA_DEPTH} levels.")
    except (msgspec.MsgspecError, ValueError, TypeError, RecursionError) as error:
        raise InvalidRequestError(f"Bad structured_outputs: {describe(error)}") from None
    kinds = [constraint.json, constraint.json_object or None, constraint.regex, constraint.choice, constraint.grammar]
    _require(
        sum(kind is not None for kind in kinds) == 1,
        "structured_outputs takes exactly one of json, json_object, regex, choice and grammar.",
    )
    is_json = constraint.json is not None or constraint.json_object
    sets_whitespace = constraint.whitespace_pattern is not None or constraint.disable_any_whitespace
    _require(is_json or not sets_whitespace, "The whitespace options of structured_outputs apply only to JSON.")
    _require(
        params.thinking_token_budget is None or constraint.prefix is not None,
        "With thinking_token_budget, structured_outputs needs a prefix: a grammar for the reasoning before it.",
    )
    _require(params.end_token_ids, "A constrained output needs an id to end on: unset ignore_eos.")


def _deeper_than(value: Any, limit: int) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return False
    return limit == 0 or any(_deeper_than(item, limit - 1) for item in value)
