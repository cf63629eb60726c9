"""The Triton kernels of experts and recurrent layers against the reference: on a GPU, or else interpreted."""

import math
from itertools import accumulate, pairwise

import pytest
import torch

from tercet.ops import Recurrence, Router, StateLayout
from tests.ops.quantized import random_matrix
from tests.ops.recurrent import MAX_DRAFTS, TOKENS, check_drafts
from tests.ops.test_triton import DEVICE, HALF, ON_GPU, REFERENCE, assert_close, even_dot, ints, kernels, randn, strided

__all__ = ["even_dot"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "clamped_swiglu"])
def test_activate(activation):
    x, times = (strided(3, 133, dtype=torch.float32) * 6 for _ in range(2))
    x[0] *= 1e-3
    assert_close(kernels().activate(x, activation, times), REFERENCE.activate(x, activation, times), torch.float32)


def test_rotate_and_weighted_sum():
    x, angles, weights = strided(5, 10, 40, dtype=HALF), randn(5, 32), randn(5, 10)
    expected = x.clone()
    assert_close(kernels(HALF).weighted_sum(expected, weights), REFERENCE.weighted_sum(x, weights), HALF)
    REFERENCE.rotate(expected, angles)
    kernels(HALF).rotate(x, angles)
    assert_close(x, expected, HALF)


@pytest.mark.parametrize(
    "experts, rule",
    [
        (3, {"count": 3}),
        (130, {"count": 8, "normalize": False}),
        (24, {"count": 5, "sigmoid": True, "groups": 3, "kept_groups": 2}),
    ],
)
def test_route(experts, rule):
    bias = randn(experts) * 0.3 - 0.5 if rule.get("sigmoid") else None
    router, logits = Router(**rule, bias=bias, scales=randn(experts)), randn(5, experts)
    logits[0] = 0
    actual, expected = kernels().route(logits, router), REFERENCE.route(logits, router)
    assert torch.equal(actual.experts, expected.experts)
    assert_close(actual.weights, expected.weights, torch.float32)
    logits[:2], logits[2, 1], logits[3] = math.nan, math.inf, -math.inf
    for chosen in kernels().route(logits, router).experts.tolist():
        assert len(set(chosen) & set(range(experts))) == router.count


@pytest.mark.parametrize("stored, tokens", [(None, 1), (None, 2100 if ON_GPU else 40), ("q4_k", 9), ("mxfp4", 3)])
def test_grouped_linear(stored, tokens, even_dot):
    ops, rows, inputs = kernels(HALF), 80, 256 if stored else 72
    matrices = [random_matrix(stored, rows, inputs) if stored else randn(rows, inputs) / 8 for _ in range(3)]
    groups = [(matrix, randn(rows)) for matrix in matrices]
    packed, exact = (o.pack_groups(3, groups.__getitem__, gated=True) for o in (ops, REFERENCE))
    x, logits, router = strided(tokens, 3, inputs, dtype=HALF), randn(tokens, 3), Router(count=2)
    for given, routes in [(x, None), (x[:, :2], ops.route(logits, router)), (x[:, 0], ops.route(logits, router))]:
        actual = ops.grouped_linear(given, packed, routes, "silu")
        assert_close(actual, REFERENCE.grouped_linear(given.float(), exact, routes, "silu"), HALF)
    alone = ops.grouped_linear(x[-1:, 0], packed, ops.route(logits[-1:], router), "silu")
    assert torch.equal(alone, actual[-1:])


def check_recurrent(run, shape, inputs):
    """Three sequences of 5 tokens, of which the second is padding, fed from cut to cut."""

    def result(ops, cuts):
        state, results = torch.zeros(3, *shape, device=DEVICE), []
        state[0] = math.nan
        for first, end in pairwise(cuts):
            layout = StateLayout(ints(list(accumulate([end - first] * 3, initial=0))), ints([2, 0, 1]))
            parts = [None if x is None else x.unflatten(0, (3, 5))[:, first:end].flatten(0, 1) for x in inputs]
            results.append(run(ops, *parts, state, layout).unflatten(0, (3, end - first)))
        assert state[0].isnan().all()
        return torch.cat(results, 1)

    whole = result(kernels(), [0, 5])
    assert not whole[1].any()
    assert_close(whole, result(REFERENCE, [0, 5]), torch.float32)
    assert torch.equal(whole, result(kernels(), [0, 1, 1, 4, 5]))


@pytest.mark.parametrize("channels, taps, activation", [(5, 2, None), (70, 4, "silu")])
def test_convolve(channels, taps, activation):
    kernel, bias = randn(taps, channels), randn(channels) if activation else None

    def run(ops, x, state, layout):
        return ops.convolve(x, kernel, bias, state, layout, activation)

    check_recurrent(run, (taps - 1, channels), [strided(15, channels, dtype=torch.float32)])


@pytest.mark.parametrize("delta", [True, False])
@pytest.mark.parametrize("key_size, value_size", [(7, 20), *[(128, 128)] * ON_GPU])
def test_scan(delta, key_size, value_size):
    recurrence = Recurrence(randn(2).abs(), randn(2), None if delta else randn(2))
    shapes = [(1, key_size), (1, key_size), (2, value_size), (2,), (2,)]
    *inputs, betas = (strided(15, *shape, dtype=torch.float32) for shape in shapes)

    def run(ops, q, k, v, steps, betas, state, layout):
        return ops.scan(q, k, v, steps, betas, recurrence, state, layout)

    check_recurrent(run, (2, key_size, value_size), [*inputs, betas if delta else None])


@pytest.mark.parametrize("channels, taps", [(5, 2), (70, 4)])
def test_a_convolution_takes_drafts_back(channels, taps):
    kernel = randn(taps, channels)

    def run(x, state, layout):
        return kernels().convolve(x, kernel, None, state, layout)

    check_drafts(run, [randn(3 * TOKENS, channels)], [(taps - 1 + MAX_DRAFTS, channels)])
