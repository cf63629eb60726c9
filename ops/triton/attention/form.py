"""What the kernels of attention are compiled for."""

from dataclasses import dataclass
from functools import cache

import torch

from tercet.ops.triton import float8
from tercet.ops.triton.tiles import next_power_of_2

MIN_WIDTH = 16  # of a product on the tensor cores


@dataclass(frozen=True)
class Form:
    """A layer's heads, and how its cache lies: [blocks, 1 if latent else 2, kv_heads, block_size, head_size].

    A key is `head_size - value_size` elements that only a latent has, its *front*, and then `value_size` elements.
    """

    heads: int
    kv_heads: int
    group: int  # query heads for each KV head
    head_size: int
    value_size: int
    latent: bool
    block_size: int
    width: int  # `value_size`, padded to a power of 2
    front_width: int  # likewise
    float8: str | None  # as in float8.py
    chunked: bool  # as in `Ops.attention`


@cache
def form_of(
    heads: int, cache_shape: torch.Size, cache_dtype: torch.dtype, value_size: int | None, chunked: bool = False
) -> Form:
    """`cache_shape` is that of one block."""
    parts, kv_heads, block_size, head_size = cache_shape
    value_size = value_size or head_size
    return Form(
        heads=heads,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        head_size=head_size,
        value_size=value_size,
        latent=parts == 1,
        block_size=block_size,
        width=max(MIN_WIDTH, next_power_of_2(value_size)),
        front_width=max(MIN_WIDTH, next_power_of_2(head_size - value_size)),
        float8=float8.NAMES.get(cache_dtype),
        chunked=chunked,
    )
