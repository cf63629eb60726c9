"""Popular checkpoints, in the forms in which their makers publish them."""

import json
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tercet.workers.loader.lora_weights import plain_name
from tests.adapters import save_adapter
from tests.published import CONFIGS, auto_class, published_checkpoint
from tests.workers.loader.formats.writer import pack_nibbles
from tests.workers.model_driver import PROMPTS, assert_close, load, run
from tests.workers.step.test_adapters import check_in_one_batch
from tests.workers.step.test_runner import Worker, restore_torch  # noqa: F401

# From the makers' own indexes: tensors that transformers calls otherwise once it has loaded them.
REAL_NAMES = {
    "GLM-4.7-Flash": ["model.layers.1.mlp.experts.0.gate_proj.weight"],
    "Kimi-K2.5": ["language_model.model.layers.1.mlp.experts.0.up_proj.weight", "language_model.lm_head.weight"],
    "Mistral-Small-4": ["language_model.model.layers.0.mlp.experts.gate_up_proj"],
    "Granite-3.1-MoE": ["model.layers.0.block_sparse_moe.input_linear.weight"],
    "LFM2-8B-A1B": ["model.layers.1.feed_forward.experts.0.w1.weight"],
    "MiniMax-M2": ["model.layers.0.block_sparse_moe.e_score_correction_bias"],
    "Nemotron-3-Nano": ["backbone.embeddings.weight", "backbone.layers.2.mixer.experts.0.up_proj.weight"],
    "Llama-4-Scout": ["language_model.model.layers.0.feed_forward.experts.gate_up_proj"],
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@cache
@torch.no_grad()
def expected_logits(name):
    folder = published_checkpoint(name)
    model = auto_class(CONFIGS[name]).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return [model(torch.tensor([prompt])).logits[0] for prompt in PROMPTS]


@pytest.mark.parametrize("name", CONFIGS)
def test_it_equals_transformers_as_published_and_as_saved_again(name):
    folder = published_checkpoint(name)
    assert set(REAL_NAMES.get(name, ())) <= load_file(f"{folder}/model.safetensors").keys()
    for place, backend in [(folder, "cpu"), (f"{folder}-saved", "reference")]:
        model, ops = load(place, backend)
        assert model.capturable  # which transformers' code is not
        assert_close(run(model, ops), expected_logits(name))


# Each of these gives a layer's stored parts, and the weight that they stand for.


def int4(weight):
    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2, keepdim=True) / 7).bfloat16()
    codes = (groups / scales).round().clamp(-8, 7)
    shape = torch.tensor(weight.shape, dtype=torch.int32)
    parts = {"_packed": pack_nibbles(codes.flatten(1) + 8), "_scale": scales[..., 0], "_shape": shape}
    return parts, (codes * scales).flatten(1)


def fp8_blocks(weight):
    blocks = weight.unflatten(1, (-1, 32)).unflatten(0, (-1, 32))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    return {"": codes.view(weight.shape), "_scale_inv": scales[:, 0, :, 0]}, (codes.float() * scales).view(weight.shape)


def fp8_whole(scale_name):
    def quantize(weight):
        scales = weight.abs().amax((-2, -1), keepdim=True) / 448
        codes = (weight / scales).to(torch.float8_e4m3fn)
        return {"": codes, scale_name: scales if weight.ndim == 3 else scales[0, 0]}, codes.float() * scales

    return quantize


def fp8_rows(weight):
    scales = (weight.abs().amax(1, keepdim=True) / 440).bfloat16()
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return {"": codes, "_scale": scales}, codes.float() * scales


