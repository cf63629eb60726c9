"""The C kernels against the reference, on ragged sizes, for every instruction set that this processor has."""

import gc
import math
import random

import numpy as np
import psutil
import pytest
import torch
from torch.testing import assert_close

from tercet.ops import JoinedWeight, Layout, Ops
from tercet.ops.cpu import CpuOps, _kernels
from tercet.ops.quantization import quantize_int8
from tests.ops.quantized import CODES, FORMATS, random_matrix

CPU = torch.device("cpu")
REFERENCE = Ops(CPU, torch.float32)
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=_kernels.variants())
def make_ops(request):
    def make(dtype=torch.float32, quantization=None):
        ops = CpuOps(CPU, dtype, quantization, variant=request.param)
        ops.threads = 2
        return ops

    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield make
    torch.set_num_threads(threads)


@pytest.fixture
def ops(make_ops):
    return make_ops()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.int32), b.contiguous().view(torch.int32))


def strided(tokens, *shape):
    """Random rows with a gap between them, as in a slice of a fused projection."""
    width = math.prod(shape)
    return torch.randn(tokens, width + 3)[:, 3:].unflatten(1, shape)


@pytest.mark.parametrize("stored", [*FLOATS, torch.float64, "int8"])
def test_linear_and_embed(make_ops, stored):
    ops, rng = make_ops(quantization="int8" if stored == "int8" else None), random.Random(0)
    for tokens in [*range(18), 70, 300]:
        inputs, outputs = rng.choice([1, 7, 64, 65, 130, 1100]), rng.choice([1, 5, 16, 17, 32, 33, 100])
        activation = rng.choice([None, "silu", "gelu", "gelu_tanh", "relu"])
        gated = activation is not None and rng.random() < 0.5
        rows = outputs * (1 + gated)
        weight = torch.randn(inputs, rows).T if rng.random() < 0.5 else torch.randn(rows, inputs)
        weight = (weight / inputs**0.5).to(torch.float32 if stored == "int8" else stored)
        bias = torch.randn(rows) if rng.random() < 0.5 else None
        packed = ops.pack(weight, bias, gated=gated)
        exact = REFERENCE.pack(quantize_int8(weight) if stored == "int8" else weight, bias, gated=gated)
        x = strided(tokens, inputs)
        tolerance = 4e-4 if stored == "int8" else 2e-5  # with int8 weights, x is rounded to 16 bits
        expected = REFERENCE.linear(x, exact, activation)
        assert_close(ops.linear(x, packed, activation), expected, atol=tolerance, rtol=tolerance)
        if not gated:
            ids = torch.randint(outputs, (tokens,), dtype=torch.int32)
            assert torch.equal(ops.embed(ids, packed, 1.5), REFERENCE.embed(ids, exact, 1.5))


