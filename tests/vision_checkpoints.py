"""Tiny random checkpoints of the families whose prompts hold images, each with its processor, saved by transformers."""

import atexit
import shutil
import tempfile
from functools import cache

import numpy as np
import torch
import transformers as hf
from PIL import Image

from tercet.frontend.tools.verify.processors import GEMMA4_TOKENS, still_image_processor
from tests.checkpoints import CHAT_TEMPLATE, DECODER, NGRAMS, QWEN4, TOWER, VOCAB, randomize, tiny_tokenizer
from tests.published import CONFIGS

TEXT = DECODER | {"vocab_size": VOCAB + 8}
QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
QWEN_IDS = dict(zip(["image", "vision_start", "vision_end", "video"], range(VOCAB, VOCAB + 4), strict=True))
QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
QWEN3_TOWER = QWEN_TOWER | {"out_hidden_size": 64, "num_position_embeddings": 25}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


def picture(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8))


def _tokenizer(tokens, marker, **names):
    tokenizer = tiny_tokenizer(extra_special_tokens=names)
    assert not names or tokenizer.convert_tokens_to_ids(tokens[0]) == VOCAB
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE.replace("<image>", marker)
    return tokenizer


def _qwen(model_type, text, sections, vision):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    ids = {f"{name}_token_id": token for name, token in QWEN_IDS.items()}
    text = TEXT | text | {"rope_parameters": rope}
    config = hf.AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **ids)
    images = hf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 64 * 60})
    return config, images, _tokenizer(QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>")


def _llava():
    vision = TOWER | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8, "num_hidden_layers": 3}
    config = hf.LlavaConfig(text_config=TEXT | {"model_type": "llama"}, vision_config=vision, image_token_index=VOCAB)
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    tokenizer = _tokenizer(["<image>"], "<image>")
    return config, hf.LlavaProcessor(images, tokenizer, 8, "default", num_additional_image_tokens=1), tokenizer


def _mistral3(text):
    config = hf.Mistral3Config(
        text_config=TEXT | text,
        vision_config=TOWER | {"model_type": "pixtral", "image_size": 64, "patch_size": 4, "head_dim": 16},
        image_token_index=VOCAB,
        tie_word_embeddings=False,
    )
    images = hf.PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=4)
    tokenizer = _tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], "[IMG]")
    return config, images, tokenizer


def _gemma3():
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    text = {"head_dim": 32, "sliding_window": 24, "num_hidden_layers": 3, "layer_types": layers}
    config = hf.Gemma3Config(
        text_config=TEXT | text | {"query_pre_attn_scalar": 64},
        vision_config=TOWER | {"image_size": 48, "patch_size": 6, "vision_use_head": False},
        mm_tokens_per_image=16,
        image_token_index=VOCAB,
        boi_token_index=VOCAB + 1,
        eoi_token_index=VOCAB + 2,
    )
    names = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer = _tokenizer([*names.values()], "<start_of_image>", **names)
    images = hf.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
    return config, hf.Gemma3Processor(images, tokenizer, image_seq_length=16), tokenizer


def _gemma4(model_type, text, vision):
    """As the 12B size is, or with a tower. Its processor is saved without the parts that need torchvision."""
    layers = ["sliding_attention", "full_attention"] * 2
    shared = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 40, "num_hidden_layers": 4}
    text = TEXT | shared | {"layer_types": layers} | text
    ids = {"image_token_id": VOCAB, "audio_token_id": VOCAB + 3, "video_token_id": VOCAB + 6}
    config = hf.AutoConfig.for_model(model_type, text_config=text, vision_config=vision | {"patch_size": 2}, **ids)
    names = {"image_token": "<|image|>"} | GEMMA4_TOKENS
    tokenizer = _tokenizer([*names.values(), "<|video|>"], "<|image|>", **names)
    return config, hf.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70), tokenizer


