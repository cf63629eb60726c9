"""GGUF's types of block, each read into the one form of `ops.quantization` without loss.

A reader takes [rows, blocks, bytes in a block] uint8, on any device. A block is 32 weights, or 256 in the K types and
in the IQ types other than IQ4_NL.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tercet.ops.codebooks import SIGN_BIT, Codebook
from tercet.ops.quantization import Encoding, Quantized
from tercet.workers.loader.formats.gguf_codebooks import shifted_codebook, signed_codebook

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


def _q2_k(blocks: Tensor) -> Quantized:
    both = blocks[..., :16].contiguous()
    factors = {"mins": _halves(blocks, 82), "subscales": _signed(both & 15), "submins": _signed(both >> 4)}
    return _form("int2", _fields(blocks[..., 16:80], 2, 32), _halves(blocks, 80), **factors)


def _q3_k(blocks: Tensor) -> Quantized:
    codes = _fields(blocks[..., 32:96], 2, 32).add_(_fields(blocks[..., :32], 1, 32), alpha=4)
    subscales = _signed(_fields(blocks[..., 96:104], 4, 8) | _fields(blocks[..., 104:108], 2, 4) * 16) - 32
    return _form("int3", codes, _halves(blocks, 108), zero=4, subscales=subscales)


def _iq4_xs(blocks: Tensor) -> Quantized:
    subscales = _signed(_fields(blocks[..., 4:8], 4, 1) | _fields(blocks[..., 2:4], 2, 1) * 16) - 32
    return _form("nl4", _fields(blocks[..., 8:], 4, 16), _halves(blocks, 0), subscales=subscales)


@cache
def _sign_table(stored_bits: int, device: torch.device) -> Tensor:
    """For each field of signs, eight bytes of 0 or 1. Where seven are stored, the eighth makes their sum even."""
    signs = torch.arange(1 << stored_bits)[:, None] >> torch.arange(8) & 1
    if stored_bits == 7:
        signs[:, 7] = signs.sum(1) % 2
    return signs.to(torch.uint8).view(torch.int64).view(-1).to(device)


@cache
def _iq3_s_table(device: torch.device) -> Tensor:
    """For each index, four codes."""
    return torch.frombuffer(bytearray(signed_codebook(Type.IQ3_S).entries), dtype=torch.int32).to(device)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    """[rows, ...] indices -> [rows, any] uint8: the bytes of their entries."""
    return table.index_select(0, indices.int().flatten()).view(torch.uint8).view(len(indices), -1)


def _signs(fields: Tensor, stored_bits: int) -> Tensor:
    return _look_up(_sign_table(stored_bits, fields.device), fields)


def _odd(subscales: Tensor) -> Tensor:
    """The IQ types store n for the subscale 2n + 1."""
    return (2 * subscales + 1).to(torch.int8).flatten(1)


def _bit_fields(words: Tensor, bits: int, count: int) -> Tensor:
    """[rows, blocks, words] int32 -> [rows, blocks, words * count]: each word's lowest fields, in order."""
    fields = [(words >> bits * place).bitwise_and_((1 << bits) - 1) for place in range(count)]
    return torch.stack(fields, dim=-1).flatten(2)


def _unsigned_shorts(values: Tensor) -> Tensor:
    """The bytes of 16-bit words -> int32."""
    return _copied(values).view(torch.int16).int().bitwise_and_(0xFFFF)


def _indices(low_bytes: Tensor, high_bits: Tensor) -> Tensor:
    return low_bytes.int().add_(high_bits.int(), alpha=256)


def _indexed(codebook: Codebook, indices: Tensor, signs: Tensor | None, scales: Tensor, stored: Tensor) -> Quantized:
    """`stored` are the subscales as the block has them."""
    indices = indices.int().flatten(1)
    if signs is None:
        signs = indices.new_zeros((len(indices), indices.shape[1] * codebook.width), dtype=torch.uint8)
    return _form("codebook", signs, scales, subscales=_odd(stored), indices=indices, codebook=codebook)


