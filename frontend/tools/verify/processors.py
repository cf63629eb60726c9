"""transformers' processors for prompts with pictures, on Pillow and without their parts for video and sound."""

from typing import Any

GEMMA4_TOKENS = {"boi_token": "<|image>", "eoi_token": "<image|>"}
GEMMA4_TOKENS |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
# The tokens that a processor asks its tokenizer for, and for which a GGUF file has no keys.
NAMED_TOKENS = {
    "gemma3": {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    "gemma4": GEMMA4_TOKENS,
    "gemma4_unified": GEMMA4_TOKENS,
}


def still_image_processor(model: str, config: Any, **hub: Any) -> Any:
    import transformers as hf

    if config.model_type.startswith("gemma4"):  # whose processor must be given every part
        images = _unified_images() if config.model_type == "gemma4_unified" else hf.Gemma4ImageProcessorPil
        return _assembled(config, images.from_pretrained(model, **hub), hf.AutoTokenizer.from_pretrained(model, **hub))
    family = hf.PROCESSOR_MAPPING[type(config)]
    parts = [name for name in family.get_attributes() if name != "video_processor"]  # it exists only on torchvision
    reduced: Any = type(family.__name__, (family,), {"get_attributes": classmethod(lambda _: parts)})
    return reduced.from_pretrained(model, backend="pil", **hub)


def gguf_processor(config: Any, settings: dict[str, Any], tokenizer: Any) -> Any:
    """For the `settings` of an image processor. It changes the tokenizer."""
    import transformers as hf

    kind, vision = config.model_type, config.vision_config
    images = _unified_images() if kind == "gemma4_unified" else getattr(hf, f"{settings['image_processor_type']}Pil")
    tokens = NAMED_TOKENS.get(kind, {}) | {"image_token": tokenizer.convert_ids_to_tokens(config.image_token_id)}
    tokenizer._set_model_specific_special_tokens(tokens)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # Gemma 4's asks to pad even a single prompt
    options: dict[str, Any] = {}
    if kind == "idefics3":
        options["image_seq_len"] = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
    elif kind == "gemma3":
        options["image_seq_length"] = config.mm_tokens_per_image
    elif kind == "mistral3":
        options = {"patch_size": vision.patch_size, "spatial_merge_size": config.spatial_merge_size}
    elif kind == "llava":
        strategy = config.vision_feature_select_strategy
        options = {"patch_size": vision.patch_size, "vision_feature_select_strategy": strategy}
        options["num_additional_image_tokens"] = int(strategy == "default")
    return _assembled(config, images.from_dict(settings), tokenizer, **options)


def _assembled(config: Any, images: Any, tokenizer: Any, **options: Any) -> Any:
    """The family's processor, with None for its other parts."""
    import transformers as hf

    family = hf.PROCESSOR_MAPPING[type(config)]
    lenient = type(family.__name__, (family,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(family.get_attributes()) | {"image_processor": images, "tokenizer": tokenizer}
    return lenient(**parts, **options)


def _unified_images() -> Any:
    """Gemma 4 12B's image processor needs torchvision. It is Gemma 4's, with patches as large as a token's cell."""
    import transformers as hf

    def preprocess(self: Any, *images: Any, patch_size: int, pooling_kernel_size: int, **options: Any) -> Any:
        cell = {"patch_size": patch_size * pooling_kernel_size, "pooling_kernel_size": 1}
        return hf.Gemma4ImageProcessorPil._preprocess(self, *images, **cell, **options)

    return type("Gemma4UnifiedImageProcessorPil", (hf.Gemma4ImageProcessorPil,), {"_preprocess": preprocess})
