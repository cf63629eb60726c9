"""Readers of quantised checkpoints. Each fills the one form of `ops.quantization`."""
