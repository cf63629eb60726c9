"""What model families are made of: `modules` run, and a `Builder` makes them from a checkpoint's tensors."""

from tercet.workers.layers.builder import Builder, Matrix
from tercet.workers.layers.modules import Branch, Embedding, Norm, Stack

__all__ = ["Branch", "Builder", "Embedding", "Matrix", "Norm", "Stack"]
