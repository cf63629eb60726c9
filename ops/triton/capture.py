"""CUDA graphs. All of a process's share one memory pool, so a result holds only until the next replay of any."""

import gc
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

_graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()


class Replay:
    def __init__(self, forward: Callable[[], Tensor]) -> None:
        self._forward = forward  # keeps alive the inputs whose addresses the graph holds
        # A first run compiles the kernels, which a capture could not. It stays off the capture's stream, so that
        # cuBLAS takes its workspace for that stream from the pool: torch frees it when any one graph ends, and only
        # the pool's memory outlasts that.
        forward()
        self._graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # a dead graph that is collected during a capture spoils it
        try:
            pool = next((other.pool() for other in _graphs), None)  # a pool ends with the last graph that uses it
            with torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"):  # NCCL has threads too
                self._result = forward()
        finally:
            if collecting:
                gc.enable()
        _graphs.add(self._graph)

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._result
