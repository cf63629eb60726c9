"""Giving one model the numbers of another of the same build."""

import functools
import types
from collections.abc import Collection
from typing import Any

import msgspec
from torch import Tensor

from tercet.ops import Weight
from tercet.workers.weights.objects import parts_of


def same_layout(old: Any, new: Any) -> bool:
    """Of two tensors or packed weights: whether they differ only in the numbers in their memory."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return (old.shape, old.stride(), old.dtype, old.device) == (new.shape, new.stride(), new.dtype, new.device)
    if type(old) is not type(new):
        return False
    if not isinstance(old, Weight | tuple):
        return bool(old == new)
    old_parts, new_parts = parts_of(old), parts_of(new)
    return old_parts.keys() == new_parts.keys() and all(map(same_layout, old_parts.values(), new_parts.values()))


class Transplant:
    """Copies tensors and floats, which are all that a model derives from its weights.

    Anything else stays as it is in the old model, as do the parts that it was given after it was built.
    """

    def __init__(self, untouched: Collection[object] = ()) -> None:
        """The `untouched` objects are never written to. Their counterparts take their places."""
        self.has_moved = False  # something that a captured graph may hold has been replaced
        self._untouched = set(map(id, untouched))
        self._done: dict[int, tuple[object, object, object]] = {}  # by the old one's id: it, the new one, the result

    def __call__(self, old: Any, new: Any) -> Any:
        """Returns what must stand in the place of `old`, which mostly is itself."""
        if old is new:
            return old
        if isinstance(new, float):
            return old if old == new else self._replaced(new)
        is_array = isinstance(new, Tensor | Weight)
        if not is_array and (type(old) is not type(new) or not parts_of(new)):
            return old
        if id(old) in self._untouched or id(new) in self._untouched:
            return self._replaced(new)
        if done := self._done.get(id(old)):
            _, counterpart, result = done
            if counterpart is new:
                return result
            if not isinstance(new, tuple):  # such as two tables that are no longer tied
                return self._replaced(new)
        self._done[id(old)] = old, new, old
        if isinstance(new, Tensor):
            result = self._tensor(old, new)
        elif is_array and not same_layout(old, new):
            result = self._replaced(new)
        else:
            result = self._container(old, new)
        self._done[id(old)] = old, new, result
        return result

    def _replaced(self, new: object) -> object:
        self.has_moved = True
        return new

    def _tensor(self, old: Any, new: Tensor) -> Any:
        if not new.numel():  # room for scratch work, which the old model may have grown
            return old
        if not same_layout(old, new):
            return self._replaced(new)
        if old.data_ptr() != new.data_ptr():
            old.copy_(new)
        return old

    def _container(self, old: Any, new: Any) -> Any:
        old_parts = parts_of(old)
        changed = {}
        for key, part in parts_of(new).items():
            if key in old_parts and (result := self(old_parts[key], part)) is not old_parts[key]:
                changed[key] = result
        if not changed:
            return old
        if isinstance(old, msgspec.Struct):
            return msgspec.structs.replace(old, **changed)
        if isinstance(old, tuple):
            return getattr(old, "_make", tuple)((old_parts | changed).values())
        if isinstance(old, functools.partial | types.MethodType | types.FunctionType):
            return new
        for key, result in changed.items():
            if isinstance(old, list | dict):
                old[key] = result
            else:
                object.__setattr__(old, key, result)
        return old