@pytest.mark.parametrize("stored", FLOATS)
def test_linear_keeps_float32_accuracy_whatever_the_scales(ops, stored):
    def awkward(rows, decades):
        values = torch.randn(rows, 1536)
        values[::2, torch.randperm(1536)[:3]] *= 300  # outliers
        values[1::4] = values[1::4].abs()
        values *= 10 ** torch.linspace(-decades, decades, rows)[torch.randperm(rows), None]
        values[5] = 0
        return values

    x, weight = awkward(40, 9), (awkward(70, 2 if stored == torch.float16 else 9) / 10).to(stored)
    error = ops.linear(x, ops.pack(weight)) - x.double() @ weight.double().T
    lengths = x.double().norm(dim=1)[:, None] * weight.double().norm(dim=1)
    assert (error.abs() <= 16 * torch.finfo(torch.float32).eps * lengths).all()


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
def test_activations_over_their_whole_range(ops, activation):
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e30, -200, -88, 88, 200, 1e30, math.nan])])[:, None]
    exact = Ops(CPU, torch.float64)
    expected = exact.linear(x.double(), exact.pack(torch.ones(1, 1)), activation).float()
    assert_close(ops.linear(x, ops.pack(torch.ones(1, 1)), activation), expected, atol=4e-7, rtol=4e-7, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_a_narrow_dtype_rounds_weights_and_kv_as_torch_does(make_ops, dtype):
    ops = make_ops(dtype)
    edges = torch.tensor([0, 65504, 65519, 65520, 2**-14, 2**-24, 2**-25, 1 + 2**-8, 1 + 2**-11, math.inf, math.nan])
    values = torch.cat([edges, -edges, torch.randn(234) * 10 ** torch.linspace(-9, 6, 234)])[None]
    expected = values.to(dtype).float()
    assert_close(ops.embed(ints([0]), ops.pack(values)), expected, atol=0, rtol=0, equal_nan=True)
    cache = ops.allocate_kv(1, 1, 1, 16, 256)[0]
    ops.write_kv(cache, ints([0]), torch.zeros(1, 1, 256), values[None])
    out = ops.attention(torch.zeros(1, 1, 256), cache, Layout(ints([0, 1]), ints([1]), ints([[0]]), 1), 1, causal=True)
    assert_close(out, expected, atol=0, rtol=0, equal_nan=True)


def test_weights_keep_their_stored_width(make_ops):
    weight = torch.randn(64, 768)
    assert make_ops().pack(weight.bfloat16()).nbytes < 2.02 * weight.numel()
    assert make_ops(quantization="int8").pack(weight).nbytes == weight.numel() * 68 // 64


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_broken_activation_shows_in_its_own_row_alone(make_ops, quantization, poison):
    ops, x = make_ops(quantization=quantization), torch.randn(3, 100)
    x[0], x[1, 70] = 0, poison
    out = ops.linear(x, ops.pack(torch.randn(9, 100)))
    assert (out[0] == 0).all() and not out[1].isfinite().any() and out[2].isfinite().all()


@pytest.mark.parametrize("stored", [*FLOATS, "int8"])
def test_a_row_of_linear_does_not_depend_on_its_batch(make_ops, stored):
    ops = make_ops(quantization="int8" if stored == "int8" else None)
    weight = torch.randn(150, 1031).to(torch.float32 if stored == "int8" else stored) / 32
    packed, x = ops.pack(weight, torch.randn(150), gated=True), torch.randn(200, 1031)
    whole = ops.linear(x, packed, "silu")
    for rows in [*range(1, 20), 65, 131]:
        ops.threads = 1 + rows % 3
        assert same_bits(ops.linear(x[rows : 2 * rows], packed, "silu"), whole[rows : 2 * rows])


def whole_steps(tokens, inputs, order, largest):
    """Rows that lose nothing when any 16 neighbouring columns are rounded to 8 bits."""
    columns = torch.arange(inputs) if order is None else order[order >= 0].long()
    places = torch.arange(inputs) if order is None else (order >= 0).nonzero().view(-1)
    x = strided(tokens, inputs).copy_(torch.randint(-largest, largest + 1, (tokens, inputs)))
    is_first = torch.cat([torch.tensor([True]), (places // 16).diff() > 0])
    x[:, columns[is_first]] = largest
    x[:, columns] *= 2.0 ** torch.randint(-8, -5, (tokens, int(places[-1]) // 32 + 1))[:, places // 32]
    return x


@pytest.mark.parametrize("name", FORMATS)
def test_quantized_linear_and_embed(ops, name, monkeypatch):
    monkeypatch.setattr("tercet.ops.quantization.CHUNK_WEIGHTS", 1)
    rng = random.Random(0)
    for tokens in [*range(10), 70]:
        inputs, outputs = rng.choice([7, 32, 256, 300, 1100]), rng.choice([1, 5, 16, 33, 100])
        activation = rng.choice([None, "silu"])
        gated = activation is not None and rng.random() < 0.7
        matrix = random_matrix(name, outputs * (1 + gated), inputs, shuffled=rng.random() < 0.3)
        bias = torch.randn(len(matrix)) if rng.random() < 0.5 else None
        packed, exact = ops.pack(matrix, bias, gated=gated), REFERENCE.pack(matrix, bias, gated=gated)
        is_paired = (ops.variant, FORMATS[name][0]) == ("zen5", "int4")
        x = whole_steps(tokens, inputs, matrix.order, 120 if is_paired else 127)
        tolerance = 4e-4 if FORMATS[name][0] in ("int8", "nl4") else 2e-5  # these round x to 16 bits
        expected = REFERENCE.linear(x, exact, activation)
        assert_close(ops.linear(x, packed, activation), expected, atol=tolerance, rtol=tolerance)
        if not gated:
            ids = torch.randint(outputs, (tokens,), dtype=torch.int32)
            assert_close(ops.embed(ids, packed, 1.5), REFERENCE.embed(ids, exact, 1.5), atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_row_is_rounded_by_itself(ops, name):
    matrix, x = random_matrix(name, 150, 1024), torch.randn(130, 1024)
    x[0], x[1, 70], x[2, 900] = 0, math.nan, math.inf
    packed, weights = ops.pack(matrix), matrix.dequantize()
    whole = ops.linear(x, packed)
    assert (whole[0] == 0).all() and not whole[1:3].isfinite().any()
    assert (whole[3:] - x[3:] @ weights.T).norm() < 0.01 * whole[3:].norm()
    for rows in [*range(1, 14), 60]:
        ops.threads = 1 + rows % 3
        assert same_bits(ops.linear(x[rows + 2 : 2 * rows + 2], packed), whole[rows + 2 : 2 * rows + 2])


@pytest.mark.parametrize("name", ["q4_0", "q5_0", "q6_k", "mxfp4", "nvfp4", "iq3_s", "iq4_nl", "gptq8"])
def test_the_largest_codes_and_inputs_overflow_no_sum(ops, name):
    matrix = random_matrix(name, 4, 256)
    matrix.read(0, 4).codes.copy_(torch.tensor([0, 7, 15, CODES[FORMATS[name][0]] - 1])[:, None])
    x = torch.ones(10, 256) * torch.tensor([[1], [-1]] * 5)
    for tokens in (2, 10):
        assert_close(ops.linear(x[:tokens], ops.pack(matrix)), x[:tokens] @ matrix.dequantize().T)


@pytest.mark.parametrize("name", ["iq2_s", "iq3_xxs"])
def test_a_codebook_s_largest_entry_overflows_no_sum(ops, name):
    matrix = random_matrix(name, 2, 256)
    rows = matrix.read(0, 2)
    entries = torch.tensor(list(rows.codebook.entries)).view(-1, rows.codebook.width)
    rows.indices.fill_(entries.sum(1).argmax())
    rows.codes.copy_(torch.tensor([[0], [1]]))
    x = torch.ones(6, 256) * torch.tensor([[1], [-1]] * 3)
    for tokens in (2, 6):
        assert_close(ops.linear(x[:tokens], ops.pack(matrix)), x[:tokens] @ matrix.dequantize().T)


@pytest.mark.parametrize(
    ("name", "bits_on_disk"),
    {
        "q4_0": 4.5,
        "q4_1": 5,
        "q4_k": 4.5,
        "q5_k": 5.5,
        "q6_k": 6.5625,
        "q8_0": 8.5,
        "mxfp4": 4.25,
        "awq": 4.157,
    }.items(),
)
def test_quantized_weights_keep_about_their_stored_bits(ops, name, bits_on_disk):
    assert ops.pack(random_matrix(name, 64, 512)).nbytes * 8 <= 1.06 * bits_on_disk * 64 * 512


@pytest.mark.parametrize("gated", [False, True])
def test_parts_of_different_formats_act_as_one_layer(ops, gated):
    parts = [(random_matrix("fp8", 37, 256), torch.randn(37)), (torch.randn(37 if gated else 5, 256) / 16, None)]
    joined = JoinedWeight.of([ops.pack(*part) for part in parts], gated=gated)
    bias = torch.cat([parts[0][1], torch.zeros(len(parts[1][0]))])
    exact = REFERENCE.pack(torch.cat([parts[0][0].dequantize(), parts[1][0]]), bias, gated=gated)
    x = torch.randn(7, 256)
    assert_close(ops.capture(lambda: ops.linear(x, joined, "silu"))(), REFERENCE.linear(x, exact, "silu"))


@pytest.mark.parametrize(
    "stray",
    [
        lambda y: y * 2,
        lambda y: y.mul_(2),
        lambda y: y.T.contiguous(),
        lambda y: torch.cat([y, y]),
        lambda y: y[0, 0].item(),
    ],
)
def test_a_capture_refuses_torchs_own_operations(ops, stray):
    x, weight = torch.randn(8, 8), ops.pack(torch.randn(8, 8))
    with pytest.raises(ValueError, match=r"torch's aten\..*capturable = False"):
        ops.capture(lambda: ops.linear(stray(ops.linear(x, weight)), weight))
    replay = ops.capture(lambda: ops.linear(ops.multiply(ops.linear(x, weight), 2.0).view(-1, 8)[1:], weight))
    assert torch.equal(replay(), ops.linear(ops.linear(x, weight)[1:] * 2, weight))


def test_add_and_multiply(ops):
    x, y = strided(5, 37), strided(5, 37)
    assert torch.equal(ops.add(x, y), x + y) and torch.equal(ops.multiply(x, y), x * y)
    assert torch.equal(ops.multiply(x, 0.3), x * 0.3)


@pytest.mark.parametrize("shape", [(1,), (7,), (576,), (3, 10), (2, 80)])
@pytest.mark.parametrize("centered", [False, True])
def test_norm(ops, shape, centered):
    x, residual = strided(41, *shape) + 2, strided(41, *shape)
    weight, bias = torch.randn(shape[-1]), torch.randn(shape[-1]) if centered else None
    plain = ops.norm(x, weight, bias, 1e-5, centered=centered)
    assert_close(plain, REFERENCE.norm(x, weight, bias, 1e-5, centered=centered))
    assert same_bits(ops.norm(x[9:10], weight, bias, 1e-5, centered=centered), plain[9:10])
    total = residual.clone()
    expected = REFERENCE.norm(x, weight, bias, 1e-5, centered=centered, residual=total)
    assert_close(ops.norm(x, weight, bias, 1e-5, centered=centered, residual=residual), expected)
    assert torch.equal(residual, total)


def test_take(ops):
    x, rows = torch.randn(9, 13), ints([8, 0, 8, 3])
    assert torch.equal(ops.take(x, rows), x[rows])
    assert ops.take(x, rows[:0]).shape == (0, 13)


class Scene:
    """Random sequences in a pool that is otherwise NaN. Some share their first blocks, or all of them."""

    def __init__(self, seed, head_sizes=(2, 6, 16, 40, 64, 80, 256)):
        rng = random.Random(seed)
        self.block_size, self.head_size = rng.choice([16, 32, 64, 128]), rng.choice(head_sizes)
        self.kv_heads, self.causal = rng.choice([1, 2]), seed % 3 > 0
        heads = self.kv_heads * rng.choice([1, 2, 3, 7])
        self.options = {
            "causal": self.causal,
            "window": rng.choice([None, None, 1, 20, 100]) if self.causal else None,
            "bias": rng.choice([None, torch.randn(heads, 2 * rng.choice([0, 3, 40]) + 1)]),
        }
        self.lengths = [rng.randint(130, 200), rng.randint(1, 70), 0, rng.randint(130, 200), 1]
        self.lengths.append(self.lengths[0])
        self.counts = [rng.choice([1, rng.randint(1, min(length, 40))]) if length else 2 for length in self.lengths]
        width = math.ceil(200 / self.block_size)
        self.tables = torch.randperm(6 * width).int().view(6, width)
        self.tables[3, : 128 // self.block_size] = self.tables[0, : 128 // self.block_size]
        self.tables[5] = self.tables[0]
        for table, length in zip(self.tables, self.lengths, strict=True):
            table[math.ceil(length / self.block_size) :] = -7
        positions = [(row, torch.arange(length)) for row, length in enumerate(self.lengths)]
        slots = [
            self.tables[row, at // self.block_size] * self.block_size + at % self.block_size for row, at in positions
        ]
        self.slots = torch.cat(slots).unique().int()
        self.k, self.v = (strided(len(self.slots), self.kv_heads, self.head_size) for _ in range(2))
        self.q = strided(sum(self.counts), heads, self.head_size)
        self.starts = ints([0, *self.counts]).cumsum(0).int()

    def cache(self, ops):
        shape = self.tables.numel(), 2, self.kv_heads, self.block_size, self.head_size
        cache = torch.full(shape, math.nan, dtype=ops.kv_dtype)
        ops.write_kv(cache, self.slots, self.k, self.v)
        return cache

    def attend(self, ops, cache):
        layout = Layout(self.starts, ints(self.lengths), self.tables, max(self.counts))
        return ops.attention(self.q, cache, layout, self.head_size**-0.5, **self.options)


@pytest.mark.parametrize("dtype", FLOATS)
def test_attention(make_ops, dtype):
    ops, reference = make_ops(dtype), Ops(CPU, dtype)
    for seed in range(30):
        scene = Scene(seed)
        assert_close(scene.attend(ops, scene.cache(ops)), scene.attend(reference, scene.cache(reference)))


def assert_same_alone(ops, scene):
    cache = scene.cache(ops)
    ops.threads = 3
    crowd = scene.attend(ops, cache)
    ops.threads = 1
    for row, length in enumerate(scene.lengths):
        end = int(scene.starts[row + 1])
        # Without causality, a query's position shows only in its bias, and only the last keeps it when alone.
        movable = scene.causal or scene.options["bias"] is None
        for token in range(end - (scene.counts[row] if movable else 1), end if length else 0):
            seen = length - (end - 1 - token) * scene.causal
            layout = Layout(ints([0, 1]), ints([seen]), scene.tables[row : row + 1], 1)
            alone = ops.attention(scene.q[token : token + 1], cache, layout, scene.head_size**-0.5, **scene.options)
            assert same_bits(alone[0], crowd[token])


def test_a_query_attends_the_same_in_a_crowd_and_decoding_alone(ops):
    for seed in range(24):
        assert_same_alone(ops, Scene(seed))


def test_attention_over_the_longest_encoder_input(ops):
    length, blocks = 13192, 825
    q, k, v = torch.randn(5, 1, 80), torch.randn(length, 1, 80), torch.randn(length, 1, 80)
    layout = Layout(ints([0, 5]), ints([length]), torch.arange(blocks).int()[None], 5)
    results = []
    for backend in ops, REFERENCE:
        cache = backend.allocate_kv(1, blocks, 1, 16, 80)[0]
        backend.write_kv(cache, torch.arange(length).int(), k, v)
        results.append(backend.attention(q, cache, layout, 0.3, causal=False))
    assert_close(*results)


@pytest.mark.parametrize(("head_size", "rotated"), [(2, 2), (10, 6), (64, 64), (80, 40), (256, 256)])
def test_rope(ops, head_size, rotated):
    q, k, v = strided(37, 6, head_size), strided(37, 2, head_size), strided(37, 2, head_size)
    turns = torch.randn(37, rotated // 2)
    angles, slots = torch.cat([turns.cos(), turns.sin()], 1), torch.arange(37).int()
    results = []
    for backend, query in (REFERENCE, q.clone()), (ops, q):
        cache = backend.allocate_kv(1, 3, 2, 16, head_size)[0]
        backend.write_kv(cache, slots, k, v, (query, angles))
        layout = Layout(ints([0, 37]), ints([37]), ints([[0, 1, 2]]), 37)
        results.append((query, backend.attention(query, cache, layout, head_size**-0.5, causal=True)))
    assert_close(*results)


@pytest.mark.parametrize("vocab", [1, 5, 1027, 49152])
def test_log_normalizer(ops, vocab):
    logits = torch.randn(6, vocab) * 5
    logits[1] += 1000
    logits[2, -1], logits[3, 0], logits[4, vocab // 2] = math.nan, math.inf, -math.inf
    assert_close(ops.log_normalizer(logits), REFERENCE.log_normalizer(logits), atol=2e-6, rtol=2e-7, equal_nan=True)


@pytest.mark.parametrize("vocab", [1, 5, 1027, 9001])
def test_truncate(ops, vocab):
    cases = [(k, p) for k in (0, 1, 3, 50, vocab, vocab + 1) for p in (1e-9, 0.31, 0.93, 1)]
    top_k, top_p = ints([k for k, _ in cases]), torch.tensor([p for _, p in cases])
    smooth = torch.randn(len(cases), vocab) * 3
    masked = smooth.masked_fill(torch.rand_like(smooth) < 0.99, -math.inf)
    for logits in smooth, smooth.round(), smooth / 1000 - 30, masked:
        actual, expected = logits.clone(), logits.clone()
        ops.truncate(actual, top_k, top_p)
        REFERENCE.truncate(expected, top_k, top_p)
        assert torch.equal(actual, expected)


def test_truncate_keeps_infinity_and_nan(ops):
    logits = torch.randn(4, 50)
    logits[:2, 7], logits[2:, 7] = math.inf, math.nan
    ops.truncate(logits, ints([0, 3, 0, 3]), torch.full((4,), 0.5))
    assert (logits[:2, 7] == math.inf).all() and logits[2:, 7].isnan().all()


@pytest.mark.parametrize("vocab", [1, 5, 1027, 9001])
def test_draw(ops, vocab):
    logits = (torch.randn(64, vocab) * torch.rand(64, 1) * 6).round()
    keys = torch.randint(-(2**63), 2**63 - 1, (64,))
    keys[::2] = 0
    logits[:2, -1], logits[2:4], logits[4:6, vocab // 2 :], logits[6:8, :-1] = math.nan, -math.inf, math.inf, -math.inf
    assert torch.equal(ops.draw(logits, keys), REFERENCE.draw(logits, keys))


@pytest.mark.parametrize("vocab", [1, 5, 1027])
def test_top(ops, vocab):
    logits = torch.randn(6, vocab)
    logits[0], logits[1] = logits[0].sort().values, logits[1].round()
    logits[2, :-2], logits[3, 2:], logits[4] = -math.inf, -math.inf, -math.inf
    ordered, order = logits.sort(descending=True, stable=True)
    for count in {min(count, vocab) for count in (0, 1, 8, 37, vocab)}:
        best, ids = ops.top(logits, count)
        assert torch.equal(best, ordered[:, :count]) and torch.equal(ids, order[:, :count])
        ids = ops.top(logits.masked_fill(torch.rand_like(logits) < 0.5, math.nan), count)[1]
        assert ((ids >= 0) & (ids < vocab)).all()
    with pytest.raises(ValueError, match="count must not exceed"):
        ops.top(logits, vocab + 1)


def test_copy_blocks(ops):
    actual = ops.allocate_kv(2, 6, 1, 16, 8).normal_()
    expected, pairs = actual.clone(), torch.tensor([[1, 2, 3], [3, 3, 5]])
    ops.copy_blocks(actual, *pairs)
    REFERENCE.copy_blocks(expected, *pairs)
    assert torch.equal(actual, expected)
    with pytest.raises(IndexError, match="outside the cache"):
        ops.copy_blocks(actual, ints([1]), ints([6]))


def test_add_takes_a_column(ops):
    x, y = strided(300, 37), strided(300, 1)
    assert torch.equal(ops.add(x, y), x + y)
    with pytest.raises(ValueError, match="wrong shape"):
        ops.add(x, strided(300, 2))


class Decoder:
    """Two layers over fixed input buffers, as the runner has them."""

    def __init__(self, ops):
        self.ops, self.pool = ops, ops.allocate_kv(2, 8, 1, 16, 12)
        self.table, self.qkv = ops.pack(torch.randn(99, 24)), ops.pack(torch.randn(48, 24) / 5)
        self.mlp, self.angles = ops.pack(torch.randn(48, 24) / 5, gated=True), torch.randn(32, 12)
        self.ids, self.positions, self.slots, self.lengths = torch.zeros(4, 4, dtype=torch.int32)
        self.tables, self.starts = torch.arange(8).int().view(4, 2), torch.arange(5).int()

    def advance(self, position):
        self.ids.random_(99)
        self.positions.fill_(position)
        self.slots.copy_(self.tables[:, 0] * 16 + position)
        self.lengths.fill_(position + 1)

    def forward(self, rows):
        ops, gain = self.ops, torch.from_numpy(np.ones(24, np.float32))  # the recording has to keep this alive
        layout = Layout(self.starts[: rows + 1], self.lengths[:rows], self.tables[:rows], 1)
        x = residual = ops.embed(self.ids[:rows], self.table)
        angles = ops.take(self.angles, self.positions[:rows])
        for cache in self.pool:
            x = ops.norm(x, gain, None, 1e-5, centered=False, residual=None if x is residual else residual)
            q, k, v = ops.linear(x, self.qkv).view(rows, 4, 12).split([2, 1, 1], 1)
            ops.write_kv(cache, self.slots[:rows], k, v, (q, angles))
            x = ops.linear(ops.attention(q, cache, layout, 0.3, causal=True), self.mlp, "silu")
        return ops.linear(x, self.table)


def test_a_replay_equals_the_eager_pass_as_inputs_change(ops):
    decoder = Decoder(ops)
    replays = {rows: ops.capture(lambda rows=rows: decoder.forward(rows)) for rows in ops.graph_sizes(4)}
    gc.collect()
    for position in range(32):
        decoder.advance(position)
        expected = decoder.forward(4)
        for rows, replay in replays.items():
            assert same_bits(replay(), expected[:rows])


@pytest.mark.parametrize("field", ["ids", "positions", "slots", "lengths", "tables", "starts"])
@pytest.mark.parametrize("value", [-1, 128, 2**31 - 1])
def test_indices_are_checked_on_every_replay(ops, field, value):
    decoder = Decoder(ops)
    replay = ops.capture(lambda: decoder.forward(4))
    decoder.advance(0)
    expected, indices = replay().clone(), getattr(decoder, field)
    good, indices[2] = indices[2].clone(), value
    with pytest.raises(IndexError):
        replay()
    indices[2] = good
    assert same_bits(replay(), expected)


def test_arguments_are_checked(ops):
    x, weight, cache = torch.randn(3, 8), ops.pack(torch.randn(5, 8)), torch.zeros(2, 2, 2, 16, 4)
    heads, three = x.view(3, 2, 4), ints([0, 1, 1])
    layout = Layout(ints([0, 3]), ints([3]), ints([[0]]), 3)
    for complaint, call in [
        ("x has the wrong dtype", lambda: ops.linear(x.double(), weight)),
        ("x has the wrong shape", lambda: ops.linear(x[:, :7], weight)),
        ("x must be contiguous", lambda: ops.linear(torch.randn(8, 3).T, weight)),
        ("x has the wrong number of dimensions", lambda: ops.linear(heads, weight)),
        ("bias has the wrong shape", lambda: ops.linear(x, ops.pack(torch.randn(5, 8), torch.randn(4)))),
        ("needs an activation", lambda: ops.linear(x, ops.pack(torch.randn(6, 8), gated=True))),
        ("packed weight has the wrong", lambda: ops.linear(x, REFERENCE.pack(torch.randn(5, 8)))),
        ("even number of rows", lambda: ops.pack(torch.randn(5, 8), gated=True)),
        ("ids has the wrong dtype", lambda: ops.embed(three.long(), weight)),
        ("weight has the wrong shape", lambda: ops.norm(x, torch.ones(7), None, 0, centered=False)),
        ("weight must be a tensor", lambda: ops.norm(x, None, None, 0, centered=False)),
        ("residual has the wrong shape", lambda: ops.norm(x, x[0], None, 0, centered=False, residual=x[:2])),
        ("k has the wrong shape", lambda: ops.write_kv(cache, three[:2], heads, heads)),
        ("angles must be pairs", lambda: ops.write_kv(cache, three, heads, heads, (heads, x))),
        ("multiple of 16", lambda: ops.write_kv(torch.zeros(2, 2, 2, 8, 4), three, heads, heads)),
        ("at most 576", lambda: ops.attention(heads, torch.zeros(1, 2, 1, 16, 578), layout, 1, causal=True)),
        ("multiple of the cache's", lambda: ops.attention(torch.randn(3, 3, 4), cache, layout, 1, causal=True)),
        ("odd width", lambda: ops.attention(heads, cache, layout, 1, causal=True, bias=x[:2])),
        ("top_p has the wrong shape", lambda: ops.truncate(x, three, torch.ones(2))),
        ("keys has the wrong dtype", lambda: ops.draw(x, three)),
        ("logits is empty", lambda: ops.log_normalizer(x[:, :0])),
    ]:
        with pytest.raises(ValueError, match=complaint):
            call()


def resident():
    return psutil.Process().memory_info().rss


def test_the_pool_is_not_resident_until_used(ops):
    before = resident()
    pool = ops.allocate_kv(4, 4096, 4, 16, 128)
    assert pool.nbytes == 2**30 and resident() - before < 2**24


def test_blocks_become_resident_and_keep_their_contents(ops):
    pool = ops.allocate_kv(4, 4096, 4, 16, 128)
    pool[:, 300] = 7
    before = resident()
    ops.make_resident(pool[:, 256:512])
    assert 2**25 < resident() - before < 2**27  # 64 MB, give or take some huge pages
    assert (pool[:, 300] == 7).all() and not pool[:, 301:512].any()


def test_recordings_share_and_reuse_their_memory(ops):
    x, rows = torch.randn(1, 2**18), ints([0])  # 1 MiB

    def forward():
        y = x
        for _ in range(40):
            y = ops.take(y, rows)
        return y

    before = resident()
    replays = [ops.capture(forward) for _ in range(20)]
    assert all(torch.equal(replay(), x) for replay in replays)
    assert resident() - before < 2**24
