"""One small set of operations, in three back ends: reference (torch), cpu (C) and triton."""

import logging
import os
from importlib.machinery import PathFinder
from pathlib import Path

import torch

from tercet.ops.host import Host
from tercet.ops.interface import (
    Activation,
    GroupedWeight,
    JoinedWeight,
    Layout,
    LowRank,
    Recurrence,
    Router,
    Routes,
    Scaled,
    StateLayout,
    Values,
    Weight,
)
from tercet.ops.kv_types import UNSCALED, KVScales
from tercet.ops.reference import Ops

__all__ = [
    "UNSCALED",
    "Activation",
    "GroupedWeight",
    "JoinedWeight",
    "KVScales",
    "Layout",
    "LowRank",
    "Ops",
    "Recurrence",
    "Router",
    "Routes",
    "Scaled",
    "StateLayout",
    "Values",
    "Weight",
    "attach_host",
    "cpu_multiplies_bfloat16",
    "load_ops",
]

log = logging.getLogger(__name__)


def load_ops(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    *,
    deterministic: bool = False,
    quantization: str | None = None,
    kv_dtype: torch.dtype | None = None,
) -> Ops:
    """The named back end; for "auto", the fastest one that this device has."""
    built = _has_c_kernels()
    if backend == "auto":
        backend = "triton" if device.type == "cuda" else "cpu" if built else "reference"
        if backend == "reference":
            log.warning("The C kernels are not built, so this runs several times slower. Reinstall with a C compiler.")
    if backend == "triton":
        if device.type == "cpu":
            os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
        from tercet.ops.triton import TritonOps

        return TritonOps(device, dtype, deterministic=deterministic, quantization=quantization, kv_dtype=kv_dtype)
    if backend == "cpu":
        if device.type != "cpu" or not built:
            raise ValueError("ops_backend='cpu' needs device='cpu', and an install made with a C compiler.")
        from tercet.ops.cpu import CpuOps

        return CpuOps(device, dtype, quantization=quantization, kv_dtype=kv_dtype)
    if deterministic or quantization:
        raise ValueError("deterministic and quantization need the C or Triton kernels, not the reference back end.")
    return Ops(device, dtype, kv_dtype)


def attach_host(ops: Ops, quantization: str | None = None) -> None:
    """Give a GPU's back end the C kernels beside it. Triton's interpreter counts as a GPU."""
    if ops.device.type == "cpu" and ops.name != "triton":
        raise ValueError(
            "cpu_moe and n_cpu_moe leave the rest of the model to a GPU, but this engine runs all of it on the CPU. "
            "Unset them, or use a CUDA device and a build of torch for it."
        )
    if not _has_c_kernels():
        raise ValueError("cpu_moe and n_cpu_moe need the C kernels. Reinstall Tercet with a C compiler.")
    ops.host = Host(ops, load_ops("cpu", torch.device("cpu"), ops.model_dtype, quantization=quantization))


def cpu_multiplies_bfloat16() -> bool:
    """Whether the C kernels have products in bfloat16 for this processor. They do only where those are faster."""
    if not _has_c_kernels():
        return False
    from tercet.ops.cpu import _kernels

    return _kernels.variants(True)[0] != _kernels.variants(False)[0]


def _has_c_kernels() -> bool:
    # Sought by its path, because the package around it cannot be imported without it.
    return PathFinder.find_spec("_kernels", [str(Path(__file__).with_name("cpu"))]) is not None
