"""The C kernels of experts, recurrent layers and attention's variants, against the reference."""

import math
import random
from itertools import accumulate, pairwise

import pytest
import torch
from torch.testing import assert_close

from tercet.ops import Layout, Ops, Recurrence, Router, Routes, StateLayout
from tests.ops.quantized import random_matrix
from tests.ops.recurrent import MAX_DRAFTS, TOKENS, check_drafts
from tests.ops.test_cpu import CPU, FLOATS, REFERENCE, Scene, ints, make_ops, ops, same_bits, strided

__all__ = ["make_ops", "ops"]  # fixtures


@pytest.mark.parametrize("activation", ["silu", "sigmoid", "tanh", "sigmoid_of_root", "clamped_swiglu"])
def test_activate(ops, activation):
    x, times = strided(70, 133) * torch.logspace(-4, 1.5, 133), strided(70, 133) * 6
    for other in (times, None)[: 1 if activation == "clamped_swiglu" else 2]:
        expected = REFERENCE.activate(x, activation, other)
        assert_close(ops.activate(x, activation, other), expected, rtol=2e-5, atol=1e-30)
    assert ops.activate(x * math.nan, activation, times).isnan().all()


def test_reduce(ops):
    x, starts = torch.randn(70, 37), torch.tensor([0, 1, 50, 70], dtype=torch.int32)
    x[3, 5] = math.nan
    for weights in (torch.rand(70), None):
        assert_close(ops.reduce(x, starts, weights), REFERENCE.reduce(x, starts, weights), equal_nan=True)
    with pytest.raises(IndexError, match="starts lie outside"):
        ops.reduce(x, starts + 1, None)


def test_add_low_rank(ops):
    x, y, slots = strided(70, 37), strided(70, 59), torch.randint(4, (70, 1), dtype=torch.int32)
    results = []
    for each in (REFERENCE, ops):
        bank, generator = each.allocate_low_rank(4, 48, 37, (21, 3, 35)), torch.Generator().manual_seed(0)
        for slot, part, rank in [(1, 0, 40), (1, 0, 5), (1, 2, 16), (2, 1, 33), (3, 2, 7), (3, 2, 0)]:
            down, up = (torch.randn(shape, generator=generator) for shape in [(rank, 37), (bank.outputs[part], rank)])
            each.set_low_rank(bank, slot, part, down, up)
        each.add_low_rank(result := y.clone(), x, bank, Routes(slots, x))
        results.append(result)
    assert_close(*results, atol=1e-3, rtol=1e-4)
    assert torch.equal((result != y).any(1), (slots[:, 0] == 1) | (slots[:, 0] == 2))
    for row in range(10):
        ops.add_low_rank(y[row : row + 1], x[row : row + 1], bank, Routes(slots[row : row + 1], x))
    assert torch.equal(y[:10], result[:10])
    with pytest.raises(IndexError, match="a slot does not exist"):
        ops.add_low_rank(y, x, bank, Routes(slots + 4, x))


def test_concatenate_rotate_and_weighted_sum(ops):
    x, angles, weights = strided(5, 3, 37), torch.randn(5, 34), torch.randn(5, 3)
    parts = [x[..., 20:], x[..., :3], strided(5, 3, 1)]
    assert torch.equal(ops.concatenate(parts), REFERENCE.concatenate(parts))
    expected = x.clone()
    assert_close(ops.weighted_sum(expected, weights), REFERENCE.weighted_sum(x, weights))
    REFERENCE.rotate(expected, angles)
    ops.rotate(x, angles)
    assert_close(x, expected)


