"""The number types that a KV cache may have, and how keys and values are rounded to them.

Only storage is narrow. Queries stay as they are, and attention widens keys and values as it reads them, because a
card's FP8 products keep too few bits of a long sum. The keys' scale joins that of the scores, and the values' that of
the result. An encoder's scratch pool is no cache, and keeps the model's type.
"""

from typing import NamedTuple

import torch
from torch import Tensor

KV_DTYPES = {  # by their names in the option kv_cache_dtype
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


class KVScales(NamedTuple):
    """What one layer's stored keys and values are to be multiplied by. Only a cache of 8-bit floats has any but 1.

    They never depend on a token, so what is stored of one does not depend on its neighbours. A latent's two are equal.
    """

    keys: float = 1.0
    values: float = 1.0


UNSCALED = KVScales()


def to_stored(x: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    """The nearest numbers of the type, ties to even. Those of 8 bits stop at their largest, but keep NaN."""
    if dtype.itemsize > 1:
        return x.to(dtype)
    largest = torch.finfo(dtype).max
    return (x.float() * (1 / scale)).clamp(-largest, largest).to(dtype)
