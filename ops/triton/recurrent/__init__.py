"""Recurrent layers: the convolution, and the scan token by token or in chunks."""

from tercet.ops.triton.recurrent.chunks import chunking_for
from tercet.ops.triton.recurrent.convolution import convolve
from tercet.ops.triton.recurrent.stepwise import scan

__all__ = ["chunking_for", "convolve", "scan"]
