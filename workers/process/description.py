"""What a worker tells the core of the model that it has loaded."""

import hashlib
import json
from typing import Any

import msgspec

from tercet.checkpoints.files import commit_of
from tercet.core.config import MAX_RANK
from tercet.core.protocol.messages import EngineInfo
from tercet.core.protocol.provenance import UPDATE
from tercet.workers.loader.checkpoint import ORIGIN_KEYS, Checkpoint
from tercet.workers.loader.defaults import generation_defaults, stop_strings
from tercet.workers.step.heads import HeadProposer
from tercet.workers.step.proposers import ModelProposer
from tercet.workers.step.runner import Runner
from tercet.workers.weights.versions import UpdatedCheckpoint

DEFAULT_MAX_IMAGES = 4


def loaded_parts(runner: Runner, info: EngineInfo) -> dict[str, str]:
    """The digests for this worker's `Provenance`."""
    checkpoint = runner.model.source.checkpoint
    parts = {UPDATE: runner.model.digest if checkpoint.is_updated else ""}
    if not isinstance(checkpoint, UpdatedCheckpoint):
        parts["the model's weights or config"] = runner.model.digest
    elif checkpoint.kept:  # or else it does not matter what has become of those weights
        parts["the model's weights or config"] = checkpoint.original.checkpoint.digest()
    parts["the generation config"] = _digest([info.defaults, info.stop_strings, info.decoder_prompt, info.speech])
    settings = {key: value for key, value in checkpoint.config.items() if key not in ORIGIN_KEYS}
    parts["the model's config"] = _digest(json.dumps(settings, sort_keys=True, default=str))
    if runner.sampler is not None and runner.sampler.tokenizer is not None:
        parts["the tokenizer's vocabulary"] = _digest(runner.sampler.tokenizer.get_vocab())
    if isinstance(runner.proposer, ModelProposer):
        parts["the draft model's weights or config"] = runner.proposer.model.digest
    if isinstance(runner.proposer, HeadProposer) and runner.proposer.head.digest != runner.model.digest:
        parts["the draft head's weights or config"] = runner.proposer.head.digest
    for adapter in info.adapters or ():
        parts[f"the adapter {adapter.name!r}"] = adapter.digest
    return parts


def _digest(value: object) -> str:
    plain = msgspec.to_builtins(value, str_keys=True)  # only keys that are strings can be sorted
    return hashlib.sha256(msgspec.msgpack.encode(plain, order="sorted")).hexdigest()


def describe_engine(runner: Runner, checkpoint: Checkpoint, tokenizer: Any, budget: int) -> EngineInfo:
    """With the model's own limits, and pools of no size."""
    config, model, ops = runner.config, runner.model, runner.ops
    spec = model.spec
    windows = [group.window for group in runner.plan.groups]
    weight_bytes = model.weight_bytes
    if runner.proposer is not None:
        weight_bytes += runner.proposer.weight_bytes
    max_images = 0
    if spec.image_shape and not spec.speech:
        max_images = config.limit_mm_per_prompt.get("image", DEFAULT_MAX_IMAGES)
    eos_token_id = None if tokenizer is None else tokenizer.eos_token_id
    return EngineInfo(
        model=config.model,
        model_type=checkpoint.model_type,
        tokenizer=None if config.skip_tokenizer_init else config.tokenizer or config.model,
        revision=commit_of(config.model, config.revision),  # so that every frontend takes the same files
        vocab_size=spec.vocab_size,
        max_model_len=spec.max_model_len,
        encoder=spec.encoder,
        max_encoder_len=spec.max_encoder_len,
        decoder_prompt=spec.decoder_prompt,
        prompts_need_start=spec.prompts_need_start,
        image_shape=spec.image_shape,
        image_tokens=spec.image_tokens,
        image_token_id=spec.image_token_id,
        mm_processor_kwargs=config.mm_processor_kwargs,
        max_images=max_images,
        max_image_pixels=config.max_image_pixels,
        defaults=generation_defaults(checkpoint, eos_token_id),
        logits_processors=config.logits_processors,
        max_logprobs=min(config.max_logprobs, spec.vocab_size),
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=budget,
        max_queued_requests=config.max_queued_requests,
        block_size=config.block_size,
        num_kv_blocks=0,
        device=str(ops.device),
        dtype=str(ops.model_dtype).removeprefix("torch."),  # the C kernels sum in float32 whatever it is
        kv_cache_dtype=None if ops.kv_dtype == ops.model_dtype else config.kv_cache_dtype,
        ops_backend=ops.name,
        weight_bytes=weight_bytes,
        kv_bytes=0,
        kv_windows=None if windows == [0] else windows,
        max_image_tokens=spec.max_image_tokens,
        bidirectional_images=spec.bidirectional_images,
        image_processor=checkpoint.image_processor,
        model_digest=model.digest,
        stop_strings=stop_strings(checkpoint),
        speech=spec.speech,
        routed_experts=spec.routed_experts,
        pooling=model.pooler.info if model.pooler else None,
        adapters=model.adapters.named if model.adapters else None,
        max_loras=config.max_loras if model.adapters else 0,
        max_lora_rank=(config.max_lora_rank or MAX_RANK) if model.adapters else 0,
        is_quantized=checkpoint.is_quantized,
        logprobs_mode=config.logprobs_mode,
    )
