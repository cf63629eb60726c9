"""From the engine's options to a runner that is ready for steps."""

import gc
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from tercet.checkpoints.tokenizer import check_tokenizer_fits, open_tokenizer
from tercet.core.config import EngineConfig
from tercet.core.protocol.controls import WeightVersion
from tercet.core.protocol.messages import EngineInfo
from tercet.ops import Ops, attach_host, load_ops
from tercet.ops.kv_types import KV_DTYPES
from tercet.workers.device import choose_device, free_memory
from tercet.workers.layers import Builder
from tercet.workers.loader.checkpoint import Checkpoint, open_checkpoint
from tercet.workers.models import find_family
from tercet.workers.models.base import Model, ModelSpec
from tercet.workers.models.heads.load import HeadSource, decoder_of, find_head
from tercet.workers.models.load import load_model
from tercet.workers.parallel import Parallel
from tercet.workers.process import pool_sizes
from tercet.workers.process.description import describe_engine
from tercet.workers.process.draft_models import load_proposer
from tercet.workers.process.dtypes import choose_dtype
from tercet.workers.process.head_setup import (
    HeadUnusableError,
    attach_head,
    together,
    with_default_head,
    with_whole_context,
)
from tercet.workers.process.warmup import warm_up
from tercet.workers.sampling import Sampler
from tercet.workers.step.attention_plan import prepare_long_prompts
from tercet.workers.step.graphs import graph_shapes
from tercet.workers.step.pools import PoolPlan
from tercet.workers.step.proposers import ModelProposer, Proposer
from tercet.workers.step.runner import Runner
from tercet.workers.weights.original import Original
from tercet.workers.weights.versions import UpdatedCheckpoint

log = logging.getLogger(__name__)

STEP_TOKENS = {"cpu": 256, "cuda": 8192}
# On a CPU, the fixed cost of each step would be a large share of a narrow model's time.
NARROW_WIDTH = 640
NARROW_STEP_TOKENS = 512
NARROW_ENCODER_STEP_TOKENS = 1024  # no stream waits for a model that only embeds or ranks
HOST_STEP_TOKENS = 2048  # with experts in host memory, where a longer step would hold up the others for many seconds


def start_runner(
    config: EngineConfig,
    rank: int = 0,
    rendezvous: str = "",
    adapter_store: str = "",
    weights: WeightVersion | None = None,
) -> tuple[Runner, EngineInfo]:
    torch.set_grad_enabled(False)
    device = choose_device(config.device)
    free_at_start = free_memory(device)
    parallel = Parallel.start(config, rank, device, rendezvous)
    checkpoint = open_checkpoint(config)
    ops = _load_ops(config, device, choose_dtype(config, device, checkpoint, parallel))
    if weights is not None:
        checkpoint = UpdatedCheckpoint(Original(checkpoint, ops, config), weights)
    has_sampler = parallel.is_last_stage and parallel.tensor_rank == 0
    tokenizer_for = _tokenizer_loader(config)
    asked_head = find_head(config, checkpoint)
    drafting = with_default_head(config, checkpoint, ops, parallel)  # a recurrent layer is built with room for drafts

    def check(spec: ModelSpec) -> None:
        if has_sampler:
            tokenizer_for(spec)
        if asked_head is not None:
            asked_head.check(checkpoint, ops, config, parallel)

    model = load_model(checkpoint, ops, drafting, parallel, check)
    if model.adapters is not None:
        is_local = rank < config.num_workers - config.num_remote_workers
        store = Path(adapter_store) if adapter_store and is_local else None
        model.adapters.start(store)
        model.weight_bytes += model.adapters.allocated_bytes

    sampler = None
    if has_sampler:
        sampler = Sampler(
            ops,
            num_seqs=config.max_num_seqs,
            vocab_size=model.spec.vocab_size,
            tokenizer=tokenizer_for(model.spec),
            named_processors=config.logits_processors,
            speech=model.spec.speech,
            logprobs_mode=config.logprobs_mode,
        )
    loaded = Loaded(checkpoint, model, ops, parallel, sampler, free_at_start)
    if drafting is not config and (started := _start_with_default_head(loaded, drafting, config)):
        return started
    runner = loaded.runner(config, asked_head)
    try:
        return runner, loaded.allocate(runner, loaded.sizes(runner))
    except torch.OutOfMemoryError:
        advice = (
            f"Lower gpu_memory_utilization, max_num_batched_tokens or max_num_seqs.{pool_sizes.experts_advice(runner)}"
        )
        raise ValueError(f"{device} has too little memory for this model's steps. {advice}") from None


class Loaded(NamedTuple):
    """A model on its device. The methods are the rest of the start, in their order."""

    checkpoint: Checkpoint
    model: Model
    ops: Ops
    parallel: Parallel
    sampler: Sampler | None
    free_at_start: int

    @property
    def tokenizer(self) -> Any:
        return None if self.sampler is None else self.sampler.tokenizer

    def runner(self, config: EngineConfig, head: HeadSource | None) -> Runner:
        model, ops, parallel = self.model, self.ops, self.parallel
        proposer: Proposer | None = None
        if head is not None:
            proposer = attach_head(head, model, ops, config, parallel)
        plan = _plan_pools(model.spec, self.checkpoint, ops, config, parallel)
        if head is None:
            budget = _step_tokens(config, ops, model)
            proposer = load_proposer(config, model.spec, plan, ops, parallel, self.tokenizer, budget)
        return Runner(config, model, ops, parallel, self.sampler, plan, proposer)

    def sizes(self, runner: Runner) -> EngineInfo:
        log.info("Sizing the KV cache and warming up.")
        config, ops = runner.config, self.ops
        budget = _step_tokens(config, ops, self.model)
        prepare_long_prompts(ops, self.model.spec, config.block_size, budget)
        if isinstance(runner.proposer, ModelProposer):
            prepare_long_prompts(ops, runner.proposer.model.spec, config.block_size, budget)
        info = describe_engine(runner, self.checkpoint, self.tokenizer, budget)
        with ops.real_tokens(0):  # trial steps are for the card's sake
            return pool_sizes.with_pool_sizes(runner, info, self.free_at_start)

    def allocate(self, runner: Runner, info: EngineInfo) -> EngineInfo:
        with self.ops.real_tokens(0):
            _allocate_and_warm_up(runner, info, self.parallel)
        return replace(info, kv_bytes=runner.kv_bytes)


