"""Writes samples/: tiny random models, quantised by the tools that people's checkpoints come from.

    python -m tests.workers.loader.formats.make_samples [SAMPLE ...]

It needs an environment of its own, with gptqmodel 7.7, auto-round 0.16, llmcompressor 0.15 and nvidia-modelopt 0.49.
"ct-actorder" needs compressed-tensors 0.13 in place of those, because later releases dropped its layout.
TORCHDYNAMO_DISABLE=1 saves auto-round minutes of compiling. On two cores, gptqmodel needs GPTQMODEL_CPU_WORKERS=2.
Beside each model, digests.json has a hash of every quantised layer as the tool's own code dequantises it.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import VOCAB, tiny_checkpoint

SAMPLES = Path(__file__).with_name("samples")
INNER = {"intermediate_size": 192, "tie_word_embeddings": True}  # two workers' shares cut a group of 64
UNTIED = INNER | {"tie_word_embeddings": False}


def digest(weight):
    """Adding 0 turns -0 into 0."""
    return hashlib.sha256((weight.float() + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]


def original(family, dtype=torch.float16, **settings):
    folder = tiny_checkpoint(family, use_cache=True, **settings)
    transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).save_pretrained(folder)
    return folder


def stored_layers(folder, *marks):
    """The tensors of each layer that has one of `marks`, with float32 scales so that products are exact."""
    layers = {}
    for path in Path(folder).glob("*.safetensors"):
        for name, tensor in load_file(path).items():
            layer, _, part = name.rpartition(".")
            layers.setdefault(layer, {})[part] = tensor.float() if "scale" in part else tensor
    return {layer: parts for layer, parts in layers.items() if parts.keys() & marks}


def calibration():
    return torch.randint(6, VOCAB, (8, 64)).tolist()


def with_gptqmodel(out, family, settings, **options):
    from gptqmodel import GPTQModel, QuantizeConfig
    from gptqmodel.utils.model_dequant import convert_gptq_file

    options = QuantizeConfig(offload_to_disk=False, act_group_aware=False, **options)
    model = GPTQModel.load(original(family, **settings), options)
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in calibration()])
    model.save(out)
    config = json.loads(Path(out, "config.json").read_text())["quantization_config"]
    for layer, parts in stored_layers(out, "qweight").items():
        with tempfile.NamedTemporaryFile() as file:
            save_file({f"x.{part}": tensor for part, tensor in parts.items()}, file.name)
            bits = 32 * len(parts["qweight"]) // len(parts["g_idx"])
            yield layer, convert_gptq_file(Path(file.name), torch.float32, config | {"bits": bits}, "cpu")["x.weight"]


def with_auto_round(out, family, settings, form, **options):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    rounding = AutoRound(original(family, **settings), iters=0, disable_opt_rtn=True, device_map="cpu", **options)
    rounding.quantize_and_save(out, format=form)
    (path,) = Path(out).rglob("config.json")
    config = json.loads(path.read_text())["quantization_config"]
    if form == "fp8":
        plain = transformers.FineGrainedFP8Config(dequantize=True)
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load(path.parent, dtype=torch.float32, quantization_config=plain)
        for layer in stored_layers(path.parent, "weight_scale_inv"):
            yield layer, model.get_submodule(layer).weight.data
    for layer, parts in stored_layers(path.parent, "qweight").items():
        if form == "auto_awq":
            yield layer, dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"], 4, config["group_size"]).T
            continue
        groups, rows = parts["scales"].shape
        bits = 32 * parts["qzeros"].shape[1] // rows
        columns = 32 * len(parts["qweight"]) // bits
        code = qlinear_torch if config.get("packing_format") == "auto_round" else qlinear_torch_zp
        linear = code.QuantLinear(bits, columns // groups, columns, rows, bias=False)
        linear.qweight, linear.qzeros, linear.scales = parts["qweight"], parts["qzeros"], parts["scales"]
        yield layer, linear(torch.eye(columns)).T


def with_llmcompressor(out, family, settings, groups, ignore=("lm_head",), **options):
    """`groups` gives the targets of each preset, and what to change in the preset's weights."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    schemes = {}
    for preset, (targets, changes) in groups.items():
        schemes[f"group_{len(schemes)}"] = scheme = preset_name_to_scheme(preset, targets)
        scheme.weights = scheme.weights.model_copy(update=changes)
    folder, prompts = original(family, torch.bfloat16, **settings), calibration()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    oneshot(
        model=model,
        processor=transformers.AutoTokenizer.from_pretrained(folder),
        recipe=QuantizationModifier(config_groups=schemes, ignore=list(ignore), **options),
        dataset=Dataset.from_dict({"input_ids": prompts, "attention_mask": [[1] * len(ids) for ids in prompts]}),
        num_calibration_samples=len(prompts),
    )
    used = {
        name: module.quantization_scheme for name, module in model.named_modules() if hasattr(module, "weight_scale")
    }
    model.save_pretrained(out, save_compressed=True)
    from compressed_tensors.compressors import NaiveQuantizationCompressor, PackedQuantizationCompressor

    for layer, parts in stored_layers(out, "weight_scale").items():
        compressor = PackedQuantizationCompressor if "weight_packed" in parts else NaiveQuantizationCompressor
        yield layer, compressor.decompress(parts, used[layer])["weight"]


