"""What model families are made of: `blocks` run, and a `Builder` makes them from a checkpoint's tensors."""

from tercet.workers.layers.blocks import Branch, Norm, Stack, Table
from tercet.workers.layers.builder import Builder, Matrix

__all__ = ["Branch", "Builder", "Matrix", "Norm", "Stack", "Table"]
