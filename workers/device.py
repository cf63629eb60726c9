"""What a worker can use of its device."""

import os

import torch

from tercet.core.transport.machine import available_memory, usable_cpus


def free_memory(device: torch.device) -> int:
    """In bytes."""
    return available_memory() if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]


def share_cpus() -> None:
    """Take this worker's share of the usable CPUs, unless the user has set OMP_NUM_THREADS."""
    cpus = torch.get_num_threads()  # torch's own number leaves out hyperthreads
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal():
        threads = min(cpus, int(asked))  # in a fork, torch was imported without the variable
    else:
        threads = min(cpus, usable_cpus()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    torch.set_num_threads(max(1, threads))
