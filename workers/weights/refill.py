"""Building a model again, into the memory that it has."""

from collections.abc import Callable
from typing import cast

import torch

from tercet.checkpoints.digests import WatchedFiles
from tercet.ops import Ops
from tercet.workers.layers.builder import Builder, Packed
from tercet.workers.loader.checkpoint import Checkpoint
from tercet.workers.loader.formats.detect import find_scheme
from tercet.workers.models.base import Model, ModelSource
from tercet.workers.models.load import open_tensors
from tercet.workers.weights.transplant import Transplant, same_layout


class RefillingBuilder(Builder):
    """A family packs its matrices in the same order each time. So only one of them is ever held twice."""

    def __init__(self, checkpoint: Checkpoint, source: ModelSource) -> None:
        tensors = open_tensors(checkpoint, source.config, source.ops, find_scheme(checkpoint))[0]
        super().__init__(checkpoint, tensors, source.ops, source.config, source.parallel)
        self._earlier = iter(source.packed)

    def place(self, ops: Ops, pack: Callable[[], Packed]) -> Packed:
        earlier = next(self._earlier, None)
        with ops.packing_over(earlier):
            packed = pack()
        if same_layout(earlier, packed):
            packed = cast(Packed, Transplant()(earlier, packed))
        self.packed.append(packed)
        return packed


@torch.no_grad()
def refill(model: Model, checkpoint: Checkpoint) -> bool:
    """Give the model the checkpoint's weights. If this raises, the model is spoilt.

    Returns whether its graphs must be captured again. That is so if a weight has another layout now, as when a CPU
    that held a bfloat16 checkpoint is given float32.
    """
    source = model.source
    files = WatchedFiles(checkpoint.model_files())
    build = RefillingBuilder(checkpoint, source)
    fresh = source.family(build)
    files.check()
    transplant = Transplant(untouched=[*source.packed, *build.packed])
    transplant(model, fresh)
    model.weight_bytes += sum(new.nbytes for new in build.packed) - sum(old.nbytes for old in source.packed)
    source.packed = build.packed
    if model.adapters is not None:
        model.adapters.follow_base(build.tensors, files)
    return transplant.has_moved
