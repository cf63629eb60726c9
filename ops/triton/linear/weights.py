"""How a quantised matrix lies on the device.

A kernel takes STEP columns at a time, in four parts. Codes of under 8 bits are in 16-bit words, and nibble j of a
step's word i is the code of column i of part j. Unpacking a part is then the same shift and mask for every word, so
words go from shared memory straight into the tensor cores' layout. Codes of 8 bits stay in plain rows,
and are taken in two parts, so that a load has 64 neighbouring bytes in either case.
Codes of 2 and 3 bits have pairs of bits in place of nibbles. A codebook's indices are expanded into nibbles as they are
read, and its signs lie as the fifth bits of 5-bit codes do.

Factors are packed into 32-bit words, since Triton fetches nothing narrower ahead of its use. The words of PANEL
neighbouring rows lie together, step after step, so that a program reads long runs of memory.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tercet.ops.interface import GroupedWeight, Weight
from tercet.ops.quantization import Encoding, Quantized, QuantizedMatrix
from tercet.ops.triton.linear.assembly import BYTE_CODES, HIGH_BITS, LOW_BITS, PARTS, code_bits
from tercet.ops.triton.tiles import QUANTIZED_DEPTH, cdiv

STEP, PANEL = QUANTIZED_DEPTH, 64
PART = STEP // PARTS
# Each table has a record for every row and run of columns, which holds that run's values of these factors in turn.
TABLES = {"groups": ("scales", "mins", "zeros"), "subgroups": ("subscales", "submins")}


@dataclass(frozen=True)
class Factor:
    """Where in its table a kernel finds a factor."""

    kind: str  # a type of torch's, by name
    size: int  # of a value, in bytes
    shared: int  # the columns that have one value
    offset: int  # in a record, in bytes
    record_columns: int
    record_words: int


@dataclass(frozen=True)
class IndexPacking:
    """A row's record of a codebook's indices in one step: their low bytes, and then their high bits."""

    width: int  # the columns that an index stands for
    high_bits: int
    unit: float

    @property
    def record_words(self) -> int:
        return STEP // self.width * (8 + self.high_bits) // 32


@dataclass(frozen=True)
class PanelPacking:
    """All that a kernel is compiled for. It does not depend on the matrix's shape, but through the size of a group."""

    encoding: Encoding
    zero: int
    part: int  # the columns that a kernel unpacks and multiplies at a time
    step_bytes: int  # that a kernel loads of each row in each step
    levels: tuple[int, ...] | None = None  # as in `Quantized`
    indices: IndexPacking | None = None
    scales: Factor | None = None
    mins: Factor | None = None
    zeros: Factor | None = None
    subscales: Factor | None = None
    submins: Factor | None = None
    assembly: tuple[str, ...] | None = None  # for each part; without it, unpacking is plain Triton in float32
    takes_bytes: bool = False  # the assembly widens codes of 8 bits itself
    high_in_words: bool = False  # the bytes of `high` are loaded two at a time

    @property
    def low_levels(self) -> int:
        return self._eight_levels(0)

    @property
    def high_levels(self) -> int:
        return self._eight_levels(8)

    def _eight_levels(self, first: int) -> int:
        """In the bytes of one constant, so that looking one up is a shift and not a load."""
        assert self.levels is not None
        return int.from_bytes(bytes(level & 255 for level in self.levels[first : first + 8]), "little", signed=True)


class QuantizedWeight(Weight, frozen=True, kw_only=True):
    """`data` is [panels, steps, PANEL, PART] int16, or half as wide for codes of 2 and 3 bits.

    For codes of 8 bits it is [rows, steps * STEP] uint8, and for a codebook [panels, steps, words, PANEL] int32.
    """

    packing: PanelPacking
    rows: int
    columns: int
    order: Tensor | None  # as in `QuantizedMatrix`, but padding is `in_features`
    high: Tensor | None = None  # [panels, steps, PANEL, PART / 2]: see `_narrow_fields`
    entries: Tensor | None = None  # int32: `Codebook.words`
    groups: Tensor | None = None  # [panels, records, words, PANEL] int32
    subgroups: Tensor | None = None  # likewise
    row_scales: Tensor | None = None  # [rows] float32, for a row that is one group: it multiplies the finished sum
    fp8_scales: Tensor | None = None  # [groups, rows], for the product with FP8 activations

    @property
    def nbytes(self) -> int:
        """Without the few KB of `entries`, since a model's size is estimated from that of some rows."""
        extras = [self.order, self.high, self.groups, self.subgroups, self.row_scales, self.fp8_scales]
        return super().nbytes + sum(tensor.nbytes for tensor in extras if tensor is not None)

    def in_column_order(self, x: Tensor) -> Tensor:
        if self.order is None:
            return x
        if self.columns > self.in_features:
            x = F.pad(x, (0, 1))
        return x.index_select(-1, self.order)


