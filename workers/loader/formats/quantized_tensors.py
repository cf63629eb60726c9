"""Which of a quantised checkpoint's tensors belong together, as a layer or as a stack of experts."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from tercet.ops.quantization import RUN, QuantizedMatrix
from tercet.workers.loader.formats.quantized_layers import SECOND_SCALES, StoredLayer, read_gptq_or_awq, read_rows
from tercet.workers.loader.formats.schemes import Scheme
from tercet.workers.loader.tensors import AnyMatrix, Matrices, StoredTensors, Tensors

# A layer that has one of these tensors is quantised.
MARKS = {"qweight", "qzeros", "scales", "weight_packed", "weight_scale", "weight_scale_inv"}
GPTQ_PARTS = {"qweight", "qzeros", "scales", "g_idx"}
ROW_PARTS = {"weight", "weight_packed", "weight_shape", "weight_scale", "weight_scale_inv"}
ROW_PARTS |= {"weight_zero_point", "weight_g_idx", *SECOND_SCALES}
# What follows the name of a stack of experts, for each part of an expert's layer.
STACK_PARTS = {
    "": "weight",
    "_scale_inv": "weight_scale_inv",
    "_scale": "weight_scale",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
}
STACK_UNUSED = ("_activation_scale", "_input_scale")
# These are no part of a weight. Activations that are rounded get scales of their own, and kv_scales.py reads the KV's.
UNUSED_PARTS = {"input_scale", "input_zero_point", "output_scale", "output_zero_point", "activation_scale"}
UNUSED_PARTS |= {"input_global_scale", "q_scale", "k_scale", "v_scale", "k_bias", "v_bias"}
BIASES = {"bias", "e_score_correction_bias"}  # these stand beside a quantised weight as they are


class QuantizedTensors(Tensors):
    """Stored tensors, in which the parts of each quantised layer stand as one weight."""

    def __init__(self, stored: StoredTensors, scheme: Scheme) -> None:
        self._stored, self._scheme = stored, scheme
        parts = defaultdict(set)
        for name in stored.names:
            layer, _, part = name.rpartition(".")
            parts[layer].add(part)
        self._layers = {layer: found - BIASES for layer, found in parts.items() if found & MARKS}
        known = UNUSED_PARTS | (ROW_PARTS if scheme.packing == "rows" else GPTQ_PARTS)
        for layer, found in self._layers.items():
            if unknown := found - known or (found if found == {"scales"} else None):  # AWQ may scale an activation
                raise ValueError(f"The tensor {layer}.{min(unknown)} is not supported in a {scheme.method} checkpoint.")
        hidden = {f"{layer}.{part}" for layer, found in self._layers.items() for part in found}
        self._plain = [name for name in stored.names if name not in hidden]
        self.names = {*self._plain, *(f"{layer}.weight" for layer in self._layers)}

    def read(self, name: str, *shape: int) -> Tensor:
        if name.removesuffix(".weight") in self._layers:
            raise ValueError(f"The tensor {name} is quantised, but only linear layers and embeddings may be.")
        return self._stored.read(name, *shape)

    def find(self, name: str) -> Tensor | None:
        return self._stored.find(name)

    def matrix(self, name: str, rows: int, columns: int, transposed: bool = False) -> AnyMatrix:
        if name not in self._layers:
            return super().matrix(name, rows, columns, transposed)
        matrix = self._layer(name)
        if matrix.shape != (rows, columns):
            implied = [rows, columns]
            raise ValueError(f"The layer {name} has the shape {[*matrix.shape]}, but the config implies {implied}.")
        return matrix

    def stacked(self, name: str, count: int, rows: int, columns: int, transposed: bool = False) -> Matrices:
        if f"{name}_blocks" in self.names:
            return self._mxfp4_stack(name, count, rows, columns)
        if not self._is_quantized_stack(name):
            return self._stored.stacked(name, count, rows, columns, transposed)
        shape = self._stored.raw(name).shape
        if len(shape) == 3 and shape[1] != rows:  # as for floats, the shape tells
            transposed = True
        experts = self._scaled_stack(name, transposed)
        if shape[0] != count or experts(0).shape != (rows, columns):
            implied = [count, rows, columns]
            raise ValueError(f"The tensor {name} has the shape {[*shape]}, but the config implies {implied}.")
        return experts

    def _is_quantized_stack(self, name: str) -> bool:
        has_scales = any(name + suffix in self.names for suffix in STACK_PARTS if suffix)
        return has_scales and name in self.names and self._stored.raw(name).itemsize == 1

    def _scaled_stack(self, name: str, transposed: bool) -> Callable[[int], QuantizedMatrix]:
        """Experts in one tensor, with their scales in others. Each expert is read as a layer of its own would be."""
        stacks = {part: self._stored.raw(name + end) for end, part in STACK_PARTS.items() if name + end in self.names}
        whole = StoredLayer(name, stacks)
        weight = whole.take("weight", [stacks["weight"].dtype], None, None, None)
        count, rows = len(weight), weight.shape[2 if transposed else 1]
        for part, stack in stacks.items():
            if stack.numel() == 1:
                stack = stack.view(1, 1, 1).expand(count, 1, 1)
            elif len(stack) != count:
                raise whole.fault(part)
            elif stack[0].numel() == max(stack.shape[1:], default=1) == rows:  # for each row, whichever way it lies
                stack = stack.reshape(count, rows, 1)
            elif transposed and stack.ndim == 3:
                stack = stack.mT
            stacks[part] = stack

        def expert(index: int) -> QuantizedMatrix:
            return read_rows(StoredLayer(name, {part: stack[index] for part, stack in stacks.items()}), self._scheme)

        return expert

    def _mxfp4_stack(self, name: str, count: int, rows: int, columns: int) -> Matrices:
        """gpt-oss's experts."""
        blocks = self.read(f"{name}_blocks", count, rows, columns // RUN, RUN // 2)
        exponents = self.read(f"{name}_scales", count, rows, columns // RUN)
        if columns % RUN or not blocks.dtype == exponents.dtype == torch.uint8:
            raise ValueError(f"The tensors {name}_blocks and {name}_scales are not MXFP4.")

        def expert(index: int) -> QuantizedMatrix:
            parts = {"weight": blocks[index].flatten(1), "weight_scale": exponents[index]}
            return read_rows(StoredLayer(name, parts), self._scheme)

        return expert

    def under(self, prefix: str) -> dict[str, AnyMatrix]:
        layers = {f"{name}.weight": self._layer(name) for name in self._layers if name.startswith(prefix)}
        names = set(self._plain)
        for name in self._plain:
            if name.startswith(prefix) and name.endswith(".gate_up_proj") and self._is_quantized_stack(name):
                experts = name.removesuffix(".gate_up_proj")
                layers |= self._unstacked(experts)
                for stack in ("gate_up_proj", "down_proj"):
                    names -= {f"{experts}.{stack}{suffix}" for suffix in (*STACK_PARTS, *STACK_UNUSED)}
        plain = self._stored.under(prefix, names)
        return plain | {name.removeprefix(prefix): matrix for name, matrix in layers.items()}

    def _unstacked(self, experts: str) -> dict[str, QuantizedMatrix]:
        """Each expert's own layers, under the names that a checkpoint without stacks gives them."""
        into_name, down_name = f"{experts}.gate_up_proj", f"{experts}.down_proj"
        into, down = self._scaled_stack(into_name, False), self._scaled_stack(down_name, False)
        count, into_rows, _ = self._stored.raw(into_name).shape
        per_byte = 2 if self._stored.raw(down_name).dtype == torch.uint8 else 1
        if into_rows != 2 * per_byte * self._stored.raw(down_name).shape[2]:
            into, down = self._scaled_stack(into_name, True), self._scaled_stack(down_name, True)
        layers = {}
        for index in range(count):
            both = into(index)
            layers[f"{experts}.{index}.gate_proj.weight"] = both.rows(slice(len(both) // 2))
            layers[f"{experts}.{index}.up_proj.weight"] = both.rows(slice(len(both) // 2, None))
            layers[f"{experts}.{index}.down_proj.weight"] = down(index)
        return layers

    def _layer(self, name: str) -> QuantizedMatrix:
        layer = StoredLayer(name, {part: self._stored.raw(f"{name}.{part}") for part in self._layers[name]})
        return (read_rows if self._scheme.packing == "rows" else read_gptq_or_awq)(layer, self._scheme)
