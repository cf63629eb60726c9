"""Quantised weights on the Triton back end, against `dequantize`: on a GPU if there is one, else interpreted."""

import pytest
import torch

from tercet.ops import JoinedWeight, Router
from tercet.ops.quantization import Quantized
from tests.ops.quantized import FORMATS, matrix_of, random_matrix
from tests.ops.test_triton import HALF, ON_GPU, REFERENCE, assert_close, even_dot, ints, kernels, randn, strided
from tests.ops.test_triton_engine import check_against_the_reference_back_end
from tests.sweeps import slow
from tests.workers.loader.formats.make_samples import SAMPLES

__all__ = ["even_dot"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
# The interpreter is slow, and these two take no path that iq3_xxs, iq2_s and iq4_nl do not.
IN_ORDER = [name for name in FORMATS if ON_GPU or name not in ("iq2_xxs", "iq3_s")]
USUAL = ("awq", "fp8", "nvfp4", "q4_k", "q6_k", "iq3_xxs")


@pytest.mark.parametrize(
    ("name", "shuffled"),
    [(name, False) if name in USUAL else slow(name, False) for name in IN_ORDER]
    + [(name, True) for name in (FORMATS if ON_GPU else ["q4_1", "gptq8"])],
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


@pytest.mark.parametrize(
    ("name", "bits"), [("q4_0", 4.5), ("q4_k", 4.625), ("q5_0", 5.5), ("q6_k", 6.625), ("awq", 4.25), ("q8_0", 8.5)]
)
def test_weights_stay_as_small_as_they_are_stored(name, bits):
    assert kernels().pack(random_matrix(name, 64, 512)).nbytes == 64 * 512 * bits / 8


@pytest.mark.parametrize("group", [32, 64, 96, 384, 768])
@pytest.mark.parametrize(("encoding", "extra"), [("int4", None), ("int8", "zeros"), ("int4", "mins")])
def test_groups_of_any_size(group, encoding, extra):
    """768 is the whole row."""
    torch.manual_seed(0)
    codes, scales = torch.randint(16, (5, 768), dtype=torch.uint8), torch.randn(5, 768 // group).half()
    extras = {None: {}, "zeros": {"zeros": codes[:, : 768 // group]}, "mins": {"mins": scales.flip(0)}}
    matrix = matrix_of(Quantized(encoding=encoding, codes=codes, scales=scales, **extras[extra]))
    assert torch.equal(kernels().embed(ints(range(5)), kernels().pack(matrix)).cpu(), matrix.dequantize())


@pytest.mark.parametrize(
    ("name", "tokens", "inputs", "gated"),
    [("awq", 3, 1100, True), ("nvfp4", 1, 1100, False), ("q6_k", 33, 256, True), ("q8_0", 513, 32, True)],
)
def test_the_activation_is_applied_whether_the_product_is_split_or_whole_or_written_out(name, tokens, inputs, gated):
    torch.manual_seed(0)
    ops, matrix, bias, x = (
        kernels(HALF),
        random_matrix(name, 42, inputs),
        randn(42),
        strided(tokens, inputs, dtype=HALF),
    )
    expected = REFERENCE.linear(x.float(), REFERENCE.pack(matrix, bias, gated=gated), "silu")
    assert_close(ops.linear(x, ops.pack(matrix, bias, gated=gated), "silu"), expected, HALF)


@pytest.mark.parametrize(("rows", "inputs", "shuffled"), [(10, 4500, False), (70, 300, True), (70, 96, False)])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_one_token_times_fp8_weights(rows, inputs, shuffled, activation):
    """96 inputs are one group."""
    torch.manual_seed(0)
    ops, matrix, x = kernels(), random_matrix("fp8", rows, inputs, shuffled), randn(1, inputs)
    if not ON_GPU:
        ops.card = ops.card._replace(capability=89)  # which has the FP8 type
    bias, gated = randn(rows) if activation else None, activation is not None
    expected = REFERENCE.linear(x, REFERENCE.pack(matrix, bias, gated=gated), activation)
    assert_close(ops.linear(x, ops.pack(matrix, bias, gated=gated), activation), expected, torch.float32)


@pytest.mark.parametrize("name", [None, "nvfp4"])
def test_one_token_s_experts_are_added_up_with_the_same_bits_as_among_other_tokens(name, even_dot):
    torch.manual_seed(0)
    ops, router, x, logits = kernels(HALF), Router(count=3), strided(2, 32, dtype=HALF), randn(2, 4)

    def matrices(rows, inputs):
        return [(random_matrix(name, rows, inputs) if name else randn(rows, inputs) / 8, randn(rows)) for _ in range(4)]

    def mixer(ops):
        weights = ops.pack_groups(4, into.__getitem__, gated=True), ops.pack_groups(4, down.__getitem__)
        return lambda part: ops.mix_experts(x[part].to(ops.dtype), *weights, ops.route(logits[part], router), "silu")

    into, down = matrices(48, 32), matrices(66, 24)
    mix = mixer(ops)
    together = mix(slice(0, 2))
    assert_close(together, mixer(REFERENCE)(slice(0, 2)), HALF)
    for token in (slice(0, 1), slice(1, 2)):  # the second finds the counters as the first left them
        assert torch.equal(mix(token), together[token])


@pytest.mark.parametrize("name", FORMATS if ON_GPU else ["awq", "q6_k", "nvfp4"])
def test_deterministic_results_ignore_the_batch(name, even_dot):
    ops, inputs = kernels(HALF, deterministic=True), 4096 if ON_GPU else 256
    x, weight = randn(600 if ON_GPU else 70, inputs, dtype=HALF), ops.pack(random_matrix(name, 64, inputs), gated=True)
    crowd = ops.linear(x, weight, "silu")
    for tokens in (1, 20, 60) if ON_GPU else (1,):
        assert torch.equal(ops.linear(x[7 : 7 + tokens], weight, "silu"), crowd[7 : 7 + tokens])


@pytest.mark.parametrize("sample", ["gptq-act-order", *["awq", "ct-fp8", "ct-int", "fp8-block"] * ON_GPU])
def test_a_checkpoint_generates_as_on_the_reference_back_end(sample):
    kernels()
    check_against_the_reference_back_end(SAMPLES / sample, [{"max_tokens": 2}])
