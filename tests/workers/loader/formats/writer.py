"""Quantises any checkpoint by rounding, for shapes and families that samples/ has no room for."""

import json
import shutil

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file


def pack_nibbles(values):
    """[rows, 8 * words] -> [rows, words] int32."""
    return (values.long().unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).int()


def gptq(weight, group=64):
    """The stored tensors, and the weight that they stand for."""
    groups = F.pad(weight.float(), (0, -weight.shape[1] % group)).unflatten(1, (-1, group))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=1e-4).half()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    codes, rounded = (part.flatten(1)[:, : weight.shape[1]] for part in (codes, (codes - zeros) * scales))
    qzeros = pack_nibbles(zeros[..., 0].T) - 0x11111111
    return {"qweight": pack_nibbles(codes).T, "qzeros": qzeros, "scales": scales[..., 0].T}, rounded


def fp8(weight):
    scales = weight.float().abs().amax(1, keepdim=True) / 448
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales


METHODS = {"gptq": (gptq, {"bits": 4, "group_size": 64}), "fp8": (fp8, {"weight_block_size": None})}


def write_quantized(source, folder, method="gptq", wanted=lambda name: True):
    """Two checkpoints in `folder`: the quantised one, and its twin with the same weights as floats."""
    quantized, twin = (shutil.copytree(source, folder / name) for name in ("quantized", "twin"))
    tensors, (quantize, settings) = load_file(f"{source}/model.safetensors"), METHODS[method]
    stored, rounded = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        is_matrix = name.endswith(".weight") and tensor.ndim == 2 and not any(side % 8 for side in tensor.shape)
        if is_matrix and wanted(name):
            parts, rounded[name] = quantize(stored.pop(name))
            stored |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
    for place, weights in ((quantized, stored), (twin, rounded)):
        save_file({name: tensor.contiguous() for name, tensor in weights.items()}, place / "model.safetensors")
    config = json.loads((quantized / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, **settings}
    (quantized / "config.json").write_text(json.dumps(config))
    return quantized, twin
