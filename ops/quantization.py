"""What `quantization="int8"` does to a matrix, the same for every back end."""

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 64  # inputs that share a scale
SLICE = 1 << 18  # weights quantised at once, which keeps the float32 copies small


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[out, in] -> int8 [out, in] within ±127, and float32 scales [out, ceil(in / GROUP)]. Both are contiguous."""
    parts = [_quantize_rows(rows) for rows in weight.split(max(SLICE // weight.shape[1], 1))]
    return torch.cat([steps for steps, _ in parts]).contiguous(), torch.cat([scales for _, scales in parts])


def _quantize_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = weight.shape
    groups = F.pad(weight.float(), (0, -columns % GROUP)).reshape(rows, -1, GROUP)
    scales = groups.abs().amax(-1, keepdim=True) / 127
    steps = (groups / scales.clamp(min=torch.finfo(torch.float32).tiny)).round_().to(torch.int8)
    return steps.flatten(1)[:, :columns], scales.squeeze(-1).contiguous()


def dequantize(steps: Tensor, scales: Tensor) -> Tensor:
    """The float32 [out, in] matrix that a result of `quantize` stands for."""
    return steps * scales.repeat_interleave(GROUP, dim=1)[:, : steps.shape[1]]
