"""From a checkpoint to a model on the device."""

import logging

import msgspec
import torch
from huggingface_hub.errors import StrictDataclassError

from tercet.core.config import EngineConfig
from tercet.ops import Ops
from tercet.workers.device import free_memory
from tercet.workers.layers import Builder
from tercet.workers.loader.checkpoint import Checkpoint
from tercet.workers.loader.tensors import BlankTensors, RandomTensors, Tensors
from tercet.workers.models import find_family
from tercet.workers.models.base import Model
from tercet.workers.parallel import Parallel

log = logging.getLogger(__name__)


@torch.no_grad()
def load_model(checkpoint: Checkpoint, ops: Ops, config: EngineConfig, parallel: Parallel) -> Model:
    """Faults that a user can mend raise ValueError or OSError, where possible before the weights are downloaded."""
    family, origin = find_family(checkpoint.model_type)
    plan = Builder(checkpoint, BlankTensors(checkpoint.dtype), ops, config, parallel)
    try:
        spec = family(plan).spec
    except (msgspec.ValidationError, StrictDataclassError) as error:  # the second is from transformers' configs
        cause = " ".join(str(error).replace("$.", "").split())
        raise ValueError(f"The config.json of {config.model} is wrong: {cause}") from None
    if spec.encoder and parallel.stages > 1:
        raise ValueError("An encoder-decoder has no pipeline stages. Use tensor_parallel_size.")
    _check_heads(plan.head_counts, parallel.tensor_size)
    _check_memory(plan)

    log.info("%s runs on %s.", checkpoint.model_type, origin)
    tensors: Tensors
    if config.load_format == "dummy":
        tensors = RandomTensors(checkpoint.dtype, ops.device, config.seed or 0)
    else:
        tensors = checkpoint.open_tensors()
    build = Builder(checkpoint, tensors, ops, config, parallel)
    try:
        model = family(build)
    except torch.OutOfMemoryError:
        raise ValueError(f"{ops.device} ran out of memory while the weights loaded.") from None
    model.weight_bytes = build.bytes
    model.capturable &= parallel.is_alone  # what passes between workers is no operation of `ops`
    return model


def _check_heads(counts: set[tuple[int, int]], size: int) -> None:
    def works(size: int) -> bool:
        return all(heads % size == 0 and max(kv_heads, size) % min(kv_heads, size) == 0 for heads, kv_heads in counts)

    if not works(size):
        sizes = ", ".join(str(size) for size in range(1, max(counts)[0] + 1) if works(size))
        raise ValueError(
            f"tensor_parallel_size is {size}, which does not divide this model's heads. These do: {sizes}."
        )


def _check_memory(plan: Builder) -> None:
    sample = torch.zeros(128, 128, dtype=plan.checkpoint.dtype)  # only the back end knows how wide it packs
    needed = plan.bytes + plan.unpacked * plan.ops.pack(sample).nbytes / sample.numel()
    free = free_memory(plan.ops.device)
    if free is not None and needed > free:
        raise ValueError(
            f"The weights need {needed / 1e9:,.1f} GB but {plan.ops.device} has {free / 1e9:,.1f} GB free. "
            "Try quantization='int8', more devices or a smaller model."
        )
