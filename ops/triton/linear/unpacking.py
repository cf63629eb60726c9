# mypy: allow-untyped-decorators
"""How a kernel reads a part of a quantised matrix, which `weights.py` laid out.

Between a load and the product there is only elementwise work on what was loaded, with constants. Triton then does that
work in the tensor cores' layout. Anything else, such as a shift by the step's number, sends each weight through shared
memory again, which `make compile-kernels` reports. Only the look-ups in a codebook are allowed that.
"""

import triton
import triton.language as tl

from tercet.ops import codebooks
from tercet.ops.triton.linear import assembly, weights

STEP, PANEL = tl.constexpr(weights.STEP), tl.constexpr(weights.PANEL)
CONSTRAINTS, CONSTRAINTS_FOR_BYTES = tl.constexpr(assembly.CONSTRAINTS), tl.constexpr(assembly.CONSTRAINTS_FOR_BYTES)
SIGN_AND_E4M3 = tl.constexpr(-(1 << 31) | 127 << 20)
SIGN_BIT = tl.constexpr(codebooks.SIGN_BIT)


@triton.jit
def load_part(
    matrix: tl.tuple, row_scales: tl.tensor, rows: tl.tensor, step: tl.tensor, steps: tl.tensor,
    INDEX: tl.constexpr, PACKING: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[count, PACKING.part] weights of `rows`, which is [count, 1] int64. A product leaves out the `row_scales` here.

    A step's calls load the same words, and the compiler keeps one load. For float32, no assembly is used.
    """
    PART: tl.constexpr = PACKING.part
    data, high, entries, groups, subgroups = matrix
    places = tl.arange(0, PART)[None, :]
    slots = rows // PANEL * steps * PANEL + rows % PANEL  # of each row's first step
    tops = tl.full(rows.shape, 0, tl.int16)
    if PACKING.high_in_words:
        pairs = _load_narrow_fields(high.to(tl.pointer_type(tl.int16)), slots, step, PART // 2)
        tops = tl.interleave(pairs, pairs >> 4)
    elif high is not None:
        tops = _load_narrow_fields(high, slots, step, PART)
    ENCODING: tl.constexpr = PACKING.encoding
    IS_PORTABLE: tl.constexpr = PACKING.assembly is None or DTYPE.is_fp32()
    if entries is not None and IS_PORTABLE:
        codes = _expand(data, entries, tops, rows, step, steps, INDEX, PACKING)
    elif entries is not None:  # the assembly looks up all the nibbles of a word at once
        codes = _expand(data, entries, tops, rows, step, steps, 0, PACKING)
        for other in tl.static_range(1, STEP // PART):
            codes |= _expand(data, entries, tops, rows, step, steps, other, PACKING)
    elif ENCODING == "int2" or ENCODING == "int3":
        codes = _load_narrow_fields(data, slots, step, PART)
    elif data.dtype.element_ty == tl.uint8:
        codes = tl.load(data + (rows * steps * STEP + places) + step * STEP + INDEX * PART).to(tl.int8, bitcast=True)
    else:
        codes = tl.load(data + (slots * PART + places) + step * (PANEL * PART), eviction_policy="evict_first")

    zeros = _factor(groups, rows, step, steps, INDEX, PACKING, "zeros", PACKING.zero)
    scales = _factor(groups, rows, step, steps, INDEX, PACKING, "scales", 1)
    if row_scales is not None:
        scales = tl.load(row_scales + rows)
    scales *= _factor(subgroups, rows, step, steps, INDEX, PACKING, "subscales", 1)
    if entries is not None:
        scales *= PACKING.indices.unit
    mins = _factor(groups, rows, step, steps, INDEX, PACKING, "mins", 0)
    mins *= _factor(subgroups, rows, step, steps, INDEX, PACKING, "submins", 1)

    if IS_PORTABLE:
        part = _levels(codes.to(tl.int32), tops.to(tl.int32), zeros, INDEX, PACKING) * scales - mins
    else:
        KINDS: tl.constexpr = CONSTRAINTS_FOR_BYTES if PACKING.takes_bytes else CONSTRAINTS
        operands = (codes if PACKING.takes_bytes else codes.to(tl.int16), tops, zeros, scales, mins * -1)
        bits = tl.inline_asm_elementwise(PACKING.assembly[INDEX], KINDS, operands, tl.int16, is_pure=True, pack=2)
        part = bits.to(DTYPE, bitcast=True)
    return part.to(DTYPE)


@triton.jit
def _load_narrow_fields(fields: tl.tensor, slots: tl.tensor, step: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """[count, PART] int16, each with a column's bits for all parts lowest in it."""
    pairs = tl.load(fields + (slots * (PART // 2) + tl.arange(0, PART // 2)[None, :]) + step * (PANEL * PART // 2))
    return tl.interleave(pairs.to(tl.int16), pairs.to(tl.int16) >> pairs.dtype.primitive_bitwidth // 2)


@triton.jit
def _expand(
    data: tl.tensor, entries: tl.tensor, signs: tl.tensor, rows: tl.tensor, step: tl.tensor, steps: tl.tensor,
    INDEX: tl.constexpr, PACKING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A part's indices, as its nibble of the [count, PART] words that codes of 4 bits would have."""
    PART: tl.constexpr = PACKING.part
    INDICES: tl.constexpr = PACKING.indices
    records = data + rows // PANEL * steps * (INDICES.record_words * PANEL) + rows % PANEL
    records += step * (INDICES.record_words * PANEL)
    places = tl.arange(0, PART)[None, :]
    shifts = places % 4 * 8 + places % 8 // 4 * 4  # see `Codebook.words`
    words = tl.full([rows.shape[0], PART], 0, tl.int32)
    for run in tl.static_range(PART // 8):
        word = _load_entry(records, entries, (INDEX * PART + run * 8) // INDICES.width, INDICES)
        if INDICES.width == 4:
            word |= _load_entry(records, entries, (INDEX * PART + run * 8) // 4 + 1, INDICES) << 4
        words = tl.where(places // 8 == run, word, words)
    return (words >> shifts & 15 | (signs.to(tl.int32) >> INDEX & 1) << SIGN_BIT) << 4 * INDEX


@triton.jit
def _load_entry(records: tl.tensor, entries: tl.tensor, PLACE: tl.constexpr, INDICES: tl.constexpr) -> tl.tensor:
    """[count, 1]: the word of a step's index at PLACE."""
    index = tl.load(records + PLACE // 4 * PANEL) >> PLACE % 4 * 8 & 255
    if INDICES.high_bits:
        BIT: tl.constexpr = STEP // INDICES.width * 8 + PLACE * INDICES.high_bits
        index |= (tl.load(records + BIT // 32 * PANEL) >> BIT % 32 & (1 << INDICES.high_bits) - 1) << 8
    return tl.load(entries + index)


@triton.jit
def _levels(
    codes: tl.tensor, tops: tl.tensor, zeros: tl.tensor, INDEX: tl.constexpr, PACKING: tl.constexpr
) -> tl.tensor:
    """Less the `zeros`, which only integers have."""
    ENCODING: tl.constexpr = PACKING.encoding
    if ENCODING == "int8" or ENCODING == "fp8":
        codes &= 255
    elif ENCODING == "int2" or ENCODING == "int3":
        codes = codes >> 2 * INDEX & 3
    else:
        codes = codes >> 4 * INDEX & 15
    if ENCODING == "int3":
        codes |= (tops >> INDEX & 1) << 2
    elif ENCODING == "int5":
        codes |= (tops >> INDEX & 1) << 4
    elif ENCODING == "int6":
        codes |= (tops >> 2 * INDEX & 3) << 4

    if ENCODING == "fp8":
        levels = _from_e4m3(codes)
    elif PACKING.levels is not None:
        levels = _look_up(codes, PACKING.low_levels, PACKING.high_levels)
    else:
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (zeros + 2.0**23)  # faster than a conversion
    return levels


@triton.jit
def _look_up(codes: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    eight = tl.where(codes < 8, tl.full([1, 1], LOW, tl.int64), tl.full([1, 1], HIGH, tl.int64))
    return (eight >> (codes & 7) * 8).to(tl.int8).to(tl.float32)


@triton.jit
def _from_e4m3(bits: tl.tensor) -> tl.tensor:
    """The lowest byte, by way of a float32 whose exponent's bias is 120 more: sm_80 has no FP8 type."""
    return (bits << 24 >> 4 & SIGN_AND_E4M3).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _factor(
    table: tl.tensor, rows: tl.tensor, step: tl.tensor, steps: tl.tensor,
    INDEX: tl.constexpr, PACKING: tl.constexpr, NAME: tl.constexpr, OTHERWISE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A part's values, as float32: [count, 1], or [count, PART] if its halves differ."""
    PART: tl.constexpr = PACKING.part
    FACTOR: tl.constexpr = getattr(PACKING, NAME)
    if FACTOR is None:
        values = tl.full(rows.shape, OTHERWISE, tl.float32)
    else:
        values = load_factor(table, rows, step, steps, INDEX * PART, FACTOR)
        if FACTOR.shared % PACKING.part != 0:
            second = load_factor(table, rows, step, steps, INDEX * PART + PART // 2, FACTOR)
            half: tl.constexpr = [rows.shape[0], PART // 2]
            values = _side_by_side(tl.broadcast_to(values, half), tl.broadcast_to(second, half))
    return values


@triton.jit
def load_factor(
    table: tl.tensor, rows: tl.tensor, step: tl.tensor, steps: tl.tensor, column: tl.tensor, FACTOR: tl.constexpr
) -> tl.tensor:
    """As float32, for a `column` within the `step`."""
    SPAN: tl.constexpr = FACTOR.record_columns
    if SPAN % STEP.value == 0:  # the step's parts load from one address, and so only once
        STEPS_IN_RECORD: tl.constexpr = SPAN // STEP.value
        record = step.to(tl.uint32) // STEPS_IN_RECORD
    else:
        record = (step * STEP + column).to(tl.uint32) // SPAN
    byte = FACTOR.offset + (column // FACTOR.shared * FACTOR.size if SPAN == STEP else 0)
    records = (steps * STEP + (SPAN - 1)) // SPAN
    table += rows // PANEL * records * (FACTOR.record_words * PANEL) + rows % PANEL
    bits = tl.load(table + record.to(tl.int32) * (FACTOR.record_words * PANEL) + byte // 4 * PANEL) >> byte % 4 * 8
    if FACTOR.kind == "float32":
        value = bits.to(tl.float32, bitcast=True)
    elif FACTOR.kind == "bfloat16":
        value = (bits << 16).to(tl.float32, bitcast=True)
    elif FACTOR.kind == "float16":
        value = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif FACTOR.kind == "float8_e4m3fn":
        value = _from_e4m3(bits)
    elif FACTOR.kind == "int8":
        value = bits.to(tl.int8).to(tl.float32)
    else:
        tl.static_assert(FACTOR.kind == "uint8")
        value = (bits & 255).to(tl.float32)
    return value


@triton.jit
def _side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """It moves nothing, since in the tensor cores' layout a thread has the same columns of both halves of a part."""
    return tl.reshape(tl.permute(tl.join(left, right), [0, 2, 1]), [left.shape[0], 2 * left.shape[1]])
