"""Recording a forward pass as a list of kernel calls, which can be replayed without Python."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tercet.ops.cpu.memory import Arena

if TYPE_CHECKING:
    from tercet.ops.cpu._kernels import Call


class Recording:
    """The calls of one forward pass, and the memory that they point into."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.calls: list[Call] = []
        self.storages: set[torch.UntypedStorage] = set()

    def add(self, call: "Call", arguments: Sequence[object]) -> None:
        self.calls.append(call)
        storages = (argument.untyped_storage() for argument in arguments if isinstance(argument, Tensor))
        self.storages.update(storage for storage in storages if not self.arena.holds(storage))


class ViewsOnly(TorchDispatchMode):
    """Refuses torch's own arithmetic. It would run once, on results not yet computed, and never be replayed."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import torch's compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            raise ValueError(
                f"The model's forward pass calls torch's {func}, which cannot be recorded and replayed. "
                "Use only the operations of `ops` and views, or set `capturable = False` on the model."
            )
        return func(*args, **(kwargs or {}))
