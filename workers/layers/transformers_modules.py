"""Modules of transformers, with their linear layers moved onto `ops`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tercet.ops import Ops
from tercet.workers import progress
from tercet.workers.layers.builder import Builder, Matrix
from tercet.workers.loader.tensors import StoredTensors


class PackedLinear(nn.Module):
    def __init__(self, build: Builder, linear: nn.Linear) -> None:
        super().__init__()
        weight, stored = linear.weight.data, linear.weight.data.to(build.checkpoint.dtype)
        bias = None if linear.bias is None else linear.bias.data
        self.ops = build.ops
        self.packed = build.pack(Matrix(stored if torch.equal(stored.to(weight.dtype), weight) else weight, bias))
        self.weight = torch.empty(0, dtype=build.ops.dtype, device=build.ops.device)  # some models ask for its type

    def forward(self, x: Tensor) -> Tensor:
        progress.tick()
        return self.ops.linear(x.reshape(-1, x.shape[-1]).contiguous(), self.packed).view(*x.shape[:-1], -1)


def load_module(build: Builder, skeleton: Any, prefix: str = "") -> Any:
    """A model like `skeleton`, which is on the meta device, with the tensors under `prefix`."""
    import transformers

    if build.dry_run:  # transformers holds all weights at once, as activations' type, before any is packed
        build.bytes += skeleton.num_parameters() * build.ops.dtype.itemsize
        return skeleton
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # its report on the tensors is read below
    if isinstance(build.tensors, StoredTensors):
        module, report = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=build.tensors.under(prefix),
            dtype=build.ops.dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported, below
        )
        faulty = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
        if faulty := [name for name in faulty if not name.startswith("pooler.")]:  # which nothing here uses
            raise ValueError(
                f"The tensor {prefix}{min(faulty)} is missing, or has not the shape that the config implies."
            )
    else:
        torch.manual_seed(build.config.seed or 0)
        with build.ops.device:
            module = type(skeleton)._from_config(skeleton.config, dtype=build.ops.dtype)
    for name in [name for name, child in module.named_modules() if type(child) is nn.Linear]:
        module.set_submodule(name, PackedLinear(build, module.get_submodule(name)))
    build.bytes += sum(parameter.nbytes for parameter in module.parameters())
    return module.to(build.ops.device).eval().requires_grad_(False)


@contextmanager
def torch_threads(ops: Ops, wanted: bool = True) -> Iterator[None]:
    """Lend torch the threads that the C back end took from it."""
    before = torch.get_num_threads()
    torch.set_num_threads(getattr(ops, "threads", before) if wanted else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
