"""Random matrices in every shape that the one quantised form takes."""

import torch

from tercet.ops.quantization import Quantized, QuantizedMatrix

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
# encoding, group (None for a whole row), the scales' type, the zero, and the factors beside the scales
FORMATS = {
    "q4_0": ("int4", 32, HALF, 8, ()),
    "q4_1": ("int4", 32, HALF, 0, ("mins",)),
    "q5_0": ("int5", 32, HALF, 16, ()),
    "q4_k": ("int4", 256, HALF, 0, ("mins", "subscales", "submins")),
    "q5_k": ("int5", 256, HALF, 0, ("mins", "subscales", "submins")),
    "q6_k": ("int6", 256, HALF, 32, ("subscales",)),
    "int6 with mins": ("int6", 64, SINGLE, 0, ("mins", "subscales", "submins")),
    "q8_0": ("int8", 32, HALF, 128, ()),
    "iq4_nl": ("nl4", 32, HALF, 0, ()),
    "mxfp4": ("fp4", 32, BRAIN, 0, ()),
    "awq": ("int4", 128, HALF, 0, ("zeros",)),
    "gptq8": ("int8", 128, BRAIN, 0, ("zeros",)),
    "fp8": ("fp8", 128, SINGLE, 0, ()),
    "nvfp4": ("nvfp4", None, SINGLE, 0, ("subscales",)),
}
CODES = {"int4": 16, "int5": 32, "int6": 64, "int8": 256, "nl4": 16, "fp4": 16, "fp8": 256, "nvfp4": 16}
LARGEST_LEVELS = CODES | {"nl4": 127, "fp8": 448}


def random_matrix(name, rows, inputs, shuffled=False):
    """Its weights are at most about 1 / sqrt(inputs)."""
    encoding, group, dtype, zero, extras = FORMATS[name]
    group = group or inputs + -inputs % 32
    groups = -(-inputs // group)
    columns = groups * group
    codes = torch.randint(CODES[encoding], (rows, columns), dtype=torch.uint8)
    if encoding == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    size = inputs**-0.5 / (64 if "subscales" in extras else 1)
    factors = {
        "zeros": torch.randint(CODES[encoding], (rows, groups), dtype=torch.uint8),
        "mins": (torch.rand(rows, groups) * size).to(dtype),
        "subscales": torch.randint(-64, 64, (rows, columns // (16 if encoding == "int6" else 32)), dtype=torch.int8),
        "submins": torch.randint(64, (rows, columns // 32), dtype=torch.int8),
    }
    if encoding == "nvfp4":
        factors["subscales"] = (torch.rand(rows, columns // 16) ** 4 * 64).to(torch.float8_e4m3fn).view(torch.int8)
    factors = {name: factors[name] for name in extras}
    factors["scales"] = ((torch.rand(rows, groups) * 2 - 1) * size / LARGEST_LEVELS[encoding]).to(dtype)

    whole = Quantized(encoding=encoding, codes=codes, zero=zero, **factors)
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