@pytest.mark.parametrize(
    ("experts", "rule"),
    [
        (3, {"count": 3}),
        (130, {"count": 8, "normalize": False}),
        (24, {"count": 5, "sigmoid": True, "groups": 4, "kept_groups": 2}),
        (256, {"count": 8, "sigmoid": True, "groups": 8, "kept_groups": 4, "normalize": False}),
    ],
)
def test_route(ops, experts, rule):
    bias = torch.randn(experts) * 0.3 - 0.5 if rule.get("sigmoid") else None
    router, logits = Router(**rule, bias=bias, scales=torch.rand(experts)), torch.randn(40, experts)
    logits[0] = 0
    got, expected = ops.route(logits, router), REFERENCE.route(logits, router)
    assert torch.equal(got.experts, expected.experts)
    assert_close(got.weights, expected.weights)
    logits[:2], logits[2, 1], logits[3] = math.nan, math.inf, -math.inf
    for chosen in ops.route(logits, router).experts[:4].tolist():
        assert len(set(chosen) & set(range(experts))) == router.count


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, "q4_k", "iq2_s", "mxfp4", "fp8"])
def test_each_row_of_a_grouped_product_has_the_bits_of_its_own_matrix(ops, stored):
    rng = random.Random(0)
    for tokens, activation in [(0, None), (1, "silu"), (3, None), (9, "clamped_swiglu"), (70, "gelu")]:
        inputs, rows, gated = rng.choice([33, 300]), rng.choice([6, 200]), activation is not None
        make = random_matrix if isinstance(stored, str) else lambda kind, *shape: torch.randn(shape).to(kind)
        groups = [(make(stored, rows, inputs), torch.randn(rows) * 5) for _ in range(5)]
        packed = ops.pack_groups(5, groups.__getitem__, gated=gated)
        singles = [ops.pack(*group, gated=gated) for group in groups]
        chosen = torch.rand(tokens, 5).argsort()[:, :2].int()
        x = strided(tokens, 5, inputs + 2)[..., 2:]
        for given, experts in [(x[:, 0], chosen), (x[:, :2], chosen), (x, None)]:
            routes = None if experts is None else Routes(experts, torch.empty(0))
            got = ops.grouped_linear(given, packed, routes, activation)
            for token in range(min(tokens, 12)):
                for place, group in enumerate(range(5) if experts is None else experts[token].tolist()):
                    row = given[token] if given.ndim == 2 else given[token, place]
                    assert same_bits(got[token, place], ops.linear(row[None], singles[group], activation)[0])
            if not isinstance(stored, str):
                theirs = REFERENCE.pack_groups(5, groups.__getitem__, gated=gated)
                assert_close(got, REFERENCE.grouped_linear(given, theirs, routes, activation), atol=2e-3, rtol=1e-4)


def in_steps(run, state, inputs, cuts):
    """Three sequences of 9 tokens, of which the second is padding, fed from cut to cut."""
    results = []
    for first, end in pairwise(cuts):
        layout = StateLayout(ints(list(accumulate([end - first] * 3, initial=0))), ints([2, 0, 1]))
        parts = [None if x is None else x.unflatten(0, (3, 9))[:, first:end].flatten(0, 1) for x in inputs]
        results.append(run(*parts, state, layout).unflatten(0, (3, end - first)))
    return torch.cat(results, 1)


def check_recurrent(ops, run, shape, inputs):
    def result(backend, cuts):
        state = torch.zeros(3, *shape)
        state[0] = math.nan
        out = in_steps(lambda *given: run(backend, *given), state, inputs, cuts)
        assert state[0].isnan().all()
        return out

    whole = result(ops, [0, 9])
    assert not whole[1].any()
    assert_close(whole, result(REFERENCE, [0, 4, 9]), atol=1e-4, rtol=1e-4)
    assert same_bits(whole, result(ops, [0, 1, 1, 3, 4, 9]))


@pytest.mark.parametrize(("channels", "taps", "activation"), [(5, 2, None), (1100, 4, "silu")])
def test_convolve(ops, channels, taps, activation):
    kernel, bias = torch.randn(taps, channels), torch.randn(channels) if activation else None

    def run(backend, x, state, layout):
        return backend.convolve(x, kernel, bias, state, layout, activation)

    check_recurrent(ops, run, (taps - 1, channels), [strided(27, channels)])


@pytest.mark.parametrize("delta", [True, False])
@pytest.mark.parametrize(("key_size", "value_size"), [(7, 3), (32, 128), (20, 85)])
def test_scan(ops, delta, key_size, value_size):
    recurrence = Recurrence(torch.rand(4), torch.randn(4), None if delta else torch.randn(4))
    inputs = [strided(27, 2, key_size), strided(27, 2, key_size), strided(27, 4, value_size), strided(27, 4)]

    def run(backend, q, k, v, steps, betas, state, layout):
        return backend.scan(q, k, v, steps, betas, recurrence, state, layout)

    check_recurrent(ops, run, (4, key_size, value_size), [*inputs, strided(27, 4) if delta else None])


