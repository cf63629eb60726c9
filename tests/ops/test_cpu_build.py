"""The C extension as it is built: from an sdist under AddressSanitizer with AMX emulated, and without a compiler."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.checkpoints import tiny_checkpoint

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# Checks as calls, not inline, compile five times faster.
SANITIZER = (
    "-fsanitize=address -fno-sanitize-address-use-after-scope --param asan-instrumentation-with-call-threshold=0"
)
# The sanitizer guards only what malloc returns, so here every weight and pool is an allocation of its own.
SANITIZED_RUN = """
import sys, numpy, pytest, torch
from tercet.ops import cpu
assert cpu._kernels.__file__.startswith(sys.argv[1]) and b"__asan_load" in open(cpu._kernels.__file__, "rb").read()
assert ("amx" in cpu._kernels.variants(True)) == ("avx512" in cpu._kernels.variants())
cpu.reserve = lambda size: numpy.empty(size, numpy.uint8)
cpu.Slabs.empty = lambda self, shape, dtype: torch.empty(shape, dtype=dtype)
sys.exit(pytest.main(["-qxs", "--noconftest", "-p", "no:cacheprovider", "-k", "not resident", *sys.argv[2:]]))
"""


def python(folder, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stderr


def build(kind, source, **environment):
    python(source, "-c", f"from setuptools import build_meta; build_meta.build_{kind}('dist')", **environment)
    return next((source / "dist").iterdir())


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    source = tmp_path_factory.mktemp("checkout") / "tercet"
    made = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info")
    shutil.copytree(ROOT, source, symlinks=True, ignore=made)
    return build("sdist", source)


def wheel_from(sdist, folder, **environment):
    subprocess.run(["tar", "-xf", sdist, "-C", folder, "--strip-components=1"], check=True)
    return zipfile.ZipFile(build("wheel", folder, **environment))


def test_without_a_compiler_it_installs_and_runs_and_says_that_it_is_slower(sdist, tmp_path):
    wheel_from(sdist, tmp_path, CC="false").extractall(site := tmp_path / "site")
    generate = ["-m", "tercet", "generate", tiny_checkpoint("llama"), "Hello", "--device", "cpu", "--max-tokens", "2"]
    said = python(site, *generate)
    assert "several times slower" in said and "reference back end" in said


def test_the_kernels_pass_their_tests_under_address_sanitizer(sdist, tmp_path):
    # -Og compiles three times faster. It has to come after the build's own -O2, which CFLAGS do not.
    # A warning fails this build, and not a user's.
    here = Path(__file__).parent
    (compiler := tmp_path / "cc").write_text(f'#!/bin/sh\nexec gcc "$@" -Og -Werror -include "{here}/emulated_amx.h"\n')
    compiler.chmod(0o755)
    wheel_from(sdist, tmp_path, CC=str(compiler), CFLAGS=SANITIZER).extractall(site := tmp_path / "site")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    runtime += " libstdc++.so.6"  # loaded later, the sanitizer would not find how to throw torch's exceptions
    tests = here / "test_cpu.py", here / "test_cpu_bfloat16.py"
    python(site, "-c", SANITIZED_RUN, site, *tests, LD_PRELOAD=runtime, ASAN_OPTIONS="detect_leaks=0")
