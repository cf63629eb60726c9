"""GPTQ, AWQ, compressed-tensors and FP8 checkpoints, as their makers' tools wrote them."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tercet.core.config import EngineConfig
from tercet.frontend.batch.fingerprint import model_digest
from tercet.frontend.tools.verify.dequantize import dequantized_weights
from tercet.ops import load_ops
from tercet.ops.quantization import QuantizedMatrix
from tercet.testing import Reference
from tercet.workers.loader.checkpoint import open_checkpoint
from tercet.workers.loader.formats.detect import find_scheme, open_weights
from tercet.workers.models.load import load_model
from tercet.workers.parallel import Parallel
from tests.checkpoints import FAMILIES, ON_TRANSFORMERS, SPARSE, VOCAB, tiny_checkpoint
from tests.sweeps import sweep
from tests.workers.loader.formats.make_samples import RECIPES, SAMPLES, digest
from tests.workers.loader.formats.writer import write_quantized
from tests.workers.model_driver import CPU, PROMPTS, SOURCES, assert_close, load, run

DOWN = "model.layers.1.mlp.down_proj"


def matrices(folder):
    checkpoint = open_checkpoint(EngineConfig(model=str(folder)))
    tensors = open_weights(checkpoint, find_scheme(checkpoint))[0].under("")
    return {name.removesuffix(".weight"): m for name, m in tensors.items() if isinstance(m, QuantizedMatrix)}


def expected_digests(sample):
    return json.loads((SAMPLES / sample / "digests.json").read_text())


def changed(sample, folder, settings=None, tensors=None):
    """A copy with changes to its quantization_config, and `tensors` applied to its tensors. Else it has none."""
    config = json.loads((SAMPLES / sample / "config.json").read_text())
    config["quantization_config"] |= settings or {}
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    if tensors:
        stored = load_file(SAMPLES / sample / "model.safetensors")
        stored |= tensors(stored)
        save_file({k: v.contiguous() for k, v in stored.items() if v is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("sample", RECIPES)
def test_layers_equal_those_that_the_makers_dequantise(sample):
    found = matrices(SAMPLES / sample)
    assert {name: digest(matrix.dequantize()) for name, matrix in found.items()} == expected_digests(sample)
    for matrix in found.values():
        assert torch.equal(matrix.rows(slice(3, 29)).dequantize(), matrix.dequantize()[3:29])


@pytest.mark.parametrize("sample", RECIPES)
@torch.no_grad()
def test_models_equal_transformers(sample):
    folder = SAMPLES / sample
    config = transformers.AutoConfig.from_pretrained(folder)
    weights = dequantized_weights(str(folder), None, config)
    for name, expected in expected_digests(sample).items():
        weight = weights[f"{name}.weight"]
        assert digest(weight.T if config.model_type == "gpt2" else weight) == expected
    family = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    theirs = family.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)
    expected = [theirs(torch.tensor([prompt])).logits[0] for prompt in PROMPTS]
    assert_close(run(*load(folder)), expected)

    model, ops = load(folder, "cpu")
    for ours, exact in zip(run(model, ops), expected, strict=True):  # activations may be rounded to 8 bits
        assert (ours - exact).norm() < 0.04 * exact.norm()
    on_disk = (folder / "model.safetensors").stat().st_size
    assert model.weight_bytes < 1.15 * on_disk


def test_symmetric_layers_keep_no_zeros_and_scales_keep_their_type():
    rows = matrices(SAMPLES / "gptq-phi3")[DOWN].read(0, 2)
    assert (rows.encoding, rows.group, rows.zero, rows.zeros) == ("int4", 64, 8, None)
    rows = matrices(SAMPLES / "ct-w8a8")[DOWN].read(0, 2)
    assert (rows.encoding, rows.group, rows.scales.dtype) == ("int8", 160, torch.bfloat16)
    assert matrices(SAMPLES / "gptq-v2")[DOWN].order is None
    assert matrices(SAMPLES / "gptq-act-order")[DOWN].order is not None


def test_a_gptq_zero_of_0_borrows_from_its_neighbour(tmp_path):
    source = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    tensors[f"{DOWN}.weight"] = torch.where(
        torch.arange(64)[:, None] % 3 == 0, torch.rand(64, 160), torch.randn(64, 160)
    )
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, source / "model.safetensors")
    quantized, twin = write_quantized(source, tmp_path)
    matrix = matrices(quantized)[DOWN]
    assert not matrix.read(0, 1).zeros.any()
    assert torch.equal(matrix.dequantize(), load_file(twin / "model.safetensors")[f"{DOWN}.weight"])


TWINS = [family for family in FAMILIES if family not in ("gpt2", *SPARSE)]


@pytest.mark.parametrize("family", sweep(TWINS, usual=["llama", "phi3", "qwen3_next", "bart", "helium", "idefics3"]))
def test_every_family_gives_the_logits_of_its_dequantised_twin(family, tmp_path):
    tables = ("embed_tokens", "embed_in") if family in ON_TRANSFORMERS else ()
    folders = write_quantized(tiny_checkpoint(family), tmp_path, wanted=lambda name: not any(t in name for t in tables))
    assert len(matrices(folders[0])) >= 8
    results = []
    for model, ops in map(load, folders):
        spec = model.spec
        images = torch.ones(1, *spec.image_shape) if spec.image_shape else None
        prompt = [VOCAB] * spec.image_tokens * (not spec.encoder) + PROMPTS[1]
        results.append(run(model, ops, [prompt], SOURCES[:1], images))
    assert_close(*results, 1e-5)


@pytest.mark.parametrize("family", ["gpt_oss_mxfp4", "deepseek_v3", "qwen3_moe"])
@torch.no_grad()
def test_quantised_experts_stay_small_and_equal_what_verify_runs(family, tmp_path):
    folder = tiny_checkpoint(family)
    if family != "gpt_oss_mxfp4":
        folder, _ = write_quantized(folder, tmp_path, "fp8", lambda name: "_proj" in name)
    reference = Reference(str(folder))
    expected = [reference.model(torch.tensor([prompt])).logits[0] for prompt in PROMPTS]
    assert reference.is_quantized
    assert_close(run(*load(folder)), expected)

    model, ops = load(folder, "cpu")
    errors = [
        (ours - exact).norm(dim=1) / exact.norm(dim=1) for ours, exact in zip(run(model, ops), expected, strict=True)
    ]
    assert torch.cat(errors).median() < 0.02  # rounded activations may pick other experts for a few tokens
    assert model.weight_bytes < 0.6 * load(tiny_checkpoint(family.removesuffix("_mxfp4")), "cpu")[0].weight_bytes


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("aria_text", "both quantised weights and experts of an unusual kind"),
        ("helium", r"model\.embed_tokens\.weight is quantised"),
    ],
)
def test_transformers_code_takes_only_quantised_linear_layers(family, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(write_quantized(tiny_checkpoint(family), tmp_path)[0])


@pytest.mark.parametrize(
    ("sample", "file", "settings"),
    [
        ("gptq-phi3", "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_a_config_in_a_file_of_its_own(sample, file, settings, tmp_path):
    folder = shutil.copytree(SAMPLES / sample, tmp_path / "old")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="has quantised tensors, but no quantization_config"):
        load(folder)
    (folder / file).write_text(json.dumps(settings))
    assert_close(run(*load(folder)), run(*load(SAMPLES / sample)), 0)
    weights = dequantized_weights(str(folder), None, transformers.AutoConfig.from_pretrained(folder))
    assert digest(weights[f"{DOWN}.weight"]) == expected_digests(sample)[DOWN]


def test_int8_applies_to_the_layers_that_are_still_float():
    config = EngineConfig(model=str(SAMPLES / "awq"), quantization="int8")
    ops = load_ops("cpu", CPU, torch.float32, quantization="int8")
    model = load_model(open_checkpoint(config), ops, config, Parallel())
    table = load_file(SAMPLES / "awq" / "model.safetensors")["model.embed_tokens.weight"]
    saved = load(SAMPLES / "awq", "cpu")[0].weight_bytes - model.weight_bytes
    assert saved == load_ops("cpu", CPU, torch.float32).pack(table).nbytes - ops.pack(table).nbytes > 0.7 * table.nbytes


def group(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("sample", "settings", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quantised with bitsandbytes, which is not supported"),
        ("awq", {"version": "gemv"}, "the layout 'gemv'"),
        ("awq", {"backend": "llm-awq"}, "the layout 'llm-awq'"),
        ("awq", {"bits": 8}, "AWQ weights of other than 4 bits"),
        ("gptq-v2", {"bits": 3}, "3-bit weights"),
        ("gptq-v2", {"dynamic": {"+:.*": {"bits": 2}}}, "2-bit weights"),
        ("gptq-v2", {"bits": "four"}, "quantization_config .* is wrong.*bits"),
        ("gptq-v2", {"group_size": 16}, "groups of 16 weights"),
        ("gptq-v2", {"group_size": 0}, "blocks of 1 by 0"),
        ("gptq-v2", {"checkpoint_format": "marlin"}, "the layout 'marlin'"),
        ("gptq-v2", {"pack_dtype": "int16"}, "packed in int16"),
        ("gptq-v2", {"rotation": "hadamard"}, r"a transform or an adapter \(rotation\)"),
        ("auto-round", {"data_type": "mx_fp"}, "the type mx_fp"),
        ("auto-round", {"packing_format": "auto_round:mlx"}, "the layout 'auto_round:mlx'"),
        ("fp8-block", {"fmt": "e5m2"}, "the type e5m2"),
        ("fp8-block", {"fmt": "float8_e4m3fnuz"}, "the type float8_e4m3fnuz"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "the algorithm 'NVFP4_AWQ'"),
        ("modelopt-mixed", {"quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "the algorithm 'W4A8_AWQ'"),
        ("ct-w8a8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, r"sparse weights \(sparse-24-bitmask\)"),
        ("ct-w8a8", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("ct-w8a8", group() | {"format": "dense"}, "the format 'dense'"),
        ("ct-w8a8", group() | {"format": "mxfp6-pack-quantized"}, "the format 'mxfp6-pack-quantized'"),
        ("ct-w8a8", group(type="float", num_bits=4), "4-bit float weights"),
        ("ct-w8a8", group(strategy="tensor_group"), "the strategy 'tensor_group'"),
    ],
)
def test_what_is_unsupported_is_refused_before_any_weight_is_needed(sample, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(changed(sample, tmp_path, settings))


@pytest.mark.parametrize("kept", [4, 500, -1])
def test_a_truncated_file_is_named(kept, tmp_path):
    (changed("awq", tmp_path) / "model.safetensors").write_bytes(
        (SAMPLES / "awq/model.safetensors").read_bytes()[:kept]
    )
    with pytest.raises(OSError, match=r"model\.safetensors is damaged or incomplete"):
        load(tmp_path)


def test_the_batch_fingerprint_follows_the_codes_and_the_settings(tmp_path):
    def digest_with(**changes):
        return model_digest(EngineConfig(model=str(changed("gptq-act-order", tmp_path, **changes))))

    shutil.copy(SAMPLES / "gptq-act-order/model.safetensors", tmp_path)
    original = digest_with()
    assert original == model_digest(EngineConfig(model=str(SAMPLES / "gptq-act-order")))
    assert digest_with(settings={"checkpoint_format": "gptq_v2"}) != original
    assert digest_with(tensors=lambda stored: {f"{DOWN}.qweight": ~stored[f"{DOWN}.qweight"]}) != original


def test_dummy_weights_are_refused_because_they_would_be_floats():
    with pytest.raises(ValueError, match="load_format='dummy' makes float weights"):
        load(SAMPLES / "awq", load_format="dummy")


@pytest.mark.parametrize(
    ("sample", "settings", "part", "change", "message"),
    [
        ("awq", {}, "qzeros", lambda old: None, "lacks the tensor {}"),
        ("awq", {}, "qweight", lambda old: old[:, :-1], "{}, torch.int32 of the shape"),
        ("awq", {}, "qweight", lambda old: old[:-8], r"layer .*down_proj has the shape \[64, 184\]"),
        ("awq", {}, "scales", lambda old: old.int(), "{}, torch.int32"),
        ("awq", {}, "lora_A", lambda old: torch.ones(2), "{} is not supported"),
        ("awq", {}, "act.scales", lambda old: torch.ones(2), "{} is not supported"),
        (
            "awq",
            {"group_size": 32},
            "scales",
            lambda old: old,
            "scales, .* does not agree with the quantization_config",
        ),
        ("gptq-v2", {"bits": 4}, "qzeros", lambda old: old, "qzeros, .* does not agree"),
        ("gptq-act-order", {}, "g_idx", lambda old: old + 1, "{}, .* does not agree"),
        ("gptq-act-order", {}, "g_idx", lambda old: old * 0, "{}, .* does not agree"),
        ("ct-int", {}, "weight_shape", lambda old: old * 2, "weight_packed, .* does not agree"),
        ("ct-int", {}, "weight_zero_point", lambda old: old[:-1], "{}, .* does not agree"),
        ("ct-w8a8", {}, "weight_scale", lambda old: None, "down_proj.weight is torch.int8, but it has no scales"),
        ("ct-w8a8", {}, "weight", lambda old: old.half(), "{}, torch.float16"),
        ("ct-w8a8", group(strategy="channel", symmetric=False), "weight", lambda old: old, "lacks .*weight_zero_point"),
        ("ct-fp4", {}, "weight_global_scale", lambda old: None, "lacks the tensor {}"),
        ("ct-fp4", {}, "weight_global_scale", lambda old: old * 0, "{}, .* does not agree"),
        ("ct-fp4", {}, "weight_scale", lambda old: old[:, 1:], "{}, .* does not agree"),
        ("ct-fp4", {}, "pre_quant_scale", lambda old: torch.ones(2), "{} is not supported"),
        ("ct-fp8", {}, "weight_scale_2", lambda old: torch.ones(1), "{}, .* does not agree"),
        ("ct-fp8", {}, "weight", lambda old: old.view(torch.float8_e5m2), "{}, torch.float8_e5m2"),
    ],
)
def test_an_inconsistent_layer_is_named_before_any_is_loaded(
    sample, settings, part, change, message, tmp_path, monkeypatch
):
    name = f"{DOWN}.{part}"
    folder = changed(sample, tmp_path, settings, lambda stored: {name: change(stored.get(name))})
    monkeypatch.setattr("tercet.workers.progress.tick", lambda: pytest.fail("A layer was loaded."))
    with pytest.raises(ValueError, match=message.format(name)):
        load(folder)


@pytest.mark.parametrize("sample", ["ct-int", "gptq-phi3"])
def test_the_memory_check_counts_quantised_sizes(sample, monkeypatch):
    size = load(SAMPLES / sample, "cpu", torch.float16)[0].weight_bytes
    floats = 1.5 if sample == "gptq-phi3" else 1.05  # transformers holds its embedding as float32 meanwhile
    monkeypatch.setattr("tercet.workers.models.fit.free_memory", lambda device: floats * size)
    assert load(SAMPLES / sample, "cpu", torch.float16)[0].weight_bytes == size
    monkeypatch.setattr("tercet.workers.models.fit.free_memory", lambda device: 0.6 * size)
    with pytest.raises(ValueError, match=r"The weights need .* or more"):
        load(SAMPLES / sample, "cpu", torch.float16)


def test_a_model_that_cannot_fit_even_in_4_bits_is_refused_before_its_download(tmp_path):
    with pytest.raises(ValueError, match=r"weights need 19,200\.0 GB or more"):
        load(changed("awq", tmp_path), hf_overrides={"intermediate_size": 10**11})


@pytest.mark.parametrize("sample", ["awq", "gptq-phi3"])
def test_loading_dequantises_nothing(sample, monkeypatch):
    monkeypatch.setattr("tercet.ops.quantization.Quantized.dequantize", lambda rows: pytest.fail("It was dequantised."))
    assert load(SAMPLES / sample, "cpu")[0].weight_bytes


def test_a_named_format_must_be_the_checkpoints_own():
    assert load(SAMPLES / "awq", quantization="awq_marlin")[0].weight_bytes == load(SAMPLES / "awq")[0].weight_bytes
    with pytest.raises(ValueError, match=r"quantization is 'gptq', but .* is quantised with awq"):
        load(SAMPLES / "awq", quantization="gptq")
    with pytest.raises(ValueError, match=r"quantization is 'fp8', but .* is quantised with awq"):
        load(SAMPLES / "awq", quantization="fp8")
    with pytest.raises(ValueError, match=r"quantization is 'awq', but .* is not quantised"):
        load(tiny_checkpoint("llama"), quantization="awq")