GEMMA4_TOWER = TOWER | {"num_key_value_heads": TOWER["num_attention_heads"], "position_embedding_size": 210}
GEMMA4_TOWER |= {"head_dim": TOWER["hidden_size"] // TOWER["num_attention_heads"]}
GEMMA4_SMALL = {"vocab_size_per_layer_input": VOCAB + 8, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}
GEMMA4_LARGE = {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
DEEPSTACK = QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
FAMILIES = {
    "llava": _llava,
    "mistral3": lambda: _mistral3({"model_type": "mistral", "sliding_window": None}),
    "mistral4": lambda: _mistral3(CONFIGS["Mistral-Small-4"]["text_config"] | {"vocab_size": TEXT["vocab_size"]}),
    "gemma3": _gemma3,
    "gemma4_small": lambda: _gemma4("gemma4", GEMMA4_SMALL, GEMMA4_TOWER | {"use_clipped_linears": True}),
    "gemma4": lambda: _gemma4("gemma4", GEMMA4_LARGE, GEMMA4_TOWER | {"standardize": True}),
    "gemma4_unified": lambda: _gemma4(
        "gemma4_unified", GEMMA4_LARGE, {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70}
    ),
    "qwen2_5_vl": lambda: _qwen(
        "qwen2_5_vl",
        {},
        [2, 3, 3],
        QWEN_TOWER | {"out_hidden_size": 64, "window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": lambda: _qwen("qwen3_vl", {"head_dim": 32, "num_hidden_layers": 4}, [8, 4, 4], DEEPSTACK),
    "qwen3_vl_moe": lambda: _qwen(
        "qwen3_vl_moe", EXPERTS | {"head_dim": 32, "num_hidden_layers": 3}, [8, 4, 4], DEEPSTACK
    ),
    "qwen3_5": lambda: _qwen("qwen3_5", QWEN3_5, [3, 3, 2], QWEN3_TOWER),
    "qwen4_exp": lambda: _qwen(
        "qwen4_exp",
        QWEN3_5 | EXPERTS | QWEN4 | NGRAMS | {"shared_expert_intermediate_size": 32},
        [3, 3, 2],
        QWEN3_TOWER,
    ),
    "qwen3_5_moe": lambda: _qwen(
        "qwen3_5_moe", QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 32}, [3, 3, 2], QWEN3_TOWER
    ),
}


@cache
def vision_checkpoint(family):
    folder = tempfile.mkdtemp(prefix=f"tercet-{family}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for part in random_parts(*FAMILIES[family]()):
        part.save_pretrained(folder)
    return folder


@torch.no_grad()
def random_parts(config, processor, tokenizer):
    hf.logging.disable_progress_bar()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = randomize(hf.AutoModelForImageTextToText.from_config(config))
        for name, tensor in model.state_dict().items():  # Gemma 4's, so that each of them matters
            if name.endswith(("put_min", "put_max")):
                tensor.uniform_(1, 2).mul_(-1 if name.endswith("min") else 1)
            elif name.endswith(("std_bias", "std_scale", "position_embedding_table", "pos_embedding")):
                tensor.normal_()
    return model, processor, tokenizer


def transformers_inputs(folder, text, images, **options):
    """What the checkpoint's own processor makes of a prompt. Mistral's needs torchvision, so it is done by hand."""
    config = hf.AutoConfig.from_pretrained(folder)
    if config.model_type != "mistral3":
        processor = still_image_processor(folder, config)
        return dict(processor(text=text, images=images, add_special_tokens=False, return_tensors="pt", **options))
    processor = hf.AutoImageProcessor.from_pretrained(folder, backend="pil", **options)
    inputs = dict(processor(images, patch_size=8, return_tensors="pt"))
    for height, width in inputs["image_sizes"].tolist():
        text = text.replace("[IMG]", "[IMG_BREAK]".join(["\0" * (width // 8)] * (height // 8)) + "[IMG_END]", 1)
    ids = hf.AutoTokenizer.from_pretrained(folder).encode(text.replace("\0", "[IMG]"), add_special_tokens=False)
    return inputs | {"input_ids": torch.tensor([ids])}
