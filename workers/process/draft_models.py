"""Setting up the proposer of drafts, with its model if it has one. For a trained head, see `head_setup.py`."""

from typing import Any

from tercet.checkpoints.tokenizer import open_tokenizer
from tercet.core.config import EngineConfig
from tercet.core.speculation import SpeculativeConfig
from tercet.ops import Ops
from tercet.workers.loader.checkpoint import open_checkpoint
from tercet.workers.models.base import ModelSpec
from tercet.workers.models.load import load_model
from tercet.workers.parallel import Parallel
from tercet.workers.step.lookup import lookup_proposer
from tercet.workers.step.pools import PoolPlan
from tercet.workers.step.proposers import ModelProposer, Proposer


def load_proposer(
    config: EngineConfig, spec: ModelSpec, plan: PoolPlan, ops: Ops, parallel: Parallel, tokenizer: Any, budget: int
) -> Proposer | None:
    """`spec`, `plan` and `tokenizer` are those of the model that checks the drafts."""
    if (speculation := config.speculation) is None:
        return None
    if speculation.model is None:
        return lookup_proposer(speculation)
    if spec.encoder:
        raise ValueError("An encoder-decoder cannot have a draft model. Use the method 'ngram' in speculative_config.")
    if plan.windows.all():
        raise ValueError(
            "A draft model needs all of a sequence's blocks, but all layers of this model free those behind a window. "
            f"Set max_model_len to {plan.windows.max():,} or less, or use the method 'ngram' in speculative_config."
        )
    own = _options_of_draft_model(config, speculation)
    checkpoint = open_checkpoint(own)
    has_real_tokens = config.load_format != "dummy" and not config.skip_tokenizer_init
    if has_real_tokens and tokenizer is not None:
        _check_same_tokens(tokenizer, own)
    model = load_model(checkpoint, ops, own, Parallel(), is_draft=True)  # small enough for each worker to run whole
    if model.spec.encoder:
        raise ValueError(f"The draft model {own.model} is an encoder-decoder. It must be decoder-only.")
    if not has_real_tokens and model.spec.vocab_size != spec.vocab_size:
        raise ValueError(
            f"The draft model {own.model} has another vocabulary: {model.spec.vocab_size:,} tokens, not "
            f"{spec.vocab_size:,}."
        )
    return ModelProposer(model, ops, parallel, plan, spec.vocab_size, budget)


def _options_of_draft_model(config: EngineConfig, speculation: SpeculativeConfig) -> EngineConfig:
    assert speculation.model is not None
    return EngineConfig(
        model=speculation.model,
        revision=speculation.revision,
        trust_remote_code=config.trust_remote_code,
        skip_tokenizer_init=config.skip_tokenizer_init,
        load_format=config.load_format,
        quantization="int8" if config.quantization == "int8" else None,
        seed=config.seed,
        num_speculative_tokens=speculation.num_speculative_tokens,
        limit_mm_per_prompt={"image": 0},
    )


def _check_same_tokens(tokenizer: Any, draft: EngineConfig) -> None:
    """Added tokens may differ, as they do between a base model and its chat model."""
    other = open_tokenizer(draft.model, draft.revision, draft.trust_remote_code)
    added = tokenizer.added_tokens_decoder.keys() | other.added_tokens_decoder.keys()
    ours = {id_: token for token, id_ in tokenizer.get_vocab().items()}
    theirs = {id_: token for token, id_ in other.get_vocab().items()}
    compared = (ours.keys() | theirs.keys()) - added
    if differing := [id_ for id_ in compared if ours.get(id_) != theirs.get(id_)]:
        first = min(differing)
        raise ValueError(
            f"The draft model {draft.model} has another vocabulary: {len(differing):,} ids differ, such as {first}, "
            f"which is {theirs.get(first)!r} there and {ours.get(first)!r} in the model. Choose one of the same family."
        )
