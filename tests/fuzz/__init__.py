"""Fuzzers for the parsers that Tercet has written itself. `make fuzz` runs them.

Each is a module with a function `attempt(rng, folder)`. That makes one input from `rng` alone, gives it to the parser,
and returns a word for what became of it. Anything that it raises is a finding.
"""

import importlib
import random
import tempfile
from pathlib import Path

PARSERS = ("gguf", "replies", "offload", "messages")


def attempt(parser, seed):
    with tempfile.TemporaryDirectory(prefix="tercet-fuzz-") as folder:
        return importlib.import_module(f"tests.fuzz.{parser}").attempt(random.Random(seed), Path(folder))
