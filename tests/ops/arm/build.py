"""Puts Debian's Python for Arm in build/arm, without installing it, and compiles the kernels for it."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
SYSTEM = ROOT / "build/arm/system"
PACKAGES = [
    r"^python3\.[0-9]+-minimal$",
    r"^libpython3\.[0-9]+-(minimal|stdlib|dev)$",
    "libexpat1",
    "libffi8",
    "zlib1g",
]
COMPILERS = {"gcc": "aarch64-linux-gnu-gcc", "clang": "clang --target=aarch64-linux-gnu"}


def fetch_python():
    """apt gets lists of its own, so the machine's are left as they are."""
    if SYSTEM.exists():
        return
    state = SYSTEM.with_name("apt")
    (state / "lists/partial").mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    settings = ["APT::Architecture=arm64", "APT::Architectures=arm64", f"Dir::State={state}", f"Dir::Cache={state}"]
    apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in [*settings, f"Dir::State::status={state}/status"])]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "download", *PACKAGES], cwd=state, check=True)
    for package in state.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, state / "unpacked"], check=True)
    (state / "unpacked").rename(SYSTEM)


def build_kernels(compiler, optimization, source=ROOT):
    """Builds as an install would, but that a warning fails. Returns the folder of the extension."""
    fetch_python()
    folder = source / "build/arm" / f"{compiler}{optimization}"
    folder.mkdir(parents=True, exist_ok=True)
    headers = f"-I{next(SYSTEM.glob('usr/include/python3*'))} -idirafter {SYSTEM}/usr/include"
    wrapper = folder / "cc"  # the level has to come after the build's own, which CFLAGS do not
    wrapper.write_text(f'#!/bin/sh\nexec {COMPILERS[compiler]} {headers} "$@" {optimization} -Werror\n')
    wrapper.chmod(0o755)
    tools = {"CC": str(wrapper), "LDSHARED": f"{COMPILERS['gcc']} -shared", "CFLAGS": ""}
    command = [sys.executable, "setup.py", "-q", "build_ext", "--build-lib", folder, "--build-temp", folder]
    subprocess.run(command, cwd=source, env=os.environ | tools, check=True)
    extension = folder / "tercet/ops/cpu/_kernels.abi3.so"
    newest = max(path.stat().st_mtime for path in source.glob("ops/cpu/csrc/**/*.[ch]"))
    if not extension.exists() or extension.stat().st_mtime < newest:  # setup.py goes on without it
        raise SystemExit(f"The kernels do not compile for Arm with {compiler}.")
    return extension.parent
