"""The scales that a checkpoint has calibrated for a KV cache in E4M3."""

from tercet.ops.kv_types import KVScales
from tercet.workers.loader.tensors import Tensors

# What follows an attention layer's name, with k or v in place of the braces.
SPELLINGS = (
    "{0}_scale",  # llm-compressor and AutoFP8
    "{0}_proj.{0}_scale",  # ModelOpt
    "qkv_proj.{0}_scale",
    "{0}_proj.output_scale",  # older llm-compressor
    "kv_scale",  # older AutoFP8
)
LEAST, MOST = 2.0**-40, 2.0**40  # far beyond any calibration, and well within what float32 can multiply by


def read_kv_scales(tensors: Tensors, attention: str) -> KVScales:
    """Those of the layer that is named `attention`, or 1 where it has none."""
    return KVScales(_read_scale(tensors, attention, "k"), _read_scale(tensors, attention, "v"))


def _read_scale(tensors: Tensors, attention: str, part: str) -> float:
    for spelling in SPELLINGS:
        name = f"{attention}.{spelling.format(part)}"
        if (stored := tensors.find(name)) is None:
            continue
        scales = stored.float()
        if not scales.numel() or not ((scales >= LEAST) & (scales <= MOST)).all():
            raise ValueError(
                f"The tensor {name} should hold the KV cache's scale, but is zero, negative or out of range. "
                "Use another kv_cache_dtype than 'fp8', or calibrate the checkpoint again."
            )
        return float(scales.max())  # of one for each head, the largest clips none, and floats keep their precision
    return 1.0
