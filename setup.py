"""Builds the CPU kernels. Without a C compiler the install still succeeds, and runs on the reference back end."""

from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildSideBySide(build_ext):
    """Compiles the variants at once. setuptools runs only whole extensions in parallel."""

    def build_extension(self, extension):
        compile_files = self.compiler.compile

        def compile_each(sources, **options):
            with ThreadPoolExecutor() as threads:
                return list(threads.map(lambda source: compile_files([source], **options)[0], sources))

        self.compiler.compile = compile_each
        super().build_extension(extension)

    def get_ext_filename(self, fullname):
        """Python 3.15 would add the platform to the name, and the older ones that a wheel serves would miss it."""
        return fullname.replace(".", "/") + ".abi3.so"


kernels = Extension(
    "tercet.ops.cpu._kernels",
    sources=sorted(glob("ops/cpu/csrc/**/*.c", recursive=True)),
    depends=sorted(glob("ops/cpu/csrc/**/*.h", recursive=True)),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    # Contraction is off because a compiler that fused some copies of a sum, and not others, would change its bits.
    extra_compile_args=[
        "-std=gnu11",
        "-Wall",
        "-O2",
        "-g0",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-schedule-insns",  # on Arm, GCC would load so far ahead that a tile's sums leave the registers
        "-Wno-ignored-optimization-argument",  # Clang has no such pass
        "-fvisibility=hidden",
    ],
    libraries=["m", "pthread"],
    py_limited_api=True,
    optional=True,
)

setup(
    ext_modules=[kernels], cmdclass={"build_ext": BuildSideBySide}, options={"bdist_wheel": {"py_limited_api": "cp311"}}
)
