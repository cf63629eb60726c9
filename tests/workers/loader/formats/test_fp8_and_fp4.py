"""The many ways in which FP8 and NVFP4 checkpoints are stored and named, and FP8 at load."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from tercet.frontend.tools.verify.dequantize import dequantized_weights
from tests.checkpoints import tiny_checkpoint
from tests.vision_checkpoints import vision_checkpoint
from tests.workers.loader.formats.make_samples import SAMPLES, digest
from tests.workers.loader.formats.test_quantized_tensors import changed, expected_digests, matrices
from tests.workers.loader.formats.writer import write_quantized
from tests.workers.model_driver import assert_close, load, run

BLOCK = 32


@pytest.mark.parametrize(
    "settings",
    [{"fmt": fmt} for fmt in ("float8_e4m3fn", "torch.float8_e4m3fn", "E4M3", "fp8_e4m3", None)]
    + [{"quant_method": "FP8"}],
)
def test_any_spelling_of_e4m3(settings, tmp_path):
    found = matrices(changed("fp8-block", tmp_path, settings, lambda stored: {}))
    assert {name: digest(matrix.dequantize()) for name, matrix in found.items()} == expected_digests("fp8-block")


def layers_with_fp8_inputs(folder):
    return {name.rpartition(".")[2] for name, matrix in matrices(folder).items() if matrix.sample.fp8_inputs}


def test_activations_are_fp8_only_where_the_checkpoint_says_so(tmp_path):
    attention, gate_and_up = {"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"}
    everything = {*attention, *gate_and_up, "o_proj", "down_proj"}
    assert layers_with_fp8_inputs(SAMPLES / "fp8-block") == layers_with_fp8_inputs(SAMPLES / "ct-fp8") == everything
    assert layers_with_fp8_inputs(SAMPLES / "modelopt-mixed") == attention | gate_and_up
    assert not layers_with_fp8_inputs(SAMPLES / "ct-w8a8")
    groups = json.loads((SAMPLES / "ct-fp8/config.json").read_text())["quantization_config"]["config_groups"]
    groups["group_1"]["input_activations"] = None
    weights_only = changed("ct-fp8", tmp_path, {"config_groups": groups}, lambda stored: {})
    assert layers_with_fp8_inputs(weights_only) == everything - gate_and_up


def without_quantization_config(sample, folder):
    folder = shutil.copytree(SAMPLES / sample, folder / "old")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("sample", ["modelopt-nvfp4", "modelopt-mixed"])
def test_a_format_that_only_hf_quant_config_names(sample, tmp_path):
    folder = without_quantization_config(sample, tmp_path)
    assert_close(run(*load(folder)), run(*load(SAMPLES / sample)), 0)
    assert load(folder, quantization="modelopt_fp4")[0].weight_bytes == load(folder)[0].weight_bytes
    weights = dequantized_weights(str(folder), None, transformers.AutoConfig.from_pretrained(folder))
    assert all(digest(weights[f"{name}.weight"]) == hashed for name, hashed in expected_digests(sample).items())


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A16_AWQ"}}, "the algorithm 'W4A16_AWQ'"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 64}}, "groups of 64"),
        ("hf_quant_config.json", {"quantization": []}, "quantization_config .* is wrong"),
        ("quantize_config.json", {"bits": 3}, "3-bit weights"),
        ("quant_config.json", {"w_bit": 4, "version": "GEMV"}, "the layout 'GEMV'"),
    ],
)
def test_a_config_in_its_own_file_is_refused_before_any_weight_is_needed(file, settings, message, tmp_path):
    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "model")
    (folder / file).write_text(json.dumps(settings))
    load(folder)  # it was left beside float weights
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        load(folder)


def in_blocks(stack):
    """[experts, any, any] -> codes, scales, and the weights that they stand for."""
    _, height, width = stack.shape
    scales = F.max_pool2d(stack.abs(), BLOCK, ceil_mode=True) / 448
    each = scales.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)[:, :height, :width]
    codes = (stack / each).to(torch.float8_e4m3fn)
    return {"": codes, "_scale_inv": scales}, codes.float() * each


def by_expert(stack):
    scales = stack.abs().amax((1, 2), keepdim=True) / 448
    codes = (stack / scales).to(torch.float8_e4m3fn)
    return {"": codes, "_scale_inv": scales, "_activation_scale": torch.ones(len(stack))}, codes.float() * scales


def write_stacked(source, folder, quantize, transposed):
    """A checkpoint whose experts are in FP8 stacks, and its twin with the same weights as floats."""
    model = transformers.AutoModel.from_pretrained(source)
    tensors = load_file(f"{source}/model.safetensors")
    stored = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    rounded = dict(stored)
    layers = sorted({name.partition(".experts.")[0] for name in tensors if ".experts." in name})
    modules = [module for name, module in model.named_modules() if name.endswith(".experts")]
    for layer, module in zip(layers, modules, strict=True):
        for stack in ("gate_up_proj", "down_proj"):
            weights = getattr(module, stack).data * torch.rand(getattr(module, stack).shape[1], 1)
            is_turned = transposed and weights.shape[1] != weights.shape[2]
            parts, floats = quantize(weights.mT if is_turned else weights)
            rounded[f"{layer}.experts.{stack}"] = floats
            stored |= {f"{layer}.experts.{stack}{suffix}": part for suffix, part in parts.items()}
    folders = [shutil.copytree(source, folder / name) for name in ("quantized", "twin")]
    for place, weights in zip(folders, (stored, rounded), strict=True):
        save_file({name: tensor.contiguous() for name, tensor in weights.items()}, place / "model.safetensors")
    config = json.loads((folders[0] / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (folders[0] / "config.json").write_text(json.dumps(config))
    return folders


@pytest.mark.parametrize(
    ("family", "quantize", "transposed"),
    [
        ("qwen3_vl_moe", in_blocks, True),
        ("qwen3_moe", in_blocks, True),
        ("qwen3_moe", in_blocks, False),
        ("qwen3_moe", by_expert, False),
        ("olmoe", in_blocks, False),  # which runs on transformers' code
    ],
)
def test_stacked_fp8_experts(family, quantize, transposed, tmp_path):
    source = vision_checkpoint(family) if "_vl_" in family else tiny_checkpoint(family)
    quantized, twin = write_stacked(source, tmp_path, quantize, transposed)
    expected = run(*load(twin))
    assert_close(run(*load(quantized)), expected, 1e-5)
    assert_close(run(*load(quantized, "cpu")), expected)
    weights = dequantized_weights(str(quantized), None, transformers.AutoConfig.from_pretrained(quantized))
    torch.testing.assert_close(weights, load_file(twin / "model.safetensors"), atol=0, rtol=0)


def test_a_stack_whose_scales_do_not_fit_is_named(tmp_path):
    def cut(stack):
        parts, floats = in_blocks(stack)
        return parts | {"_scale_inv": parts["_scale_inv"][1:]}, floats

    with pytest.raises(ValueError, match=r"gate_up_proj.*scale_inv, .* does not agree"):
        load(write_stacked(tiny_checkpoint("qwen3_moe"), tmp_path, cut, False)[0])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "olmoe"])
def test_fp8_at_load_rounds_each_row_of_the_projections_and_nothing_else(family, tmp_path):
    source = tiny_checkpoint(family)
    quantized, twin = write_quantized(source, tmp_path, "fp8", lambda name: "_proj" in name)
    assert_close(run(*load(source, quantization="fp8")), run(*load(twin)), 1e-5)
    model, ops = load(source, "cpu", quantization="fp8")
    assert_close(run(model, ops), run(*load(twin)))
    assert model.weight_bytes == load(quantized, "cpu")[0].weight_bytes < 0.8 * load(source, "cpu")[0].weight_bytes


def test_fp8_only_confirms_the_format_of_an_fp8_checkpoint(tmp_path):
    folder, _ = write_quantized(tiny_checkpoint("llama"), tmp_path, "fp8", lambda name: "down_proj" in name)
    assert_close(run(*load(folder, quantization="fp8")), run(*load(folder)), 0)
