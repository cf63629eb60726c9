# mypy: allow-untyped-decorators
"""How a kernel rounds its result for a product in FP8, and applies the scales that such a product left."""

from typing import Any, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.ops.interface import FP8_BLOCK, Scaled, Values
from tercet.ops.quantization import FP8_MAX
from tercet.ops.triton.tiles import cdiv

TOKEN_MULTIPLE = 4  # of the rows that cuBLAS takes with block scales
BLOCK, LARGEST = tl.constexpr(FP8_BLOCK), tl.constexpr(FP8_MAX)
SMALLEST_SCALE = tl.constexpr(torch.finfo(torch.float32).tiny)
NOT_ROUNDED: dict[str, Any] = {"codes": None, "scales": None, "scale_stride": 0, "PADDED": 0, "IN_BLOCKS": False}


class RoundedInputs(Scaled, frozen=True, kw_only=True):
    """`values` and `token_scales` are views of these, whose rows past the last token hold anything."""

    codes: Tensor  # [tokens in fours, width in whole blocks], padded with zeros as an FP8 weight's rows are
    scales: Tensor  # [groups, tokens in fours]

    @classmethod
    def empty(cls, tokens: int, width: int, group: int, device: torch.device, exact: Tensor | None = None) -> Self:
        rows, columns = tokens + -tokens % TOKEN_MULTIPLE, width + -width % FP8_BLOCK
        codes = torch.empty(rows, columns, dtype=torch.float8_e4m3fn, device=device)
        scales = torch.empty(cdiv(width, group), rows, dtype=torch.float32, device=device)
        return cls(codes[:tokens, :width], scales.T[:tokens], exact=exact, codes=codes, scales=scales)

    @property
    def in_blocks(self) -> bool:
        return len(self.scales) > 1

    @staticmethod
    def arguments(rounded: "RoundedInputs | None") -> dict[str, Any]:
        """What a kernel passes on to `store_rounded`."""
        if rounded is None:
            return NOT_ROUNDED
        rows, columns = rounded.codes.shape
        return {
            "codes": rounded.codes,
            "scales": rounded.scales,
            "scale_stride": rows,
            "PADDED": columns,
            "IN_BLOCKS": rounded.in_blocks,
        }


def scale_arguments(x: Values | None) -> tuple[Tensor | None, ...]:
    """A product's sums, its tokens' scales, its columns' and its bias. Only a `Scaled` has the last three."""
    if isinstance(x, Scaled):
        return x.values, x.token_scales, x.column_scales, x.bias
    return x, None, None, None


@triton.jit
def load_token_scales(token_scales: tl.tensor, tokens: tl.tensor, real: tl.tensor) -> tl.tensor:
    return 1.0 if token_scales is None else tl.load(token_scales + tokens, real, 0.0)


@triton.jit
def apply_scales(
    y: tl.tensor, token_scale: tl.tensor, column_scales: tl.tensor, bias: tl.tensor, columns: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """`inside` has the shape of `columns`. Without scales, `y` comes back as it is."""
    if column_scales is not None:
        y = y * token_scale * tl.load(column_scales + columns, inside, 0.0)
    if bias is not None:
        y += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    return y


@triton.jit
def store_rounded(
    y: tl.tensor, codes: tl.tensor, scales: tl.tensor, scale_stride: tl.tensor, tokens: tl.tensor, real: tl.tensor,
    first: tl.tensor, PADDED: tl.constexpr, IN_BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """`y` is [tokens, columns from `first`] float32, and 0 past the width. It holds whole blocks, or whole rows."""
    ROWS: tl.constexpr = y.shape[0]
    COLUMNS: tl.constexpr = y.shape[1]
    if IN_BLOCKS:
        blocks = tl.reshape(y, [ROWS, COLUMNS // BLOCK, BLOCK])
        scale = tl.max(tl.abs(blocks), 2) / LARGEST
        groups = first // BLOCK + tl.arange(0, COLUMNS // BLOCK)[None, :]
        tl.store(scales + groups * scale_stride + tokens, scale, real & (groups < PADDED // BLOCK))
        steps = tl.reshape(blocks / tl.maximum(scale, SMALLEST_SCALE)[:, :, None], [ROWS, COLUMNS])
    else:
        scale = tl.max(tl.abs(y), 1)[:, None] / LARGEST
        tl.store(scales + tokens, scale, real)
        steps = y / tl.maximum(scale, SMALLEST_SCALE)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(codes + tokens * PADDED + columns, steps.to(tl.float8e4nv), real & (columns < PADDED))
