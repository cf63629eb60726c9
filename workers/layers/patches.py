"""Convolutions whose stride is their size, as linear layers."""

from torch import Tensor


def tiles(grid: Tensor, height: int, width: int) -> Tensor:
    """[rows, columns, channels] -> [tiles, height * width * channels], row by row. Ragged edges are dropped."""
    rows, columns = grid.shape[0] // height, grid.shape[1] // width
    cut = grid[: rows * height, : columns * width].reshape(rows, height, columns, width, -1)
    return cut.transpose(1, 2).reshape(rows * columns, -1).contiguous()


def tile_matrix(kernel: Tensor) -> Tensor:
    """[out, channels, height, width] -> the matrix that does to `tiles` what this convolution does at its stride."""
    return kernel.permute(0, 2, 3, 1).flatten(1)
