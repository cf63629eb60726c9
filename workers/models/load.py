"""From a checkpoint to a model on the device."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import torch
from huggingface_hub.errors import StrictDataclassError

from tercet.checkpoints.digests import WatchedFiles
from tercet.checkpoints.progress import watched
from tercet.core.config import EngineConfig
from tercet.core.protocol.messages import RoutedExpertsInfo
from tercet.ops import Ops
from tercet.workers.layers import Builder
from tercet.workers.layers.adapter_table import SERVE_ALONE, Adapters
from tercet.workers.loader.checkpoint import Checkpoint
from tercet.workers.loader.formats.detect import find_scheme, has_old_config, open_weights
from tercet.workers.loader.formats.schemes import Scheme
from tercet.workers.loader.lora_weights import MergedTensors, refusal
from tercet.workers.loader.tensors import BlankTensors, RandomTensors, Tensors
from tercet.workers.models import find_family
from tercet.workers.models.base import Model, ModelSource, ModelSpec
from tercet.workers.models.fit import WeightSizes, check_fit
from tercet.workers.models.pooled import find_pooled_family
from tercet.workers.parallel import Parallel

log = logging.getLogger(__name__)

MAX_HEAD_SIZES = {1: 576, 2: 512}  # of a latent, and of keys and values


@torch.no_grad()
def load_model(
    checkpoint: Checkpoint,
    ops: Ops,
    config: EngineConfig,
    parallel: Parallel,
    check: Callable[[ModelSpec], object] | None = None,
    *,
    is_draft: bool = False,
) -> Model:
    """Faults that a user can mend raise ValueError or OSError, where possible before the weights are downloaded.

    `check` is the caller's own last chance to refuse the model before that.
    """
    family, origin = family_of(checkpoint)
    check_room = partial(check_fit, ops, config, is_draft=is_draft)
    scheme = find_scheme(checkpoint)
    if scheme and config.load_format == "dummy":
        raise ValueError(
            f"load_format='dummy' makes float weights, but {config.model} is quantised. Give it the original model."
        )
    quantized = config.load_format != "dummy" and (checkpoint.is_quantized or has_old_config(checkpoint))
    plan = Builder(checkpoint, BlankTensors(checkpoint.dtype), ops, config, parallel)
    try:
        spec = (blank := family(plan)).spec
    except (msgspec.ValidationError, StrictDataclassError) as error:  # the second is from transformers' configs
        cause = " ".join(str(error).replace("$.", "").split())
        raise ValueError(f"The config.json of {config.model} is wrong: {cause}") from None
    _check_options(blank, plan)
    _check_expert_options(family, plan)
    routed_experts = _describe_routed_experts(blank, plan)
    check_heads(plan.head_counts, parallel.tensor_size)
    if not quantized:
        check_room(WeightSizes.of(plan), quantized=False)
    elif not (plan.expert_layers and Path(config.model).exists()):  # or the exact check, below, gives better advice
        check_room(WeightSizes.at_fewest_bits(plan), quantized=True)
    if check is not None:
        check(spec)
    if not (quantized or scheme) and (preview := _preview(checkpoint)):
        family(Builder(checkpoint, preview, ops, config, parallel, dry_run=True))

    log.info("%s runs on %s.", checkpoint.model_type, origin)
    files = WatchedFiles(checkpoint.model_files())
    tensors, scheme = open_tensors(checkpoint, config, ops, scheme)
    if quantized or scheme:  # only the tensors tell which layers are quantised, and how
        family(plan := Builder(checkpoint, tensors, ops, config, parallel, dry_run=True))
        check_room(WeightSizes.of(plan), quantized=True)
    build = Builder(checkpoint, tensors, ops, config, parallel)
    try:
        with watched("Loading the weights", plan.bytes, lambda: build.bytes, shown=parallel.tensor_rank == 0):
            model = family(build)
    except torch.OutOfMemoryError:
        raise ValueError(f"{ops.device} ran out of memory while the weights loaded.") from None
    model.source = ModelSource(family, checkpoint, ops, config, parallel, files, build.packed)
    model.weight_bytes = build.bytes
    model.expert_layers = build.expert_layers
    model.spec.routed_experts = routed_experts
    model.digest = checkpoint.digest()  # now, while the system still has the files in memory
    files.check()
    if config.takes_adapters:
        unstaged = Parallel(parallel.tensor_rank, parallel.tensor_size)
        family(whole := Builder(checkpoint, BlankTensors(checkpoint.dtype), ops, config, unstaged))
        model.adapters = Adapters(build, whole, files)
    # A CUDA graph holds NCCL's sums. A CPU's recording holds only the operations of `ops`.
    model.capturable &= parallel.is_alone or (parallel.stages == 1 and ops.device.type != "cpu")
    return model


def family_of(checkpoint: Checkpoint) -> tuple[Callable[[Builder], Model], str]:
    """And whose code it is."""
    if checkpoint.recipe:
        return find_pooled_family(checkpoint)
    return find_family(checkpoint.model_type)


def open_tensors(
    checkpoint: Checkpoint, config: EngineConfig, ops: Ops, scheme: Scheme | None
) -> tuple[Tensors, Scheme | None]:
    """As `open_weights`, but random ones if the options ask for those, and with the model's adapter merged in."""
    if config.load_format == "dummy" and not checkpoint.is_updated:
        return RandomTensors(checkpoint.dtype, ops.device, config.seed or 0), scheme
    tensors, scheme = open_weights(checkpoint, scheme)
    if checkpoint.adapter is not None:
        log.info("The adapter is merged into %s.", checkpoint.options.model)
        tensors = MergedTensors(tensors, checkpoint.adapter, refusal(config.model))
    return tensors, scheme


