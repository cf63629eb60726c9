"""Float weights for transformers, from a checkpoint that it cannot load by itself. No code is shared with the engine.

compressed-tensors' own library dequantises its formats, and transformers MXFP4. The libraries of GPTQ and AWQ pin other
versions of torch, so those formats, FP8 and FP4 are written out here in the plainest way.
No activation is rounded.
"""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.utils import cached_file

WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
OLD_CONFIGS = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
STACKS = ("gate_up_proj", "down_proj")  # of experts
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of each of eight outputs in their word


def dequantized_weights(model: str, revision: str | None, config: Any) -> dict[str, Tensor] | None:
    """None if transformers can load the checkpoint as it is. Takes the quantization_config out of `config`."""

    def find(name: str) -> str:
        return cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False) or ""

    def read_json(name: str) -> dict[str, Any]:
        return dict(json.loads(Path(path).read_bytes())) if (path := find(name)) else {}

    files = [find("model.safetensors")]
    if not files[0]:
        files = [find(name) for name in set(read_json("model.safetensors.index.json").get("weight_map", {}).values())]
    names = [name for file in files for name in safe_open(file, "pt").keys()]  # noqa: SIM118
    given = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config(decoder=True))]
    if not any(given) and any(name.endswith((".qweight", "weight_scale")) for name in names):
        given = [{"quant_method": method} | old for name, method in OLD_CONFIGS.items() if (old := read_json(name))]
    settings: dict[str, Any] = next(filter(None, given), {})
    if not settings and not any(map(WRAPPERS.search, names)):
        return None
    if not files:
        raise ValueError("verify reads quantised weights only from safetensors files.")

    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for file in files:
        for name, tensor in load_file(file).items():
            layer, dot, part = WRAPPERS.sub("", name).rpartition(".")
            if part.endswith("weight_scale") and tensor.dtype == torch.uint8:  # the exponents of an MX format
                tensor = 2 ** (tensor.float() - 127)
            layers[layer + dot][part] = tensor.float() if "scale" in part else tensor
    weights: dict[str, Tensor] = {}
    for layer, parts in layers.items():
        if (weight := _dequantize(layer.rstrip("."), parts, settings)) is not None:
            is_conv1d = config.model_type == "gpt2" and layer != "lm_head."
            parts = {"weight": weight.T if is_conv1d else weight} | {k: v for k, v in parts.items() if "bias" in k}
        for stack in [part.removesuffix("_blocks") for part in parts if part.endswith("_blocks")]:  # MXFP4
            blocks, scales = parts.pop(f"{stack}_blocks"), parts.pop(f"{stack}_scales")
            parts[stack] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        for stack in [stack for stack in STACKS if stack in parts and parts[stack].itemsize == 1]:
            parts[stack] = _take_stack(parts, stack, settings)
        weights |= {layer + part: tensor.contiguous() for part, tensor in parts.items()}
    return weights


def _dequantize(layer: str, parts: dict[str, Tensor], settings: dict[str, Any]) -> Tensor | None:
    """[out, in] float32, or None for a layer that is not quantised."""
    if "qweight" in parts:
        return _gptq_or_awq(parts, settings).T
    if (scales := parts.get("weight_scale_inv", parts.get("weight_scale"))) is None:
        return None
    codes = parts.get("weight_packed", parts.get("weight"))
    assert codes is not None
    if codes.dtype == torch.uint8:
        scales = scales * parts.get("weight_scale_2", 1) / parts.get("weight_global_scale", 1)
    elif settings.get("quant_method", "").startswith("compressed"):
        return _compressed_tensors(layer, parts, settings)
    return _scaled_floats(codes, scales, settings)