def _start_with_default_head(
    loaded: Loaded, config: EngineConfig, given: EngineConfig
) -> tuple[Runner, EngineInfo] | None:
    """None, with the model as the `given` options make it, if the head would fail or shorten the context."""
    model, ops, parallel = loaded.model, loaded.ops, loaded.parallel
    checkpoint, loaded_spec = loaded.checkpoint, model.spec
    family, _ = find_family(checkpoint.model_type)
    plain = family(Builder.blank(checkpoint, ops, given, parallel))

    def start() -> tuple[Runner, EngineInfo]:
        runner = together(lambda: loaded.runner(config, find_head(config, checkpoint)), ops, parallel)
        runner.plan.counted_state_bytes = PoolPlan(plain.spec, plain.spec).state_bytes
        info = together(lambda: with_whole_context(loaded.sizes(runner), config, model), ops, parallel)
        return runner, together(lambda: loaded.allocate(runner, info), ops, parallel)

    try:
        started = start()
    except HeadUnusableError as error:
        log.warning("The checkpoint's MTP head is not used. %s", str(error))
    else:
        log.info('Drafts come from the MTP head of the checkpoint, unless speculative_config is {"method": "none"}.')
        return started
    model.spec = replace(loaded_spec, states=plain.spec.states, max_drafts=0)
    if loaded_spec.states:
        decoder_of(model).stack.take_state_shapes(decoder_of(plain).stack)
    gc.collect()  # for the head's memory
    torch.cuda.empty_cache()
    return None


def _load_ops(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> Ops:
    at_load = "int8" if config.quantization == "int8" else None  # any other value names the checkpoint's own format
    kv_dtype = dtype if config.kv_cache_dtype == "auto" else KV_DTYPES[config.kv_cache_dtype]
    ops = load_ops(
        config.ops_backend, device, dtype, deterministic=config.deterministic, quantization=at_load, kv_dtype=kv_dtype
    )
    if config.has_host_experts:
        attach_host(ops, at_load)
    return ops


def _plan_pools(
    spec: ModelSpec, checkpoint: Checkpoint, ops: Ops, config: EngineConfig, parallel: Parallel
) -> PoolPlan:
    whole = spec
    if parallel.stages > 1:  # what this worker would hold if the pipeline had one stage
        family, _ = find_family(checkpoint.model_type)
        whole = family(Builder.blank(checkpoint, ops, config, parallel.unstaged)).spec
    if config.kv_cache_dtype != "auto" and not whole.layer_kv:
        raise ValueError(f"kv_cache_dtype would have no effect, as {config.model} keeps no KV cache. Unset it.")
    return PoolPlan(spec, whole)


def _allocate_and_warm_up(runner: Runner, info: EngineInfo, parallel: Parallel) -> None:
    device = runner.ops.device
    # Each worker has its own limits, which follow from its memory, but they capture and warm up together.
    max_rows = parallel.least(info.max_num_seqs, device)
    max_model_len = parallel.least(info.max_model_len, device)
    budget = info.max_num_batched_tokens
    shapes = graph_shapes(runner.ops, max_rows, budget, drafts=runner.proposer is not None)
    runner.allocate(info.num_kv_blocks, info.max_model_len, shapes, info.num_states, info.max_num_seqs)
    if device.type != "cpu":
        warm_up(runner, max_model_len, max_rows, budget)


def _step_tokens(config: EngineConfig, ops: Ops, model: Model) -> int:
    if config.max_num_batched_tokens:
        return config.max_num_batched_tokens
    if config.has_host_experts and not config.stream_experts:
        return min(HOST_STEP_TOKENS, STEP_TOKENS[ops.device.type])
    is_narrow = 0 < model.spec.hidden_size <= NARROW_WIDTH  # a model on transformers' code gives no width
    if ops.device.type != "cpu" or not is_narrow:
        return STEP_TOKENS[ops.device.type]
    is_encoder = model.pooler is not None and not model.spec.layer_kv
    return NARROW_ENCODER_STEP_TOKENS if is_encoder else NARROW_STEP_TOKENS


def _tokenizer_loader(config: EngineConfig) -> Callable[[ModelSpec], Any]:
    """It is called before the weights are downloaded, and after: only then has transformers' code a vocabulary size."""
    name, revision = (config.tokenizer, None) if config.tokenizer else (config.model, config.revision)
    open_once = cache(open_tokenizer)

    @cache
    def fitted(vocab_size: int) -> Any:
        if config.skip_tokenizer_init:
            return None
        tokenizer = open_once(name, revision, config.trust_remote_code)
        if vocab_size and config.load_format != "dummy":  # random weights fit any tokenizer
            check_tokenizer_fits(tokenizer, name, vocab_size)
        return tokenizer

    return lambda spec: fitted(spec.vocab_size)
