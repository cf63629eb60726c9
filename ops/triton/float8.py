# mypy: allow-untyped-decorators
"""A KV cache of 8-bit floats. Kernels take it as bytes, because cards before sm_89 have no E4M3 type.

FLOAT8 is "e4m3", "e5m2", or None for a cache of wider floats.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

NAMES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds a small float32 to an integer, which is left in the low bits


def for_kernel(cache: Tensor) -> Tensor:
    return cache.view(torch.uint8) if cache.dtype in NAMES else cache


@triton.jit
def from_stored(stored: tl.tensor, DTYPE: tl.constexpr, FLOAT8: tl.constexpr) -> tl.tensor:
    """Every 8-bit float is exact in each DTYPE, so products and their float32 sums are as for any other cache."""
    if FLOAT8 is None:
        numbers = stored
    elif FLOAT8 == "e5m2":  # the high byte of a float16
        numbers = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif cuda_capability_geq(8, 9):
        numbers = stored.to(tl.float8e4nv, bitcast=True)
    else:  # its bits, one place lower, are those of a float16 that is 256 times smaller
        bits = stored.to(tl.uint16)
        halves = (bits + (bits & 0x80)) << 7
        halves |= (halves + 0x80) & 0x4000  # only NaN, which is all ones, carries into the exponent's top bit
        numbers = halves.to(tl.float16, bitcast=True) * 256
    return numbers.to(DTYPE)


@triton.jit
def to_stored(x: tl.tensor, factor: tl.tensor, FLOAT8: tl.constexpr) -> tl.tensor:
    """As `kv_types.to_stored`, for float32 and 1 / scale. Wider floats are rounded by the store itself."""
    if FLOAT8 == "e4m3":
        x = _nearest_code(x * factor, 3, 7, 448.0)
    elif FLOAT8 == "e5m2":
        x = _nearest_code(x * factor, 2, 15, 57344.0)
    return x


@triton.jit
def _nearest_code(x: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    DROPPED: tl.constexpr = 23 - MANTISSA
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    half = (1 << (DROPPED - 1)) - 1 + ((bits >> DROPPED) & 1)  # ties go to even
    normal = (bits - ((127 - BIAS) << 23) + half) >> DROPPED
    subnormal = (size * (1 << (BIAS - 1 + MANTISSA)) + ROUNDER).to(tl.int32, bitcast=True) & 0x7F
    code = tl.where(size * (1 << (BIAS - 1)) < 1, subnormal, normal)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return tl.where(x != x, 0x7F, sign | code).to(tl.uint8)
