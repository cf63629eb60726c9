"""The Triton kernels of experts and recurrent layers against the reference: on a GPU, or else interpreted."""

import math
from itertools import accumulate, pairwise

import pytest
import torch

from tercet.ops import Recurrence, Router, StateLayout
from tests.ops.quantized import random_matrix
from tests.ops.recurrent import MAX_DRAFTS, TOKENS, check_drafts
from tests.ops.test_triton import (
    DEVICE,
    DTYPES,
    HALF,
    ON_GPU,
    REFERENCE,
    assert_close,
    even_dot,
    ints,
    kernels,
    randn,
    strided,
)
from tests.sweeps import slow

__all__ = ["even_dot"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("activation", ["relu2", "sigmoid", "tanh", "sigmoid_of_root", "clamped_swiglu"])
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


@pytest.mark.parametrize("stored, tokens", [(None, 1), (None, 2100 if ON_GPU else 40), slow("q4_k", 9), ("mxfp4", 3)])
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


@pytest.mark.parametrize("delta", [True, False])
@pytest.mark.parametrize("key_size, value_size", [(7, 20), *[(128, 128)] * ON_GPU])
def test_a_scan_takes_drafts_back(delta, key_size, value_size):
    heads = 4 if ON_GPU else 1 if delta else 2
    recurrence = Recurrence(randn(heads).abs(), randn(heads), None if delta else randn(heads))
    shapes = [(1, key_size), (1, key_size), (heads, value_size), (heads,), (heads,)]
    *inputs, betas = (randn(3 * TOKENS, *shape) for shape in shapes)

    def run(q, k, v, steps, betas, state, journal, layout):
        return kernels().scan(q, k, v, steps, betas, recurrence, state, layout, journal)

    states = [(heads, key_size, value_size), (heads, MAX_DRAFTS, key_size + value_size + 1)]
    check_drafts(run, [*inputs, betas if delta else None], states)


def prompt_inputs(tokens, delta, heads, key_size, value_size, dtype):
    """The inputs of a scan, and its parameters. The first head forgets slowly, and the last within a token."""
    q, k = (strided(tokens, max(1, heads // 2), key_size, dtype=dtype).mul_(key_size**-0.5) for _ in range(2))
    v, steps, betas = (strided(tokens, heads, *shape, dtype=dtype) for shape in [(value_size,), (), ()])
    rates = torch.logspace(-2, 1.5, heads, device=DEVICE)
    recurrence = Recurrence(rates, randn(heads), None if delta else randn(heads))
    return [q, k, v, steps, betas if delta else None], recurrence


def check_prompts(inputs, recurrence, state, layout, journal=None):
    """Against the reference, with errors measured by the largest value. Returns the outputs."""
    dtype = inputs[0].dtype
    stored = [state.clone(), None if journal is None else journal.clone()]
    exact = [None if x is None else x.float() for x in inputs]
    expected = REFERENCE.scan(*exact, recurrence, stored[0], layout, stored[1])
    out = kernels(dtype).scan(*inputs, recurrence, state, layout, journal)
    size = expected.nan_to_num().abs().max()
    assert_close((out / size).to(dtype), expected / size, dtype)
    size = stored[0].nan_to_num().abs().max()
    state_type = dtype if ON_GPU else torch.float32  # the interpreter does not round to TF32
    assert_close((state / size).to(state_type), stored[0] / size, state_type)
    return out


@pytest.mark.parametrize("delta", [True, False])
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("heads, key_size, value_size", [(2, 7, 16), *[(4, 128, 128), (6, 256, 72)] * ON_GPU])
def test_prompts_go_in_chunks_beside_sequences_that_decode_or_check_drafts(delta, dtype, heads, key_size, value_size):
    # (tokens, row, accepted, drafts): a prompt may follow drafts, after a hit in the cache. One has NaNs.
    sequences = [(1, 3, 1, 0), (150, 1, 0, 0), (0, 0, 0, 0), (64, 5, 2, 0), (66, 6, 0, 0), (3, 2, 0, 2), (70, 0, 0, 0)]
    counts, rows, accepted, drafts = zip(*sequences, strict=True)
    starts = list(accumulate(counts, initial=0))
    inputs, recurrence = prompt_inputs(starts[-1], delta, heads, key_size, value_size, dtype)
    inputs[1][starts[4]] = math.nan
    state, journal = randn(7, heads, key_size, value_size), randn(7, heads, 2, key_size + value_size + 1)
    state[0] = math.nan
    layout = StateLayout(*map(ints, [starts, rows, accepted, drafts]))
    out = check_prompts(inputs, recurrence, state, layout, journal)
    assert out[: starts[4]].isfinite().all() and not out[starts[6] :].any()


def test_chunks_of_a_token_that_is_repeated_and_never_forgotten():
    """Then each update depends most on the others, and a series for the inverse would overflow."""
    (q, k, v, steps, betas), recurrence = prompt_inputs(100, True, 1, 16, 40, HALF)
    k[:] = k[0].clone()
    layout = StateLayout(ints([0, 100]), ints([1]))
    check_prompts([q, k, v, steps - 20, betas + 8], recurrence, randn(2, 1, 16, 40), layout)


def test_prompts_are_found_among_hundreds_of_sequences():
    counts = [0] * 255 + [65, 64, 1]
    inputs, recurrence = prompt_inputs(sum(counts), False, 1, 16, 16, HALF)
    layout = StateLayout(ints(list(accumulate(counts, initial=0))), ints([0] * 255 + [1, 2, 3]))
    check_prompts(inputs, recurrence, randn(4, 1, 16, 16), layout)


@pytest.mark.parametrize("deterministic", [True, False])
def test_only_deterministic_keeps_a_prompts_bits_wherever_it_is_cut(deterministic):
    inputs, recurrence = prompt_inputs(64, False, 1, 16, 16, HALF)

    def state_after(cuts):
        state = torch.zeros(2, 1, 16, 16, device=DEVICE)
        for first, end in pairwise(cuts):
            part = [None if x is None else x[first:end] for x in inputs]
            layout = StateLayout(ints([0, end - first]), ints([1]))
            kernels(HALF, deterministic=deterministic).scan(*part, recurrence, state, layout)
        return state

    has_tensor_cores = kernels().card.uses_tensor_cores(HALF)
    assert torch.equal(state_after([0, 64]), state_after([0, 40, 64])) == (deterministic or not has_tensor_cores)
