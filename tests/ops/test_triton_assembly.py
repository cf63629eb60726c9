"""The unpacking in assembly, which Triton's interpreter cannot run. An emulator of its instructions does."""

import numpy as np
import pytest
import torch

from tercet.ops.quantization import LEVELS, Quantized
from tests.ops import ptx
from tests.ops.quantized import CODES, FORMATS, random_matrix
from tests.ops.test_triton import DEVICE, ON_GPU, kernels

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def linear(monkeypatch):
    """The package, which must not be imported before the back end has chosen between a card and the interpreter."""
    kernels()
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from tercet.ops.triton import linear

    def emulate(builder, text, constraints, handles, types, *_):
        result = TensorHandle(ptx.run_elementwise(text, [handle.data for handle in handles]), tl.int16)
        return type("Call", (), {"get_result": lambda index: result})

    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", emulate)
    return linear


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("encoding", "takes_bytes"), [*((name, False) for name in CODES), ("int8", True), ("fp8", True)]
)
def test_every_word_gives_its_levels_exactly(encoding, takes_bytes, dtype, linear):
    """Each half of a register takes every value, beside a random other half."""
    random, count = np.random.default_rng(0), CODES[encoding]
    words = np.stack([random.permutation(1 << 16) for _ in range(2)], 1)
    loaded = words.astype(np.uint16)
    if count == 256:
        words = words[:4096] & 255
        loaded = words.astype(np.int8).astype(np.int8 if takes_bytes else np.int16)
    low_bits, high_bits = {"int2": (2, 0), "int3": (2, 1), "int5": (4, 1), "int6": (4, 2)}.get(encoding, (4, 0))
    tops, zeros = random.integers(1 << 16, size=words.shape), random.integers(count, size=words.shape)
    floats = np.zeros(words.shape, np.float32)
    operands = [loaded, tops.astype(np.uint16), zeros.astype(np.float32), floats, floats]

    for zero in (0, count // 2, None) if encoding.startswith("int") else (0,):
        texts = linear.assembly.assemble(
            encoding, dtype, zero, scaled=False, mins=False, takes_bytes=takes_bytes, levels=LEVELS.get(encoding)
        )
        for part, text in enumerate(texts):
            low, high = (words >> low_bits * part) % (1 << low_bits), (tops >> high_bits * part) % (1 << high_bits)
            codes = words if count == 256 else low | high << low_bits
            expected = levels(encoding)[codes] - torch.as_tensor(zeros if zero is None else zero)
            actual = torch.from_numpy(ptx.run_elementwise(text, operands)).view(dtype).float()
            assert ((actual == expected) | expected.isnan()).all()


def levels(encoding):
    codes = torch.arange(CODES[encoding], dtype=torch.uint8)[None]
    return Quantized(encoding=encoding.removeprefix("nv"), codes=codes, scales=torch.ones(1, 1)).dequantize()[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("with_mins", [False, True])
def test_each_weight_meets_its_own_factors_and_is_rounded_once(with_mins, dtype, linear):
    torch.manual_seed(0)
    codes, (scales, offsets) = torch.randint(16, (500, 2), dtype=torch.int16), torch.randn(2, 500, 2)
    text = linear.assembly.assemble("int4", dtype, 3, scaled=True, mins=with_mins)[0]
    actual = ptx.run_elementwise(text, [tensor.numpy() for tensor in (codes, codes, scales, scales, offsets)])
    expected = (codes - 3) * scales.to(dtype).double() + offsets.to(dtype).double() * with_mins
    assert torch.equal(torch.from_numpy(actual).view(dtype), expected.to(dtype))


def passes_its_trial(linear, name):
    sample, ops = random_matrix(name, 1, 256).sample, kernels(torch.float16)
    card = ops.card._replace(capability=90) if name == "fp8" and not ON_GPU else ops.card  # which takes bytes
    return linear.self_check.assembly_works(sample, ops.dtype, card, DEVICE)


@pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 0), reason="This card uses no assembly.")
@pytest.mark.parametrize("name", FORMATS)
def test_the_product_passes_its_trial(name, linear):
    assert passes_its_trial(linear, name)


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [("awq", "codes, 12", "codes, 11"), ("iq4_nl", "0x3f2d1801", "0x3f2d1808"), ("q4_1", "cvt.rn", "no.such.thing")],
)
def test_wrong_assembly_fails_its_trial(name, right, wrong, linear, monkeypatch, caplog):
    text = linear.assembly._Program.text
    monkeypatch.setattr(linear.assembly._Program, "text", lambda program: text(program).replace(right, wrong))
    assert not passes_its_trial(linear, name)
    assert "is not used, and a slower one is" in caplog.text


@pytest.mark.parametrize("works", [False, True])
def test_a_format_is_tried_once_and_stays_portable_if_it_fails(works, linear, monkeypatch):
    trials, check = [], linear.self_check
    monkeypatch.setattr(check, "assembly_works", lambda *arguments: trials.append(arguments) or works)
    monkeypatch.setattr(check, "_verdicts", {})
    for inputs in (256, 512):
        matrix = random_matrix("awq", 8, inputs)
        weight = linear.weights.pack_quantized(matrix, None, False, torch.device("meta"))
        weight = check.with_fastest_unpacking(weight, matrix, torch.float16, check.Card(132, 90))
        assert (weight.packing.assembly is not None) == works
    assert len(trials) == 1
