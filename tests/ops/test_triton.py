"""The Triton kernels against the reference: on a GPU if there is one, else under Triton's interpreter."""

import dataclasses
import functools
import itertools
import math

import pytest
import torch
from msgspec.structs import replace

from tercet.ops import Layout, Ops, load_ops
from tercet.ops.quantization import quantize_int8
from tercet.ops.reference import gumbel_noise
from tests.sweeps import slow, sweep

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter is numpy, which remarks on each inf

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
HALF = torch.bfloat16 if ON_GPU else torch.float16
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # a few roundings of the type
REFERENCE = Ops(DEVICE, torch.float32)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def even_dot(monkeypatch):
    """A card adds 16 products at a time to the total, however deep the tile. The interpreter's `tl.dot` is numpy's
    matmul, which sums a whole tile first, and on some processors sums a row by its place in the tile."""
    kernels()
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(builder, left, right, start, *_):
        total = start.data
        products = left.data.astype(total.dtype)[..., None] * right.data[..., None, :, :]
        for first in range(0, products.shape[-2], 16):
            total = total + products[..., first : first + 16, :].sum(-2)
        return TensorHandle(total, start.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


def kernels(dtype=torch.float32, **options):
    ops = load_ops("triton", DEVICE, dtype, **options)
    if not ON_GPU:
        _hasten_the_interpreter()
    return ops


@functools.cache
def _hasten_the_interpreter():
    """It drops the overflow checks that it works out, patches the language again in every call of a helper, and
    builds its table of number types again in every operation."""
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    original_run, original_call = InterpretedFunction.run, InterpretedFunction.__call__
    patched = set()  # Triton's own modules whose view of the language this launch has patched
    original_numpy_type, numpy_types = interpreter._get_np_dtype, {}

    def numpy_type(kind):
        if (name := kind.scalar.name) not in numpy_types:
            numpy_types[name] = original_numpy_type(kind)
        return numpy_types[name]

    def run(kernel, *arguments, **options):
        patched.clear()
        return original_run(kernel, *arguments, **options)

    def call(helper, *arguments, **options):
        module = helper.fn.__module__
        if module in patched or module.startswith("tercet"):
            return helper.rewrite()(*arguments, **options)
        patched.add(module)
        return original_call(helper, *arguments, **options)

    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    InterpretedFunction.run, InterpretedFunction.__call__ = run, call
    interpreter._get_np_dtype = numpy_type


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def ints(values, dtype=torch.int32):
    return torch.as_tensor(values, dtype=dtype, device=DEVICE)


def strided(*shape, dtype):
    """As a slice of a merged projection is: with a gap between tokens."""
    size = math.prod(shape[1:])
    return randn(shape[0], size + 32, dtype=dtype)[:, 16 : 16 + size].unflatten(1, shape[1:])


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance, equal_nan=True)


def paged(sequences, dtype, heads=4, kv_heads=2, head_size=16, block_size=16):
    """q, cache and layout for (queries, keys) pairs. Unused slots hold NaN; unused table entries point far away."""
    counts, lengths = zip(*sequences, strict=True)
    needed = [math.ceil(length / block_size) for length in lengths]
    free = torch.randperm(sum(needed) + 1).tolist()
    cache = torch.full((len(free), 2, kv_heads, block_size, head_size), math.nan, dtype=dtype)
    tables = torch.full((len(sequences), max(needed) + 3), 1 << 30)
    for row, length in enumerate(lengths):
        for index in range(needed[row]):
            tables[row, index] = block = free.pop()
            cache[block, :, :, : length - index * block_size].normal_()
    layout = Layout(ints([0, *itertools.accumulate(counts)]), ints(lengths), ints(tables), max(counts))
    return strided(sum(counts), heads, head_size, dtype=dtype), cache.to(DEVICE), layout


