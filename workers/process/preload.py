"""What every worker imports, for the fork server to import once. Nothing here may start a thread or touch a device."""

import importlib

from tercet.checkpoints.quick_imports import shorten_transformers_import

MODULES = ("tercet.workers.process.link", "tercet.workers.process.worker", "transformers.models.auto.tokenization_auto")

shorten_transformers_import()
for name in MODULES:
    importlib.import_module(name)
