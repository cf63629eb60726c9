"""Makes the files in pictures/ from tiny random models with llama.cpp's converter, and records transformers' logprobs.

python -m tests.gguf_files.make_pictures PATH/TO/llama.cpp
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tercet.frontend.tools.verify.reference import with_one_picture_mask
from tests.checkpoints import VOCAB
from tests.gguf_files import HERE, vocabulary_keys, write
from tests.gguf_files.make_families import round_weights, use_converter
from tests.vision_checkpoints import FAMILIES, picture, random_parts, transformers_inputs

PICTURES = HERE / "pictures"
CHAT = [picture(130, 37), "What is it?"]
NAMES = [name for name in FAMILIES if name not in ("qwen3_5_moe", "mistral4")]
FEW_TOKENS = {"max_soft_tokens": 70}
PROCESSOR_OPTIONS = {name: FEW_TOKENS if name.startswith("gemma4") else {} for name in NAMES}
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
LEGACY_NAMES = {  # as llama.cpp's script for LLaVA's towers has them, with up and down exchanged
    "embeddings.class_embedding": "class_embd",
    "embeddings.patch_embedding": "patch_embd",
    "embeddings.position_embedding": "position_embd",
    "pre_layrnorm": "pre_ln",
    "encoder.layers": "blk",
    "self_attn.": "attn_",
    "_proj": "",
    "layer_norm": "ln",
    "mlp.fc1": "ffn_down",
    "mlp.fc2": "ffn_up",
}


def _as_published(name):
    """What a file has no key for must be as in the published models."""
    config, processor, tokenizer = FAMILIES[name]()
    settings = config.to_dict()
    text, vision = settings["text_config"], settings["vision_config"]
    text |= SMALL | {"head_dim": text.get("head_dim") or 16}
    if name.startswith("qwen"):
        vision["out_hidden_size"] = SMALL["hidden_size"]
        processor.size = {"shortest_edge": 64 * (4 if name == "qwen2_5_vl" else 64), "longest_edge": 64 * 16_384}
    if name == "qwen2_5_vl":
        vision["window_size"] = 112
    if name == "gemma3":
        text |= {"query_pre_attn_scalar": text["head_dim"], "layer_types": ["sliding_attention"] * 3}
    if name == "qwen4_exp":
        text |= {"ple_layer_ids": [1], "ple_embed_dim": 32, "output_gate_type": "sigmoid"}
    if name == "gemma4_small":
        text["pad_token_id"] = 0
    if name == "mistral3":
        vision["num_hidden_layers"] = 3  # the converter knows no more layers of the projector than of the tower
        rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 32.0, "original_max_position_embeddings": 16}
        rope |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
        text |= {"model_type": "ministral3", "rope_parameters": rope}
    return type(config).from_dict(settings), processor, tokenizer


def _write_llavas_tower(model, processor, path):
    """The converter has no class for it, and llama.cpp's script for it reads only older checkpoints."""
    vision, tensors = model.config.vision_config, {}
    for name, tensor in model.model.vision_tower.state_dict().items():
        name = name.removeprefix("vision_model.")
        for old, new in LEGACY_NAMES.items():
            name = name.replace(old, new)
        if not name.startswith(("post_", f"blk.{vision.num_hidden_layers - 1}.")):
            tensors[f"v.{name}"] = tensor.numpy()
    for name, tensor in model.model.multi_modal_projector.state_dict().items():
        tensors[name.replace("linear_1", "mm.0").replace("linear_2", "mm.2")] = tensor.numpy()
    own = {
        "image_size": vision.image_size,
        "patch_size": vision.patch_size,
        "embedding_length": vision.hidden_size,
        "block_count": vision.num_hidden_layers - 1,
        "attention.head_count": vision.num_attention_heads,
        "attention.layer_norm_epsilon": vision.layer_norm_eps,
        "image_mean": list(processor.image_processor.image_mean),
        "image_std": list(processor.image_processor.image_std),
    }
    keys = {"general.architecture": "clip", "clip.has_vision_encoder": True, "clip.projector_type": "mlp"}
    write(path, keys | {f"clip.vision.{key}": value for key, value in own.items()}, tensors)


@torch.no_grad()
def make(name, folder):
    import gguf
    from conversion import get_model_class

    parts = random_parts(*_as_published(name))
    for part in parts:
        part.save_pretrained(folder)
    round_weights(folder)
    model = hf.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    _, processor, tokenizer = parts
    tokenizer.add_tokens([f"<unused{index}>" for index in range(VOCAB + 8 - len(tokenizer))], special_tokens=True)

    def set_vocab(converter):
        for key, value in vocabulary_keys(tokenizer, "gpt-2").items():
            converter.gguf_writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    config = json.loads((folder / "config.json").read_text())
    if name == "gemma4_unified":  # the converter insists on a tower for sound
        config["audio_config"] = {"audio_embed_dim": 8}
    if name == "gemma3":  # the converter knows only the published names, and reads the tokens from the processor's file
        tensors = load_file(path := folder / "model.safetensors")
        save_file({key.replace("tower.", "tower.vision_model."): tensor for key, tensor in tensors.items()}, path)
        (folder / "preprocessor_config.json").write_text(
            json.dumps(processor.image_processor.to_dict() | {"image_seq_length": config["mm_tokens_per_image"]})
        )
    if name == "qwen3_vl_moe":  # whose published experts are transposed
        tensors = load_file(path := folder / "model.safetensors")
        save_file({key: it.mT.contiguous() if ".experts." in key else it for key, it in tensors.items()}, path)
    if name == "qwen4_exp":  # the converter knows only the published name of its attention
        kinds = config["text_config"]["layer_types"]
        kinds[:] = [kind.replace("indexed", "full") for kind in kinds]
    (folder / "config.json").write_text(json.dumps(config))
    kind, architecture = gguf.LlamaFileType.MOSTLY_BF16, config["architectures"][0]
    text = get_model_class(architecture)
    text.no_mtp = True
    converter = text(folder, kind, PICTURES / f"{name}.gguf", hparams=config if name == "qwen4_exp" else None)
    converter = getattr(converter, "impl", converter)
    converter.set_vocab = lambda: set_vocab(converter)
    converter.write()
    if name == "llava":
        _write_llavas_tower(model, processor, PICTURES / f"mmproj-{name}.gguf")
    else:
        get_model_class(architecture, mmproj=True)(folder, kind, PICTURES / f"mmproj-{name}.gguf").write()

    content = [{"type": "image"}, {"type": "text", "text": CHAT[1]}]
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    inputs = transformers_inputs(folder, prompt, CHAT[:1])
    logprobs = with_one_picture_mask(model)(**inputs).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, inputs["input_ids"][0, 1:, None])[:, 0].numpy()


if __name__ == "__main__":
    use_converter(sys.argv[1])
    PICTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(PICTURES / "logprobs.npz", **{name: make(name, Path(scratch, name)) for name in NAMES})