def _scaled_floats(codes: Tensor, scales: Tensor, settings: dict[str, Any]) -> Tensor:
    """FP8, or FP4 with two codes in each byte of a row."""
    weight = codes.float()
    if codes.dtype == torch.uint8:
        weight = torch.tensor(E2M1)[torch.stack([codes % 16, codes // 16], 2).flatten(1).int()]
    scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
    for side, block in enumerate(settings.get("weight_block_size") or (128, 128)):
        size, count = weight.shape[side], scales.shape[side]
        scales = scales.repeat_interleave(block if -(-size // block) == count else size // count, side)
    return weight * scales[: weight.shape[0], : weight.shape[1]]


def _take_stack(parts: dict[str, Tensor], stack: str, settings: dict[str, Any]) -> Tensor:
    """The experts of one tensor, lying as they are stored. Their scales leave `parts`."""
    own = {name.removeprefix(f"{stack}_"): parts.pop(name) for name in list(parts) if name.startswith(f"{stack}_")}
    codes, scales = parts[stack], next(own[name] for name in ("scale_inv", "weight_scale", "scale") if name in own)
    if codes.dtype == torch.uint8:  # ModelOpt packs a transposed stack along its middle side
        scales = scales * own["weight_scale_2"].view(-1, 1, 1)
        if scales.shape[1] != codes.shape[1]:
            return torch.stack([_scaled_floats(a.T, b.T, settings).T for a, b in zip(codes, scales, strict=True)])
    if scales.numel() == 1:
        scales = scales.view(1).expand(len(codes))
    if scales[0].numel() == codes.shape[2] != codes.shape[1]:  # one for each output of a transposed stack
        scales = scales.view(len(codes), 1, -1)
    return torch.stack([_scaled_floats(a, b, settings) for a, b in zip(codes, scales, strict=True)])


def _gptq_or_awq(parts: dict[str, Tensor], settings: dict[str, Any]) -> Tensor:
    """[in, out]."""
    scales, words, zero_words = parts["scales"], parts["qweight"], parts["qzeros"]
    bits = 32 * zero_words.shape[1] // scales.shape[1]
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)

    def fields(words: Tensor) -> Tensor:
        unpacked: Tensor = (words[..., None] >> shifts) & (2**bits - 1)
        return unpacked.flatten(1)

    keys = ("packing_format", "checkpoint_format", "format") if "awq" not in settings["quant_method"] else ()
    layout = next(filter(None, map(settings.get, keys)), settings["quant_method"])
    if "awq" in layout:
        shifts = shifts[AWQ_PLACES]
        codes = fields(words)
    else:
        codes = fields(words.T).T
    if layout.endswith("gptq"):  # the first version, whose zeros are stored less one
        zero_words = zero_words + int((1 << shifts).sum())
    size = settings.get("group_size", settings.get("q_group_size", 128))
    if size < 0 or -(-len(codes) // size) != len(scales):  # this layer has a size of its own
        size = len(codes) // len(scales)
    groups = parts.get("g_idx", torch.arange(len(codes)) // size).long()
    weight: Tensor = (codes - fields(zero_words)[groups]) * scales[groups]
    return weight


def _compressed_tensors(layer: str, parts: dict[str, Tensor], settings: dict[str, Any]) -> Tensor:
    try:
        from compressed_tensors.compressors import unpack_from_int32
        from compressed_tensors.quantization import QuantizationArgs, dequantize
        from compressed_tensors.utils.match import match_name
    except ImportError:
        raise ValueError("To verify this checkpoint, run: pip install 'compressed-tensors>=0.20'") from None

    schemes = {target: group["weights"] for group in settings["config_groups"].values() for target in group["targets"]}
    targets = [target for target in sorted(schemes, key=lambda t: ("re:" in t, t)) if match_name(layer, target)]
    classes = ["Embedding", "Linear"] if "embed" in layer else ["Linear"]
    target = next(target for target in [*targets, *classes, *schemes] if target in schemes)
    arguments = QuantizationArgs(**schemes[target] | {"actorder": None})
    scales, zeros = parts["weight_scale"], None if arguments.symmetric else parts["weight_zero_point"]
    if (codes := parts.get("weight")) is None:
        codes = unpack_from_int32(parts["weight_packed"], arguments.num_bits, parts["weight_shape"])
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = unpack_from_int32(zeros, arguments.num_bits, scales.shape, packed_dim=0)
    # The library no longer reads weight_g_idx, so it is given the columns sorted by their groups.
    order = parts.get("weight_g_idx", torch.arange(codes.shape[1])).argsort(stable=True)
    weight: Tensor = dequantize(codes.float()[:, order], scales, zeros, arguments)
    return weight[:, order.argsort()]
