"""Checks the GPU path and measures it, with random weights in real shapes. See docs/gpu.md."""
