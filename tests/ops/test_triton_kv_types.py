"""The Triton kernels on a cache whose type is not the model's: on a GPU if there is one, else interpreted."""

import pytest
import torch

from tercet.ops import UNSCALED, KVScales, Layout, prefixes
from tercet.ops.kv_types import to_stored
from tests.ops import test_triton_cudnn, test_triton_fp8, test_triton_prefixes
from tests.ops.float8 import FLOAT8, SCALES, assert_same_numbers, every_number, hard_to_round
from tests.ops.test_triton import DEVICE, HALF, REFERENCE, assert_close, ints, kernels, paged, randn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter is numpy, which remarks on each inf

E4M3, E5M2 = FLOAT8


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def rounded(cache, dtype, scales):
    parts = [to_stored(part, dtype, scale) for part, scale in zip(cache.cpu().split(1, 1), scales, strict=False)]
    return torch.cat(parts, 1).to(DEVICE)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_numbers_are_rounded_as_torch_rounds_them(dtype):
    ops, x = kernels(kv_dtype=dtype), hard_to_round(dtype)
    cache = ops.allocate_kv(1, 1, 1, 32, 64)[0]
    ops.write_kv(cache, ints(range(len(x))), x.to(DEVICE), x.to(DEVICE))
    for part in cache[0, :, 0, : len(x)]:
        assert_same_numbers(part, to_stored(x[:, 0], dtype, 1.0))


@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_byte_is_read_as_its_number(dtype):
    cache = torch.zeros(1, 2, 4, 16, 64, dtype=dtype)
    cache[0, 1, :, 0] = every_number(dtype).view(4, 64)
    layout = Layout(ints([0, 1]), ints([1]), ints([[0]]), 1)
    read = kernels(HALF).attention(0 * randn(1, 4, 64, dtype=HALF), cache.to(DEVICE), layout, 1.0, causal=True)[0]
    expected = every_number(dtype).float()
    finite = expected.isfinite()
    assert torch.equal(read.isfinite().cpu(), finite)
    assert_same_numbers(read.cpu()[finite], expected[finite])


def test_keys_are_rotated_and_then_scaled():
    q, k, v, turns = randn(19, 4, 24), randn(19, 2, 24), randn(19, 2, 24), randn(19, 8)
    angles, slots = torch.cat([turns.cos(), turns.sin()], 1), ints(range(5, 24))
    results = []
    for ops in (kernels(), REFERENCE):
        cache, rotated = torch.zeros(2, 2, 2, 16, 24, dtype=E4M3, device=DEVICE), q.clone()
        ops.write_kv(cache, slots, k, v, (rotated, angles), SCALES)
        results.append((cache, rotated))
    (cache, rotated), (expected_cache, expected) = results
    assert_same_numbers(cache, expected_cache)
    assert_close(rotated, expected, torch.float32)


def test_the_result_of_a_product_in_fp8_gets_its_own_scales_and_then_the_caches():
    qkv, slots = test_triton_fp8.sums_of(5, 8 * 32), ints([3, 17, 18, 40, 9])
    cache, expected = (torch.zeros(3, 2, 2, 16, 32, dtype=E4M3, device=DEVICE) for _ in range(2))
    scales = KVScales(keys=0.3, values=0.07)
    kernels(HALF).write_projection(cache, slots, qkv, None, scales)
    REFERENCE.write_projection(expected, slots, qkv, None, scales)
    assert_same_numbers(cache, expected)


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "deterministic"),
    [(HALF, E4M3, False), (HALF, E5M2, True), (torch.float32, E4M3, False), (torch.float32, torch.float16, False)],
)
def test_attention_equals_the_reference(dtype, kv_dtype, deterministic):
    """A prompt, drafts, and a sequence that is long enough to be split."""
    ops, scales = kernels(dtype, deterministic=deterministic), SCALES if kv_dtype in FLOAT8 else UNSCALED
    q, cache, layout = paged([(40, 50), (3, 30), (1, 530)], dtype, heads=2, kv_heads=1, head_size=24)
    cache = rounded(cache, kv_dtype, scales)
    for extras in ({}, {"window": 20, "cap": 1.5, "sinks": randn(2), "bias": randn(2, 9)}):
        options = {"causal": True, "scales": scales, **extras}
        expected = REFERENCE.attention(q.float(), cache, layout, 0.25, **options)
        assert_close(ops.attention(q, cache, layout, 0.25, **options), expected, dtype)


@pytest.mark.parametrize("latent", [False, True])
def test_a_shared_prefix_equals_the_reference(monkeypatch, latent):
    monkeypatch.setattr(prefixes, "MIN_STEP_SAVING", 1)
    monkeypatch.setattr(prefixes, "MIN_BRANCH_SAVING", 1)
    sequences = [("a", 5, 1), ("a", 20, 1), ("a", 30, 25)]
    q, cache, layout = test_triton_prefixes.forest(sequences, {"a": 128}, size=24, parts=1 if latent else 2)
    options = {"causal": True, "value_size": 16} if latent else {"causal": True, "scales": SCALES}
    cache = rounded(cache, E4M3, options.get("scales", UNSCALED))
    actual, _ = test_triton_prefixes.attend_by_the_plan(kernels(HALF), q, cache, layout, **options)
    assert_close(actual, REFERENCE.attention(q.float(), cache, layout, 0.25, **options), HALF)


def test_a_long_prompt_on_cudnn_equals_the_reference(monkeypatch):
    heads, unit = test_triton_cudnn.HEADS, test_triton_cudnn.UNIT
    calls = test_triton_cudnn.use_small_chunks(monkeypatch)
    ops = test_triton_cudnn.prepared(max_length=4 * unit, kv_dtype=E4M3)
    sequences = [(1, 9), (unit, 3 * unit)]
    q, cache, layout = paged(sequences, HALF, heads=heads.queries, kv_heads=heads.kv, head_size=heads.size)
    cache = rounded(cache, E4M3, SCALES)
    calls.clear()
    actual = ops.attention(q, cache, test_triton_cudnn.planned(ops, layout), 0.2, causal=True, scales=SCALES)
    assert calls
    assert_close(actual, REFERENCE.attention(q.float(), cache, layout, 0.2, causal=True, scales=SCALES), HALF)
