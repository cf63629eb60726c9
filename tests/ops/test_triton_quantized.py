"""Quantised weights on the Triton back end, against `dequantize`: on a GPU if there is one, else interpreted."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from tercet.ops import JoinedWeight
from tercet.ops.quantization import Quantized
from tests.ops.quantized import FORMATS, matrix_of, random_matrix
from tests.ops.test_triton import DEVICE, HALF, ON_GPU, REFERENCE, assert_close, even_dot, ints, kernels, randn, strided
from tests.ops.test_triton_engine import check_against_the_reference_back_end
from tests.workers.loader.formats.make_samples import SAMPLES

__all__ = ["even_dot"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def products():
    """The module, which must not be imported before the back end has chosen between a card and the interpreter."""
    kernels()
    from tercet.ops.triton.linear import products

    products.product_works.cache_clear()
    yield products
    products.product_works.cache_clear()


def fp8_by_row(rows, inputs):
    codes = (torch.randn(rows, inputs) * 100).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = (torch.rand(rows, 1) / 100 / inputs**0.5).bfloat16()
    return matrix_of(Quantized(encoding="fp8", codes=codes, scales=scales))


@pytest.mark.parametrize(
    ("name", "shuffled"),
    [(name, False) for name in FORMATS] + [(name, True) for name in (FORMATS if ON_GPU else ["q4_1", "gptq8"])],
)
def test_every_format(name, shuffled):
    torch.manual_seed(0)
    matrix, bias, ids = random_matrix(name, 70, 270, shuffled), randn(70), ints([69, 0, 7, 7, 34])
    exact, ops = REFERENCE.pack(matrix, bias), kernels()
    torch.testing.assert_close(ops.embed(ids, ops.pack(matrix)), REFERENCE.embed(ids, exact), atol=0, rtol=0)
    dtype = HALF if shuffled else torch.float32
    ops, x = kernels(dtype), strided(19, 270, dtype=dtype)
    assert_close(ops.linear(x, ops.pack(matrix, bias)), REFERENCE.linear(x.float(), exact), dtype)


def test_every_fp8_code():
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128)
    rows = Quantized(encoding="fp8", codes=codes.where(codes & 127 != 127, 0), scales=torch.ones(2, 1))
    table = kernels().pack(matrix_of(rows))
    assert torch.equal(kernels().embed(ints([0, 1]), table).cpu(), rows.dequantize())


def test_a_matrix_of_several_chunks_and_a_share_of_its_columns(monkeypatch):
    monkeypatch.setattr("tercet.ops.quantization.CHUNK_WEIGHTS", 1)
    matrix, ids = random_matrix("q5_k", 150, 512).columns(slice(200, 300)), ints(range(0, 150, 7))
    assert torch.equal(kernels().embed(ids, kernels().pack(matrix)), REFERENCE.embed(ids, REFERENCE.pack(matrix)))


@pytest.mark.parametrize("gated", [False, True])
def test_a_projection_of_mixed_formats(gated):
    ops, x, activation = kernels(), randn(3, 64), "silu" if gated else None
    matrices = [random_matrix("q4_0", 24, 64), random_matrix("q8_0", 24, 64)]
    exact = REFERENCE.pack(torch.cat([matrix.dequantize() for matrix in matrices]), gated=gated)
    joined = JoinedWeight.of(list(map(ops.pack, matrices)), gated=gated)
    assert_close(ops.linear(x, joined, activation), REFERENCE.linear(x, exact, activation), torch.float32)


@pytest.mark.parametrize(("name", "bits"), [("q4_0", 4.5), ("q4_k", 4.625), ("q5_0", 5.5), ("q6_k", 6.5625)])
def test_weights_stay_as_small_as_they_are_stored(name, bits):
    assert kernels().pack(random_matrix(name, 16, 512)).nbytes == 16 * 512 * bits / 8


def test_deterministic_results_ignore_the_batch(even_dot):
    ops, inputs = kernels(HALF, deterministic=True), 4096 if ON_GPU else 128
    x, weight = randn(100, inputs, dtype=HALF), ops.pack(random_matrix("awq", 64, inputs))
    assert torch.equal(ops.linear(x[7:8], weight), ops.linear(x, weight)[7:8])


@pytest.mark.parametrize("sample", ["gptq-act-order", *["awq", "ct-fp8", "ct-int", "fp8-block"] * ON_GPU])
def test_a_checkpoint_generates_as_on_the_reference_back_end(sample):
    kernels()
    check_against_the_reference_back_end(SAMPLES / sample, [{"max_tokens": 2}])


def int4pack_mm(x, words, group, scales_and_offsets):
    """What torch's int4mm.cu computes, thread by thread. Its builds for CPUs lack it."""
    assert x.dtype == scales_and_offsets.dtype == torch.bfloat16 and group in (32, 64, 128, 256)
    assert x.is_contiguous() and words.is_contiguous() and scales_and_offsets.is_contiguous()
    tiles, steps, _, inner = words.shape
    codes = torch.empty(tiles, 8, steps, inner, 32)
    for thread, byte in itertools.product(range(32), range(4)):
        column = 2 * (thread % 4 + 4 * byte)
        codes[:, thread // 4, :, :, column] = words[:, :, thread] >> 4 * byte & 15
        codes[:, thread // 4, :, :, column + 1] = words[:, :, thread] >> 16 + 4 * byte & 15
    scales, offsets = scales_and_offsets.float().repeat_interleave(group, 0).unbind(2)
    return (x.float() @ ((codes.view(8 * tiles, -1).T - 8) * scales + offsets)).bfloat16()


def scaled_mm(a, b, a_scales, a_recipe, b_scales, b_recipe, output_dtype):
    """With the demands that torch makes on a card."""
    assert a.dtype == b.dtype == torch.float8_e4m3fn and a.is_contiguous() and b.T.is_contiguous()
    assert a_recipe == b_recipe == F.ScalingType.RowWise and not b.shape[0] % 16 and not b.shape[1] % 16
    assert (a_scales.shape, b_scales.shape) == ((len(a), 1), (1, b.shape[1]))
    assert a_scales.dtype == b_scales.dtype == torch.float32 and a_scales.is_contiguous() and b_scales.is_contiguous()
    return (a.float() @ b.float() * a_scales * b_scales).to(output_dtype)


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q4_k", "awq", "fp8 by row"])
def test_the_products_of_torch(name, products, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(torch, "_weight_int4pack_mm", int4pack_mm)
        monkeypatch.setattr(F, "scaled_mm", scaled_mm)
    elif name not in FORMATS and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("This card has no FP8 arithmetic.")
    torch.manual_seed(0)
    matrix = random_matrix(name, 48, 500, shuffled=True) if name in FORMATS else fp8_by_row(48, 192)
    x, bias = randn(5, matrix.shape[1], dtype=torch.bfloat16), randn(48, dtype=torch.bfloat16) / 8
    ours = products.pack_quantized(matrix, bias, False, DEVICE)
    weight, exact = products.for_torch(ours), REFERENCE.pack(matrix, bias)
    assert products.product_works(weight.encoding, DEVICE) and weight.nbytes < 1.12 * ours.nbytes

    def assert_within_bfloat16(result, expected):
        assert (result - expected).norm() < 2**-7 * expected.norm()

    assert_within_bfloat16(weight.product(weight.in_column_order(x)), REFERENCE.linear(x.float(), exact))
    assert_within_bfloat16(kernels().embed(ints(range(48)), weight), exact.data)  # our kernels read the same weights


def test_torch_accepts_the_shapes_of_int4_weights_for_a_card(products):
    weight = products.for_torch(products.pack_quantized(random_matrix("awq", 48, 256), None, False, DEVICE))
    assert weight.data.shape == torch._convert_weight_to_int4pack(torch.empty(48, 128, device="meta").byte(), 4).shape
    with FakeTensorMode():
        x = torch.empty(3, 256, dtype=torch.bfloat16)
        data, both = (torch.empty(t.shape, dtype=t.dtype) for t in (weight.data, weight.scales_and_offsets))
        assert torch._weight_int4pack_mm(x, data, 128, both).shape == (3, 48)
    assert weight.suits(1) and not weight.suits(9)


@pytest.mark.parametrize(
    ("name", "rows", "inputs"),
    [("q5_0", 48, 256), ("fp8", 48, 256), ("awq", 50, 256), ("q4_0", 48, 96), ("awq", 48, 200)],
)
def test_what_torch_cannot_multiply_stays_with_triton(name, rows, inputs, products):
    assert products.for_torch(products.pack_quantized(random_matrix(name, rows, inputs), None, False, DEVICE)) is None


def missing(*arguments):
    raise RuntimeError("not available for this build")


@pytest.mark.parametrize("product", [missing, lambda x, *_: x[:, :32]])
def test_a_product_that_fails_its_trial_is_not_used(product, products, monkeypatch):
    monkeypatch.setattr(torch, "_weight_int4pack_mm", product)
    assert not products.product_works("int4", DEVICE)
