"""GGUF's types of block, each read into the one form of `ops.quantization` without loss.

A reader takes [rows, blocks, bytes in a block] uint8, on any device. A block is 32 weights, or 256 in the K types and
IQ4_XS.
"""

from collections.abc import Callable
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tercet.ops.quantization import Encoding, Quantized

WORDS = {1: torch.uint8, 4: torch.int32, 8: torch.int64}  # by their bytes


def _copied(values: Tensor) -> Tensor:
    """Aligned, so that it can be viewed as a wider type."""
    return values.clone(memory_format=torch.contiguous_format)


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Splits the last axis into fields of `bits`: of each `run` bytes, first all the lowest fields, then the next."""
    size = min(run, 8)  # up to eight bytes are shifted at once
    words = _copied(packed).view(WORDS[size]).view(-1, run // size)
    mask = int.from_bytes(bytes([(1 << bits) - 1] * size), "little")
    fields = [(words >> shift).bitwise_and_(mask) for shift in range(0, 8, bits)]
    return torch.cat(fields, dim=1).view(torch.uint8).view(*packed.shape[:-1], -1)


def _halves(blocks: Tensor, offset: int) -> Tensor:
    """[rows, blocks]: the float16 at `offset` in each block."""
    return _copied(blocks.view(torch.float16)[..., offset // 2])


def _signed(values: Tensor) -> Tensor:
    """[rows, blocks, any] uint8 -> [rows, any] int8."""
    return values.contiguous().view(torch.int8).flatten(1)


def _form(encoding: Encoding, codes: Tensor, scales: Tensor, **more: Any) -> Quantized:
    return Quantized(encoding=encoding, codes=codes.flatten(1), scales=scales, **more)


def _five_bits(blocks: Tensor) -> Tensor:
    """The codes in the last 20 bytes of a block: 32 fifth bits, then the nibbles."""
    # Each byte is copied to all eight of a word, of which the nth keeps its nth bit. Adding 127 carries it to the top.
    fifths = blocks[..., -20:-16].long().mul_(0x0101010101010101).bitwise_and_(0x8040201008040201 - (1 << 64))
    fifths = fifths.add_(0x7F7F7F7F7F7F7F7F).bitwise_right_shift_(3).bitwise_and_(0x1010101010101010)
    return _fields(blocks[..., -16:], 4, 16).bitwise_or_(fifths.view(torch.uint8))


def _q8_0(blocks: Tensor) -> Quantized:
    return _form("int8", _copied(blocks[..., 2:]).bitwise_xor_(128), _halves(blocks, 0), zero=128)


def _q4_0(blocks: Tensor) -> Quantized:
    return _form("int4", _fields(blocks[..., 2:], 4, 16), _halves(blocks, 0), zero=8)


def _q4_1(blocks: Tensor) -> Quantized:
    return _form("int4", _fields(blocks[..., 4:], 4, 16), _halves(blocks, 0), mins=-_halves(blocks, 2))


def _q5_0(blocks: Tensor) -> Quantized:
    return _form("int5", _five_bits(blocks), _halves(blocks, 0), zero=16)


def _q5_1(blocks: Tensor) -> Quantized:
    return _form("int5", _five_bits(blocks), _halves(blocks, 0), mins=-_halves(blocks, 2))


def _iq4_nl(blocks: Tensor) -> Quantized:
    return _form("nl4", _fields(blocks[..., 2:], 4, 16), _halves(blocks, 0))


def _mxfp4(blocks: Tensor) -> Quantized:
    scales = (blocks[..., 0].float() - 128).exp2().bfloat16()  # which holds any power of two
    return _form("fp4", _fields(blocks[..., 1:], 4, 16), scales)


def _with_k_factors(encoding: Encoding, codes: Tensor, blocks: Tensor) -> Quantized:
    """Eight subscales and eight submins of six bits share 12 bytes. The last four of each are in two pieces."""
    scales, mins, rest = (blocks[..., start : start + 4].contiguous() for start in (4, 8, 12))
    subscales = _signed(torch.cat([scales & 63, (rest & 15) | (scales >> 6) * 16], dim=-1))
    submins = _signed(torch.cat([mins & 63, (rest >> 4) | (mins >> 6) * 16], dim=-1))
    return _form(encoding, codes, _halves(blocks, 0), mins=_halves(blocks, 2), subscales=subscales, submins=submins)


def _q4_k(blocks: Tensor) -> Quantized:
    return _with_k_factors("int4", _fields(blocks[..., 16:], 4, 32), blocks)


def _q5_k(blocks: Tensor) -> Quantized:
    codes = _fields(blocks[..., 48:], 4, 32).add_(_fields(blocks[..., 16:48], 1, 32), alpha=16)
    return _with_k_factors("int5", codes, blocks)


def _q6_k(blocks: Tensor) -> Quantized:
    codes = _fields(blocks[..., :128], 4, 64).add_(_fields(blocks[..., 128:192], 2, 32), alpha=16)
    return _form("int6", codes, _halves(blocks, 208), zero=32, subscales=_signed(blocks[..., 192:208]))


def _q3_k(blocks: Tensor) -> Quantized:
    """Widened to Q6_K's form, the only one with a subscale for every 16 weights. Its own zero is 4."""
    codes = _fields(blocks[..., 32:96], 2, 32) | _fields(blocks[..., :32], 1, 32) * 4
    subscales = _signed(_fields(blocks[..., 96:104], 4, 8) | _fields(blocks[..., 104:108], 2, 4) * 16) - 32
    return _form("int6", codes + 28, _halves(blocks, 108), zero=32, subscales=subscales)


def _iq4_xs(blocks: Tensor) -> Quantized:
    subscales = _signed(_fields(blocks[..., 4:8], 4, 1) | _fields(blocks[..., 2:4], 2, 1) * 16) - 32
    return _form("nl4", _fields(blocks[..., 8:], 4, 16), _halves(blocks, 0), subscales=subscales)


READERS: dict[Type, Callable[[Tensor], Quantized]] = {
    Type.Q8_0: _q8_0,
    Type.Q4_0: _q4_0,
    Type.Q4_1: _q4_1,
    Type.Q5_0: _q5_0,
    Type.Q5_1: _q5_1,
    Type.Q3_K: _q3_k,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
    Type.IQ4_NL: _iq4_nl,
    Type.IQ4_XS: _iq4_xs,
    Type.MXFP4: _mxfp4,
}
