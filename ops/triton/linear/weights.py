# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# mypy: disable-error-code="assignment, misc"
"""A quantised matrix on the device, and the code with which kernels dequantise a tile of it as they read."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import GroupedWeight, Weight
from tercet.ops.quantization import LEVELS, Encoding, QuantizedMatrix
from tercet.ops.triton.tiles import cdiv

STEP = 64  # the columns of a tile, which the kernels spell as a number
HIGH_BITS = {"int5": 1, "int6": 2}  # of each code, above its nibble
FLOAT_ARGUMENTS: dict[str, Any] = dict.fromkeys(["high", "scales", "zeros", "offsets", "subscales", "submins"])
FLOAT_ARGUMENTS |= {"ENCODING": "float", "ZERO": 0, "STRIDE": 0, "GROUP": 0, "SUBGROUP": 0}


class QuantizedWeight(Weight, frozen=True, kw_only=True):
    """`data` is [rows, padded columns] uint8 for codes of 8 bits, and `pack_nibbles` of any others."""

    encoding: Encoding
    rows: int
    columns: int
    zero: int
    high: Tensor | None  # [rows, words] int32: the codes' high bits in order, from the lowest bit
    # Those of `Quantized`, with "offsets" for minus the mins. Each is [groups, rows], so a tile's lie together.
    factors: dict[str, Tensor]
    order: Tensor | None  # as in `QuantizedMatrix`, but padding is `in_features`

    @property
    def nbytes(self) -> int:
        extras = [self.high, self.order, *self.factors.values()]
        return super().nbytes + sum(tensor.nbytes for tensor in extras if tensor is not None)

    def in_column_order(self, x: Tensor) -> Tensor:
        if self.order is None:
            return x
        return (F.pad(x, (0, 1)) if self.columns > self.in_features else x).index_select(-1, self.order)


class StackedWeight(GroupedWeight, frozen=True, kw_only=True):
    stacked: Weight  # the groups' matrices, one below another, whose `data` and `bias` these are

    @property
    def nbytes(self) -> int:
        return self.stacked.nbytes


def pack_quantized(matrix: QuantizedMatrix, bias: Tensor | None, gated: bool, device: torch.device) -> QuantizedWeight:
    (rows, inputs), sample = matrix.shape, matrix.read(0, 1)
    encoding, columns = sample.encoding, sample.codes.shape[1]
    steps, high_bits = cdiv(columns, STEP), HIGH_BITS.get(encoding, 0)
    if encoding in ("int8", "fp8"):
        data = torch.empty(rows, steps * STEP, dtype=torch.uint8, device=device)
    else:
        data = torch.empty(cdiv(rows, 8), steps, 32, 2, dtype=torch.int32, device=device)
    high = torch.empty(rows, steps * 2 * high_bits, dtype=torch.int32, device=device) if high_bits else None
    factors = {name: f.new_empty((f.shape[1], rows), device=device) for name, f in sample.factors.items()}
    for first, chunk in matrix.chunks():
        end, codes = first + len(chunk.codes), F.pad(chunk.codes.to(device), (0, -columns % STEP))
        if data.dtype == torch.uint8:
            data[first:end] = codes
        else:
            data[first // 8 : cdiv(end, 8)] = pack_nibbles(codes & 15)
        if high is not None:
            high[first:end] = _words(codes >> 4, high_bits)
        for name, factor in chunk.factors.items():
            factors[name][:, first:end] = factor.to(device).T
    if "mins" in factors:
        factors["offsets"] = factors.pop("mins").neg_()
    order = None if matrix.order is None else matrix.order.where(matrix.order >= 0, inputs).to(device, torch.int32)
    return QuantizedWeight(
        data, bias, inputs, rows // 2 if gated else rows, gated,
        encoding=encoding, rows=rows, columns=columns, zero=sample.zero, high=high, factors=factors, order=order,
    )  # fmt: skip


def pack_nibbles(codes: Tensor) -> Tensor:
    """[rows, columns] -> [rows / 8, columns / 64, 32, 2] int32, as torch's int4 product reads with 4 inner tiles.

    Each of a tile's 8 rows has 4 lanes, and each lane a word for either half of the 64 columns. Nibble 4 * odd + pair
    of that word is the half's column 8 * pair + 2 * lane + odd.
    """
    tiles = F.pad(codes, (0, 0, 0, -len(codes) % 8)).view(-1, 8, codes.shape[1] // STEP, 2, 4, 4, 2)
    return _words(tiles.permute(0, 2, 1, 5, 3, 6, 4).flatten(1), 4).view(len(tiles), -1, 32, 2)


def _words(values: Tensor, bits: int) -> Tensor:
    """[rows, values] uint8 -> [rows, words] int32, filled from the lowest bit."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device)
    return torch.sum(values.unflatten(1, (-1, len(shifts))) << shifts, 2, dtype=torch.uint8).view(torch.int32)


