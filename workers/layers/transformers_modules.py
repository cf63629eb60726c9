"""Modules of transformers, with their linear layers and experts moved onto `ops`."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tercet.ops import Ops
from tercet.ops.quantization import QuantizedMatrix
from tercet.workers import progress
from tercet.workers.layers.builder import ACTIVATIONS, Builder
from tercet.workers.layers.experts import StoredExperts
from tercet.workers.layers.matrix import Matrix, narrowed
from tercet.workers.loader.tensors import AnyMatrix, BlankTensors, RandomTensors, unwrapped

EXPERT_PARTS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
ROUTER = re.compile(r"\.(gate|router)(\.|$)")
MTP_MODULE = re.compile(r"(model\.)?mtp\w*")
NUMBERED_LAYER = re.compile(r"(.*?\blayers)\.\d+")
FIRST_EXPERT = re.compile(r"(.*\.experts)\.0\.(\w+)\.weight")


class PackedLinear(nn.Module):
    def __init__(self, build: Builder, weight: AnyMatrix, bias: Tensor | None, roundable: bool) -> None:
        super().__init__()
        self.ops = build.ops
        weight = narrowed(weight, build.checkpoint.dtype) if isinstance(weight, Tensor) else weight
        self.packed = build.pack(Matrix(weight, bias), roundable=roundable)
        self.weight = torch.empty(0, dtype=build.ops.dtype, device=build.ops.device)  # some models ask for its type

    def forward(self, x: Tensor) -> Tensor:
        progress.tick()
        y = self.ops.scaled_linear(x.reshape(-1, x.shape[-1]).contiguous(), self.packed)
        return self.ops.apply_scales(y).view(*x.shape[:-1], -1)


class PackedExperts(nn.Module):
    """The model's own router still chooses."""

    def __init__(self, build: Builder, plain: Any, stored: StoredExperts | None) -> None:
        super().__init__()
        into, down = plain.gate_up_proj.data, plain.down_proj.data
        stored = stored or StoredExperts(
            lambda index: Matrix(narrowed(into[index], build.checkpoint.dtype)).chunks(2),
            lambda index: Matrix(narrowed(down[index], build.checkpoint.dtype)),
        )
        self.ops, self.activation = build.ops, ACTIVATIONS[plain.config.hidden_act]
        self.into = build.pack_groups(len(into), stored.into, roundable=True)
        self.down = build.pack_groups(len(into), lambda index: [stored.down(index)], roundable=True)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        ops = self.ops
        routes = ops.given_routes(top_k_index.int().contiguous(), top_k_weights.float().contiguous(), self.into.groups)
        return ops.mix_experts(hidden_states.contiguous(), self.into, self.down, routes, self.activation)


def has_plain_experts(model: Any) -> bool:
    """Whether it has experts, and all are gated feed-forward layers without a bias."""
    from transformers.integrations.moe import _default_apply_gate

    def is_plain(module: Any) -> bool:
        oddities = ("has_bias", "is_transposed", "has_post_expert_norm")
        is_usual = module.has_gate and module.is_concatenated and not any(getattr(module, n, False) for n in oddities)
        gate, activation = type(module)._apply_gate, getattr(module.config, "hidden_act", None)
        return is_usual and gate is _default_apply_gate and activation in ACTIVATIONS

    experts = _experts(model).values()
    return bool(experts) and all(map(is_plain, experts))


