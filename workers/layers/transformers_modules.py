"""Modules of transformers, with their linear layers moved onto `ops`."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tercet.ops import Ops
from tercet.ops.quantization import QuantizedMatrix
from tercet.workers import progress
from tercet.workers.layers.builder import Builder, Matrix
from tercet.workers.loader.tensors import BlankTensors, RandomTensors, unwrapped


class PackedLinear(nn.Module):
    def __init__(self, build: Builder, weight: Tensor | QuantizedMatrix, bias: Tensor | None) -> None:
        super().__init__()
        if isinstance(weight, Tensor):
            stored = weight.to(build.checkpoint.dtype)
            weight = stored if torch.equal(stored.to(weight.dtype), weight) else weight
        self.ops = build.ops
        self.packed = build.pack(Matrix(weight, bias))
        self.weight = torch.empty(0, dtype=build.ops.dtype, device=build.ops.device)  # some models ask for its type

    def forward(self, x: Tensor) -> Tensor:
        progress.tick()
        return self.ops.linear(x.reshape(-1, x.shape[-1]).contiguous(), self.packed).view(*x.shape[:-1], -1)


def load_module(build: Builder, skeleton: Any, prefix: str = "") -> Any:
    """A model like `skeleton`, which is on the meta device, with the tensors under `prefix`."""
    import transformers

    has_weights = not isinstance(build.tensors, BlankTensors | RandomTensors)
    tensors = build.tensors.under(prefix) if has_weights else {}
    quantized = {name: matrix for name, matrix in tensors.items() if isinstance(matrix, QuantizedMatrix)}
    if build.dry_run:  # transformers holds all float weights at once, as activations' type, before any is packed
        floats = skeleton.num_parameters() - sum(math.prod(matrix.shape) for matrix in quantized.values())
        build.bytes += floats * build.ops.dtype.itemsize
        for matrix in quantized.values():
            build.pack(Matrix(matrix))
        return skeleton
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # its report on the tensors is read by `_from_tensors`
    # transformers may rename a layer as it loads, so a quantised weight is followed by the address of its stand-in.
    stand_ins = {name: torch.zeros((), dtype=build.ops.dtype).expand(m.shape) for name, m in quantized.items()}
    unplaced = {stand_in.data_ptr(): name for name, stand_in in stand_ins.items()}
    if has_weights:
        module = _from_tensors(skeleton, tensors | stand_ins, prefix, build.ops.dtype)
    else:
        torch.manual_seed(build.config.seed or 0)
        with build.ops.device:
            module = type(skeleton)._from_config(skeleton.config, dtype=build.ops.dtype)
    for name in [name for name, child in module.named_modules() if type(child) is nn.Linear]:
        linear = module.get_submodule(name)
        weight = quantized.get(unplaced.pop(linear.weight.data_ptr(), ""), linear.weight.data)
        module.set_submodule(name, PackedLinear(build, weight, None if linear.bias is None else linear.bias.data))
    if unplaced:
        raise ValueError(
            f"The tensor {prefix}{min(unplaced.values())} is quantised, but on transformers' code only plain linear "
            "layers may be. Load the original model."
        )
    build.bytes += sum(parameter.nbytes for parameter in module.parameters())
    return module.to(build.ops.device).eval().requires_grad_(False)


def _from_tensors(skeleton: Any, tensors: Mapping[str, object], prefix: str, dtype: torch.dtype) -> Any:
    own_names = {unwrapped(name): name for name in skeleton.state_dict()}  # a model may have a part called "module"
    vars(skeleton.config).pop("quantization_config", None)  # or transformers would want that format's library
    module, report = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict={own_names.get(name, name): tensor for name, tensor in tensors.items()},
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that they are reported, below
    )
    faulty = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if faulty := [name for name in faulty if not name.startswith("pooler.")]:  # which nothing here uses
        raise ValueError(f"The tensor {prefix}{min(faulty)} is missing, or has not the shape that the config implies.")
    return module


@contextmanager
def torch_threads(ops: Ops, wanted: bool = True) -> Iterator[None]:
    """Lend torch the threads that the C back end took from it."""
    before = torch.get_num_threads()
    torch.set_num_threads(getattr(ops, "threads", before) if wanted else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
