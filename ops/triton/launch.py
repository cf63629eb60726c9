# mypy: allow-untyped-decorators
"""What all kernels share: the options of a launch, and the first line of a kernel.

From Hopper on, a kernel is launched while the one before it still runs, which hides most of the gap between them.
"""

from functools import cache
from typing import Any

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@cache
def options() -> dict[str, Any]:
    """Multiplies and adds are not fused, as the compiler could fuse them differently from one row to the next."""
    return {"enable_fp_fusion": False, "launch_pdl": bool(cuda_capability_geq(9))}


@triton.jit
def wait_for_inputs() -> None:
    """Before this, a program may read only weights, and may neither write nor end."""
    if cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