class StackedWeight(GroupedWeight, frozen=True, kw_only=True):
    stacked: Weight  # the groups' matrices, one below another, whose `data` and `bias` these are
    arrivals: Tensor | None = None  # [panels of one matrix] int32, 0 between launches: see `_add_up_choices`

    @property
    def nbytes(self) -> int:
        return self.stacked.nbytes


def pack_quantized(matrix: QuantizedMatrix, bias: Tensor | None, gated: bool, device: torch.device) -> QuantizedWeight:
    """With the portable unpacking. The host only launches a few operations for each chunk."""
    rows, inputs = matrix.shape
    tensors: dict[str, Any] = {}
    for first, chunk in matrix.chunks(device):
        packing, columns = _describe(chunk), chunk.codes.shape[1]
        for name, piece in _pack_chunk(chunk, packing).items():
            unit = PANEL if piece.ndim == 4 else 1
            if name not in tensors:
                tensors[name] = piece.new_empty((cdiv(rows, unit), *piece.shape[1:]))
            tensors[name][first // unit :][: len(piece)] = piece
    if "fp8_scales" in tensors:
        tensors["fp8_scales"] = tensors["fp8_scales"].T.contiguous()
    if chunk.codebook is not None:
        tensors["entries"] = torch.frombuffer(bytearray(chunk.codebook.words), dtype=torch.int32).to(device)
    order = None
    if matrix.order is not None:
        order = matrix.order.where(matrix.order >= 0, inputs).to(device, torch.int32)
    return QuantizedWeight(
        bias=bias, in_features=inputs, out_features=rows // 2 if gated else rows, gated=gated,
        packing=packing, rows=rows, columns=columns, order=order, **tensors,
    )  # fmt: skip


def _describe(sample: Quantized) -> PanelPacking:
    columns, present = sample.codes.shape[1], sample.factors
    if sample.group == columns and sample.mins is None:
        del present["scales"]  # they are the `row_scales`
    factors: dict[str, Any] = {}
    step_bytes = STEP * code_bits(sample.encoding) // 8
    if (book := sample.codebook) is not None:
        indices = factors["indices"] = IndexPacking(book.width, book.high_bits, book.unit)
        entries = STEP // book.width  # which are fetched ahead too, and so take shared memory
        step_bytes = 4 * (indices.record_words + entries) + STEP // 8 * book.signed
    for table in TABLES.values():
        shared = {name: columns // present[name].shape[1] for name in table if name in present}
        widest = max(shared.values(), default=STEP)
        record_columns = STEP if STEP % widest == 0 else widest
        lengths = {name: record_columns // shared[name] * present[name].itemsize for name in shared}
        words, offset = cdiv(sum(lengths.values()), 4), 0
        records_in_step = 1 if record_columns % STEP == 0 else PARTS  # at most
        step_bytes += 4 * words * records_in_step
        for name, length in lengths.items():
            kind = str(present[name].dtype).removeprefix("torch.")
            if name == "subscales" and sample.encoding == "nvfp4":
                kind = "float8_e4m3fn"
            factors[name] = Factor(kind, present[name].itemsize, shared[name], offset, record_columns, words)
            offset += length
    part = 2 * PART if sample.encoding in BYTE_CODES else PART
    return PanelPacking(sample.encoding, sample.zero, part, step_bytes, sample.levels, **factors)


def _pack_chunk(chunk: Quantized, packing: PanelPacking) -> dict[str, Tensor]:
    """Its share of each tensor of a `QuantizedWeight`."""
    steps = cdiv(chunk.codes.shape[1], STEP)
    codes = _padded(chunk.codes, steps * STEP).contiguous()
    pieces = {}
    if chunk.encoding in BYTE_CODES:
        pieces["data"] = codes
    elif chunk.codebook is not None:
        indices = chunk.factors["indices"].reshape(len(codes), steps, -1)
        pieces["data"] = _in_panels(_index_records(indices, chunk.codebook.high_bits)).transpose(2, 3)
        if chunk.codebook.signed:
            pieces["high"] = _in_panels(_narrow_fields(codes.view(-1, steps, PARTS, PART), 1))
    else:
        pieces = _split_codes(codes.view(-1, steps, PARTS, PART), chunk.encoding)
    for table, names in TABLES.items():
        placed = [(chunk.factors[name], factor) for name in names if (factor := getattr(packing, name))]
        if placed:
            pieces[table] = _in_panels(_records(placed, steps)).transpose(2, 3)
    if packing.scales is None:
        pieces["row_scales"] = chunk.scales[:, 0].float()
    if chunk.fp8_inputs:
        pieces["fp8_scales"] = chunk.scales
    return pieces


def _split_codes(parts: Tensor, encoding: Encoding) -> dict[str, Tensor]:
    """[rows, steps, PARTS, PART] codes of under 8 bits -> `data`, and `high` if they have such bits."""
    pieces, low_bits = {}, LOW_BITS.get(encoding, 4)
    if encoding in HIGH_BITS:
        pieces["high"] = _in_panels(_narrow_fields(parts >> low_bits, HIGH_BITS[encoding]))
        parts = parts & (1 << low_bits) - 1
    if low_bits == 2:
        pieces["data"] = _in_panels(_narrow_fields(parts, low_bits))
    else:
        pairs = parts[:, :, 0::2] | parts[:, :, 1::2] << 4  # [rows, steps, a word's two bytes, PART]
        pieces["data"] = _in_panels(pairs.transpose(2, 3).flatten(2).view(torch.int16))
    return pieces


def _index_records(indices: Tensor, high_bits: int) -> Tensor:
    """[rows, steps, indices] -> [rows, steps, words] int32. See `IndexPacking`."""
    fields = [indices.to(torch.uint8)]
    if high_bits:
        high = (indices >> 8).to(torch.uint8).unflatten(2, (-1, 8 // high_bits))
        fields.append(high[..., 0].clone())
        for place in range(1, 8 // high_bits):
            fields[1] |= high[..., place] << high_bits * place
    return torch.cat(fields, 2).view(torch.int32)


def _narrow_fields(parts: Tensor, bits: int) -> Tensor:
    """[rows, steps, PARTS, PART] of 1 or 2 bits -> [rows, steps, PART / 2] uint8 or int16.

    Each half of an element serves one of two neighbouring columns, and has its bits for each part in turn.
    """
    high = parts[:, :, 0].clone()
    for part in range(1, PARTS):
        high |= parts[:, :, part] << bits * part
    if bits == 1:
        return high[..., 0::2] | high[..., 1::2] << 4
    return high.view(torch.int16)


def _records(factors: list[tuple[Tensor, Factor]], steps: int) -> Tensor:
    """[rows, records, words] int32."""
    fields = []
    for values, factor in factors:
        records = cdiv(steps * STEP, factor.record_columns)
        length = factor.record_columns // factor.shared * factor.size
        as_bytes = values.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        fields.append(_padded(as_bytes, records * length).view(len(values), records, length))
    return _padded(torch.cat(fields, 2), 4 * factor.record_words).view(torch.int32)


def _padded(values: Tensor, length: int) -> Tensor:
    if values.shape[-1] == length:
        return values
    return F.pad(values, (0, length - values.shape[-1]))


def _in_panels(values: Tensor) -> Tensor:
    """[rows, steps, any] -> [panels, steps, PANEL, any]."""
    if len(values) % PANEL:
        values = F.pad(values, (0, 0, 0, 0, 0, -len(values) % PANEL))
    return values.reshape(-1, PANEL, *values.shape[1:]).transpose(1, 2)


def kernel_arguments(weight: Weight) -> dict[str, Any]:
    """What a kernel takes of a weight, quantised or not."""
    if not isinstance(weight, QuantizedWeight):
        return {"matrix": (weight.data,), "row_scales": None, "width": weight.data.shape[1], "PACKING": None}
    matrix = (weight.data, weight.high, weight.entries, weight.groups, weight.subgroups)
    return {"matrix": matrix, "row_scales": weight.row_scales, "width": weight.columns, "PACKING": weight.packing}


def height(weight: Weight) -> int:
    if isinstance(weight, QuantizedWeight):
        return weight.rows
    return len(weight.data)
