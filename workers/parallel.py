"""A worker's place among those that share a model, and the tensors that pass between them."""

import os
import socket
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Self
from urllib.parse import SplitResult, urlsplit

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from tercet.core.config import EngineConfig

LOOPBACK_HOSTS = (None, "localhost", "127.0.0.1", "::1")
PATIENCE = timedelta(days=1)  # for another worker, which may still be loading; it is the core that notices a lost one


@dataclass(frozen=True)
class Parallel:
    """The workers of a stage share each of its layers. The default is one worker, with no process group."""

    tensor_rank: int = 0
    tensor_size: int = 1
    stage: int = 0
    stages: int = 1
    group: "dist.ProcessGroup | None" = None  # this stage's workers

    @classmethod
    def start(cls, config: EngineConfig, rank: int, device: torch.device, init_method: str) -> Self:
        """Meet the others at a file:// or tcp:// address. `rank` is stage * tensor_parallel_size + tensor rank."""
        if config.num_workers == 1:
            return cls()
        url = urlsplit(init_method)
        if url.hostname in LOOPBACK_HOSTS:  # else both listen at the address of the host's name
            loopback = "lo" if sys.platform == "linux" else "lo0"
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        # Given the card, NCCL connects now, and not after loads that may take each worker a different time.
        backend, card = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        store = _store(url, rank, config.num_workers)
        dist.init_process_group(
            backend, store=store, world_size=config.num_workers, rank=rank, timeout=PATIENCE, device_id=card
        )
        size = config.tensor_parallel_size
        group, _ = dist.new_subgroups(size, timeout=PATIENCE)
        return cls(rank % size, size, rank // size, config.pipeline_parallel_size, group)

    @property
    def is_alone(self) -> bool:
        return self.tensor_size == self.stages == 1

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def unstaged(self) -> "Parallel":
        """This worker's place if the pipeline had one stage. It has no process group."""
        return Parallel(self.tensor_rank, self.tensor_size)

    def share(self, count: int, unit: int = 1) -> slice:
        """This worker's run of `count` things, each `unit` long. Where they are too few, neighbours hold the same."""
        first = count * self.tensor_rank // self.tensor_size
        last = max(first + 1, count * (self.tensor_rank + 1) // self.tensor_size)
        return slice(first * unit, last * unit)

    def layers(self, count: int) -> range:
        """This stage's layers. The last stage, which also has the output layer, never gets more than another."""
        if self.stages > count:
            raise ValueError(f"pipeline_parallel_size is {self.stages}, but sizes from 1 to {count} work here.")
        return range(-(-count * self.stage // self.stages), -(-count * (self.stage + 1) // self.stages))

    def sum(self, partial: Tensor) -> Tensor:
        """Add up the stage's partial results, in place."""
        if self.tensor_size > 1:
            dist.all_reduce(partial, group=self.group)
        return partial

    def gather(self, columns: Tensor, width: int) -> Tensor:
        """[rows, this worker's share of `width`] -> [rows, width]."""
        if self.tensor_size == 1:
            return columns
        padded = F.pad(columns, (0, -(-width // self.tensor_size) - columns.shape[1]))  # shares must be equally long
        parts = [torch.empty_like(padded) for _ in range(self.tensor_size)]
        dist.all_gather(parts, padded, group=self.group)
        ends = [width * rank // self.tensor_size for rank in range(self.tensor_size + 1)]
        return torch.cat([part[:, : ends[rank + 1] - ends[rank]] for rank, part in enumerate(parts)], dim=1)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite a contiguous `tensor` with that of the stage's first worker."""
        if self.tensor_size > 1:
            dist.broadcast(tensor, self.stage * self.tensor_size, group=self.group)
        return tensor

    def least(self, count: int, device: torch.device) -> int:
        """The smallest of all workers' `count`s. It waits for them."""
        if self.is_alone:
            return count
        counts = torch.tensor([count], device=device)
        dist.all_reduce(counts, dist.ReduceOp.MIN)
        return int(counts.item())

    def send(self, states: Tensor) -> None:
        """To the worker in the same place of the next stage."""
        dist.send(states, dist.get_rank() + self.tensor_size)

    def receive(self, states: Tensor) -> Tensor:
        dist.recv(states, dist.get_rank() - self.tensor_size)
        return states


def _store(url: SplitResult, rank: int, workers: int) -> Store:
    if url.hostname is None or url.port is None:
        return FileStore(url.path, workers)
    listener = None
    if rank == 0:  # left to itself, torch would listen on every interface
        family = socket.AF_INET6 if ":" in url.hostname else socket.AF_INET
        listener = socket.create_server((url.hostname, url.port), family=family).detach()
    return TCPStore(url.hostname, url.port, workers, rank == 0, master_listen_fd=listener)
