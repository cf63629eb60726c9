"""Codes that a matrix stores as indices into a table, as GGUF's IQ1, IQ2 and IQ3_XXS types do.

An index stands for the codes of 4 or 8 neighbouring weights. Written out, those codes would take up to 2.5 times the
memory. So the kernels keep the indices, and expand a few at a time into the layout that they have for any codes of
4 bits. From there on, a codebook is just another table of 16 levels.
"""

from functools import cached_property

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

SIGN_BIT = 3  # of an expanded code


class Codebook(Struct, frozen=True, kw_only=True, dict=True):
    entries: bytes  # [indices, width] codes
    width: int  # 4 or 8
    signed: bool  # the entries' codes are below 8, and the matrix stores each weight's SIGN_BIT itself
    levels: tuple[int, ...]  # of the 16 codes, each within ±63
    unit: float  # what a level of 1 is worth: a power of two, which would cost a float16 scale its low bits

    def __len__(self) -> int:
        return len(self.entries) // self.width

    @property
    def high_bits(self) -> int:
        """What the kernels keep of each index beside its low byte: 0, 2 or 4 bits."""
        return next(bits for bits in (0, 2, 4) if len(self) <= 256 << bits)

    @cached_property
    def words(self) -> bytes:
        """32 bits for any index that the kernels can hold.

        An entry's first four codes are the low nibbles of its word's bytes, and any others are the high nibbles.
        """
        codes = np.zeros((256 << self.high_bits, 8), np.uint8)
        codes[: len(self), : self.width] = np.frombuffer(self.entries, np.uint8).reshape(-1, self.width)
        return (codes[:, :4] | codes[:, 4:] << 4).tobytes()

    def expand(self, indices: Tensor, signs: Tensor) -> Tensor:
        """[rows, columns / width] and [rows, columns] -> [rows, columns] codes."""
        entries = torch.frombuffer(bytearray(self.entries), dtype=torch.uint8).view(-1, self.width)
        return entries.to(indices.device)[indices].flatten(1) | signs << SIGN_BIT
