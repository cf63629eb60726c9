"""The one form that every quantised format is read into, the same for every back end.

    weight = scale * subscale * (level - zero) - min * submin

A weight's level is what its code stands for. The other five are shared by neighbouring inputs of one row.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

# The level of an integer's code is the code, from 0 up. Those of nl4 and fp4 are in LEVELS. fp8 is E4M3.
Encoding = Literal["int4", "int5", "int6", "int8", "nl4", "fp4", "fp8"]
LEVELS: dict[Encoding, tuple[int, ...]] = {
    "nl4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),  # GGUF's IQ4_NL
    "fp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),  # twice E2M1's values, so halve its scales
}
RUN = 32  # the fewest inputs that share a scale; every group is a multiple of it
INT8_GROUP = 64  # inputs that share a scale under quantization="int8"
CHUNK_WEIGHTS = 1 << 20  # read at once, so that a chunk's copies stay in the cache
FACTORS = ("scales", "zeros", "mins", "subscales", "submins")


class Quantized(Struct, frozen=True, kw_only=True):
    """Some rows of a quantised matrix, with one code in each byte. The columns are a whole number of groups."""

    encoding: Encoding
    codes: Tensor  # [rows, columns] uint8
    scales: Tensor  # [rows, groups] float16, bfloat16 or float32: as stored, since decoding speed is bytes read
    zero: int = 0  # of every group, unless there are `zeros`
    zeros: Tensor | None = None  # [rows, groups] uint8
    mins: Tensor | None = None  # [rows, groups], of the scales' type
    subscales: Tensor | None = None  # [rows, columns / 32] int8; [rows, columns / 16] for int6
    submins: Tensor | None = None  # [rows, columns / 32] int8

    @property
    def group(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    @property
    def factors(self) -> dict[str, Tensor]:
        return {name: factor for name in FACTORS if (factor := getattr(self, name)) is not None}

    @property
    def format(self) -> tuple[object, ...]:
        """Equal for rows that can stand in one matrix."""
        return self.encoding, self.zero, *((name, f.dtype, f.shape[1]) for name, f in self.factors.items())

    def dequantize(self) -> Tensor:
        """[rows, columns] float32."""
        if self.encoding == "fp8":
            levels = self.codes.view(torch.float8_e4m3fn).float()
        elif self.encoding in LEVELS:
            levels = torch.tensor(LEVELS[self.encoding], dtype=torch.float32)[self.codes.int()]
        else:
            levels = self.codes.float()
        columns = levels.shape[1]
        each = {name: f.float().repeat_interleave(columns // f.shape[1], 1) for name, f in self.factors.items()}
        scales = each["scales"] * each.get("subscales", 1.0)
        return scales * (levels - each.get("zeros", self.zero)) - each.get("mins", 0.0) * each.get("submins", 1.0)


class QuantizedMatrix(Struct, frozen=True):
    """A quantised [out, in] matrix that is read a few rows at a time. It is cut and joined without being read."""

    shape: tuple[int, int]
    read: Callable[[int, int], Quantized]  # the rows from one up to another
    # [columns] int32: the input that each column of codes multiplies, or -1 for padding. Without it the columns are
    # the inputs in order, and then padding. Padding has finite weights.
    order: Tensor | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def chunks(self) -> Iterator[tuple[int, Quantized]]:
        """All the rows, as each chunk's first row and the chunk."""
        step = max(CHUNK_WEIGHTS // self.shape[1] // 64, 1) * 64
        return ((first, self.read(first, min(first + step, len(self)))) for first in range(0, len(self), step))

    def dequantize(self) -> Tensor:
        """[out, in] float32."""
        weights = torch.cat([chunk.dequantize() for _, chunk in self.chunks()])
        if self.order is None:
            return weights[:, : self.shape[1]]
        return weights[:, self.order.argsort()[-self.shape[1] :]]

    def rows(self, part: slice) -> "QuantizedMatrix":
        start, stop, _ = part.indices(len(self))
        return QuantizedMatrix((stop - start, self.shape[1]), lambda a, b: self.read(start + a, start + b), self.order)

    def take(self, index: Tensor) -> "QuantizedMatrix":
        """The rows at `index`. Reading is cheap while neighbours in it lie near each other."""

        def read(first: int, end: int) -> Quantized:
            low = int(index[first:end].min())
            rows, wanted = self.read(low, int(index[first:end].max()) + 1), index[first:end] - low
            return replace(rows, **{name: getattr(rows, name)[wanted] for name in ("codes", *rows.factors)})

        return QuantizedMatrix((len(index), self.shape[1]), read, self.order)

    def columns(self, part: slice) -> "QuantizedMatrix":
        """A range of the inputs. Groups that it cuts are kept whole, with padding in place of the rest."""
        start, stop, _ = part.indices(self.shape[1])
        if stop - start == self.shape[1]:
            return self
        sample = self.read(0, 1)
        inputs = torch.arange(sample.codes.shape[1], dtype=torch.int32) if self.order is None else self.order
        inputs = torch.where((start <= inputs) & (inputs < stop), inputs - start, -1).view(-1, sample.group)
        groups = (inputs >= 0).any(1).nonzero().view(-1)
        inputs = inputs[groups]
        places = groups[:, None] * sample.group + torch.arange(sample.group)  # [kept groups, group], among the columns
        if sample.subscales is None and sample.submins is None:  # a group's columns are alike, so it can shrink
            width = -(-int((inputs >= 0).sum(1).max()) // RUN) * RUN
            kept_first = (inputs < 0).int().argsort(dim=1, stable=True)[:, :width]
            inputs, places = inputs.gather(1, kept_first), places.gather(1, kept_first)

        def read(first: int, end: int) -> Quantized:
            whole = self.read(first, end)
            by_group = {name: f.unflatten(1, (whole.scales.shape[1], -1)) for name, f in whole.factors.items()}
            factors = {name: f.index_select(1, groups).flatten(1) for name, f in by_group.items()}
            return replace(whole, codes=whole.codes.index_select(1, places.view(-1)), **factors)

        order = inputs.view(-1)
        in_order = torch.equal(order[: stop - start], torch.arange(stop - start, dtype=torch.int32))
        return QuantizedMatrix((len(self), stop - start), read, None if in_order else order)

    def scaled(self, factor: float) -> "QuantizedMatrix":
        def read(first: int, end: int) -> Quantized:
            rows = self.read(first, end)
            mins = None if rows.mins is None else rows.mins.float() * factor
            return replace(rows, scales=rows.scales.float() * factor, mins=mins)

        return replace(self, read=read)

    def can_join(self, other: "QuantizedMatrix") -> bool:
        orders = [None if matrix.order is None else matrix.order.tolist() for matrix in (self, other)]
        return orders[0] == orders[1] and self.read(0, 1).format == other.read(0, 1).format


def join_rows(matrices: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """One below another. Each `can_join` the first."""
    starts = [0, *itertools.accumulate(map(len, matrices))]

    def read(first: int, end: int) -> Quantized:
        spans = [(m, max(first - at, 0), min(end - at, len(m))) for m, at in zip(matrices, starts, strict=False)]
        parts = [matrix.read(low, high) for matrix, low, high in spans if low < high]
        if len(parts) == 1:
            return parts[0]
        names = ("codes", *parts[0].factors)
        return replace(parts[0], **{name: torch.cat([getattr(part, name) for part in parts]) for name in names})

    return QuantizedMatrix((starts[-1], matrices[0].shape[1]), read, matrices[0].order)


def quantize_int8(weight: Tensor) -> QuantizedMatrix:
    """What quantization="int8" makes of a float matrix: levels within ±127 of the zero, and float32 scales."""

    def read(first: int, end: int) -> Quantized:
        groups = F.pad(weight[first:end].float(), (0, -weight.shape[1] % INT8_GROUP)).unflatten(1, (-1, INT8_GROUP))
        scales = groups.abs().amax(-1, keepdim=True) / 127
        steps = (groups / scales.clamp(min=torch.finfo(torch.float32).tiny)).round_().to(torch.int8)
        return Quantized(
            encoding="int8", codes=steps.flatten(1).view(torch.uint8) ^ 128, scales=scales[..., 0], zero=128
        )

    return QuantizedMatrix((weight.shape[0], weight.shape[1]), read)
