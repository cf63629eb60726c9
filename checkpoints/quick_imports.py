"""Shortens the import of transformers, of which most processes need only a tokenizer. What it can do stays the same.

Two of its modules are adjusted as they load. Where a release of transformers differs, the import is only slower.

- `modeling_rope_utils` is the one module on the way to a tokenizer that imports torch, which would cost a frontend
  seconds and 130 MB. It uses torch only inside functions, so it gets a stand-in that imports torch on first use.
- `import_utils` reads the source of every model to list its names. It splits each file into lines for that, and does
  it all twice, because its cache is smaller than the number of models. That takes half as long as importing torch.
"""

import builtins
import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


class DeferredTorch:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("torch"), name)


class DeferringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_but_torch}
        super().exec_module(module)


class ListingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        names = vars(module)
        if list_folder := getattr(names.get("create_import_structure_from_path"), "__wrapped__", None):
            names["create_import_structure_from_path"] = functools.cache(list_folder)
        if read_exports := names.get("fetch__all__"):
            names["fetch__all__"] = lambda source: read_exports(source[source.find("\n__all__") + 1 :])


class TransformersFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (loader := LOADERS.get(name)) is None:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = loader(name, spec.loader.path)
        return spec


LOADERS = {"transformers.modeling_rope_utils": DeferringLoader, "transformers.utils.import_utils": ListingLoader}


@functools.cache
def shorten_transformers_import() -> None:
    """Call it before transformers is imported."""
    sys.meta_path.insert(0, TransformersFinder())


def _import_but_torch(name: str, *details: Any) -> Any:
    if name == "torch" and name not in sys.modules:
        return DeferredTorch()
    return builtins.__import__(name, *details)
