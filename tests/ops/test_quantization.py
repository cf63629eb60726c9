"""Cutting, joining and scaling a quantised matrix do to its weights what they do to a tensor."""

import random

import pytest
import torch
from torch.testing import assert_close

from tercet.ops import quantization
from tercet.ops.quantization import Quantized, join_rows, quantize_fp8, quantize_int8
from tests.ops.quantized import FORMATS, random_matrix


def test_a_weight_is_what_the_formula_says():
    def full(value, columns, dtype):
        return torch.full((1, columns), value, dtype=dtype)

    rows = Quantized(
        encoding="int4",
        codes=full(9, 64, torch.uint8),
        scales=full(0.5, 1, torch.float16),
        zeros=full(2, 1, torch.uint8),
        mins=full(0.25, 1, torch.float16),
        subscales=torch.tensor([[3, -1]], dtype=torch.int8),
        submins=torch.tensor([[4, 8]], dtype=torch.int8),
    )
    assert rows.dequantize().tolist() == [[9.5] * 32 + [-5.5] * 32]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shuffled", [False, True])
def test_any_cut_holds_the_same_weights(name, shuffled, monkeypatch):
    monkeypatch.setattr(quantization, "CHUNK_WEIGHTS", 1)
    rng = random.Random(0)
    matrix = random_matrix(name, 150, 700, shuffled)
    weights = matrix.dequantize()
    for _ in range(5):
        rows, columns = (slice(*sorted(rng.sample(range(size + 1), 2))) for size in matrix.shape)
        assert torch.equal(matrix.rows(rows).columns(columns).dequantize(), weights[rows, columns])
    parts = [matrix.rows(slice(70, 150)), matrix.rows(slice(0, 3)), matrix]
    assert torch.equal(join_rows(parts).dequantize(), torch.cat([weights[70:], weights[:3], weights]))
    assert_close(matrix.scaled(0.3).dequantize(), weights * 0.3)


def test_a_share_of_the_columns_holds_little_more_than_its_own_codes():
    aligned = random_matrix("q4_k", 4, 1024).columns(slice(512, 1024))
    assert aligned.order is None and aligned.read(0, 1).codes.shape == (1, 512)
    cut = random_matrix("nvfp4", 4, 1024).columns(slice(256, 512)).sample
    assert (cut.codes.shape, cut.scales.shape, cut.subscales.shape) == ((1, 256), (1, 1), (1, 16))
    torch.manual_seed(0)
    scattered = random_matrix("awq", 4, 1024, shuffled=True).columns(slice(0, 256))
    assert scattered.read(0, 1).codes.shape == (1, 512)


def test_only_matrices_of_one_format_and_order_join():
    plain = random_matrix("q4_0", 4, 256)
    assert plain.can_join(random_matrix("q4_0", 9, 256))
    assert not any(plain.can_join(random_matrix(name, 4, 256)) for name in FORMATS if name != "q4_0")
    assert not plain.can_join(random_matrix("q4_0", 4, 256, shuffled=True))


def test_an_nvfp4_subscale_is_an_e4m3_number():
    subscales = torch.tensor([[0x38, 0x7E]], dtype=torch.int8)  # 1 and 448
    codes = torch.full((1, 32), 11, dtype=torch.uint8)  # -1.5 in E2M1
    rows = Quantized(encoding="nvfp4", codes=codes, scales=torch.full((1, 1), 0.5), subscales=subscales)
    assert rows.dequantize().tolist() == [[-1.5] * 16 + [-672] * 16]


def test_fp8_keeps_four_bits_of_each_weight():
    weight = (torch.rand(5, 100) + 0.01) * torch.tensor([[0], [1e-6], [-1], [1], [1e6]])
    assert ((quantize_fp8(weight).dequantize() - weight).abs() <= weight.abs() / 16).all()


def test_int8_is_within_half_a_step_of_each_group():
    weight = torch.randn(5, 100) * torch.logspace(-6, 6, 5)[:, None]
    steps = torch.cat([part.abs().amax(1, True).expand_as(part) for part in weight.split(64, 1)], 1) / 127
    assert ((quantize_int8(weight).dequantize() - weight).abs() <= 0.5001 * steps).all()
