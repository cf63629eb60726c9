"""Refusing, before a model loads, the sampling flags that no model could honour."""

from msgspec.structs import replace

from tercet.core.config import EngineConfig
from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.protocol.messages import TEXT_DECODER, EngineInfo, Request
from tercet.core.protocol.params import Constraint, SamplingParams, TokenParams
from tercet.core.protocol.validation import resolve
from tercet.frontend.cli.flags import UsageError, as_flag
from tercet.frontend.inputs.settings import TEXT_SETTINGS

UNLIMITED = 2**31


def check_settings(params: SamplingParams, config: EngineConfig, loaded: EngineInfo | None = None) -> None:
    """Run a request's own validation, with the shortest prompt and the most generous model that `config` allows.

    Once the model is `loaded`, its sizes count too.
    """
    if params.structured_outputs and params.structured_outputs.keys() - set(Constraint.__struct_fields__):
        raise UsageError(
            """--structured-outputs takes the kind of constraint as its key. Write '{"json": SCHEMA}' for a JSON """
            """Schema, or '{"regex": ...}', '{"choice": [...]}', '{"grammar": ...}' or '{"json_object": true}'."""
        )
    if config.skip_tokenizer_init and (given := [name for name in TEXT_SETTINGS if getattr(params, name)]):
        raise UsageError(f"{as_flag(given[0])} needs a tokenizer, which --skip-tokenizer-init leaves out.")
    info, errors = _any_model(config), []
    if loaded is not None:
        info = replace(info, vocab_size=loaded.vocab_size, max_model_len=loaded.max_model_len)
    params = replace(params, thinking_token_budget=None)  # how it goes with a constraint depends on the prompt
    for beams in (False, True):  # a checkpoint may search with beams by default
        defaults = TokenParams(eos_token_ids=[0], use_beam_search=beams)
        try:
            resolve(Request(0, [0], params.for_core()), replace(info, defaults=defaults))
            return
        except InvalidRequestError as error:
            errors.append(error)
    raise UsageError(str(errors[0]))


def _any_model(config: EngineConfig) -> EngineInfo:
    return EngineInfo(
        model=config.model,
        model_type="",
        tokenizer=None if config.skip_tokenizer_init else config.model,
        revision=None,
        vocab_size=UNLIMITED,
        max_model_len=config.max_model_len or UNLIMITED,
        defaults=TokenParams(),
        logits_processors=config.logits_processors,
        max_logprobs=config.max_logprobs,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=UNLIMITED,
        max_queued_requests=config.max_queued_requests,
        block_size=config.block_size,
        num_kv_blocks=config.num_kv_blocks or UNLIMITED,
        device="",
        dtype="",
        ops_backend="",
        weight_bytes=0,
        kv_bytes=0,
        **TEXT_DECODER,
    )
