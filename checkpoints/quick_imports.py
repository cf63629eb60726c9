"""Shortens the import of transformers, of which most processes need only a tokenizer. What it can do stays the same.

Two of its modules are adjusted as they load. This may happen in a user's own program, so that program must get the
same results from them, and a release of transformers that differs must only import more slowly.

- `modeling_rope_utils` is the one module on the way to a tokenizer that imports torch, which would cost a frontend
  seconds and 130 MB. It uses torch only inside functions, so it gets a stand-in. It gets torch itself as soon as
  anything imports that, because `torch.compile` cannot trace the stand-in.
- `import_utils` reads the source of every model to list its names. It splits each file into lines for that, and does
  it all twice, because its cache is smaller than the number of models. That takes half as long as importing torch.
  The shortcut relies on how two functions work, so it is taken only in releases where they have been read.
"""

import builtins
import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

ROPE_UTILS = "transformers.modeling_rope_utils"
IMPORT_UTILS = "transformers.utils.import_utils"
KNOWN_RELEASES = ("5.24.", "5.25.", "5.26.", "5.27.")


class DeferredTorch:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("torch"), name)


class DeferringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)

        def import_but_torch(name: str, *details: Any) -> Any:
            names["__builtins__"] = vars(builtins)  # which its functions get. Only the module's body keeps the copy
            if name == "torch" and name not in sys.modules:
                return DeferredTorch()
            return builtins.__import__(name, *details)

        names["__builtins__"] = vars(builtins) | {"__import__": import_but_torch}
        super().exec_module(module)


class ListingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if not vars(sys.modules["transformers"]).get("__version__", "").startswith(KNOWN_RELEASES):
            return
        names = vars(module)
        list_folder = names["create_import_structure_from_path"].__wrapped__
        read_exports = names["fetch__all__"]

        @functools.wraps(read_exports)
        def read_from_exports_on(file_content: str) -> Any:
            return read_exports(file_content[file_content.find("\n__all__") + 1 :])

        names["create_import_structure_from_path"] = functools.cache(list_folder)
        names["fetch__all__"] = read_from_exports_on


class TransformersFinder:
    """It is asked about every new module, and so also about torch's own as torch begins to load."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        _replace_stand_in()
        if (loader := LOADERS.get(name)) is None:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader:  # another tool's loader has its own work to do
            return None
        spec.loader = loader(name, spec.loader.path)
        return spec


LOADERS = {ROPE_UTILS: DeferringLoader, IMPORT_UTILS: ListingLoader}


@functools.cache
def shorten_transformers_import() -> None:
    """Call it before transformers is imported. Other tools' import hooks come first."""
    finders: list[Any] = sys.meta_path
    if PathFinder in finders:
        finders.insert(finders.index(PathFinder), TransformersFinder())


def _replace_stand_in() -> None:
    names = getattr(sys.modules.get(ROPE_UTILS), "__dict__", {})
    if type(names.get("torch")) is DeferredTorch and "torch" in sys.modules:
        names["torch"] = sys.modules["torch"]
