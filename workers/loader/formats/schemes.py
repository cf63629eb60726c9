"""What a checkpoint's `quantization_config` says about its tensors, and the refusal of what cannot be run.

A config may give each layer other settings, by patterns over their names. Those patterns are not matched here: a
layer's tensors show which of the config's settings it has.
"""

import re
from collections.abc import Callable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from tercet.core.wording import describe
from tercet.ops.quantization import RUN

WHOLE = 1 << 62  # the side of a block that spans its matrix
BITS = (4, 8)
NVFP4_GROUP = 16
Block = tuple[int, int]  # the rows and the columns that share a scale
E4M3 = re.compile(r"(torch\.)?((float8|fp8|f8)_?)?e4m3(fn)?", re.IGNORECASE)  # e4m3fnuz is another type
# "gptq" stores each zero less one, and "gptq_v2" does not. "rows" is the [out, in] layout of the other formats.
Packing = Literal["gptq", "gptq_v2", "awq", "rows"]
AUTO_ROUND_PACKINGS: dict[str, Packing] = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)
MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "NVFP4", "W4A16_NVFP4")


class Scheme(Struct, frozen=True):
    method: str
    packing: Packing
    bits: set[int]
    blocks: set[Block]
    needs_zeros: bool = False  # every quantised layer is asymmetric
    fp8_inputs: set[Block] = set()  # the blocks of the FP8 layers whose activations are declared to be FP8 too
    has_nvfp4: bool = False  # its blocks are always the same, and are not among the `blocks`


class UnsupportedSchemeError(ValueError):
    """Its text names a feature."""


class LayerSettings(Struct):
    bits: int | None = None
    group_size: int | None = None
    data_type: str = "int"


class GroupedConfig(Struct):
    """The fields of GPTQ, AWQ and auto-round, which took them from each other."""

    bits: int = 4
    group_size: int = 128
    data_type: str = "int"
    dynamic: dict[str, LayerSettings | bool] | None = None
    extra_config: dict[str, LayerSettings] | None = None
    checkpoint_format: str | None = None
    format: str | None = None
    version: str | None = None
    packing_format: str | None = None
    pack_dtype: str = "int32"


