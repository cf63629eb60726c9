"""Readers of quantised checkpoints. Each fills the one form of `ops.quantization`.

That form can be sliced and joined like a float matrix, so models and parallelism know no formats. A
reader moves the stored bytes to the model's device and unpacks them there. A back end then packs
each matrix at about its size on disk, and picks the kernel by the matrix.

GGUF's metadata is read in `checkpoints/gguf/`, because the frontend needs it too and imports no
`ops`.
"""
