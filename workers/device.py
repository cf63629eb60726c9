"""What a worker can use of its device."""

from pathlib import Path

import torch


def free_memory(device: torch.device) -> int | None:
    """In bytes, or None on a system that does not say."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if not (meminfo := Path("/proc/meminfo")).exists():
        return None
    free = int(meminfo.read_text().split("MemAvailable:")[1].split()[0]) * 1024
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    return free if limit == "max" else min(free, int(limit))