class TensorSettings(Struct):
    """Of weights or of activations."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None


class ConfigGroup(Struct):
    weights: TensorSettings | None = None
    input_activations: TensorSettings | None = None
    format: str | None = None


class CompressedTensorsConfig(Struct):
    config_groups: dict[str, ConfigGroup] = {}
    format: str = "dense"
    sparsity_config: dict[str, Any] | None = None


class FP8Config(Struct):
    weight_block_size: tuple[int, int] | None = (128, 128)
    fmt: str | None = None
    activation_scheme: str | None = "dynamic"


class ModelOptLayer(Struct):
    quant_algo: str | None = None  # None where only the KV cache is quantised
    group_size: int | None = None


class ModelOptConfig(ModelOptLayer):
    quantized_layers: dict[str, ModelOptLayer] = {}
    config_groups: dict[str, ConfigGroup] = {}


def read_scheme(model: str, config: Any) -> Scheme:
    """`config` is a quantization_config."""
    method = _method_of(config)
    if method not in READERS or not isinstance(config, dict):
        raise ValueError(
            f"{model} is quantised with {method:.40}, which is not supported. These are: GGUF, {', '.join(READERS)}. "
            "Or load the original, with quantization='int8' if memory is short."
        )
    try:
        for key in ("rotation", "rotation_config", "hadamard_config", "transform_config", "adapter"):
            _require(not config.get(key), f"a transform or an adapter ({key})")
        scheme = READERS[method](method, config)
        for bits in scheme.bits:
            _require(bits in BITS, f"{bits}-bit weights; 4 and 8 bits are supported")
        for rows, columns in scheme.blocks:
            _require(rows > 0 and columns > 0, f"blocks of {rows} by {columns} weights")
            _require(columns % RUN == 0, f"groups of {columns} weights; multiples of {RUN} are supported")
    except msgspec.ValidationError as error:
        raise ValueError(f"The quantization_config of {model} is wrong: {describe(error)}") from None
    except UnsupportedSchemeError as feature:
        raise ValueError(
            f"This kind of {method} checkpoint is not supported: {model} has {feature}. "
            "Load another quantisation of the model, or the original."
        ) from None
    return scheme


def _method_of(config: Any) -> str:
    if not isinstance(config, dict):
        return str(config).lower()
    method = str(config.get("quant_method") or "").lower().replace("_", "-")
    if method.startswith("modelopt") or (not method and ("quant_algo" in config or "producer" in config)):
        return "modelopt"
    if method in READERS:
        return method
    return str(config.get("quant_method") or "an unnamed method")


def _require(condition: bool, feature: str) -> None:
    if not condition:
        raise UnsupportedSchemeError(feature)


def _grouped(method: str, given: dict[str, Any]) -> Scheme:
    old_names = {"w_bit": "bits", "q_group_size": "group_size"}
    config = msgspec.convert({old_names.get(key, key): value for key, value in given.items()}, GroupedConfig)
    packings: dict[str, Packing]
    if method == "gptq":
        packings = {"gptq": "gptq", "gptq_v2": "gptq_v2"}
        layout = "marlin" if given.get("is_marlin_format") else config.checkpoint_format or config.format or "gptq"
    elif method == "awq":
        packings = {"gemm": "awq"}
        layout = "llm-awq" if given.get("backend") == "llm-awq" else config.version or config.format or "gemm"
    else:
        packings, layout = AUTO_ROUND_PACKINGS, config.packing_format or "none"
    _require(layout.lower() in packings, f"the layout {layout!r:.40}; these are supported: {', '.join(packings)}")
    _require(config.pack_dtype.endswith("int32"), f"weights packed in {config.pack_dtype:.40}")

    exceptions = [*(config.dynamic or {}).values(), *(config.extra_config or {}).values()]
    layers = [LayerSettings(config.bits, config.group_size, config.data_type)]
    layers += [layer for layer in exceptions if isinstance(layer, LayerSettings) and (layer.bits or 0) < 16]
    for layer in layers:
        _require(layer.data_type.startswith("int"), f"weights of the type {layer.data_type:.40}")
    bits = {layer.bits for layer in layers if layer.bits is not None}
    _require(packings[layout.lower()] != "awq" or bits == {4}, "AWQ weights of other than 4 bits")
    sizes = {layer.group_size for layer in layers if layer.group_size is not None}
    return Scheme(method, packings[layout.lower()], bits, {(1, WHOLE if size == -1 else size) for size in sizes})


def _compressed_tensors(method: str, given: dict[str, Any]) -> Scheme:
    config = msgspec.convert(given, CompressedTensorsConfig)
    sparsity = (config.sparsity_config or {}).get("format", "dense")
    _require(sparsity == "dense", f"sparse weights ({sparsity!s:.40})")
    bits, blocks, symmetries, has_nvfp4 = set(), set(), set(), False
    with_fp8_inputs: set[Block] = set()
    without: set[Block] = set()
    for group in config.config_groups.values():
        if (weights := group.weights) is None:
            continue
        layout = group.format or config.format
        _require(
            layout in (*COMPRESSED_FORMATS, "mixed-precision"),
            f"the format {layout!r:.40}; these are supported: {', '.join(COMPRESSED_FORMATS)}",
        )
        _require(weights.type == "int" or weights.symmetric, "float weights with zero points")
        symmetries.add(weights.symmetric)
        if weights.type != "int" and weights.num_bits == 4:
            is_packed = layout.startswith(("nvfp4", "mxfp4", "mixed"))
            _require(is_packed and weights.group_size in (NVFP4_GROUP, RUN), "4-bit float weights of an unknown kind")
            if weights.group_size == NVFP4_GROUP:
                has_nvfp4 = True
                continue
        block = _block_of(weights)
        bits.add(weights.num_bits)
        blocks.add(block)
        if _is_fp8(weights) and _is_fp8(group.input_activations):
            with_fp8_inputs.add(block)
        elif _is_fp8(weights):
            without.add(block)
    return Scheme(method, "rows", bits, blocks, symmetries == {False}, with_fp8_inputs - without, has_nvfp4)


def _block_of(weights: TensorSettings) -> Block:
    size = weights.group_size or 0
    strategy = weights.strategy or ("group" if size > 0 else "channel" if size else "tensor")
    strategies = {
        "tensor": (WHOLE, WHOLE),
        "channel": (1, WHOLE),
        "group": (1, size),
        "block": weights.block_structure or (0, 0),
    }
    _require(strategy in strategies, f"the strategy {strategy!r:.40}")
    return strategies[strategy]


def _is_fp8(settings: TensorSettings | None) -> bool:
    return settings is not None and settings.type == "float" and settings.num_bits == 8


def _fp8(method: str, given: dict[str, Any]) -> Scheme:
    config = msgspec.convert(given, FP8Config)
    kind = config.fmt or "e4m3"
    _require(bool(E4M3.fullmatch(kind)), f"weights of the type {kind:.40}; e4m3 is supported")
    blocks = {config.weight_block_size or (1, WHOLE), (WHOLE, WHOLE)}
    has_fp8_inputs = str(config.activation_scheme).lower() in ("dynamic", "static")
    return Scheme(method, "rows", {8}, blocks, fp8_inputs=blocks if has_fp8_inputs else set())


def _modelopt(method: str, given: dict[str, Any]) -> Scheme:
    """hf_quant_config.json has its settings under "quantization", and config.json has them at the top."""
    config = msgspec.convert(given.get("quantization", given), ModelOptConfig)
    layers: list[ModelOptLayer] = [config]
    if str(config.quant_algo).upper() == "MIXED_PRECISION":
        layers = list(config.quantized_layers.values())
        _require(bool(layers), "mixed precision without quantized_layers")
    stated = [group.weights.block_structure for group in config.config_groups.values() if group.weights]
    blocks: set[Block] = set()
    fp8_inputs: set[Block] = set()
    has_nvfp4 = False
    for layer in layers:
        if layer.quant_algo is None:
            continue
        algorithm = layer.quant_algo.upper()
        _require(
            algorithm in MODELOPT_ALGORITHMS,
            f"the algorithm {algorithm!r:.40}; these are supported: {', '.join(MODELOPT_ALGORITHMS)}",
        )
        if algorithm.endswith("NVFP4"):
            _require(layer.group_size in (None, NVFP4_GROUP), f"NVFP4 in groups of {layer.group_size}")
            has_nvfp4 = True
        elif algorithm == "FP8_PB_WO":  # "weights only"
            side = layer.group_size or 128
            blocks |= set(filter(None, stated)) or {(side, side)}
        elif algorithm == "MXFP8":
            blocks.add((1, RUN))
        else:
            fp8_inputs.add((WHOLE, WHOLE) if algorithm == "FP8" else (1, WHOLE))
    return Scheme(method, "rows", {8}, blocks | fp8_inputs, fp8_inputs=fp8_inputs, has_nvfp4=has_nvfp4)


READERS: dict[str, Callable[[str, dict[str, Any]], Scheme]] = {
    "gptq": _grouped,
    "awq": _grouped,
    "auto-round": _grouped,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": lambda method, _: Scheme(method, "rows", {4}, {(1, RUN)}),  # of gpt-oss's experts
}
