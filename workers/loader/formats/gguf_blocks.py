"""GGUF's types of block, each read into the one form of `ops.quantization` without loss.

A reader takes [rows, blocks, bytes in a block]. A block is 32 weights, or 256 in the K types and IQ4_XS.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from tercet.ops.quantization import Encoding, Quantized

Bytes = NDArray[np.uint8]


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Splits the last axis into fields of `bits`: of each `run` bytes, first all the lowest fields, then the next."""
    runs = np.ascontiguousarray(packed).reshape(-1, run)
    word = np.dtype(f"<u{min(run, 8)}")  # up to eight bytes are shifted at once
    mask = np.full(word.itemsize, (1 << bits) - 1, np.uint8).view(word)
    # As one item, a run is copied in one move.
    whole_run = np.dtype((np.void, run))
    fields = [((runs.view(word) >> shift) & mask).view(whole_run) for shift in range(0, 8, bits)]
    joined: Bytes = np.concatenate(fields, axis=1).view(np.uint8)
    return joined.reshape(*packed.shape[:-1], -1)


def _halves(blocks: Bytes, offset: int) -> Tensor:
    """[rows, blocks]: the float16 at `offset` in each block."""
    return torch.from_numpy(blocks[..., offset : offset + 2].view(np.float16)[..., 0].copy())


def _rows(values: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values).reshape(len(values), -1))


def _form(encoding: Encoding, codes: NDArray[Any], scales: Tensor, **more: Any) -> Quantized:
    return Quantized(encoding=encoding, codes=_rows(codes), scales=scales, **more)


def _five_bits(blocks: Bytes) -> Bytes:
    """The codes in the last 20 bytes of a block: 32 fifth bits, then the nibbles."""
    return _fields(blocks[..., -16:], 4, 16) | np.unpackbits(blocks[..., -20:-16], axis=-1, bitorder="little") * 16


def _q8_0(blocks: Bytes) -> Quantized:
    return _form("int8", blocks[..., 2:] ^ 128, _halves(blocks, 0), zero=128)


def _q4_0(blocks: Bytes) -> Quantized:
    return _form("int4", _fields(blocks[..., 2:], 4, 16), _halves(blocks, 0), zero=8)


def _q4_1(blocks: Bytes) -> Quantized:
    return _form("int4", _fields(blocks[..., 4:], 4, 16), _halves(blocks, 0), mins=-_halves(blocks, 2))


def _q5_0(blocks: Bytes) -> Quantized:
    return _form("int5", _five_bits(blocks), _halves(blocks, 0), zero=16)


def _q5_1(blocks: Bytes) -> Quantized:
    return _form("int5", _five_bits(blocks), _halves(blocks, 0), mins=-_halves(blocks, 2))


def _iq4_nl(blocks: Bytes) -> Quantized:
    return _form("nl4", _fields(blocks[..., 2:], 4, 16), _halves(blocks, 0))


def _mxfp4(blocks: Bytes) -> Quantized:
    scales = _rows(np.ldexp(np.float32(1), blocks[..., 0].astype(np.int32) - 128))
    return _form("fp4", _fields(blocks[..., 1:], 4, 16), scales.bfloat16())  # which holds any power of two


def _with_k_factors(encoding: Encoding, codes: Bytes, blocks: Bytes) -> Quantized:
    """Eight subscales and eight submins of six bits share 12 bytes. The last four of each are in two pieces."""
    scales, mins, rest = (np.ascontiguousarray(blocks[..., start : start + 4]) for start in (4, 8, 12))
    subscales = np.concatenate([scales & 63, (rest & 15) | (scales >> 6) * 16], axis=-1).view(np.int8)
    submins = np.concatenate([mins & 63, (rest >> 4) | (mins >> 6) * 16], axis=-1).view(np.int8)
    factors = {"mins": _halves(blocks, 2), "subscales": _rows(subscales), "submins": _rows(submins)}
    return _form(encoding, codes, _halves(blocks, 0), **factors)


def _q4_k(blocks: Bytes) -> Quantized:
    return _with_k_factors("int4", _fields(blocks[..., 16:], 4, 32), blocks)


def _q5_k(blocks: Bytes) -> Quantized:
    return _with_k_factors("int5", _fields(blocks[..., 48:], 4, 32) | _fields(blocks[..., 16:48], 1, 32) * 16, blocks)


def _q6_k(blocks: Bytes) -> Quantized:
    codes = _fields(blocks[..., :128], 4, 64) | _fields(blocks[..., 128:192], 2, 32) * 16
    return _form("int6", codes, _halves(blocks, 208), zero=32, subscales=_rows(blocks[..., 192:208].view(np.int8)))


def _q3_k(blocks: Bytes) -> Quantized:
    """Widened to Q6_K's form, the only one with a subscale for every 16 weights. Its own zero is 4."""
    codes = _fields(blocks[..., 32:96], 2, 32) | _fields(blocks[..., :32], 1, 32) * 4
    subscales = (_fields(blocks[..., 96:104], 4, 8) | _fields(blocks[..., 104:108], 2, 4) * 16).view(np.int8) - 32
    return _form("int6", codes + 28, _halves(blocks, 108), zero=32, subscales=_rows(subscales))


def _iq4_xs(blocks: Bytes) -> Quantized:
    subscales = (_fields(blocks[..., 4:8], 4, 1) | _fields(blocks[..., 2:4], 2, 1) * 16).view(np.int8) - 32
    return _form("nl4", _fields(blocks[..., 8:], 4, 16), _halves(blocks, 0), subscales=_rows(subscales))


READERS: dict[Type, Callable[[Bytes], Quantized]] = {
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