def check_attention(
    sequences, dtype, deterministic=False, causal=True, window=None, reach=None, cap=None, sinks=False, ahead=0,
    chunked=False, **shape,
):  # fmt: skip
    """With `ahead`, the tokens of each run of so many positions see one another."""
    q, cache, layout = paged(sequences, dtype, **shape)
    options = {"causal": causal, "window": window, "cap": cap, "sinks": randn(q.shape[1]) * 3 if sinks else None}
    options["chunked"] = chunked
    options["bias"] = None if reach is None else randn(q.shape[1], 2 * reach + 1)
    if ahead:
        ends = [min(at - at % ahead + ahead, keys) for count, keys in sequences for at in range(keys - count, keys)]
        layout = replace(layout, key_ends=ints(ends))
    arguments = q, cache, layout, q.shape[2] ** -0.5
    actual = kernels(dtype, deterministic=deterministic).attention(*arguments, **options)
    assert actual.isfinite().all()
    assert_close(actual, REFERENCE.attention(*arguments, **options), dtype)


MIXED = [(1, 70), (37, 37), (1, 0), (0, 5), (21, 150), (1, 1)]
DECODES = [(1, 33), (1, 0), (1, 130), (1, 1)]


@pytest.mark.parametrize("dtype", sweep(DTYPES, usual=[torch.float32]))
@pytest.mark.parametrize("sequences", [MIXED, DECODES, [(3, 400), (8, 20)]], ids=["mixed", "decodes", "drafts"])
def test_attention(sequences, dtype):
    check_attention(sequences, dtype, heads=6)


@pytest.mark.parametrize(
    "heads, kv_heads, head_size, block_size",
    [(2, 2, 8, 16), (3, 1, 64, 32), (7, 1, 80, 48), (4, 1, 128, 128), (1, 1, 256, 64), (20, 1, 16, 16)],
)
@pytest.mark.parametrize("sequences", [[(1, 40), (19, 140)], [(1, 140), (1, 7)]], ids=["mixed", "decodes"])
def test_attention_shapes(sequences, heads, kv_heads, head_size, block_size):
    check_attention(sequences, HALF, heads=heads, kv_heads=kv_heads, head_size=head_size, block_size=block_size)


def test_attention_within_chunks():
    """A prompt and two drafts that cross into a chunk, and a token whose window begins a span before its chunk."""
    check_attention([(40, 90), (2, 601), (1, 700)], HALF, window=600, chunked=True, heads=2, kv_heads=1)
    check_attention([(40, 90)], HALF, True, window=70, chunked=True, heads=2, kv_heads=1)


@pytest.mark.parametrize("deterministic", [False, slow(True)])
@pytest.mark.parametrize(
    "sequences, options",
    [
        ([(150, 290), (1, 200)], {"window": 70}),
        ([(2, 1100)], {"window": 600}),
        ([(12, 12)], {"window": 1}),
        ([(1, 300), (1, 9)], {"reach": 20}),
        ([(70, 70), (5, 5)], {"reach": 20, "causal": False}),
        ([(30, 7), (1, 140), (2, 0)], {"causal": False}),
        ([(1, 700)], {"causal": False}),
        ([(20, 90), (1, 600), (1, 0)], {"cap": 1.5, "sinks": True}),
        ([(70, 100), (3, 9)], {"ahead": 48, "window": 30}),
    ],
    ids=["window", "split-window", "window-of-one", "bias", "encoder", "cross", "split-cross", "cap-sinks", "image"],
)
def test_attention_options(sequences, options, deterministic):
    check_attention(sequences, HALF, deterministic, heads=2, kv_heads=1, **options)


@pytest.mark.parametrize("deterministic", [False, slow(True)])
def test_attention_splits_only_the_long_sequences_of_a_crowd(deterministic):
    lengths = [20, 32768 if ON_GPU else 2100, 0, 129, 1100, *range(1, 3000 if ON_GPU else 100, 31)]
    check_attention([(1, length) for length in lengths], HALF, deterministic, heads=2, kv_heads=1)


