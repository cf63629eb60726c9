"""Keeps torch out of a process that needs only transformers' tokenizers, where it would take seconds and 130 MB.

On the way to a tokenizer, one module of transformers imports torch, and uses it only inside functions that no
tokenizer calls. That module is given a stand-in, which imports torch when it is first used. No other module sees
the stand-in, so transformers works in full afterwards.
"""

import builtins
import importlib
import importlib.util
import sys
from typing import Any

IMPORTER = "transformers.modeling_rope_utils"


class DeferredTorch:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("torch"), name)


def defer_torch() -> None:
    """Call it before importing a class from transformers."""
    if "torch" in sys.modules or IMPORTER in sys.modules:
        return
    spec = importlib.util.find_spec(IMPORTER)
    if spec is None or spec.loader is None:
        return
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
    spec.loader.exec_module(module)
    sys.modules.setdefault(IMPORTER, module)  # only now, so that no other thread finds half of it


def _import(name: str, *details: Any) -> Any:
    if name == "torch":
        return DeferredTorch()
    return builtins.__import__(name, *details)