def nvfp4(weight):
    groups, overall = weight.unflatten(1, (-1, 16)), weight.abs().max() / 6 / 448
    scales = (groups.abs().amax(2, keepdim=True) / 6 / overall).to(torch.float8_e4m3fn)
    steps = scales.float() * overall
    levels = ((groups / steps).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (levels + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    parts = {"": codes[:, ::2] | codes[:, 1::2] << 4, "_scale": scales[..., 0], "_scale_2": overall}
    return parts, (E2M1[levels] * groups.sign() * steps).flatten(1)


def compressed(layout, **weights):
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": {"weights": weights}}}


def with_an_entry_for_each_expert(tensors):
    """Llama 4's stacks, as Meta's FP8 files hold them."""
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        experts = name.removesuffix("gate_up_proj")
        gates, ups = tensors.pop(name).mT.chunk(2, dim=1)
        for part, stack in {"gate": gates, "up": ups, "down": tensors.pop(f"{experts}down_proj").mT}.items():
            tensors |= {f"{experts}{index}.{part}_proj.weight": matrix for index, matrix in enumerate(stack)}
    return tensors


# The pattern of the quantised tensors, their format, and the quantization_config.
QUANTISED = {
    "Kimi-K2.5": (r"\.experts\.", int4, compressed("pack-quantized", num_bits=4, strategy="group", group_size=32)),
    "MiniMax-M2": (
        r"_proj|\.w\d",
        fp8_blocks,
        {"quant_method": "fp8", "fmt": "float8_e4m3fn", "activation_scheme": "dynamic", "weight_block_size": [32, 32]},
    ),
    "Mistral-Small-4": (
        r"^language_model.*_proj",
        fp8_whole("_scale_inv"),
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    ),
    "Nemotron-3-Nano": (r"_proj", nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}),
    "Nemotron-3-Super": (r"_proj", fp8_whole("_scale"), {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "Llama-4-Maverick": (r"\.experts\.", fp8_rows, compressed("float-quantized", type="float", strategy="channel")),
}


def write_as_published(name, tmp_path):
    """The quantised checkpoint, and its twin with the same weights as floats."""
    pattern, quantize, settings = QUANTISED[name]
    quantised, twin = (Path(shutil.copytree(published_checkpoint(name), tmp_path / kind)) for kind in ("small", "twin"))
    tensors = load_file(twin / "model.safetensors")
    if name == "Llama-4-Maverick":
        tensors = with_an_entry_for_each_expert(tensors)
    stored = dict(tensors)
    for place in [place for place in tensors if re.search(pattern, place)]:
        parts, tensors[place] = quantize(stored.pop(place).contiguous())
        stored |= {place + ending: part for ending, part in parts.items()}
        if settings.get("activation_scheme") == "static":
            layer = place.removesuffix("weight") if place.endswith("weight") else f"{place}_"
            stored[f"{layer}activation_scale"] = torch.ones(())
    for folder, weights in ((quantised, stored), (twin, tensors)):
        save_file({place: x.contiguous().clone() for place, x in weights.items()}, folder / "model.safetensors")
    config = json.loads((quantised / "config.json").read_text())
    (config["text_config"] if name == "Kimi-K2.5" else config)["quantization_config"] = settings
    (quantised / "config.json").write_text(json.dumps(config))
    return quantised, twin


@pytest.mark.parametrize("name", QUANTISED)
def test_its_quantised_form_equals_the_same_weights_as_floats(name, tmp_path):
    quantised, twin = write_as_published(name, tmp_path)
    floats, ops = load(twin, "cpu")
    expected = run(floats, ops)
    assert_close(run(*load(quantised)), expected)

    model, ops = load(quantised, "cpu")
    ours, exact = torch.cat(run(model, ops)), torch.cat(expected)
    assert ((ours - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.04  # activations may be rounded to 8 bits
    assert model.weight_bytes < 0.85 * floats.weight_bytes


def test_nemotron_takes_an_adapter_whose_layers_have_transformers_names():
    folder = published_checkpoint("Nemotron-3-Super")
    adapter = save_adapter(folder, target_modules=["q_proj", "in_proj", "fc1_latent_proj", "fc2_latent_proj"])
    check_in_one_batch(Worker(folder=folder, enable_lora=True, num_kv_blocks=64), folder, [adapter, None])


def test_an_adapter_for_llama_4s_tower_is_not_taken_for_one_of_its_text():
    names = load_file(f"{published_checkpoint('Llama-4-Scout')}/model.safetensors")
    assert len(set(map(plain_name, names))) == len(names)


def test_llama_4_starts_with_less_than_scouts_ten_million_tokens():
    overrides = {"text_config": {"max_position_embeddings": 10485760, "head_dim": 2}}
    options = {"hf_overrides": overrides, "load_format": "dummy"}
    assert load(published_checkpoint("Llama-4-Scout"), **options)[0].spec.max_model_len == 262144
    assert load(published_checkpoint("Llama-4-Scout"), max_model_len=300000, **options)[0].spec.max_model_len == 300000


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("Llama-4-Scout", {"text_config": {"num_experts_per_tok": 2}}, "num_experts_per_tok"),
        ("Nemotron-3-Nano", {"hybrid_override_pattern": "MXEE"}, "hybrid_override_pattern"),
        ("Nemotron-3-Nano", {"mamba_dt_limit": [0.1, 1.0]}, "time_step_limit"),
        ("Nemotron-3-Nano", {"hybrid_override_pattern": "EE"}, "no attention or recurrent layer"),
        ("SmolLM3", {"no_rope_layers": [1]}, "no_rope_layers needs an entry for each of 2 layers"),
        ("MiniMax-M2", {"scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_what_is_not_supported_is_refused_from_the_config(name, overrides, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    with pytest.raises(ValueError, match=message):
        load(tmp_path, hf_overrides=overrides)