def _check_options(blank: Model, plan: Builder) -> None:
    """Refuse what this model cannot do."""
    spec, checkpoint, config, parallel = blank.spec, plan.checkpoint, plan.config, plan.parallel
    if spec.encoder and parallel.stages > 1:
        raise ValueError("An encoder-decoder has no pipeline stages. Use tensor_parallel_size.")
    if spec.states and spec.max_drafts < plan.max_drafts:  # a family from a plugin, with recurrent layers of its own
        raise ValueError(
            f"The code for {checkpoint.model_type!r} has states but no `max_drafts`, so it cannot take back a wrong "
            "draft. Unset speculative_config and num_speculative_tokens."
        )
    if config.takes_adapters and (not blank.adaptable or blank.pooler or spec.encoder == "image"):
        raise ValueError(
            "enable_lora is for models that generate from text on Tercet's native code. It is not for those that "
            f"embed, classify, transcribe or only read images, nor for transformers' code. {SERVE_ALONE}"
        )
    for layer in spec.layer_kv:
        if layer.head_size > (most := MAX_HEAD_SIZES[layer.parts]):
            raise ValueError(f"The model has heads of {layer.head_size:,} values, and up to {most} are supported.")


def _check_expert_options(family: Callable[[Builder], Model], plan: Builder) -> None:
    config, checkpoint, parallel = plan.config, plan.checkpoint, plan.parallel
    if not (config.has_host_experts or config.enable_expert_parallel):
        return
    whole = plan
    if parallel.stages > 1:  # another stage may have the experts
        unstaged = Parallel(parallel.tensor_rank, parallel.tensor_size)
        family(whole := Builder(checkpoint, plan.tensors, plan.ops, config, unstaged))
    layers = whole.expert_layers
    if config.has_host_experts and not layers:
        raise ValueError(
            f"cpu_moe and n_cpu_moe are for models with experts on Tercet's native code, which {config.model} is not. "
            "Unset them."
        )
    if config.has_host_experts and not any(layer.on_host for layer in layers):
        raise ValueError(
            f"n_cpu_moe is {config.n_cpu_moe}, but the model's first {layers[0].number} layers have no experts. "
            "Raise it or unset it."
        )
    if config.enable_expert_parallel and (not layers or parallel.tensor_size == 1):
        log.warning("enable_expert_parallel changes nothing without both experts and a tensor_parallel_size above 1.")


def _describe_routed_experts(blank: Model, plan: Builder) -> RoutedExpertsInfo | None:
    config, layers = plan.config, plan.expert_layers
    if not config.enable_return_routed_experts:
        return None
    if not layers or blank.pooler:
        raise ValueError(
            "enable_return_routed_experts is for models that generate with experts on Tercet's native code, which "
            f"{config.model} does not. Unset it."
        )
    windows = [layer.window or 0 for layer in blank.spec.layer_kv]
    if windows and all(windows):
        raise ValueError(
            "enable_return_routed_experts needs all of a sequence's blocks, but all layers of this model free those "
            f"behind a window. Set max_model_len to {max(windows):,} or less."
        )
    settings = plan.checkpoint.config.get("text_config") or plan.checkpoint.config
    return RoutedExpertsInfo(
        num_layers=max(settings.get("num_hidden_layers") or 0, layers[-1].number + 1),
        layers=[layer.number for layer in layers],
        per_token=layers[0].per_token,
        dtype="uint8" if max(layer.num_experts for layer in layers) <= 256 else "uint16",
    )


def _preview(checkpoint: Checkpoint) -> Tensors | None:
    """The blanks on which a dry run finds the same faults as on the weights, if those are still to be downloaded."""
    if checkpoint.adapter or checkpoint.options.load_format == "dummy":  # a merged adapter may change shapes
        return None
    preview = checkpoint.preview_tensors()
    if preview and any(name.endswith(".qweight") for name in preview.names):  # quantised, by a config of its own
        return None
    return preview


def check_heads(counts: set[tuple[int, int]], size: int) -> None:
    def works(size: int) -> bool:
        return all(heads % size == 0 and max(kv_heads, size) % min(kv_heads, size) == 0 for heads, kv_heads in counts)

    if not works(size):
        sizes = ", ".join(str(size) for size in range(1, max(counts)[0] + 1) if works(size))
        raise ValueError(
            f"tensor_parallel_size is {size}, which does not divide this model's heads. These do: {sizes}."
        )
