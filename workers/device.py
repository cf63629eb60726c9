"""A worker's device, and what it can use of it."""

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


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0) + int(os.environ.get("LOCAL_RANK", 0))
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"A worker needs cuda:{index}, but torch finds {count} CUDA devices.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
