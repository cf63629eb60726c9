"""Setting a trained head up, and the rules for one that a checkpoint brings unasked."""

import logging
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from tercet.core.config import EngineConfig
from tercet.core.protocol.messages import EngineInfo
from tercet.ops import Ops
from tercet.workers.loader.checkpoint import Checkpoint
from tercet.workers.models.base import Model
from tercet.workers.models.heads.load import HeadSource, decoder_of, has_mtp_head
from tercet.workers.parallel import Parallel
from tercet.workers.step.heads import HeadProposer, head_proposer

log = logging.getLogger(__name__)

Result = TypeVar("Result")

DEFAULT_DRAFTS = {"method": "mtp", "num_speculative_tokens": 4}


class HeadUnusableError(Exception):
    pass


def with_default_head(config: EngineConfig, checkpoint: Checkpoint, ops: Ops, parallel: Parallel) -> EngineConfig:
    """The options with the checkpoint's own head turned on, or else these very ones."""
    has_chosen = config.speculative_config is not None or config.num_speculative_tokens
    if has_chosen or config.load_format == "dummy" or parallel.stages > 1 or checkpoint.recipe is not None:
        return config
    # The order in which more than two workers add their sums up depends on the size of a step.
    keeps_bits = (ops.name == "cpu" or (ops.name == "triton" and config.deterministic)) and parallel.tensor_size <= 2
    try:
        has_head = has_mtp_head(checkpoint)
    except (ValueError, OSError):  # loading the model will say what is wrong
        has_head = False
    if has_head and not keeps_bits:
        log.info('The checkpoint has an MTP head. speculative_config={"method": "mtp"} drafts with it.')
    if keeps_bits and parallel.least(int(has_head), ops.device):
        return replace(config, speculative_config=DEFAULT_DRAFTS)
    return config


def attach_head(source: HeadSource, model: Model, ops: Ops, config: EngineConfig, parallel: Parallel) -> HeadProposer:
    """From now on the model gives the states that the head taps, and its spec has the head's KV."""
    assert config.speculation is not None
    head = source.load(model, ops, config, parallel)
    decoder_of(model).stack.taps = head.taps
    model.spec = replace(model.spec, layer_kv=[*model.spec.layer_kv, *head.layer_kv])
    return head_proposer(head, model, parallel, config.speculation.num_speculative_tokens)


def with_whole_context(info: EngineInfo, config: EngineConfig, model: Model) -> EngineInfo:
    if config.num_kv_blocks is None and info.max_model_len < model.spec.max_model_len:
        raise ValueError(
            f"Its memory would shorten the context. Set max_model_len to {info.max_model_len:,} or less to use it."
        )
    return info


def together(attempt: Callable[[], Result], ops: Ops, parallel: Parallel) -> Result:
    """A part of starting with a head that nobody asked for. If it fails for any worker, all give the head up."""
    try:
        result = attempt()
    except Exception as error:  # whatever it is, the model may well run alone
        log.debug("The head has failed.", exc_info=True)
        parallel.least(0, ops.device)
        raise HeadUnusableError(str(error)) from None
    if not parallel.least(1, ops.device):
        raise HeadUnusableError("Another worker cannot use it.")
    return result
