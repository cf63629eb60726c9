"""The one form that every quantised format is read into, the same for every back end.

    weight = scale * subscale * (level - zero) - min * submin

A weight's level is what its code stands for. The other five are shared by neighbouring inputs of one row.
Codes are stored one by one, or a few at a time as an index into a codebook (see `codebooks.py`).
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Literal

import torch
import torch.nn.functional as F
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from tercet.ops.codebooks import Codebook

# The level of an integer's code is the code, from 0 up. fp8 is E4M3. Other levels are in LEVELS or the codebook.
# nvfp4 has one scale for a whole row, and its subscales are the bits of E4M3 numbers.
Encoding = Literal["int2", "int3", "int4", "int5", "int6", "int8", "nl4", "odd4", "fp4", "fp8", "nvfp4", "codebook"]
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice E2M1's values, so halve its scales
LEVELS: dict[Encoding, tuple[int, ...]] = {
    "nl4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),  # GGUF's IQ4_NL
    "odd4": (1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15),  # GGUF's IQ3_S
    "fp4": FP4_LEVELS,
    "nvfp4": FP4_LEVELS,
}
FP8_MAX = 448.0  # E4M3's largest value
RUN = 32  # the fewest inputs that share a scale; every group is a multiple of it
INT8_GROUP = 64  # inputs that share a scale under quantization="int8"
CHUNK_WEIGHTS = 1 << 20  # read at once on the host, so that a chunk's copies stay in the cache
DEVICE_CHUNK_WEIGHTS = 1 << 26  # the same on a card, where each copy and each launch has a fixed cost
FACTORS = ("scales", "zeros", "mins", "subscales", "submins", "indices")  # what neighbouring weights share
HOST = torch.device("cpu")


class Quantized(Struct, frozen=True, kw_only=True):
    """Some rows of a quantised matrix, with one code in each byte. The columns are a whole number of groups."""

    encoding: Encoding
    codes: Tensor  # [rows, columns] uint8; beside a codebook only the signs, as 0 or 1, and all 0 if it has none
    scales: Tensor  # [rows, groups] float16, bfloat16 or float32: as stored, since decoding speed is bytes read
    zero: int = 0  # of every group, unless there are `zeros`
    zeros: Tensor | None = None  # [rows, groups] uint8
    mins: Tensor | None = None  # [rows, groups], of the scales' type
    # [rows, columns / 32] int8. For int2, int3, int6, nvfp4 and a codebook, each may have 16 columns instead.
    subscales: Tensor | None = None
    submins: Tensor | None = None  # likewise
    indices: Tensor | None = None  # [rows, columns / codebook.width] int32
    codebook: Codebook | None = None  # whose groups are 256 columns
    fp8_inputs: bool = False  # the makers of these FP8 weights meant their inputs to be rounded to FP8 too

    @property
    def group(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    @property
    def levels(self) -> tuple[int, ...] | None:
        """Of the 16 codes, if they are looked up."""
        if self.codebook is not None:
            return self.codebook.levels
        return LEVELS.get(self.encoding)

    @property
    def factors(self) -> dict[str, Tensor]:
        return {name: factor for name in FACTORS if (factor := getattr(self, name)) is not None}

    @property
    def format(self) -> tuple[object, ...]:
        """Equal for rows that can stand in one matrix."""
        factors = [(name, factor.dtype, factor.shape[1]) for name, factor in self.factors.items()]
        return self.encoding, self.zero, self.fp8_inputs, self.codebook, *factors

    def apply(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """With the same change to the codes and to each factor."""
        return replace(self, codes=change(self.codes), **{name: change(f) for name, f in self.factors.items()})

    def dequantize(self) -> Tensor:
        """[rows, columns] float32."""
        codes, factors, unit = self.codes, self.factors, 1.0
        if self.codebook is not None:
            codes, unit = self.codebook.expand(factors.pop("indices"), codes), self.codebook.unit
        if self.encoding == "fp8":
            levels = codes.view(torch.float8_e4m3fn).float()
        elif self.levels is not None:
            table = torch.tensor(self.levels, dtype=torch.float32, device=codes.device) * unit
            levels = table[codes.int()]
        else:
            levels = codes.float()
        columns = levels.shape[1]
        if self.encoding == "nvfp4":
            factors["subscales"] = factors["subscales"].view(torch.float8_e4m3fn)
        each = {name: f.float().repeat_interleave(columns // f.shape[1], 1) for name, f in factors.items()}
        scales = each["scales"] * each.get("subscales", 1.0)
        return scales * (levels - each.get("zeros", self.zero)) - each.get("mins", 0.0) * each.get("submins", 1.0)


class QuantizedMatrix(Struct, frozen=True, dict=True):
    """A quantised [out, in] matrix that is read a few rows at a time. It is cut and joined without being read."""

    shape: tuple[int, int]
    # The rows from one up to another, on a device. It moves their stored bytes there first, and unpacks them there.
    source: Callable[[int, int, torch.device], Quantized]
    # [columns] int32: the input that each column of codes multiplies, or -1 for padding. Without it the columns are
    # the inputs in order, and then padding. Padding has finite weights.
    order: Tensor | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, first: int, end: int, device: torch.device = HOST) -> Quantized:
        return self.source(first, end, device)

    @cached_property
    def sample(self) -> Quantized:
        """The first row, which shows the format of all."""
        return self.read(0, 1)

    def chunk_bounds(self, device: torch.device = HOST) -> list[tuple[int, int]]:
        """Each chunk's first row, which is a multiple of 64, and its end."""
        weights = CHUNK_WEIGHTS if device == HOST else DEVICE_CHUNK_WEIGHTS
        # Chunks are equally long, so that one seldom ends inside a stored tensor, whose piece the host must gather.
        count = max(math.ceil(len(self) * self.shape[1] / weights), 1)
        step = max(math.ceil(len(self) / count / 64), 1) * 64
        return [(first, min(first + step, len(self))) for first in range(0, len(self), step)]

    def chunks(self, device: torch.device = HOST) -> Iterator[tuple[int, Quantized]]:
        """All the rows, as each chunk's first row and the chunk."""
        for first, end in self.chunk_bounds(device):
            yield first, self.read(first, end, device)

    def dequantize(self) -> Tensor:
        """[out, in] float32."""
        weights = torch.cat([chunk.dequantize() for _, chunk in self.chunks()])
        if self.order is None:
            return weights[:, : self.shape[1]]
        return weights[:, self.order.argsort()[-self.shape[1] :]]

    def rows(self, part: slice) -> "QuantizedMatrix":
        start, stop, _ = part.indices(len(self))
        if stop - start == len(self):
            return self

        def read(first: int, end: int, device: torch.device) -> Quantized:
            return self.read(start + first, start + end, device)

        return QuantizedMatrix((stop - start, self.shape[1]), read, self.order)

    def take(self, index: Tensor) -> "QuantizedMatrix":
        """The rows at `index`. Reading is cheap while neighbours in it lie near each other."""

        def read(first: int, end: int, device: torch.device) -> Quantized:
            low, high = map(int, index[first:end].aminmax())
            wanted = (index[first:end] - low).to(device)
            return self.read(low, high + 1, device).apply(lambda tensor: tensor[wanted])

        return QuantizedMatrix((len(index), self.shape[1]), read, self.order)

    def columns(self, part: slice) -> "QuantizedMatrix":
        """A range of the inputs. Groups that it cuts are kept whole, with padding in place of the rest."""
        start, stop, _ = part.indices(self.shape[1])
        if stop - start == self.shape[1]:
            return self
        sample = self.sample
        columns = sample.codes.shape[1]
        group = sample.group
        if sample.encoding == "nvfp4":  # its scale holds for any part of the row
            group = RUN
        inputs = torch.arange(columns, dtype=torch.int32) if self.order is None else self.order
        inputs = torch.where((start <= inputs) & (inputs < stop), inputs - start, -1).view(-1, group)
        groups = (inputs >= 0).any(1).nonzero().view(-1)
        inputs = inputs[groups]
        places = groups[:, None] * group + torch.arange(group)  # [kept groups, group], among the columns
        if sample.factors.keys() <= {"scales", "zeros", "mins"}:  # a group's columns are alike, so it can shrink
            width = -(-int((inputs >= 0).sum(1).max()) // RUN) * RUN
            kept_first = (inputs < 0).int().argsort(dim=1, stable=True)[:, :width]
            inputs, places = inputs.gather(1, kept_first), places.gather(1, kept_first)

        def read(first: int, end: int, device: torch.device) -> Quantized:
            whole, kept = self.read(first, end, device), groups.to(device)
            factors = {
                name: factor.unflatten(1, (columns // group, -1)).index_select(1, kept).flatten(1)
                for name, factor in whole.factors.items()
                if factor.shape[1] > 1
            }
            return replace(whole, codes=whole.codes.index_select(1, places.view(-1).to(device)), **factors)

        order = inputs.view(-1)
        in_order = torch.equal(order[: stop - start], torch.arange(stop - start, dtype=torch.int32))
        return QuantizedMatrix((len(self), stop - start), read, None if in_order else order)

    def scaled(self, factor: float) -> "QuantizedMatrix":
        def read(first: int, end: int, device: torch.device) -> Quantized:
            rows = self.read(first, end, device)
            mins = None if rows.mins is None else rows.mins.float() * factor
            return replace(rows, scales=rows.scales.float() * factor, mins=mins)

        return QuantizedMatrix(self.shape, read, self.order)

    def can_join(self, other: "QuantizedMatrix") -> bool:
        orders = [None if matrix.order is None else matrix.order.tolist() for matrix in (self, other)]
        return orders[0] == orders[1] and self.sample.format == other.sample.format


def join_rows(matrices: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """One below another. Each `can_join` the first."""
    starts = [0, *itertools.accumulate(map(len, matrices))]

    def read(first: int, end: int, device: torch.device) -> Quantized:
        spans = [(m, max(first - at, 0), min(end - at, len(m))) for m, at in zip(matrices, starts, strict=False)]
        parts = [matrix.read(low, high, device) for matrix, low, high in spans if low < high]
        if len(parts) == 1:
            return parts[0]
        names = ("codes", *parts[0].factors)
        return replace(parts[0], **{name: torch.cat([getattr(part, name) for part in parts]) for name in names})

    return QuantizedMatrix((starts[-1], matrices[0].shape[1]), read, matrices[0].order)


def quantize_int8(weight: Tensor) -> QuantizedMatrix:
    """What quantization="int8" makes of a float matrix: levels within ±127 of the zero, and float32 scales."""

    def read(first: int, end: int, device: torch.device) -> Quantized:
        steps, scales = _in_steps(weight[first:end].to(device), INT8_GROUP, 127)
        codes = steps.round_().to(torch.int8).view(torch.uint8) ^ 128
        return Quantized(encoding="int8", codes=codes, scales=scales, zero=128)

    return QuantizedMatrix((weight.shape[0], weight.shape[1]), read)


def quantize_fp8(weight: Tensor) -> QuantizedMatrix:
    """What quantization="fp8" makes of a float matrix: a float32 scale for each row, and inputs in FP8 too."""
    rows, inputs = weight.shape

    def read(first: int, end: int, device: torch.device) -> Quantized:
        codes, scales = round_to_fp8(weight[first:end].to(device), inputs + -inputs % RUN)
        return Quantized(encoding="fp8", codes=codes.view(torch.uint8), scales=scales, fp8_inputs=True)

    return QuantizedMatrix((rows, inputs), read)


def round_to_fp8(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """[rows, any] -> the nearest E4M3 numbers, padded with zeros to whole groups, and [rows, groups] scales."""
    steps, scales = _in_steps(x, group, FP8_MAX)
    return steps.to(torch.float8_e4m3fn), scales


def _in_steps(x: Tensor, group: int, largest: float) -> tuple[Tensor, Tensor]:
    """`x` over float32 scales that bring each group's largest magnitude to `largest`, and those scales."""
    groups = F.pad(x.float(), (0, -x.shape[1] % group)).unflatten(1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True) / largest
    return (groups / scales.clamp(min=torch.finfo(torch.float32).tiny)).flatten(1), scales[..., 0]
