"""Walking the objects that a model is made of."""

import functools
import types
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
from torch import Tensor

from tercet.ops import Ops
from tercet.workers.layers import Builder
from tercet.workers.loader.checkpoint import Checkpoint
from tercet.workers.loader.tensors import Tensors
from tercet.workers.models.base import ModelSource
from tercet.workers.parallel import Parallel

T = TypeVar("T")

# A model may refer to these, but they are no part of it.
SURROUNDINGS = (Builder, Checkpoint, ModelSource, Ops, Parallel, Tensors, type, types.ModuleType)


def parts_of(value: Any) -> dict[Any, Any]:
    """What it holds, by index, key or attribute."""
    if isinstance(value, (Tensor, *SURROUNDINGS)):
        return {}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if isinstance(value, types.FunctionType):
        return dict(enumerate(value.__closure__ or ()))
    if isinstance(value, types.CellType):
        return {"cell_contents": value.cell_contents} if value != types.CellType() else {}
    if isinstance(value, types.MethodType):
        return {"__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def objects_in(root: object, kind: type[T]) -> Iterator[T]:
    """Each of them once."""
    seen = {id(root): root}
    unvisited = [root]
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, kind):
            yield value
        for part in parts_of(value).values():
            if id(part) not in seen:
                seen[id(part)] = part
                unvisited.append(part)