def test_deterministic_attention_when_there_are_too_few_slots_for_parts(monkeypatch, even_dot):
    ops, inputs = kernels(HALF, deterministic=True), paged([(1, 1100), (1, 1100)], HALF, heads=1, kv_heads=1)
    with_slots = ops.attention(*inputs, 0.25, causal=True)
    monkeypatch.setattr("tercet.ops.triton.tiles.DETERMINISTIC_PARTS", 4)
    assert torch.equal(ops.attention(*inputs, 0.25, causal=True), with_slots)


@pytest.mark.parametrize("parts, size, value_size, heads", [(1, 576, 512, 40), (1, 40, 24, 3), (2, 512, None, 2)])
def test_latent_and_wide_heads(parts, size, value_size, heads):
    ops, tables = kernels(HALF), ints([[*range(9, -1, -1)]])
    k, v, q = (strided(*shape, size, dtype=HALF) for shape in [(150, 1), (150, 1), (9, heads)])
    slots = tables[0].repeat_interleave(16)[:150] * 16 + ints(range(150)) % 16
    cache, expected = torch.zeros(2, 10, parts, 1, 16, size, dtype=HALF, device=DEVICE)
    ops.write_kv(cache, slots, k, v)
    REFERENCE.write_kv(expected, slots, k, v)
    assert torch.equal(cache, expected)
    for count in (9, 1):
        arguments = q[-count:], cache, Layout(ints([0, count]), ints([150]), tables, count), 0.05
        actual, expected = (o.attention(*arguments, causal=True, value_size=value_size) for o in (ops, REFERENCE))
        assert_close(actual, expected, HALF)


def test_attention_finds_its_sequence_among_hundreds():
    check_attention([(0, 0)] * 512 + [(9, 20), (1, 300)], HALF, heads=1, kv_heads=1)


def test_attention_passes_a_nan_on_to_its_own_sequence_only():
    q, cache, layout = paged([(1, 300), (1, 20)], HALF, heads=1, kv_heads=1)
    cache[layout.block_tables[0, 9], 0, 0, 0, 0] = math.nan
    out = kernels(HALF).attention(q, cache, layout, 0.25, causal=True)
    assert out[0].isnan().all() and out[1].isfinite().all()


@pytest.mark.parametrize("dtype, window", [(torch.float32, 600), slow(HALF, None)])
def test_deterministic_attention_ignores_chunks_splits_and_neighbours(dtype, window, even_dot):
    ops, length = kernels(dtype, deterministic=True), 1100
    q, cache, layout = paged([(40, length), (3, 50)], dtype, heads=2, kv_heads=1)
    crowd = ops.attention(q, cache, layout, 0.25, causal=True, window=window)
    for first, last in [(39, 40), (4, 7), (9, 26)]:  # the first two are split over keys
        chunk = Layout(ints([0, last - first]), ints([length - 40 + last]), layout.block_tables[:1], last - first)
        assert torch.equal(
            ops.attention(q[first:last], cache, chunk, 0.25, causal=True, window=window), crowd[first:last]
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(7, 100), (2, 4096), (5, 3, 80)])
@pytest.mark.parametrize("centered, added", [(False, False), (False, True), (True, True)])
def test_norm(shape, centered, added, dtype):
    x, weight, bias = strided(*shape, dtype=dtype), randn(shape[-1]), randn(shape[-1]) if centered else None
    residual = randn(*shape, dtype=dtype) + 3 if added else None
    summed = residual.clone() if added else None
    actual = kernels(dtype).norm(x, weight, bias, 1e-5, centered=centered, residual=residual)
    assert_close(actual, REFERENCE.norm(x, weight, bias, 1e-5, centered=centered, residual=summed), dtype)
    assert actual.is_contiguous() and (not added or torch.equal(residual, summed))


