"""Numbers for the tests of caches in 8-bit floats."""

import math

import torch
from torch.testing import assert_close

from tercet.ops import KVScales

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
SCALES = KVScales(keys=0.013, values=0.005)  # under which the largest random values are clipped


def every_number(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def hard_to_round(dtype):
    """[tokens, 1, 64]: each finite number, each tie, their neighbours in float32, and what lies out of range."""
    numbers = every_number(dtype).float()
    numbers = numbers[numbers.isfinite()].sort().values
    points = torch.cat([numbers, (numbers[1:] + numbers[:-1]) / 2])
    beyond = torch.tensor([1e-30, 464, 480, 61440, 1e30, math.inf, math.nan])
    cases = torch.cat([points, points.nextafter(points + 1), points.nextafter(points - 1), beyond, -beyond])
    return torch.cat([cases, torch.zeros(-len(cases) % 64)]).view(-1, 1, 64)


def assert_same_numbers(actual, expected):
    assert_close(actual.float().cpu(), expected.float().cpu(), rtol=0, atol=0, equal_nan=True)
