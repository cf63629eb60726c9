# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""torch's own int4 and FP8 products, which take bfloat16 activations. Our kernels can read the same weights."""

import logging
from functools import cache

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from msgspec.structs import asdict
from torch import Tensor

from tercet.ops.quantization import Encoding, Quantized, QuantizedMatrix
from tercet.ops.triton import tiles
from tercet.ops.triton.launch import options, wait_for_inputs
from tercet.ops.triton.linear.weights import STEP, QuantizedWeight, pack_quantized

log = logging.getLogger(__name__)

INT4_GROUPS = (256, 128, 64, 32)
TRIAL_TOLERANCE = 0.02  # a few roundings of bfloat16


class Int4Weight(QuantizedWeight, frozen=True, kw_only=True):
    scales_and_offsets: Tensor  # [groups, rows, 2] bfloat16, of which `factors` are views

    def suits(self, tokens: int) -> bool:
        """This product reads the weights again for every few tokens."""
        return tokens <= tiles.TORCH_INT4_TOKENS

    def product(self, x: Tensor) -> Tensor:
        group = self.columns // len(self.scales_and_offsets)
        y = torch._weight_int4pack_mm(x.contiguous(), self.data, group, self.scales_and_offsets)
        return y if self.bias is None else y.add_(self.bias)


class FP8Weight(QuantizedWeight, frozen=True, kw_only=True):
    def suits(self, tokens: int) -> bool:
        return True

    def product(self, x: Tensor) -> Tensor:
        """FP8 alone would keep 4 bits of an activation, so each is the sum of two FP8 terms, in rows of their own."""
        terms, term_scales = split_into_fp8(x)
        weight, by_row = self.data.view(torch.float8_e4m3fn).T, F.ScalingType.RowWise
        y = F.scaled_mm(terms, weight, term_scales, by_row, self.factors["scales"], by_row, output_dtype=x.dtype)
        y = y[: len(x)].add_(y[len(x) :])
        return y if self.bias is None else y.add_(self.bias)


def for_torch(weight: QuantizedWeight) -> Int4Weight | FP8Weight | None:
    """The same weight, if a product of torch's takes its format and shape."""
    if weight.columns % STEP or weight.rows % 16 or (weight.order is None and weight.columns != weight.in_features):
        return None
    fields, scales = asdict(weight), weight.factors["scales"]
    if weight.encoding == "fp8" and len(scales) == 1:
        fields["factors"] = {"scales": scales.float()}
        return FP8Weight(**fields)
    if weight.encoding != "int4":
        return None
    shared = weight.columns // max(map(len, weight.factors.values()))
    groups = weight.columns // next(group for group in INT4_GROUPS if shared % group == 0)
    each = {name: f.float().repeat_interleave(groups // len(f), 0) for name, f in weight.factors.items()}
    scales = each["scales"] * each.get("subscales", 1.0)
    # torch computes (code - 8) * scale + offset.
    offsets = scales * (8 - each.get("zeros", weight.zero)) + each.get("offsets", 0.0) * each.get("submins", 1.0)
    both = torch.stack([scales, offsets], 2).bfloat16()
    fields.update(zero=8, factors={"scales": both[..., 0], "offsets": both[..., 1]})
    return Int4Weight(**fields, scales_and_offsets=both)


@cache
def product_works(encoding: Encoding, device: torch.device) -> bool:
    """A trial, because it depends on the card and on torch's build, and int4's layout is not a public one."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16 if encoding == "int4" else 120, (32, 192), dtype=torch.uint8, generator=generator)
    scales = torch.rand(32, 3 if encoding == "int4" else 1, generator=generator)
    rows = Quantized(encoding=encoding, codes=codes, scales=scales, zero=5 if encoding == "int4" else 0)
    matrix = QuantizedMatrix((32, 192), lambda first, end, device: rows.apply(lambda tensor: tensor.to(device)))
    x = torch.randn(3, 192, generator=generator).bfloat16()
    weight, expected = for_torch(pack_quantized(matrix, None, False, device)), x.float() @ rows.dequantize().T
    try:
        result = weight and weight.product(x.to(device))
        assert isinstance(result, Tensor)
        if (result.cpu() - expected).norm() < TRIAL_TOLERANCE * expected.norm():
            return True
        cause = "its result is wrong"
    except (RuntimeError, ValueError, triton.CompilationError) as error:
        cause = str(error).strip().partition("\n")[0]
    log.info("torch's %s product is not used, and a Triton kernel takes its place: %s", encoding, cause)
    return False


def split_into_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """[tokens, width] -> [2 * tokens, width] FP8 and a scale for each row: `x` rounded, then what that left over."""
    tokens, width = x.shape
    terms = x.new_empty((2 * tokens, width), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((2 * tokens, 1), dtype=torch.float32)
    columns = tiles.next_power_of_2(width)
    _split_into_fp8[(tokens,)](
        x, terms, scales, tokens, x.stride(0), WIDTH=width, COLUMNS=columns,
        num_warps=min(16, max(4, columns // 512)), **options(),
    )  # fmt: skip
    return terms, scales


@triton.jit(do_not_specialize=["count"])
def _split_into_fp8(x, terms, scales, count, x_stride, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    wait_for_inputs()
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    rest = tl.load(x + token * x_stride + columns, columns < WIDTH, 0.0).to(tl.float32)
    for term in tl.static_range(2):
        scale = tl.maximum(tl.max(tl.abs(rest)), 1e-30) / 448  # E4M3's largest value
        rounded = (rest / scale).to(tl.float8e4nv)
        tl.store(terms + (term * count + token) * WIDTH + columns, rounded, columns < WIDTH)
        tl.store(scales + term * count + token, scale)
        rest -= rounded.to(tl.float32) * scale