def test_norm_keeps_a_float32_residual_beyond_the_range_of_float16():
    x, weight, residual = randn(3, 48, dtype=torch.float16), randn(48), randn(3, 48) * 1e6
    expected = REFERENCE.norm(x, weight, None, 1e-6, centered=False, residual=residual.clone())
    assert_close(kernels(x.dtype).norm(x, weight, None, 1e-6, centered=False, residual=residual), expected, x.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("head_size, rotated, block_size", [(8, 8, 16), (80, 20, 48), (128, 128, 128), (64, 0, 16)])
def test_write_kv(head_size, rotated, block_size, dtype):
    tokens = 11
    q, k, v = (strided(tokens, heads, head_size, dtype=dtype) for heads in (6, 3, 3))
    cache, slots = randn(4, 2, 3, block_size, head_size, dtype=dtype), ints(torch.randperm(4 * block_size)[:tokens])
    turns = randn(tokens, rotated // 2)
    angles = torch.cat([turns.cos(), turns.sin()], 1)
    expected_q, expected_cache, original_k = q.clone(), cache.clone(), k.clone()
    REFERENCE.write_kv(expected_cache, slots, k, v, (expected_q, angles) if rotated else None)
    kernels(dtype).write_kv(cache, slots, k, v, (q, angles) if rotated else None)
    assert_close(cache, expected_cache, dtype)
    assert_close(q, expected_q, dtype)
    assert torch.equal(k, original_k)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
def test_activation(activation, gated, dtype):
    ops, width = kernels(dtype), 2200 if gated else 90
    x = randn(3, width, dtype=dtype) * 3
    x[0, :2], x[1, 0] = ints([-300, 300]), math.nan
    weight = torch.eye(width)
    expected = REFERENCE.linear(x.float(), REFERENCE.pack(weight, gated=gated), activation)
    assert_close(ops.linear(x, ops.pack(weight, gated=gated), activation), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("tokens, inputs, outputs", [(1, 128, 64), (19, 200, 70), (3, 1100, 70), (2100, 24, 6)])
def test_matmul(tokens, inputs, outputs, quantization, dtype):
    ops = kernels(dtype, deterministic=not quantization, quantization=quantization)
    x, bias = strided(tokens, inputs, dtype=dtype), randn(outputs, dtype=dtype) if tokens > 1 else None
    weight = (randn(inputs, outputs, dtype=dtype) * inputs**-0.5).T
    exact = REFERENCE.pack(quantize_int8(weight) if quantization else weight, bias)
    assert_close(ops.linear(x, ops.pack(weight, bias)), REFERENCE.linear(x.float(), exact), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "rows, inputs, gated, activation", [(70, 200, False, None), (6, 4500, True, "silu"), (9, 2048, False, "relu")]
)
def test_the_product_of_one_token(rows, inputs, gated, activation, dtype):
    ops, x = kernels(dtype), strided(1, inputs, dtype=dtype)
    weight, bias = randn(rows, inputs, dtype=dtype) * inputs**-0.5, randn(rows, dtype=dtype) if activation else None
    expected = REFERENCE.linear(x.float(), REFERENCE.pack(weight, bias, gated=gated), activation)
    assert_close(ops.linear(x, ops.pack(weight, bias, gated=gated), activation), expected, dtype)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_deterministic_matmul_ignores_the_batch(quantization, even_dot):
    ops, inputs = kernels(HALF, deterministic=True, quantization=quantization), 4096 if ON_GPU else 192
    x, weight = randn(300, inputs, dtype=HALF), ops.pack(randn(130, inputs), randn(130))
    crowd = ops.linear(x, weight)
    for rows in (slice(7, 8), slice(100, 140), *[slice(0, 200)] * ON_GPU):
        assert torch.equal(ops.linear(x[rows], weight), crowd[rows])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("width", [72, 1100])
def test_embed(width, quantization, dtype):
    ops, table, ids = kernels(dtype, quantization=quantization), randn(50, width, dtype=dtype), ints([49, 0, 7, 7, 3])
    exact = REFERENCE.pack(quantize_int8(table) if quantization else table)
    assert_close(ops.embed(ids, ops.pack(table), 2.5), REFERENCE.embed(ids, exact, 2.5), dtype)
    assert torch.equal(ops.take(table, ids), REFERENCE.take(table, ids))


def test_an_int8_weight_counts_its_scales():
    weight = kernels(HALF, quantization="int8").pack(randn(64, 128), randn(64), gated=True)
    assert (weight.nbytes, weight.out_features) == (64 * 128 + 64 * 2 * 4 + 64 * 2, 32)


VOCABS = [301, 128256 if ON_GPU else 4200]


@pytest.mark.parametrize("vocab", VOCABS)
def test_log_normalizer(vocab):
    logits = randn(7, vocab) * 5
    logits[1] += 3e4
    logits[2] -= 3e38
    logits[3, 0], logits[4, -1], logits[5, 17] = math.nan, math.inf, -math.inf
    assert_close(kernels().log_normalizer(logits), REFERENCE.log_normalizer(logits), torch.float32)


def check_truncate(logits, limits):
    top_k, top_p = (ints(column, dtype) for column, dtype in zip(zip(*limits), (torch.int32, torch.float32)))  # noqa: B905
    expected = logits.clone()
    REFERENCE.truncate(expected, top_k, top_p)
    kernels().truncate(logits, top_k, top_p)
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("vocab", [301, 128256 if ON_GPU else 1100])
def test_truncate(vocab):
    limits = [(0, 1), (1, 1), (40, 1), (vocab + 5, 1), (0, 0.9), (0, 1e-9), (0, 0), (20, 0.7), (vocab - 1, 1)]
    check_truncate(randn(len(limits), vocab) * 4, limits)


@pytest.mark.parametrize("spread", [8, 0.1], ids=["within-the-candidates", "beyond-them"])
def test_truncate_narrows_to_candidates(spread, monkeypatch):
    kernels()
    if not ON_GPU:
        monkeypatch.setattr("tercet.ops.triton.tiles.CANDIDATE_RUNS", 8)
    logits = randn(4, 128256 if ON_GPU else 900) * spread
    logits[3] = logits[3].round()
    check_truncate(logits, [(0, 0.25), (5, 0.9), (500, 1), (7, 1)])


def test_truncate_with_ties_zeros_and_masked_tokens():
    logits = (randn(6, 301) * 2).round()
    logits[2] = ints([0.0, -0.0, -1.0], torch.float32).repeat(101)[:301]
    logits[3:5, 4:] = -math.inf
    logits[5] -= 1000
    check_truncate(logits, [(7, 1), (0, 0.6), (5, 1), (50, 1), (50, 0.8), (30, 0.9)])


def test_truncate_keeps_inf_and_nan():
    logits = randn(2, 301)
    logits[0, 5], logits[1, 9] = math.inf, math.nan
    kernels().truncate(logits, ints([3, 3]), ints([0.5, 0.5], torch.float32))
    assert logits[0, 5] == math.inf and logits[1, 9].isnan()


@pytest.mark.parametrize("vocab", VOCABS)
def test_draw(vocab):
    logits, keys = randn(16, vocab), torch.randint(-(2**63), 2**63 - 1, (16,)).to(DEVICE)
    keys[:3], keys[7] = 0, 1 << 32
    logits[1, [vocab - 1, 200, 90]] = 9
    logits[2, -1], logits[3, 0], logits[4], logits[5, [8, 30]] = math.nan, math.nan, -math.inf, math.inf
    logits[6, :-1] = -math.inf
    drawn = kernels().draw(logits, keys).tolist()
    assert drawn == REFERENCE.draw(logits, keys).tolist()
    assert drawn[1:7] == [90, -1, -1, -1, 8, vocab - 1]


def test_draw_has_the_reference_noise_in_both_tails():
    keys = ints([12345678901234567] * 4, torch.int64)
    noise = gumbel_noise(keys, VOCABS[1])
    logits, marked = -noise, torch.cat([noise[0].topk(2).indices, (-noise[0]).topk(2).indices])
    logits[range(4), marked] += 2e-5  # it wins only if every token's noise is right to about this much
    assert kernels().draw(logits, keys).tolist() == marked.tolist()


def test_offsets_past_two_to_the_31():
    """Each tensor is 4 GB of address space, of which only a few pages are touched."""
    ops, far = kernels(torch.float16), (1 << 31) + (1 << 16)
    space = torch.empty(far + (1 << 16), dtype=torch.float16, device=DEVICE)

    cache, block = space.view(-1, 2, 2, 16, 16), far // 1024
    q, k, v = (randn(9, 2, 16, dtype=torch.float16) for _ in range(3))
    ops.write_kv(cache, ints(range(block * 16, block * 16 + 9)), k, v)
    assert torch.equal(cache[block, 1, :, :9], v.transpose(0, 1))
    layout = Layout(ints([0, 9]), ints([9]), ints([[block]]), 9)
    expected = REFERENCE.attention(q, cache, layout, 0.25, causal=True)
    assert_close(ops.attention(q, cache, layout, 0.25, causal=True), expected, torch.float16)

    table = ops.pack(randn(1, 64))
    table = type(table)(space.view(-1, 64), None, 64, len(space) // 64, False)
    assert torch.equal(ops.embed(ints([far // 64]), table), table.data[far // 64][None])

    x = space.as_strided((9, 2, 16), (far // 8, 16, 1)).copy_(q)  # no stride passes 2^31, but the last offset does
    cache, gain, angles, slots = randn(1, 2, 2, 16, 16, dtype=x.dtype), randn(16), randn(9, 16), ints(range(9))
    layout, weight = Layout(ints([0, 9]), ints([9]), ints([[0]]), 9), ops.pack(randn(8, 32))
    for operation in (
        lambda x: ops.norm(x, gain, None, 1e-5, centered=False),
        lambda x: ops.attention(x, cache, layout, 0.25, causal=True),
        lambda x: kernels(x.dtype, deterministic=True).linear(x.flatten(1), weight),
        lambda x: ops.write_kv(cache, slots, x, x) or cache.clone(),
        lambda x: ops.write_kv(cache, slots, k, v, (x, angles)) or x,
    ):
        assert torch.equal(operation(x), operation(q))


def test_graph_sizes_end_at_the_limit():
    assert kernels().graph_sizes(20) == [1, 2, 4, 8, 16, 20]
    assert kernels().graph_sizes(1) == [1]
    assert kernels().graph_sizes(4000)[-1] == 512


def test_a_capture_follows_its_inputs():
    ops = kernels(HALF)
    q, cache, layout = paged([(1, 300), (1, 20)], HALF, heads=2, kv_heads=1)
    weight = ops.pack(randn(8, 32))

    def forward():
        return ops.linear(ops.attention(q, cache, layout, 0.25, causal=True), weight, "silu")

    replay = ops.capture(forward)
    before = replay().clone()
    layout.kv_lengths.copy_(ints([140, 0]))
    assert torch.equal(replay(), forward()) and not torch.equal(replay(), before)


def test_what_the_kernels_cannot_do_is_refused():
    with pytest.raises(ValueError, match="quantization 'int4'"):
        kernels(quantization="int4")
    with pytest.raises(ValueError, match="up to 576"):
        kernels().attention(*paged([(1, 1)], torch.float32, head_size=584), 1.0, causal=True)
    if not ON_GPU:
        with pytest.raises(ValueError, match="bfloat16"):
            kernels(torch.bfloat16)
