"""What model families are made of: modules that run, and a `Builder` that makes them from a checkpoint."""

from tercet.workers.layers.builder import Builder
from tercet.workers.layers.matrix import Matrix
from tercet.workers.layers.modules import Branch, Embedding, Norm
from tercet.workers.layers.stack import Stack

__all__ = ["Branch", "Builder", "Embedding", "Matrix", "Norm", "Stack"]