@pytest.mark.parametrize(("channels", "taps"), [(5, 2), (1100, 4)])
def test_a_convolution_takes_drafts_back(ops, channels, taps):
    kernel = torch.randn(taps, channels)
    for backend in (ops, REFERENCE):

        def run(x, state, layout, backend=backend):
            return backend.convolve(x, kernel, None, state, layout)

        check_drafts(run, [torch.randn(3 * TOKENS, channels)], [(taps - 1 + MAX_DRAFTS, channels)])


@pytest.mark.parametrize("delta", [True, False])
@pytest.mark.parametrize(("key_size", "value_size"), [(7, 3), (32, 128), (20, 85)])
def test_a_scan_takes_drafts_back(ops, delta, key_size, value_size):
    recurrence = Recurrence(torch.rand(16), torch.randn(16), None if delta else torch.randn(16))
    shapes = [(2, key_size), (2, key_size), (16, value_size), (16,), (16,)]
    *inputs, betas = (torch.randn(3 * TOKENS, *shape) for shape in shapes)
    states = [(16, key_size, value_size), (16, MAX_DRAFTS, key_size + value_size + 1)]
    for backend in (ops, REFERENCE):

        def run(q, k, v, steps, betas, state, journal, layout, backend=backend):
            return backend.scan(q, k, v, steps, betas, recurrence, state, layout, journal)

        check_drafts(run, [*inputs, betas if delta else None], states)


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_caps_sinks_and_tokens_that_see_ahead(make_ops, dtype):
    ops, reference = make_ops(dtype), Ops(CPU, dtype)
    for seed in range(12):
        scene = Scene(seed)
        sinks = torch.randn(scene.q.shape[1]) * 3
        options = scene.options | {"cap": 1.5 if seed % 2 else None, "sinks": sinks if seed % 3 else None}
        spans = zip(scene.lengths, scene.counts, strict=True)
        ends = ints([min(at // 8 * 8 + 8, length) for length, count in spans for at in range(length - count, length)])
        layout = Layout(scene.starts, ints(scene.lengths), scene.tables, max(scene.counts), ends)
        got, expected = (o.attention(scene.q, scene.cache(o), layout, 0.2, **options) for o in (ops, reference))
        assert_close(got, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize(("parts", "size", "value_size"), [(1, 576, 512), (1, 27, 19), (2, 512, None)])
def test_latent_and_wide_heads(make_ops, dtype, parts, size, value_size):
    k, v, q = strided(70, 1, size), strided(70, 1, size), strided(9, 7, size)
    tables = ints([[4, 3, 2, 1, 0]])
    slots = tables[0].repeat_interleave(16)[:70] * 16 + torch.arange(70).int() % 16
    results = []
    for backend in (Ops(CPU, dtype), make_ops(dtype)):
        cache = torch.full((5, parts, 1, 16, size), math.nan, dtype=dtype)
        backend.write_kv(cache, slots, k, v)
        for count in (9, 1):
            layout = Layout(ints([0, count]), ints([70]), tables, count)
            results.append(backend.attention(q[-count:], cache, layout, 0.05, causal=True, value_size=value_size))
    assert_close(results[2], results[0])
    assert same_bits(results[3][0], results[2][-1])


def test_indices_out_of_range_are_refused(ops):
    x, weight = torch.randn(1, 4), ops.pack_groups(2, lambda _: (torch.randn(4, 4), None))
    with pytest.raises(IndexError, match="expert does not exist"):
        ops.grouped_linear(x, weight, Routes(ints([[2]]), x))
    layouts = [
        (([0, 1], [2]), "row lies outside the state"),
        (([0, 2], [1]), "span the tokens"),
        (([0, 1], [1], [4], [0]), "drafts lie outside the state"),
        (([0, 1], [1], [0], [-1]), "drafts lie outside the state"),
        (([0, 1], [1], [2], [2]), "all stay drafts, or none"),
    ]
    for layout, message in layouts:
        with pytest.raises(IndexError, match=message):
            ops.convolve(x, torch.randn(2, 4), None, torch.zeros(2, 4, 4), StateLayout(*map(ints, layout)))
    with pytest.raises(IndexError, match="key_end"):
        layout = Layout(ints([0, 1]), ints([1]), ints([[0]]), 1, ints([2]))
        ops.attention(x[None], torch.zeros(1, 2, 1, 16, 4), layout, 1.0, causal=True)
