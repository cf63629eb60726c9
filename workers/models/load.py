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
from tercet.core.wording import describe
from tercet.ops import Ops
from tercet.workers.layers import Builder
from tercet.workers.layers.adapter_table import Adapters
from tercet.workers.loader.checkpoint import Checkpoint
from tercet.workers.loader.formats.detect import find_scheme, has_old_config, open_weights
from tercet.workers.loader.formats.schemes import Scheme
from tercet.workers.loader.lora_weights import MergedTensors, refusal
from tercet.workers.loader.tensors import RandomTensors, Tensors
from tercet.workers.models import find_family
from tercet.workers.models.base import Model, ModelSource, ModelSpec
from tercet.workers.models.checks import check_expert_options, check_heads, check_options, describe_routed_experts
from tercet.workers.models.fit import WeightSizes, check_fit
from tercet.workers.models.pooled import find_pooled_family
from tercet.workers.parallel import Parallel

log = logging.getLogger(__name__)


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
    plan = Builder.blank(checkpoint, ops, config, parallel)
    try:
        blank = family(plan)
    except (msgspec.ValidationError, StrictDataclassError) as error:  # the second is from transformers' configs
        cause = " ".join(describe(error).split())
        raise ValueError(f"The config.json of {config.model} is wrong: {cause}") from None
    check_options(blank, plan)
    check_expert_options(family, plan)
    routed_experts = describe_routed_experts(blank, plan)
    check_heads(plan.head_counts, parallel.tensor_size)
    if not quantized:
        check_room(WeightSizes.of(plan), quantized=False)
    elif not (plan.expert_layers and Path(config.model).exists()):  # or the exact check, below, gives better advice
        check_room(WeightSizes.at_fewest_bits(plan), quantized=True)
    if check is not None:
        check(blank.spec)
    if not (quantized or scheme) and (preview := _preview(checkpoint)):
        family(Builder(checkpoint, preview, ops, config, parallel, dry_run=True))

    log.info("%s runs on %s.", checkpoint.model_type, origin)
    files = WatchedFiles(checkpoint.model_files())
    tensors, scheme = open_tensors(checkpoint, config, ops, scheme)
    if quantized or scheme:  # only the tensors tell which layers are quantised, and how
        plan = Builder(checkpoint, tensors, ops, config, parallel, dry_run=True)
        family(plan)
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
        whole = Builder.blank(checkpoint, ops, config, parallel.unstaged)
        family(whole)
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


def _preview(checkpoint: Checkpoint) -> Tensors | None:
    """The blanks on which a dry run finds the same faults as on the weights, if those are still to be downloaded."""
    if checkpoint.adapter or checkpoint.options.load_format == "dummy":  # a merged adapter may change shapes
        return None
    preview = checkpoint.preview_tensors()
    if preview and any(name.endswith(".qweight") for name in preview.names):  # quantised, by a config of its own
        return None
    return preview