def _xxs(kind: Type, indices: Tensor, words: Tensor, blocks: Tensor) -> Quantized:
    """A word for every 32 weights holds four fields of seven signs, and then the subscale."""
    words = _copied(words).view(torch.int32).flatten(2)
    signs = _signs(_bit_fields(words, 7, 4), stored_bits=7)
    return _indexed(signed_codebook(kind), indices, signs, _halves(blocks, 0), words >> 28 & 15)


def _iq2_xxs(blocks: Tensor) -> Quantized:
    runs = blocks[..., 2:].unflatten(-1, (8, 8))
    return _xxs(Type.IQ2_XXS, runs[..., :4], runs[..., 4:], blocks)


def _iq3_xxs(blocks: Tensor) -> Quantized:
    return _xxs(Type.IQ3_XXS, blocks[..., 2:66], blocks[..., 66:], blocks)


def _iq2_xs(blocks: Tensor) -> Quantized:
    words = _unsigned_shorts(blocks[..., 2:66])  # an index of nine bits, and seven signs
    signs, subscales = _signs(words >> 9, stored_bits=7), _fields(blocks[..., 66:], 4, 1)
    return _indexed(signed_codebook(Type.IQ2_XS), words & 511, signs, _halves(blocks, 0), subscales)


def _iq2_s(blocks: Tensor) -> Quantized:
    indices = _indices(blocks[..., 2:34], _fields(blocks[..., 66:74], 2, 1))
    signs, subscales = _signs(blocks[..., 34:66], stored_bits=8), _fields(blocks[..., 74:], 4, 1)
    return _indexed(signed_codebook(Type.IQ2_S), indices, signs, _halves(blocks, 0), subscales)


def _iq3_s(blocks: Tensor) -> Quantized:
    """Its codes are written out. That takes a quarter more memory than its indices do, and is much faster."""
    ninth_bits = _signs(blocks[..., 66:74], stored_bits=8).view(*blocks.shape[:2], -1)
    codes = _look_up(_iq3_s_table(blocks.device), _indices(blocks[..., 2:66], ninth_bits))
    codes.add_(_signs(blocks[..., 74:106], stored_bits=8), alpha=1 << SIGN_BIT)
    return _form("odd4", codes, _halves(blocks, 0), subscales=_odd(_fields(blocks[..., 106:], 4, 1)))


def _iq1_s(blocks: Tensor) -> Quantized:
    """A word for every 32 weights holds three high bits of each index, the subscale, and a twelfth bit for all four."""
    words = _unsigned_shorts(blocks[..., 34:])
    high_bits = _bit_fields(words, 3, 4).add_((words >> 15).repeat_interleave(4, dim=-1), alpha=8)
    indices = _indices(blocks[..., 2:34], high_bits)
    return _indexed(shifted_codebook(), indices, None, _halves(blocks, 0), words >> 12 & 7)


def _iq1_m(blocks: Tensor) -> Quantized:
    """Each of the last four words holds four subscales, and then a nibble of the float16 scale."""
    words = _unsigned_shorts(blocks[..., 48:])
    nibbles = (words >> 12).to(torch.uint8)
    scales = (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous().view(torch.float16)[..., 0]
    indices = _indices(blocks[..., :32], _fields(blocks[..., 32:48], 4, 1))
    return _indexed(shifted_codebook(), indices, None, scales, _bit_fields(words, 3, 4))


READERS: dict[Type, Callable[[Tensor], Quantized]] = {
    Type.Q8_0: _q8_0,
    Type.Q4_0: _q4_0,
    Type.Q4_1: _q4_1,
    Type.Q5_0: _q5_0,
    Type.Q5_1: _q5_1,
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
    Type.IQ1_S: _iq1_s,
    Type.IQ1_M: _iq1_m,
    Type.IQ2_XXS: _iq2_xxs,
    Type.IQ2_XS: _iq2_xs,
    Type.IQ2_S: _iq2_s,
    Type.IQ3_XXS: _iq3_xxs,
    Type.IQ3_S: _iq3_s,
    Type.IQ4_NL: _iq4_nl,
    Type.IQ4_XS: _iq4_xs,
    Type.MXFP4: _mxfp4,
}