def with_old_compressed_tensors(out):
    """Columns are dealt to groups at random, as actorder="group" deals them by their activations."""
    from compressed_tensors import ModelCompressor, PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(original("llama", **INNER))
    weights = {"num_bits": 4, "strategy": "group", "group_size": 64, "actorder": "group"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in filter(lambda module: hasattr(module, "weight_scale"), model.modules()):
        arguments = module.quantization_scheme.weights
        module.weight_g_idx.data = (torch.randperm(module.in_features) // 64).int()
        grouped = module.weight.data[:, module.weight_g_idx.argsort()].unflatten(1, (-1, 64))
        module.weight_scale.data, module.weight_zero_point.data = calculate_qparams(*grouped.aminmax(dim=2), arguments)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    for layer, parts in stored_layers(out, "weight_scale").items():
        yield layer, PackedQuantizationCompressor().decompress_weight(parts, arguments)


def with_modelopt(out, family, settings, presets):
    """`presets` gives the name of a preset for each pattern over layers' names."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    rules = [{"quantizer_name": "*", "enable": False}]
    for pattern, preset in presets.items():
        for rule in getattr(mtq, preset)["quant_cfg"]:
            if rule.get("cfg") and "parent_class" not in rule:
                rules.append(rule | {"quantizer_name": pattern + rule["quantizer_name"]})
    model = transformers.AutoModelForCausalLM.from_pretrained(original(family, torch.bfloat16, **settings))
    mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"}, lambda model: model(torch.tensor(calibration())))
    export_hf_checkpoint(model, export_dir=out)
    for layer, parts in stored_layers(out, "weight_scale").items():
        codes, scales, blocks = parts["weight"], parts["weight_scale"], {-1: 16}
        shape = torch.Size([len(codes), codes.shape[1] * (2 if codes.dtype == torch.uint8 else 1)])
        if codes.dtype == torch.uint8:
            options = {"scale": scales, "double_scale": parts["weight_scale_2"], "block_sizes": blocks}
            yield layer, NVFP4QTensor(shape, torch.float32, codes).dequantize(**options)
        elif scales.shape == (shape[0], shape[1] // 32):
            yield layer, MXFP8QTensor(shape, torch.float32, codes).dequantize(scale=scales)
        elif scales.ndim > 1:
            grid = scales.view(len(scales), -1)
            yield layer, FP8QTensor(shape, torch.float32, codes).dequantize(scale=grid, block_sizes={-1: 128, -2: 128})
        else:
            yield layer, FP8QTensor(shape, torch.float32, codes).dequantize(scale=scales.view(-1, 1))


def with_compressed_tensors(out, presets):
    """Rounded without calibration, which needs no llmcompressor. `presets` gives the targets of each."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = transformers.AutoModelForCausalLM.from_pretrained(original("llama", torch.bfloat16, **INNER))
    apply_quantization_config(model, QuantizationConfig(config_groups=presets, ignore=["lm_head"]))
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in layers.values():
        arguments, whole = module.quantization_scheme.weights, None
        if hasattr(module, "weight_global_scale"):
            # A power of two, because the library divides by it, and the engine multiplies by its inverse.
            whole = generate_gparam(*module.weight.data.aminmax()).log2().floor().exp2()
            module.weight_global_scale.data, module.input_global_scale.data = whole, torch.ones(1)
        ranges = module.weight.data.unflatten(1, (-1, arguments.group_size)).aminmax(dim=2)
        module.weight_scale.data = calculate_qparams(*ranges, arguments, global_scale=whole)[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    tensors = load_file(Path(out, "model.safetensors"))
    for layer, module in layers.items():
        parts = {name.rpartition(".")[2]: value for name, value in tensors.items() if name.startswith(f"{layer}.")}
        scheme = module.quantization_scheme
        yield layer, BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]


ATTENTION, GATE_AND_UP, DOWN = ["re:.*self_attn.[qkvo]_proj"], ["re:.*(gate|up)_proj"], ["re:.*down_proj"]
RECIPES = {
    "gptq-act-order": partial(
        with_gptqmodel,
        family="llama",
        settings=INNER,
        bits=4,
        group_size=32,
        sym=False,
        desc_act=True,
        dynamic={r"-:.*\.0\.self_attn\.k_proj": {}, r"+:.*\.1\.mlp\.up_proj": {"bits": 8, "group_size": 64}},
    ),
    "gptq-v2": partial(
        with_gptqmodel, family="qwen2", settings=INNER, bits=8, group_size=-1, sym=False, format="gptq_v2"
    ),
    "gptq-gpt2": partial(
        with_auto_round, family="gpt2", settings={"n_positions": 128}, form="auto_gptq", group_size=64
    ),
    "gptq-phi3": partial(with_auto_round, family="phi3", settings=INNER, form="auto_gptq", group_size=64),
    "awq": partial(with_auto_round, family="qwen2", settings=INNER, form="auto_awq", group_size=64, sym=False),
    "auto-round": partial(
        with_auto_round,
        family="mistral",
        settings=UNTIED,
        form="auto_round",
        group_size=32,
        layer_config={"lm_head": {"bits": 8}, "model.layers.0.self_attn.v_proj": {"bits": 8}},
    ),
    "auto-round-asym": partial(
        with_auto_round, family="llama", settings=INNER, form="auto_round", group_size=64, sym=False
    ),
    "fp8-block": partial(
        with_auto_round,
        family="llama",
        settings={"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4, "num_hidden_layers": 1},
        form="fp8",
        scheme="FP8_BLOCK",
    ),
    "ct-int": partial(
        with_llmcompressor,
        family="qwen3",
        settings=UNTIED,
        groups={
            "W4A16": (ATTENTION, {"group_size": 32}),
            "W4A16_ASYM": (DOWN, {"group_size": 64}),
            "W8A16": ([*GATE_AND_UP, "lm_head"], {"strategy": "channel", "group_size": None}),
        },
        ignore=["model.layers.1.mlp.gate_proj"],
    ),
    "ct-w8a8": partial(with_llmcompressor, family="llama", settings={}, groups={"W8A8": (["Linear"], {})}),
    "ct-fp8": partial(
        with_llmcompressor,
        family="llama",
        settings={},
        groups={
            "FP8": (ATTENTION, {}),
            "FP8_DYNAMIC": (GATE_AND_UP, {}),
            "FP8_BLOCK": (DOWN, {"block_structure": [48, 64]}),  # which divide neither side
        },
        kv_cache_scheme={"num_bits": 8, "type": "float", "strategy": "tensor"},
    ),
    "ct-actorder": with_old_compressed_tensors,
    "ct-fp4": partial(with_compressed_tensors, presets={"NVFP4": [*ATTENTION, *DOWN], "MXFP4A16": GATE_AND_UP}),
    "modelopt-nvfp4": partial(
        with_modelopt,
        family="qwen3_moe",
        settings={"moe_intermediate_size": 48, "num_hidden_layers": 1},
        presets={"*self_attn": "NVFP4_DEFAULT_CFG", "*experts": "NVFP4_DEFAULT_CFG"},
    ),
    "modelopt-mixed": partial(
        with_modelopt,
        family="llama",
        settings={"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "tie_word_embeddings": True},
        presets={
            "*[qkv]_proj": "FP8_DEFAULT_CFG",
            "*o_proj": "MXFP8_DEFAULT_CFG",
            "*gate_proj": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
            "*up_proj": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
            "*down_proj": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
        },
    ),
}


def main():
    for name in sys.argv[1:] or RECIPES.keys() - {"ct-actorder"}:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as out:
            digests = {layer: digest(weight) for layer, weight in sorted(RECIPES[name](out))}
            (config,) = Path(out).rglob("config.json")
            (weights,) = config.parent.glob("*.safetensors")
            (SAMPLES / name).mkdir(exist_ok=True)
            shutil.copyfile(weights, SAMPLES / name / "model.safetensors")
            if (side := config.with_name("hf_quant_config.json")).exists():
                (SAMPLES / name / side.name).write_text(json.dumps(json.loads(side.read_text())) + "\n")
            settings = json.loads(config.read_text())
            settings["quantization_config"].pop("meta", None)  # the tool's notes on its run, with local paths
        (SAMPLES / name / "config.json").write_text(json.dumps(settings) + "\n")
        (SAMPLES / name / "digests.json").write_text(json.dumps(digests) + "\n")


if __name__ == "__main__":
    main()
