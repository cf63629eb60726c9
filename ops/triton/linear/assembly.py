"""The PTX that turns codes into 16-bit weights, two at a time.

A register holds two weights, one in each half, and neither half of a result depends on the other half of an operand.
So the text is right whichever two weights the compiler pairs. No integer is converted, which is slow: a code's bits
are set into a float, and a subtraction or a multiplication makes that float the code's level, exactly.
"""

from typing import NamedTuple

import torch

from tercet.ops.quantization import Encoding

# The codes and their high bits are pairs of 16-bit words, and a code of 8 bits has its sign extended to fill one.
# Each factor is two float32s. An offset is minus a min.
CONSTRAINTS = "=r,r,r,r,r,r,r,r,r"
CONSTRAINTS_FOR_BYTES = "=r,h,r,r,r,r,r,r,r"  # the codes are two bytes, as they were loaded
RESULT, LOADED, HIGH, ZEROS, SCALES, OFFSETS = "$0", "$1", "$2", "$4, $3", "$6, $5", "$8, $7"
CODES = "codes"
AND_OR, AND_XOR = "0xea", "0x6a"  # the truth tables, for `lop3`, of (a & b) | c and (a & b) ^ c
SIGN = 0x8000
LOW_BITS = {"int2": 2, "int3": 2}  # of each code in its word, if that is not a nibble
HIGH_BITS = {"int3": 1, "int5": 1, "int6": 2}  # of each code, above those
BYTE_CODES = ("int8", "fp8")
PARTS = 4  # that share a word


class Float(NamedTuple):
    exponent_bits: int
    mantissa_bits: int

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1


E2M1, E4M3 = Float(2, 1), Float(4, 3)
HALVES = {torch.float16: ("f16x2", Float(5, 10)), torch.bfloat16: ("bf16x2", Float(8, 7))}


def code_bits(encoding: Encoding) -> int:
    if encoding in BYTE_CODES:
        return 8
    return LOW_BITS.get(encoding, 4) + HIGH_BITS.get(encoding, 0)


def assemble(
    encoding: Encoding,
    dtype: torch.dtype,
    zero: int | None,
    *,
    scaled: bool,
    mins: bool,
    takes_bytes: bool = False,
    levels: tuple[int, ...] | None = None,
) -> tuple[str, ...]:
    """For each part of a word: (level - zero) * scale + offset. Without a `zero`, that is an operand too.

    `levels` are those of `Quantized.levels`.
    """
    texts = []
    for part in range(PARTS):
        program = _Program(dtype)
        program.take_codes(takes_bytes)
        program.find_levels(encoding, levels, part, zero)
        if scaled:
            program.scale(mins)
        texts.append(program.text())
    return tuple(texts)


def _twice(half: int) -> str:
    return f"{half * 0x10001:#010x}"


