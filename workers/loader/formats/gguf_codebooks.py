"""The codebooks of GGUF's IQ types, made from the grids that the `gguf` package holds."""

from functools import cache
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from tercet.ops.codebooks import Codebook

# A weight of these types is scale * (2 * stored subscale + 1) * unit * level.
UNITS = {Type.IQ2_XXS: 1 / 8, Type.IQ2_XS: 1 / 8, Type.IQ2_S: 1 / 8, Type.IQ3_XXS: 1 / 4, Type.IQ3_S: 1.0}


@cache
def signed_codebook(kind: Type) -> Codebook:
    """Of an IQ2 or IQ3 type, whose grid holds magnitudes."""
    grid = _grid(kind)
    magnitudes, codes = np.unique(grid, return_inverse=True)
    positive = np.pad(magnitudes, (0, 8 - len(magnitudes)))
    return Codebook(
        entries=codes.astype(np.uint8).tobytes(),
        width=grid.shape[1],
        signed=True,
        levels=(*positive.tolist(), *(-positive).tolist()),
        unit=UNITS[kind],
    )


@cache
def shifted_codebook() -> Codebook:
    """Of both IQ1 types. Their grid holds -1, 0 and 1, to which an index's twelfth bit adds 1/8 or, if set, -1/8."""
    eighths = 8 * _grid(Type.IQ1_S)
    levels, codes = np.unique(np.concatenate([eighths + 1, eighths - 1]), return_inverse=True)
    return Codebook(
        entries=codes.astype(np.uint8).tobytes(),
        width=eighths.shape[1],
        signed=False,
        levels=tuple(np.pad(levels, (0, 16 - len(levels))).tolist()),
        unit=1 / 8,
    )


def _grid(kind: Type) -> np.ndarray[Any, np.dtype[np.int8]]:
    """[entries, width]."""
    reader = getattr(quants, kind.name)
    reader.init_grid()
    return np.asarray(reader.grid, np.int8).reshape(reader.grid_shape)