def kernel_arguments(weight: Weight) -> dict[str, Any]:
    """What `load_tile` takes of a weight, quantised or not."""
    if not isinstance(weight, QuantizedWeight):
        rows, columns = weight.data.shape
        return FLOAT_ARGUMENTS | {"data": weight.data, "height": rows, "width": columns}
    scales, subscales = weight.factors["scales"], weight.factors.get("subscales")
    subgroup = 0 if subscales is None else weight.columns // len(subscales)
    return FLOAT_ARGUMENTS | weight.factors | {
        "data": weight.data, "high": weight.high, "height": weight.rows, "width": weight.columns,
        "ENCODING": weight.encoding, "ZERO": weight.zero, "STRIDE": scales.stride(0) // weight.rows,
        "GROUP": weight.columns // len(scales), "SUBGROUP": subgroup,
    }  # fmt: skip


def _as_integer(levels: tuple[int, ...]) -> Any:
    """Eight levels in the bytes of one constant, so that looking one up is a shift and not a load."""
    return tl.constexpr(int.from_bytes(bytes(level & 255 for level in levels), "little", signed=True))


NL4_LOW, NL4_HIGH = _as_integer(LEVELS["nl4"][:8]), _as_integer(LEVELS["nl4"][8:])
FP4_LOW, FP4_HIGH = _as_integer(LEVELS["fp4"][:8]), _as_integer(LEVELS["fp4"][8:])


