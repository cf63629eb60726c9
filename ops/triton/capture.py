"""CUDA graphs. All of a process's share one memory pool, so a result holds only until the next replay of any."""

import gc
import weakref
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor

_graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()


class Replay:
    """One graph, or several with the host's own work between them.

    The pieces are replayed in the order of their capture, so what one leaves in the pool is there for the next.
    """

    def __init__(self, forward: Callable[[], Tensor]) -> None:
        self._forward = forward  # keeps alive the inputs whose addresses the graph holds
        self._pieces: list[Callable[[], None]] = []
        self._capturing = ExitStack()

    def capture(self) -> None:
        collecting = gc.isenabled()
        gc.disable()  # a dead graph that is collected during a capture spoils it
        try:
            with self._capturing:
                self._begin_graph()
                self._result = self._forward()
        finally:
            if collecting:
                gc.enable()

    def cut(self, task: Callable[[], None]) -> None:
        """During `capture`: end the graph here, and have each replay call `task` before the next one."""
        self._capturing.close()
        self._pieces.append(task)
        self._begin_graph()

    def _begin_graph(self) -> None:
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other in _graphs), None)  # a pool ends with the last graph that uses it

        def keep(error_type: type[BaseException] | None, *_: object) -> None:
            if error_type is None:  # only a graph that is complete has a pool to share
                _graphs.add(graph)
                self._pieces.append(graph.replay)

        self._capturing.push(keep)
        # NCCL has threads too.
        self._capturing.enter_context(torch.cuda.graph(graph, pool, capture_error_mode="thread_local"))

    def __call__(self) -> Tensor:
        for piece in self._pieces:
            piece()
        return self._result
