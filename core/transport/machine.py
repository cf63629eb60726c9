"""The CPUs and the memory that this process may really use, which in a container are fewer than the
host's.

Limits come from control groups (cgroups), of version 1 or 2. A process is bound by its own group
and by every group above it. psutil does not read them, and loky reads only the CPU quota of the top
group, so they are read here.
"""

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")
GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's


def usable_cpus() -> int:
    """How many threads can run at once.

    A quota is rounded down, because threads that exceed it are all stalled.
    """
    counts = [os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():  # without a quota, it is "max" or -1
                counts.append(int(quota) // int(period))
    return max(1, min(counts))


def available_memory() -> int:
    """In bytes. Cached files count as free, since the kernel drops them."""
    amounts: list[int] = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        stats = _table(group / "memory.stat")
        if usage := _words(group / "memory.current"):  # version 2, where a process past memory.high is throttled
            words = _words(group / "memory.max") + _words(group / "memory.high")
            cached = stats.get("active_file", 0) + stats.get("inactive_file", 0)
        elif usage := _words(group / "memory.usage_in_bytes"):
            words = [*_words(group / "memory.limit_in_bytes"), str(stats.get("hierarchical_memory_limit"))]
            cached = stats.get("total_active_file", 0) + stats.get("total_inactive_file", 0)
        else:
            continue
        amounts += [max(0, int(limit) - int(usage[0]) + cached) for limit in words if limit.isdigit()]
    return min(amounts)


def has_gpu_driver() -> bool:
    """For a process that must not load CUDA to find out."""
    return any(map(os.path.exists, GPU_DRIVERS))


def release_freed_memory() -> None:
    """glibc would keep it for this process, and after a model has loaded it may be 100 MB."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group for a controller, and of the groups above it that it can see."""
    paths = {}  # by the type of file system
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = Path(path)
    for line in _read(ROOT / "proc/self/mountinfo").splitlines():
        _, _, _, top, mount_point, *_, kind, _, options = line.split(" ")
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            top = top.replace(r"\134", "\\").replace(r"\040", " ")
            # A container often has only its own part of the tree mounted, and `top` is where that
            # begins.
            own = Path()
            if paths[kind].is_relative_to(top):
                own = paths[kind].relative_to(top)
            yield from (ROOT / mount_point.lstrip("/") / group for group in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}
