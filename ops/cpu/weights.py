"""A matrix as the C kernels hold it."""

import math
from array import array
from typing import NamedTuple, Self, get_args

import torch
from msgspec.structs import replace
from torch import Tensor

from tercet.ops.interface import GroupedWeight, Weight
from tercet.ops.quantization import RUN, Encoding, Quantized, QuantizedMatrix

FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # as in kernels.h
SHORT_GROUP = 256


class PanelCodebook(NamedTuple):
    """A `Codebook`, as csrc/matrices.h reads it."""

    words: bytes
    width: int
    high_bits: int
    signed: bool
    unit: float
    has_short_spans: bool  # the matrix has a subscale for every 16 columns

    @classmethod
    def of(cls, sample: Quantized) -> Self | None:
        book = sample.codebook
        if book is None:
            return None
        is_short = sample.subscales is not None and sample.subscales.shape[1] * RUN > sample.codes.shape[1]
        return cls(book.words, book.width, book.high_bits, book.signed, book.unit, is_short)


class PanelFormat(NamedTuple):
    """All that decides a matrix's layout. csrc/matrices.h reads it."""

    inputs: int
    outputs: int  # half of the rows, if gated
    gated: bool
    float_type: int  # of the weights, or of their scales: its place in FLOATS
    encoding: int = 0  # 0 for floats, and then those of `Encoding`
    groups: int = 0
    group: int = 0
    zero: int = 0
    has_zeros: bool = False
    has_mins: bool = False
    has_subscales: bool = False
    has_submins: bool = False
    levels: bytes = b""  # 16 int8, for codes that are looked up
    codebook: PanelCodebook | None = None

    @classmethod
    def of(cls, weight: Tensor | QuantizedMatrix, gated: bool) -> Self:
        rows, inputs = weight.shape
        if gated and rows % 2:
            raise ValueError("A gated weight must have an even number of rows.")
        outputs = rows // 2 if gated else rows
        if isinstance(weight, Tensor):
            return cls(inputs, outputs, gated, FLOATS.index(weight.dtype))
        sample = weight.sample
        return cls(
            inputs,
            outputs,
            gated,
            FLOATS.index(sample.scales.dtype),
            encoding=1 + get_args(Encoding).index(sample.encoding),
            groups=sample.scales.shape[1],
            group=sample.group,
            zero=sample.zero,
            has_zeros=sample.zeros is not None,
            has_mins=sample.mins is not None,
            has_subscales=sample.subscales is not None,
            has_submins=sample.submins is not None,
            levels=array("b", sample.levels or ()).tobytes(),
            codebook=PanelCodebook.of(sample),
        )


class PackedWeight(Weight, frozen=True):
    packing: PanelFormat
    order: Tensor | None  # as in `QuantizedMatrix`


class PackedGroups(GroupedWeight, frozen=True):
    """The matrices' panels lie end to end."""

    packing: PanelFormat
    order: Tensor | None


def in_short_groups(matrix: QuantizedMatrix) -> QuantizedMatrix:
    """Repeats each row's one scale. A group's subscales lie before all its codes, and are best read near them."""
    columns = matrix.sample.codes.shape[1]
    groups = columns // math.gcd(columns, SHORT_GROUP)

    def read(first: int, end: int, device: torch.device) -> Quantized:
        rows = matrix.read(first, end, device)
        return replace(rows, scales=rows.scales.expand(-1, groups))

    return QuantizedMatrix(matrix.shape, read, matrix.order)


def for_kernel(weight: Weight) -> tuple[Tensor, PanelFormat, Tensor | None]:
    if not isinstance(weight, PackedWeight | PackedGroups):
        raise ValueError("The packed weight has the wrong layout: another back end packed it.")
    return weight.data, weight.packing, weight.order