@triton.jit
def load_tile(
    data, high, scales, zeros, offsets, subscales, submins, rows, real, start, height, width,
    ENCODING: tl.constexpr, ZERO: tl.constexpr, STRIDE: tl.constexpr, GROUP: tl.constexpr, SUBGROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """The COLUMNS from `start` of `rows`, [count, 1] int64. Quantised ones are 64, and come as float32.

    What is not `real`, or lies past the `width`, is 0.
    """
    if ENCODING == "float":
        columns = start + tl.arange(0, COLUMNS)[None, :]
        tile = tl.load(data + rows * width + columns, real & (columns < width), 0.0)
    elif ENCODING == "int8" or ENCODING == "fp8":
        places, steps = tl.arange(0, 16)[None, :], (width + 63) // 64
        words = tl.load(data.to(tl.pointer_type(tl.int32)) + rows * steps * 16 + start // 4 + places, real, 0)
        tile = _dequantize(
            words, None, scales, zeros, offsets, subscales, submins, rows, real, start, 4 * places, height, width,
            ENCODING, ZERO, STRIDE, GROUP, SUBGROUP,
        )  # fmt: skip
    else:
        places, step, steps = tl.arange(0, 8)[None, :], start // 64, (width + 63) // 64
        words = tl.load(data + ((rows // 8 * steps + step) * 8 + rows % 8) * 8 + places, real, 0)
        lanes, halves, sides = places // 2, places % 2 * 32, ()
        for side in tl.static_range(2):  # of a half: its first 16 columns, and its last
            columns, tops = halves + 16 * side, None
            if high is not None:
                bits = 1 if ENCODING == "int5" else 2
                tops = tl.load(high + (rows * steps + step) * (2 * bits) + columns * bits // 32, real, 0)
                tops >>= (columns + 2 * lanes) * bits % 32
            sides += (_dequantize(
                words >> 8 * side, tops, scales, zeros, offsets, subscales, submins, rows, real, start,
                columns if SUBGROUP % 32 or GROUP % 32 else halves, height, width,
                ENCODING, ZERO, STRIDE, GROUP, SUBGROUP,
            ),)  # fmt: skip
        tile = tl.reshape(tl.join(sides[0], sides[1]), [rows.shape[0], 4, 2, 2, 2, 2])  # lane, half, pair, odd, side
        tile = tl.permute(tile, [0, 2, 5, 3, 1, 4])
    return tl.reshape(tile, [rows.shape[0], COLUMNS])


@triton.jit
def _dequantize(
    words, tops, scales, zeros, offsets, subscales, submins, rows, real, start, columns, height, width,
    ENCODING: tl.constexpr, ZERO: tl.constexpr, STRIDE: tl.constexpr, GROUP: tl.constexpr, SUBGROUP: tl.constexpr,
):  # fmt: skip
    """[count, words] -> [count, words, pair, odd]: four weights from each word, which share their factors.

    All is worked out in the words' shape and joined last, so that the thread that read a word also unpacks it.
    """
    zero = ZERO if zeros is None else _factor(zeros, rows, real, start, columns, height, width, GROUP, 1)
    scale = _factor(scales, rows, real, start, columns, height, width, GROUP, STRIDE)
    if subscales is not None:
        subscale = _factor(subscales, rows, real, start, columns, height, width, SUBGROUP, 1)
        scale = scale * (_levels(subscale.to(tl.int32), 0, "fp8") if ENCODING == "nvfp4" else subscale)
    if offsets is not None:
        offset = _factor(offsets, rows, real, start, columns, height, width, GROUP, STRIDE)
        if submins is not None:
            offset = offset * _factor(submins, rows, real, start, columns, height, width, 32, 1)
    four = ()
    for pair in tl.static_range(2):
        for odd in tl.static_range(2):
            if ENCODING == "int8" or ENCODING == "fp8":
                codes = words >> 16 * pair + 8 * odd & 255
            else:
                codes = words >> 4 * pair + 16 * odd & 15
            if ENCODING == "int5":
                codes |= (tops >> 8 * pair + odd & 1) << 4
            elif ENCODING == "int6":
                codes |= (tops >> 16 * pair + 2 * odd & 3) << 4
            weights = _levels(codes, zero, ENCODING) * scale
            four += (weights if offsets is None else weights + offset,)
    return tl.join(tl.join(four[0], four[2]), tl.join(four[1], four[3]))


@triton.jit
def _levels(codes, zero, ENCODING: tl.constexpr):
    """Less the `zero`, which only integers have."""
    if ENCODING == "fp8":  # as the top of a float16, whose exponent's bias is 8 more: sm_80 has no FP8 type
        halves = ((codes & 127) << 7 | (codes & 128) << 8).to(tl.uint16)
        levels = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif ENCODING == "nl4" or ENCODING == "fp4" or ENCODING == "nvfp4":
        low = tl.full([1, 1], NL4_LOW if ENCODING == "nl4" else FP4_LOW, tl.int64)
        top = tl.full([1, 1], NL4_HIGH if ENCODING == "nl4" else FP4_HIGH, tl.int64)
        levels = (tl.where(codes < 8, low, top) >> (codes & 7) * 8).to(tl.int8).to(tl.float32)
    else:
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (zero + 2.0**23)  # faster than a conversion
    return levels


@triton.jit
def _factor(factor, rows, real, start, columns, height, width, SHARED: tl.constexpr, STRIDE: tl.constexpr):
    """A value that `SHARED` columns have in common, as float32: [count, 1] if that is all of a tile's."""
    firsts = start + (tl.full([1, 1], 0, tl.int32) if SHARED % 64 == 0 else columns)
    places = ((firsts // SHARED).to(tl.int64) * height + rows) * STRIDE
    return tl.load(factor + places, real & (firsts < width), 0).to(tl.float32)
