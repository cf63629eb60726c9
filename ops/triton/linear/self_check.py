"""Only a card can run the unpacking in assembly. So before a format uses it, it is tried on the card at hand."""

import dataclasses
import logging

import torch
import triton
from msgspec.structs import replace

from tercet.ops.quantization import Quantized, QuantizedMatrix
from tercet.ops.triton.linear.assembly import BYTE_CODES, assemble, code_bits
from tercet.ops.triton.linear.matmul import matmul
from tercet.ops.triton.linear.weights import PANEL, PanelPacking, QuantizedWeight, pack_quantized
from tercet.ops.triton.tiles import Card

log = logging.getLogger(__name__)

TOKENS = 16
COLUMN_GAP = 37  # between the columns that are checked, which so lie in every part, and in both halves of a register
TOLERANCE = 2**-6  # of one weight: four roundings of bfloat16

_verdicts: dict[tuple[PanelPacking, torch.device], bool] = {}


def with_fastest_unpacking(
    weight: QuantizedWeight, matrix: QuantizedMatrix, dtype: torch.dtype, card: Card
) -> QuantizedWeight:
    """`weight` was packed from `matrix`."""
    device = weight.data.device
    if device.type == "cpu" or not card.uses_tensor_cores(dtype):
        return weight
    packing = with_assembly(weight.packing, dtype, card)
    if (packing, device) not in _verdicts:
        _verdicts[packing, device] = assembly_works(matrix.read(0, 1, device), dtype, card, device)
    if _verdicts[packing, device]:
        return replace(weight, packing=packing)
    return weight


def with_assembly(packing: PanelPacking, dtype: torch.dtype, card: Card) -> PanelPacking:
    zero = packing.zero if packing.zeros is None else None
    scaled = packing.scales is not None or packing.subscales is not None
    # Hopper loads a thread's bytes two at a time. Other cards load four, which Triton parts better than we could.
    takes_bytes = card.hopper and packing.encoding in BYTE_CODES
    # On such cards a load of bytes gives a thread 8 neighbouring columns, too many for subscales of 16 columns.
    high_in_words = card.multiplies_from_registers and packing.encoding == "int3"
    mins = packing.mins is not None
    assembly = assemble(
        packing.encoding, dtype, zero, scaled=scaled, mins=mins, takes_bytes=takes_bytes, levels=packing.levels
    )
    return dataclasses.replace(packing, assembly=assembly, takes_bytes=takes_bytes, high_in_words=high_in_words)


def assembly_works(sample: Quantized, dtype: torch.dtype, card: Card, device: torch.device) -> bool:
    """Each token picks one column of a random matrix, so that no wrong weight can hide in a sum."""
    rows = _random_rows(sample)
    columns = rows.codes.shape[1]
    picked = torch.arange(TOKENS) * COLUMN_GAP % columns
    x = torch.zeros(TOKENS, columns, dtype=dtype)
    x[torch.arange(TOKENS), picked] = 1
    expected = rows.dequantize()[:, picked].T
    mins = replace(rows, mins=None, submins=None).dequantize()[:, picked].T - expected
    allowed = TOLERANCE * (expected.abs() + mins.abs())

    matrix = QuantizedMatrix((PANEL, columns), lambda first, end, on: rows.apply(lambda part: part[first:end].to(on)))
    weight = pack_quantized(matrix, None, False, device)
    weight = replace(weight, packing=with_assembly(weight.packing, dtype, card))
    try:
        result = matmul(x.to(device), weight, None, card, deterministic=False)
        if ((result - expected.to(device)).abs() <= allowed.to(device)).all():
            return True
        cause = "its result is wrong"
    except (RuntimeError, triton.TritonError) as error:
        cause = str(error).strip().partition("\n")[0]
    log.warning("The fast unpacking of %s weights is not used, and a slower one is: %s", sample.encoding, cause)
    return False


def _random_rows(sample: Quantized) -> Quantized:
    """In the same format, with weights that float16 holds."""
    generator = torch.Generator().manual_seed(0)
    bits = code_bits(sample.encoding)
    limits = {"zeros": 1 << bits}
    if sample.codebook is not None:
        bits, limits["indices"] = int(sample.codebook.signed), len(sample.codebook)
    codes = torch.randint(1 << bits, (PANEL, sample.codes.shape[1]), dtype=torch.uint8, generator=generator)
    if sample.encoding == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    factors = {}
    for name, factor in sample.factors.items():
        shape = (PANEL, factor.shape[1])
        if factor.is_floating_point():
            values = (1 + torch.rand(shape, generator=generator)) / 64
        else:
            values = torch.randint(limits.get(name, 64), shape, generator=generator)
        factors[name] = values.to(factor.dtype)
    return replace(sample, codes=codes, **factors)
