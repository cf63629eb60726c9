"""Runs the tests of the C kernels on their build for Arm. Other arguments go to pytest."""

import argparse
import sys

import pytest

from tests.ops.arm.build import COMPILERS, ROOT, build_kernels
from tests.ops.arm.kernels import EmulatedKernels

FILES = ["test_cpu.py", "test_cpu_bfloat16.py", "test_cpu_mixers.py", "test_kv_types.py", "test_sparse.py"]
# qemu's names for the cores of Graviton 1 and 2, and for one with every extension.
OFFERED = {
    "cortex-a72": ["baseline"],
    "neoverse-n1": ["dotprod", "baseline"],
    "max": ["neon-bfloat16", "i8mm", "dotprod", "baseline"],
}
# These measure the host's memory, or are not about the C kernels.
IRRELEVANT = ("resident", "reuse_their_memory", "triton")
# All that the variants with extensions do not share with the baseline.
QUANTIZED = ("quantized", "overflow", "int8")
# A short run reaches each way to sum, and each function that is written for NEON.
QUICK_FOR_EXTENSIONS = ("overflow", "embed[dotprod-q3_k", "embed[dotprod-q8_0", "itself[i8mm-q4_k", "embed[i8mm-iq4_nl")
QUICK_FOR_BASELINE = ("overflow", "narrow_dtype", "test_draw[baseline-1027")


def mentions(name, words):
    return any(word in name for word in words)


class Selection:
    def __init__(self, quick):
        self.quick = quick

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if self.is_wanted(item.name)]

    def is_wanted(self, name):
        is_extension = "dotprod" in name or "i8mm" in name
        if mentions(name, IRRELEVANT) or (is_extension and not mentions(name, QUANTIZED)):
            return False
        if not self.quick or "neon-bfloat16" in name:
            return True
        return mentions(name, QUICK_FOR_EXTENSIONS if is_extension else QUICK_FOR_BASELINE)


def check_choice_of_variants(folder):
    for processor, expected in OFFERED.items():
        kernels = EmulatedKernels(folder, "-cpu", processor)
        offered = kernels.variants(True)
        kernels.close()
        if offered != expected:
            raise SystemExit(f"The processor {processor} is offered {offered}, and not {expected}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", choices=COMPILERS, default="gcc")
    parser.add_argument("--quick", action="store_true", help="optimise little, and run few tests")
    options, for_pytest = parser.parse_known_args()
    folder = build_kernels(options.compiler, "-Og" if options.quick else "-O2")
    check_choice_of_variants(folder)
    sys.modules["tercet.ops.cpu._kernels"] = kernels = EmulatedKernels(folder, "-cpu", "max,pauth=off,sve=off")
    files = [str(ROOT / "tests/ops" / name) for name in FILES]
    status = pytest.main(
        ["-q", "--noconftest", "-p", "no:cacheprovider", *files, *for_pytest], [Selection(options.quick)]
    )
    kernels.close()
    sys.exit(status)


main()
