"""Copies of cached blocks and recurrent states outside the pools: in host memory, or in a folder.

The core says what to copy (`core/scheduling/saves.py`) and what to bring back (`fetches.py` there).
An entry is the opaque bytes of one block or one row of state, under its name in the prefix cache, so
windows, hybrids, salts and adapters need nothing of their own here. Each worker keeps its own part
of every entry, and a hit needs all parts.

Entries are copied when they are cached, and not when they are evicted. By then a step is waiting for
the block, and a server that is killed evicts nothing.
"""

from tercet.workers.offload.offloader import Offloader
from tercet.workers.offload.setup import start_offloader

__all__ = ["Offloader", "start_offloader"]
