"""Copies of cached blocks and recurrent states outside the pools: in host memory, or in a folder."""

from tercet.workers.offload.offloader import Offloader
from tercet.workers.offload.setup import start_offloader

__all__ = ["Offloader", "start_offloader"]
