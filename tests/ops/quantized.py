"""Random matrices in every shape that the one quantised form takes."""

import torch
from gguf import GGMLQuantizationType as Type

from tercet.ops.quantization import Quantized, QuantizedMatrix
from tercet.workers.loader.formats.gguf_codebooks import shifted_codebook, signed_codebook

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
# encoding, group (None for a whole row), the scales' type, the zero, and the factors beside the scales
FORMATS = {
    "q2_k": ("int2", 256, HALF, 0, ("mins", "subscales", "submins")),
    "q3_k": ("int3", 256, HALF, 4, ("subscales",)),
    "q4_0": ("int4", 32, HALF, 8, ()),
    "q4_1": ("int4", 32, HALF, 0, ("mins",)),
    "q5_0": ("int5", 32, HALF, 16, ()),
    "q4_k": ("int4", 256, HALF, 0, ("mins", "subscales", "submins")),
    "q5_k": ("int5", 256, HALF, 0, ("mins", "subscales", "submins")),
    "q6_k": ("int6", 256, HALF, 32, ("subscales",)),
    "int6 with mins": ("int6", 64, SINGLE, 0, ("mins", "subscales", "submins")),
    "q8_0": ("int8", 32, HALF, 128, ()),
    "iq1_m": ("codebook", 256, HALF, 0, ("subscales",)),
    "iq2_xxs": ("codebook", 256, HALF, 0, ("subscales",)),
    "iq2_s": ("codebook", 256, HALF, 0, ("subscales",)),
    "iq3_xxs": ("codebook", 256, HALF, 0, ("subscales",)),
    "iq3_s": ("odd4", 256, HALF, 0, ("subscales",)),
    "iq4_nl": ("nl4", 32, HALF, 0, ()),
    "mxfp4": ("fp4", 32, BRAIN, 0, ()),
    "awq": ("int4", 128, HALF, 0, ("zeros",)),
    "gptq8": ("int8", 128, BRAIN, 0, ("zeros",)),
    "fp8": ("fp8", 128, SINGLE, 0, ()),
    "nvfp4": ("nvfp4", None, SINGLE, 0, ("subscales",)),
}
CODES = {"int2": 4, "int3": 8, "int4": 16, "int5": 32, "int6": 64, "int8": 256, "fp8": 256}
CODES |= {"nl4": 16, "odd4": 16, "fp4": 16, "nvfp4": 16}
LARGEST_LEVELS = CODES | {"nl4": 127, "fp8": 448, "codebook": 16}
SUBSCALES_OF_16 = ("q2_k", "q3_k", "q6_k", "int6 with mins", "iq1_m", "iq2_s")


def random_matrix(name, rows, inputs, shuffled=False):
    """Its weights are at most about 1 / sqrt(inputs)."""
    encoding, group, dtype, zero, extras = FORMATS[name]
    group = group or inputs + -inputs % 32
    groups = -(-inputs // group)
    columns = groups * group
    codebook = None
    if encoding == "codebook":
        codebook = shifted_codebook() if name == "iq1_m" else signed_codebook(Type[name.upper()])
    count = CODES[encoding] if codebook is None else 1 + codebook.signed
    codes = torch.randint(count, (rows, columns), dtype=torch.uint8)
    if encoding == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    size = inputs**-0.5 / (64 if "subscales" in extras else 1)
    factors = {
        "zeros": torch.randint(count, (rows, groups), dtype=torch.uint8),
        "mins": (torch.rand(rows, groups) * size).to(dtype),
        "subscales": torch.randint(
            -64, 64, (rows, columns // (16 if name in SUBSCALES_OF_16 else 32)), dtype=torch.int8
        ),
        "submins": torch.randint(64, (rows, columns // (16 if name == "q2_k" else 32)), dtype=torch.int8),
    }
    if encoding == "nvfp4":
        factors["subscales"] = (torch.rand(rows, columns // 16) ** 4 * 64).to(torch.float8_e4m3fn).view(torch.int8)
    factors = {name: factors[name] for name in extras}
    factors["scales"] = ((torch.rand(rows, groups) * 2 - 1) * size / LARGEST_LEVELS[encoding]).to(dtype)
    if codebook is not None:
        factors["indices"] = torch.randint(len(codebook), (rows, columns // codebook.width), dtype=torch.int32)

    whole = Quantized(encoding=encoding, codes=codes, zero=zero, codebook=codebook, **factors)
    order = torch.randperm(columns, dtype=torch.int32) if shuffled else None
    return matrix_of(whole, inputs, None if order is None else order.where(order < inputs, -1))


def random_fp8(rows, inputs, block=(1, None)):
    """With FP8 inputs. `block` is the rows and the inputs that share a scale, where None is all the inputs."""
    height, group = block[0], block[1] or inputs + -inputs % 32
    groups = -(-inputs // group)
    codes = (torch.randn(rows, groups * group) * 100).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = (0.1 + torch.rand(-(-rows // height), groups)) / 100 / inputs**0.5
    scales = scales.repeat_interleave(height, 0)[:rows]
    return matrix_of(Quantized(encoding="fp8", codes=codes, scales=scales, fp8_inputs=True), inputs)


def matrix_of(whole, inputs=None, order=None):
    def read(first, end, device):
        return whole.apply(lambda tensor: tensor[first:end].to(device))

    return QuantizedMatrix((len(whole.codes), inputs or whole.codes.shape[1]), read, order)
