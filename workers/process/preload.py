"""What every worker imports, for the fork server to import once. Nothing here may start a thread or touch a device."""

import importlib
import os

import numpy.random
import torch

from tercet.checkpoints.quick_imports import shorten_transformers_import

MODULES = ("tercet.workers.process.link", "tercet.workers.process.worker")


def reseed() -> None:
    """Or a user's logits processor would draw the same numbers in every worker. Python's `random` sees to itself."""
    torch.default_generator.seed()
    numpy.random.seed()


shorten_transformers_import()
for name in MODULES:
    importlib.import_module(name)
os.register_at_fork(after_in_child=reseed)
