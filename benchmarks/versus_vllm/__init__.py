"""Tercet beside vLLM on one card. docs/gpu.md has the method and the figures."""
