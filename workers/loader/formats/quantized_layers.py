"""One layer of a GPTQ, AWQ, compressed-tensors, ModelOpt, FP8 or MXFP4 checkpoint, read into the one quantised form."""

from collections.abc import Callable, Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from tercet.ops.quantization import HOST, RUN, Encoding, Quantized, QuantizedMatrix
from tercet.workers.loader.formats.schemes import NVFP4_GROUP, Block, Scheme
from tercet.workers.loader.tensors import Tensors

SECOND_SCALES = {"weight_scale_2", "weight_global_scale"}  # NVFP4's, for a whole layer
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)  # scales that are powers of two
INDICES = (torch.int32, torch.int64)

ReadCodes = Callable[[int, int, torch.device], Tensor]  # the rows from one up to another, as [rows, inputs] uint8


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

    def block(self, part: str, grid: torch.Size, shape: tuple[int, int], scheme: Scheme) -> Block:
        """The one among the config's blocks that cuts a matrix of `shape` into the `grid` of scales in `part`."""
        rows, columns = shape
        blocks = _within(shape, scheme.blocks)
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


def scaled_fp8(tensors: Tensors, name: str, shape: tuple[int, int], scale: Tensor) -> QuantizedMatrix:
    """A layer of FP8 codes whose one scale is stored elsewhere, as the shards of a table share theirs."""
    weight = tensors.find(f"{name}.weight")
    if weight is None or weight.dtype != torch.float8_e4m3fn or list(weight.shape) != [*shape] or scale.numel() != 1:
        raise ValueError(f"The tensor {name}.weight must be FP8 of the shape {[*shape]}, under its table's one scale.")

    def codes(first: int, end: int, device: torch.device) -> Tensor:
        return weight[first:end].view(torch.uint8).to(device)

    return _matrix("fp8", shape, codes, shape, scale.view(1, 1), None, None)


def read_gptq_or_awq(layer: StoredLayer, scheme: Scheme) -> QuantizedMatrix:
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


def read_rows(layer: StoredLayer, scheme: Scheme) -> QuantizedMatrix:
    """compressed-tensors, ModelOpt and FP8. Packed codes are unsigned already; the others are stored signed."""
    encoding: Encoding
    codes_part = "weight_packed" if "weight_packed" in layer.parts else "weight"
    if codes_part in layer.parts and layer.parts[codes_part].dtype == torch.uint8:
        return _read_fp4(layer, codes_part, scheme)
    if unused := layer.parts.keys() & SECOND_SCALES:
        raise layer.fault(min(unused))
    if codes_part == "weight_packed":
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
    scales = layer.take(part, [*FLOATS, *EXPONENTS])
    if scales.dtype in EXPONENTS:
        scales = _powers_of_two(scales, 127)
    if scales.ndim == 4:  # ModelOpt's blocks, as [rows, 1, columns, 1]
        scales = scales.squeeze((1, 3))
    if scales.ndim < 2:
        scales = scales.view(-1, 1)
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
    fp8_inputs = encoding == "fp8" and block in _within((rows, inputs), scheme.fp8_inputs)
    return _matrix(encoding, (rows, inputs), codes, block, scales, zeros, order, fp8_inputs)


def _read_fp4(layer: StoredLayer, part: str, scheme: Scheme) -> QuantizedMatrix:
    """NVFP4 and MXFP4, with two codes in a byte. Levels are twice the codes' values, so the scales are halved."""
    pairs = layer.take(part, [torch.uint8], None, None)
    rows, inputs = len(pairs), 2 * pairs.shape[1]
    has_exponents = layer.take("weight_scale", [*EXPONENTS, torch.float8_e4m3fn]).dtype in EXPONENTS
    if has_exponents and not layer.parts.keys() & SECOND_SCALES and (1, RUN) in scheme.blocks and not inputs % RUN:
        exponents = layer.take("weight_scale", EXPONENTS, rows, inputs // RUN)

        def read_mxfp4(first: int, end: int, device: torch.device) -> Quantized:
            scales = _powers_of_two(exponents[first:end].to(device), 128)
            return Quantized(encoding="fp4", codes=_nibbles(pairs[first:end].to(device)), scales=scales)

        return QuantizedMatrix((rows, inputs), read_mxfp4)

    if not scheme.has_nvfp4 or inputs % NVFP4_GROUP:
        raise layer.fault(part)
    subscales = layer.take("weight_scale", [torch.float8_e4m3fn], rows, inputs // NVFP4_GROUP).view(torch.int8)
    scale_part = "weight_global_scale" if part == "weight_packed" else "weight_scale_2"
    scale = layer.take(scale_part, FLOATS).float().view(-1, 1)
    if scale_part == "weight_global_scale":  # compressed-tensors divides by it, and ModelOpt multiplies
        scale = 1 / scale
    if len(scale) not in (1, rows) or not scale.isfinite().all():
        raise layer.fault(scale_part)
    scales, padding = (scale / 2).expand(rows, 1), -inputs % RUN

    def read_nvfp4(first: int, end: int, device: torch.device) -> Quantized:
        return Quantized(
            encoding="nvfp4",
            codes=F.pad(_nibbles(pairs[first:end].to(device)), (0, padding)),
            scales=scales[first:end].to(device).contiguous(),
            subscales=F.pad(subscales[first:end].to(device), (0, padding // NVFP4_GROUP)).contiguous(),
        )

    return QuantizedMatrix((rows, inputs), read_nvfp4)


def _powers_of_two(exponents: Tensor, bias: int) -> Tensor:
    """In bfloat16, which has the range of any of them."""
    return (exponents.view(torch.uint8).float() - bias).exp2().bfloat16()


def _within(shape: tuple[int, int], blocks: set[Block]) -> set[Block]:
    """The blocks, cut down to a matrix that is smaller than they are."""
    return {(min(height, shape[0]), min(width, shape[1])) for height, width in blocks}


def _matrix(
    encoding: Encoding,
    shape: tuple[int, int],
    codes: ReadCodes,
    block: Block,
    scales: Tensor,
    zeros: Tensor | None,
    order: Tensor | None,
    fp8_inputs: bool = False,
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
            fp8_inputs=fp8_inputs,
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
