"""The kernels that multiply in bfloat16. test_cpu_build.py also runs these with AMX emulated."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

from tercet.ops import Ops, Routes
from tercet.ops.cpu import CpuOps, _kernels
from tests.ops.test_cpu import CPU, REFERENCE, Scene, assert_same_alone, same_bits, strided

VARIANTS = [name for name in _kernels.variants(True) if name not in _kernels.variants()]
pytestmark = pytest.mark.skipif(not VARIANTS, reason="This processor has neither AMX nor AMD's AVX-512 BF16.")


@pytest.fixture(params=VARIANTS or [None])
def ops(request):
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    ops = CpuOps(CPU, torch.bfloat16, variant=request.param)
    ops.threads = 2
    yield ops
    torch.set_num_threads(threads)


def rounded(x):
    return x.bfloat16().float()


def test_only_the_dtype_bfloat16_chooses_them(ops):
    assert CpuOps(CPU, torch.bfloat16).variant == VARIANTS[0]
    assert {CpuOps(CPU, dtype).variant for dtype in (torch.float32, torch.float16)} == {_kernels.variants()[0]}
    with pytest.raises(ValueError, match="must be bfloat16"):
        CpuOps(CPU, torch.float32, variant=ops.variant).pack(torch.ones(4, 4))


def test_a_product_is_the_float32_sum_of_rounded_inputs(ops):
    rng = random.Random(0)
    for tokens in [*range(19), 31, 32, 33, 70]:
        inputs, outputs = rng.choice([1, 7, 32, 65, 130, 300]), rng.choice([1, 5, 16, 17, 32, 33, 140])
        activation = rng.choice([None, "silu"])
        gated = activation is not None and rng.random() < 0.5
        weight = rounded(torch.randn(outputs * (1 + gated), inputs) / inputs**0.5)
        bias = torch.randn(len(weight)) if rng.random() < 0.5 else None
        packed, exact = ops.pack(weight, bias, gated=gated), REFERENCE.pack(weight, bias, gated=gated)
        x = strided(tokens, inputs)
        expected = REFERENCE.linear(rounded(x), exact, activation)
        assert_close(ops.linear(x, packed, activation), expected, atol=2e-5, rtol=2e-5)
        if not gated:
            ids = torch.randint(outputs, (tokens,), dtype=torch.int32)
            assert torch.equal(ops.embed(ids, packed, 1.5), REFERENCE.embed(ids, exact, 1.5))


def test_inputs_are_rounded_as_torch_does_and_spoil_no_other_row(ops):
    edges = torch.tensor([0, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-23, 3.4e38, math.inf, math.nan])
    widest_nan = torch.tensor([2**31 - 1], dtype=torch.int32).view(torch.float32)
    x = torch.cat([edges, -edges, widest_nan])[:, None]
    assert_close(ops.linear(x, ops.pack(torch.ones(1, 1))), rounded(x), atol=0, rtol=0, equal_nan=True)


def test_a_row_does_not_depend_on_its_batch(ops):
    packed, x = ops.pack(torch.randn(150, 131) / 12, torch.randn(150), gated=True), torch.randn(140, 131)
    whole = ops.linear(x, packed, "silu")
    for rows in [*range(1, 20), 33, 65]:
        ops.threads = 1 + rows % 3
        assert same_bits(ops.linear(x[rows : 2 * rows], packed, "silu"), whole[rows : 2 * rows])


def test_experts_give_the_bits_of_their_own_products(ops):
    weights, x = torch.randn(3, 40, 70), torch.randn(50, 70)
    experts = torch.randint(3, (50, 1), dtype=torch.int32)
    out = ops.grouped_linear(x, ops.pack_groups(3, lambda i: (weights[i], None)), Routes(experts, torch.ones(50, 1)))
    for index, weight in enumerate(weights):
        rows = experts[:, 0] == index
        assert same_bits(out[rows, 0], ops.linear(x[rows], ops.pack(weight)))


def test_attention_loses_only_the_rounding_of_queries_and_shares(ops):
    reference = Ops(CPU, torch.bfloat16)
    for seed in range(30):
        scene = Scene(seed, head_sizes=(32, 40, 64, 96, 256))
        scene.q.copy_(rounded(scene.q))
        error = scene.attend(ops, scene.cache(ops)) - scene.attend(reference, scene.cache(reference))
        scene.v.abs_()  # a share is off by at most 2**-8 of itself
        assert (error.abs() <= 2**-8 * scene.attend(reference, scene.cache(reference))).all()


def test_a_query_attends_the_same_in_a_crowd_and_decoding_alone(ops):
    for seed in range(16):
        assert_same_alone(ops, Scene(seed, head_sizes=(32, 64, 96)))
