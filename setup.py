"""Builds the CPU kernels. Without a C compiler the install still succeeds, and runs on the reference back end."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "tercet.ops.cpu._kernels",
    sources=sorted(glob("ops/cpu/csrc/*.c")),
    depends=sorted(glob("ops/cpu/csrc/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    # Contraction is off because a compiler that fused some copies of a sum, and not others, would change its bits.
    extra_compile_args=["-std=gnu11", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"],
    libraries=["m", "pthread"],
    py_limited_api=True,
    optional=True,
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