class _Program:
    """Works on the register `t`. What the parts of a word have in common, ptxas computes once."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.type, self.half = HALVES[dtype]
        self.base: int = 1 << self.half.mantissa_bits  # the float whose last bit is worth 1
        self.lines: list[str] = []

    def text(self) -> str:
        lines = [f".reg .b32 {CODES}, t, a, b, c, d, e", *self.lines, f"mov.b32 {RESULT}, t"]
        return "{ " + "; ".join(lines) + "; }"

    def emit(self, operation: str, *operands: str | int) -> None:
        self.lines.append(f"{operation} {', '.join(map(str, operands))}")

    def take_codes(self, as_bytes: bool) -> None:
        if as_bytes:
            self.emit("cvt.u32.u16", CODES, LOADED)
            self.emit("prmt.b32", CODES, CODES, CODES, "0x9180")  # each byte, and above it its sign
        else:
            self.emit("mov.b32", CODES, LOADED)

    def find_levels(self, encoding: Encoding, levels: tuple[int, ...] | None, part: int, zero: int | None) -> None:
        if encoding == "fp8":
            self.widen_e4m3()
        elif encoding in ("fp4", "nvfp4"):
            self.widen_e2m1(part)
        elif levels is not None:
            self.look_up([level + 128 for level in levels], part)
            self.subtract(self.widen_byte("t"), zero=128)
        elif encoding == "int8":
            self.subtract(self.widen_byte(CODES), zero)
        else:
            self.subtract(self.widen_fields(part, LOW_BITS.get(encoding, 4), HIGH_BITS.get(encoding, 0)), zero)

    def widen_fields(self, part: int, low_bits: int, high_bits: int) -> int:
        """Leaves the code plus the number that is returned."""
        self.shift("t", CODES, low_bits * part, to=0)
        self.emit("lop3.b32", "t", "t", _twice((1 << low_bits) - 1), self.bits(self.base), AND_OR)
        if high_bits:
            self.shift("a", HIGH, high_bits * part, to=low_bits)
            self.emit("lop3.b32", "t", "a", _twice((1 << high_bits) - 1 << low_bits), "t", AND_OR)
        return self.base

    def widen_byte(self, source: str) -> int:
        """As `widen_fields`."""
        if self.base > 255:
            self.emit("lop3.b32", "t", source, _twice(255), self.bits(self.base), AND_OR)
            return self.base
        # bfloat16 has room for seven bits. The eighth turns -256 into -128.
        self.emit("lop3.b32", "a", source, _twice(128), self.bits(-256), AND_XOR)
        self.emit("lop3.b32", "t", source, _twice(127), self.bits(128), AND_OR)
        self.fma("t", "t", 1.0, "a")
        return -128

    def widen_e4m3(self) -> None:
        """Its exponent becomes the low bits of ours, so subnormals stay subnormal. Its sign is already in place."""
        target = self.half.mantissa_bits - E4M3.mantissa_bits
        self.shift("t", CODES, 0, to=target)
        self.emit("and.b32", "t", "t", _twice(SIGN | 127 << target))
        self.fma("t", "t", 2.0 ** (self.half.bias - E4M3.bias), -0.0)

    def widen_e2m1(self, part: int) -> None:
        """Likewise, to twice its value. One copy of the nibble gives the sign, and another the rest."""
        target = self.half.mantissa_bits - E2M1.mantissa_bits
        if target + 4 <= 12:  # the copies do not overlap, so one multiplication makes both
            within_byte = 4 * part % 8
            self.shift("t", CODES, 4 * part, to=within_byte)
            self.emit("and.b32", "t", "t", _twice(15 << within_byte))
            self.emit("mul.lo.u32", "t", "t", (1 << 12 | 1 << target) >> within_byte)
            self.emit("and.b32", "t", "t", _twice(SIGN | 7 << target))
        else:
            self.shift("a", CODES, 4 * part, to=12)
            self.emit("and.b32", "a", "a", _twice(SIGN))
            self.shift("t", CODES, 4 * part, to=target)
            self.emit("lop3.b32", "t", "t", _twice(7 << target), "a", AND_OR)
        self.fma("t", "t", 2.0 ** (self.half.bias - E2M1.bias + 1), -0.0)

    def look_up(self, table: list[int], part: int) -> None:
        """`prmt` picks four of eight bytes by four nibbles. So both halves of the table are read, and one is kept."""
        words = [f"{int.from_bytes(bytes(table[at : at + 4]), 'little'):#010x}" for at in range(0, 16, 4)]
        self.emit("and.b32", "a", CODES, _twice(0x7777))
        self.emit("shr.b32", "b", CODES, 1)
        self.emit("lop3.b32", "b", "b", _twice(0x4444), _twice(0x3210), AND_OR)
        for found in ("t", "e"):  # the four bytes of the lower word, and then of the upper
            self.emit("prmt.b32", "c", words[0], words[1], "a")
            self.emit("prmt.b32", "d", words[2], words[3], "a")
            self.emit("prmt.b32", found, "c", "d", "b")
            self.emit("shr.b32", "a", "a", 16)
            self.emit("shr.b32", "b", "b", 16)
        self.emit("prmt.b32", "t", "t", "e", hex(part | 4 + part << 8))

    def subtract(self, excess: int, zero: int | None) -> None:
        if zero is None:
            self.emit(f"cvt.rn.{self.type}.f32", "a", ZEROS)
            self.fma("a", "a", -1.0, float(-excess))
            self.fma("t", "t", 1.0, "a")
        elif excess + zero:
            self.fma("t", "t", 1.0, float(-excess - zero))

    def scale(self, mins: bool) -> None:
        self.emit(f"cvt.rn.{self.type}.f32", "a", SCALES)
        if mins:
            self.emit(f"cvt.rn.{self.type}.f32", "b", OFFSETS)
            self.fma("t", "t", "a", "b")
        else:
            self.fma("t", "t", "a", -0.0)

    def shift(self, target: str, source: str, bit: int, to: int) -> None:
        if to > bit:
            self.emit("shl.b32", target, source, to - bit)
        else:
            self.emit("shr.b32", target, source, bit - to)

    def fma(self, target: str, value: str, times: str | float, plus: str | float) -> None:
        """Before sm_90 this is the only arithmetic on bfloat16. It takes constants only from registers."""
        if isinstance(times, float):
            self.emit("mov.b32", "c", self.bits(times))
            times = "c"
        if isinstance(plus, float):
            self.emit("mov.b32", "d", self.bits(plus))
            plus = "d"
        self.emit(f"fma.rn.{self.type}", target, value, times, plus)

    def bits(self, value: float) -> str:
        return _twice(int(torch.tensor(value, dtype=self.dtype).view(torch.uint16)))