def _experts(model: Any) -> dict[str, Any]:
    """The modules that have transformers' interface for experts."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "is_concatenated")}


def _without_mtp(tensors: dict[str, AnyMatrix], skeleton: Any) -> dict[str, AnyMatrix]:
    """Layers that predict further tokens are stored under a name of their own, or after the last layer."""
    modules = {name for name, _ in skeleton.named_modules()}

    def is_unused(name: str) -> bool:
        if own := MTP_MODULE.match(name):
            return own[0] not in modules
        numbered = NUMBERED_LAYER.match(name)
        return bool(numbered and numbered[1] in modules and numbered[0] not in modules)

    return {name: tensor for name, tensor in tensors.items() if not is_unused(name)}


def _take_experts(tensors: dict[str, AnyMatrix], dtype: torch.dtype) -> dict[int, StoredExperts]:
    """Replaces each layer's experts with empty stacks, which transformers need not copy. The key is their address."""
    found = {}
    for name, first in [match.groups() for match in map(FIRST_EXPERT.fullmatch, tensors) if match]:
        parts = next((parts for parts in EXPERT_PARTS if parts[0] == first), ())
        experts: list[list[Matrix]] = []
        while parts and all(f"{name}.{len(experts)}.{part}.weight" in tensors for part in parts):
            experts.append([Matrix(tensors.pop(f"{name}.{len(experts)}.{part}.weight")) for part in parts])
        if not experts:
            continue
        inner, hidden = experts[0][0].weight.shape
        if any([part.weight.shape for part in own] != [(inner, hidden)] * 2 + [(hidden, inner)] for own in experts):
            raise ValueError(f"The tensors of {name} differ in shape from one expert to another.")
        tensors[f"{name}.gate_up_proj"] = into = _stand_in(dtype, len(experts), 2 * inner, hidden)
        tensors[f"{name}.down_proj"] = _stand_in(dtype, len(experts), hidden, inner)
        gates, downs = [own[:2] for own in experts], [own[2] for own in experts]
        found[into.data_ptr()] = StoredExperts(gates.__getitem__, downs.__getitem__)
    return found


def _stand_in(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


def load_module(build: Builder, skeleton: Any, prefix: str = "") -> Any:
    """A model like `skeleton`, which is on the meta device, with the tensors under `prefix`."""
    import transformers

    has_weights = not isinstance(build.tensors, BlankTensors | RandomTensors)
    tensors = _without_mtp(build.tensors.under(prefix), skeleton) if has_weights else {}
    packs_experts = has_plain_experts(skeleton)
    experts = _take_experts(tensors, build.ops.dtype) if packs_experts and not build.dry_run else {}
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
    stand_ins = {name: _stand_in(build.ops.dtype, *matrix.shape) for name, matrix in quantized.items()}
    unplaced = {stand_in.data_ptr(): name for name, stand_in in stand_ins.items()}
    if has_weights:
        module = _from_tensors(skeleton, tensors | stand_ins, prefix, build.ops.dtype)
    else:
        torch.manual_seed(build.config.seed or 0)
        with build.ops.device:
            module = type(skeleton)._from_config(skeleton.config, dtype=build.ops.dtype)
    output_layer = None if prefix else module.get_output_embeddings()
    for name in [name for name, child in module.named_modules() if type(child) is nn.Linear]:
        linear = module.get_submodule(name)
        weight = quantized.get(unplaced.pop(linear.weight.data_ptr(), ""), linear.weight.data)
        is_part_of_decoder = not prefix and linear is not output_layer and not ROUTER.search(name)
        bias = None if linear.bias is None else linear.bias.data
        module.set_submodule(name, PackedLinear(build, weight, bias, roundable=is_part_of_decoder))
    if packs_experts:
        for name, plain in _experts(module).items():
            stored = experts.pop(plain.gate_up_proj.data_ptr(), None)
            module.set_submodule(name, PackedExperts(build, plain, stored))
    if experts:
        raise ValueError("transformers rearranges this model's experts as it loads them, which is not supported.")
    if unplaced:
        raise ValueError(
            f"The tensor {prefix}{min(unplaced.values())} is quantised, but on transformers' code only plain linear "
            "layers may be. Load the original model."
        )
    build.bytes += sum(parameter.nbytes for parameter in module.parameters())
    if build.ops.device.type == "cpu":  # or they would stay views of a mapped file, and change when that does
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = tensor.data.clone()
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
