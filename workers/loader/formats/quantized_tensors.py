"""The layers of GPTQ, AWQ, compressed-tensors, FP8 and MXFP4 checkpoints, read into the one quantised form."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tercet.ops.quantization import HOST, RUN, Encoding, Quantized, QuantizedMatrix
from tercet.workers.loader.formats.schemes import Scheme
from tercet.workers.loader.tensors import AnyMatrix, Matrices, StoredTensors, Tensors

# A layer that has one of these tensors is quantised.
MARKS = {"qweight", "qzeros", "scales", "weight_packed", "weight_scale", "weight_scale_inv"}
GPTQ_PARTS = {"qweight", "qzeros", "scales", "g_idx"}
ROW_PARTS = {"weight", "weight_packed", "weight_shape", "weight_scale", "weight_scale_inv"}
ROW_PARTS |= {"weight_zero_point", "weight_g_idx"}
# These say how to round activations or keys and values, which are kept more exact than that.
UNUSED_PARTS = {"input_scale", "input_zero_point", "output_scale", "output_zero_point", "activation_scale"}
BIASES = {"bias", "e_score_correction_bias"}  # these stand beside a quantised weight as they are
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int32, torch.int64)

ReadCodes = Callable[[int, int, torch.device], Tensor]  # the rows from one up to another, as [rows, inputs] uint8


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

    def matrix(self, name: str, rows: int, columns: int, transposed: bool = False) -> AnyMatrix:
        if name not in self._layers:
            return super().matrix(name, rows, columns, transposed)
        matrix = self._layer(name)
        if matrix.shape != (rows, columns):
            implied = [rows, columns]
            raise ValueError(f"The layer {name} has the shape {[*matrix.shape]}, but the config implies {implied}.")
        return matrix

    def stacked(self, name: str, count: int, rows: int, columns: int, transposed: bool = False) -> Matrices:
        """MXFP4 has two codes in a byte, the first in its low half, and an exponent for each run."""
        if f"{name}_blocks" not in self.names:
            return self._stored.stacked(name, count, rows, columns, transposed)
        blocks = self.read(f"{name}_blocks", count, rows, columns // RUN, RUN // 2)
        exponents = self.read(f"{name}_scales", count, rows, columns // RUN)
        if columns % RUN or not blocks.dtype == exponents.dtype == torch.uint8:
            raise ValueError(f"The tensors {name}_blocks and {name}_scales are not MXFP4.")

        def read(index: int, first: int, end: int, device: torch.device) -> Quantized:
            codes = _nibbles(blocks[index, first:end].flatten(1).to(device))
            scales = (exponents[index, first:end].to(device).float() - 128).exp2().bfloat16()
            return Quantized(encoding="fp4", codes=codes, scales=scales)

        return lambda index: QuantizedMatrix((rows, columns), partial(read, index))

    def under(self, prefix: str) -> dict[str, AnyMatrix]:
        layers = {f"{name}.weight": self._layer(name) for name in self._layers if name.startswith(prefix)}
        plain = self._stored.under(prefix, self._plain)
        return plain | {name.removeprefix(prefix): matrix for name, matrix in layers.items()}

    def _layer(self, name: str) -> QuantizedMatrix:
        layer = StoredLayer(name, {part: self._stored.raw(f"{name}.{part}") for part in self._layers[name]})
        return (_read_rows if self._scheme.packing == "rows" else _read_gptq_or_awq)(layer, self._scheme)


class StoredLayer:
    def __init__(self, name: str, parts: dict[str, Tensor]) -> None:
        self.name, self.parts = name, parts

    def take(self, part: str, types: Collection[torch.dtype], *shape: int | None) -> Tensor:
        """Without a `shape`, any will do. A side that is None may have any length."""
        if (tensor := self.parts.get(part)) is None:
            raise ValueError(f"The checkpoint lacks the tensor {self.name}.{part}.")
        fits = tensor.ndim == len(shape) and all(b in (a, None) for a, b in zip(tensor.shape, shape, strict=True))
        if tensor.dtype not in types or not tensor.numel() or (shape and not fits):
            raise self.fault(part)
        return tensor

    def fault(self, part: str) -> ValueError:
        tensor = self.parts[part]
        return ValueError(
            f"The tensor {self.name}.{part}, {tensor.dtype} of the shape {[*tensor.shape]}, "
            "does not agree with the quantization_config and the rest of its layer."
        )

    def block(self, part: str, grid: torch.Size, shape: tuple[int, int], scheme: Scheme) -> tuple[int, int]:
        """The one among the config's blocks that cuts a matrix of `shape` into the `grid` of scales in `part`."""
        rows, columns = shape
        blocks = {(min(height, rows), min(width, columns)) for height, width in scheme.blocks}
        fitting = [block for block in blocks if (_ceil(rows, block[0]), _ceil(columns, block[1])) == grid]
        if len(fitting) != 1:
            raise self.fault(part)
        return fitting[0]

    def order(self, part: str, inputs: int, group: int) -> Tensor | None:
        """`QuantizedMatrix.order`, where `part` gives the group of each input."""
        if part not in self.parts:
            return None
        groups, count = self.take(part, INDICES, inputs).long(), _ceil(inputs, group)
        if torch.equal(groups, torch.arange(inputs) // group):
            return None
        if groups.min() < 0 or groups.max() >= count or (sizes := groups.bincount(minlength=count)).max() > group:
            raise self.fault(part)
        order = torch.full((count, group), -1, dtype=torch.int32)
        order[torch.arange(group) < sizes[:, None]] = groups.argsort(stable=True).int()
        return order.view(-1)


def _read_gptq_or_awq(layer: StoredLayer, scheme: Scheme) -> QuantizedMatrix:
    """GPTQ fills each word of qweight with neighbouring inputs, and AWQ with neighbouring outputs."""
    scales = layer.take("scales", FLOATS, None, None)
    groups, rows = scales.shape
    zero_words = layer.take("qzeros", [torch.int32], groups, None)
    bits = _bits(layer, "qzeros", rows, scheme)
    if scheme.packing == "awq":
        words = layer.take("qweight", [torch.int32], None, zero_words.shape[1])
        inputs, zeros = len(words), _awq_rows(zero_words, 0, rows, HOST)

        def codes(first: int, end: int, device: torch.device) -> Tensor:
            return _awq_rows(words, first, end, device)
    else:
        words = layer.take("qweight", [torch.int32], None, rows)
        if scheme.packing == "gptq":  # to whole words, so that a carry undoes the writer's borrow from a zero of 0
            zero_words = zero_words + (0x11111111 if bits == 4 else 0x01010101)
        inputs, zeros = len(words) * 32 // bits, _unpack(zero_words, bits)[:, :rows].T

        def codes(first: int, end: int, device: torch.device) -> Tensor:
            return _unpack(words[:, first:end].to(device).T, bits)

    block = layer.block("scales", scales.T.shape, (rows, inputs), scheme)
    order = layer.order("g_idx", inputs, block[1])
    return _matrix("int4" if bits == 4 else "int8", (rows, inputs), codes, block, scales.T, zeros, order)


def _read_rows(layer: StoredLayer, scheme: Scheme) -> QuantizedMatrix:
    """compressed-tensors and FP8. Packed codes are unsigned already; the others are stored signed."""
    encoding: Encoding
    if "weight_packed" in layer.parts:
        rows, inputs = layer.take("weight_shape", INDICES, 2).tolist()
        words = layer.take("weight_packed", [torch.int32], rows, None)
        bits = _bits(layer, "weight_packed", inputs, scheme)
        encoding = "int4" if bits == 4 else "int8"

        def codes(first: int, end: int, device: torch.device) -> Tensor:
            return _unpack(words[first:end].to(device), bits)[:, :inputs]
    else:
        weight = layer.take("weight", [torch.int8, torch.float8_e4m3fn], None, None)
        (rows, inputs), bits = weight.shape, 8
        encoding = "int8" if weight.dtype == torch.int8 else "fp8"

        def codes(first: int, end: int, device: torch.device) -> Tensor:
            stored = weight[first:end].view(torch.uint8).to(device)
            return stored if encoding == "fp8" else stored ^ 128

    part = "weight_scale_inv" if "weight_scale_inv" in layer.parts else "weight_scale"  # both multiply
    scales = layer.take(part, [*FLOATS, torch.float8_e8m0fnu])
    scales = scales if scales.dtype in FLOATS else scales.bfloat16()  # which has the same exponents
    scales = scales if scales.ndim > 1 else scales.view(-1, 1)
    block = layer.block(part, scales.shape, (rows, inputs), scheme)

    zeros = None
    if encoding != "fp8" and (scheme.needs_zeros or "weight_zero_point" in layer.parts):
        zeros = layer.take("weight_zero_point", [torch.int8, torch.int32])
        if zeros.dtype == torch.int32:
            zeros = layer.take("weight_zero_point", [torch.int32], _ceil(rows * bits, 32), scales.shape[1])
            zeros = _unpack(zeros.T, bits)[:, :rows].T
        else:
            zeros = (zeros.int() + (1 << bits - 1)).view(len(zeros) if zeros.ndim else 1, -1)
        if zeros.shape != scales.shape or zeros.min() < 0 or int(zeros.max()) >= 1 << bits:
            raise layer.fault("weight_zero_point")
    order = layer.order("weight_g_idx", inputs, block[1])
    return _matrix(encoding, (rows, inputs), codes, block, scales, zeros, order)


def _matrix(
    encoding: Encoding,
    shape: tuple[int, int],
    codes: ReadCodes,
    block: tuple[int, int],
    scales: Tensor,
    zeros: Tensor | None,
    order: Tensor | None,
) -> QuantizedMatrix:
    """`scales` and `zeros` have one value for each block."""
    middle = {"int4": 8, "int8": 128}.get(encoding, 0)
    if zeros is not None and bool((zeros == middle).all()):  # symmetric, which the kernels run faster
        zeros = None
    padding = scales.shape[1] * _ceil(block[1], RUN) * RUN - shape[1]
    sources = None if order is None else order.clamp(min=0).long()

    def read(first: int, end: int, device: torch.device) -> Quantized:
        def for_each_row(factor: Tensor) -> Tensor:
            if block[0] == 1:
                return factor[first:end].to(device).contiguous()
            return factor.to(device)[torch.arange(first, end, device=device) // block[0]].contiguous()

        rows = codes(first, end, device)
        if sources is not None:
            rows = rows.gather(1, sources.to(device).expand(len(rows), -1))
        elif padding:
            rows = F.pad(rows, (0, padding))
        return Quantized(
            encoding=encoding,
            codes=rows.contiguous(),
            scales=for_each_row(scales),
            zero=middle if zeros is None else 0,
            zeros=None if zeros is None else for_each_row(zeros).to(torch.uint8),
        )

    return QuantizedMatrix(shape, read, order)


def _bits(layer: StoredLayer, part: str, count: int, scheme: Scheme) -> int:
    """The config's width at which `count` values fill a row of `part`."""
    fitting = [bits for bits in scheme.bits if _ceil(count * bits, 32) == layer.parts[part].shape[1]]
    if len(fitting) != 1:
        raise layer.fault(part)
    return fitting[0]


def _unpack(words: Tensor, bits: int) -> Tensor:
    """[rows, words] int32 -> the uint8 values in each row's words, from the lowest bits."""
    packed = words.new_empty(words.shape).copy_(words).view(torch.uint8)
    return packed if bits == 8 else _nibbles(packed)


def _nibbles(packed: Tensor) -> Tensor:
    """[rows, bytes] -> [rows, 2 * bytes]: the low half of each byte, and then its high half."""
    pairs = packed.to(torch.int16, memory_format=torch.contiguous_format)
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def _awq_rows(words: Tensor, first: int, end: int, device: torch.device) -> Tensor:
    """[inputs, outputs / 8] int32 -> the [end - first, inputs] codes of those outputs."""
    own = words[:, first // 8 : _ceil(end, 8)].to(device)
    # [words, byte of a half, half of the word, inputs]. A half holds the even or the odd outputs.
    packed = _unpack(own.T, 8).unflatten(1, (-1, 2, 2)).permute(0, 3, 2, 1).contiguous()
    rows = torch.stack([packed & 15, packed >> 4], 2)  # [words, byte, nibble, half, inputs]
    return rows.flatten(0, 3)[first % 8 :][: end - first]


def _ceil(count: int, size: int) -> int:
    return -(-count // size)
