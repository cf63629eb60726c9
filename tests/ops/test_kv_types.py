"""The C kernels on a cache whose type is not the model's, for every instruction set that this processor has."""

import math

import pytest
import torch
from torch.testing import assert_close

from tercet.ops import UNSCALED, Layout, Ops
from tercet.ops.cpu import CpuOps, _kernels
from tercet.ops.kv_types import KV_DTYPES, to_stored
from tests.ops.float8 import FLOAT8, SCALES, assert_same_numbers, every_number, hard_to_round
from tests.ops.test_cpu import CPU, Scene, ints, same_bits


@pytest.fixture(params=_kernels.variants())
def make_ops(request):
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield lambda kv_dtype: CpuOps(CPU, torch.float32, kv_dtype=kv_dtype, variant=request.param)
    torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_what_is_out_of_range_is_clipped_and_nan_is_kept(dtype):
    largest = torch.finfo(dtype).max
    stored = to_stored(torch.tensor([3.0, 1e9, -math.inf, math.nan]), dtype, scale=2.0)
    assert_same_numbers(stored, torch.tensor([1.5, largest, -largest, math.nan]))


@pytest.mark.parametrize("dtype", FLOAT8)
def test_numbers_are_rounded_as_torch_rounds_them(make_ops, dtype):
    ops, x = make_ops(dtype), hard_to_round(dtype)
    cache = ops.allocate_kv(1, 1, 1, 32, 64)[0]
    ops.write_kv(cache, torch.arange(len(x)).int(), x, x)
    assert_same_numbers(cache[0, 1, 0, : len(x)], to_stored(x[:, 0], dtype, 1.0))


@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_byte_is_read_as_its_number(make_ops, dtype):
    cache = torch.zeros(1, 2, 1, 16, 256, dtype=dtype)
    cache[0, 1, 0, 0] = every_number(dtype)
    layout = Layout(ints([0, 1]), ints([1]), ints([[0]]), 1)
    read = make_ops(dtype).attention(torch.zeros(1, 1, 256), cache, layout, 1.0, causal=True)
    assert_same_numbers(read[0], every_number(dtype))


def attend(scene, ops, scales, latent):
    """The result, and a function that gives one query's when it is alone."""
    shape = scene.tables.numel(), 1 if latent else 2, scene.kv_heads, scene.block_size, scene.head_size
    cache = torch.full(shape, math.nan).to(ops.kv_dtype)
    ops.write_kv(cache, scene.slots, scene.k, scene.v, scales=scales)
    options = scene.options | {"scales": scales, "value_size": scene.head_size // 2 if latent else None}

    def last_alone(row):
        layout = Layout(ints([0, 1]), ints([scene.lengths[row]]), scene.tables[row : row + 1], 1)
        last = int(scene.starts[row + 1]) - 1
        return last, ops.attention(scene.q[last : last + 1], cache, layout, scene.head_size**-0.5, **options)[0]

    layout = Layout(scene.starts, ints(scene.lengths), scene.tables, max(scene.counts))
    return ops.attention(scene.q, cache, layout, scene.head_size**-0.5, **options), last_alone


@pytest.mark.parametrize("name", KV_DTYPES)
def test_attention_equals_the_reference_and_does_not_depend_on_neighbours(make_ops, name):
    dtype = KV_DTYPES[name]
    ops, reference = make_ops(dtype), Ops(CPU, torch.float32, dtype)
    for seed in range(12):
        scene, latent = Scene(seed), seed % 4 == 3
        scales = SCALES if dtype in FLOAT8 and not latent else UNSCALED
        together, last_alone = attend(scene, ops, scales, latent)
        assert_close(together, attend(scene, reference, scales, latent)[0])
        for token, alone in map(last_alone, (0, 3, 5)):
            assert same_bits(alone, together[token])
