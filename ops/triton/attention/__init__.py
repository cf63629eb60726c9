"""Paged attention: how a step's work is shared among programs, and the kernels that do it."""
